import io
import itertools
import threading
import time

import numpy as np
import pytest
from PIL import Image

from es_acg.encoders.pipeline import (
    MAX_PENDING_BYTES,
    MAX_PENDING_ITEMS,
    embed_image,
    embed_images,
    encode_in_parallel,
    process_image,
    process_image_within_budget,
)
from es_acg.encoders.registry import get_image_encoder
from es_acg.errors import ItemError, ModelUnavailableError, SkipReason
from es_acg.images.decoding import decode_image
from tests.support.fake_encoder import FakeImageEncoder
from tests.support.websites import generate_image

SMALL_IMAGE = generate_image(0, (5, 5))


def get_thumbnail_size(features):
    return Image.open(io.BytesIO(features.thumbnail)).size


def test_process_image_returns_original_size_format_and_model_input():
    data = generate_image(1, (3000, 1500), "PNG")
    image = process_image(data, FakeImageEncoder())
    assert (image.size, image.format, get_thumbnail_size(image)) == ((3000, 1500), "PNG", (192, 96))
    assert np.array_equal(image.model_input, FakeImageEncoder().preprocess_image(decode_image(data)))


def test_process_image_within_budget_returns_none_only_for_large_image():
    data = generate_image(1, (100, 100), "PNG")
    assert process_image_within_budget(data, 40_000) == process_image(data)
    assert process_image_within_budget(data, 39_999) is None
    with pytest.raises(ItemError):
        process_image_within_budget(b"not an image", 1)


def test_process_image_without_encoder_does_not_import_numpy(run_python, tmp_path):
    program = """
import pathlib, sys
from es_acg.encoders.pipeline import process_image_within_budget
print(process_image_within_budget(pathlib.Path(sys.argv[1]).read_bytes(), 10**6).size, "numpy" in sys.modules)
"""
    (tmp_path / "image.jpg").write_bytes(SMALL_IMAGE)
    assert run_python(program, tmp_path / "image.jpg") == "(5, 5) False"


def test_encode_in_parallel_matches_embed_image_in_order():
    encoder = FakeImageEncoder()
    files = [generate_image(seed) for seed in range(20)]
    vectors = encode_in_parallel([process_image(data, encoder).model_input for data in files], encoder)
    assert np.array_equal(vectors, [embed_image(data, encoder).vector for data in files])


def test_embed_images_with_bad_items_yields_each_result_in_order():
    encoder = FakeImageEncoder()
    files = {"first": generate_image(1, (20, 10)), "text": b"not an image", "last": generate_image(2, (30, 10))}
    names = ["missing", "first", "text", "unchanged", "last"]

    def read_image(name):
        if name not in files:
            raise ItemError(SkipReason.FILE_NOT_FOUND)
        return files[name]

    results = dict(embed_images(names, encoder, has_image=lambda name: name != "unchanged", read_image=read_image))
    assert list(results) == names
    assert results["missing"].reason == SkipReason.FILE_NOT_FOUND
    assert results["text"].reason == SkipReason.NOT_AN_IMAGE
    assert results["unchanged"] is None
    for name, width in (("first", 20), ("last", 30)):
        expected = encoder.encode_images([encoder.preprocess_image(decode_image(files[name]))])[0]
        assert np.array_equal(results[name].vector, expected)
        assert get_thumbnail_size(results[name]) == (width, 10)


def test_embed_images_yields_errors_that_do_not_retain_file():
    [(_, error)] = embed_images([generate_image(1)[:700]], None, has_image=bool, read_image=bytes)
    assert error.reason == SkipReason.DAMAGED_IMAGE
    assert (error.__traceback__, error.__cause__, error.__context__) == (None, None, None)


def test_embed_images_with_long_runs_without_images_keeps_order():
    widths = [position // 4 if position % 200 < 20 else 0 for position in range(700)]
    results = list(embed_images(widths, None, has_image=bool, read_image=lambda width: generate_image(0, (width, 10))))
    assert [width for width, _ in results] == widths
    assert [get_thumbnail_size(features)[0] if features else 0 for _, features in results] == widths
    assert all(features.vector is None for _, features in results if features)


def test_embed_images_without_images_starts_no_thread_and_reads_nothing_ahead():
    threads = set(threading.enumerate())
    items = itertools.count()
    results = embed_images(items, FakeImageEncoder(), has_image=lambda _: False, read_image=bytes)
    assert list(itertools.islice(results, 3)) == [(0, None), (1, None), (2, None)]
    assert next(items) == 3
    assert set(threading.enumerate()) <= threads


def test_embed_images_overlaps_slow_reads():
    barrier = threading.Barrier(3, timeout=20)

    def read_image(_):
        barrier.wait()
        return SMALL_IMAGE

    assert len(list(embed_images("abc", None, has_image=bool, read_image=read_image))) == 3


@pytest.mark.parametrize(("padding_bytes", "max_read_ahead"), [(0, MAX_PENDING_ITEMS), (MAX_PENDING_BYTES // 8, 8)])
def test_embed_images_with_endless_source_bounds_read_ahead(padding_bytes, max_read_ahead):
    items = itertools.count()
    data = SMALL_IMAGE + bytes(padding_bytes)

    def read_image(item):
        if item == 10:
            time.sleep(0.5)
        return data

    results = embed_images(items, None, has_image=lambda _: True, read_image=read_image)
    assert [item for item, _ in itertools.islice(results, 11)] == list(range(11))
    assert next(items) <= 11 + max_read_ahead


def test_embed_images_needs_model_only_for_first_image(tmp_path):
    encoder = get_image_encoder(str(tmp_path))
    assert list(embed_images([b""], encoder, has_image=bool, read_image=bytes)) == [(b"", None)]
    with pytest.raises(ModelUnavailableError):
        list(embed_images([SMALL_IMAGE], encoder, has_image=bool, read_image=bytes))


def test_embed_images_loads_model_once_on_calling_thread():
    """Only the main thread receives the KeyboardInterrupt that cancels a download."""
    loading_threads = []
    encoder = FakeImageEncoder()
    encoder.warm_up = lambda: loading_threads.append(threading.current_thread())
    list(embed_images([SMALL_IMAGE] * 3, encoder, has_image=bool, read_image=bytes))
    assert loading_threads == [threading.current_thread()]
