from dataclasses import replace

import pytest

import es_acg
from es_acg.settings import read_settings
from es_acg.storage.base import DocumentFilter
from tests.support.websites import Website


@pytest.fixture
def external_site():
    """A second server, on another loopback address."""
    with Website("127.0.0.2") as server:
        yield server


@pytest.fixture(autouse=True)
def frontier_directory(monkeypatch, tmp_path):
    """The test's own directory for frontiers. The cache of converted models stays shared."""
    model_directory = read_settings().cache_directory / "models"
    model_directory.mkdir(parents=True, exist_ok=True)
    cache_directory = tmp_path / "cache"
    cache_directory.mkdir()
    (cache_directory / "models").symlink_to(model_directory)
    monkeypatch.setenv("ES_ACG_CACHE", str(cache_directory))
    return cache_directory / "crawls"


@pytest.fixture
def index_path(tmp_path):
    return tmp_path / "crawled.db"


@pytest.fixture
def index(index_path):
    with es_acg.open_index(index_path) as opened_index:
        yield opened_index


@pytest.fixture
def run_crawl(website, index, disable_retry_delays):
    """A function that by default crawls `website` into `index`, without delays and without vectors."""

    def crawl_urls(*urls, index=index, **options):
        return es_acg.crawl(urls or [website.url], index, **{"delay": 0, "vectors": False, **options})

    return crawl_urls


@pytest.fixture
def load_documents(index):
    """A function that returns the documents of an index without their versions, by the file name of their image."""

    def scan_index(index=index):
        index.storage.refresh_index()
        documents = [replace(document, version=None) for document in index.storage.scan_documents(DocumentFilter())]
        documents_by_name = {document.fields["image"].rpartition("/")[2]: document for document in documents}
        assert len(documents_by_name) == len(documents)
        return documents_by_name

    return scan_index
