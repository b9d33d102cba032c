"""The configuration of the service."""

from dataclasses import dataclass

from es_acg.search.cache import DEFAULT_CACHE_BYTES


@dataclass(frozen=True)
class ServiceConfig:
    """The options of `es-acg serve`.

    Attributes:
        target: The path of an embedded index, or the URL of an index or of a whole cluster.
        host: The host name or IP address to listen on.
        port: The port to listen on. 0 selects a free port.
        workers: The number of worker processes.
        budget_seconds: The time limit for re-ranking. After it, a search is answered in text order.
        cache_bytes: The size of each worker's search cache. 0 disables it.
        tls_cert: The path of a PEM certificate, to serve HTTPS.
        tls_key: The path of its private key, unless `tls_cert` contains it.
    """

    target: str
    host: str = "127.0.0.1"
    port: int = 8200
    workers: int = 1
    budget_seconds: float = 2.0
    cache_bytes: int = DEFAULT_CACHE_BYTES
    tls_cert: str | None = None
    tls_key: str | None = None
