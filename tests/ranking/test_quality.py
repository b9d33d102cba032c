"""Ranking quality on real photographs. A query's candidates are its judged images: those whose text matches."""

import json

import numpy as np
import pytest
from sklearn.metrics import average_precision_score

from es_acg.analysis import get_analyzer
from es_acg.encoders.registry import DEFAULT_MODEL, get_model_spec
from es_acg.evaluation.trec import read_qrels
from es_acg.ranking.collection_stats import CollectionStatistics
from es_acg.ranking.options import RankingOptions
from es_acg.ranking.prompts import build_prompts
from es_acg.ranking.scoring import rank_candidates
from es_acg.ranking.types import CandidateSet, RankingInput
from es_acg.search.query_encoder import encode_prompts

# How far the MAP may fall below its measured value. The text encoder's int8 kernels differ between processors.
MAP_TOLERANCE = 0.01


@pytest.mark.parametrize(
    ("suffix", "measured_map", "measured_map_without_encoder"), [("", 0.909, 0.896), ("-noisy", 0.881, 0.856)]
)
def test_default_ranker_on_flickr_keeps_measured_map(
    data_directory, suffix, measured_map, measured_map_without_encoder
):
    analyzer = get_analyzer()
    options = RankingOptions()
    vectors = np.load(data_directory / "flickr/vectors.npy")
    images = [json.loads(line) for line in (data_directory / f"flickr/images{suffix}.jsonl").read_text().splitlines()]
    row_by_id = {image["id"]: row for row, image in enumerate(images)}
    token_strings = [analyzer.build_token_string(image["tags"]) for image in images]
    collection = CandidateSet(vectors, token_strings, [""] * len(images))
    statistics = CollectionStatistics.fit(vectors[:3000], token_strings[:3000], analyzer)

    precisions = []
    precisions_without_encoder = []
    concept_words = set()
    for query, judgments in read_qrels(data_directory / f"flickr/qrels{suffix}.txt").items():
        candidates = collection.select_rows([row_by_id[document_id] for document_id in judgments])
        inputs = RankingInput(query, candidates, analyzer, statistics, DEFAULT_MODEL)
        prompts = build_prompts(get_model_spec(DEFAULT_MODEL), query, options)
        ranking = rank_candidates(inputs, options, prompts.build_vectors(encode_prompts(prompts.texts, DEFAULT_MODEL)))
        labels = list(judgments.values())
        precisions.append(average_precision_score(labels, ranking.scores))
        precisions_without_encoder.append(average_precision_score(labels, rank_candidates(inputs, options).scores))
        concept_words |= {concept.word for concept in ranking.concepts}
    assert np.mean(precisions) > measured_map - MAP_TOLERANCE
    assert np.mean(precisions_without_encoder) > measured_map_without_encoder - MAP_TOLERANCE
    assert {"puppy", "sunset"} <= concept_words
    assert not {"explore", "canon", "2008"} & concept_words
