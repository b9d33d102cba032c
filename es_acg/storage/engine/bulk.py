"""Conditional bulk writes, with retries and a result for each action."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

from es_acg.document import Json
from es_acg.errors import EsAcgError, IndexNotFoundError, IndexUnavailableError, InvalidRequestError
from es_acg.storage.base import (
    DeleteAction,
    IndexAction,
    StoredDocument,
    UpdateAction,
    WriteAction,
    WriteResult,
    WriteStatus,
)
from es_acg.storage.engine.client import (
    RequestTooLargeError,
    TransientEngineError,
    call_with_retry,
    convert_engine_error,
    describe_engine_error,
)
from es_acg.storage.engine.mapping import IndexDefinition, load_index_definitions
from es_acg.storage.engine.scan import build_document_locator
from es_acg.storage.engine.vector_field import encode_search_vector
from es_acg.storage.features import (
    SEARCH_VECTOR_KEY,
    encode_binary_values,
    encode_changes,
    encode_features,
    is_valid_vector,
)
from es_acg.storage.metadata import IndexMetadata
from es_acg.utils.iterators import batch_items
from es_acg.utils.serialization import encode_json
lazy from es_acg.storage.engine.transport import EngineConnection

_MAX_BATCH_ACTIONS = 1000

# An action, and its lines in a bulk request.
type _BulkItem = tuple[WriteAction, bytes]


class _TransientItemError(IndexUnavailableError):
    """Some items of a bulk request failed because a shard is overloaded or unavailable."""


class BulkWriter:
    """Writes to the index or alias at the URL `path` of `connection`, whose metadata `get_metadata` returns.

    Attributes:
        has_omitted_search_vector: Whether a vector went to an index that es-acg created without its searchable copy,
            because the field was not mapped. The caller resets it.
    """

    def __init__(self, connection: EngineConnection, path: str, get_metadata: Callable[[], IndexMetadata]) -> None:
        self.has_omitted_search_vector = False
        self._get_metadata = get_metadata
        self._connection = connection
        self._path = path
        self._updatable_definitions: dict[str, IndexDefinition] = {}
        self._fully_readable_indexes: set[str] = set()

    def write_actions(self, actions: Iterable[WriteAction]) -> Iterator[WriteResult]:
        """Apply `actions`. Each is conditional, so one that is resent after a lost response results in a conflict."""
        items = ((action, self._encode_action(action)) for action in actions)
        for batch in batch_items(items, _MAX_BATCH_ACTIONS, lambda item: len(item[1])):
            results: list[WriteResult] = []
            try:
                call_with_retry(partial(self._send_pending_items, batch, results), _TransientItemError)
            finally:  # The caller receives the results so far before an error.
                yield from results

    def _send_pending_items(self, pending_items: list[_BulkItem], results: list[WriteResult]) -> None:
        """Make one attempt. Append to `results`, and leave in `pending_items` those that are to be resent."""
        failures = self._send_items(pending_items, results)
        pending_items[:] = [item for item, _ in failures]
        for _, error in failures:
            if not isinstance(error, TransientEngineError):
                raise error
        if failures:
            raise _TransientItemError(str(failures[0][1]))

    def _send_items(self, items: list[_BulkItem], results: list[WriteResult]) -> list[tuple[_BulkItem, EsAcgError]]:
        """Append to `results`, and return the items that have no result. A request that is too large is halved."""
        try:
            responses = self._send_bulk_request(b"".join(lines for _, lines in items))
        except RequestTooLargeError as error:
            if middle := len(items) // 2:
                return self._send_items(items[:middle], results) + self._send_items(items[middle:], results)
            results.append(WriteResult(items[0][0], WriteStatus.REJECTED, str(error)))
            return []
        failures = []
        for item, response in zip(items, responses, strict=True):
            action, status_code, cause = item[0], response["status"], response.get("error")
            if status_code < 300:
                results.append(WriteResult(action, WriteStatus.SUCCEEDED))
            elif status_code == 409 or (status_code == 404 and "index_not_found" not in describe_engine_error(cause)):
                results.append(WriteResult(action, WriteStatus.CONFLICT))
            elif isinstance(failure := convert_engine_error(status_code, cause), InvalidRequestError):
                results.append(WriteResult(action, WriteStatus.REJECTED, describe_engine_error(cause)))
            else:
                failures.append((item, failure))
        return failures

    def _send_bulk_request(self, lines: bytes) -> list[Json]:
        path = f"{self._path}/_bulk"
        response = self._connection.send_request("POST", path, lines, filter_path="items.*.status,items.*.error")
        return [item_response for item in response["items"] for item_response in item.values()]

    def _encode_action(self, action: WriteAction) -> bytes:
        match action:
            case UpdateAction(previous, source, changes):
                self._get_updatable_definition(previous)
                if changes:
                    source = {
                        **source,
                        "acg": self._encode_features(encode_changes(changes), previous, is_partial=True),
                    }
                return _encode_lines({"update": _build_condition(previous)}, {"doc": source, "detect_noop": False})
            case IndexAction(document_id, source, features, previous):
                if features is not None:
                    source = {**source, "acg": self._encode_features(encode_features(features), previous)}
                if previous:
                    return self._encode_replacement(previous, source)
                return _encode_lines({"create": {"_id": document_id}}, source)
            case DeleteAction(previous):
                return _encode_lines({"delete": _build_condition(previous)})

    def _encode_features(self, stored: Json, previous: StoredDocument | None, *, is_partial: bool = False) -> Json:
        """Return the JSON form of `stored`. If it sets or clears the vector, it does the same to the searchable one."""
        encoded = encode_binary_values(stored)
        if "vector" not in stored or (metadata := self._get_metadata()).is_attached:
            return encoded
        if previous:
            vector_index = metadata.vector_indexes.get(previous.version.index_name)
        else:  # An alias's write index is unknown, but one that lacks the field ignores the value.
            vector_index = max(metadata.vector_indexes.values(), key=lambda kind: kind.has_field, default=None)
        vector = stored["vector"]
        if vector_index and not vector_index.has_field:
            return encoded
        if not vector_index:
            self.has_omitted_search_vector = True
            # An upgrade may have added a copy of the previous vector since the metadata was read.
            return encoded | {SEARCH_VECTOR_KEY: None} if is_partial else encoded
        is_valid = isinstance(vector, bytes) and is_valid_vector(vector, metadata.dimensions)
        return encoded | {SEARCH_VECTOR_KEY: encode_search_vector(vector_index, vector) if is_valid else None}

    def _encode_replacement(self, previous: StoredDocument, source: Json) -> bytes:
        definition = self._get_updatable_definition(previous)
        condition = _build_condition(previous)
        if definition.name not in self._fully_readable_indexes:
            self._validate_no_hidden_fields(condition)
            self._fully_readable_indexes.add(definition.name)
        if definition.is_managed:
            return _encode_lines({"index": condition}, source)
        # The owner's document has been through the ingest pipelines, and must not go through them again.
        if definition.has_final_pipeline:  # Only an update bypasses a final pipeline.
            script = {"source": "ctx._source = params.source", "params": {"source": source}}
            return _encode_lines({"update": condition}, {"script": script})
        return _encode_lines({"index": {**condition, "pipeline": "_none"}}, source)

    def _validate_no_hidden_fields(self, condition: Json) -> None:
        """Send an empty update, which an engine rejects under field-level security.

        Writing back a document that was read under field-level security would erase the hidden fields.
        """
        (response,) = self._send_bulk_request(_encode_lines({"update": condition}, {"doc": {}}))
        if response["status"] in (400, 403):
            raise convert_engine_error(response["status"], response["error"])

    def _get_updatable_definition(self, document: StoredDocument) -> IndexDefinition:
        index_name = document.version.index_name
        if index_name not in self._updatable_definitions:
            definition = load_index_definitions(self._connection, self._path).get(index_name)
            if not definition:
                raise IndexNotFoundError(f"Index {index_name} was removed from its alias during the job. Run again.")
            definition.validate_updatable()
            self._updatable_definitions[index_name] = definition
        return self._updatable_definitions[index_name]


def _build_condition(document: StoredDocument) -> Json:
    version = document.version
    return {**build_document_locator(document), "if_seq_no": version.seq_no, "if_primary_term": version.primary_term}


def _encode_lines(*lines: Json) -> bytes:
    return b"\n".join(map(encode_json, lines)) + b"\n"
