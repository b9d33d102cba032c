"""Prometheus metrics, summed over the worker processes."""

import os

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest, multiprocess

# The environment variable that names the directory in which several workers record their metrics.
METRICS_DIRECTORY_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
_BUCKET_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)


class ServiceMetrics:
    """The counters and the histogram of one worker."""

    def __init__(self) -> None:
        registry = CollectorRegistry()
        self._registry = registry
        self.requests = Counter("acg_requests", "HTTP requests answered.", ["status"], registry=registry)
        self.rescores = Counter("acg_rescores", "Searches with an acg clause.", ["status"], registry=registry)
        self.stage_seconds = Histogram(
            "acg_stage_seconds", "Time by stage.", ["stage"], buckets=_BUCKET_SECONDS, registry=registry
        )

    def render_text(self) -> bytes:
        """Return the metrics of all workers in Prometheus's text format."""
        registry = self._registry
        if METRICS_DIRECTORY_VARIABLE in os.environ:
            registry = CollectorRegistry()
            multiprocess.MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
        return generate_latest(registry)
