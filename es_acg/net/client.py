"""HTTP GET with limits on time, size and redirects. An error message shows no part of a URL but its host."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from http.client import HTTPException
from importlib.metadata import version
from urllib.parse import quote

import urllib3

from es_acg.errors import ItemError, SkipReason
from es_acg.net import ROBOT_NAME
from es_acg.net.transport import get_route, resolve_public_addresses, response_timeout
from es_acg.net.urls import get_credentials, get_host, get_origin, normalize_url
from es_acg.settings import read_settings
from es_acg.utils.retry import RetryPolicy

USER_AGENT = f"{ROBOT_NAME}/{version('es-acg')} (crawler for a picture search index)"
DEFAULT_TIMEOUT_SECONDS = 60.0
MAX_RESPONSE_BYTES = 100_000_000
MAX_REDIRECTS = 10
# The statuses with which a server reports that it is overloaded.
BUSY_STATUS_CODES = (429, 502, 503, 504)

# The maximum size of a decompressed body, or a function that derives it from the response's headers.
type SizeLimit = int | Callable[[Mapping[str, str]], int]

_DOWNLOAD_BACKOFF_SECONDS = (0.5, 2.0)
_DEFAULT_HEADERS = {"Accept": "*/*", "Accept-Encoding": "gzip, deflate"}
_TRANSPORT_ERRORS = (OSError, ValueError, HTTPException, urllib3.exceptions.HTTPError)


@dataclass(frozen=True)
class HttpResponse:
    """The response to a request for `url`. Its `body` is empty unless `status_code` is 2xx."""

    url: str
    status_code: int
    headers: urllib3.HTTPHeaderDict
    body: bytes

    @property
    def is_success(self) -> bool:
        """Whether `status_code` is 2xx."""
        return 200 <= self.status_code < 300

    @property
    def redirect_url(self) -> str | None:
        """The normalized target, if this is a redirect. Raises `ItemError` if it is not an http or https URL."""
        if self.status_code not in (301, 302, 303, 307, 308) or "Location" not in self.headers:
            return None
        location = self.headers["Location"].encode("latin-1").decode(errors="surrogateescape")
        if url := normalize_url(location, self.url):
            return url
        raise ItemError(SkipReason.INVALID_URL, "the Location of a redirect is not an http or https URL")

    @property
    def retry_after_seconds(self) -> float:
        """The delay that the `Retry-After` header requests. It is 0 if the header is missing or invalid."""
        with suppress(KeyError, ValueError, OverflowError, urllib3.exceptions.InvalidHeader):
            return urllib3.Retry().parse_retry_after(self.headers["Retry-After"])
        return 0

    def build_error(self) -> ItemError:
        """Return the error that reports `status_code`."""
        return ItemError(SkipReason.HTTP_STATUS, f"from {get_host(self.url)}", self.status_code)


class HttpClient:
    """A thread-safe client that connects only to public IP addresses and to trusted hosts.

    Args:
        trusted_urls: URLs that the user supplied. Their hosts may be private, and their credentials are sent to
            their own origins.
        timeout: The seconds allowed for one whole response.
        origin_filter: Takes an origin on a trusted host, and returns False to treat it as untrusted.
    """

    def __init__(
        self,
        trusted_urls: Iterable[str],
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
        origin_filter: Callable[[str], bool] = lambda _: True,
    ) -> None:
        credentials = {url: get_credentials(raw_url) for raw_url in trusted_urls if (url := normalize_url(raw_url))}
        contact = quote(read_settings().contact.strip(), safe="@:/+?=& ")
        self._timeout = timeout
        self._origin_filter = origin_filter
        self._headers = {**_DEFAULT_HEADERS, "User-Agent": f"{USER_AGENT} ({contact})" if contact else USER_AGENT}
        self._trusted_hosts = set(map(get_host, credentials))
        self._auth_headers = {
            get_origin(url): urllib3.make_headers(basic_auth=userinfo.encode().decode("latin-1"))
            for url, userinfo in credentials.items()
            if userinfo
        }

    def fetch_url(
        self,
        url: str,
        headers: Mapping[str, str] | None = None,
        max_bytes: SizeLimit = MAX_RESPONSE_BYTES,
        *,
        truncate: bool = False,
    ) -> HttpResponse:
        """Send one GET request, without retrying it or following a redirect.

        Args:
            url: A normalized URL.
            headers: Additional request headers.
            max_bytes: The limit on the decompressed body.
            truncate: Whether a longer body is truncated instead of rejected.

        Raises:
            ItemError: No complete response arrived within the limits.
        """
        try:
            raw_response = self._send_request(url, headers or {})
            try:
                body = b""
                if 200 <= raw_response.status < 300:
                    if callable(max_bytes):
                        max_bytes = max_bytes(raw_response.headers)
                    body = _read_body(raw_response, max_bytes, truncate)
                elif raw_response.length_remaining is not None and raw_response.length_remaining < 16_384:
                    raw_response.drain_conn()  # A drained connection can be reused.
                return HttpResponse(url, raw_response.status, raw_response.headers, body)
            finally:
                raw_response.close()
                raw_response.release_conn()
        except _TRANSPORT_ERRORS as error:
            # The cause is omitted, because its message may contain the URL's path or a proxy's credentials.
            raise ItemError(_classify_error(error), f"from {get_host(url)}") from None

    def _send_request(self, url: str, headers: Mapping[str, str]) -> urllib3.BaseHTTPResponse:
        origin = get_origin(url)
        host = get_host(origin)
        is_trusted = host in self._trusted_hosts and self._origin_filter(origin)
        route = get_route(origin, public_only=not is_trusted)
        if route.is_proxied and not is_trusted:
            resolve_public_addresses(host)  # The proxy makes the connection, so only the host name can be checked.
        response_timeout.set(self._timeout)
        return route.pool.urlopen(
            "GET",
            route.target_prefix + url[len(origin) :],
            headers={**self._headers, **self._auth_headers.get(origin, {}), **headers},
            timeout=self._timeout / 3,
            retries=False,
            redirect=False,
            assert_same_host=False,
            preload_content=False,
        )


def follow_redirects(url: str, fetch: Callable[[str], HttpResponse]) -> HttpResponse:
    """Return the first response that is not a redirect.

    Args:
        url: The normalized URL of the first hop.
        fetch: Requests the URL of one hop. It may raise `ItemError` to reject that hop.
    """
    for _ in range(MAX_REDIRECTS + 1):
        response = fetch(url)
        redirect_url = response.redirect_url
        if not redirect_url:
            return response
        url = redirect_url
    raise ItemError(SkipReason.TOO_MANY_REDIRECTS, f"more than {MAX_REDIRECTS}")


def download_url(url: str, client: HttpClient | None = None) -> bytes:
    """Return the body at `url`, following redirects and making up to three attempts. It is thread-safe.

    Args:
        url: Any spelling of a URL.
        client: Decides which hosts are trusted. By default, only the host of `url` is.

    Raises:
        ItemError: `url` is invalid, the request failed, or the status is not 2xx.
    """
    normalized_url = normalize_url(url)
    if not normalized_url:
        raise ItemError(SkipReason.INVALID_URL, "not a valid http or https URL")
    fetch = (client or HttpClient([url])).fetch_url
    backoffs = iter(_DOWNLOAD_BACKOFF_SECONDS)

    def should_retry(outcome: object) -> bool:
        if isinstance(outcome, HttpResponse):
            return outcome.status_code in BUSY_STATUS_CODES and outcome.retry_after_seconds <= DEFAULT_TIMEOUT_SECONDS
        return is_broken_connection(outcome)

    def get_delay(outcome: object) -> float:
        backoff = next(backoffs)
        if isinstance(outcome, HttpResponse):
            return outcome.retry_after_seconds or backoff
        return 0  # A broken connection is usually a stale one from the pool.

    response = RetryPolicy((0, 0), should_retry, get_delay).call(lambda: follow_redirects(normalized_url, fetch))
    if not response.is_success:
        raise response.build_error()
    return response.body


def is_broken_connection(outcome: object) -> bool:
    """Return whether the `outcome` of a request is the error for a connection that closed prematurely."""
    return isinstance(outcome, ItemError) and outcome.reason == SkipReason.CONNECTION_BROKEN


def _read_body(response: urllib3.BaseHTTPResponse, max_bytes: int, truncate: bool) -> bytes:
    size_error = ItemError(SkipReason.RESPONSE_TOO_LARGE, f"over {max_bytes:,} bytes")
    if not truncate and (response.length_remaining or 0) > max_bytes:
        raise size_error
    chunks: list[bytes] = []
    byte_count = 0
    # After the stream has closed, only a decompressor can still hold data.
    while not (chunks and response.closed and "Content-Encoding" not in response.headers):
        chunk = response.read(262_144, decode_content=True)
        if not chunk:
            break
        chunks.append(chunk)
        byte_count += len(chunk)
        if byte_count > max_bytes:
            if not truncate:
                raise size_error
            break
    return b"".join(chunks)[:max_bytes]


def _classify_error(error: BaseException) -> SkipReason:
    causes = [error]
    while cause := causes[-1].__cause__ or causes[-1].__context__:
        causes.append(cause)
    for error_types, reason in (
        (urllib3.exceptions.SSLError, SkipReason.TLS_FAILED),
        (TimeoutError, SkipReason.TIMEOUT),
        (urllib3.exceptions.DecodeError, SkipReason.INVALID_COMPRESSION),
        ((ConnectionResetError, BrokenPipeError, urllib3.exceptions.IncompleteRead), SkipReason.CONNECTION_BROKEN),
    ):
        if any(isinstance(cause, error_types) for cause in causes):
            return reason
    return SkipReason.CONNECTION_FAILED
