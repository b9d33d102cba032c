import pytest

from es_acg.utils.retry import RetryPolicy


def build_attempt(*outcomes):
    remaining = list(outcomes)

    def run_attempt():
        outcome = remaining.pop(0)
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    return run_attempt


def is_retryable(outcome):
    return isinstance(outcome, TimeoutError) or outcome == "busy"


def test_call_retries_errors_and_results_after_each_delay():
    delays = []
    attempt = build_attempt(TimeoutError(), "busy", "done")
    assert RetryPolicy((1, 2, 4), is_retryable).call(attempt, delays.append) == "done"
    assert delays == [1, 2]


def test_call_without_delays_left_gives_the_last_outcome():
    policy = RetryPolicy((0,), is_retryable)
    assert policy.call(build_attempt(TimeoutError(), "busy")) == "busy"
    with pytest.raises(TimeoutError, match="second"):
        policy.call(build_attempt(TimeoutError("first"), TimeoutError("second")))


@pytest.mark.parametrize("error_type", [ValueError, KeyboardInterrupt])
def test_call_raises_a_permanent_error_at_once(error_type):
    with pytest.raises(error_type):
        RetryPolicy((0,), is_retryable).call(build_attempt(error_type(), "done"))


def test_call_waits_at_least_the_minimum_delay_and_reports_it():
    delays, reported_delays = [], []
    policy = RetryPolicy((1, 8), is_retryable, get_min_delay=lambda _: 5, on_retry=reported_delays.append)
    policy.call(build_attempt("busy", "busy", "done"), delays.append)
    assert delays == reported_delays == [5, 8]
