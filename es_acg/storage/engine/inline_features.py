"""Prepares an engine index that is the user's own to store features inside its documents."""

from collections.abc import Callable, Iterator, Sequence
from difflib import get_close_matches

from es_acg.document import Json
from es_acg.errors import IndexMismatchError, IndexUnavailableError, InvalidInputError
from es_acg.storage.base import DocumentFilter, StoredDocument
from es_acg.storage.engine.client import call_with_retry
from es_acg.storage.engine.mapping import IndexDefinition, load_mapping_file
from es_acg.storage.engine.scan import HAS_FEATURES_QUERY, DocumentReader, ScrollInterruptedError
from es_acg.storage.features import hash_document_id
from es_acg.storage.metadata import IndexMetadata, parse_mapping_metadata
lazy from es_acg.storage.engine.index import EngineIndex


class Attachment:
    """The user's concrete indexes behind the name of `index`, with their `definitions` at one point in time."""

    def __init__(self, index: EngineIndex, definitions: list[IndexDefinition]) -> None:
        self._index = index
        self._definitions = definitions

    @property
    def recorded_metadata(self) -> IndexMetadata | None:
        """The metadata that an earlier `attach` recorded, if any."""
        mappings = {
            definition.name: {"mappings": definition.mappings}
            for definition in self._definitions
            if "acg" in definition.meta
        }
        return parse_mapping_metadata(self._index.name, mappings) if mappings else None

    @property
    def unprepared_indexes(self) -> list[str]:
        """The names of the indexes that `prepare_mappings` would change."""
        return [definition.name for definition in self._definitions if not definition.is_prepared]

    def validate_mappings(self) -> None:
        """Raise an `EsAcgError` if adding features to the documents would fail, or would damage them."""
        for definition in self._definitions:
            definition.validate_updatable()
            name, fields, mappings = definition.name, definition.fields, definition.mappings
            if "acg" in fields and fields.get("acg.vector", {}).get("type") != "binary":
                raise IndexMismatchError(f"{name} has a field of its own named acg. Reindex without it.")
            if mappings.get("subobjects") in (False, "false") or mappings.get("enabled") is False:
                raise IndexMismatchError(f"The mapping of {name} allows no objects. Reindex into one that does.")
            if definition.write_block and not definition.is_prepared:
                raise IndexUnavailableError(
                    f"{name} is read-only ({definition.write_block}). Remove the block, or name only other indexes."
                )

    def validate_field(self, name: str, is_in_sample: bool | None) -> None:
        """Raise `InvalidInputError` unless the field `name` can have values in `_source`.

        `is_in_sample` tells whether a sampled document has a value for it, and is None if the index is empty.
        """
        mappings = {path: mapping for definition in self._definitions for path, mapping in definition.fields.items()}
        mapping = mappings.get(name, {})
        parent_name, _, leaf_name = name.rpartition(".")
        alternatives = []
        if "properties" in mapping:
            alternatives = [f"{name}.{child}" for child in mapping["properties"]]
        elif mapping.get("type") == "alias":
            alternatives = [mapping["path"]]
        elif leaf_name in mappings.get(parent_name, {}).get("fields", ()):
            alternatives = [parent_name]
        elif not is_in_sample:
            alternatives = [path for path, other in mappings.items() if name in other.get("copy_to", ())]
        if alternatives:
            raise InvalidInputError(
                f"{name} has no value of its own in a document. Name {' or '.join(alternatives[:5])}."
            )
        if not mapping and is_in_sample is False:
            suggestions = get_close_matches(name.lower(), mappings, 1)
            remedy = f"Did you mean {suggestions[0]}?" if suggestions else "Check the name."
            raise InvalidInputError(f"{self._index.name} has no field {name}. {remedy}")

    def prepare_mappings(self, metadata: IndexMetadata) -> None:
        """Add the mapping of the features, and `metadata`, to each unprepared index in one request."""
        for definition in self._definitions:
            if not definition.is_prepared:
                meta = {**definition.meta, "acg": metadata.to_json()}
                properties = {"acg": load_mapping_file("acg")}
                self._index.update_mapping(definition.name, {"properties": properties, "_meta": meta})

    def remove_metadata(self) -> bool:
        """Remove the metadata from each index in which no document has features. Return whether all are such."""
        has_features = False
        for definition in self._definitions:
            # Count by the index's own name, because a filtered alias may hide some of its documents.
            reader = DocumentReader(self._index.connection, definition.name, definition.path)
            if reader.count_documents([HAS_FEATURES_QUERY]):
                has_features = True
            elif "acg" in definition.meta:
                user_meta = {key: value for key, value in definition.meta.items() if key != "acg"}
                self._index.update_mapping(definition.name, {"_meta": user_meta})
        return not has_features

    def sample_fields(self, paths: Sequence[str], count: int) -> list[Json]:
        """Return the fields at `paths` of any `count` documents."""
        return [document.fields for document in self._index.reader.sample_documents(list(paths), count)]

    def scan_unprocessed_documents(
        self, document_filter: DocumentFilter, consume: Callable[[Iterator[StoredDocument]], object]
    ) -> None:
        """Pass `consume` the id and version of each document without features.

        Args:
            document_filter: Its query and slice apply.
            consume: Is called again with all the documents if the scroll is interrupted, so it must reset its state.
        """
        # An index that has joined the alias since is left out: a write would give it a wrong dynamic mapping, for good.
        index_names = [definition.name for definition in self._definitions]
        filters: list[Json] = [{"terms": {"_index": index_names}}, {"bool": {"must_not": HAS_FEATURES_QUERY}}]
        if document_filter.query is not None:
            filters.append(document_filter.query)
        id_hashes = document_filter.slice.id_hashes

        def scroll_once() -> None:
            documents = self._index.reader.scroll_versions(filters)
            consume(document for document in documents if hash_document_id(document.document_id) in id_hashes)

        call_with_retry(scroll_once, ScrollInterruptedError)
