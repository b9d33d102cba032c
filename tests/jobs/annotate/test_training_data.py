"""The sources of training data: tags, text, an attached index's own fields, and a wiki's hit counts."""

from dataclasses import replace

import pytest

import es_acg
from es_acg.errors import IndexMismatchError, InvalidInputError
from es_acg.storage.base import IndexAction
from es_acg.storage.engine.mapping import load_mapping_file
from es_acg.storage.features import DocumentFeatures, add_derived_features, pack_vector
from es_acg.storage.metadata import FieldMapping, IndexMetadata
from tests.support.predictions import read_predicted_tags, read_sources
from tests.support.samples import add_rows

TEXT_TEMPLATES = [
    {},
    {"alt": "Photo of a {}"},
    {"alt": "The {}, 2019"},
    {"caption": "Some {}s"},
    {"caption": "{} in DSC40"},
]


def test_annotate_without_tags_learns_from_alt_text_and_captions(empty_index, dataset):
    rows, vectors = dataset
    text_rows = []
    for position, row in enumerate(rows):
        templates = TEXT_TEMPLATES[position % len(TEXT_TEMPLATES)]
        text_rows.append({"id": row["id"], **{name: text.format(row["subject"]) for name, text in templates.items()}})
    add_rows(empty_index, text_rows, vectors)
    es_acg.annotate(empty_index)
    assert read_predicted_tags(empty_index) == {row["id"]: [row["subject"]] for row in rows}


def test_tags_are_case_insensitive_and_vocabulary_restricts_them(empty_index, dataset):
    rows, vectors = dataset
    for row in rows[1::7]:
        row["tags"] = [tag.upper() for tag in row.get("tags", ())]
    add_rows(empty_index, rows, vectors)
    es_acg.annotate(empty_index, top=100)
    assert all(len(tags) == 18 and "".join(tags).islower() for tags in read_predicted_tags(empty_index).values())
    es_acg.annotate(empty_index, top=5, vocabulary=["Cat", "dog", "zebra"])
    assert all(sorted(tags) == ["cat", "dog"] for tags in read_predicted_tags(empty_index).values())


def test_annotate_without_examples_or_text_encoder_raises(empty_index, dataset):
    _, vectors = dataset
    add_rows(empty_index, [{"id": "untagged"}], vectors[:1])
    with pytest.raises(IndexMismatchError, match="Add tags to some images"):
        es_acg.annotate(empty_index)
    with pytest.raises(InvalidInputError, match="has tags to learn from"):
        es_acg.annotate(empty_index, learn_from="tags")


def test_rwr_with_vocabulary_as_source_raises(empty_index, dataset, fake_model):
    add_rows(empty_index, *dataset, model=fake_model)
    with pytest.raises(InvalidInputError, match="method='rwr' needs images with tags or text"):
        es_acg.annotate(empty_index, method="rwr", vocabulary=["cat"])


def test_annotate_on_attached_index_reads_users_field_names(engine, dataset):
    rows, vectors = dataset
    index_name = engine.create_index_name()
    metadata = IndexMetadata(dimensions=32, is_attached=True, fields=FieldMapping(text=("name",), tags="meta.keywords"))
    properties = {
        "acg": load_mapping_file("acg"),
        "meta": {"properties": {"keywords": {"type": "keyword"}}},
        "tags": {"type": "keyword"},
    }
    mappings = {"dynamic": "strict", "properties": properties, "_meta": {"acg": metadata.to_json()}}
    engine.send_request("PUT", index_name, {"mappings": mappings})
    actions = []
    for row, vector in zip(rows, vectors, strict=True):
        fields = {"meta": {"keywords": ", ".join(row.get("tags", ()))}, "tags": "sale"}
        features = add_derived_features(row["id"], fields, DocumentFeatures(vector=pack_vector(vector)), metadata)
        actions.append(IndexAction(row["id"], fields, features))

    with es_acg.open_index(f"{engine.url}/{index_name}") as index:
        list(index.storage.write_documents(actions))
        sources_before = read_sources(index)
        es_acg.annotate(index, top=1)
        assert read_predicted_tags(index) == {row["id"]: [row["subject"]] for row in rows[::5]}
        es_acg.annotate(index, undo=True)
        assert read_sources(index) == sources_before
        index.storage.save_metadata(replace(metadata, fields=FieldMapping(tags="predicted_tags")))
        with pytest.raises(IndexMismatchError, match="uses predicted_tags as a text or tags field"):
            es_acg.annotate(index)


def test_rwr_ngd_with_wiki_hit_counts_links_words_that_never_cooccur(empty_index, dataset):
    rows, vectors = dataset
    examples = [{"id": row["id"], "tags": [row["subject"]]} for row in rows[:60]]
    add_rows(empty_index, [*examples, {"id": "new"}], vectors[:61])
    assert es_acg.Tagger.fit(empty_index, method="rwr-ngd").tag(vectors[0], top=6)["boat"] == 0
    hit_counts = {
        "total": 1000,
        "words": {"dogs": 50, "boat": 40, "zebra": 9},
        "pairs": [["dogs", "boat", 20], ["dogs", "zebra", 5]],
    }
    storage = empty_index.storage
    storage.save_metadata(replace(storage.get_metadata(), fitted={"hit_counts": hit_counts}))
    assert list(es_acg.Tagger.fit(empty_index, method="rwr-ngd").tag(vectors[0], top=2)) == ["dog", "boat"]
