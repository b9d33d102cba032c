import numpy as np
import pytest

from es_acg.encoders.hub import ensure_cache_entry
from es_acg.encoders.siglip_openvino.runtime import InferenceSession, ov, save_graph
from es_acg.errors import ModelUnavailableError

INPUT_SIZE = 100_000


def save_affine_graph(output_directory):
    """Save the graph of `2 * x[i] + i`."""
    inputs = ov.opset13.parameter([1, INPUT_SIZE], np.float32)
    outputs = inputs * np.full(INPUT_SIZE, 2, np.float32) + np.arange(INPUT_SIZE, dtype=np.float32)
    save_graph(ov.Model([outputs], [inputs]), output_directory)


def test_save_graph_on_full_disk_reports_remedy_and_leaves_no_entry(model_cache):
    resource = pytest.importorskip("resource")
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, original_limits[1]))
    try:
        with pytest.raises(ModelUnavailableError, match="Free disk space there"):
            ensure_cache_entry("affine", save_affine_graph)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
    assert not [path for path in model_cache.iterdir() if path.is_dir()]


@pytest.mark.usefixtures("model_cache")
def test_inference_session_with_unwritable_cache_compiles_in_memory(monkeypatch):
    graph_directory = ensure_cache_entry("affine", save_affine_graph)
    monkeypatch.setenv("ES_ACG_CACHE", str(graph_directory / "model.xml"))
    output = InferenceSession(graph_directory, "LATENCY").run_inference(np.ones(INPUT_SIZE, np.float32))
    assert output[:2].tolist() == [2, 3]


def test_inference_session_with_corrupt_compiled_model_reports_remedy(model_cache):
    graph_directory = ensure_cache_entry("affine", save_affine_graph)
    InferenceSession(graph_directory, "LATENCY")
    next(model_cache.glob("*/model.blob")).write_bytes(bytes(range(250)) * 4)
    with pytest.raises(ModelUnavailableError, match=r"\(RuntimeError: .*Delete"):
        InferenceSession(graph_directory, "LATENCY")
