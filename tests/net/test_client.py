import base64
import gzip
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from es_acg.errors import ItemError, SkipReason
from es_acg.net.client import HttpClient, download_url, follow_redirects
from es_acg.utils import retry
from tests.support.websites import Response, build_endless_route, build_redirect

CONTINUE_RESPONSE = b"HTTP/1.1 100 Continue\r\n\r\n"


def test_download_url_on_many_threads_reuses_connections(website):
    client_addresses = set()

    def echo_path(handler):
        client_addresses.add(handler.client_address)
        return handler.path.encode()

    website.default_route = echo_path
    paths = [f"/{index}" for index in range(60)]
    with ThreadPoolExecutor(4) as executor:
        bodies = list(executor.map(download_url, [website.url + path for path in paths]))
    assert bodies == [path.encode() for path in paths]
    assert len(client_addresses) <= 4


@pytest.mark.usefixtures("disable_retry_delays")
def test_credentials_are_sent_only_to_their_origin_and_never_shown(website, external_site):
    website.routes["/a"] = build_redirect(f"{external_site.url}/b")
    url_with_credentials = website.url.replace("//", "//ann:s%40cret@")
    client = HttpClient([url_with_credentials, external_site.url])
    assert follow_redirects(f"{website.url}/a", client.fetch_url).status_code == 404
    assert website.requests[0].headers["authorization"] == "Basic " + base64.b64encode(b"ann:s@cret").decode()
    assert "authorization" not in map(str.lower, external_site.requests[0].headers)
    for suffix in ("/missing", ":x/", "/a"):
        with pytest.raises(ItemError) as error:
            download_url(url_with_credentials + suffix)
        assert "cret" not in str(error.value)


@pytest.mark.parametrize(
    ("route", "reason"),
    [
        (build_endless_route(b"x" * 65_536), SkipReason.RESPONSE_TOO_LARGE),
        (Response(200, {"Content-Length": 10**12}), SkipReason.RESPONSE_TOO_LARGE),
        (Response(200, {"Content-Encoding": "gzip"}, gzip.compress(bytes(5_000_000))), SkipReason.RESPONSE_TOO_LARGE),
        (Response(200, {"Content-Encoding": "gzip"}, b"not gzip"), SkipReason.INVALID_COMPRESSION),
        (build_endless_route(b"x", 0.02), SkipReason.TIMEOUT),
        (build_endless_route(b"x", 0.02, head=b"HTTP/1.1 200 OK\r\nX-Slow: "), SkipReason.TIMEOUT),
        (build_endless_route(CONTINUE_RESPONSE, 0.02, head=b""), SkipReason.TIMEOUT),
        (build_endless_route(CONTINUE_RESPONSE * 50, 0.01, head=b""), SkipReason.CONNECTION_FAILED),
        (Response(200, {"Content-Length": 99, "Connection": "close"}, b"short"), SkipReason.CONNECTION_BROKEN),
        (build_redirect("/a"), SkipReason.TOO_MANY_REDIRECTS),
        (lambda handler: build_redirect(handler.server.url.replace("http", "ftp")), SkipReason.INVALID_URL),
    ],
)
def test_fetch_url_with_invalid_or_unbounded_response_fails_quickly(website, route, reason):
    website.routes["/a"] = route
    fetch = partial(HttpClient([website.url], timeout=0.9).fetch_url, max_bytes=1_000_000)
    start_time = time.monotonic()
    with pytest.raises(ItemError) as error:
        follow_redirects(f"{website.url}/a", fetch)
    assert error.value.reason == reason
    assert time.monotonic() - start_time < 5


@pytest.mark.usefixtures("disable_retry_delays")
def test_download_url_after_dropped_connection_and_busy_status_succeeds(website):
    gzip_response = Response(200, {"Content-Encoding": "gzip"}, gzip.compress(b"ok"))
    responses = iter([None, Response(503, {"Retry-After": "0"}), gzip_response])
    website.routes["/a"] = lambda _: next(responses)
    assert download_url(f"{website.url}/a") == b"ok"


@pytest.mark.usefixtures("disable_retry_delays")
@pytest.mark.parametrize(
    ("route", "request_count", "wait_seconds"),
    [
        (lambda _: None, 3, 0),
        *((Response(status_code), 3, 2.5) for status_code in (429, 502, 503, 504)),
        (Response(503, {"Retry-After": "1"}), 3, 2),
        (Response(503, {"Retry-After": "60"}), 3, 120),
        (Response(503, {"Retry-After": "61"}), 1, 0),
        *((Response(status_code), 1, 0) for status_code in (404, 408, 500)),
    ],
)
def test_download_url_retries_only_broken_connections_and_busy_statuses(website, route, request_count, wait_seconds):
    website.routes["/a"] = route
    with pytest.raises(ItemError):
        download_url(f"{website.url}/a")
    assert (len(website.requests), retry.time.now) == (request_count, wait_seconds)
