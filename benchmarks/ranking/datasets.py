"""Test collections: judged queries and their hits, from embedded indexes that are cached for each source version."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import numpy as np

import es_acg
from benchmarks import get_data_directory, read_rows
from es_acg import Document, open_index
from es_acg.analysis import Analyzer
from es_acg.document import Json
from es_acg.encoders.registry import DEFAULT_MODEL, get_model_spec, get_text_encoder
from es_acg.evaluation.ranking import MEASURE_NAMES, score_rankings
from es_acg.evaluation.trec import Qrels, read_qrels, read_queries
from es_acg.jobs.statistics import MAX_SAMPLE_SIZE
from es_acg.linalg import Indices, Matrix, Vector, normalize_rows
from es_acg.ranking.collection_stats import CollectionStatistics
from es_acg.ranking.initial_scores import ScoreWeights
from es_acg.ranking.options import RankingOptions
from es_acg.ranking.prompts import build_prompts
from es_acg.ranking.scoring import DEFAULT_WEIGHTS, rank_candidates
from es_acg.ranking.types import CandidateSet, QueryVectors, RankingInput
from es_acg.search.cache import get_collection_statistics
from es_acg.settings import read_settings
from es_acg.storage.base import Storage
from es_acg.storage.query_dsl import MAX_RESULT_WINDOW, build_text_request
from es_acg.utils.serialization import compute_digest

WINDOW_SIZE = 1000

_SOURCE_PATHS = sorted([*Path(es_acg.__file__).parent.rglob("*.py"), *Path(__file__).parent.glob("*.py")])
_SOURCE_DIGEST = compute_digest([path.read_text(encoding="utf-8") for path in _SOURCE_PATHS])
CACHE_DIRECTORY = read_settings().cache_directory / f"ranking-{_SOURCE_DIGEST[:8]}"

# Returns a score for each hit in the query's window.
type QueryScorer = Callable[[JudgedQuery], Vector]
# By measure name, the value for each query.
type Measures = dict[str, Vector]


@dataclass(frozen=True, eq=False)
class JudgedQuery:
    """A query and its hits.

    Attributes:
        query_id: The query's key in the judgments.
        text: The query text.
        hit_rows: The dataset row of every hit, in text order, including those beyond the window.
        text_scores: The engine's score of each of `hit_rows`.
    """

    query_id: str
    text: str
    hit_rows: Indices
    text_scores: Vector

    @property
    def window_rows(self) -> Indices:
        """The dataset rows of the hits that are re-ranked."""
        return self.hit_rows[:WINDOW_SIZE]


@dataclass(frozen=True, eq=False)
class Dataset:
    """An indexed collection with judged queries. `document_ids`, `vectors` and `token_strings` share their rows."""

    storage: Storage
    analyzer: Analyzer
    document_ids: list[str]
    vectors: Matrix
    token_strings: list[str]
    statistics: CollectionStatistics | None
    queries: list[JudgedQuery]
    qrels: Qrels

    def search_rows(self, query_text: str, required_phrase: str | None = None) -> Indices:
        """Return the rows of the hits of `query_text` in text order, only those with `required_phrase` if it is set."""
        return self.search_hits(query_text, required_phrase)[0]

    def search_hits(self, query_text: str, required_phrase: str | None = None) -> tuple[Indices, Vector]:
        """Return the result of `search_rows` for `query_text` and `required_phrase`, and each hit's text score."""
        request = build_text_request(query_text, self.storage.get_metadata())
        candidates = self.storage.search_candidates(request, MAX_RESULT_WINDOW, required_phrase=required_phrase)
        row_by_id = {document_id: row for row, document_id in enumerate(self.document_ids)}
        rows = np.array([row_by_id[document_id] for _, document_id in candidates.keys], np.intp)
        return rows, np.array(candidates.scores)

    def select_candidates(self, rows: Indices) -> CandidateSet:
        """Return the documents at `rows` as candidates without snippets."""
        return CandidateSet(self.vectors[rows], [self.token_strings[row] for row in rows], [""] * len(rows))

    def build_ranking_input(self, query: JudgedQuery) -> RankingInput:
        """Return the ranking input for the window of `query`."""
        candidates = replace(self.select_candidates(query.window_rows), text_scores=query.text_scores[:WINDOW_SIZE])
        return RankingInput(query.text, candidates, self.analyzer, self.statistics, DEFAULT_MODEL)

    def score_window(
        self,
        query: JudgedQuery,
        options: RankingOptions,
        weights: ScoreWeights = DEFAULT_WEIGHTS,
        use_text_encoder: bool = True,
        use_statistics: bool = True,
    ) -> Vector:
        """Score the window of `query` with `options` and `weights`. The two flags are for ablations."""
        inputs = self.build_ranking_input(query)
        if not use_statistics:
            inputs = replace(inputs, statistics=None)
        query_vectors = encode_query(query.text, options) if use_text_encoder else QueryVectors()
        return rank_candidates(inputs, options, query_vectors, weights=weights).scores

    def evaluate_scorer(self, scorer: QueryScorer) -> Measures:
        """Order each query's window by `scorer`, and return the measures that `es-acg evaluate` computes."""
        rankings = {}
        for query in self.queries:
            order = np.argsort(-scorer(query), kind="stable")
            rows = [*query.window_rows[order], *query.hit_rows[WINDOW_SIZE:]]
            rankings[query.query_id] = [self.document_ids[row] for row in rows]
        query_scores = score_rankings(rankings, self.qrels).values()
        return {name: np.array([scores[name] for scores in query_scores]) for name in MEASURE_NAMES}

    def compute_average_precisions(self, options: RankingOptions, **overrides: ScoreWeights | bool) -> Vector:
        """Return each query's AP under `options`. `overrides` are keyword arguments of `score_window`."""
        return self.evaluate_scorer(partial(self.score_window, options=options, **overrides))["map"]

    def sample_subset(self, document_count: int, seed: int) -> Dataset:
        """Return `document_count` random documents, chosen with `seed`, with statistics fitted to them.

        The subset keeps only the queries that still have both relevant and irrelevant hits.
        """
        rows = np.random.default_rng(seed).permutation(len(self.document_ids))[:document_count]
        sample = self.select_candidates(rows[:MAX_SAMPLE_SIZE])
        statistics = CollectionStatistics.fit(sample.vectors, sample.token_strings, self.analyzer)
        queries = []
        qrels = {}
        for query in self.queries:
            is_sampled = np.isin(query.hit_rows, rows)
            hit_rows = query.hit_rows[is_sampled]
            hit_ids = [self.document_ids[row] for row in hit_rows]
            grades = {hit_id: self.qrels[query.query_id].get(hit_id, 0) for hit_id in hit_ids}
            if len(set(grades.values())) > 1:
                queries.append(replace(query, hit_rows=hit_rows, text_scores=query.text_scores[is_sampled]))
                qrels[query.query_id] = grades
        return replace(self, statistics=statistics, queries=queries, qrels=qrels)


@cache
def load_flickr(*, noisy: bool) -> Dataset:
    """Return the flickr dataset. If `noisy` is set, each image also has the tags of two unrelated images."""
    directory = get_data_directory() / "flickr"
    suffix = "-noisy" if noisy else ""
    qrels = read_qrels(directory / f"qrels{suffix}.txt")
    records = read_rows(f"flickr/images{suffix}.jsonl")
    query_texts = read_queries(directory / "queries.tsv", qrels)
    return _build_dataset(f"flickr{suffix}", records, np.load(directory / "vectors.npy"), query_texts, qrels)


@cache
def load_corel(noise_image_count: float) -> Dataset:
    """Return Corel 5k, with the keywords of `noise_image_count` random images, on average, added to each image.

    An image's own keywords are its judgments. The queries are every second one of the 120 most frequent keywords.
    The other 60 were used in development.
    """
    records = read_rows("corel5k/train.jsonl")
    keyword_counts = Counter(tag for record in records for tag in record["tags"])
    keywords = [keyword for keyword, _ in keyword_counts.most_common(120)[1::2]]
    qrels = {keyword: {record["id"]: 1 for record in records if keyword in record["tags"]} for keyword in keywords}

    rng = np.random.default_rng(0)
    noisy_records = []
    for record in records:
        noise_rows = rng.choice(len(records), rng.binomial(2, noise_image_count / 2))
        noise_tags = [tag for row in noise_rows for tag in records[row]["tags"]]
        noisy_records.append({**record, "tags": record["tags"] + noise_tags})
    vectors = np.load(get_data_directory() / "corel5k/train.npy")
    query_texts = {keyword: keyword for keyword in keywords}
    return _build_dataset(f"corel-{noise_image_count}", noisy_records, vectors, query_texts, qrels)


def encode_query(query_text: str, options: RankingOptions) -> QueryVectors:
    """Return the prompt embeddings for ranking `query_text` with `options`."""
    prompts = build_prompts(get_model_spec(DEFAULT_MODEL), query_text, options)
    return prompts.build_vectors(np.array([_encode_prompt(prompt) for prompt in prompts.texts]))


def _build_dataset(
    name: str, records: list[Json], vectors: Matrix, query_texts: dict[str, str], qrels: Qrels
) -> Dataset:
    """Index `records` with their `vectors`, unless the index `name` is cached, and search for `query_texts`."""
    CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    index = open_index(CACHE_DIRECTORY / f"{name}.db")
    vectors = normalize_rows(vectors.astype(np.float32))
    completion_marker = CACHE_DIRECTORY / f"{name}.done"
    if not completion_marker.exists():
        documents = (
            Document({"id": record["id"], "tags": record["tags"]}, vector=vector)
            for record, vector in zip(records, vectors, strict=True)
        )
        index.add(documents, model=DEFAULT_MODEL)
        completion_marker.touch()

    metadata = index.storage.get_metadata()
    dataset = Dataset(
        storage=index.storage,
        analyzer=metadata.analyzer,
        document_ids=[record["id"] for record in records],
        vectors=vectors,
        token_strings=[metadata.analyzer.build_token_string(record["tags"]) for record in records],
        statistics=get_collection_statistics(metadata),
        queries=[],
        qrels=qrels,
    )
    queries = [JudgedQuery(query_id, text, *dataset.search_hits(text)) for query_id, text in query_texts.items()]
    return replace(dataset, queries=queries)


@cache
def _encode_prompt(prompt: str) -> Vector:
    return get_text_encoder(DEFAULT_MODEL).encode_queries([prompt])[0]
