"""The hyperparameters of an annotation model. This module is cheap to import."""

from dataclasses import dataclass

from es_acg.errors import InvalidInputError

METHODS = ("default", "rwr", "rwr-ala", "rwr-ngd", "first-passage")
# The sources of the vocabulary, in order of preference.
SOURCES = ("tags", "text", "vocabulary")
DEFAULT_RESTART_PROBABILITY = 0.65
RESTART_PROBABILITY_RANGE = (0.01, 0.99)
MAX_NEIGHBOR_COUNT = 100
MAX_TAG_COUNT = 100


@dataclass(frozen=True)
class ModelOptions:
    """Validated hyperparameters. An error names the public parameter: `method`, `restart` or `neighbours`.

    Attributes:
        method: One of `METHODS`.
        restart_probability: The probability that a random walk restarts at each step.
        neighbor_count: The number of nearest neighbors that an image is linked to. None is the method's default.
    """

    method: str = "default"
    restart_probability: float = DEFAULT_RESTART_PROBABILITY
    neighbor_count: int | None = None

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise InvalidInputError(f"Unknown method {self.method!r}. Use one of: {', '.join(METHODS)}.")
        _validate_range("restart", self.restart_probability, *RESTART_PROBABILITY_RANGE)
        _validate_range("neighbours", self.neighbor_count, 1, MAX_NEIGHBOR_COUNT)

    @property
    def effective_neighbor_count(self) -> int:
        """`neighbor_count`, or its default: 3 as in the paper, and 32 in the default method, which weights them."""
        if self.neighbor_count is not None:
            return self.neighbor_count
        return 32 if self.method == "default" else 3


def validate_tag_count(top: int | None) -> None:
    """Raise `InvalidInputError` unless `top` is None, or from 1 to `MAX_TAG_COUNT`."""
    _validate_range("top", top, 1, MAX_TAG_COUNT)


def _validate_range(name: str, value: float | None, minimum: float, maximum: float) -> None:
    if value is not None and not minimum <= value <= maximum:
        raise InvalidInputError(f"{name}={value} is out of range. Use a value from {minimum} to {maximum}.")
