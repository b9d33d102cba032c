"""Runs searches off the event loop, with admission control and a time budget."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

from es_acg.document import Json
from es_acg.errors import EsAcgError, InvalidRequestError, RerankSkippedError
from es_acg.search.cache import SearchCache
from es_acg.search.pipeline import SearchPipeline
from es_acg.search.request import parse_search_request
from es_acg.service.config import ServiceConfig
from es_acg.service.metrics import ServiceMetrics
from es_acg.service.protocol import HttpError
from es_acg.storage.base import SearchableIndex
from es_acg.storage.engine.client import describe_engine_error
from es_acg.utils.concurrency import CPU_COUNT

logger = logging.getLogger(__name__)

# The number of queries that may wait at one admission controller.
MAX_QUEUE_LENGTH = 100
# A waiting query holds its image file in memory, so that queue is shorter.
MAX_IMAGE_QUEUE_LENGTH = 16
# A slow ranker takes seconds, so it has this multiple of the time budget, and its own admission controller.
SLOW_RANKER_BUDGET_FACTOR = 15
# The number of queries with an image that may run at once, which bounds the memory for decoding. They have the slow
# rankers' time budget, because the first one loads the image encoder.
MAX_CONCURRENT_IMAGE_QUERIES = 2
# The weight of the latest query in the exponential moving average of query durations.
_SMOOTHING_FACTOR = 0.1


class AdmissionController:
    """A concurrency limit with a bounded queue, which rejects a query at once if it is expected to miss its deadline.

    Args:
        max_concurrency: The number of queries that may run at once.
        max_queue_length: The number of queries that may wait.
    """

    def __init__(self, max_concurrency: int, max_queue_length: int = MAX_QUEUE_LENGTH) -> None:
        self._max_concurrency = max_concurrency
        self._max_queue_length = max_queue_length
        self._semaphore = threading.Semaphore(max_concurrency)
        self._lock = threading.Lock()
        self._mean_duration_seconds = 0.0
        self.query_count = 0  # Running and waiting.

    @contextmanager
    def admit_query(self, deadline: float) -> Iterator[None]:
        """Wait until the query in the block may run.

        Raises:
            RerankSkippedError: The queue is full, or waiting would make the query miss `deadline`, a value of
                `time.monotonic`.
        """
        overload_error = RerankSkippedError("timeout: the service is too busy to re-rank this query within its budget")
        with self._lock:
            queue_position = self.query_count - self._max_concurrency + 1
            expected_wait = queue_position * self._mean_duration_seconds / self._max_concurrency
            max_wait = deadline - time.monotonic() - self._mean_duration_seconds
            if queue_position > 0 and (queue_position > self._max_queue_length or expected_wait > max_wait):
                raise overload_error
            self.query_count += 1
        try:
            if not self._semaphore.acquire(timeout=max(max_wait, 0)):
                raise overload_error
            start_time = time.monotonic()
            try:
                yield
            finally:
                self._semaphore.release()
                duration = time.monotonic() - start_time
                self._mean_duration_seconds += _SMOOTHING_FACTOR * (duration - self._mean_duration_seconds)
        finally:
            with self._lock:
                self.query_count -= 1


class SearchExecutor:
    """Runs each request's `SearchPipeline` in a thread, within the limits of `config`, and updates `metrics`."""

    def __init__(self, config: ServiceConfig, metrics: ServiceMetrics) -> None:
        self._budget_seconds = config.budget_seconds
        self._metrics = metrics
        self._cache = SearchCache(config.cache_bytes)
        self._fast_admission = AdmissionController(max(2, 2 * CPU_COUNT // config.workers))
        self._slow_admission = AdmissionController(1)
        self._image_admission = AdmissionController(MAX_CONCURRENT_IMAGE_QUERIES, MAX_IMAGE_QUEUE_LENGTH)
        # Most of these threads are blocked: in one of the queues, or on the engine.
        self._thread_pool = ThreadPoolExecutor(3 * MAX_QUEUE_LENGTH, "es-acg-search")

    async def execute_search(self, searcher: SearchableIndex, body: Json) -> Json:
        """Return the response of `searcher` to `body`, which has an `acg` clause.

        If re-ranking fails or exceeds the time budget, the hits are in text order.

        Raises:
            IndexUnavailableError: That happened to a request without a text order, such as a search by an image alone.
        """
        request = parse_search_request(body)
        budget_seconds = self._budget_seconds
        admission = self._fast_admission
        if request.is_slow or request.image is not None:
            budget_seconds *= SLOW_RANKER_BUDGET_FACTOR
            admission = self._slow_admission if request.is_slow else self._image_admission
        start_time = time.monotonic()
        pipeline = SearchPipeline(searcher, self._cache, partial(admission.admit_query, start_time + budget_seconds))
        try:
            # After a timeout the thread runs to completion, so that a retry finds the ranking in the cache.
            async with asyncio.timeout(budget_seconds):
                response = await self.run_in_thread(pipeline.execute_search, request)
        except InvalidRequestError:
            raise
        except Exception as error:
            # If the caller's request is the cause, this search fails too, and the caller gets the engine's error.
            skip_error = RerankSkippedError(_describe_failure(error, budget_seconds))
            response = await self.run_in_thread(pipeline.search_in_text_order, request, skip_error)
        self._metrics.rescores.labels(response["acg"]["status"]).inc()
        stage_seconds = pipeline.timer.get_stage_seconds() | {"total": time.monotonic() - start_time}
        for stage, seconds in stage_seconds.items():
            self._metrics.stage_seconds.labels(stage).observe(seconds)
        return response

    async def run_in_thread[*Arguments, Result](
        self, function: Callable[[*Arguments], Result], *arguments: *Arguments
    ) -> Result:
        """Call the blocking `function` with `arguments` in the thread pool."""
        return await asyncio.get_running_loop().run_in_executor(self._thread_pool, function, *arguments)

    def close(self) -> None:
        """Cancel the searches that have not started, without waiting for the others."""
        self._thread_pool.shutdown(wait=False, cancel_futures=True)


def _describe_failure(error: Exception, budget_seconds: float) -> str:
    """Return the `acg.reason` of a search whose re-ranking raised `error`, and log an unexpected error."""
    if isinstance(error, TimeoutError):
        return f"timeout: re-ranking exceeded the budget of {budget_seconds:g} s"
    if isinstance(error, HttpError):
        return f"the engine rejected the window search ({describe_engine_error(error.to_json()['error'])})"
    if isinstance(error, EsAcgError):
        return str(error)
    logger.error("Re-ranking failed. The hits are returned in text order.", exc_info=error)
    return "re-ranking failed: see the service's log"
