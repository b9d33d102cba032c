"""The Elasticsearch REST protocol: error responses, headers, request bodies, URL parameters and `filter_path`."""

import json
import zlib
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from aiohttp import web
from multidict import CIMultiDict

from es_acg.document import Json
from es_acg.errors import EsAcgError, IndexNotFoundError, InvalidRequestError
from es_acg.search.request import build_incompatibility_error
from es_acg.utils.serialization import encode_json

type Headers = Mapping[str, str]
# One path of `filter_path`, split at its dots.
type _FilterPath = tuple[str, ...]

# The limit on a search's body, both before and after decompression.
MAX_BODY_BYTES = 10 * 2**20
# The limit on a request line, and on one header.
MAX_HEADER_BYTES = 2**16
MAX_NESTING_DEPTH = 100
MAX_FILTER_PATH_LENGTH = 2000
# The headers of a response that does not come from the engine. The official clients require the product header.
DEFAULT_RESPONSE_HEADERS = {"Content-Type": "application/json", "X-Elastic-Product": "Elasticsearch"}

_HOP_BY_HOP_HEADERS = {
    "connection", "expect", "host", "keep-alive", "proxy-authenticate", "proxy-authorization", "proxy-connection",
    "te", "trailer", "transfer-encoding", "upgrade",
}  # fmt: skip
# URL parameters that the service handles itself, and does not send to the engine.
_LOCAL_PARAMETERS = ("filter_path", "pretty", "format", "source", "source_content_type", "max_concurrent_searches")
# The URL parameters that modify `q`, and their keys in a `query_string` query.
_QUERY_STRING_OPTIONS = {
    "df": "default_field",
    "analyzer": "analyzer",
    "analyze_wildcard": "analyze_wildcard",
    "default_operator": "default_operator",
    "lenient": "lenient",
}
# The result of filtering a JSON value of which nothing remains. None would be a JSON null.
_OMITTED: Any = object()


class HttpError(Exception):
    """An error response for the caller, from the engine or from the service."""

    def __init__(self, status: int, body: bytes, headers: Headers) -> None:
        super().__init__(status)
        self.status = status
        self.body = body
        self.headers = headers

    def to_json(self) -> Json:
        """Return the `error` and `status`, as in an item of an `_msearch` response."""
        try:
            error = json.loads(self.body)["error"]
        except ValueError, KeyError, TypeError:
            error = {"type": "exception", "reason": self.body[:500].decode(errors="replace")}
        return {"error": error, "status": self.status}


def build_http_error(status: int, error_type: str, reason: str) -> HttpError:
    """Return an error with `status`, whose body has `error_type` and `reason` in Elasticsearch's format."""
    cause = {"type": error_type, "reason": reason}
    body = {"error": {"root_cause": [cause], **cause}, "status": status}
    return HttpError(status, encode_json(body), DEFAULT_RESPONSE_HEADERS)


def convert_to_http_error(error: EsAcgError | HttpError) -> HttpError:
    """Return the error response that reports `error`."""
    if isinstance(error, HttpError):
        return error
    if isinstance(error, InvalidRequestError):
        return build_http_error(400, "illegal_argument_exception", str(error))
    if isinstance(error, IndexNotFoundError):
        return build_http_error(404, "index_not_found_exception", str(error))
    return build_http_error(503, "acg_unavailable_exception", str(error))


def strip_hop_by_hop_headers(headers: Headers) -> CIMultiDict[str]:
    """Return a copy of `headers` without those that apply to a single connection."""
    connection_options = {name.strip().lower() for name in headers.get("Connection", "").split(",")}
    excluded_names = _HOP_BY_HOP_HEADERS | connection_options
    return CIMultiDict((name, value) for name, value in headers.items() if name.lower() not in excluded_names)


async def read_request_body(request: web.Request) -> tuple[bytes, bytes]:
    """Return the body of `request` as it was sent, and decompressed. Neither may exceed `MAX_BODY_BYTES`."""
    size_error = build_http_error(
        413, "content_too_long_exception", f"The body of a search must be at most {MAX_BODY_BYTES // 2**20} MiB."
    )
    if (request.content_length or 0) > MAX_BODY_BYTES:
        raise size_error
    try:
        raw_body = await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise size_error from None
    body = raw_body
    if raw_body and request.headers.get("Content-Encoding", "").lower() in ("gzip", "x-gzip", "deflate"):
        try:
            # Adding 32 makes zlib detect a gzip or a zlib header.
            body = zlib.decompressobj(wbits=zlib.MAX_WBITS + 32).decompress(raw_body, MAX_BODY_BYTES + 1)
        except zlib.error as error:
            raise InvalidRequestError(f"The body does not match its Content-Encoding ({error}).") from None
    if len(body) > MAX_BODY_BYTES:
        raise size_error
    return raw_body, body


def parse_json_object(data: bytes) -> Json:
    """Parse `data` as a JSON object of at most `MAX_NESTING_DEPTH` levels. Blank `data` is an empty object."""
    depth_error = InvalidRequestError(f"The request is nested more than {MAX_NESTING_DEPTH} levels deep.")
    try:
        root = json.loads(data.strip() or b"{}")
    except RecursionError:
        raise depth_error from None
    except ValueError as error:
        raise InvalidRequestError(f"The body is not JSON: {error}.") from None
    if not isinstance(root, dict):
        raise InvalidRequestError("The body must be a JSON object.")
    containers: list[Any] = [root]
    for _ in range(MAX_NESTING_DEPTH):
        children = (child for node in containers for child in (node.values() if isinstance(node, dict) else node))
        containers = [child for child in children if isinstance(child, dict | list)]
        if not containers:
            return root
    raise depth_error


def merge_query_parameters(body: Json, parameters: Mapping[str, str]) -> tuple[Json, dict[str, str]]:
    """Move the URL `parameters` that override parts of `body` into a copy of it, as an engine does.

    Returns:
        The new body, and the parameters that remain to be sent to the engine.
    """
    body = dict(body)
    remaining = {name: value for name, value in parameters.items() if name not in _LOCAL_PARAMETERS}
    if "scroll" in remaining:
        raise build_incompatibility_error("scroll")
    for name in remaining.keys() & {"from", "size"}:
        body[name] = remaining.pop(name)
    for name in remaining.keys() & {"explain", "seq_no_primary_term", "track_total_hits", "version"}:
        body[name] = _parse_flag(remaining.pop(name))
    for name in remaining.keys() & {"docvalue_fields", "stored_fields"}:
        body[name] = remaining.pop(name).split(",")
    if "sort" in remaining:
        body["sort"] = [key.removesuffix(":desc") for key in remaining.pop("sort").split(",")]

    source_filter: Json = {}
    if "_source" in remaining:
        source = _parse_flag(remaining.pop("_source"))
        if isinstance(source, bool):
            body["_source"] = source
        else:
            source_filter["includes"] = source.split(",")
    for name in remaining.keys() & {"_source_includes", "_source_excludes"}:
        source_filter[name.removeprefix("_source_")] = remaining.pop(name).split(",")
    if source_filter:
        body["_source"] = source_filter

    if "q" in remaining:
        names = [name for name in _QUERY_STRING_OPTIONS if name in remaining]
        options = {_QUERY_STRING_OPTIONS[name]: _parse_flag(remaining.pop(name)) for name in names}
        body["query"] = {"query_string": {"query": remaining.pop("q"), **options}}
    return body, remaining


def encode_response(response: Json, parameters: Mapping[str, str]) -> bytes:
    """Serialize `response` as the URL `parameters` `filter_path` and `pretty` specify."""
    filter_path = parameters.get("filter_path", "")
    if len(filter_path) > MAX_FILTER_PATH_LENGTH:
        raise InvalidRequestError(f"[filter_path] must have at most {MAX_FILTER_PATH_LENGTH} characters.")
    paths = [path.strip() for path in filter_path.split(",") if path.strip()]
    excluded_paths = {tuple(path[1:].split(".")) for path in paths if path[0] == "-"}
    included_paths = {tuple(path.split(".")) for path in paths if path[0] != "-"}
    if excluded_paths:
        response = _filter_json(response, excluded_paths, include=False)
    if included_paths:
        response = _filter_json(response, included_paths, include=True)
    if response is _OMITTED:
        response = {}
    if _parse_flag(parameters.get("pretty", "false")) is True:
        return json.dumps(response, indent=2, ensure_ascii=False).encode(errors="backslashreplace")
    return encode_json(response)


def _filter_json(node: Any, paths: set[_FilterPath], include: bool) -> Any:
    """Return the parts of `node` that match `paths` if `include` is set, and otherwise the parts that do not."""
    if () in paths or ("**",) in paths:
        return node if include else _OMITTED
    if not paths or not isinstance(node, dict | list) or not node:
        return _OMITTED if include else node
    if isinstance(node, list):
        items = (_filter_json(item, paths, include) for item in node)
        return [item for item in items if item is not _OMITTED] or _OMITTED
    entries = ((key, _filter_json(value, _advance_paths(paths, key), include)) for key, value in node.items())
    return {key: value for key, value in entries if value is not _OMITTED} or _OMITTED


def _advance_paths(paths: set[_FilterPath], key: str) -> set[_FilterPath]:
    """Return what remains of the `paths` that match the dotted `key`. `**` matches any number of segments."""
    for segment in key.split("."):
        recursive_paths = {path for path in paths if path[:1] == ("**",)}
        paths = (paths - recursive_paths) | {path[1:] for path in recursive_paths}
        paths = recursive_paths | {path[1:] for path in paths if not path or fnmatchcase(segment, path[0])}
    return paths


def _parse_flag(value: str) -> Any:
    """Return `value` as a boolean if it is one, and otherwise unchanged. A parameter without a value is true."""
    return {"": True, "true": True, "false": False}.get(value, value)
