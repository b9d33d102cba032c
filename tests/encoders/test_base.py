"""The prompts of `ModelSpec`, and the contract that every `ImageEncoder` and `TextEncoder` meets."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from es_acg.encoders.base import DEFAULT_MODEL, DEFAULT_SPEC
from es_acg.encoders.registry import get_image_encoder, get_model_spec, get_text_encoder


@pytest.fixture(params=["fake_model", "default_model", "tiny_model"], ids=["fake", "openvino", "huggingface"])
def model_name(request):
    return DEFAULT_MODEL if request.param == "default_model" else request.getfixturevalue(request.param)


@pytest.fixture(params=["encode_texts", "encode_queries"])
def encode_texts(request, model_name):
    return getattr(get_text_encoder(model_name), request.param)


def assert_distinct_unit_rows(embeddings, row_count):
    assert embeddings.dtype == np.float32
    assert len(embeddings) == len(np.unique(embeddings, axis=0)) == row_count
    assert np.allclose(np.linalg.norm(embeddings, axis=1), 1)


@pytest.mark.parametrize(
    ("subject", "expected"),
    [
        ("dog", "a photo of a dog."),
        ("  The red car ", "a photo of a red car."),
        ("an apple", "a photo of a apple."),
        ("theater", "a photo of a theater."),
        ("{0} {name}", "a photo of a {0} {name}."),
    ],
)
def test_build_query_prompt_strips_leading_article(subject, expected):
    assert DEFAULT_SPEC.build_query_prompt(subject) == expected


def test_build_label_prompt_keeps_label_unchanged():
    assert DEFAULT_SPEC.build_label_prompt("the Dog ") == "a photo of the Dog ."


def test_encoders_have_spec_of_their_model(model_name):
    assert get_image_encoder(model_name).spec == get_text_encoder(model_name).spec == get_model_spec(model_name)
    assert get_model_spec(model_name).name == model_name


def test_encode_images_returns_distinct_unit_rows(model_name, sample_images, compute_image_embeddings):
    assert_distinct_unit_rows(compute_image_embeddings(sample_images, model_name), len(sample_images))


def test_encode_images_is_independent_of_batch_and_thread(model_name, sample_images, compute_image_embeddings):
    with ThreadPoolExecutor(6) as executor:
        single_rows = list(executor.map(lambda image: compute_image_embeddings([image], model_name), sample_images))
    assert np.array_equal(np.vstack(single_rows), compute_image_embeddings(sample_images[::-1], model_name)[::-1])


def test_encode_images_with_empty_batch_returns_no_rows(model_name):
    assert len(get_image_encoder(model_name).encode_images([])) == 0


def test_encode_texts_returns_distinct_unit_rows(encode_texts, sample_texts):
    assert_distinct_unit_rows(encode_texts(sample_texts), len(sample_texts))


def test_encode_texts_is_independent_of_batch_and_thread(encode_texts, sample_texts):
    with ThreadPoolExecutor(6) as executor:
        single_rows = list(executor.map(lambda text: encode_texts([text]), sample_texts))
    assert np.allclose(np.vstack(single_rows), encode_texts(sample_texts[::-1])[::-1], atol=1e-5)


def test_encode_texts_ignores_lone_surrogates(encode_texts):
    assert np.array_equal(encode_texts(["dog\ud83d"]), encode_texts(["dog"]))


def test_encode_texts_with_huge_text_returns_unit_row(encode_texts):
    assert_distinct_unit_rows(encode_texts(["dog " * 10**6]), 1)


def test_encode_texts_without_texts_returns_image_dimensions(
    model_name, encode_texts, sample_images, compute_image_embeddings
):
    dimensions = compute_image_embeddings(sample_images[:1], model_name).shape[1]
    assert encode_texts([]).shape == (0, dimensions)


def test_warm_up_does_not_change_embeddings(model_name):
    encoder = get_text_encoder(model_name)
    expected = encoder.encode_queries(["a photo of a dog."])
    encoder.warm_up()
    get_image_encoder(model_name).warm_up()
    assert np.array_equal(encoder.encode_queries(["a photo of a dog."]), expected)
