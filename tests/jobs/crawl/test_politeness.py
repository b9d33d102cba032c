import threading
import time
from itertools import pairwise

import pytest

from es_acg.crawlers.scheduler import THREAD_NAME
from tests.support.websites import Response, build_redirect, generate_image


def get_request_intervals(website):
    return [second.time - first.time for first, second in pairwise(website.requests)]


def test_robots_rules_apply_to_pages_images_and_redirect_targets(website, external_site, run_crawl, load_documents):
    website.add_page("/", "open", "secret", "moved", "external", links=["/secret/page", "/old"])
    website.routes |= {
        "/robots.txt": build_redirect("/rules"),
        "/rules": "User-agent: *\nDisallow: /\n\nUser-agent: ES-ACG\nDisallow: /secret",
        "/old": build_redirect("/secret/new", 301),
        "/moved.jpg": build_redirect("/secret.jpg", 301),
        "/external.jpg": build_redirect(f"{external_site.url}/external.jpg", 301),
    }
    external_site.routes["/robots.txt"] = "User-agent: *\nDisallow: /"
    report = run_crawl(include=f"{external_site.url}/*")
    assert set(load_documents()) == {"open.jpg"}
    assert report.skipped == {"disallowed by robots.txt": 5}
    assert not [path for path in website.paths if "secret" in path]
    assert external_site.paths == ["/robots.txt"]


@pytest.mark.parametrize(
    ("status_code", "is_allowed"), [(404, True), (403, True), (429, False), (500, False), (503, False)]
)
def test_robots_server_error_disallows_whole_site(website, run_crawl, status_code, is_allowed):
    website.routes["/robots.txt"] = Response(status_code, {"Retry-After": "1" if status_code == 429 else "0.0"})
    website.add_page("/", "a")
    report = run_crawl()
    assert ("/" in website.paths) == is_allowed
    assert report.skipped == ({} if is_allowed else {"robots.txt unavailable": 1})


@pytest.mark.parametrize(("robots_text", "delay"), [("", 0.1), ("User-agent: *\nCrawl-delay: 0.1", 0)])
def test_delay_and_crawl_delay_separate_requests_to_one_host(website, run_crawl, robots_text, delay):
    website.routes["/robots.txt"] = robots_text
    website.add_page("/", "a", "b", "c")
    run_crawl(delay=delay)
    assert len(website.requests) == 6
    assert min(get_request_intervals(website)) >= 0.1


def test_command_by_default_waits_one_second_and_sends_user_agent(website, run_cli, index_path, monkeypatch):
    monkeypatch.setenv("ES_ACG_CONTACT", "ann@example.org")
    website.routes["/"] = "No images"
    run_cli("crawl", website.url, "--no-vectors", "--index", index_path)
    assert min(get_request_intervals(website)) >= 1
    for request in website.requests:
        assert request.headers["User-Agent"].startswith("es-acg/")
        assert "ann@example.org" in request.headers["User-Agent"]


def test_retry_after_delays_next_request(website, run_crawl, load_documents):
    website.add_page("/", "a")
    responses = iter([Response(429, {"Retry-After": "1"}), generate_image(1)])
    website.routes["/a.jpg"] = lambda _: next(responses)
    run_crawl()
    first_time, second_time = (request.time for request in website.requests if request.path == "/a.jpg")
    assert second_time - first_time >= 1
    assert set(load_documents()) == {"a.jpg"}


def test_retry_after_above_limit_skips_host(website, run_crawl):
    website.add_page("/", links=["/busy"])
    website.routes["/busy"] = Response(503, {"Retry-After": "Fri, 31 Dec 2100 23:59:59 GMT"})
    assert run_crawl().skipped == {"asked to come back later": 1}
    assert website.paths.count("/busy") == 1


@pytest.mark.parametrize("is_in_header", [False, True])
@pytest.mark.parametrize(
    ("directives", "expected"),
    [
        ("noindex", {"b.jpg"}),
        ("NoImageIndex", {"b.jpg"}),
        ("max-snippet: 5, noai", {"b.jpg"}),
        ("noimageai", {"b.jpg"}),
        ("nofollow", {"a.jpg"}),
        ("none", set()),
        ("max-image-preview:none", {"a.jpg", "b.jpg"}),
        ("otherbot: noindex, nofollow", {"a.jpg", "b.jpg"}),
        ("es-acg: noindex", {"b.jpg"}),
    ],
)
def test_page_directives_control_indexing_and_links(
    website, run_crawl, load_documents, is_in_header, directives, expected
):
    head = "" if is_in_header else f'<meta name="ROBOTS" content="{directives}">'
    website.add_page("/", "a", links=["/next"], head=head)
    website.add_page("/next", "b")
    if is_in_header:
        website.routes["/"] = Response(200, {"X-Robots-Tag": directives}, website.routes["/"])
    run_crawl()
    assert set(load_documents()) == expected
    assert {path[1:] for path in website.paths if path.endswith(".jpg")} == expected


def test_image_directive_excludes_image_and_its_thumbnail(website, run_crawl, load_documents):
    website.routes["/"] = '<a href="a.jpg"><img src="small.jpg"></a><a rel="ugc nofollow" href="/spam">x</a>'
    website.routes["/a.jpg"] = Response(200, {"X-Robots-Tag": "noai"}, generate_image(1))
    website.routes["/small.jpg"] = generate_image(2)
    assert run_crawl().skipped == {"noai": 1}
    assert load_documents() == {}
    assert "/spam" not in website.paths


@pytest.mark.parametrize(
    ("start_path", "options", "expected_names"),
    [
        ("/zoo/", {}, "ab"),
        ("/zoo", {}, "ab"),
        ("/zoo/", {"include": "/shop/*"}, "abc"),
        ("/zoo/", {"exclude": "*/deep/*"}, "a"),
        ("/zoo/", {"exclude": "*/a.jpg"}, "b"),
        ("/zoo/", {"max_pages": 1}, "a"),
        ("/zoo/", {"max_depth": 0}, "a"),
    ],
)
def test_scope_limits_pages_to_start_directory(
    website, external_site, run_crawl, load_documents, start_path, options, expected_names
):
    website.routes["/zoo"] = build_redirect("/zoo/", 301)
    website.routes["/zoo/out"] = build_redirect("/zoom/")
    website.add_page("/zoo/", "a", links=["deep/", "/shop/", "../zoom/", "out", f"{external_site.url}/zoo/"])
    website.add_page("/zoo/deep/", "b")
    website.add_page("/shop/", "c")
    website.add_page("/zoom/", "d")
    run_crawl(website.url + start_path, **options)
    assert set(load_documents()) == {f"{name}.jpg" for name in expected_names}
    assert external_site.requests == []
    assert "/zoom/" not in website.paths


def test_private_host_is_requested_only_if_included(website, external_site, run_crawl, load_documents):
    external_site.add_page("/", "a", "b")
    website.routes["/"] = f'<img src="{external_site.url}/a.jpg"><img src="/moved.jpg">'
    website.routes["/moved.jpg"] = build_redirect(f"{external_site.url}/b.jpg")
    website.routes["/robots.txt"] = f"Sitemap: {external_site.url}/map.xml"
    assert run_crawl().skipped == {"private address": 3}
    assert external_site.requests == []
    run_crawl(include=f"{external_site.url}/*")
    assert set(load_documents()) == {"a.jpg", "moved.jpg"}


def test_host_without_delay_gets_at_most_six_concurrent_requests(website, run_crawl):
    def respond_slowly(handler):
        active_handlers.append(handler)
        concurrency_samples.append(len(active_handlers))
        time.sleep(0.05)
        active_handlers.remove(handler)
        return generate_image(handler.path)

    active_handlers = []
    concurrency_samples = []
    names = [f"p{image_index}" for image_index in range(40)]
    website.routes |= {f"/{name}.jpg": respond_slowly for name in names}
    website.add_page("/", *names)
    assert run_crawl().done["added"] == 40
    assert max(concurrency_samples) == 6


def test_host_with_crawl_delay_occupies_one_thread(website, run_crawl):
    def record_thread_count(handler):
        new_threads = set(threading.enumerate()) - initial_threads
        thread_counts.append(sum(thread.name == THREAD_NAME for thread in new_threads))
        return generate_image(handler.path)

    thread_counts = []
    names = [f"p{image_index}" for image_index in range(20)]
    website.routes |= {f"/{name}.jpg": record_thread_count for name in names}
    website.routes["/robots.txt"] = b"User-agent: *\nCrawl-delay: 0.01"
    website.add_page("/", *names)
    initial_threads = set(threading.enumerate())
    run_crawl()
    assert len(thread_counts) == 20
    assert min(thread_counts[:5]) == 1
