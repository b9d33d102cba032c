"""Storage in an index or alias on Elasticsearch or OpenSearch."""

import time
from collections.abc import Iterable, Iterator, Sequence
from typing import override
from urllib.parse import quote

from es_acg.document import Json
from es_acg.errors import AccessDeniedError, IndexMismatchError, IndexNotFoundError, InvalidRequestError
from es_acg.report import Report
from es_acg.storage.base import (
    DocumentFilter,
    Projection,
    Slice,
    Storage,
    StoredDocument,
    UpdateAction,
    WriteAction,
    WriteResult,
)
from es_acg.storage.engine.bulk import BulkWriter
from es_acg.storage.engine.client import BATCH_RETRY_DELAYS_SECONDS, INTERACTIVE_RETRY_DELAYS_SECONDS, IndexExistsError
from es_acg.storage.engine.mapping import IndexDefinition, build_index_body, load_index_definitions, load_mapping_file
from es_acg.storage.engine.scan import HAS_FEATURES_QUERY, DocumentReader, SourceFilter, build_document_locator
from es_acg.storage.engine.search import EngineSearcher
from es_acg.storage.engine.upgrade import UNSEARCHABLE_VECTORS, fill_vector_field, map_vector_field
from es_acg.storage.engine.vector_field import SEARCH_VECTOR_FIELD, VECTOR_SETTINGS_ALTERNATIVES
from es_acg.storage.metadata import FORMAT_VERSION, IndexMetadata, MetadataCache, VectorIndex, parse_mapping_metadata
lazy from es_acg.storage.engine.inline_features import Attachment
lazy from es_acg.storage.engine.transport import EngineConnection

# Without the privilege to refresh, a job waits for an automatic refresh if its interval is at most this long.
_MAX_REFRESH_WAIT_SECONDS = 60


class EngineIndex(EngineSearcher, Storage):
    """The index, alias or pattern `name` on the engine of `connection`."""

    def __init__(self, connection: EngineConnection, name: str) -> None:
        super().__init__(name, self._send_interactive_search, self._get_cached_metadata)
        self.connection = connection
        self._path = f"/{quote(name, safe=',*')}"
        self.reader = DocumentReader(connection, name, self._path)
        self._writer = BulkWriter(connection, self._path, self.get_metadata)
        self._metadata_cache = MetadataCache()
        # Until the engine has responded once, a wrong URL is more likely than a restart, so a request fails quickly.
        self._retry_delays: Sequence[float] = INTERACTIVE_RETRY_DELAYS_SECONDS
        self._has_multiple_indexes = False
        self._is_managed = False

    @property
    @override
    def location(self) -> str:
        return self.connection.url + self._path

    @property
    @override
    def engine_url(self) -> str:
        return self.connection.url

    @override
    def create_index(self, metadata: IndexMetadata) -> None:
        try:
            self._load_mapping_summary()
        except IndexNotFoundError:
            if self._send_create_request(metadata) and metadata.dimensions:
                self.save_metadata(metadata)

    @override
    def save_metadata(self, metadata: IndexMetadata) -> None:
        for index_name, body in self._load_mapping_summary().items():
            meta = body["mappings"].get("_meta", {})
            if "acg" not in meta:
                continue
            stored = meta["acg"] | metadata.to_json() | {"format": meta["acg"]["format"]}
            if stored["format"] == FORMAT_VERSION and stored["dimensions"] and "vector_index" not in stored:
                map_vector_field(self, self._load_definition(index_name), stored)
            else:  # The engine replaces all of `_meta`, and part of it may be the user's.
                self.update_mapping(index_name, {"_meta": {**meta, "acg": stored}})

    @override
    def upgrade_format(self, report: Report) -> None:
        for definition in self._load_managed_definitions():
            stored = definition.meta["acg"]
            if stored["dimensions"] and not ("vector_index" in stored and SEARCH_VECTOR_FIELD in definition.fields):
                definition.validate_updatable()
                map_vector_field(self, definition, stored)
            index = EngineIndex(self.connection, definition.name)
            fill_vector_field(index, report)
            if stored["format"] < FORMAT_VERSION:
                meta = self._load_definition(definition.name).meta
                self.update_mapping(
                    definition.name, {"_meta": meta | {"acg": meta["acg"] | {"format": FORMAT_VERSION}}}
                )
                if meta["acg"]["dimensions"] != stored["dimensions"]:  # A job has written the first vector meanwhile.
                    index.upgrade_format(report)
        self._metadata_cache.clear()

    @override
    def count_unsearchable_vectors(self) -> int:
        return sum(
            EngineIndex(self.connection, definition.name).count_documents(UNSEARCHABLE_VECTORS)
            for definition in self._load_managed_definitions()
            if definition.supported_vector_index.has_field
            and definition.meta["acg"].get("vector_index") != VectorIndex.TOO_MANY_DIMENSIONS
        )

    def update_mapping(self, index_name: str, mappings: Json) -> None:
        """Merge `mappings` into those of the concrete index `index_name`."""
        self.connection.send_request("PUT", f"/{quote(index_name)}/_mapping", mappings)
        self._metadata_cache.clear()

    @override
    def prepare_predicted_tags(self) -> None:
        field_mapping = load_mapping_file("images")["properties"]["predicted_tags"]
        for definition in self._load_definitions():
            if "predicted_tags" not in definition.fields:
                definition.validate_updatable()
                self.update_mapping(definition.name, {"properties": {"predicted_tags": field_mapping}})

    @override
    def load_attachment(self) -> Attachment | None:
        definitions = self._load_definitions()
        if not definitions:
            raise IndexNotFoundError(f"No index matches {self.name}. Check the name.")
        if all(definition.is_managed for definition in definitions):
            return None
        if any(definition.is_managed for definition in definitions):
            raise IndexMismatchError(f"es-acg created only some of the indexes behind {self.name}. Name the others.")
        return Attachment(self, definitions)

    @override
    def get_documents(
        self, document_ids: Sequence[str], projection: Projection | None = None
    ) -> dict[str, StoredDocument]:
        if not document_ids:
            return {}
        if self.get_metadata().is_attached or self._has_multiple_indexes:
            self.refresh_index()  # Only a search finds a document's index and routing.
            versions = list(self.reader.scroll_versions([{"ids": {"values": list(document_ids)}}]))
            documents = self.reload_documents(versions, projection)
        else:
            locators = [{"_id": document_id} for document_id in document_ids]
            documents = self.reader.get_documents(locators, self._build_source_filter(projection))
        return {document.document_id: document for document in documents if document}

    @override
    def reload_documents(
        self, documents: Sequence[StoredDocument], projection: Projection | None = None
    ) -> list[StoredDocument | None]:
        locators = [build_document_locator(document) for document in documents]
        return self.reader.get_documents(locators, self._build_source_filter(projection)) if locators else []

    @override
    def scan_documents(
        self, document_filter: DocumentFilter, projection: Projection | None = None
    ) -> Iterator[StoredDocument]:
        return self.reader.scan_by_id_hash(self._build_filters(document_filter), self._build_source_filter(projection))

    @override
    def count_documents(self, document_filter: DocumentFilter) -> int:
        return self.reader.count_documents(self._build_filters(document_filter))

    @override
    def write_documents(self, actions: Iterable[WriteAction]) -> Iterator[WriteResult]:
        yield from self._writer.write_actions(actions)
        if self._writer.has_omitted_search_vector:
            # An upgrade that maps the field after this check finds these documents. An earlier one may miss them.
            self._writer.has_omitted_search_vector = False
            self._metadata_cache.clear()
            for index_name, vector_index in self.get_metadata().vector_indexes.items():
                if vector_index.has_field:
                    fill_vector_field(EngineIndex(self.connection, index_name), Report())

    @override
    def write_features(self, updates: Iterable[UpdateAction]) -> Iterator[WriteResult]:
        return self.write_documents(updates)

    @override
    def refresh_index(self) -> None:
        try:
            self.connection.send_request("POST", f"{self._path}/_refresh")
        except AccessDeniedError:  # The credentials lack the `maintenance` privilege.
            interval = max((definition.refresh_interval_seconds for definition in self._load_definitions()), default=0)
            if interval > _MAX_REFRESH_WAIT_SECONDS:
                raise
            time.sleep(interval + 0.2)
        self._metadata_cache.clear()

    @override
    def close(self) -> None:
        self.connection.close()

    def _send_create_request(self, metadata: IndexMetadata) -> bool:
        """Create the index with `metadata`. Return False if another writer has created it first."""
        for settings in VECTOR_SETTINGS_ALTERNATIVES:
            try:
                self.connection.send_request("PUT", self._path, build_index_body(metadata, settings))
                break
            except IndexExistsError:
                return False
            except InvalidRequestError:
                if not settings:  # The last alternative.
                    raise
        return True

    def _build_source_filter(self, projection: Projection | None) -> SourceFilter:
        if projection is not None:
            return projection.source_paths or False
        # Since 9.2, Elasticsearch returns a user's vector fields only to a request whose patterns match them.
        return True if self._is_managed else ["*"]

    def _build_filters(self, document_filter: DocumentFilter) -> list[Json]:
        filters: list[Json] = [HAS_FEATURES_QUERY]
        if document_filter.slice != Slice():
            id_hashes = document_filter.slice.id_hashes
            filters = [{"range": {"acg.slot": {"gte": id_hashes.start, "lt": id_hashes.stop}}}]
        if document_filter.query is not None:
            filters.append(document_filter.query)
        for field, value in (("acg.origins", document_filter.origin), ("acg.sites", document_filter.site)):
            if value is not None:
                filters.append({"term": {field: value}})
        if document_filter.has_vector is not None:
            filters.append(_build_exists_filter("acg.vector", document_filter.has_vector))
        if document_filter.has_tags is not None:
            filters.append(_build_exists_filter(self.get_metadata().fields.tags, document_filter.has_tags))
        if document_filter.has_predicted_tags is not None:
            filters.append(_build_exists_filter("predicted_tags", document_filter.has_predicted_tags))
        return filters

    def _send_interactive_search(self, body: Json, preference: str) -> Json:
        return self.reader.search(body, INTERACTIVE_RETRY_DELAYS_SECONDS, preference=preference)

    def _load_definitions(self) -> list[IndexDefinition]:
        definitions = load_index_definitions(self.connection, self._path, self._retry_delays)
        self._retry_delays = BATCH_RETRY_DELAYS_SECONDS
        return list(definitions.values())

    def _load_definition(self, index_name: str) -> IndexDefinition:
        return load_index_definitions(self.connection, f"/{quote(index_name)}")[index_name]

    def _load_managed_definitions(self) -> list[IndexDefinition]:
        """Return the indexes that es-acg created. Read each by its own name, as a filtered alias hides documents."""
        return [definition for definition in self._load_definitions() if definition.is_managed]

    def _load_mapping_summary(self) -> Json:
        """Return the `_meta` of each index behind the name. The field types make an index without `_meta` appear."""
        response = self.connection.send_request(
            "GET",
            f"{self._path}/_mapping",
            retry_delays=self._retry_delays,
            filter_path="*.mappings._meta,*.mappings.properties.*.type",
        )
        self._retry_delays = BATCH_RETRY_DELAYS_SECONDS
        self._has_multiple_indexes = len(response) > 1
        return response

    def _get_cached_metadata(self) -> IndexMetadata:
        metadata = self._metadata_cache.get_metadata(
            self.name, lambda: parse_mapping_metadata(self.name, self._load_mapping_summary())
        )
        self._is_managed = not metadata.is_attached
        return metadata


def _build_exists_filter(field: str | None, must_exist: bool) -> Json:
    query = {"exists": {"field": field}} if field else {"match_none": {}}
    return query if must_exist else {"bool": {"must_not": query}}
