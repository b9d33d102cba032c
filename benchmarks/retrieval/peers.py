"""The peers: the index's own BM25, an exact kNN search on the float vectors, and two fusions of those."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from benchmarks.retrieval.datasets import DEPTH, Dataset, Rankings
from es_acg.api import ImageIndex
from es_acg.encoders.registry import DEFAULT_MODEL, get_text_encoder
from es_acg.linalg import Matrix
from es_acg.settings import read_settings
from es_acg.storage.query_dsl import MAX_RESULT_WINDOW, build_text_request
from es_acg.utils.serialization import compute_digest

PROMPT_TEMPLATES = ("{}", "a photo of {}.", "a photo of a {}.")
RRF_K = 60

# By document id, best first.
type Scores = dict[str, float]


class PeerResult(NamedTuple):
    """The `scores` of a peer by kind of query, under its best `prompt_template`."""

    scores: dict[str, float]
    prompt_template: str | None = None


def fuse_reciprocal_ranks(*rankings: Iterable[str]) -> list[str]:
    """Return the document ids of `rankings` in the order of reciprocal rank fusion (RRF)."""
    scores = Counter()
    for ranking in rankings:
        for rank, document_id in enumerate(ranking, 1):
            scores[document_id] += 1 / (RRF_K + rank)
    return [document_id for document_id, _ in scores.most_common()]


def blend_scores(text_scores: Scores, cosines: Scores, neighbor_count: int | None = None) -> list[str]:
    """Order by the sum of `text_scores` and the first `neighbor_count` (or all) `cosines`, each scaled to [0, 1]."""
    neighbors = list(cosines.items())[:neighbor_count]
    max_cosine, min_cosine = neighbors[0][1], neighbors[-1][1]
    max_text_score = max(text_scores.values(), default=1)
    scores = Counter({document_id: score / max_text_score for document_id, score in text_scores.items()})
    for document_id, cosine in neighbors:
        scores[document_id] += (cosine - min_cosine) / (max_cosine - min_cosine)
    return [document_id for document_id, _ in scores.most_common()]


# A peer's name, and a function from the text scores and the cosines to a ranking. The better variant of a peer counts.
VECTOR_PEERS: list[tuple[str, Callable[[Scores, Scores], list[str]]]] = [
    ("kNN", lambda _, cosines: list(cosines)),
    ("RRF", lambda text_scores, cosines: fuse_reciprocal_ranks(list(text_scores)[:DEPTH], list(cosines)[:DEPTH])),
    ("Linear blend", blend_scores),
    ("Linear blend", partial(blend_scores, neighbor_count=DEPTH)),
]


def evaluate_peers(dataset: Dataset, index: ImageIndex) -> dict[str, PeerResult]:
    """Return the result of each peer on `dataset`, which `index` holds, with the prompt that gives its best mean."""
    text_scores = {query_id: search_text(index, text) for query_id, text in dataset.queries.items()}
    text_rankings = {query_id: list(scores) for query_id, scores in text_scores.items()}
    results = {"BM25": PeerResult(dataset.score_rankings(text_rankings))}
    document_ids = np.array([row["id"] for row in dataset.rows])
    for template in PROMPT_TEMPLATES:
        query_vectors = encode_prompts([template.format(text) for text in dataset.queries.values()])
        rankings_by_peer: dict[tuple, Rankings] = {peer: {} for peer in VECTOR_PEERS}
        for query_id, similarities in zip(dataset.queries, query_vectors @ dataset.vectors.T, strict=True):
            order = np.argsort(-similarities)
            cosines = dict(zip(document_ids[order].tolist(), similarities[order].tolist(), strict=True))
            for (_, rank_documents), rankings in rankings_by_peer.items():
                rankings[query_id] = rank_documents(text_scores[query_id], cosines)
        for (name, _), rankings in rankings_by_peer.items():
            scores = dataset.score_rankings(rankings)
            if name not in results or scores["mean"] > results[name].scores["mean"]:
                results[name] = PeerResult(scores, template)
    return results


def search_text(index: ImageIndex, text: str) -> Scores:
    """Return the BM25 scores of the hits of `text` in `index`."""
    request = build_text_request(text, index.storage.get_metadata())
    candidates = index.storage.search_candidates(request, MAX_RESULT_WINDOW)
    return {document_id: score for (_, document_id), score in zip(candidates.keys, candidates.scores, strict=True)}


def encode_prompts(prompts: Sequence[str]) -> Matrix:
    """Return the embeddings of `prompts` from the full text tower. They are cached on disk."""
    path = read_settings().cache_directory / "retrieval" / f"{compute_digest([DEFAULT_MODEL, *prompts])[:16]}.npy"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, get_text_encoder(DEFAULT_MODEL).encode_texts(prompts))
    return np.load(path)
