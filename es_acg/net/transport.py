"""Connection pools with an SSRF guard, and with a deadline for the whole response."""

import http.client
import io
import ipaddress
import socket
import threading
import time
from contextvars import ContextVar
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple, cast, override

from requests import PreparedRequest
from requests.adapters import HTTPAdapter
from requests.utils import get_environ_proxies, select_proxy
from urllib3 import HTTPConnectionPool, HTTPSConnectionPool, PoolManager
from urllib3.connection import HTTPConnection, HTTPSConnection
from urllib3.util.connection import create_connection

from es_acg.errors import ItemError, SkipReason
from es_acg.settings import read_settings

# After the first third of its timeout, a response that averages less than this rate times out.
MIN_BYTES_PER_SECOND = 10_000

# The timeout, in seconds, of the response that the current thread reads next.
response_timeout: ContextVar[float] = ContextVar("response_timeout")

_route_lock = threading.Lock()
# IPv4-mapped and NAT64 addresses, whose last four bytes are an IPv4 address.
_IPV4_EMBEDDING_NETWORKS = [ipaddress.IPv6Network(prefix) for prefix in ("::ffff:0:0/96", "64:ff9b::/96")]
_GLOBAL_UNICAST = ipaddress.IPv6Network("2000::/3")
# Older versions of `ipaddress` classify most of this network as global.
_PROTOCOL_ASSIGNMENTS = ipaddress.IPv4Network("192.0.0.0/24")


def is_public_address(address: str) -> bool:
    """Return whether the IP `address` is publicly routable. One that embeds an IPv4 address is classified by that."""
    ip = ipaddress.ip_address(address)
    if isinstance(ip, ipaddress.IPv4Address):
        return ip.is_global and not ip.is_multicast and ip not in _PROTOCOL_ASSIGNMENTS
    if any(ip in network for network in _IPV4_EMBEDDING_NETWORKS):
        return is_public_address(str(ipaddress.IPv4Address(ip.packed[-4:])))
    if ip.sixtofour:
        return is_public_address(str(ip.sixtofour))
    return ip.is_global and ip in _GLOBAL_UNICAST


def resolve_public_addresses(host: str) -> list[str]:
    """Return the public IP addresses of `host`.

    Raises:
        ItemError: `host` resolves only to private addresses.
    """
    records = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    addresses = [str(socket_address[0]) for *_, socket_address in records]
    public_addresses = list(filter(is_public_address, addresses))
    if not public_addresses:
        raise ItemError(SkipReason.PRIVATE_ADDRESS, f"{host} has no public IP address, and is not a trusted host")
    return public_addresses


class _DeadlineReader(io.RawIOBase):
    """Reads headers and body under one deadline. A socket timeout alone restarts with each byte received."""

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self._stream = sock.makefile("rb", buffering=0)
        timeout = response_timeout.get()
        self._deadline = time.monotonic() + timeout
        self._min_rate_deadline = time.monotonic() + timeout / 3

    @override
    def readable(self) -> bool:
        return True

    @override
    def readinto(self, buffer: Any) -> int:
        remaining_seconds = min(self._deadline, self._min_rate_deadline) - time.monotonic()
        if remaining_seconds <= 0:
            raise TimeoutError
        self._socket.settimeout(remaining_seconds)
        byte_count = self._stream.readinto(buffer) or 0
        self._min_rate_deadline += byte_count / MIN_BYTES_PER_SECOND
        return byte_count

    @override
    def close(self) -> None:
        self._stream.close()
        super().close()


class _DeadlineResponse(http.client.HTTPResponse):
    def __init__(self, sock: socket.socket, *arguments: Any, **options: Any) -> None:
        socket_adapter: Any = SimpleNamespace(makefile=lambda _: io.BufferedReader(_DeadlineReader(sock), 32_768))
        super().__init__(socket_adapter, *arguments, **options)


class _DeadlineConnection(HTTPConnection):
    response_class = _DeadlineResponse


class _PublicOnlyConnection(_DeadlineConnection):
    @override
    def _new_conn(self) -> socket.socket:
        """Connect to the IP address that was checked, so that DNS rebinding cannot replace it."""
        *first_addresses, last_address = resolve_public_addresses(self.host)[:4]
        for address in first_addresses:
            try:
                return create_connection((address, self.port), self.timeout, socket_options=self.socket_options)
            except OSError:
                continue
        return create_connection((last_address, self.port), self.timeout, socket_options=self.socket_options)


class _DeadlineAdapter(HTTPAdapter):
    """Creates thread-safe pools of deadline connections. With `public_only`, they reach only public addresses."""

    def __init__(self, *, public_only: bool) -> None:
        super().__init__(pool_maxsize=32)
        _set_connection_class(self.poolmanager, _PublicOnlyConnection if public_only else _DeadlineConnection)

    @override
    def proxy_manager_for(self, proxy: str, **options: Any) -> PoolManager:
        is_cached = proxy in self.proxy_manager
        manager: PoolManager = super().proxy_manager_for(proxy, **options)
        if not is_cached and proxy.startswith("http"):
            _set_connection_class(manager, _DeadlineConnection)
        return manager


class Route(NamedTuple):
    """How to send requests to one origin.

    Attributes:
        pool: The connections to the origin, or to its proxy.
        target_prefix: What precedes the path in the request line: the origin, for a proxy without a tunnel.
        is_proxied: Whether a proxy makes the connection to the origin.
    """

    pool: HTTPConnectionPool
    target_prefix: str
    is_proxied: bool


def get_route(origin: str, *, public_only: bool) -> Route:
    """Return the shared route to `origin`. With `public_only`, its direct connections refuse private addresses."""
    with _route_lock:  # Without the lock, two threads would each create a pool.
        return _create_route(origin, public_only)


@lru_cache(maxsize=64)
def _create_route(origin: str, public_only: bool) -> Route:
    """Configure the proxy and certificates as `requests` does. It is cached, as it takes a third of a request."""
    request = PreparedRequest()
    request.url = f"{origin}/"
    proxies = get_environ_proxies(origin)
    verify = read_settings().web_ca_certs or True
    adapter = _DeadlineAdapter(public_only=public_only)
    pool = adapter.get_connection_with_tls_context(request, verify, proxies)
    adapter.cert_verify(pool, origin, verify, None)  # type: ignore[no-untyped-call]
    target_prefix = adapter.request_url(request, proxies).removesuffix("/")
    return Route(cast(HTTPConnectionPool, pool), target_prefix, bool(select_proxy(origin, proxies)))


def _set_connection_class(manager: PoolManager, connection_class: type[HTTPConnection]) -> None:
    tls_connection_class = type("TlsConnection", (connection_class, HTTPSConnection), {})
    manager.pool_classes_by_scheme = {
        "http": type("Pool", (HTTPConnectionPool,), {"ConnectionCls": connection_class}),
        "https": type("TlsPool", (HTTPSConnectionPool,), {"ConnectionCls": tls_connection_class}),
    }
