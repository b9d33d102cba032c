"""Opens the storage that a path or a URL names."""

import os
from pathlib import Path

lazy from elasticsearch import Elasticsearch

from es_acg.errors import InvalidInputError
lazy from es_acg.storage.base import Storage
lazy from es_acg.storage.engine.client import parse_index_url
lazy from es_acg.storage.engine.index import EngineIndex
lazy from es_acg.storage.engine.transport import EngineConnection, connect_engine
lazy from es_acg.storage.sqlite.index import SqliteIndex


def is_engine_url(target: str) -> bool:
    """Return whether `target` is a URL, and not the path of an embedded index."""
    return "://" in target


def open_storage(target: str | os.PathLike[str], client: Elasticsearch | None = None) -> Storage:
    """Open an index. Nothing is read or created until it is used.

    Args:
        target: A file, a URL such as `http://localhost:9200/photos`, or with `client` the name of an index.
        client: The caller's own client, which is neither changed nor closed.
    """
    target = os.fspath(target)
    if client is not None:
        return EngineIndex(EngineConnection(client), target)
    if is_engine_url(target):
        engine_url, index_name = parse_index_url(target)
        return EngineIndex(connect_engine(engine_url), index_name)
    if not target or ":9200/" in target:
        raise InvalidInputError(
            f"The index {target!r} is neither a file nor a URL. Write photos.db, or http://localhost:9200/photos."
        )
    return SqliteIndex(Path(target).expanduser())
