"""The prompts that a query needs embedded, and the assignment of their embeddings to `QueryVectors`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from es_acg.linalg import Matrix, Vector
from es_acg.ranking.options import RankingOptions
from es_acg.ranking.rankers.base import RANKERS, PromptStyle
from es_acg.ranking.types import QueryVectors

# A query of this many words is a description, which embeds better without a template.
_MIN_SENTENCE_WORDS = 6


class PromptTemplates(Protocol):
    """The prompt templates of a model. `ModelSpec` implements it."""

    def build_query_prompt(self, text: str, /) -> str:
        """Return the prompt for the query `text`."""

    def build_label_prompt(self, text: str, /) -> str:
        """Return the prompt for the label `text`."""


@dataclass(frozen=True)
class QueryPrompts:
    """The prompts of a query. The attributes correspond to those of `QueryVectors`."""

    text: str | None
    label: str | None
    concept: str | None
    excluded: Sequence[str]

    @property
    def texts(self) -> list[str]:
        """The distinct prompts to embed."""
        return list(dict.fromkeys(filter(None, [self.text, self.label, self.concept, *self.excluded])))

    def build_vectors(self, embeddings: Matrix | None, example: Vector | None = None) -> QueryVectors:
        """Combine the `embeddings` of `texts`, which are None without a text encoder, with the vector `example`."""
        if embeddings is None:
            return QueryVectors(example=example)
        vectors: dict[str | None, Vector] = dict(zip(self.texts, np.asarray(embeddings, np.float32), strict=True))
        excluded = [vectors[prompt] for prompt in self.excluded]
        return QueryVectors(
            vectors.get(self.text), vectors.get(self.label), vectors.get(self.concept), excluded, example
        )


def build_prompts(
    templates: PromptTemplates,
    query_text: str,
    options: RankingOptions,
    excluded_phrases: Sequence[str] = (),
    *,
    needs_probe: bool = False,
) -> QueryPrompts:
    """Return the prompts for ranking with `options`.

    Args:
        templates: The model's templates.
        query_text: The query text, which may be empty.
        options: The ranking options.
        excluded_phrases: The words and phrases that the query excludes. Only the default ranker uses them.
        needs_probe: Whether a vector search will run. It needs the query prompt with every ranker.
    """
    style = RANKERS[options.ranker].prompt_style
    needs_text = bool(query_text.strip()) and (needs_probe or style is PromptStyle.QUERY)
    is_sentence = len(query_text.split()) >= _MIN_SENTENCE_WORDS
    text_prompt = query_text.strip() if is_sentence else templates.build_query_prompt(query_text)
    return QueryPrompts(
        text_prompt if needs_text else None,
        templates.build_label_prompt(query_text) if style is PromptStyle.LABEL else None,
        templates.build_query_prompt(options.concept) if options.concept else None,
        [templates.build_query_prompt(phrase) for phrase in excluded_phrases if style is PromptStyle.QUERY],
    )
