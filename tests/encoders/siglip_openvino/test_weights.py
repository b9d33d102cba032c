import pytest

from es_acg.encoders.siglip_openvino.weights import TowerWeights
from es_acg.errors import ModelUnavailableError


def test_tower_weights_with_corrupt_file_reports_path_and_cause(tmp_path):
    path = tmp_path / "model.safetensors"
    path.write_bytes(bytes(range(256)))
    with pytest.raises(ModelUnavailableError, match=r"model\.safetensors is corrupt \(SafetensorError: "):
        TowerWeights(path, "text_model")
