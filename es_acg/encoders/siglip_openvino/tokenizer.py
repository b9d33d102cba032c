"""The default model's SentencePiece tokenizer, and the prompts that its short tower accepts."""

import string
from pathlib import Path

from sentencepiece import SentencePieceProcessor

from es_acg.encoders.base import MAX_TEXT_CHARACTERS

SEQUENCE_LENGTH = 64
# The model was trained with this token as padding, and without an attention mask.
EOS_TOKEN_ID = 1
# `a photo of a`, the start of the default model's `query_template`. The short tower is fitted to this prefix.
PROMPT_PREFIX_IDS = [262, 266, 1304, 267, 262, 266]
# The tokens after the prefix are the subject.
MAX_SUBJECT_TOKENS = 6
SUBJECT_SLICE = slice(len(PROMPT_PREFIX_IDS), len(PROMPT_PREFIX_IDS) + MAX_SUBJECT_TOKENS)

_REMOVE_PUNCTUATION = str.maketrans("", "", string.punctuation)


class Tokenizer:
    """The tokenizer that the SentencePiece model at `model_path` defines."""

    def __init__(self, model_path: Path) -> None:
        self.processor = SentencePieceProcessor(model_proto=model_path.read_bytes())

    def tokenize_text(self, text: str) -> list[int]:
        """Return `SEQUENCE_LENGTH` token ids for `text`, ignoring case and ASCII punctuation, padded with EOS."""
        words = text[:MAX_TEXT_CHARACTERS].lower().translate(_REMOVE_PUNCTUATION).split()
        token_ids: list[int] = self.processor.encode(" ".join(words).encode(errors="ignore"))[: SEQUENCE_LENGTH - 1]
        return token_ids + [EOS_TOKEN_ID] * (SEQUENCE_LENGTH - len(token_ids))


def is_short_prompt(token_ids: list[int]) -> bool:
    """Return whether `token_ids` is `PROMPT_PREFIX_IDS` followed by 1 to `MAX_SUBJECT_TOKENS` tokens."""
    has_prefix = token_ids[: SUBJECT_SLICE.start] == PROMPT_PREFIX_IDS
    return has_prefix and SUBJECT_SLICE.start < token_ids.index(EOS_TOKEN_ID) <= SUBJECT_SLICE.stop
