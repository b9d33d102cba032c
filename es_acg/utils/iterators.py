"""Batching, prefetching and rate limiting of iterables."""

import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice


def batch_items[T](
    items: Iterable[T],
    max_count: int,
    get_size: Callable[[T], int] = lambda _: 0,
    max_bytes: int = 8 * 2**20,
    max_seconds: float = 3,
) -> Iterator[list[T]]:
    """Group `items` into batches that end at the first limit reached.

    Args:
        items: The items, which are consumed lazily.
        max_count: The maximum number of items in a batch.
        get_size: Returns the size of an item, in bytes.
        max_bytes: The total size at which a batch ends.
        max_seconds: The age at which a batch ends. It bounds the work that a slow job loses when it is killed.
    """
    batch: list[T] = []
    batch_bytes = 0
    deadline = time.monotonic() + max_seconds
    for item in items:
        batch.append(item)
        batch_bytes += get_size(item)
        if len(batch) >= max_count or batch_bytes >= max_bytes or time.monotonic() > deadline:
            yield batch
            batch = []
            batch_bytes = 0
            deadline = time.monotonic() + max_seconds
    if batch:
        yield batch


def prefetch_items[T](items: Iterable[T]) -> Iterator[T]:
    """Yield `items`, while a background thread produces the next one."""
    iterator = iter(items)

    def take_item() -> list[T]:
        return list(islice(iterator, 1))

    with ThreadPoolExecutor(1, "es-acg-prefetch") as executor:
        future = executor.submit(take_item)
        while next_items := future.result():
            future = executor.submit(take_item)
            yield next_items[0]


def limit_rate[T](items: Iterable[T], max_rate: float | None) -> Iterator[T]:
    """Yield at most `max_rate` of `items` a second, in bursts of at most one second's items. None is unlimited."""
    next_time = time.monotonic()
    for item in items:
        if max_rate:
            now = time.monotonic()
            time.sleep(max(0, next_time - now))
            next_time = max(next_time, now - 1) + 1 / max_rate
        yield item
