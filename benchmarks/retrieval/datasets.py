"""The test collections, and temporary indexes of them."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks import get_data_directory, read_rows
from benchmarks.service import create_temporary_index
from es_acg import Document, open_index
from es_acg.api import ImageIndex
from es_acg.document import Json
from es_acg.encoders.registry import DEFAULT_MODEL
from es_acg.evaluation.trec import Qrels, read_qrels, read_queries
from es_acg.linalg import Matrix, normalize_rows

# The number of hits that are scored for each query.
DEPTH = 1000

# By query id, the document ids in rank order.
type Rankings = dict[str, list[str]]


@dataclass(frozen=True)
class Dataset:
    """A collection with judged queries.

    Attributes:
        directory_name: Its directory in `ES_ACG_DATA`.
        rows_file: The JSON Lines file of its documents.
        qrels_file: The judgments, which list every relevant document.
        query_id_prefix: Selects the queries.
        has_query_kinds: Whether a query's id is its kind, a hyphen and a number.
    """

    directory_name: str
    rows_file: str = "images.jsonl"
    qrels_file: str = "qrels.txt"
    query_id_prefix: str = ""
    has_query_kinds: bool = False

    @property
    def directory(self) -> Path:
        return get_data_directory() / self.directory_name

    @cached_property
    def rows(self) -> list[Json]:
        return read_rows(f"{self.directory_name}/{self.rows_file}")

    @cached_property
    def vectors(self) -> Matrix:
        return normalize_rows(np.load(self.directory / "vectors.npy").astype(np.float32))

    @cached_property
    def qrels(self) -> Qrels:
        return read_qrels(self.directory / self.qrels_file)

    @cached_property
    def queries(self) -> dict[str, str]:
        queries = read_queries(self.directory / "queries.tsv", self.qrels)
        return {query_id: text for query_id, text in queries.items() if query_id.startswith(self.query_id_prefix)}

    def score_rankings(self, rankings: Rankings) -> dict[str, float]:
        """Return the MAP@1000 of `rankings` for each kind of query, and under `mean` the mean over the kinds.

        A query's AP is divided by the smaller of `DEPTH` and its number of relevant documents. With one relevant
        document, that is the reciprocal rank.
        """
        precisions_by_kind = defaultdict(list)
        for query_id, ranking in rankings.items():
            relevant_ids = {document_id for document_id, grade in self.qrels[query_id].items() if grade > 0}
            ranks = np.flatnonzero([document_id in relevant_ids for document_id in ranking[:DEPTH]]) + 1
            precision_sum = (np.arange(1, len(ranks) + 1) / ranks).sum()
            kind = query_id.partition("-")[0] if self.has_query_kinds else "mean"
            precisions_by_kind[kind].append(precision_sum / min(DEPTH, len(relevant_ids)))
        scores = {kind: float(np.mean(precisions)) for kind, precisions in precisions_by_kind.items()}
        return {"mean": float(np.mean(list(scores.values())))} | scores


DATASETS = {
    "flickr": Dataset("flickr", qrels_file="qrels-all.txt"),
    "noisy": Dataset("flickr", "images-noisy.jsonl", "qrels-all.txt"),
    "shop": Dataset("shop", has_query_kinds=True),
    "captions": Dataset("captions", query_id_prefix="en-"),
}


@contextmanager
def index_dataset(dataset: Dataset, engine_url: str | None) -> Iterator[ImageIndex]:
    """Yield a temporary index of `dataset` with its given vectors, on the engine at `engine_url` or else embedded."""
    with ExitStack() as stack:
        if engine_url:
            target = f"{engine_url}/{stack.enter_context(create_temporary_index(engine_url))}"
        else:
            target = Path(stack.enter_context(TemporaryDirectory()), "images.db")
        index = stack.enter_context(open_index(target))
        rows_with_vectors = zip(dataset.rows, dataset.vectors, strict=True)
        index.add((Document(row, vector=vector) for row, vector in rows_with_vectors), model=DEFAULT_MODEL)
        yield index
