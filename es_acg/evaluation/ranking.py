"""Evaluation of rankers against relevance judgments, with the text order as the baseline."""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np
from scipy.special import stdtr

from es_acg.document import Json
from es_acg.errors import InvalidInputError
from es_acg.evaluation.trec import QUERY_PLACEHOLDER, Qrels
from es_acg.linalg import Vector
from es_acg.report import Outcome, Report
from es_acg.search.plain_text import build_plain_text_body
from es_acg.search.request import add_acg_clause, parse_search_request
from es_acg.search.reranker import Reranker
from es_acg.storage.base import IndexHandle
from es_acg.storage.query_dsl import MAX_RESULT_WINDOW

# The name of the ranker that keeps the text order.
BASELINE_RANKER = "text"
_NDCG_CUTOFFS = {"ndcg@10": 10, "ndcg@50": 50, "ndcg@100": 100}
# For a single query, `map` is its average precision (AP).
MEASURE_NAMES = ("map", *_NDCG_CUTOFFS)
# A change in a query's AP of up to this size is neither a win nor a loss.
TIE_TOLERANCE = 0.0005
# The size of the first page, which is timed and is checked for unjudged hits.
_PAGE_SIZE = 10

# Values by query id, and then by measure name.
type QueryScores = dict[str, dict[str, float]]

logger = logging.getLogger(__name__)


@dataclass
class Run:
    """The results of one ranker on all queries.

    Attributes:
        rankings: By query id, the distinct document ids in rank order.
        latencies_seconds: The latency of each query.
        skipped_count: The number of queries that stayed in text order.
    """

    rankings: dict[str, list[str]] = field(default_factory=dict)
    latencies_seconds: list[float] = field(default_factory=list)
    skipped_count: int = 0


def collect_runs(  # noqa: PLR0913
    index: IndexHandle,
    queries: Mapping[str, str],
    rankers: Sequence[str] = (),
    *,
    retrieval_modes: Sequence[str] = (),
    request: Json | None = None,
    window: int | None = None,
    distance: str | None = None,
    depth: int = MAX_RESULT_WINDOW,
    report: Report | None = None,
) -> dict[str, Run]:
    """Run every query, and return the run of each ranker by name, with the baseline first.

    With several `retrieval_modes`, each ranker has a run for each mode, named `RANKER.MODE`.

    Args:
        index: The index to search.
        queries: The query texts by query id.
        rankers: The ranker names. If empty, the one in `request` or the default is used.
        retrieval_modes: If empty, a plain query is hybrid, and `request` has the mode of its clause.
        request: A request template with `QUERY_PLACEHOLDER`, in place of the default text query.
        window: The number of hits to re-rank. Later hits follow in text order, as a user would see them.
        distance: The rankers' distance option.
        depth: The maximum length of a ranking.
        report: Counts the queries.
    """
    storage = index.storage
    report = report or Report()
    report.total = len(queries)
    modes: Sequence[str | None] = list(dict.fromkeys(retrieval_modes)) if retrieval_modes else [None]
    rerankers: dict[str, Reranker] = {}
    baseline = Run()
    runs = {BASELINE_RANKER: baseline}
    for query_id, text in queries.items():
        body = _fill_template(request, text) if request else build_plain_text_body(text, storage.get_metadata())
        body = add_acg_clause(body, window, {})
        search_request = parse_search_request(body)
        start_time = time.perf_counter()
        storage.search({**search_request.body, "size": _PAGE_SIZE})
        baseline.latencies_seconds.append(time.perf_counter() - start_time)
        text_order = [document_id for _, document_id in storage.search_candidates(search_request.body, depth).keys]
        baseline.rankings[query_id] = list(dict.fromkeys(text_order))
        for ranker, mode in product(dict.fromkeys(rankers or [search_request.options.ranker]), modes):
            if ranker == BASELINE_RANKER:
                continue
            name = f"{ranker}.{mode}" if len(modes) > 1 else ranker
            options: Json = {"ranker": ranker, "distance": distance, "retrieval": mode}
            if name not in runs:
                # This loads the model, which must not count as latency.
                summary = Reranker(index).search(body, **options).response["acg"]
                if "retrieval_reason" in summary:
                    logger.warning("Run %s falls back to text retrieval: %s", name, summary["retrieval_reason"])
                rerankers[name] = Reranker(index)
            run = runs.setdefault(name, Run())
            start_time = time.perf_counter()
            summary = rerankers[name].search(body, size=_PAGE_SIZE, start=0, **options).response["acg"]
            run.latencies_seconds.append(time.perf_counter() - start_time)
            if summary["status"] == "skipped":
                logger.warning("Run %s left query %s in text order: %s", name, query_id, summary["reason"])
                run.skipped_count += 1
            reranked_ids = [document_id for document_id, _ in rerankers[name].order(body, **options)]
            tail_ids = [] if summary["retrieval"] == "vector" else text_order
            run.rankings[query_id] = list(dict.fromkeys(reranked_ids + tail_ids))[:depth]
        report.done[Outcome.QUERY_EVALUATED] += 1
    return runs


def score_rankings(rankings: Mapping[str, Sequence[str]], qrels: Qrels) -> QueryScores:
    """Compute each measure for each of `rankings`, against `qrels`, as trec_eval does.

    A document is relevant if its grade is positive, and that grade is its gain. An unjudged document is not relevant.
    A query without hits, or without relevant documents, scores 0.
    """
    return {query_id: _score_ranking(ranking, qrels[query_id.lower()]) for query_id, ranking in rankings.items()}


def _score_ranking(ranking: Sequence[str], grades: Mapping[str, int]) -> dict[str, float]:
    ideal_gains = sorted((grade for grade in grades.values() if grade > 0), reverse=True)
    if not ideal_gains:
        return dict.fromkeys(MEASURE_NAMES, 0.0)
    gains = [max(grades.get(document_id, 0), 0) for document_id in ranking]
    relevant_ranks = np.flatnonzero(gains) + 1
    precisions = np.arange(1, len(relevant_ranks) + 1) / relevant_ranks
    scores = {"map": float(precisions.sum()) / len(ideal_gains)}
    for name, cutoff in _NDCG_CUTOFFS.items():
        scores[name] = _compute_dcg(gains[:cutoff]) / _compute_dcg(ideal_gains[:cutoff])
    return scores


def _compute_dcg(gains: Sequence[int]) -> float:
    return float(np.sum(gains / np.log2(np.arange(len(gains)) + 2)))


def compare_runs(runs: Mapping[str, Run], qrels: Qrels) -> Json:
    """Return the measures and latency of each of `runs` under `qrels`, and its change in AP from the baseline.

    The result is the output of `evaluate --json`.

    Raises:
        InvalidInputError: No hit has a judgment, which means that `qrels` uses other document ids.
    """
    _check_judgments(runs, qrels)
    baseline_rankings = runs[BASELINE_RANKER].rankings
    baseline_precisions = _get_measure(score_rankings(baseline_rankings, qrels), "map")
    results = {}
    for ranker, run in runs.items():
        scores = score_rankings(run.rankings, qrels)
        differences = _get_measure(scores, "map") - baseline_precisions
        wins = int((differences > TIE_TOLERANCE).sum())
        losses = int((differences < -TIE_TOLERANCE).sum())
        median_ms, p95_ms = (np.percentile(run.latencies_seconds, [50, 95]) * 1000).round(1).tolist()
        results[ranker] = {
            **{name: float(_get_measure(scores, name).mean()) for name in MEASURE_NAMES},
            "wins": wins,
            "ties": len(scores) - wins - losses,
            "losses": losses,
            "worst_change": float(differences.min()),
            "p_value": compute_paired_p_value(differences) if wins + losses and len(scores) > 1 else None,
            "latency_ms": {"median": median_ms, "p95": p95_ms},
            "skipped": run.skipped_count,
            "per_query": scores,
        }
    return {"queries": len(baseline_rankings), "rankers": results}


def _check_judgments(runs: Mapping[str, Run], qrels: Qrels) -> None:
    """Fail if `qrels` judges no hit of `runs`, and warn about each run whose first pages are mostly unjudged."""
    first_hits = [hit for run in runs.values() for hit in _list_hits(run, 1)]
    is_judged = (hit_id in qrels[query_id] for run in runs.values() for query_id, hit_id in _list_hits(run))
    if first_hits and not any(is_judged):
        query_id, hit_id = first_hits[0]
        raise InvalidInputError(
            f"None of the hits has a judgment. The index has ids such as {hit_id!r}, and the judgments have ids such "
            f"as {next(iter(qrels[query_id]))!r}. Use the ids that `es-acg export` shows."
        )
    for name, run in runs.items():
        top_hits = _list_hits(run, _PAGE_SIZE)
        unjudged_count = sum(hit_id not in qrels[query_id] for query_id, hit_id in top_hits)
        if 2 * unjudged_count > len(top_hits):
            remedy = "" if name == BASELINE_RANKER else " If the judgments cover only text hits, pass --retrieval text."
            message = "Run %s: %d of its %d top hits are unjudged, and count as not relevant.%s"
            logger.warning(message, name, unjudged_count, len(top_hits), remedy)


def _list_hits(run: Run, depth: int | None = None) -> list[tuple[str, str]]:
    """Return the lowercase query id and the document id of the first `depth` hits of each ranking of `run`."""
    return [(query_id.lower(), hit_id) for query_id, ranking in run.rankings.items() for hit_id in ranking[:depth]]


def compute_paired_p_value(differences: Vector) -> float:
    """Return the two-sided p-value of a paired t-test on the per-query `differences`.

    `scipy.stats` is not used, because importing it would double the time of a short evaluation.
    """
    with np.errstate(divide="ignore"):  # The standard deviation is 0 if all differences are equal.
        t_statistic = abs(differences.mean()) / differences.std(ddof=1) * np.sqrt(len(differences))
    return float(2 * stdtr(len(differences) - 1, -t_statistic))


def _get_measure(scores: QueryScores, measure_name: str) -> Vector:
    return np.array([query_scores[measure_name] for query_scores in scores.values()])


def _fill_template(node: Any, text: str) -> Any:
    """Replace the placeholder in the strings of the parsed request `node`, so that `text` cannot inject JSON."""
    if isinstance(node, dict):
        return {key: _fill_template(value, text) for key, value in node.items()}
    if isinstance(node, list):
        return [_fill_template(value, text) for value in node]
    return node.replace(QUERY_PLACEHOLDER, text) if isinstance(node, str) else node
