"""The input and output types of a ranking."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from es_acg.analysis import Analyzer
from es_acg.linalg import Indices, Mask, Matrix, Vector
from es_acg.ranking.collection_stats import CollectionStatistics

# The additive parts of a score by name, each of shape (candidate_count,). The names appear in explanations.
type ScoreParts = dict[str, Vector]

# An explanation mentions only score parts and concept projections of at least this magnitude.
_MIN_EXPLAINED_VALUE = 0.1
# For each score part, the description of a positive and of a negative value. Responses carry them verbatim.
_PART_DESCRIPTIONS = {
    "query": (
        "the picture matches the query better than most hits",
        "the picture matches the query less than most hits",
    ),
    "hits": ("it looks like the best hits", "it looks unlike the best hits"),
    "words": ("it has more of the query's words", "it has fewer of the query's words"),
    "text order": ("its text ranks high", "its text ranks low, or does not match"),
    "exact match": ("its text matches the query exactly", "its text does not match the query exactly"),
    "engine score": (
        "its text score is far above that of other hits",
        "its text score is far below that of other hits",
    ),
    "excluded": ("the picture lacks what the query excludes", "the picture shows what the query excludes"),
    "image": ("it looks like the query's image", "it looks unlike the query's image"),
    "graph": ("its neighbours in the graph score well", "its neighbours in the graph score poorly"),
    "anchors": ("it shares its words with good hits", "it shares its words with poor hits"),
    "relevance": ("it suits the query as a whole", "it suits the query as a whole poorly"),
    "concept": ("the picture matches the concept", "the picture does not match the concept"),
    "concept word": ("its text has the concept's word", "its text lacks the concept's word"),
    "concept pictures": ("it looks like the concept's pictures", "it looks unlike the concept's pictures"),
    "like": ("it is close to the chosen hit", "it is far from the chosen hit"),
}


@dataclass(frozen=True)
class CandidateSet:
    """The hits of a query that have vectors: the text hits in text order, and then the vector-only hits.

    Attributes:
        vectors: The image embeddings, of shape (candidate_count, dimensions).
        token_strings: Each candidate's text, from `Analyzer.build_token_string`. It excludes predicted tags.
        snippets: Each candidate's snippets in the same form, or an empty string.
        text_scores: The engine's score of each candidate, 0 for a vector-only hit. None if the scores are unknown.
        text_hit_count: The number of leading rows that are text hits. None means all rows.
    """

    vectors: Matrix
    token_strings: Sequence[str]
    snippets: Sequence[str]
    text_scores: Vector | None = None
    text_hit_count: int | None = None

    def __len__(self) -> int:
        return len(self.vectors)

    @property
    def is_text_hit(self) -> Mask:
        """Which candidates match the query's text: the first `text_hit_count`, and any other with a text score."""
        is_leading = np.arange(len(self)) < (len(self) if self.text_hit_count is None else self.text_hit_count)
        return is_leading if self.text_scores is None else is_leading | (self.text_scores > 0)

    def get_passages(self) -> list[str]:
        """Return each candidate's snippets, or its token string if it has none."""
        return [snippets or tokens for snippets, tokens in zip(self.snippets, self.token_strings, strict=True)]

    def select_rows(self, rows: Indices) -> CandidateSet:
        """Return the candidates at `rows`, which must be in ascending order."""
        return CandidateSet(
            self.vectors[rows],
            [self.token_strings[row] for row in rows],
            [self.snippets[row] for row in rows],
            None if self.text_scores is None else self.text_scores[rows],
            None if self.text_hit_count is None else int(np.count_nonzero(rows < self.text_hit_count)),
        )


@dataclass(frozen=True, eq=False)
class QueryVectors:
    """The embeddings of a query. The text embeddings are absent if they are not needed, or without a text encoder.

    Attributes:
        text: The query text, with the model's query template unless it is a sentence.
        label: The query text, with the model's label template.
        concept: The `concept` option.
        excluded: Each word or phrase that the query excludes.
        example: The query image, or the document that `like` names.
    """

    text: Vector | None = None
    label: Vector | None = None
    concept: Vector | None = None
    excluded: Sequence[Vector] = ()
    example: Vector | None = None


@dataclass(frozen=True)
class RankingInput:
    """A query, its candidates, and the properties of their collection.

    Attributes:
        query: The query text, which may be empty.
        candidates: The candidates to rank.
        analyzer: The analyzer of the index.
        statistics: The statistics of the collection, if they have been fitted.
        model_name: The embedding model, if it is known.
        like_row: The row of a candidate. It comes first. Without `QueryVectors.example`, the others are ordered by
            their distance to it.
    """

    query: str
    candidates: CandidateSet
    analyzer: Analyzer
    statistics: CollectionStatistics | None = None
    model_name: str | None = None
    like_row: int | None = None


@dataclass(frozen=True)
class Concept:
    """An anchor concept of a query.

    Attributes:
        word: The concept's word or phrase, such as `giant`.
        label: The word combined with the query, such as `giant panda`.
        count: The number of candidates that have the word.
        example: The row of the concept's most typical image.
    """

    word: str
    label: str
    count: int
    example: int


@dataclass(frozen=True)
class ConceptEdge:
    """The correlation `weight` between the concepts whose words are `source` and `target`."""

    source: str
    target: str
    weight: float


@dataclass(frozen=True)
class ScoreExplanation:
    """One candidate's score `parts`, and a `summary` of them for end users."""

    summary: str
    parts: dict[str, float]


@dataclass(frozen=True, eq=False)
class Ranking:
    """The result of a ranking. It is cached, so it holds nothing as large as the vectors.

    Attributes:
        scores: Shape (candidate_count,), in (0, 1].
        concepts: The anchor concepts, if the ranking built a graph.
        edges: The strongest edges between `concepts`.
        parts: The score parts. A candidate's score increases with the sum of its parts.
        projections: Shape (candidate_count, concept_count), if the ranking built a graph.
    """

    scores: Vector
    concepts: list[Concept] = field(default_factory=list)
    edges: list[ConceptEdge] = field(default_factory=list)
    parts: ScoreParts = field(default_factory=dict)
    projections: Matrix | None = None

    def explain_score(self, row: int) -> ScoreExplanation:
        """Describe the two largest score parts and the three closest concepts of the candidate at `row`."""
        parts = {name: round(float(values[row]), 3) for name, values in self.parts.items()}
        reasons = []
        for name in sorted(parts, key=lambda name: -abs(parts[name]))[:2]:
            positive, negative = _PART_DESCRIPTIONS.get(name, (f"{name} ranks it high", f"{name} ranks it low"))
            if abs(parts[name]) >= _MIN_EXPLAINED_VALUE:
                reasons.append(negative if parts[name] < 0 else positive)
        description = "; ".join(reasons) or "nothing sets it apart from the other hits"
        summary = f"{description[0].upper()}{description[1:]}."

        projection = np.zeros(0) if self.projections is None else self.projections[row]
        columns = np.argsort(-projection, kind="stable")[:3]
        words = [self.concepts[column].word for column in columns if projection[column] >= _MIN_EXPLAINED_VALUE]
        if words:
            summary += f" Closest concepts: {', '.join(words)}."
        return ScoreExplanation(summary, parts)
