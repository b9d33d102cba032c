import random

import ir_measures
import numpy as np
import pytest
from scipy.stats import ttest_1samp

from es_acg.evaluation.ranking import MEASURE_NAMES, Run, compare_runs, score_rankings

REFERENCE_MEASURES = {
    "map": ir_measures.AP,
    "ndcg@10": ir_measures.nDCG @ 10,
    "ndcg@50": ir_measures.nDCG @ 50,
    "ndcg@100": ir_measures.nDCG @ 100,
}


@pytest.mark.parametrize("grades", [(0, 1), (0, 1, 2, 3, 10), (-2, -1, 0, 1, 4), (-1, 0), (1,)], ids=str)
def test_score_rankings_matches_trec_eval(grades):
    generator = random.Random(0)
    document_ids = [f"d{position}" for position in range(400)]
    rankings, qrels = {}, {}
    # Rankings and judgments are sampled independently, so there are unjudged hits and unretrieved relevant documents.
    for hit_count in (1, 9, 10, 11, 75, 300):
        for judgment_count in (1, 8, 60, 350):
            query_id = f"q{hit_count}-{judgment_count}"
            rankings[query_id] = generator.sample(document_ids, hit_count)
            judged_ids = generator.sample(document_ids, judgment_count)
            qrels[query_id] = {document_id: generator.choice(grades) for document_id in judged_ids}
            qrels[query_id]["unretrieved"] = 0  # trec_eval needs one grade that is not negative.
    run = {
        query_id: {document_id: float(-position) for position, document_id in enumerate(ranking)}
        for query_id, ranking in rankings.items()
    }
    scores = score_rankings(rankings, qrels)
    for name in MEASURE_NAMES:
        expected = {metric.query_id: metric.value for metric in REFERENCE_MEASURES[name].iter_calc(qrels, run)}
        assert {query_id: scores[query_id][name] for query_id in rankings} == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(("ranking", "grades"), [([], {"a": 1}), (["a"], {"a": -1})])
def test_score_rankings_without_hits_or_relevant_documents_returns_zeros(ranking, grades):
    assert score_rankings({"Q1": ranking}, {"q1": grades}) == {"Q1": dict.fromkeys(MEASURE_NAMES, 0)}


def test_compare_runs_matches_precomputed_measures_and_t_test():
    baseline = Run({"a": ["x", "y"], "b": ["x", "y", "z"], "c": ["x", "y"], "d": []}, [0.01] * 4)
    reranked = Run({"a": ["y", "x"], "b": ["z", "x", "y"], "c": ["y", "x"], "d": []}, [0.02] * 4)
    qrels = {"a": {"y": 1}, "b": {"z": 2, "unretrieved": 1}, "c": {"x": 1}, "d": {"x": 1}}
    result = compare_runs({"text": baseline, "default": reranked}, qrels)["rankers"]["default"]
    assert result["map"] == pytest.approx((1 + 0.5 + 0.5 + 0) / 4)
    assert result["per_query"]["b"]["ndcg@10"] == pytest.approx(2 / (2 + 1 / np.log2(3)))
    assert (result["wins"], result["ties"], result["losses"], result["worst_change"]) == (2, 1, 1, -0.5)
    assert result["p_value"] == pytest.approx(ttest_1samp([0.5, 0.5 - 1 / 6, -0.5, 0], 0).pvalue)
    assert result["latency_ms"]["median"] == 20
