"""The politeness policy: robots.txt, per-host delays and connection limits, `Retry-After`, and a circuit breaker."""

import math
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

from es_acg.crawlers.robots import MAX_ROBOTS_BYTES, RobotsRules
from es_acg.errors import ItemError, SkipReason
from es_acg.net.client import HttpClient, HttpResponse, SizeLimit, follow_redirects, is_broken_connection
from es_acg.net.urls import get_authority, get_origin
from es_acg.utils.retry import RetryPolicy

# The concurrent requests to a host that has no delay. A browser has the same limit.
MAX_CONNECTIONS_PER_HOST = 6
# A host that requests a longer delay is left for a later run.
MAX_WAIT_SECONDS = 300.0
# The circuit breaker opens after this many consecutive requests to a host got no response.
MAX_CONSECUTIVE_FAILURES = 25

# The delay after status 429 without `Retry-After`.
_DEFAULT_RATE_LIMIT_DELAY_SECONDS = 2
_ROBOTS_TTL_SECONDS = 86_400
_ROBOTS_ERROR_TTL_SECONDS = 600
# The failures that the circuit breaker counts.
_NO_RESPONSE_REASONS = (SkipReason.TIMEOUT, SkipReason.CONNECTION_FAILED)
# The failures of a robots.txt request that concern the whole origin, and are reported under their own reason.
_UNREACHABLE_REASONS = (SkipReason.PRIVATE_ADDRESS, SkipReason.CONNECTION_FAILED, SkipReason.TLS_FAILED)


def should_retry_request(outcome: object) -> bool:
    """Return whether to repeat, within this run, a request whose `outcome` is a response or an exception."""
    if isinstance(outcome, HttpResponse):
        return outcome.status_code >= 500 or outcome.status_code in (408, 429)
    return is_broken_connection(outcome)


_RETRY_POLICY = RetryPolicy((0.5, 1.5), should_retry_request)


@dataclass
class _HostState:
    # A host with a delay gets one request at a time, under `request_lock`. Any other has `connection_slots`.
    request_lock: threading.Lock = field(default_factory=threading.Lock)
    connection_slots: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(MAX_CONNECTIONS_PER_HOST))
    crawl_delay: float = 0.0
    last_response_time: float = -math.inf
    paused_until: float = -math.inf
    consecutive_failures: int = 0


@dataclass
class _RobotsCacheEntry:
    lock: threading.Lock = field(default_factory=threading.Lock)
    result: RobotsRules | ItemError = field(default_factory=RobotsRules)
    expiry_time: float = -math.inf


class PolitenessPolicy:
    """Sends requests through `client`, with at least `delay` seconds between two to one host. It is thread-safe."""

    def __init__(self, client: HttpClient, delay: float) -> None:
        self._client = client
        self._delay = delay
        self._closed_event = threading.Event()
        self._hosts: dict[str, _HostState] = {}
        self._robots_cache: dict[str, _RobotsCacheEntry] = {}

    def fetch_url(self, url: str, headers: Mapping[str, str], max_bytes: SizeLimit) -> HttpResponse:
        """Request `url` with `headers`, up to three times, and read at most `max_bytes`. A redirect is returned.

        Raises:
            ItemError: robots.txt disallows `url` or is unavailable, or the request failed.
        """
        if not self.get_robots_rules(url).is_allowed(url):
            raise ItemError(SkipReason.ROBOTS_DISALLOWED)
        return self._fetch_with_retry(url, headers, max_bytes)

    def has_delay(self, url: str) -> bool:
        """Return whether the requests to the host of `url` have a delay between them."""
        return bool(self._delay or self._get_host_state(url).crawl_delay)

    def get_robots_rules(self, url: str) -> RobotsRules:
        """Return the cached robots.txt rules for the origin of `url`.

        Raises:
            ItemError: robots.txt is unavailable, so no URL of the origin may be requested.
        """
        origin = get_origin(url)
        entry = self._robots_cache.get(origin) or self._robots_cache.setdefault(origin, _RobotsCacheEntry())
        with entry.lock:
            if time.monotonic() > entry.expiry_time:
                try:
                    entry.result = self._fetch_robots_rules(origin)
                    entry.expiry_time = time.monotonic() + _ROBOTS_TTL_SECONDS
                    self._get_host_state(url).crawl_delay = entry.result.crawl_delay
                except ItemError as error:
                    entry.result = error
                    entry.expiry_time = time.monotonic() + _ROBOTS_ERROR_TTL_SECONDS
            result = entry.result
        if isinstance(result, RobotsRules):
            return result
        if result.reason in _UNREACHABLE_REASONS:
            raise ItemError(result.reason, "while requesting robots.txt")
        raise ItemError(SkipReason.ROBOTS_UNAVAILABLE, result.label)

    def close(self) -> None:
        """Cancel the requests that are waiting for their host, and all later ones."""
        self._closed_event.set()

    def _fetch_robots_rules(self, origin: str) -> RobotsRules:
        fetch = partial(self._fetch_with_retry, headers={}, max_bytes=MAX_ROBOTS_BYTES, truncate=True)
        response = follow_redirects(f"{origin}/robots.txt", fetch)
        if response.status_code >= 500 or response.status_code == 429:
            raise response.build_error()
        return RobotsRules(response.body)

    def _get_host_state(self, url: str) -> _HostState:
        authority = get_authority(url)
        return self._hosts.get(authority) or self._hosts.setdefault(authority, _HostState())

    def _fetch_with_retry(
        self, url: str, headers: Mapping[str, str], max_bytes: SizeLimit, *, truncate: bool = False
    ) -> HttpResponse:
        host = self._get_host_state(url)

        def send_request() -> HttpResponse:
            with host.request_lock if self.has_delay(url) else host.connection_slots:
                self._wait_for_host(host)
                try:
                    response = self._client.fetch_url(url, headers, max_bytes, truncate=truncate)
                except ItemError as error:
                    if error.reason in _NO_RESPONSE_REASONS:
                        host.consecutive_failures += 1
                    raise
                finally:
                    host.last_response_time = time.monotonic()
                host.consecutive_failures = 0
                if response.status_code >= 400:
                    default_delay = _DEFAULT_RATE_LIMIT_DELAY_SECONDS if response.status_code == 429 else 0
                    resume_time = host.last_response_time + (response.retry_after_seconds or default_delay)
                    host.paused_until = max(host.paused_until, resume_time)
                return response

        return _RETRY_POLICY.call(send_request)

    def _wait_for_host(self, host: _HostState) -> None:
        if host.consecutive_failures >= MAX_CONSECUTIVE_FAILURES:
            raise ItemError(SkipReason.HOST_DOWN, f"{MAX_CONSECUTIVE_FAILURES} consecutive requests got no response")
        while not self._closed_event.is_set():
            now = time.monotonic()
            requested_seconds = max(host.paused_until, host.last_response_time + host.crawl_delay) - now
            if requested_seconds > MAX_WAIT_SECONDS:
                raise ItemError(SkipReason.RETRY_AFTER_TOO_LONG, f"in {requested_seconds:,.0f} s")
            wait_seconds = max(requested_seconds, host.last_response_time + self._delay - now)
            if wait_seconds <= 0:
                return
            self._closed_event.wait(wait_seconds)
        raise ItemError(SkipReason.CANCELLED)
