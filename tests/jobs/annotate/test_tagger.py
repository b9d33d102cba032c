"""`Tagger`: single images, and the saved file."""

import json

import numpy as np
import pytest

import es_acg
from es_acg.annotation.options import METHODS
from es_acg.errors import InvalidInputError
from tests.support.predictions import read_stored_documents
from tests.support.samples import add_rows, get_hit_ids
from tests.support.websites import generate_image


def test_tag_returns_same_tags_and_scores_as_annotate(embedded_index, dataset):
    _, vectors = dataset
    tags = es_acg.Tagger.fit(embedded_index).tag(vectors[5], top=3)
    es_acg.annotate(embedded_index, top=3)
    document = read_stored_documents(embedded_index)["p5"]
    assert list(tags) == document.fields["predicted_tags"]
    assert list(tags.values()) == document.features.tag_scores
    page = es_acg.Reranker(embedded_index).search(next(iter(tags)), size=100, retrieval="text")
    assert "p5" in get_hit_ids(page.hits)


@pytest.mark.parametrize(
    ("image", "message"),
    [([1, 2], r"shape \(2,\)"), (np.zeros(32), "not all zero"), ("photo.jpg", "Pass the image's vector")],
)
def test_tag_with_invalid_input_raises(embedded_index, image, message):
    with pytest.raises(InvalidInputError, match=message):
        es_acg.Tagger.fit(embedded_index, method="rwr").tag(image)


def test_tag_embeds_path_and_bytes_and_rejects_non_image(empty_index, dataset, tmp_path, fake_model):
    add_rows(empty_index, *dataset, model=fake_model)
    tagger = es_acg.Tagger.fit(empty_index, method="rwr")
    path = tmp_path / "photo.jpg"
    path.write_bytes(generate_image(0))
    tags = tagger.tag(path, top=3)
    assert len(tags) == 3
    assert tagger.tag(path.read_bytes(), top=3) == tags
    with pytest.raises(InvalidInputError, match="Cannot tag the image"):
        tagger.tag(b"plain text")


@pytest.mark.parametrize("options", [*({"method": method} for method in METHODS), {"vocabulary": ["cat", "dog"]}])
def test_loaded_tagger_matches_saved_one(empty_index, dataset, tmp_path, fake_model, monkeypatch, options):
    monkeypatch.setenv("ES_ACG_CACHE", str(tmp_path / "cache"))
    rows, vectors = dataset
    add_rows(empty_index, rows, vectors, model=fake_model)
    tagger = es_acg.Tagger.fit(empty_index, **options)
    tagger.save(tmp_path / "model")
    loaded = es_acg.Tagger.load(tmp_path / "model")
    assert loaded.training_set.digest == tagger.training_set.digest
    for top in (None, 4):
        assert [loaded.tag(vector, top=top) for vector in vectors[:9]] == [
            tagger.tag(vector, top=top) for vector in vectors[:9]
        ]
    with np.load(tmp_path / "model", allow_pickle=False) as arrays:
        assert all(array.dtype.kind in "iuf" for array in arrays.values())
        assert json.loads(arrays["about"].tobytes()) == {
            "format": 1,
            "settings": {"method": options.get("method", "default"), "restart": 0.65, "neighbours": None},
            "vector_model": fake_model,
            "source": "vocabulary" if "vocabulary" in options else "tags",
            "words": tagger.training_set.words,
        }


def test_annotate_with_damaged_model_file_raises(embedded_index, tmp_path):
    path = tmp_path / "model"
    es_acg.Tagger.fit(embedded_index).save(path)
    for content in (b"", b"words", path.read_bytes()[:5000]):
        path.write_bytes(content)
        with pytest.raises(InvalidInputError, match="not a complete model file"):
            es_acg.annotate(embedded_index, fitted=path)
