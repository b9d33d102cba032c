import pytest

from es_acg.encoders import huggingface
from es_acg.encoders.base import DEFAULT_SPEC, ModelSpec
from es_acg.encoders.hub import WEIGHTS_FILE_NAME, ModelFiles
from es_acg.encoders.registry import (
    DEFAULT_MODEL,
    check_model_runtime,
    get_image_encoder,
    get_model_spec,
    get_text_encoder,
    register_model,
)
from es_acg.errors import ModelUnavailableError
from tests.support.fake_encoder import FakeImageEncoder


@pytest.fixture
def without_torch(monkeypatch):
    monkeypatch.setattr(huggingface, "is_torch_installed", lambda: False)


@pytest.mark.parametrize("model_name", ["example/other-model", None])
def test_get_model_spec_of_unregistered_model_has_default_prompts_and_scale(model_name):
    spec = get_model_spec(model_name)
    assert (spec.query_template, spec.label_template, spec.logit_scale) == ("a photo of a {}.", "a photo of {}.", 80)
    assert spec.revision is None


def test_get_encoder_returns_shared_instance():
    assert get_image_encoder(DEFAULT_MODEL) is get_image_encoder(DEFAULT_MODEL)
    assert get_text_encoder(DEFAULT_MODEL) is get_text_encoder(DEFAULT_MODEL)


@pytest.mark.usefixtures("without_torch")
def test_register_model_without_text_encoder_provides_spec_and_image_encoder():
    encoder = FakeImageEncoder()
    encoder.spec = ModelSpec("test/image-only", logit_scale=10)
    register_model(encoder)
    check_model_runtime("test/image-only")
    assert get_image_encoder("test/image-only") is encoder
    assert get_model_spec("test/image-only").logit_scale == 10
    assert get_text_encoder("test/image-only") is None


@pytest.mark.usefixtures("without_torch")
def test_directory_with_default_weights_needs_no_torch(tmp_path):
    (tmp_path / WEIGHTS_FILE_NAME).symlink_to(ModelFiles(DEFAULT_SPEC).fetch_file(WEIGHTS_FILE_NAME))
    check_model_runtime(str(tmp_path))
    assert type(get_image_encoder(str(tmp_path))) is type(get_image_encoder(DEFAULT_MODEL))
    assert type(get_text_encoder(str(tmp_path))) is type(get_text_encoder(DEFAULT_MODEL))


@pytest.mark.usefixtures("without_torch")
def test_other_model_without_torch_names_extra_on_check_and_first_use(tmp_path):
    encoder = get_image_encoder(str(tmp_path))
    with pytest.raises(ModelUnavailableError, match=r"es-acg\[torch\]"):
        check_model_runtime(str(tmp_path))
    with pytest.raises(ModelUnavailableError, match=r"es-acg\[torch\]"):
        encoder.warm_up()
    assert get_text_encoder(str(tmp_path)) is None


def test_get_text_encoder_without_model_returns_none():
    assert get_text_encoder(None) is None


def test_get_encoder_imports_no_runtime(run_python):
    program = """
import sys
from es_acg.encoders.registry import DEFAULT_MODEL, check_model_runtime, get_text_encoder
check_model_runtime(DEFAULT_MODEL)
get_text_encoder(DEFAULT_MODEL)
print(sorted({"huggingface_hub", "numpy", "openvino", "PIL", "torch"} & sys.modules.keys()))
"""
    assert run_python(program) == "[]"
