"""Recall of vector search, and how hybrid search scales: python -m benchmarks.vectors [TARGET...]

A TARGET is `embedded`, the default, or an engine's URL. Recall is against an exact scan of the stored int8 vectors,
and on `flickr` also of the float vectors that they were quantized from.
"""

import argparse
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

import es_acg
from benchmarks import describe_cpu, get_data_directory, read_flickr_queries, time_call
from benchmarks.scale.corpus import WORDS
from benchmarks.service import create_temporary_index
from es_acg.encoders.base import DEFAULT_MODEL, DEFAULT_SPEC, ModelSpec, TextEncoder
from es_acg.encoders.registry import get_text_encoder, register_model
from es_acg.linalg import Matrix, normalize_rows, scale_to_int8_range
from es_acg.storage.base import IndexAction, Storage, WriteStatus
from es_acg.storage.features import DocumentFeatures, add_derived_features, pack_vector

RECALL_DEPTH = 100
BASE_DOCUMENT_COUNT = 10_000
BATCH_SIZE = 1000
# A document's `bucket` is its position modulo this number, so that a filter on one bucket keeps 1%.
BUCKET_COUNT = 100
# A synthetic document has one word of each list, so a topic matches 5% of the documents and a detail 0.1%.
TOPICS, DETAILS = WORDS[::7][:20].tolist(), WORDS[::7][20:1020].tolist()
LATENT_DIMENSIONS = 32


class SyntheticModel(TextEncoder):
    """Clustered image vectors near a subspace, and text vectors that are offset from them, as a real model's are."""

    spec = ModelSpec("benchmark/synthetic", query_template="{}", label_template="{}")

    def __init__(self, dimensions: int) -> None:
        random = np.random.default_rng(0)
        self._basis = normalize_rows(random.standard_normal((LATENT_DIMENSIONS, dimensions), np.float32))
        self._centroids = random.standard_normal((len(TOPICS + DETAILS), LATENT_DIMENSIONS), np.float32)
        self._image_offset, self._text_offset = 8 * normalize_rows(random.standard_normal((2, dimensions), np.float32))
        self._word_positions = {word: position for position, word in enumerate(TOPICS + DETAILS)}

    def encode_texts(self, texts):
        latent = np.zeros((len(texts), LATENT_DIMENSIONS), np.float32)
        for row, text in enumerate(texts):
            for word in self._word_positions.keys() & set(text.replace(",", " ").replace(".", " ").split()):
                latent[row] += self._centroids[self._word_positions[word]]
        return normalize_rows(latent @ self._basis + self._text_offset)

    def generate_batch(self, start: int) -> tuple[list[dict], Matrix]:
        """Return the rows and the vectors of `BATCH_SIZE` documents, from position `start`."""
        random = np.random.default_rng([1, start])
        topics, details = (random.integers(len(words), size=BATCH_SIZE) for words in (TOPICS, DETAILS))
        noise = random.standard_normal((BATCH_SIZE, LATENT_DIMENSIONS), np.float32)
        latent = self._centroids[topics] + self._centroids[len(TOPICS) + details] + 0.7 * noise
        rows = [
            build_row(position) | {"text": f"{TOPICS[topic]}, {DETAILS[detail]}"}
            for position, (topic, detail) in enumerate(zip(topics, details, strict=True), start)
        ]
        return rows, normalize_rows(latent @ self._basis + self._image_offset)


def register_synthetic_model(dimensions: int) -> SyntheticModel:
    model = SyntheticModel(dimensions)
    register_model(model, model)  # No image is embedded.
    return model


def build_row(position: int) -> dict:
    return {"id": str(position), "bucket": position % BUCKET_COUNT}


def print_progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@contextmanager
def create_index_target(target: str) -> Iterator[str]:
    """Yield the path or URL for a temporary index on `target`."""
    if target == "embedded":
        with tempfile.TemporaryDirectory() as directory:
            yield f"{directory}/images.db"
    else:
        with create_temporary_index(target) as index_name:
            yield f"{target}/{index_name}"


def round_to_int8(vectors: Matrix) -> Matrix:
    """Return `vectors` as an index stores them: what `pack_vector` and `unpack_vectors` do, for a whole matrix."""
    scaled = scale_to_int8_range(vectors)
    return np.rint(scaled) / np.linalg.norm(scaled, axis=1, keepdims=True)


def describe_recall(storage: Storage, probes: Matrix, cosines: Matrix) -> str:
    """Search `storage` by each of `probes`. `cosines` has the exact scores, with shape (probes, documents)."""
    results = []
    for label, bucket_count in ("unfiltered", BUCKET_COUNT), ("10% filter", 10), ("1% filter", 1):
        request = {"query": {"range": {"bucket": {"lt": bucket_count}}}} if bucket_count < BUCKET_COUNT else {}
        positions = np.flatnonzero(np.arange(cosines.shape[1]) % BUCKET_COUNT < bucket_count)
        recalls = []
        for probe, scores in zip(probes, cosines, strict=True):
            expected_positions = positions[np.argsort(-scores[positions])[:RECALL_DEPTH]]
            keys = storage.search_vectors(request, probe, RECALL_DEPTH).keys
            recalls.append(np.isin(expected_positions, [int(document_id) for _, document_id in keys]).mean())
        results.append(f"{label} {np.mean(recalls):.3f} (minimum {min(recalls):.2f})")
    return f"recall@{RECALL_DEPTH}: {', '.join(results)}"


def benchmark_flickr(index_target: str) -> None:
    vectors = normalize_rows(np.load(get_data_directory() / "flickr/vectors.npy").astype(np.float32))
    prompts = [DEFAULT_SPEC.build_query_prompt(text) for text in read_flickr_queries().values()]
    probes = get_text_encoder(DEFAULT_MODEL).encode_queries(prompts)
    with es_acg.open_index(index_target) as index:
        index.add(es_acg.Document(build_row(position), vector=vector) for position, vector in enumerate(vectors))
        for label, reference in ("int8", round_to_int8(vectors)), ("float", vectors):
            recall = describe_recall(index.storage, probes, probes @ reference.T)
            print(f"flickr, {len(vectors):,} documents, {len(probes)} text probes, {label} scan, {recall}", flush=True)


def measure_queries(index_target: str, dimensions: int) -> tuple[dict[str, float], int]:
    """Return the seconds for each kind of query without a result cache, and this process's peak memory in MB."""
    register_synthetic_model(dimensions)
    with es_acg.open_index(index_target) as index:
        search = partial(es_acg.Reranker(index, cache_bytes=0).search, size=20)
        page, first_seconds = time_call(partial(search, DETAILS[-1]))
        assert page.response["acg"]["retrieval"] == "hybrid", page.response["acg"]

        def measure_median(texts, **options):
            for text in texts:  # An engine compiles its code and loads its files on first use.
                search(text, **options)
            return statistics.median(time_call(partial(search, text, **options))[1] for text in texts)

        seconds = {
            "first query": first_seconds,
            "hybrid, word in 0.1% of documents": measure_median(DETAILS[:9]),
            "hybrid, word in 5%": measure_median(TOPICS[:9]),
            "hybrid, word in 5%, 1% filter": measure_median(TOPICS[:5], filter="bucket=0"),
            "text retrieval, word in 5%": measure_median(TOPICS[:9], retrieval="text"),
        }
    return seconds, int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) // 1024


def write_batch(storage: Storage, rows: list[dict], vectors: Matrix) -> None:
    """Write new documents as `index` does, without its lookups and digests."""
    metadata = storage.get_metadata()
    actions = []
    for row, vector in zip(rows, vectors, strict=True):
        features = add_derived_features(row["id"], row, DocumentFeatures(vector=pack_vector(vector)), metadata)
        actions.append(IndexAction(row["id"], row, features))
    for result in storage.write_documents(actions):
        assert result.status is WriteStatus.SUCCEEDED, result.reason


@contextmanager
def suspend_refresh(storage: Storage) -> Iterator[None]:
    """Disable an engine's periodic refresh in the block. Then refresh, and wait for the merges to finish."""
    if not storage.engine_url:
        yield
        return
    send_request, path = storage.connection.send_request, f"/{storage.name}"
    send_request("PUT", f"{path}/_settings", {"refresh_interval": -1, "translog.durability": "async"})
    yield
    storage.refresh_index()
    while (stats := send_request("GET", f"{path}/_stats/merge")["_all"]["primaries"])["merges"]["current"]:
        print_progress(f"waiting for merges of {stats['merges']['current_docs']:,} documents")
        time.sleep(5)
    storage.refresh_index()


def grow_index(storage: Storage, model: SyntheticModel, document_count: int, max_seconds: float) -> int:
    """Add documents to the first `BASE_DOCUMENT_COUNT` for up to `max_seconds`, and return the new count."""
    start_time, written_count = time.monotonic(), BASE_DOCUMENT_COUNT
    # An engine builds its graph on one thread for each request in flight.
    with suspend_refresh(storage), ThreadPoolExecutor(3 if storage.engine_url else 1) as executor:
        while written_count < document_count and time.monotonic() - start_time < max_seconds:
            starts = range(written_count, document_count, BATCH_SIZE)[:24]
            list(executor.map(lambda start: write_batch(storage, *model.generate_batch(start)), starts))
            written_count += len(starts) * BATCH_SIZE
            print_progress(f"{written_count:,} documents after {time.monotonic() - start_time:.0f} s")
    return written_count


def benchmark_size(storage: Storage, index_target: str, model: SyntheticModel, document_count: int) -> dict[str, float]:
    """Print the recall and the peak memory, and return the durations. The queries run in a new process."""
    probes = model.encode_texts(TOPICS[:5] + DETAILS[:5])
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        seconds, peak_megabytes = executor.submit(measure_queries, index_target, probes.shape[1]).result()
    print_progress(", ".join(f"{label}: {value * 1000:.1f} ms" for label, value in seconds.items()))
    batches = map(model.generate_batch, range(0, document_count, BATCH_SIZE))
    cosines = np.hstack([probes @ round_to_int8(vectors).T for _, vectors in batches])
    summary = f"synthetic, {document_count:,} documents, {probes.shape[1]} dimensions"
    print(f"{summary}, peak memory {peak_megabytes} MB, {describe_recall(storage, probes, cosines)}", flush=True)
    return seconds


def benchmark_scaling(index_target: str, document_count: int, dimensions: int, max_fill_seconds: float) -> None:
    model = register_synthetic_model(dimensions)
    with es_acg.open_index(index_target) as index:
        batches = map(model.generate_batch, range(0, BASE_DOCUMENT_COUNT, BATCH_SIZE))
        documents = (
            es_acg.Document(row, vector=vector) for batch in batches for row, vector in zip(*batch, strict=True)
        )
        index.add(documents, model=model.spec.name)
        base_seconds = benchmark_size(index.storage, index_target, model, BASE_DOCUMENT_COUNT)
        document_count = grow_index(index.storage, model, document_count, max_fill_seconds)
        seconds = benchmark_size(index.storage, index_target, model, document_count)
    print(f"\n| Query | {BASE_DOCUMENT_COUNT:,} documents | {document_count:,} documents | Ratio |\n|---|---|---|---|")
    for label, base in base_seconds.items():
        print(f"| {label} | {base * 1000:.1f} ms | {seconds[label] * 1000:.1f} ms | {seconds[label] / base:.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=["embedded"], metavar="TARGET")
    parser.add_argument("--only", choices=["flickr", "scaling"])
    parser.add_argument("--documents", type=int, default=1_000_000)
    parser.add_argument("--dimensions", type=int, default=768)
    parser.add_argument(
        "--fill-seconds", type=float, default=float("inf"), help="stop adding documents after this time"
    )
    arguments = parser.parse_args()
    print(describe_cpu())
    for target in arguments.targets:
        print(f"\n{target}:", flush=True)
        if arguments.only != "scaling":
            with create_index_target(target) as index_target:
                benchmark_flickr(index_target)
        if arguments.only != "flickr":
            with create_index_target(target) as index_target:
                benchmark_scaling(index_target, arguments.documents, arguments.dimensions, arguments.fill_seconds)


if __name__ == "__main__":
    main()
