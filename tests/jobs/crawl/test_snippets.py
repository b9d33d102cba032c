import json
import os
from urllib.parse import parse_qsl, urlsplit

import numpy as np
import pytest
import requests

import es_acg
from es_acg.crawlers.mediawiki import MediaWikiClient
from es_acg.jobs.snippets import add_snippets
from es_acg.storage.base import DocumentFilter
from es_acg.utils import retry
from tests.support.websites import Response

ARTICLES = {
    "Bear": "The panda is a mammal of Sichuan & Shaanxi that eats bamboo.",
    "Film": "A panda learns martial arts in this comedy.",
    "Grass": "Scaffolding is often made of bamboo.",
    "Shoots": "Cooks boil bamboo before serving it.",
    "Café": "Waiters work in a café all night.",
}
TAG_LISTS = [["panda", "bamboo"], ["Pandas", "bamboo"], ["panda", "zzyzx", "café"], ["zzyzx", "café"], ["unique"]]


@pytest.fixture(scope="module")
def wiki_url():
    api_url = os.environ.get("ES_ACG_TEST_MEDIAWIKI")
    if not api_url:
        pytest.skip("ES_ACG_TEST_MEDIAWIKI is not set to a wiki's API URL; see .ci/mediawiki")
    for title, text in ARTICLES.items():
        edit = {"action": "edit", "format": "json", "title": title, "text": text, "token": "+\\"}
        assert requests.post(api_url, edit, timeout=60).json()["edit"]["result"] == "Success"
    return api_url


def populate_index(index):
    vectors = np.eye(len(TAG_LISTS))
    index.add(
        es_acg.Document({"id": str(row), "tags": tags}, vector=vectors[row]) for row, tags in enumerate(TAG_LISTS)
    )


def load_features(index):
    return {document.document_id: document.features for document in index.storage.scan_documents(DocumentFilter())}


@pytest.fixture
def wiki_proxy(website, wiki_url, index, disable_retry_delays):
    """A proxy for the wiki. Its `fault` takes a request's parameters, and may edit them or return a response."""

    def forward_request(handler):
        parameters = dict(parse_qsl(urlsplit(handler.path).query))
        return website.fault(parameters) or requests.get(wiki_url, parameters, timeout=60).text

    website.default_route = forward_request
    website.api_url = f"{website.url}/api.php"
    populate_index(index)
    return website


def test_command_adds_snippets_and_hit_counts(wiki_url, run_cli, index_target):
    with es_acg.open_index(index_target) as index:
        populate_index(index)
        old_features = load_features(index)
    run_cli("snippets", "--mediawiki", wiki_url, "--delay", 0, "--index", index_target)
    with es_acg.open_index(index_target) as index:
        features = load_features(index)
        hit_counts = index.storage.get_metadata().fitted["hit_counts"]
        assert hit_counts.pop("total") >= len(ARTICLES)
        assert hit_counts == {
            "source": wiki_url,
            "words": {"panda": 2, "bamboo": 3, "café": 1, "zzyzx": 0},
            "pairs": [["panda", "bamboo", 1], ["café", "zzyzx", 0]],
        }
        assert features["1"].snippets[0] == {"query": "panda bamboo", "title": "Bear", "text": ARTICLES["Bear"]}
        assert b"mammal" in features["0"].snippet_words
        assert features["4"] == old_features["4"]
        assert all(features[document_id].vector == old_features[document_id].vector for document_id in old_features)
        candidates = index.storage.search_candidates({"query": {"match": {"tags": "bamboo"}}}, 10)
        assert "sichuan" in index.storage.load_features(candidates).snippet_words[0]
        assert add_snippets(index, wiki_url, delay=0).done["unchanged"] == len(TAG_LISTS)


def test_recrawl_keeps_wiki_snippets(wiki_url, website, run_crawl, index, load_documents):
    website.add_page("/", "panda", "panda-cub")
    run_crawl()
    add_snippets(index, wiki_url, delay=0)
    website.add_page("/", "panda", head="<title>New</title>")
    assert run_crawl().done["updated"] == 1
    assert load_documents()["panda.jpg"].features.snippets[0]["query"] == "panda"


def test_add_snippets_with_lagging_wiki_waits_for_retry_after_and_backoff(wiki_proxy, index):
    responses = [Response(200, {"Retry-After": "30"}, json.dumps({"error": {"code": "maxlag"}})), Response(429)]
    wiki_proxy.fault = lambda parameters: "srsearch" in parameters and responses and responses.pop(0)
    add_snippets(index, wiki_proxy.api_url, delay=0)
    assert retry.time.now == 30 + 10
    assert all("maxlag=5" in path and "unique" not in path for path in wiki_proxy.paths)
    assert index.storage.get_metadata().fitted["hit_counts"]["words"]["panda"] == 2


def test_add_snippets_with_rejected_query_skips_only_that_query(wiki_proxy, index):
    wiki_proxy.fault = lambda parameters: parameters.get("srsearch") == "café" and '{"error": {"code": "badquery"}}'
    assert add_snippets(index, wiki_proxy.api_url, delay=0).skipped == {"refused by the wiki": 1}
    assert index.storage.get_metadata().fitted["hit_counts"]["words"].keys() == {"panda", "bamboo", "zzyzx"}


def test_search_articles_with_partial_response_follows_continuation(wiki_proxy):
    wiki_proxy.fault = lambda parameters: parameters.update(srlimit=1)
    result = MediaWikiClient(wiki_proxy.api_url, 0).search_articles("bamboo")
    assert sorted(snippet.title for snippet in result.snippets) == ["Bear", "Grass", "Shoots"]


@pytest.mark.usefixtures("disable_retry_delays")
@pytest.mark.parametrize(("success_count", "attempt_count"), [(0, 1), (1, 5)])
def test_dropped_connection_is_retried_only_after_a_first_response(website, success_count, attempt_count):
    responses = iter(['{"query": {"search": []}}'] * success_count)
    website.default_route = lambda _: next(responses, None)
    client = MediaWikiClient(f"{website.url}/api.php", 0)
    for _ in range(success_count):
        client.search_articles("panda")
    with pytest.raises(es_acg.EsAcgError, match="No response"):
        client.search_articles("panda")
    assert len(website.requests) == success_count + attempt_count


@pytest.mark.parametrize(
    ("response", "message"),
    [
        ("<html>Main page", "not a MediaWiki API"),
        (Response(404), "HTTP 404"),
        ('{"error": {"code": "readapidenied"}}', "readapidenied"),
        ('{"error": {"code": "ratelimited"}}', "too busy"),
    ],
)
def test_add_snippets_with_wiki_failure_raises_and_changes_nothing(wiki_proxy, index, response, message):
    wiki_proxy.fault = lambda parameters: parameters.get("srsearch") == "bamboo" and response
    expected = load_features(index), index.storage.get_metadata()
    with pytest.raises(es_acg.EsAcgError, match=message):
        add_snippets(index, wiki_proxy.api_url, delay=0)
    assert (load_features(index), index.storage.get_metadata()) == expected
