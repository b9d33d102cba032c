"""The throughput of `annotate` on a large engine index, compared with the engine's rate for plain partial updates.

`load URL` fills a new index with noisy copies of the flickr vectors, of which one in ten has tags. `run URL` fits a
model and measures the job, and `recall URL` then measures the neighbor search. Delete the index afterwards.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from itertools import batched
from pathlib import Path
from tempfile import gettempdir

import numpy as np

import es_acg
from benchmarks import describe_cpu
from benchmarks.annotation import splits
from es_acg.annotation.dataset import normalize_to_fixed_point, select_top_k
from es_acg.annotation.neighbors import NeighborIndex
from es_acg.cli.options import add_slice_option
from es_acg.encoders.registry import DEFAULT_MODEL
from es_acg.linalg import normalize_rows, quantize_rows
from es_acg.storage.base import DocumentFilter, IndexAction, Slice, WriteStatus
from es_acg.storage.engine.index import EngineIndex
from es_acg.storage.engine.mapping import load_mapping_file
from es_acg.storage.features import (
    FEATURES_FIELD,
    DocumentFeatures,
    add_derived_features,
    hash_document_id,
    pack_vector,
)
from es_acg.storage.metadata import IndexMetadata
from es_acg.utils.serialization import encode_json

# The norm of the noise that is added to a unit vector. It leaves a cosine of 0.93 to the original.
NOISE_NORM = 0.4
BATCH_SIZE = 1000


def add_noise(vectors: np.ndarray, random: np.random.Generator) -> np.ndarray:
    noise = random.standard_normal(vectors.shape, np.float32) * np.float32(NOISE_NORM / vectors.shape[1] ** 0.5)
    return normalize_rows(vectors + noise)


def populate_index(storage: EngineIndex, document_count: int) -> None:
    rows, vectors, _ = splits.load_flickr()
    tagged_rows = np.flatnonzero([bool(row["tags"]) for row in rows])
    random = np.random.default_rng(0)
    metadata = IndexMetadata(DEFAULT_MODEL, vectors.shape[1])
    storage.create_index(metadata)

    def generate_actions() -> Iterator[IndexAction]:
        for start in range(0, document_count, BATCH_SIZE):
            source_rows = random.integers(len(rows), size=BATCH_SIZE)
            source_rows[::10] = random.choice(tagged_rows, BATCH_SIZE // 10)
            for offset, vector in enumerate(add_noise(vectors[source_rows], random)):
                document_id = f"p{start + offset}"
                fields = {"id": document_id}
                if offset % 10 == 0:
                    fields["tags"] = rows[source_rows[offset]]["tags"]
                features = DocumentFeatures(vector=pack_vector(vector))
                yield IndexAction(document_id, fields, add_derived_features(document_id, fields, features, metadata))

    settings_path = f"/{storage.name}/_settings"
    storage.connection.send_request("PUT", settings_path, {"number_of_replicas": 0, "refresh_interval": "-1"})
    assert all(result.status is WriteStatus.SUCCEEDED for result in storage.write_documents(generate_actions()))
    storage.connection.send_request("PUT", settings_path, {"refresh_interval": None})
    storage.refresh_index()


def measure_baseline_rate(storage: EngineIndex, document_ids: Sequence[str], words: list[str]) -> float:
    """Return the rate of pre-encoded bulk updates that are as large as those of `annotate`, without version checks."""
    send_request = storage.connection.send_request
    tags_mapping = load_mapping_file("images")["properties"]["predicted_tags"]
    send_request("PUT", f"/{storage.name}/_mapping", {"properties": {"baseline_tags": tags_mapping}})
    random = np.random.default_rng()

    def encode_update(document_id: str) -> bytes:
        features = {"baseline_scores": random.random(5).round(5).tolist(), "baseline_hash": random.bytes(15).hex()}
        tags = [words[index] for index in random.integers(len(words), size=5)]
        update = {"doc": {"baseline_tags": tags, FEATURES_FIELD: features}}
        return b"%s\n%s\n" % (encode_json({"update": {"_id": document_id}}), encode_json(update))

    bodies = [b"".join(map(encode_update, batch)) for batch in batched(document_ids, BATCH_SIZE, strict=False)]
    start_time = time.perf_counter()
    for body in bodies:
        assert not send_request("POST", f"/{storage.name}/_bulk", body, filter_path="errors")["errors"]
    storage.refresh_index()
    return len(document_ids) / (time.perf_counter() - start_time)


def measure_neighbor_recall(tagger: es_acg.Tagger) -> float:
    """Return the recall of the neighbor search for new images, against an exhaustive search."""
    _, vectors, _ = splits.load_flickr()
    model = tagger.model
    random = np.random.default_rng(1)
    examples = np.concatenate(
        [model.whitening.transform_vectors(batch.vectors) for batch in model.dataset.iterate_batches()]
    )
    query_vectors = quantize_rows(add_noise(random.choice(vectors, 1000), random))
    queries = model.whitening.transform_vectors(normalize_to_fixed_point(query_vectors))
    neighbors = NeighborIndex(examples, model.options.effective_neighbor_count).find_neighbors(queries)
    true_neighbors = select_top_k(queries @ examples.T - (examples**2).sum(axis=1) / 2, neighbors.shape[1])
    return np.mean([np.isin(*rows).mean() for rows in zip(neighbors, true_neighbors, strict=True)])


def measure_command(url: str, *options: str) -> tuple[float, float]:
    """Run `es-acg annotate`. Return its duration in seconds, and its peak memory in GB."""
    start_time = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "es_acg", "annotate", "--index", url, *options])
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return time.perf_counter() - start_time, usage.ru_maxrss * 1024 / 1e9


def run_benchmark(storage: EngineIndex, url: str, model_path: Path, partition: Slice) -> None:
    print(describe_cpu())
    if not model_path.exists():
        seconds, gigabytes = measure_command(url, "--fitted", str(model_path), "--fit-only")
        print(f"Fit: {seconds:.0f} s, {gigabytes:.2f} GB", flush=True)
    untagged_count = storage.count_documents(DocumentFilter(has_tags=False, slice=partition))
    words = es_acg.Tagger.load(model_path).training_set.words
    document_ids = [f"p{position}" for position in range(storage.count_documents(DocumentFilter()))]
    sample_size = len(document_ids) // 40
    orders = {"scan order": sorted(document_ids, key=hash_document_id), "indexing order": document_ids}

    def measure_baseline_rates() -> list[float]:
        start = np.random.default_rng().integers(len(document_ids) - sample_size)
        return [measure_baseline_rate(storage, order[start : start + sample_size], words) for order in orders.values()]

    rates_before = measure_baseline_rates()
    slice_argument = f"{partition.part}/{partition.count}"
    seconds, gigabytes = measure_command(url, "--fitted", str(model_path), "--slice", slice_argument)
    rate = untagged_count / seconds
    print(f"annotate: {untagged_count:,} in {seconds:.0f} s, {rate:,.0f} per second, {gigabytes:.2f} GB", flush=True)
    for order_name, before, after in zip(orders, rates_before, measure_baseline_rates(), strict=True):
        print(
            f"Plain updates in {order_name}: {before:,.0f} before, {after:,.0f} after; "
            f"annotate reaches {rate / max(before, after):.2f} of the best"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["load", "run", "recall"])
    parser.add_argument("url")
    parser.add_argument("--size", type=int, default=1_000_000)
    parser.add_argument("--fitted", type=Path, default=Path(gettempdir(), "million.npz"))
    add_slice_option(parser)
    arguments = parser.parse_args()
    with es_acg.open_index(arguments.url) as index:
        if arguments.step == "load":
            arguments.fitted.unlink(missing_ok=True)
            populate_index(index.storage, arguments.size)
        elif arguments.step == "run":
            run_benchmark(index.storage, arguments.url, arguments.fitted, Slice.parse(arguments.slice))
        else:
            print(f"Neighbor recall: {measure_neighbor_recall(es_acg.Tagger.load(arguments.fitted)):.3f}")


if __name__ == "__main__":
    main()
