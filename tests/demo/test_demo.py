"""`es-acg demo` with the real model. For speed, the site has only the rows of images that match the query."""

import os
import pty
import re
import signal
import socket
import subprocess
import sys
import unicodedata
from itertools import batched
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import pytest
import requests

import es_acg
from es_acg.demo.site import CREDIT, IMAGE_FILENAMES, IMAGES_PER_ROW, DemoServer, get_emoji_name
from es_acg.demo.workflow import QUERY
from es_acg.settings import read_settings
from tests.support.samples import create_populated_index

SORTED_FILENAMES = sorted(IMAGE_FILENAMES, key=get_emoji_name)
ROWS = batched(SORTED_FILENAMES, IMAGES_PER_ROW, strict=False)
MATCHING_FILENAMES = [filename for row in ROWS if QUERY in " ".join(map(get_emoji_name, row)) for filename in row]
SCRIPT = f"""
from es_acg.demo import site
from es_acg.cli.main import main
site.IMAGE_FILENAMES[:] = {MATCHING_FILENAMES}
raise SystemExit(main())
"""
COMMAND = [sys.executable, "-c", SCRIPT, "demo"]


class DemoRun(NamedTuple):
    output: str
    process_options: dict
    index_path: Path


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    """A run in a directory that has the user's own indexes, with a cache that holds only the model."""
    working_directory, cache_directory = tmp_path_factory.mktemp("home"), tmp_path_factory.mktemp("cache")
    model_directory = read_settings().cache_directory / "models"
    model_directory.mkdir(parents=True, exist_ok=True)
    (cache_directory / "models").symlink_to(model_directory)
    for name in "images.db", "mine.db":
        (working_directory / name).write_text("user data")
    environment = os.environ | {"ES_ACG_CACHE": str(cache_directory), "ES_ACG_INDEX": "mine.db"}
    options = {"cwd": working_directory, "env": environment}
    result = subprocess.run(COMMAND, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stderr
    return DemoRun(result.stdout, options, cache_directory / "demo.db")


def export_rows(path):
    with es_acg.open_index(path) as index:
        return list(es_acg.export(index))


def count_hearts(emojis):
    return sum("HEART" in unicodedata.name(emoji) for emoji in emojis)


def test_demo_crawls_tags_and_shows_a_better_order(first_run):
    assert CREDIT in first_run.output
    table_rows = re.findall(r"^ +\d+  (\S) [a-z].*?  (\S) [a-z].* \d+$", first_run.output, re.MULTILINE)
    text_count, reranked_count = map(count_hearts, zip(*table_rows, strict=True))
    assert len(table_rows) == 10
    assert text_count <= 6
    assert reranked_count >= 9
    assert f"{text_count} of 10 in text order, {reranked_count} re-ranked" in first_run.output
    rows = export_rows(first_run.index_path)
    assert len(rows) == len(MATCHING_FILENAMES)
    assert all(get_emoji_name(row["image"]) in row["caption"] for row in rows)
    assert sum("predicted_tags" in row for row in rows) > len(rows) / 2


def test_demo_does_not_modify_the_users_indexes(first_run, run_cli, tmp_path):
    contents = {path.name: path.read_text() for path in first_run.process_options["cwd"].iterdir()}
    assert contents == dict.fromkeys(["images.db", "mine.db"], "user data")
    with create_populated_index("embedded", tmp_path, size=6) as target:
        assert "not the demo's" in run_cli("demo", "--index", target, exit_code=1).stderr
        assert len(export_rows(target)) == 6


def test_second_demo_on_a_terminal_embeds_nothing_and_serves_the_page(first_run):
    previous_url = urlsplit(export_rows(first_run.index_path)[0]["page_url"])
    controller, terminal = pty.openpty()
    streams = {"stdin": terminal, "stdout": terminal, "stderr": terminal}
    with (
        socket.create_server((previous_url.hostname, previous_url.port)),  # Forces the site onto another port.
        subprocess.Popen(COMMAND, **streams, **first_run.process_options) as process,
    ):
        os.close(terminal)
        try:
            output = b""
            while not (match := re.search(rb"See the page: (http://[\d.:]+)/\?q=heart", output)):
                output += os.read(controller, 4096)
            assert not re.search(rb"Crawled: .* added", output)
            assert CREDIT in requests.get(f"{match[1].decode()}/_acg/page/results?q=heart").text
            for page_url in {row["page_url"] for row in export_rows(first_run.index_path)}:
                assert urlsplit(page_url).port != previous_url.port
                assert "OpenMoji" in requests.get(page_url).text
        finally:
            process.send_signal(signal.SIGINT)
    os.close(controller)
    assert process.returncode == 0


def test_demo_offline_without_the_model_reports_the_remedy(run_cli, tmp_path):
    offline = {"ES_ACG_CACHE": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    message = run_cli("demo", exit_code=1, env=os.environ | offline).stderr.splitlines()[-1]
    assert re.fullmatch("es-acg: Cannot download .* Check the network .*--model.*", message)
    assert not (tmp_path / "demo.db").exists()


def test_demo_site_shows_every_image_once():
    filenames = []
    with DemoServer(0) as server, requests.Session() as session:
        for path in re.findall(r'href="(/.*?)"', session.get(f"http://{server.host}/").text):
            filenames += re.findall('src="/(.*?)"', session.get(f"http://{server.host}{path}").text)
    assert filenames == SORTED_FILENAMES
    assert len(set(filenames)) > 400
