import pytest

from es_acg.encoders.base import DEFAULT_SPEC
from es_acg.encoders.hub import ModelFiles
from es_acg.encoders.siglip_openvino.tokenizer import EOS_TOKEN_ID, PROMPT_PREFIX_IDS, Tokenizer, is_short_prompt


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(ModelFiles(DEFAULT_SPEC).fetch_file("spiece.model"))


def test_prompt_prefix_ids_match_query_template(tokenizer):
    """A new `query_template` needs a new fit of the short tower. Otherwise every query takes the full tower."""
    token_ids = tokenizer.tokenize_text(DEFAULT_SPEC.build_query_prompt(""))
    assert token_ids[: token_ids.index(EOS_TOKEN_ID)] == PROMPT_PREFIX_IDS


@pytest.mark.parametrize(("token_count", "expected"), [(0, False), (1, True), (6, True), (7, False)])
def test_is_short_prompt_accepts_one_to_six_subject_tokens(tokenizer, token_count, expected):
    token_ids = tokenizer.tokenize_text(DEFAULT_SPEC.build_query_prompt("dog " * token_count))
    assert is_short_prompt(token_ids) == expected
