import platform
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from es_acg.encoders.base import DEFAULT_MODEL, DEFAULT_SPEC
from es_acg.encoders.registry import get_image_encoder, get_text_encoder
from es_acg.encoders.siglip_openvino.encoder import TEXT_TOWER_ENTRY
from es_acg.linalg import normalize_rows
from es_acg.ranking.query_similarity import load_bundled_reference_pca
from es_acg.settings import read_settings

SUBJECTS_BY_TOKEN_COUNT = {
    1: ["dog", "cat", "wedding", "bridge"],
    2: ["red car", "blue car", "snow mountain", "dog food"],
    3: ["golden retriever", "old wooden door", "black leather shoes", "new york night"],
    4: ["girl with red hat", "boy with red ball", "sunset over the sea", "white cat on bed"],
    5: ["two men on the beach", "old train in the snow", "green field with white horse", "cup of coffee on table"],
    6: ["young woman reading in the park", "small boat on the blue lake", "big red bus in the city"],
}
SHORT_PROMPTS = [
    DEFAULT_SPEC.build_query_prompt(subject) for subjects in SUBJECTS_BY_TOKEN_COUNT.values() for subject in subjects
]
LONG_PROMPT = DEFAULT_SPEC.build_query_prompt("young woman reading in the big park")


@pytest.fixture(scope="module")
def text_encoder():
    return get_text_encoder(DEFAULT_MODEL)


@pytest.fixture(scope="module")
def reference_output(transformers, sample_images, sample_texts):
    """The output of transformers in float32, called as on the model card."""
    model = transformers.AutoModel.from_pretrained(DEFAULT_MODEL, revision=DEFAULT_SPEC.revision).requires_grad_(False)
    processor = transformers.AutoProcessor.from_pretrained(DEFAULT_MODEL, revision=DEFAULT_SPEC.revision)
    inputs = processor(
        text=sample_texts, images=sample_images, padding="max_length", truncation=True, return_tensors="pt"
    )
    return model(input_ids=inputs.input_ids, pixel_values=inputs.pixel_values)


def test_encode_images_matches_transformers(sample_images, compute_image_embeddings, reference_output):
    assert np.vecdot(compute_image_embeddings(sample_images), reference_output.image_embeds.numpy()).min() > 0.99


def test_encode_texts_matches_transformers(text_encoder, sample_texts, reference_output):
    assert np.vecdot(text_encoder.encode_texts(sample_texts), reference_output.text_embeds.numpy()).min() > 0.997


def test_encode_texts_is_most_similar_to_described_image(
    text_encoder, sample_texts, sample_images, compute_image_embeddings
):
    similarities = text_encoder.encode_texts(sample_texts[:2]) @ compute_image_embeddings(sample_images[:2]).T
    assert (similarities.diagonal() > similarities[::-1].diagonal() + 0.05).all()


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="AVX2 is an x86 instruction set")
def test_encode_images_limited_to_avx2_returns_similar_vectors(sample_images, run_python, tmp_path):
    program = """
import sys, numpy as np
from es_acg.encoders.registry import DEFAULT_MODEL, get_image_encoder
np.save(sys.argv[1], get_image_encoder(DEFAULT_MODEL).encode_images(np.load(sys.argv[1])))
"""
    encoder = get_image_encoder(DEFAULT_MODEL)
    batch = [encoder.preprocess_image(image) for image in sample_images[:4]]
    path = tmp_path / "array.npy"
    np.save(path, batch)
    run_python(program, path, ONEDNN_MAX_CPU_ISA="AVX2")
    assert np.vecdot(np.load(path), encoder.encode_images(batch)).min() > 0.995


def test_encode_texts_truncates_to_63_tokens(text_encoder):
    huge, truncated = text_encoder.encode_texts(["dog " * 10**6, "dog " * 63])
    assert np.array_equal(huge, truncated)


def test_encode_queries_with_short_prompts_approximates_full_tower(text_encoder):
    short_vectors = text_encoder.encode_queries(SHORT_PROMPTS)
    full_vectors = text_encoder.encode_texts(SHORT_PROMPTS)
    mean = load_bundled_reference_pca(DEFAULT_MODEL).mean
    cosines = normalize_rows(short_vectors - mean) @ normalize_rows(full_vectors - mean).T
    assert cosines.argmax(axis=1).tolist() == list(range(len(SHORT_PROMPTS)))
    assert cosines.diagonal().min() > 0.92
    assert cosines.diagonal().mean() > 0.97
    assert (short_vectors != full_vectors).any(axis=1).all(), "The short tower was not used."


def test_encode_queries_with_other_texts_uses_full_tower(text_encoder):
    texts = [LONG_PROMPT, DEFAULT_SPEC.build_query_prompt("?"), "a photo of dogs.", "dog", "", "dog " * 99]
    assert np.array_equal(text_encoder.encode_queries(texts), text_encoder.encode_texts(texts))


def test_encode_queries_on_both_towers_is_bitwise_independent_of_batch_and_thread(text_encoder, sample_texts):
    prompts = SHORT_PROMPTS + sample_texts
    with ThreadPoolExecutor(6) as executor:
        single_rows = list(executor.map(lambda prompt: text_encoder.encode_queries([prompt]), prompts))
    assert np.array_equal(np.vstack(single_rows), text_encoder.encode_queries(prompts[::-1])[::-1])


def test_encode_queries_after_long_query_needs_no_download_for_short_query(text_encoder, run_python, tmp_path):
    program = """
import sys
from es_acg.encoders.registry import DEFAULT_MODEL, get_text_encoder
print(*get_text_encoder(DEFAULT_MODEL).encode_queries(sys.argv[1:])[0])
"""
    expected = text_encoder.encode_queries(SHORT_PROMPTS[:1])[0]
    (tmp_path / "models").mkdir()
    for directory in read_settings().cache_directory.glob(f"models/{TEXT_TOWER_ENTRY}*/"):
        (tmp_path / "models" / directory.name).symlink_to(directory)
    run_python(program, LONG_PROMPT, ES_ACG_CACHE=str(tmp_path))
    offline_variables = {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    output = run_python(program, SHORT_PROMPTS[0], ES_ACG_CACHE=str(tmp_path), **offline_variables)
    assert np.array(output.split(), np.float32) @ expected > 0.9999


def test_encode_queries_after_warm_up_does_not_use_model_cache(text_encoder, run_python, tmp_path):
    program = """
import os, sys
from es_acg.encoders.registry import DEFAULT_MODEL, get_text_encoder
encoder = get_text_encoder(DEFAULT_MODEL)
encoder.warm_up()
os.environ["ES_ACG_CACHE"] = sys.argv[1]
print(*encoder.encode_queries(sys.argv[2:]).ravel())
"""
    prompts = [SHORT_PROMPTS[0], LONG_PROMPT]
    vectors = np.array(run_python(program, tmp_path, *prompts).split(), np.float32).reshape(2, -1)
    assert np.vecdot(vectors, text_encoder.encode_queries(prompts)).min() > 0.9999
    assert not list(tmp_path.iterdir())


def test_converted_model_runs_without_network_telemetry_or_torch(text_encoder, run_python):
    program = """
import sys
events = set()

def block_event(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto", "os.fork", "os.posix_spawn"):
        events.add(event)
        raise PermissionError

sys.addaudithook(block_event)
from es_acg.encoders.registry import DEFAULT_MODEL, get_image_encoder, get_text_encoder
get_text_encoder(DEFAULT_MODEL).encode_texts(["a dog"])
assert "PIL" not in sys.modules
from PIL import Image
encoder = get_image_encoder(DEFAULT_MODEL)
encoder.encode_images([encoder.preprocess_image(Image.new("RGB", (9, 9)))])
import es_acg.encoders.siglip_openvino.graph
print(sorted(events), [name for name in ("openvino_telemetry", "huggingface_hub", "torch") if name in sys.modules])

import socket
try:  # This shows that the audit hook works.
    socket.getaddrinfo("localhost", 0)
except PermissionError:
    print(sorted(events))
"""
    get_image_encoder(DEFAULT_MODEL).warm_up()
    text_encoder.warm_up()
    assert run_python(program).splitlines() == ["[] []", "['socket.getaddrinfo']"]
