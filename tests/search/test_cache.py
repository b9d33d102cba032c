from concurrent.futures import ThreadPoolExecutor

from es_acg.search.cache import ByteBoundedCache

VALUE = bytes(10_000)


def test_cache_at_capacity_evicts_least_recently_used_entry():
    cache = ByteBoundedCache(25_000, len)
    cache.set_value("first", VALUE)
    cache.set_value("second", VALUE)
    cache.get_value("first")
    cache.set_value("third", VALUE)
    assert [cache.get_value(key) for key in ("first", "second", "third")] == [VALUE, None, VALUE]


def test_cache_with_oversized_value_keeps_other_entries():
    cache = ByteBoundedCache(25_000, len)
    cache.set_value("small", VALUE)
    cache.set_value("large", 3 * VALUE)
    assert (cache.get_value("small"), cache.get_value("large")) == (VALUE, None)


def test_cache_of_zero_bytes_stores_nothing():
    cache = ByteBoundedCache(0, len)
    cache.set_value("empty", b"")
    assert cache.get_value("empty") is None


def test_cache_with_concurrent_writers_stays_within_capacity():
    cache = ByteBoundedCache(55_000, len)

    def write_entries(_):
        for key in range(2000):
            cache.set_value(key % 20, VALUE)
            assert cache.get_value(key % 7) in (VALUE, None)

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(write_entries, range(4)))
    assert sum(cache.get_value(key) is not None for key in range(20)) == 5
