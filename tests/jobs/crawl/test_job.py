import gc
import gzip
import json
import os
from argparse import ArgumentParser

import pytest

import es_acg
from es_acg.cli.commands import crawl as crawl_command
from es_acg.crawlers import engine as crawl_engine
from es_acg.crawlers.frontier import SCHEMA_VERSION
from es_acg.encoders.pipeline import process_image
from es_acg.jobs.crawl import job
from es_acg.storage.base import Slice
from es_acg.utils.serialization import compute_digest
from tests.support.engines import INDEX_KINDS, Engine
from tests.support.websites import Response, build_endless_route, build_redirect, generate_image

PARAGRAPH = "She has eaten bamboo all day, as pandas do in the wild."


@pytest.mark.parametrize("index_target", INDEX_KINDS, indirect=True)
def test_crawl_merges_copies_of_an_image_into_one_document(website, run_crawl, load_documents, index_target):
    website.add_page("/", "panda", links=["/b"])
    website.routes["/b"] = f'<title>Zoo</title><img src="/copy.jpg" alt="Mei"><p>{PARAGRAPH}'
    website.routes["/copy.jpg"] = website.routes["/panda.jpg"]
    with es_acg.open_index(index_target) as index:
        assert run_crawl(index=index).done.items() >= {("pages", 2), ("added", 1)}
        (document,) = load_documents(index).values()
        fields = document.fields
        assert (fields["id"], fields["page_url"]) == (compute_digest(website.routes["/panda.jpg"]), f"{website.url}/")
        assert (fields["caption"], fields["alt"], fields["title"]) == ("panda on /", "Mei", "Zoo")
        assert b"bamboo" in document.features.snippet_words
        assert index.storage.search({"query": {"match": {"text": "bamboo"}}})["hits"]["total"]["value"] == 1
        assert run_crawl(index=index).done["unchanged"] == 1


def test_crawl_stores_page_entries_under_format_1_keys(website, run_crawl, index):
    website.routes["/a.jpg"] = generate_image("a")
    website.routes["/"] = (
        '<title>Zoo</title><link rel="license" href="/cc-by">'
        f'<figure><img src="/a.jpg" alt="Mei"><figcaption>A panda</figcaption></figure><p>{PARAGRAPH}'
    )
    run_crawl()
    (row,) = es_acg.export(index)
    assert row["acg"]["sites"] == ["127.0.0.1", f"127.0.0.1:{website.server_port}"]
    assert row["acg"]["pages"] == [
        {
            "url": f"{website.url}/",
            "image": f"{website.url}/a.jpg",
            "title": "Zoo",
            "alt": "Mei",
            "caption": "A panda",
            "text": PARAGRAPH,
            "licence": f"{website.url}/cc-by",
            "snippets": ["A panda", PARAGRAPH],
        }
    ]


def test_command_counts_skipped_urls_and_saves_images(website, run_cli, tmp_path):
    website.add_page("/", "a", "missing", "tiny")
    del website.routes["/missing.jpg"]
    website.routes["/tiny.jpg"] = generate_image(1, (16, 16))
    options = "--index", tmp_path / "a.db", "--no-vectors", "--delay", 0, "--save-images", tmp_path / "saved"
    counts = json.loads(run_cli("crawl", website.url, "--json", *options).stdout)
    assert counts == {"index": "a", "done": {"pages": 1, "added": 1}, "skipped": {"HTTP 404": 1, "too small": 1}}
    assert [path.read_bytes() for path in (tmp_path / "saved").iterdir()] == [website.routes["/a.jpg"]]


def test_command_with_failing_start_url_exits_with_1_and_hides_password(website, run_cli, index_path):
    url = website.url.replace("//", "//ann:secret@")
    stderr = run_cli("crawl", url, "--index", index_path, "--no-vectors", "--delay", 0, exit_code=1).stderr
    assert stderr.count("\n") == 1
    assert "HTTP 404" in stderr
    assert "secret" not in stderr


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", {"include": [], "exclude": [], "worker_cpus": []}),
        (
            "--max-pages 2 --delay 3 --include a --exclude b --save-images c --max-depth 4 --timeout 5 --model d "
            "--language de fr --slice 2/3 --no-vectors",
            {"max_pages": 2, "delay": 3, "include": ["a"], "exclude": ["b"], "save_images": "c", "max_depth": 4}
            | {"timeout": 5, "model": "d", "languages": ["de", "fr"], "slice": (2, 3), "vectors": False}
            | {"worker_cpus": [6, 7]},
        ),
    ],
)
def test_command_passes_every_flag_and_shares_library_defaults(monkeypatch, index_path, flags, expected):
    options = {}
    monkeypatch.setattr(crawl_command, "crawl", lambda urls, index, **keywords: options.update(keywords))
    monkeypatch.setattr(crawl_command, "_pin_to_one_cpu", lambda: [6, 7])
    monkeypatch.setattr("es_acg.cli.console.configure_logging", lambda: None)
    parser = ArgumentParser()
    parser.set_defaults(index=index_path)
    crawl_command.add_arguments(parser)
    crawl_command.run_command(parser.parse_args(["site.test", *flags.split()]))
    assert options | {"report": None} == job.crawl.__kwdefaults__ | expected


@pytest.mark.parametrize("url_templates", [[], ["ftp://{authority}/"], ["http://"]])
def test_crawl_with_invalid_start_url_fails_before_creating_index(website, index, index_path, url_templates):
    urls = [template.format(authority=website.url.removeprefix("http://")) for template in url_templates]
    with pytest.raises(es_acg.EsAcgError, match="Pass a URL"):
        es_acg.crawl(urls, index)
    assert not index_path.exists()


def test_crawl_leaves_cpu_affinity_and_gc_settings_unchanged(website, run_crawl):
    def get_process_state():
        return os.sched_getaffinity(os.getpid()), gc.get_threshold(), gc.isenabled()

    def record_process_state(_):
        states.append(get_process_state())
        return "No images"

    states = []
    website.routes["/"] = record_process_state
    expected = get_process_state()
    run_crawl()
    assert states == [expected]


def test_crawl_decodes_image_above_worker_budget_in_process(website, run_crawl, load_documents, monkeypatch):
    monkeypatch.setattr(job, "DECODE_BUDGET_BYTES", 1000)
    website.add_page("/", "a")
    run_crawl()
    assert load_documents()["a.jpg"].features.thumbnail == process_image(website.routes["/a.jpg"]).thumbnail


def test_crawl_keeps_separate_frontiers_for_one_index_name_on_two_clusters(
    website, run_crawl, frontier_directory, monkeypatch
):
    website.add_page("/", "a")
    first_engine, second_engine = Engine("es9"), Engine("es8")
    index_name = first_engine.create_index_name()
    second_engine.index_names.append(index_name)
    for engine in first_engine, second_engine:
        with engine.activate(monkeypatch), es_acg.open_index(f"{engine.url}/{index_name}") as index:
            assert run_crawl(index=index).done["added"] == 1
    assert len(list(frontier_directory.glob(f"*.v{SCHEMA_VERSION}.db"))) == 2


def test_crawl_finds_unlinked_pages_and_images_in_sitemaps(website, run_crawl, load_documents):
    website.routes["/robots.txt"] = f"Sitemap: {website.url}/all.xml"
    sitemap_names = ["map.xml.gz", "map.txt", "all.xml"]
    entries = "".join(f"<sitemap><loc>{website.url}/{name}</loc></sitemap>" for name in sitemap_names)
    website.routes["/all.xml"] = f"<sitemapindex>{entries}</sitemapindex>"
    website.routes["/map.xml.gz"] = gzip.compress(
        f"""\ufeff<urlset xmlns="http://www.sitemaps.org/schemas/sitemap/0.9" xmlns:i="urn:image"><url>
        <loc> {website.url}/ </loc><i:image><i:loc>{website.url}/b.jpg</i:loc><i:caption>Listed</i:caption></i:image>
        </url></urlset>""".encode()
    )
    website.routes["/map.txt"] = f"{website.url}/orphan\r\n"
    website.routes["/"] = "Rendered by a script"
    website.routes["/b.jpg"] = generate_image("b")
    website.add_page("/orphan", "a")
    for start_url in (website.url, website.url, f"{website.url}/all.xml"):
        run_crawl(start_url)
        captions = {name: document.fields["caption"] for name, document in load_documents().items()}
        assert captions == {"a.jpg": "a on /orphan", "b.jpg": "Listed"}


def test_crawl_with_max_pages_does_not_fetch_all_sitemaps(website, run_crawl, load_documents):
    entries = "".join(f"<sitemap><loc>/{page_index}.txt</loc></sitemap>" for page_index in range(30))
    website.routes["/sitemap.xml"] = f"<sitemapindex>{entries}</sitemapindex>"
    website.add_page("/")
    for page_index in range(30):
        website.routes[f"/{page_index}.txt"] = f"{website.url}/{page_index}"
        website.add_page(f"/{page_index}", f"p{page_index}")
    assert run_crawl(max_pages=3).done == {"pages": 3, "added": 2}
    assert len(website.requests) < 20
    run_crawl()
    assert len(load_documents()) == 30


def test_crawl_with_missing_original_falls_back_to_thumbnail(website, run_crawl, load_documents):
    website.routes["/"] = '<a href="a.jpg"><img src="small-a.jpg"></a><a href="b.jpg"><img src="small-b.jpg"></a>'
    website.routes |= {f"/{name}.jpg": generate_image(name) for name in ("a", "small-a", "small-b")}
    run_crawl()
    assert set(load_documents()) == {"a.jpg", "small-b.jpg"}


@pytest.mark.parametrize("page_count", [3, 12])
def test_crawl_skips_site_wide_image(website, run_crawl, load_documents, page_count):
    for page_index in range(page_count):
        banner_path = f"/banner.jpg?v={page_index}"
        links = [f"/{page_index + 1}"] if page_index + 1 < page_count else []
        website.add_page(f"/{page_index or ''}", f"p{page_index}", links=links, head=f'<img src="{banner_path}">')
        website.routes[banner_path] = generate_image("banner")
    for outcome in ("added", "unchanged"):
        report = run_crawl()
        assert report.done == {"pages": page_count, outcome: page_count}
        assert report.skipped == {"repeated on every page": 1}
        assert set(load_documents()) == {f"p{page_index}.jpg" for page_index in range(page_count)}


def test_crawl_keeps_images_of_one_page_with_many_urls(website, run_crawl, load_documents):
    website.add_page("/", "a", "b", "c", links=["/index.html", *(f"/?sort={key}" for key in range(12))])
    website.default_route = website.routes["/"]
    run_crawl()
    assert set(load_documents()) == {"a.jpg", "b.jpg", "c.jpg"}


def test_crawl_counts_each_invalid_resource_and_indexes_the_rest(website, run_crawl, load_documents):
    image_names = ["a", "endless", "slow", "loop", "truncated", "html", "oversized"]
    website.add_page("/", *image_names, links=["/month/0", "/last", "/stream"])
    website.add_page("/last", "z")
    bitmap = generate_image(1, image_format="BMP")
    website.routes |= {
        "/endless.jpg": build_endless_route(b"x" * 2**20),
        "/slow.jpg": build_endless_route(b"x", 0.05),
        "/loop.jpg": build_redirect("/loop.jpg"),
        "/truncated.jpg": generate_image(1, (600, 400))[:3000],
        "/html.jpg": Response(200, {"Content-Type": "image/jpeg"}, "<html>Please log in"),
        "/oversized.jpg": bitmap[:18] + (60_000).to_bytes(4, "little") * 2 + bitmap[26:],
        "/stream": build_endless_route(b"<p>" * 2**18, head=b"HTTP/1.1 200 OK\r\nContent-Type: text/html\r\n\r\n"),
    }
    website.default_route = lambda _: f'<a href="/month/{len(website.requests)}">next</a>'
    report = run_crawl(timeout=4.5)
    assert set(load_documents()) == {"a.jpg", "z.jpg"}
    expected = {"too large": 2, "timed out": 1, "too many redirects": 1, "endless pages": 1}
    assert report.skipped.items() >= expected.items()
    assert report.skipped.total() == 8


def test_crawl_prunes_branching_trap_and_finishes_other_sections(website, run_crawl, load_documents, monkeypatch):
    monkeypatch.setattr(crawl_engine, "MAX_EMPTY_URLS_PER_SECTION", 150)
    website.add_page("/", links=["/calendar/0", "/story/1"])
    for chapter in range(1, 8):
        website.add_page(f"/story/{chapter}", links=[f"/story/{chapter + 1}"])
    website.add_page("/story/8", "end")
    website.default_route = lambda handler: "".join(f'<a href="{handler.path}{day}">day</a>' for day in range(4))
    assert run_crawl().skipped["endless pages"] > 100
    assert set(load_documents()) == {"end.jpg"}
    assert len(website.requests) < 250


def test_crawl_with_slice_partitions_start_sites(website, external_site, run_crawl, load_documents):
    website.add_page("/", "a")
    external_site.add_page("/", "b")
    run_crawl(website.url, external_site.url, slice=Slice(3, 3))
    run_crawl(website.url, external_site.url, slice=Slice(1, 2))
    assert (set(load_documents()), external_site.requests) == ({"a.jpg"}, [])
    run_crawl(external_site.url, website.url, slice=(2, 2))
    assert (set(load_documents()), website.paths.count("/")) == ({"a.jpg", "b.jpg"}, 1)
