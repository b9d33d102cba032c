"""Admission control."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from es_acg.errors import RerankSkippedError
from es_acg.service.executor import AdmissionController
from tests.support.clock import FakeClock
from tests.support.waiting import wait_until


@pytest.fixture
def thread_pool():
    with ThreadPoolExecutor(4) as executor:
        yield executor


def run_query(controller, timeout=30, work=lambda: "done"):
    with controller.admit_query(time.monotonic() + timeout):
        return work()


def test_admit_query_runs_up_to_max_concurrency_at_once(thread_pool):
    controller = AdmissionController(max_concurrency=3)
    barrier = threading.Barrier(3, timeout=10)
    futures = [thread_pool.submit(run_query, controller, work=barrier.wait) for _ in range(3)]
    assert sorted(future.result() for future in futures) == [0, 1, 2]
    assert controller.query_count == 0


def test_admit_query_above_max_concurrency_waits_for_running_query(thread_pool):
    controller = AdmissionController(max_concurrency=1)
    with controller.admit_query(time.monotonic() + 30):
        future = thread_pool.submit(run_query, controller)
        wait_until(lambda: controller.query_count == 2)
        assert not future.done()
    assert future.result(10) == "done"


def test_admit_query_with_full_queue_rejects_immediately(thread_pool):
    controller = AdmissionController(max_concurrency=1, max_queue_length=2)
    with controller.admit_query(time.monotonic() + 30):
        queued_futures = [thread_pool.submit(run_query, controller) for _ in range(2)]
        wait_until(lambda: controller.query_count == 3)
        assert isinstance(thread_pool.submit(run_query, controller).exception(10), RerankSkippedError)
    assert [future.result(10) for future in queued_futures] == ["done", "done"]


def test_admit_query_rejects_waiting_query_at_its_deadline():
    controller = AdmissionController(max_concurrency=1)
    with controller.admit_query(time.monotonic() + 30):
        with pytest.raises(RerankSkippedError, match="too busy"):
            run_query(controller, timeout=0.05)
        assert controller.query_count == 1
    assert run_query(controller) == "done"


def test_admit_query_rejects_immediately_only_if_expected_wait_misses_deadline(thread_pool, monkeypatch):
    clock = FakeClock()
    monkeypatch.setattr("es_acg.service.executor.time", clock)
    controller = AdmissionController(max_concurrency=1)

    def run_timed_query(timeout, duration=0):
        with controller.admit_query(clock.now + timeout):
            clock.sleep(duration)

    for _ in range(100):
        run_timed_query(timeout=100, duration=20)
    # A queued query now expects to wait for 20 s, and to run for 20 s.
    with controller.admit_query(clock.now + 100):
        assert isinstance(thread_pool.submit(run_timed_query, timeout=39).exception(10), RerankSkippedError)
        future = thread_pool.submit(run_timed_query, timeout=41)
        wait_until(lambda: controller.query_count == 2)
    assert future.exception(10) is None


def test_admit_query_with_free_capacity_ignores_expired_deadline():
    assert run_query(AdmissionController(max_concurrency=1), timeout=-1) == "done"


def test_admit_query_after_exception_releases_capacity():
    controller = AdmissionController(max_concurrency=1, max_queue_length=0)
    with pytest.raises(ZeroDivisionError):
        run_query(controller, work=lambda: 1 / 0)
    assert run_query(controller, timeout=0) == "done"
