"""The CPU count, background tasks, thread-safe lazy loading, and the BLAS threads of a search."""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

lazy from threadpoolctl import ThreadpoolController

CPU_COUNT = os.process_cpu_count() or 1

# Shared, because a new thread adds 3 ms to a query.
_BACKGROUND_EXECUTOR = ThreadPoolExecutor(4 * CPU_COUNT, "es-acg-background")


@contextmanager
def run_in_background[T](function: Callable[[], T]) -> Iterator[Callable[[], T]]:
    """Start `function` on another thread, and yield a function that returns its result. It ends with the block.

    If no thread has started it when the result is needed, the caller runs it. That happens if all threads are busy,
    or if the process was forked and so has none.
    """
    future = _BACKGROUND_EXECUTOR.submit(function)
    try:
        yield cache(lambda: function() if future.cancel() else future.result())
    finally:
        if not future.cancel():
            wait([future])


def load_once[T](load: Callable[[], T]) -> Callable[[], T]:
    """Return a function that calls `load` on first use, and caches the result.

    Concurrent callers share one attempt, and its result or exception. After a failure, the next caller retries.
    """
    lock = threading.Lock()
    latest_attempt: Future[T] | None = None

    def get_result() -> T:
        nonlocal latest_attempt
        new_attempt: Future[T] = Future()
        with lock:
            if latest_attempt is None or (latest_attempt.done() and latest_attempt.exception()):
                latest_attempt = new_attempt
            attempt = latest_attempt
        if attempt is new_attempt:
            try:
                attempt.set_result(load())
            except BaseException as error:
                attempt.set_exception(error)
        return attempt.result()

    return get_result


def use_single_blas_thread() -> AbstractContextManager[object]:
    """Return a context in which BLAS runs on one thread, and which restores the thread count on exit.

    Idle BLAS threads spin on the cores that the text encoder and the engine need, which nearly doubles the latency of
    a search. OpenBLAS has no per-thread setting, so only the main thread changes it, and two uses cannot overlap.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    return _get_blas_controller().limit(limits=1) if is_main_thread else nullcontext()


@cache
def _get_blas_controller() -> Any:
    return ThreadpoolController().select(user_api="blas")
