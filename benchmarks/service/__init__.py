"""Benchmarks of the service. Each takes an engine's URL, and reads credentials from the environment as es-acg does."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import es_acg
from benchmarks import get_data_directory, read_flickr_queries
from es_acg.encoders.registry import DEFAULT_MODEL
from es_acg.storage.engine.transport import connect_engine

WINDOW_SIZE = 500
PAGE_SIZE = 20
SEARCH_FIELDS = ["title", "alt", "caption", "text", "tags", "predicted_tags^0.3"]


def read_query_texts() -> list[str]:
    return list(read_flickr_queries().values())


def build_plain_request(text: str, start: int = 0) -> dict:
    return {"query": {"multi_match": {"query": text, "fields": SEARCH_FIELDS}}, "from": start, "size": PAGE_SIZE}


def build_rescore_request(text: str, start: int = 0, **options) -> dict:
    return {**build_plain_request(text, start), "rescore": {"window_size": WINDOW_SIZE, "acg": options}}


@contextmanager
def create_temporary_index(engine_url: str) -> Iterator[str]:
    """Yield a unique index name, and delete that index from the engine at `engine_url` on exit."""
    index_name = f"benchmark-{uuid.uuid4().hex[:8]}"
    try:
        yield index_name
    finally:
        with suppress(es_acg.EsAcgError):
            connect_engine(engine_url).send_request("DELETE", f"/{index_name}")


def index_flickr(target: str, rows_file: str = "images-noisy.jsonl") -> None:
    """Index `rows_file` of `flickr` at `target`, with its precomputed vectors. A search needs no thumbnails."""
    documents = es_acg.read_documents(
        get_data_directory() / "flickr" / rows_file, get_data_directory() / "flickr/vectors.npy"
    )
    documents_without_images = (es_acg.Document(document.fields, vector=document.vector) for document in documents)
    with es_acg.open_index(target) as index:
        index.add(documents_without_images, model=DEFAULT_MODEL)
