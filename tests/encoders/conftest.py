import os
import subprocess
import sys

import pytest
from PIL import Image, ImageDraw, ImageEnhance
lazy from sklearn.datasets import load_sample_images

from es_acg.encoders.base import DEFAULT_MODEL, DEFAULT_SPEC
from es_acg.encoders.hub import configure_hub_client
from es_acg.encoders.registry import get_image_encoder


@pytest.fixture
def run_python():
    """A function that runs a program in a subprocess, with extra environment variables, and returns its stdout."""

    def run_program(program, *arguments, **variables):
        command = [sys.executable, "-c", program, *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables, check=False)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    return run_program


@pytest.fixture
def model_cache(tmp_path, monkeypatch):
    """The directory of an empty model cache."""
    monkeypatch.setenv("ES_ACG_CACHE", str(tmp_path))
    return tmp_path / "models"


@pytest.fixture(scope="session")
def sample_images():
    pagoda, flower = map(Image.fromarray, load_sample_images().images)
    drawing = Image.new("RGB", (300, 200), "white")
    ImageDraw.Draw(drawing).ellipse((90, 40, 210, 160), "orange", "black", 5)
    low_contrast = ImageEnhance.Contrast(pagoda).enhance(0.1)
    return [flower, pagoda, flower.resize((128, 128)), drawing, low_contrast, Image.new("RGB", (1, 1), "white")]


@pytest.fixture(scope="session")
def sample_texts():
    """The first two describe the first two of `sample_images`."""
    return [
        "a photo of a flower.",
        "a photo of a Chinese pagoda.",
        "",
        'Rock-n-roll "AND" -cat*',
        "Straße in İstanbul,\tcafé crème",
        "一只大熊猫在吃竹子 🐼",
        "the quick brown fox jumps over the lazy dog " * 20,
    ]


@pytest.fixture(scope="session")
def compute_image_embeddings():
    def compute_embeddings(images, model_name=DEFAULT_MODEL):
        encoder = get_image_encoder(model_name)
        return encoder.encode_images([encoder.preprocess_image(image) for image in images])

    return compute_embeddings


@pytest.fixture(scope="session")
def transformers():
    pytest.importorskip("torch", reason="needs the torch extra")
    configure_hub_client()
    return pytest.importorskip("transformers", reason="needs the torch extra")


@pytest.fixture(scope="session")
def tiny_model(transformers, tmp_path_factory):
    """The directory of a SigLIP model with one small block in each tower, and random weights."""
    directory = tmp_path_factory.mktemp("tiny-model")
    tower_config = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.set_seed(0)
    config = transformers.SiglipConfig(text_config=tower_config, vision_config=tower_config)
    transformers.SiglipModel(config).save_pretrained(directory)
    transformers.AutoProcessor.from_pretrained(DEFAULT_MODEL, revision=DEFAULT_SPEC.revision).save_pretrained(directory)
    return str(directory)
