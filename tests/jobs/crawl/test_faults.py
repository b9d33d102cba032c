import os
import resource
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import es_acg
from es_acg.errors import IndexUnavailableError
from es_acg.jobs.crawl import job, writer
from es_acg.utils import retry
from tests.support.engines import parametrize_engines
from tests.support.proxies import DROP_CONNECTION, Proxy
from tests.support.waiting import wait_until
from tests.support.websites import build_endless_route, generate_image

IMAGE_COUNT = 25


@pytest.fixture
def sample_site(website):
    """A chain of six pages with `IMAGE_COUNT` images, and a site-wide banner."""
    website.routes["/banner.jpg"] = generate_image("banner")
    for page_index in range(6):
        names = [f"p{4 * page_index + offset}" for offset in range(5)]
        links = [f"/{min(5, page_index + 1)}"]
        website.add_page(f"/{page_index or ''}", *names, links=links, head='<img src="/banner.jpg">')
    return website


def test_crawl_resumed_after_kill_equals_uninterrupted_crawl(sample_site, run_crawl, load_documents, tmp_path):
    subprocess.run([sys.executable, Path(__file__).with_name("kill_crawls.py"), sample_site.url, tmp_path], check=True)
    with es_acg.open_index(tmp_path / "0.db") as reference_index:
        expected = load_documents(reference_index)
    assert len(expected) == IMAGE_COUNT
    for run_index in range(1, 21):
        image_directory = tmp_path / str(run_index)
        with es_acg.open_index(tmp_path / f"{run_index}.db") as index:
            run_crawl(index=index, save_images=image_directory)
            assert load_documents(index) == expected
        file_names = {path.name for path in image_directory.iterdir()}
        assert file_names == {f"{document.document_id}.jpg" for document in expected.values()}


def test_crawl_resumed_after_interrupt_does_not_refetch_written_urls(
    sample_site, run_crawl, load_documents, monkeypatch
):
    write_batch = writer.CrawlWriter.write_batch

    def write_or_interrupt(*arguments, **options):
        if len(load_documents()) >= 12:
            raise KeyboardInterrupt
        write_batch(*arguments, **options)

    monkeypatch.setattr(job, "WRITE_BATCH_SIZE", 4)
    with monkeypatch.context() as patch:
        patch.setattr(writer.CrawlWriter, "write_batch", write_or_interrupt)
        with pytest.raises(KeyboardInterrupt):
            run_crawl()
    written_paths = [f"/{name}" for name in load_documents()]
    run_crawl()
    assert len(load_documents()) == IMAGE_COUNT
    assert {sample_site.paths.count(path) for path in ["/", *written_paths]} == {1}


def test_command_on_sigint_during_slow_response_exits_with_130(website, index_path):
    website.add_page("/", "slow")
    website.routes["/slow.jpg"] = build_endless_route(b"x" * 1000, 0.05)
    arguments = ["crawl", website.url, "--no-vectors", "--delay", "0", "--index", index_path]
    command = [sys.executable, "-P", "-m", "es_acg", *arguments]
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A shell's background job ignores SIGINT.
    ) as process:
        wait_until(lambda: "/slow.jpg" in website.paths)
        os.killpg(process.pid, signal.SIGINT)  # Ctrl-C signals the whole process group.
        _, stderr = process.communicate(timeout=20)  # The workers share stderr, so this waits for them too.
    assert (process.returncode, stderr.count("\n")) == (130, 1)


@pytest.mark.parametrize("max_file_bytes", [50_000, 90_000, 200_000])
def test_command_on_full_disk_fails_clearly_and_loses_nothing(
    sample_site, run_cli, run_crawl, index_path, load_documents, tmp_path, max_file_bytes
):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))

    image_directory = tmp_path / "saved"
    sample_site.routes["/p24.jpg"] = generate_image(24, (400, 300), "BMP")
    options = "--index", index_path, "--no-vectors", "--delay", 0, "--save-images", image_directory
    stderr = run_cli("crawl", sample_site.url, *options, exit_code=1, preexec_fn=limit_file_size).stderr
    assert stderr.count("\n") == 1
    assert "disk space" in stderr
    run_crawl(save_images=image_directory)
    assert len(load_documents()) == IMAGE_COUNT
    expected = {sample_site.routes[f"/{name}"] for name in load_documents()}
    assert {path.read_bytes() for path in image_directory.iterdir()} == expected


def test_crawl_while_same_crawl_is_running_fails(website, run_crawl):
    def start_second_crawl(_):
        with pytest.raises(es_acg.EsAcgError) as error:
            run_crawl()
        messages.append(str(error.value))
        return "Done"

    messages = []
    website.routes["/"] = start_second_crawl
    run_crawl()
    (message,) = messages
    assert "already running" in message


def test_concurrent_crawls_into_one_index_keep_both_texts(
    website, external_site, run_crawl, load_documents, index_target
):
    names = [f"p{image_index}" for image_index in range(40)]
    website.add_page("/one", *names)
    external_site.add_page("/two", *names)
    with es_acg.open_index(index_target) as index:
        thread = threading.Thread(target=run_crawl, args=[f"{external_site.url}/two"], kwargs={"index": index})
        thread.start()
        run_crawl(f"{website.url}/one", index=index)
        thread.join()
        captions = {document.fields["caption"] for document in load_documents(index).values()}
    assert captions == {f"{name} on /one\n{name} on /two" for name in names}


@parametrize_engines("es9")
def test_crawl_waits_for_engine_outage_longer_than_client_retries(
    sample_site, run_crawl, load_documents, engine, monkeypatch, caplog
):
    def is_outage_over():
        return caplog.text.count("Waiting for the index") >= 3

    def start_outage(_):
        proxy.fault = lambda _: None if is_outage_over() else DROP_CONNECTION
        return last_page

    monkeypatch.setattr(writer, "time", retry.time)  # The fake clock, which only retry delays advance.
    last_page = sample_site.routes["/5"]
    sample_site.routes["/5"] = start_outage
    with Proxy(engine) as proxy, es_acg.open_index(f"{proxy.url}/{engine.create_index_name()}") as index:
        report = run_crawl(index=index)
        assert len(load_documents(index)) == report.done["added"] == IMAGE_COUNT
    assert is_outage_over()
    assert report.done["waits for the index"] >= 1


@parametrize_engines("es9")
def test_crawl_into_read_only_index_fails_clearly_and_loses_nothing(sample_site, run_crawl, load_documents, engine):
    index_name = engine.create_index_name()
    with es_acg.open_index(f"{engine.url}/{index_name}") as index:
        run_crawl(index=index, max_pages=1)
        engine.send_request("PUT", f"{index_name}/_settings", {"index.blocks.write": True})
        with pytest.raises(IndexUnavailableError, match="blocked"):
            run_crawl(index=index)
        engine.send_request("PUT", f"{index_name}/_settings", {"index.blocks.write": False})
        run_crawl(index=index)
        assert len(load_documents(index)) == IMAGE_COUNT
