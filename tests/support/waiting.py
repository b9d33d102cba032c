"""Polling for a condition that another thread or process makes true."""

import time


def wait_until(condition, timeout=30):
    """Return the first true result of `condition`. Fail the test if there is none within `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"The condition was not met within timeout={timeout} s."
        time.sleep(0.05)
    return result
