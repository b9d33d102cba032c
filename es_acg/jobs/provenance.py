"""The provenance of predicted tags. It tells a job which documents are up to date, and whose tags they have."""

from typing import NamedTuple, Self

from es_acg.document import Json
from es_acg.utils.serialization import compute_digest
lazy from es_acg.storage.base import StoredDocument

PREDICTED_TAGS_FIELD = "predicted_tags"


class AnnotationProvenance(NamedTuple):
    """The three hashes that `annotate` stores with a document's tags. They are empty if it has written none.

    Attributes:
        input_hash: The result of `compute_input_hash`.
        training_set_hash: The hash of the examples that the model was fitted on.
        tags_hash: The result of `compute_tags_hash` for the tags that were written.
    """

    input_hash: str = ""
    training_set_hash: str = ""
    tags_hash: str = ""

    @classmethod
    def from_document(cls, document: StoredDocument) -> Self:
        """Parse the provenance of `document`."""
        return cls(*str(document.features.annotation_provenance or "").split(".")[:3])

    def to_string(self) -> str:
        """Return the stored form."""
        return f"{self.input_hash}.{self.training_set_hash}.{self.tags_hash}"

    def matches_tags(self, document: StoredDocument) -> bool:
        """Return whether the predicted tags of `document` are those that were written with this provenance."""
        return self.tags_hash == compute_tags_hash(document.fields.get(PREDICTED_TAGS_FIELD) or [])


def compute_input_hash(config_hash: str, int8_vector: bytes) -> str:
    """Hash the `config_hash` of a run's options together with an image's `int8_vector`."""
    return compute_digest(config_hash.encode() + int8_vector)[:12]


def compute_tags_hash(tags: object) -> str:
    """Hash `tags`, the value of a document's `predicted_tags` field."""
    return compute_digest(tags)[:8]


def remove_predicted_tags(document: StoredDocument) -> Json:
    """Return the fields of `document` without the tags that `annotate` wrote. Tags that were edited since remain."""
    fields = dict(document.fields)
    if AnnotationProvenance.from_document(document).matches_tags(document):
        fields.pop(PREDICTED_TAGS_FIELD, None)
    return fields
