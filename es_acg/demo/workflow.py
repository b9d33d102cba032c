"""The demo's steps: crawl the demo site into a dedicated index, and search it with and without re-ranking."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from es_acg.demo.site import CREDIT, HOST, DemoServer, get_emoji, get_emoji_name
from es_acg.encoders.registry import get_text_encoder
from es_acg.errors import IndexNotFoundError, InvalidInputError
from es_acg.jobs.crawl.job import crawl
from es_acg.jobs.delete import delete_host_documents
from es_acg.report import Report
from es_acg.search.reranker import Page, Reranker
from es_acg.settings import read_settings
from es_acg.storage.base import DocumentFilter, IndexHandle, Projection, Storage
from es_acg.storage.features import Feature

QUERY = "heart"
PAGE_SIZE = 10


class DemoHit(NamedTuple):
    """A search hit, with its rank in the text order."""

    emoji: str
    emoji_name: str
    text_rank: int

    @property
    def is_relevant(self) -> bool:
        """Whether the image's own name has the query. The index has only the caption of the image's whole row."""
        return QUERY in self.emoji_name


def get_default_index_path() -> Path:
    """Return the path of the demo's index, in the cache directory."""
    return read_settings().cache_directory / "demo.db"


def load_model(model_name: str) -> None:
    """Download and load the model called `model_name`, so that a failure comes before any other work."""
    encoder = get_text_encoder(model_name)
    if encoder:
        encoder.encode_queries([encoder.spec.build_query_prompt(QUERY)])


def start_server(index: IndexHandle) -> DemoServer:
    """Serve the site on the port that `index` has recorded, if it is free, so that a recrawl downloads no image."""
    ports = [int(host.rpartition(":")[2]) for host in _read_demo_hosts(index.storage)]
    return DemoServer(min(ports, default=0))


def crawl_site(index: IndexHandle, server: DemoServer, model_name: str, report: Report) -> None:
    """Crawl `server` into `index` with `model_name`, updating `report`, and drop the pages of earlier ports."""
    crawl([f"http://{server.host}/"], index, delay=0, model=model_name, report=report)
    for host in _read_demo_hosts(index.storage) - {server.host}:
        delete_host_documents(index.storage, host, Report())
        index.storage.refresh_index()


def compare_orders(index: IndexHandle) -> tuple[list[DemoHit], list[DemoHit], list[str]]:
    """Search `index`, and return the first hits in text order, the first re-ranked text hits, and the concepts."""
    reranker = Reranker(index)
    text_page = reranker.search(QUERY, size=PAGE_SIZE, ranker="text")
    reranked_page = reranker.search(QUERY, size=PAGE_SIZE, retrieval="text")
    concepts = [concept["word"] for concept in reranked_page.concepts]
    return _build_hits(text_page), _build_hits(reranked_page), concepts


def _build_hits(page: Page) -> list[DemoHit]:
    image_urls = [hit["_source"]["image"] for hit in page.hits]
    text_ranks = page.response["acg"]["text_ranks"]
    return [
        DemoHit(get_emoji(url), get_emoji_name(url), rank) for url, rank in zip(image_urls, text_ranks, strict=True)
    ]


def _read_demo_hosts(storage: Storage) -> set[str]:
    """Return each `host:port` at which an earlier run served the site.

    Raises:
        InvalidInputError: `storage` has documents that are not from the demo.
    """
    hosts: set[str] = set()
    with suppress(IndexNotFoundError):
        storage.get_metadata()
        storage.refresh_index()
        for document in storage.scan_documents(DocumentFilter(), Projection(["licence"], [Feature.SITES])):
            if document.fields.get("licence") != CREDIT:
                raise InvalidInputError(
                    f"Index {storage.name} has images that are not the demo's. Omit --index, or give a new index."
                )
            hosts.update(host for host in document.features.sites or () if host.startswith(f"{HOST}:"))
    return hosts
