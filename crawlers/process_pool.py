"""A pool of worker processes for parsing and decoding, and the main loop of a worker.

Each calling thread writes its task to a worker's pipe, and reads its own result. The pools of loky and pebble relay
every task through manager threads instead, which costs a crawl without vectors more than a tenth of its rate.

A worker runs this module, so it does not import the parent's `__main__`. It exits when its stdin closes, so it does
not outlive a killed parent.
"""

import gc
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import IO, Any, cast

from es_acg.errors import EsAcgError, ItemError, SkipReason, format_exception
from es_acg.utils.concurrency import CPU_COUNT
from es_acg.utils.process import ignore_decoder_warnings

MAX_WORKER_COUNT = min(CPU_COUNT, 8)

# A task fails after this many crashes. The first crash may have had another cause, such as the OOM killer.
_MAX_CRASH_COUNT = 2
_READY_MESSAGE = "ready"


class _TaskNotStartedError(Exception):
    """The worker exited before it reached this task."""


class _WorkerCrashedError(Exception):
    """The worker exited while this task was the first in its queue."""


class _WorkerProcess:
    """One worker. Tasks are pipelined: a thread sends its task without waiting for the results of earlier ones."""

    def __init__(self, preload_modules: Sequence[str], cpus: Collection[int]) -> None:
        self.pending_count = 0
        self.is_closed = False
        self._is_ready = False
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, *preload_modules],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # Only the parent receives the SIGINT of Ctrl-C.
        )
        if cpus and sys.platform == "linux":
            with suppress(OSError):  # The worker may have exited already.
                os.sched_setaffinity(self._process.pid, cpus)
        self._task_pipe = cast(IO[bytes], self._process.stdin)
        self._result_pipe = cast(IO[bytes], self._process.stdout)
        self._send_lock = threading.Lock()
        self._last_task_lock = threading.Lock()

    def run_task(self, task: Callable[[], object]) -> Any:
        """Return the result of `task`. Results arrive in order, so a thread holds a lock until it has read its own."""
        task_lock = threading.Lock()
        with task_lock:
            with self._send_lock, suppress(OSError, ValueError):  # The read below detects a closed pipe.
                previous_task_lock = self._last_task_lock
                self._last_task_lock = task_lock
                _send_message(task, self._task_pipe)
            with previous_task_lock:
                return self._read_result()

    def close(self) -> None:
        """Kill the process, and close its pipes."""
        self.is_closed = True
        self._process.kill()
        self._process.wait()
        for pipe in self._task_pipe, self._result_pipe:
            with suppress(OSError):
                pipe.close()

    def _read_result(self) -> Any:
        try:
            self._is_ready = self._is_ready or pickle.load(self._result_pipe) == _READY_MESSAGE
            return pickle.load(self._result_pipe)
        except EOFError, pickle.UnpicklingError, ValueError:
            if self.is_closed:
                raise _TaskNotStartedError from None
            self.close()
            if not self._is_ready:
                raise EsAcgError(
                    f"sys.executable={sys.executable!r} cannot start a worker process. "
                    "Run the crawl with the Python interpreter in which es-acg is installed."
                ) from None
            raise _WorkerCrashedError from None


class ProcessPool:
    """A thread-safe pool that starts another worker only when all the running ones are busy.

    Args:
        preload_modules: The modules that a worker imports before its first task.
        worker_cpus: The CPU affinity of the workers, on Linux. If it is empty, they inherit the caller's.
    """

    def __init__(self, preload_modules: Sequence[str] = (), worker_cpus: Collection[int] = ()) -> None:
        self._create_worker = partial(_WorkerProcess, preload_modules, worker_cpus)
        self._workers: list[_WorkerProcess] = []
        self._lock = threading.Lock()
        self._is_closed = False

    def start_worker(self) -> None:
        """Start the first worker, so that it is ready for the first task."""
        with self._lock:
            self._select_worker()

    def run_task[T](self, function: Callable[..., T], *arguments: object) -> T:
        """Call `function` with `arguments` in a worker. They and the result must be picklable.

        Raises:
            ItemError: `function` raised an exception or crashed the worker, or the pool is closed.
            EsAcgError: A worker cannot be started.
        """
        crash_count = 0
        while crash_count < _MAX_CRASH_COUNT:
            with self._lock:
                worker = self._select_worker()
                worker.pending_count += 1
            try:
                result = worker.run_task(partial(function, *arguments))
            except _TaskNotStartedError:
                continue
            except _WorkerCrashedError:
                crash_count += 1
                continue
            finally:
                with self._lock:
                    worker.pending_count -= 1
            if isinstance(result, ItemError):
                raise result
            return cast(T, result)
        raise ItemError(SkipReason.PARSER_FAILED, "it crashed a worker process")

    def close(self) -> None:
        """Kill the workers. Pending and later tasks fail."""
        with self._lock:
            self._is_closed = True
            for worker in self._workers:
                worker.close()

    def _select_worker(self) -> _WorkerProcess:
        if self._is_closed:
            raise ItemError(SkipReason.CANCELLED)
        self._workers = [worker for worker in self._workers if not worker.is_closed]
        if len(self._workers) < MAX_WORKER_COUNT and all(worker.pending_count for worker in self._workers):
            self._workers.append(self._create_worker())
        return min(self._workers, key=lambda worker: worker.pending_count)


def _send_message(message: object, pipe: IO[bytes]) -> None:
    pickle.dump(message, pipe)
    pipe.flush()


def _run_worker(preload_modules: Sequence[str]) -> None:
    """The entry point of a worker: read tasks from stdin until it closes, and write their results to stdout."""
    gc.set_threshold(20_000)
    ignore_decoder_warnings()
    for module_name in preload_modules:
        import_module(module_name)
    with suppress(EOFError, pickle.UnpicklingError, BrokenPipeError), sys.stdout.buffer as result_pipe:
        _send_message(_READY_MESSAGE, result_pipe)
        while True:
            _send_message(_execute_task(pickle.load(sys.stdin.buffer)), result_pipe)


def _execute_task(task: Callable[[], object]) -> object:
    try:
        return task()
    except ItemError as error:
        return error
    except Exception as error:
        return ItemError(SkipReason.PARSER_FAILED, format_exception(error))


if __name__ == "__main__":
    _run_worker(sys.argv[1:])
