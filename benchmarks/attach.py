"""Times `attach` against two baselines: plain partial updates of the same documents, and embedding alone.

python -m benchmarks.attach http://localhost:9200 [--documents N] [--images N] [--live N]
"""

import argparse
import random
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import batched, cycle, islice

import numpy as np

import es_acg
from benchmarks import describe_cpu, get_data_directory, read_rows, time_call
from es_acg.encoders.pipeline import embed_images
from es_acg.encoders.registry import DEFAULT_MODEL, get_image_encoder
from es_acg.linalg import normalize_rows
from es_acg.storage.base import DocumentFilter, Projection, StoredDocument
from es_acg.storage.features import ALL_FEATURES, encode_features, unpack_vectors
from es_acg.utils.serialization import encode_json

MAPPINGS = {
    "dynamic": "strict",
    "properties": {
        "labels": {"type": "text"},
        "photo": {"type": "keyword"},
        "embedding": {"type": "float", "index": False, "doc_values": False},
    },
}
VECTOR_OPTIONS = {"vector_field": "embedding", "text_fields": ["labels"]}
BULK_SIZE = 1000


def build_bulk_bodies(operations):
    """Return NDJSON request bodies for `operations`, each an action with an optional source."""
    lines = (b"".join(encode_json(part) + b"\n" for part in operation) for operation in operations)
    return [b"".join(batch) for batch in batched(lines, BULK_SIZE, strict=False)]


def send_bulk_requests(index, bodies):
    for body in bodies:
        response = index.storage.connection.send_request("POST", f"/{index.name}/_bulk", body, filter_path="errors")
        assert not response["errors"]
    index.storage.refresh_index()


@contextmanager
def create_temporary_index(engine_url, documents, mappings=MAPPINGS, shard_count=1):
    with es_acg.open_index(f"{engine_url}/benchmark-attach-{uuid.uuid4().hex[:8]}") as index:
        settings = {"number_of_shards": shard_count, "number_of_replicas": 0}
        index.storage.connection.send_request("PUT", f"/{index.name}", {"mappings": mappings, "settings": settings})
        try:
            operations = (({"index": {"_id": str(position)}}, document) for position, document in enumerate(documents))
            send_bulk_requests(index, build_bulk_bodies(operations))
            yield index
        finally:
            index.storage.connection.send_request("DELETE", f"/{index.name}")


def print_timings(document_count, baseline_seconds, seconds_by_name):
    for name, seconds in seconds_by_name.items():
        rate = document_count / seconds
        print(f"  {name:<24}{seconds:7.2f} s{rate:10,.0f} a second{seconds / baseline_seconds:7.2f}x the baseline")


def measure_vector_field(engine_url, rows, document_count):
    """Attach vectors without naming their model, so that the timings include no inference."""
    vectors = np.load(get_data_directory() / "flickr" / "vectors.npy").astype(float).round(6)
    pairs = islice(cycle(zip(rows, vectors, strict=True)), document_count)
    documents = ({"labels": row.get("tags"), "embedding": vector.tolist()} for row, vector in pairs)
    with create_temporary_index(engine_url, documents) as index:
        estimate = es_acg.attach(index, **VECTOR_OPTIONS, dry_run=True)
        first_report, first_seconds = time_call(lambda: es_acg.attach(index, **VECTOR_OPTIONS))
        second_report, second_seconds = time_call(lambda: es_acg.attach(index))
        assert first_report.done["attached"] == second_report.done["unchanged"] == document_count
        update_bodies = build_bulk_bodies(
            ({"update": {"_id": document.document_id}}, {"doc": {"acg": encode_features(document.features)}})
            for document in index.storage.scan_documents(DocumentFilter(), Projection(features=ALL_FEATURES))
        )
        _, undo_seconds = time_call(lambda: es_acg.attach(index, undo=True))
        _, baseline_seconds = time_call(lambda: send_bulk_requests(index, update_bodies))
    print(f"{document_count:,} documents, {vectors.shape[1]} dimensions; dry run estimate {estimate.seconds:.1f} s")
    timings = {
        "plain partial updates": baseline_seconds,
        "attach": first_seconds,
        "second run": second_seconds,
        "undo": undo_seconds,
    }
    print_timings(document_count, baseline_seconds, timings)


def measure_image_field(engine_url, rows, image_count):
    image_directory = get_data_directory() / "flickr"
    options = {"image_field": "photo", "text_fields": ["labels"], "image_base": image_directory}
    documents = [{"labels": row.get("tags"), "photo": row["image"]} for row in rows[:image_count]]

    def embed_all_images():
        paths = [image_directory / document["photo"] for document in documents]
        encoder = get_image_encoder(DEFAULT_MODEL)
        return list(embed_images(paths, encoder, has_image=lambda _: True, read_image=lambda path: path.read_bytes()))

    with create_temporary_index(engine_url, documents[:20]) as index:
        es_acg.attach(index, **options)  # Loads the model.
    with create_temporary_index(engine_url, documents) as index:
        estimate = es_acg.attach(index, **options, dry_run=True)
        _, baseline_seconds = time_call(embed_all_images)
        report, first_seconds = time_call(lambda: es_acg.attach(index, **options))
        _, second_seconds = time_call(lambda: es_acg.attach(index))
        assert report.done["attached"] == image_count
    print(f"{image_count:,} images; dry run estimate {estimate.seconds:.1f} s")
    timings = {"embedding alone": baseline_seconds, "attach": first_seconds, "second run": second_seconds}
    print_timings(image_count, baseline_seconds, timings)


class RandomWriter:
    """Generates an owner's random bulk operations, and records in `documents` what the index should then contain."""

    def __init__(self):
        self.documents = {}
        self.random = random.Random(0)

    def generate_product(self):
        embedding = [self.random.randrange(1, 99) / 8 for _ in range(16)]
        return {"labels": f"shoe {self.random.random()}", "photo": "a.jpg", "embedding": embedding}

    def generate_operation(self, document_id):
        locator = {"_id": document_id, "routing": document_id[-1]}
        draw = self.random.random()
        if document_id in self.documents and draw < 0.1:
            del self.documents[document_id]
            return [{"delete": locator}]
        if document_id in self.documents and draw < 0.5:
            field, value = self.random.choice(list(self.generate_product().items()))
            self.documents[document_id] = self.documents[document_id] | {field: value}
            return [{"update": locator}, {"doc": {field: value}}]
        self.documents[document_id] = self.generate_product()
        return [{"index": locator}, self.documents[document_id]]


def has_current_vector(document: StoredDocument | None, embedding):
    if document is None or document.features.vector is None:
        return False
    stored_vector = unpack_vectors([document.features.vector], len(embedding))[0]
    return normalize_rows(stored_vector) @ normalize_rows(np.array(embedding)) > 0.999


def check_concurrent_writes(engine_url, document_count):
    """Attach a strictly mapped index with routing, while its owner replaces, updates and deletes random documents."""
    writer = RandomWriter()
    stop_event = threading.Event()
    document_ids = [str(position) for position in range(document_count)]

    def write_until_stopped():
        write_count = 0
        while not stop_event.is_set():
            operations = map(writer.generate_operation, writer.random.choices(document_ids, k=200))
            send_bulk_requests(index, build_bulk_bodies(operations))
            write_count += 200
        return write_count

    with create_temporary_index(engine_url, [], {**MAPPINGS, "_routing": {"required": True}}, shard_count=3) as index:
        send_bulk_requests(index, build_bulk_bodies(map(writer.generate_operation, document_ids)))
        with ThreadPoolExecutor() as executor:
            future = executor.submit(write_until_stopped)
            try:
                first_report = es_acg.attach(index, **VECTOR_OPTIONS)
            finally:
                stop_event.set()
            write_count = future.result()
        second_report = es_acg.attach(index)
        all_documents = index.storage.reload_documents(list(index.storage.reader.scroll_versions([])))

    stored_documents = {document.document_id: document for document in all_documents}
    stored_fields = {document.document_id: document.fields for document in all_documents}
    mismatch_count = sum(
        stored_fields.get(document_id) != writer.documents.get(document_id) for document_id in document_ids
    )
    stale_count = sum(
        not has_current_vector(stored_documents.get(document_id), fields["embedding"])
        for document_id, fields in writer.documents.items()
    )
    print(f"{document_count:,} documents, {write_count:,} concurrent writes by their owner")
    print(f"  first run: {first_report}\n  second run: {second_report}")
    print(f"  {mismatch_count} differ from the owner's last write; {stale_count} have a missing or outdated vector")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine_url", help="credentials come from the environment, as for es-acg")
    parser.add_argument("--documents", type=int, default=10_000, help="documents with a vector field; 0 skips")
    parser.add_argument("--images", type=int, default=200, help="documents with an image file; 0 skips")
    parser.add_argument("--live", type=int, default=10_000, help="documents under concurrent writes; 0 skips")
    arguments = parser.parse_args()
    rows = read_rows("flickr/images.jsonl")
    print(describe_cpu())
    if arguments.documents:
        measure_vector_field(arguments.engine_url, rows, arguments.documents)
    if arguments.images:
        measure_image_field(arguments.engine_url, rows, arguments.images)
    if arguments.live:
        check_concurrent_writes(arguments.engine_url, arguments.live)


if __name__ == "__main__":
    main()
