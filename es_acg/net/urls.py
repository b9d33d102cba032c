"""URL normalization, and access to the components of a URL."""

import re
from urllib.parse import unquote, urljoin, urlsplit

lazy from urllib3.util import parse_url  # Most URLs take the fast path, and jobs on local files need none of urllib3.

MAX_URL_LENGTH = 4096

_DEFAULT_PORTS = {"http": 80, "https": 443}
_SPACE_AND_CONTROL_CHARACTERS = "".join(map(chr, range(0x21)))
_BARE_PERCENT = re.compile(r"%(?![0-9a-fA-F]{2})")
_ESCAPED_UNRESERVED = re.compile(r"%(2[de]|3\d|[46][1-9a-f]|[57][\da]|5f|7e)", re.IGNORECASE)
# The fast path of `normalize_url`: a URL that matches needs no change.
_NORMALIZED_URL = re.compile(r"https?://[a-z0-9.-]+(:(?!80/|443/)(?:[1-9]\d{0,3}|[1-5]\d{4}))?(/\w[\w.-]*)+", re.ASCII)


def is_url(location: str) -> bool:
    """Return whether `location` is a URL of any scheme, as opposed to a file path."""
    return "://" in location[:20] or location.startswith("data:")


def normalize_url(reference: str, base_url: str = "") -> str | None:
    """Resolve `reference` against `base_url` as a browser does, and remove its fragment and credentials.

    Returns:
        The absolute URL in canonical form, or None if it is not a valid http or https URL.
    """
    if len(reference) > MAX_URL_LENGTH:
        return None
    reference = reference.strip(_SPACE_AND_CONTROL_CHARACTERS).partition("#")[0]
    path, separator, query = reference.partition("?")
    try:
        url = urljoin(base_url, path.replace("\\", "/") + separator + query)
        if _NORMALIZED_URL.fullmatch(url):
            return url
        url = _BARE_PERCENT.sub("%25", urlsplit(url).geturl())
        parts = parse_url(_ESCAPED_UNRESERVED.sub(lambda match: unquote(match[0]), url))
    except ValueError:
        return None
    if parts.scheme not in _DEFAULT_PORTS or not parts.host:
        return None
    port = "" if parts.port in (None, _DEFAULT_PORTS[parts.scheme]) else f":{parts.port}"
    return f"{parts.scheme}://{parts.host}{port}{parts.request_uri}"


def get_origin(url: str) -> str:
    """Return the scheme, host and port of the normalized `url`, such as `https://example.org:8443`."""
    return url[: url.index("/", 8)]


def get_authority(url: str) -> str:
    """Return the host and port of the normalized `url` or origin, such as `example.org:8443`."""
    return url.split("/", 3)[2]


def get_host(url: object) -> str:
    """Return the lowercase host of `url`, which may be any value. It is empty unless `url` is a URL with a host."""
    if not isinstance(url, str) or not is_url(url):
        return ""
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def get_credentials(url: str) -> str | None:
    """Return the `username:password` of `url`, if it has them. A normalized URL never does."""
    parts = urlsplit(url.strip())
    return None if parts.username is None else unquote(f"{parts.username}:{parts.password or ''}")
