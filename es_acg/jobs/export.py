"""Export the documents of an index as rows that `es-acg index` reads back, and their vectors as a .npy file."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from es_acg.document import Json
from es_acg.errors import InvalidInputError
from es_acg.storage.base import DocumentFilter, IndexHandle
from es_acg.storage.features import build_export_row, unpack_vectors
from es_acg.utils.filesystem import open_atomic


def export(index: IndexHandle) -> Iterator[Json]:
    """Yield each document of `index` as a row. Its `acg` has the model name and the features that are not derived."""
    storage = index.storage
    model_name = storage.get_metadata().model
    for stored in storage.scan_documents(DocumentFilter()):
        yield build_export_row(stored.document_id, stored.fields, stored.features, model_name)


def export_with_vectors(index: IndexHandle, vectors_path: Path) -> Iterator[Json]:
    """Yield the same rows as `export(index)`, and write their vectors to the .npy file `vectors_path`.

    The array is float32, of shape (row_count, dimensions). A row without a vector has zeros. The file is replaced only
    after the last row.

    Raises:
        InvalidInputError: `index` has no vectors.
    """
    storage = index.storage
    metadata = storage.get_metadata()
    dimensions = metadata.dimensions
    if not dimensions:
        raise InvalidInputError(f"{storage.name} has no vectors. Omit --vectors.")
    header = {"descr": "<f4", "fortran_order": False, "shape": (0, dimensions)}
    row_count = 0
    with open_atomic(vectors_path) as stream:
        np.lib.format.write_array_header_1_0(stream, header)
        for stored in storage.scan_documents(DocumentFilter()):
            packed_vector = stored.features.vector
            vector = unpack_vectors([packed_vector], dimensions) if packed_vector else np.zeros(dimensions)
            stream.write(vector.astype("<f4").tobytes())
            row_count += 1
            yield build_export_row(stored.document_id, stored.fields, stored.features, metadata.model)
        # NumPy pads the header, so that it has the same length for any row count.
        stream.seek(0)
        np.lib.format.write_array_header_1_0(stream, header | {"shape": (row_count, dimensions)})
