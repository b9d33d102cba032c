"""The short tower's fidelity to the full text tower, with the owners' tags of the flickr images as queries."""

from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import numpy as np
from sklearn.metrics import average_precision_score

from benchmarks import get_data_directory, read_rows
from es_acg import Document, Reranker, open_index
from es_acg.encoders.base import DEFAULT_MODEL, DEFAULT_SPEC, TextEncoder
from es_acg.encoders.registry import get_image_encoder, get_text_encoder, register_model
from es_acg.evaluation.ranking import score_rankings
from es_acg.linalg import Matrix, Vector, normalize_rows
from es_acg.ranking.query_similarity import QueryScoreNormalizer, load_bundled_reference_pca
from es_acg.storage.query_dsl import MAX_RESULT_WINDOW

PAIR_COUNT = 300
WINDOW_SIZE = 1000


class ConstantTextEncoder(TextEncoder):
    """Encodes every text as `vector`, so that a search uses a given query embedding."""

    spec = DEFAULT_SPEC

    def __init__(self, vector: Vector) -> None:
        self.vector = vector

    def encode_texts(self, texts):
        return np.tile(self.vector, (len(texts), 1))


def encode_variants(subjects: list[str]) -> dict[str, Matrix]:
    """Return the embeddings of `subjects` under each variant that is compared."""
    encoder = get_text_encoder(DEFAULT_MODEL)
    prompts = [DEFAULT_SPEC.build_query_prompt(subject) for subject in subjects]
    return {
        "Full tower": encoder.encode_texts(prompts),
        "As in a search": encoder.encode_queries(prompts),
        'Full tower, "a photo of TAG"': encoder.encode_texts([f"a photo of {subject}" for subject in subjects]),
    }


def summarize_cosines(vectors: Matrix, full_tower_vectors: Matrix) -> list[float]:
    """Return the mean and the 1st percentile of the cosines, centered on the reference prompts as in ranking."""
    mean = load_bundled_reference_pca(DEFAULT_MODEL).mean
    cosines = np.vecdot(normalize_rows(vectors - mean), normalize_rows(full_tower_vectors - mean))
    return [cosines.mean(), np.quantile(cosines, 0.01)]


def compute_embedding_map(query_vectors: dict[str, Vector], image_vectors: Matrix, rows: list[dict]) -> float:
    """Return the MAP of ranking all images by their similarity to each tag in `query_vectors`."""
    normalizer = QueryScoreNormalizer(image_vectors, load_bundled_reference_pca(DEFAULT_MODEL), None)
    return fmean(
        average_precision_score([tag in row["tags"] for row in rows], normalizer.score_prompt(vector).scores)
        for tag, vector in query_vectors.items()
    )


def compute_reranking_map(query_vectors: dict[str, Vector], reranker: Reranker, rows: list[dict]) -> float:
    """Return the MAP of the default ranker on the tags in `query_vectors` that have text hits."""
    average_precisions = []
    for tag, vector in query_vectors.items():
        register_model(get_image_encoder(DEFAULT_MODEL), ConstantTextEncoder(vector))
        hits = reranker.order(tag, window=WINDOW_SIZE, retrieval="text")
        if len(hits) == WINDOW_SIZE:
            hits += reranker.order(tag, window=MAX_RESULT_WINDOW, ranker="text")[WINDOW_SIZE:]
        if hits:
            ranking = [document_id for document_id, _ in hits]
            grades = {row["id"]: 1 for row in rows if tag in row["tags"]}
            average_precisions.append(score_rankings({"query": ranking}, {"query": grades})["query"]["map"])
    return fmean(average_precisions)


def main(tag_step: int = 1) -> None:
    """Print the comparison for every `tag_step`-th tag and pair."""
    rows = read_rows("flickr/images.jsonl")
    tags = sorted({tag for row in rows for tag in row["tags"]})[::tag_step]
    all_pairs = dict.fromkeys(" ".join(row["tags"][:2]) for row in rows if len(row["tags"]) > 1)
    pairs = list(all_pairs)[:PAIR_COUNT:tag_step]
    tag_vectors, pair_vectors = encode_variants(tags), encode_variants(pairs)
    for label, vectors in ((f"{len(tags):,} tags", tag_vectors), (f"{len(pairs)} pairs", pair_vectors)):
        uses_short_tower = (vectors["As in a search"] != vectors["Full tower"]).any(axis=1)
        print(f"The short tower accepts {uses_short_tower.mean():.0%} of {label}.")

    image_vectors = normalize_rows(np.load(get_data_directory() / "flickr/vectors.npy").astype(np.float32))
    noisy_documents = (
        Document({"id": row["id"], "tags": row["tags"]}, vector=vector)
        for row, vector in zip(read_rows("flickr/images-noisy.jsonl"), image_vectors, strict=True)
    )
    print("\n| | Tags, mean | Tags, 1st percentile | Pairs, mean | Pairs, 1st percentile ", end="")
    print(f"| MAP, embedding alone | MAP, default |\n{'|---' * 7}|")
    with TemporaryDirectory() as directory, open_index(Path(directory, "flickr.db")) as index:
        index.add(noisy_documents, model=DEFAULT_MODEL)
        reranker = Reranker(index, cache_bytes=0)
        for variant, vectors in tag_vectors.items():
            query_vectors = dict(zip(tags, vectors, strict=True))
            values = [
                *summarize_cosines(vectors, tag_vectors["Full tower"]),
                *summarize_cosines(pair_vectors[variant], pair_vectors["Full tower"]),
                compute_embedding_map(query_vectors, image_vectors, rows),
                compute_reranking_map(query_vectors, reranker, rows),
            ]
            print(f"| {variant} | {' | '.join(f'{value:.3f}' for value in values)} |", flush=True)


if __name__ == "__main__":
    main()
