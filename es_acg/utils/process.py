"""Process-wide settings. Only an entry point calls these functions: a library call leaves its host process alone."""

import gc
import warnings

lazy from threadpoolctl import threadpool_limits


def ignore_decoder_warnings() -> None:
    """Filter out Pillow's warnings about unusual files. A job reports each file that it cannot decode."""
    warnings.filterwarnings("ignore", module=r"PIL\b|pillow_heif\b")


def limit_blas_threads() -> None:
    """Run the BLAS libraries that are loaded on one thread.

    The matrices of a search are small, and idle BLAS threads spin on the cores that the model and the engine need.
    """
    threadpool_limits(1, "blas")


def reduce_gc_frequency() -> None:
    """Collect garbage less often, for a job that keeps thousands of documents in flight between its stages."""
    gc.set_threshold(200_000)
