import numpy as np
import pytest

from tests.ranking.synthetic import (
    DOG_GROUPS,
    DOG_SIGNALS,
    compute_ranking,
    embed_subject,
    generate_candidates,
    sort_rows,
)


@pytest.mark.parametrize("ranker", ["text", "zero-shot", "rrf"])
def test_baseline_ranker_order_matches_its_definition(ranker):
    candidates, _ = generate_candidates([(None, 12, "")])
    cosine_order = np.argsort(-candidates.vectors @ embed_subject("dog")).tolist()
    expected_orders = {
        "text": list(range(12)),
        "zero-shot": cosine_order,
        "rrf": sorted(range(12), key=lambda row: -1 / (61 + row) - 1 / (61 + cosine_order.index(row))),
    }
    ranking = compute_ranking("dog", candidates, ranker=ranker, **DOG_SIGNALS)
    assert sort_rows(ranking).tolist() == expected_orders[ranker]


def test_query_relative_ranker_improves_on_text_order():
    candidates, subjects = generate_candidates(DOG_GROUPS)
    rows = sort_rows(compute_ranking("dog", candidates, ranker="qrel", **DOG_SIGNALS))
    assert (subjects[rows[:50]] == "dog").sum() > (subjects[:50] == "dog").sum()
