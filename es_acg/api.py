"""`open_index`, and the object that it returns."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

lazy from elasticsearch import Elasticsearch

from es_acg.document import Document
from es_acg.report import Report
from es_acg.storage.base import Storage
from es_acg.storage.factory import open_storage
lazy from es_acg.jobs.ingest.job import ingest_documents


class ImageIndex:
    """An embedded index or an engine index. Pass it to `Reranker` and to the jobs.

    Attributes:
        name: The name of the index: an engine's index or alias, or the stem of the file name.
        storage: The storage backend. It is internal, and may change between releases.
    """

    def __init__(self, storage: Storage) -> None:
        self.name = storage.name
        self.storage = storage

    def add(
        self,
        documents: Iterable[Document | Mapping[str, Any]],
        *,
        model: str | None = None,
        languages: Sequence[str] | None = None,
        prune: bool = False,
        report: Report | None = None,
    ) -> Report:
        """Add new documents and update changed ones, as `es-acg index` does. The index is created if necessary.

        Args:
            documents: `Document` objects, mappings of fields, or the result of `read_documents`.
            model: The model that embeds the images, or that produced the given vectors.
            languages: The language codes for the text analysis of a new index.
            prune: Whether to delete the documents that came from this source and are no longer in it.
            report: A report to update while the job runs.
        """
        return ingest_documents(self.storage, documents, model=model, languages=languages, prune=prune, report=report)

    def close(self) -> None:
        """Close the connections. A `client` that was passed to `open_index` stays open."""
        self.storage.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def open_index(target: str | os.PathLike[str], *, client: Elasticsearch | None = None) -> ImageIndex:
    """Return the index at `target`. Nothing is read or created until it is used.

    Args:
        target: A file path, a URL such as `http://localhost:9200/photos`, or with `client` the name of an index.
        client: The caller's own Elasticsearch client.
    """
    return ImageIndex(open_storage(target, client))
