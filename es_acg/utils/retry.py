"""The one retry loop. The engine client and the web client each configure it with a `RetryPolicy`."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

lazy import tenacity  # Imported on the first call, which keeps it out of commands that make none.


@dataclass(frozen=True)
class RetryPolicy:
    """Which failures to retry, and when.

    Attributes:
        delays: The seconds to wait before each retry. Its length is the maximum number of retries.
        should_retry: Takes an attempt's return value, or the exception that it raised.
        get_min_delay: Takes the same, and returns the least number of seconds to wait, such as a `Retry-After`.
        on_retry: Is called with the delay before each wait, for logging.
    """

    delays: Sequence[float]
    should_retry: Callable[[Any], bool]
    get_min_delay: Callable[[Any], float] = lambda _: 0
    on_retry: Callable[[float], None] = lambda _: None

    def call[T](self, function: Callable[[], T], sleep: Callable[[float], object] | None = None) -> T:
        """Call `function` until an attempt is not to be retried. Return its value, or raise its exception.

        Args:
            function: Makes one attempt.
            sleep: Replaces `time.sleep`, for a wait that can be cancelled.
        """

        def get_outcome(state: tenacity.RetryCallState) -> Any:
            assert state.outcome is not None
            return state.outcome.exception() or state.outcome.result()

        def get_delay(state: tenacity.RetryCallState) -> float:
            return max(self.delays[state.attempt_number - 1], self.get_min_delay(get_outcome(state)))

        retrying = tenacity.Retrying(
            retry=lambda state: state.attempt_number <= len(self.delays) and self.should_retry(get_outcome(state)),
            wait=get_delay,
            before_sleep=lambda state: self.on_retry(state.upcoming_sleep),
            sleep=sleep or time.sleep,  # type: ignore[arg-type]
        )
        return retrying(function)
