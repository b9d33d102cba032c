import pytest

from es_acg.encoders.registry import get_model_spec
from es_acg.ranking.options import RankingOptions
from es_acg.ranking.prompts import build_prompts


@pytest.mark.parametrize(
    ("query_text", "options", "needs_probe", "expected"),
    [
        ("dog", {}, False, ["a photo of a dog.", "a photo of a cat."]),
        (" ", {"concept": "toy"}, False, ["a photo of a toy.", "a photo of a cat."]),
        ("two dogs run on a beach", {"ranker": "rwalk"}, True, ["two dogs run on a beach"]),
        ("dog", {"ranker": "rwalk"}, False, []),
        ("dog", {"ranker": "zero-shot"}, False, ["a photo of dog."]),
        ("dog", {"ranker": "zero-shot"}, True, ["a photo of a dog.", "a photo of dog."]),
    ],
)
def test_build_prompts_follows_ranker_spec(query_text, options, needs_probe, expected):
    ranking_options = RankingOptions(**options)
    prompts = build_prompts(get_model_spec(None), query_text, ranking_options, ["cat"], needs_probe=needs_probe)
    assert prompts.texts == expected
