import shutil

import numpy as np
import pytest

from es_acg.encoders.base import ModelSpec
from es_acg.encoders.hub import WEIGHTS_FILE_NAME, ModelFiles
from es_acg.encoders.huggingface import HuggingFaceTextEncoder
from es_acg.encoders.registry import get_image_encoder, get_text_encoder
from es_acg.errors import ModelUnavailableError
from es_acg.linalg import normalize_rows


def test_model_without_text_tower_matches_transformers(transformers, sample_images, compute_image_embeddings):
    model_name, images = "facebook/dinov2-small", sample_images[:2]
    embeddings = compute_image_embeddings(images, model_name)
    inputs = transformers.AutoImageProcessor.from_pretrained(model_name)(images=images, return_tensors="pt")
    expected = transformers.AutoModel.from_pretrained(model_name)(**inputs).pooler_output.detach().numpy()
    assert np.allclose(embeddings, normalize_rows(expected), atol=1e-4)
    assert get_text_encoder(model_name) is None


def test_model_in_directory_matches_transformers_on_both_towers(
    transformers, tiny_model, sample_images, sample_texts, compute_image_embeddings
):
    processor = transformers.AutoProcessor.from_pretrained(tiny_model)
    inputs = processor(
        text=sample_texts, images=sample_images, padding="max_length", truncation=True, return_tensors="pt"
    )
    expected = transformers.AutoModel.from_pretrained(tiny_model).requires_grad_(False)(**inputs)
    assert np.allclose(compute_image_embeddings(sample_images, tiny_model), expected.image_embeds.numpy(), atol=1e-4)
    assert np.allclose(get_text_encoder(tiny_model).encode_texts(sample_texts), expected.text_embeds.numpy(), atol=1e-4)


def test_encode_texts_with_several_batches_keeps_order(tiny_model, sample_texts):
    encoder = HuggingFaceTextEncoder(ModelFiles(ModelSpec(tiny_model, max_batch_size=3)))
    expected = get_text_encoder(tiny_model).encode_texts(sample_texts)
    assert np.allclose(encoder.encode_texts(sample_texts), expected, atol=1e-5)


@pytest.mark.usefixtures("transformers")
def test_empty_directory_reports_missing_config(tmp_path):
    with pytest.raises(ModelUnavailableError, match=r"has no config\.json"):
        get_image_encoder(str(tmp_path)).warm_up()
    assert get_text_encoder(str(tmp_path)) is None


def test_directory_without_weights_reports_cause(tiny_model, tmp_path):
    shutil.copytree(tiny_model, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns(WEIGHTS_FILE_NAME))
    with pytest.raises(ModelUnavailableError, match=r"Cannot load .* \(OSError: .*model\.safetensors"):
        get_image_encoder(str(tmp_path)).warm_up()
