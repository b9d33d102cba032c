"""A thread pool with one task queue for each origin, so that a slow host blocks no other."""

import queue
import threading
from collections import Counter, deque
from collections.abc import Callable

from es_acg.crawlers.downloader import CrawlTask, FetchResult

MAX_THREAD_COUNT = 48
# Backpressure: a thread blocks while this many results are waiting for the consumer.
MAX_PENDING_RESULTS = 256
THREAD_NAME = "es-acg-crawl"


class HostScheduler:
    """Runs tasks on threads, which serve the origins in round-robin order.

    Args:
        run_task: Fetches one task's URL.
        get_concurrency: Takes an origin, and returns how many of its tasks may run at once.
    """

    def __init__(self, run_task: Callable[[CrawlTask], FetchResult], get_concurrency: Callable[[str], int]) -> None:
        self._run_task = run_task
        self._get_concurrency = get_concurrency
        self._lock = threading.Lock()
        self._queues: dict[str, deque[CrawlTask]] = {}
        self._running_counts: Counter[str] = Counter()
        self._results: queue.SimpleQueue[FetchResult | BaseException] = queue.SimpleQueue()
        self._result_slots = threading.Semaphore(MAX_PENDING_RESULTS)

    def submit_task(self, task: CrawlTask) -> None:
        """Queue `task`, and start a thread if its origin may run another task."""
        with self._lock:
            self._queues.setdefault(task.origin, deque()).append(task)
            if self._has_capacity(task.origin) and self._running_counts.total() < MAX_THREAD_COUNT:
                first_task = self._pop_task(task.origin)
                # A daemon thread, so that Ctrl-C does not wait for a slow response.
                threading.Thread(target=self._run_thread, name=THREAD_NAME, args=[first_task], daemon=True).start()

    def poll_result(self, timeout: float) -> FetchResult | None:
        """Return the next result, or None after `timeout` seconds. An exception that a task raised is raised here."""
        try:
            result = self._results.get(timeout=timeout)
        except queue.Empty:
            return None
        self._result_slots.release()
        if isinstance(result, BaseException):
            raise result
        return result

    def close(self) -> None:
        """Discard the queued tasks, and unblock the threads."""
        with self._lock:
            self._queues.clear()
        self._result_slots.release(MAX_THREAD_COUNT)

    def _run_thread(self, task: CrawlTask | None) -> None:
        while task:
            try:
                result: FetchResult | BaseException = self._run_task(task)
            except BaseException as error:
                result = error
            self._result_slots.acquire()
            self._results.put(result)
            with self._lock:
                self._running_counts[task.origin] -= 1
                if not self._running_counts[task.origin]:
                    del self._running_counts[task.origin]
                origin = next(filter(self._has_capacity, self._queues), None)
                task = self._pop_task(origin) if origin else None

    def _has_capacity(self, origin: str) -> bool:
        return self._running_counts[origin] < self._get_concurrency(origin)

    def _pop_task(self, origin: str) -> CrawlTask:
        """Return the next task of `origin`, and move `origin` to the end of the round-robin order."""
        tasks = self._queues.pop(origin)
        if len(tasks) > 1:
            self._queues[origin] = tasks
        self._running_counts[origin] += 1
        return tasks.popleft()
