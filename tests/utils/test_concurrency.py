import threading
import time
from concurrent.futures import ThreadPoolExecutor

from es_acg.utils.concurrency import load_once


def test_load_once_shares_failure_among_waiting_threads_and_then_retries():
    attempt_count = 0
    barrier = threading.Barrier(4)

    def load_model():
        nonlocal attempt_count
        attempt_count += 1
        if attempt_count == 1:
            time.sleep(0.5)
            raise OSError
        return "model"

    get_model = load_once(load_model)

    def get_model_concurrently():
        barrier.wait()
        return get_model()

    with ThreadPoolExecutor(4) as executor:
        futures = [executor.submit(get_model_concurrently) for _ in range(4)]
    assert all(isinstance(future.exception(), OSError) for future in futures)
    assert (get_model(), get_model(), attempt_count) == ("model", "model", 2)
