"""Synthetic candidates. Each image's vector is the direction of its subject plus noise."""

import zlib

import numpy as np

from es_acg.analysis import get_analyzer
from es_acg.linalg import normalize_rows
from es_acg.ranking.collection_stats import CollectionStatistics
from es_acg.ranking.scoring import rank_candidates
from es_acg.ranking.terms import TermMatrix
from es_acg.ranking.types import CandidateSet, QueryVectors, RankingInput
from es_acg.search.request import parse_ranking_options

DIMENSIONS = 96
DOG_GROUPS = [("dog", 60, "dog, puppy"), ("toy", 8, "dog, toy"), (None, 30, "dog")]
JAGUAR_GROUPS = [("cat", 60, "jaguar, jungle"), ("car", 10, "jaguar, sports cars"), ("car", 15, "jaguar")]
PANDA_GROUPS = [
    ("bear", 40, "giant panda, bamboo"),
    ("film", 30, "kungfu panda, bamboo"),
    ("car", 30, "panda suv, road"),
]


def embed_subject(subject, dimensions=DIMENSIONS):
    random = np.random.default_rng(zlib.crc32(subject.encode()))
    return normalize_rows(random.standard_normal(dimensions)).astype(np.float32)


def embed_query(subject, **other_vectors):
    return QueryVectors(embed_subject(subject), embed_subject(subject), **other_vectors)


def build_candidates(vectors, texts, language="en"):
    token_strings = [get_analyzer((language,)).build_token_string([text]) for text in texts]
    return CandidateSet(vectors, token_strings, [""] * len(texts))


def generate_candidates(groups, language="en", dimensions=DIMENSIONS):
    """Return shuffled candidates, and the subject of each.

    Each of `groups` is (subject, image count, text). The text may be a function of the row. An image whose subject is
    None is pure noise.
    """
    random = np.random.default_rng(0)
    images = [(subject, text) for subject, image_count, text in groups for _ in range(image_count)]
    images = [images[row] for row in random.permutation(len(images))]
    vectors = normalize_rows(random.standard_normal((len(images), dimensions))).astype(np.float32)
    for vector, (subject, _) in zip(vectors, images, strict=True):
        if subject:
            vector += 1.2 * embed_subject(subject, dimensions)
    texts = [text(row) if callable(text) else text for row, (_, text) in enumerate(images)]
    return build_candidates(normalize_rows(vectors), texts, language), np.array([subject for subject, _ in images])


def fit_noise_statistics(sample_size=400):
    vectors = np.random.default_rng(1).standard_normal((sample_size, DIMENSIONS))
    return CollectionStatistics.fit(vectors, [""] * sample_size, get_analyzer())


def build_term_matrix(token_strings):
    return TermMatrix.from_token_strings(token_strings, get_analyzer())


def compute_ranking(query, candidates, *, statistics=None, query_vectors=None, like_row=None, language="en", **options):
    inputs = RankingInput(query, candidates, get_analyzer((language,)), statistics, like_row=like_row)
    return rank_candidates(inputs, parse_ranking_options(options), query_vectors or QueryVectors())


def sort_rows(ranking):
    return np.argsort(-ranking.scores, kind="stable")


def get_top_subjects(ranking, subjects, count):
    return set(subjects[sort_rows(ranking)[:count]])


# The arguments of `compute_ranking` for the query `dog`, with collection statistics and a text encoder.
DOG_SIGNALS = {"statistics": fit_noise_statistics(), "query_vectors": embed_query("dog")}
