"""Text analysis gives the same matches in SQLite and on each engine."""

import json
from importlib.resources import files

import pytest

from es_acg import Reranker, open_index
from tests.support.engines import INDEX_KINDS
from tests.support.samples import get_hit_ids

ALL_LANGUAGES = list(json.loads(files("es_acg.mappings").joinpath("languages.json").read_bytes()))
# For each set of languages, the title that each query must match.
EXPECTED_MATCHES = {
    "en": {
        "熊猫": "一只大熊猫在吃竹子",
        "猫": "一只大熊猫在吃竹子",
        "パンダ": "公園のパンダです",
        "running dogs": "The dog runs",
        "cafe": "Un Café",
        "CRÈME": "creme brulee",
        "owl": "an owl's nest",
        "e-mail": "mail box",
    },
    "de": {"Hunde": "Ein Hund", "Haus": "alte Häuser", "Strasse": "Die Straße"},
    "fr": {"cheval": "des chevaux", "arbres": "sous l'arbre", "eglise": "Les églises"},
    "es": {"perros": "un perro", "canción": "las canciones"},
    "ru": {"собаки": "Большая собака"},
    "de en": {"Hunde": "Ein Hund", "cats": "a cat"},
}


@pytest.mark.parametrize("index_target", INDEX_KINDS, indirect=True)
@pytest.mark.parametrize("languages", EXPECTED_MATCHES)
def test_search_matches_only_other_forms_of_the_query_words(index_target, languages):
    title_by_query = EXPECTED_MATCHES[languages]
    with open_index(index_target) as index:
        index.add(
            [{"id": title, "title": title} for title in set(title_by_query.values())], languages=languages.split()
        )
        matches = {query: get_hit_ids(Reranker(index).search(query).hits) for query in title_by_query}
    assert matches == {query: [title] for query, title in title_by_query.items()}


@pytest.mark.parametrize("index_target", INDEX_KINDS, indirect=True)
def test_index_with_every_language_is_searchable(index_target):
    with open_index(index_target) as index:
        index.add([{"id": "a", "title": "zebra"}], languages=ALL_LANGUAGES)
        assert get_hit_ids(Reranker(index).search("zebra").hits) == ["a"]


@pytest.mark.parametrize("index_target", ["es9", "os3"], indirect=True)
def test_embedded_index_scores_are_proportional_to_an_engines(index_target, tmp_path):
    words = ["dog", "cat", "snow", "beach", "running", "old", "the"]
    rows = [
        {"id": str(n), "title": " ".join(words[(n * k) % 7] for k in range(1 + n % 9)), "tags": words[n % 5 : n % 7]}
        for n in range(60)
    ]

    def compute_relative_scores(target):
        with open_index(target) as index:
            index.add(rows)
            hits = Reranker(index).search("old dogs", size=60).hits
        return {hit["_id"]: hit["_score"] / hits[0]["_score"] for hit in hits}

    engine_scores = compute_relative_scores(index_target)
    assert len(engine_scores) > 30
    assert compute_relative_scores(tmp_path / "a.db") == pytest.approx(engine_scores, rel=1e-4)
