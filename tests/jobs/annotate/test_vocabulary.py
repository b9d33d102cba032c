"""Vocabulary files, word embeddings, and zero-shot tagging."""

import json
from unittest.mock import Mock

import numpy as np
import pytest

import es_acg
from es_acg.annotation.dataset import normalize_to_fixed_point
from es_acg.encoders.base import ModelSpec
from es_acg.encoders.registry import DEFAULT_MODEL, get_text_encoder
from es_acg.errors import InvalidInputError
from es_acg.jobs.annotate.vocabulary import encode_word, load_word_embeddings, read_built_in_vocabulary, read_vocabulary
from tests.support.fake_encoder import FAKE_DIMENSIONS, FakeTextEncoder
from tests.support.predictions import read_predicted_tags
from tests.support.samples import add_rows

EXPECTED_WORDS = ["café", "polar bear", "sunset", "tiger"]
FILE_CONTENTS = {
    "plain": "tiger\npolar bear\nsunset\ncafé\n",
    "BOM and CRLF": "\ufefftiger\r\npolar bear \r\n\r\nsunset\r\ncafé",
    "CR": "tiger\rpolar bear\rsunset\rcafé",
    "duplicates": "tiger\nTiger\npolar\xa0 bear\nsunset\nTIGER\ncafé",
    "commas": "tiger, polar bear, sunset,\ncafé",
    "semicolons": "tiger;polar bear;sunset;café;",
    "comments and bullets": "# Animals\n- tiger\n- polar bear\n\n1. sunset\n2. café",
    "indented": "tiger\n\tpolar bear\n\t\t{sunset}\ncafé\n",
    "JSON": json.dumps(EXPECTED_WORDS, ensure_ascii=False),
    "header": 'Keyword\r\n"tiger"\r\n"polar bear"\r\nsunset\r\ncafé\r\n',
    "counts": "tiger\t12\npolar bear\t3\nsunset\t1,200\ncafé\t1\n",
    "title and columns": "sep=;\nOur list;;\n;;\nid;Tag;note\n1;tiger;a, b\n2;polar bear;\n3;sunset;x\n4;café;\n;;\n",
}


@pytest.mark.parametrize("file_format", FILE_CONTENTS)
def test_read_vocabulary_in_common_formats_returns_sorted_words(tmp_path, file_format):
    (tmp_path / "words.txt").write_bytes(FILE_CONTENTS[file_format].encode())
    assert read_vocabulary(tmp_path / "words.txt") == EXPECTED_WORDS


def test_read_vocabulary_in_plain_list_keeps_header_like_words(tmp_path):
    (tmp_path / "words.txt").write_text("box\nlabel\ntag\n#1 dad\n")
    assert read_vocabulary(tmp_path / "words.txt") == ["#1 dad", "box", "label", "tag"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\r\n\r\n", "no words"),
        ("café".encode("cp1252"), "not UTF-8"),
        ("tiger".encode("utf-16"), "not UTF-8"),
        (b"cat,chat\ndog,chien\nbird,oiseau\n", "several columns"),
        (b"tiger " * 50, "over 100 characters"),
        ("\n".join(f"word{position}" for position in range(50_001)).encode(), "over 50,000 words"),
        (None, "Cannot read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_read_vocabulary_with_invalid_file_names_cause(tmp_path, content, message):
    if content:
        (tmp_path / "words.txt").write_bytes(content)
    with pytest.raises(InvalidInputError, match=message):
        read_vocabulary(tmp_path / "words.txt")


def test_load_word_embeddings_uses_model_spec_and_encodes_only_cache_misses(tmp_path, monkeypatch):
    monkeypatch.setenv("ES_ACG_CACHE", str(tmp_path))
    encoder = FakeTextEncoder()
    encoder.spec = ModelSpec("test/custom", label_template="image of {}", logit_scale=25)
    encoder.encode_texts = Mock(wraps=encoder.encode_texts)
    embeddings = load_word_embeddings(["Cat"], encoder, FAKE_DIMENSIONS)
    assert embeddings.logit_scale == 25
    cached = load_word_embeddings(["cat"], encoder, FAKE_DIMENSIONS)
    np.testing.assert_array_equal(cached.quantized_vectors, embeddings.quantized_vectors)
    encoder.encode_texts.assert_called_once_with(["image of cat"])

    (cache_file,) = tmp_path.glob("words/*/*")
    cache_file.write_bytes(cache_file.read_bytes()[:5])
    repaired = load_word_embeddings(["cat"], encoder, FAKE_DIMENSIONS)
    np.testing.assert_array_equal(repaired.quantized_vectors, embeddings.quantized_vectors)


def test_built_in_embeddings_match_built_in_vocabulary():
    words = read_built_in_vocabulary()
    encoder = get_text_encoder(DEFAULT_MODEL)
    assert len({word.casefold() for word in words}) == len(words) > 3000
    packaged_vectors = normalize_to_fixed_point(load_word_embeddings(words, encoder, 768).quantized_vectors[::700])
    encoded_vectors = normalize_to_fixed_point(np.array([encode_word(word, encoder) for word in words[::700]]))
    assert np.vecdot(packaged_vectors, encoded_vectors).min() > 0.99


def test_annotate_without_text_predicts_words_of_vocabulary(empty_index, data_directory, tmp_path):
    directory = data_directory / "corel5k"
    rows = [json.loads(line) for line in (directory / "test.jsonl").read_text().splitlines()]
    add_rows(empty_index, [{"id": row["id"]} for row in rows], np.load(directory / "test.npy"), model=DEFAULT_MODEL)
    tiger_rows = [row for row in rows if "tiger" in row["tags"]]
    es_acg.annotate(empty_index)
    predicted_tags = read_predicted_tags(empty_index)
    assert np.mean(["tiger" in predicted_tags[row["id"]] for row in tiger_rows]) >= 0.8
    assert sum("tiger" in tags for tags in predicted_tags.values()) <= len(tiger_rows) + 3
    assert "tiger" in es_acg.Tagger.fit(empty_index).tag(directory / tiger_rows[0]["image"], top=3)

    (tmp_path / "words.txt").write_text("Tiger\nsunset\nwashing machine\n")
    es_acg.annotate(empty_index, vocabulary=tmp_path / "words.txt")
    predicted_tags = read_predicted_tags(empty_index)
    assert np.mean([predicted_tags[row["id"]] == ["Tiger"] for row in tiger_rows]) >= 0.8
    assert np.mean([not tags for tags in predicted_tags.values()]) > 0.6
