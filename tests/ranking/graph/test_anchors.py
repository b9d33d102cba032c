import json

import numpy as np

from es_acg.analysis import get_analyzer
from es_acg.ranking.collection_stats import CollectionStatistics
from tests.ranking.synthetic import compute_ranking, generate_candidates


def extract_concepts(query, groups, language="en", **options):
    candidates, _ = generate_candidates(groups, language)
    ranking = compute_ranking(query, candidates, language=language, **options)
    return {concept.word: concept for concept in ranking.concepts}


def test_anchors_with_incoherent_words_exclude_them():
    def add_camera_tags(word):
        return lambda row: f"dog, {word}, {['nikon', 'explore', '2008'][row % 3]}"

    groups = [("a", 40, add_camera_tags("poodle")), ("b", 40, add_camera_tags("beach"))]
    assert extract_concepts("dogs", groups).keys() == {"poodle", "beach"}


def test_anchors_with_inflections_merge_under_most_frequent_form():
    concepts = extract_concepts("dog", [("a", 20, "puppies"), ("a", 10, "puppy"), ("b", 30, "beach")])
    assert {word: concept.count for word, concept in concepts.items()} == {"puppies": 30, "beach": 30}


def test_anchors_with_collocations_expand_to_phrases():
    groups = [("a", 30, "A golden retriever"), ("b", 30, "The dog in New York"), ("c", 30, "ball")]
    assert extract_concepts("dog", groups).keys() == {"golden retriever", "new york", "ball"}


def test_anchor_label_keeps_word_order_of_text():
    concepts = extract_concepts("panda", [("a", 30, "giant panda"), ("b", 30, "panda suv")])
    assert {concept.label for concept in concepts.values()} == {"giant panda", "panda suv"}


def test_anchor_example_with_mistagged_images_shows_the_subject():
    candidates, subjects = generate_candidates([("cat", 30, "cat"), ("car", 4, "cat"), ("car", 30, "car")])
    concepts = compute_ranking("jaguar", candidates).concepts
    assert {concept.word: subjects[concept.example] for concept in concepts} == {"cat": "cat", "car": "car"}


def test_anchors_with_coherent_boilerplate_exclude_it():
    def generate_page_text(title, footer):
        return lambda row: f"{title}, item{row}, lot{row}, seen{row}. {footer}"

    footer = "Copyright Acme Media. Privacy policy, cookie settings, contact, newsletter"
    groups = [
        ("a", 15, generate_page_text("sofa", footer)),
        ("a", 15, generate_page_text("couch", footer)),
        ("b", 30, generate_page_text("boots", "")),
    ]
    assert extract_concepts("leather", groups).keys() == {"sofa", "couch", "boots"}


def test_anchors_with_long_paragraphs_rank_visual_phrases_first():
    random = np.random.default_rng(0)

    def generate_paragraph(phrase):
        words = [f"w{word_id}" for word_id in random.zipf(1.2, 150) % 3000]
        words.insert(random.integers(140), f"the {phrase},")
        return " ".join(words)

    groups = [
        ("a", 60, lambda _: generate_paragraph("rain forest")),
        ("b", 60, lambda _: generate_paragraph("sports car")),
    ]
    assert set(list(extract_concepts("jaguar", groups))[:2]) == {"rain forest", "sports car"}


def test_anchors_with_german_text_use_its_stemmer_and_stop_words():
    groups = [("a", 20, "Hunde mit den Kindern"), ("a", 10, "Der Hund und die Kinder"), ("b", 30, "Ein Hund im Schnee")]
    assert extract_concepts("Hund", groups, "de").keys() == {"kindern", "schnee"}


def test_anchors_with_cjk_text_join_bigrams_into_words():
    groups = [("a", 30, "大熊猫"), ("b", 30, "熊猫，ぬいぐるみ"), ("c", 30, "熊猫，汽车")]
    concepts = extract_concepts("熊猫", groups, "zh")
    assert concepts.keys() == {"大熊猫", "ぬいぐるみ", "汽车"}
    assert concepts["大熊猫"].label == "大熊猫"


def test_anchors_option_limits_concept_count():
    groups = [(f"s{group}", 10, f"word{group}") for group in range(8)]
    assert len(extract_concepts("any", groups)) == 8
    assert len(extract_concepts("any", groups, anchors=3)) == 3


def test_anchors_with_non_visual_term_that_is_coherent_in_window_exclude_it():
    def add_camera_tag(group):
        return lambda row: f"word{group}, {'nikon' * (row % 2)}"

    collection, _ = generate_candidates([(f"s{group}", 60, add_camera_tag(group)) for group in range(10)])
    statistics = CollectionStatistics.fit(collection.vectors, collection.token_strings, get_analyzer())
    statistics = CollectionStatistics.from_json(json.loads(json.dumps(statistics.to_json())))
    groups = [("a", 20, "nikon"), ("b", 20, "word1")]
    assert extract_concepts("any", groups).keys() == {"nikon", "word1"}
    assert extract_concepts("any", groups, statistics=statistics).keys() == {"word1"}
