"""Adds the searchable vector field to an index that es-acg created, and fills it from the stored vectors."""

from contextlib import suppress

from es_acg.document import Json
from es_acg.errors import InvalidRequestError, ItemError, SkipReason
from es_acg.report import Outcome, Report
from es_acg.storage.base import DocumentFilter, Projection, StoredDocument, UpdateAction
from es_acg.storage.engine.client import DimensionLimitError, UnknownFieldTypeError
from es_acg.storage.engine.mapping import IndexDefinition
from es_acg.storage.engine.vector_field import HAS_SEARCH_VECTOR_QUERY, build_vector_mapping
from es_acg.storage.features import Feature, is_valid_vector
from es_acg.storage.metadata import VectorIndex
from es_acg.storage.updates import DocumentUpdate, apply_updates
lazy from es_acg.storage.engine.index import EngineIndex

# The documents that have a vector, but no searchable copy of it.
UNSEARCHABLE_VECTORS = DocumentFilter(query={"bool": {"must_not": HAS_SEARCH_VECTOR_QUERY}}, has_vector=True)


def map_vector_field(index: EngineIndex, definition: IndexDefinition, stored_metadata: Json) -> None:
    """Map the vector field in the concrete index of `definition`, and save `stored_metadata` in the same request.

    The requests go through `index`. The metadata gains `vector_index`, which says why if no field was mapped.
    """

    def save_mapping(vector_index: VectorIndex) -> None:
        mappings: Json = {"_meta": {**definition.meta, "acg": {**stored_metadata, "vector_index": vector_index.value}}}
        if vector_index.has_field:
            mappings["properties"] = build_vector_mapping(vector_index, stored_metadata["dimensions"])
        index.update_mapping(definition.name, mappings)

    vector_index = definition.supported_vector_index
    if vector_index is VectorIndex.OPENSEARCH_EXACT and not _has_knn_plugin(index, definition.name):
        vector_index = VectorIndex.NO_KNN_PLUGIN
    try:
        save_mapping(vector_index)
    except DimensionLimitError:
        save_mapping(VectorIndex.TOO_MANY_DIMENSIONS)


def _has_knn_plugin(index: EngineIndex, index_name: str) -> bool:
    """Send a mapping that is always rejected, and tell by the reason. Listing the plugins needs a cluster privilege."""
    with suppress(InvalidRequestError):
        try:
            index.update_mapping(index_name, {"properties": build_vector_mapping(VectorIndex.OPENSEARCH_HNSW, -1)})
        except UnknownFieldTypeError:
            return False
    return True


def fill_vector_field(index: EngineIndex, report: Report) -> None:
    """Write again each vector of the concrete `index` that has no searchable copy, and count it in `report`."""
    index.refresh_index()
    metadata = index.get_metadata()
    if not any(vector_index.has_field for vector_index in metadata.vector_indexes.values()):
        return

    def plan_action(stored: StoredDocument | None) -> tuple[UpdateAction, Outcome] | None:
        if not stored or not stored.features.vector:
            return None
        if not is_valid_vector(stored.features.vector, metadata.dimensions):
            detail = f"expected {metadata.dimensions} values, not all zero. Index the document again"
            report.skip_item(stored.document_id, ItemError(SkipReason.INVALID_VECTOR, detail))
            return None
        return UpdateAction(stored, features={Feature.VECTOR: stored.features.vector}), Outcome.UPGRADED

    documents = index.scan_documents(UNSEARCHABLE_VECTORS, Projection(features=[Feature.VECTOR]))
    updates = (DocumentUpdate(stored.document_id, stored, plan_action, stored.document_id) for stored in documents)
    apply_updates(index, updates, report)
    index.refresh_index()
