"""What every client of an engine shares: URL parsing, credentials, TLS settings, the retry policy and error mapping.

It does not import the elasticsearch package, which is slow to import. `transport.py` does.
"""

import logging
import os
import re
from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import unquote, urlsplit
lazy import ssl

from es_acg.errors import (
    AccessDeniedError,
    EsAcgError,
    IndexNotFoundError,
    IndexUnavailableError,
    InvalidInputError,
    InvalidRequestError,
)
from es_acg.settings import read_settings
from es_acg.utils.retry import RetryPolicy
from es_acg.utils.serialization import encode_base64

logger = logging.getLogger(__name__)

# A batch job retries for a minute in total, which is longer than a node takes to restart.
BATCH_RETRY_DELAYS_SECONDS = (0.25, 0.5, 1, 2, 4, 8, 15, 15, 15)
# A request that a user is waiting for is retried once.
INTERACTIVE_RETRY_DELAYS_SECONDS = (0.25,)
# The query string that makes `GET /INDEX/_mapping` return only what `parse_mapping_metadata` reads.
METADATA_QUERY = "filter_path=*.mappings._meta.acg&ignore_unavailable=true"

_TRANSIENT_STATUS_CODES = (429, 502, 503, 504)
_MIN_LOGGED_DELAY_SECONDS = 4
_DEFAULT_PORTS = {"http": 80, "https": 443}


class TransientEngineError(IndexUnavailableError):
    """The engine is unreachable or overloaded, so the request is retried."""


class RequestTooLargeError(InvalidRequestError):
    """The engine, or a proxy in front of it, rejects requests of this size."""


class IndexExistsError(InvalidRequestError):
    """Another writer created the index first."""


class UnknownFieldTypeError(InvalidRequestError):
    """A mapping has a field type that the engine and its plugins do not provide."""


class DimensionLimitError(InvalidRequestError):
    """A vector field has more dimensions than the engine allows."""


# The kinds of status 400 that code handles, by a pattern in the engine's message.
_REQUEST_ERROR_TYPES = {
    "resource_already_exists": IndexExistsError,
    "No handler for type": UnknownFieldTypeError,
    "number of dimensions .*should be in the range|Dimension value cannot be greater": DimensionLimitError,
}


def parse_index_url(index_url: str) -> tuple[str, str]:
    """Split `index_url` into the engine's URL, with an explicit port, and the name of the index.

    Raises:
        InvalidInputError: `index_url` is malformed or contains credentials. The message never repeats it.
    """
    if "@" in index_url.partition("://")[2].rpartition("/")[0]:  # A password may contain any character, even a slash.
        raise InvalidInputError("The index URL contains credentials. Put them in ES_ACG_USERNAME and ES_ACG_PASSWORD.")
    malformed = InvalidInputError("The index URL must name a host and an index, as in http://localhost:9200/photos.")
    try:
        parts = urlsplit(index_url)
        default_port = _DEFAULT_PORTS[parts.scheme]
        port = parts.port or default_port
    except ValueError, KeyError:
        raise malformed from None
    path_prefix, _, index_name = parts.path.rstrip("/").rpartition("/")
    if not (parts.hostname and index_name) or parts.query:
        raise malformed
    host = f"[{parts.hostname}]" if ":" in parts.hostname else parts.hostname
    return f"{parts.scheme}://{host}:{port}{path_prefix}", unquote(index_name)


def build_auth_headers() -> dict[str, str]:
    """Return the `Authorization` header for the credentials in the environment, or no header if there are none."""
    settings = read_settings()
    if api_key := settings.api_key.strip().removeprefix("ApiKey "):
        if not re.fullmatch(r"[!-~]+", api_key):  # The HTTP library would reject it too, and print it.
            raise InvalidInputError(
                "ES_ACG_API_KEY contains a space or a line break. Set it to the key's `encoded` value."
            )
        return {"Authorization": f"ApiKey {encode_base64(api_key.encode()) if ':' in api_key else api_key}"}
    if settings.username:
        return {"Authorization": f"Basic {encode_base64(os.fsencode(f'{settings.username}:{settings.password}'))}"}
    return {}


def get_ca_file(engine_url: str) -> str | None:
    """Return the CA file to verify `engine_url` with. None means the default CAs, or that the URL has no TLS."""
    return (engine_url.startswith("https") and read_settings().engine_ca_certs) or None


def create_tls_context(engine_url: str) -> ssl.SSLContext | None:
    """Return a client context for `engine_url`, or None if the URL has no TLS."""
    return ssl.create_default_context(cafile=get_ca_file(engine_url)) if engine_url.startswith("https") else None


def call_with_retry[T](
    function: Callable[[], T], error_type: type[Exception], delays: Sequence[float] = BATCH_RETRY_DELAYS_SECONDS
) -> T:
    """Call `function`, and again after each of `delays` seconds while it raises `error_type`.

    Each level of nested retries has its own `error_type`, so an outer level does not repeat an exhausted inner one.
    """
    return RetryPolicy(delays, lambda outcome: isinstance(outcome, error_type), on_retry=_log_retry).call(function)


def _log_retry(delay: float) -> None:
    if delay >= _MIN_LOGGED_DELAY_SECONDS:
        logger.warning("The engine is unavailable or overloaded. Retrying in %g s.", delay)


def describe_engine_error(cause: Any) -> str:
    """Return `cause`, the `error` value of an engine's response, as one line."""
    if not isinstance(cause, dict):
        return str(cause)[:300]
    root_cause = (cause.get("root_cause") or [cause])[0]
    description = f"{root_cause.get('type')}: {root_cause.get('reason')}"
    if nested_reason := (root_cause.get("caused_by") or {}).get("reason"):
        description += f" ({nested_reason})"
    return description[:600]


def convert_engine_error(status_code: int, cause: Any) -> EsAcgError:
    """Return the exception for an engine's `status_code` and `cause`, the `error` value of its response."""
    detail = describe_engine_error(cause)
    # A full disk's block has status 429, but needs an operator. One with status 503 is a cluster that is starting.
    if "cluster_block_exception" in detail and status_code != 503:
        return IndexUnavailableError(
            f"The index is blocked ({detail}). Remove the block or free disk space, and run again."
        )
    if "index_closed_exception" in detail:
        return IndexUnavailableError(f"The index is closed ({detail}). Open it, and run again.")
    if status_code == 401:
        return AccessDeniedError(
            "The engine rejected the credentials. Set ES_ACG_API_KEY, or ES_ACG_USERNAME and ES_ACG_PASSWORD."
        )
    if "field or document level security" in detail or "FLS or DLS" in detail:
        return AccessDeniedError(
            "Credentials with field- or document-level security cannot update documents. Use credentials without it."
        )
    if status_code == 403:
        return AccessDeniedError(
            f"The credentials lack a privilege ({detail}). docs/attach.md lists the privileges of each role."
        )
    if status_code == 404 and "search_context_missing" not in detail:
        return IndexNotFoundError(f"The engine has no such index ({detail}). Check the name, or run `es-acg index`.")
    if status_code == 413:
        return RequestTooLargeError("The request is larger than the engine or its proxy allows. Raise their limit.")
    if status_code == 400:
        matching_types = (kind for pattern, kind in _REQUEST_ERROR_TYPES.items() if re.search(pattern, detail))
        return next(matching_types, InvalidRequestError)(f"The engine rejected the request ({detail}).")
    error_type = TransientEngineError if status_code in _TRANSIENT_STATUS_CODES else IndexUnavailableError
    return error_type(f"The engine returned status {status_code} ({detail}). Run again when it has recovered.")
