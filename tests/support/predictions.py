"""Reads what jobs have written to an index. Each function takes the result of `open_index`, and refreshes it first."""

from es_acg.storage.base import DocumentFilter
from es_acg.storage.features import FEATURES_FIELD, encode_binary_values, encode_features


def read_stored_documents(index):
    """Return each `StoredDocument` by id. It includes the version, so it differs after any write."""
    index.storage.refresh_index()
    return {document.document_id: document for document in index.storage.scan_documents(DocumentFilter())}


def read_sources(index):
    """Return each document by id, in the form of an engine's `_source`."""
    return {
        document_id: {**document.fields, FEATURES_FIELD: encode_binary_values(encode_features(document.features))}
        for document_id, document in read_stored_documents(index).items()
    }


def read_predicted_tags(index):
    """Return `predicted_tags` by id, for the documents that have the field."""
    return {
        document_id: document.fields["predicted_tags"]
        for document_id, document in read_stored_documents(index).items()
        if "predicted_tags" in document.fields
    }
