"""Describe the state of an index, and the command that it needs next."""

from dataclasses import dataclass

from es_acg.encoders.registry import get_model_spec
from es_acg.storage.base import DocumentFilter, IndexHandle
from es_acg.storage.metadata import FORMAT_VERSION


@dataclass(frozen=True)
class IndexStatus:
    """The state of an index. The attributes are the keys of `es-acg status --json`.

    Attributes:
        index: The name of the index.
        format: Its stored format.
        attached: Whether the documents and their mapping are the user's own.
        model: The embedding model, if it is known.
        revision: The commit of the model that this release pins, if it pins one.
        dimensions: The dimensions of the vectors, if there are any.
        documents: The number of documents.
        with_vectors: The number of those that have a vector.
        pending: The number of documents that `next_command` would process.
        vector_search_blocker: Why the index cannot serve vector search, or None if it can.
        next_command: The command that brings the index up to date, or None if it is.
    """

    index: str
    format: int
    attached: bool
    model: str | None
    revision: str | None
    dimensions: int | None
    documents: int
    with_vectors: int
    pending: int
    vector_search_blocker: str | None
    next_command: str | None


def get_status(index: IndexHandle) -> IndexStatus:
    """Return the state of `index`, as of its last refresh. Nothing is written, and no model is loaded."""
    storage = index.storage
    metadata = storage.get_metadata()
    document_count = storage.search({"size": 0, "track_total_hits": True})["hits"]["total"]["value"]
    if metadata.is_attached:
        pending_count = max(document_count - storage.count_documents(DocumentFilter()), 0)
        next_command = "es-acg attach" if pending_count else None
    else:
        pending_count = storage.count_unsearchable_vectors()
        next_command = "es-acg upgrade" if pending_count or metadata.format_version < FORMAT_VERSION else None
    return IndexStatus(
        index=storage.name,
        format=metadata.format_version,
        attached=metadata.is_attached,
        model=metadata.model,
        revision=get_model_spec(metadata.model).revision,
        dimensions=metadata.dimensions,
        documents=document_count,
        with_vectors=storage.count_documents(DocumentFilter(has_vector=True)),
        pending=pending_count,
        vector_search_blocker=storage.get_vector_search_blocker(),
        next_command=next_command,
    )
