import pytest

from es_acg.utils.iterators import batch_items, limit_rate, prefetch_items


def test_batch_items_ends_a_batch_at_max_count_or_max_bytes():
    batches = batch_items(["a", "b", "c", "large", "d"], 3, len, max_bytes=5)
    assert list(batches) == [["a", "b", "c"], ["large"], ["d"]]


def test_batch_items_ends_a_slow_batch_after_max_seconds(rate_limiter_clock):
    batches = batch_items(limit_rate(range(6), 1), 100, max_seconds=2.5)
    assert list(batches) == [[0, 1, 2, 3], [4, 5]]


def test_limit_rate_allows_a_burst_of_one_second_after_a_stall(rate_limiter_clock):
    items = limit_rate(range(41), 10)
    next(items)
    rate_limiter_clock.sleep(60)
    assert len(list(items)) == 40
    assert rate_limiter_clock.now == pytest.approx(62.9)


def test_prefetch_items_yields_falsy_items_and_then_the_producers_error():
    def generate_items():
        yield from (0, None, [])
        raise OSError("disk full")

    items = prefetch_items(generate_items())
    assert [next(items) for _ in range(3)] == [0, None, []]
    with pytest.raises(OSError, match="disk full"):
        next(items)
