"""Every `--json` output has the keys and values that programs read from commit ac5f151.

The default ranker's scores have changed since, so only the keys and types of its output are pinned.
"""

import json
import re
from pathlib import Path

import pytest

from tests.support.websites import Response, generate_image

pytestmark = pytest.mark.usefixtures("format_1")

CASES = [json.loads(line) for line in (Path(__file__).parent / "1/json-outputs.jsonl").read_bytes().splitlines()]
# Timings vary, and the wording of a message may change.
UNPINNED_KEYS = {"took", "median", "p95", "reason"}
# With every ranker, a concept's example is selected by the default ranker's scores.
DEFAULT_RANKER_PATH = re.compile(r"/rankers/default/|/concepts/\d+/example$")


def flatten_json(value, path=""):
    """Return the leaves of `value` by path. An unpinned leaf is replaced with its type."""
    if path.rpartition("/")[2] in UNPINNED_KEYS or (path.endswith("/description") and value.endswith(".")):
        return {path: type(value).__name__}
    if not isinstance(value, dict | list) or not value:
        return {path: value if isinstance(value, float) else json.dumps(value)}
    leaves = {}
    for key, child in value.items() if isinstance(value, dict) else enumerate(value):
        leaves |= flatten_json(child, f"{path}/{key}")
    return leaves


def collect_leaf_types(value):
    """Return the path and the type of each leaf of `value`, without list indexes and the fields of `_source`."""
    return {
        (re.sub(r"/\d+", "/*", path), type(leaf if isinstance(leaf, float) else parse_leaf(leaf)))
        for path, leaf in flatten_json(value).items()
        if "/_source/" not in path
    }


def parse_leaf(leaf):
    return leaf if leaf in {"int", "float", "str"} else json.loads(leaf)


@pytest.mark.parametrize("case", CASES, ids=[case["command"] for case in CASES])
def test_search_and_evaluate_print_the_released_json(run_cli, case):
    arguments = case["command"].split()
    if "--annotation" not in arguments:
        arguments += ["--retrieval", "text"]
    output = json.loads(run_cli(*arguments, "--json", "--index", "animals.db").stdout)
    assert collect_leaf_types(output) >= collect_leaf_types(case["output"])

    if arguments[:2] != ["search", "dog"] or {"--ranker", "--like"} & set(arguments):
        leaves = flatten_json(output)
        expected = {
            path: leaf for path, leaf in flatten_json(case["output"]).items() if not DEFAULT_RANKER_PATH.search(path)
        }
        assert {path: leaves.get(path) for path in expected} == pytest.approx(expected, abs=2e-3)


def test_export_prints_the_released_rows(run_cli):
    lines = run_cli("export", "--index", "animals.db").stdout.splitlines()
    expected_lines = Path("animals-export.jsonl").read_bytes().splitlines()
    assert list(map(json.loads, lines)) == list(map(json.loads, expected_lines))


def test_crawl_prints_the_released_counters(run_cli, website, tmp_path, monkeypatch):
    def run_crawl():
        arguments = "crawl", website.url, "--no-vectors", "--delay", 0, "--json", "--index", "site.db"
        return json.loads(run_cli(*arguments).stdout)

    monkeypatch.setenv("ES_ACG_CACHE", str(tmp_path))
    image_names = "panda", "tiger", "missing", "tiny", "blocked", "broken"
    website.add_page("/", *image_names, links=["/private", "/hidden", "/gone"])
    website.add_page("/hidden", "secret", head='<meta name="robots" content="noindex">')
    website.routes |= {
        "/robots.txt": "User-agent: *\nDisallow: /private\nDisallow: /blocked.jpg",
        "/missing.jpg": Response(404),
        "/gone": Response(410),
        "/tiny.jpg": generate_image(0, (8, 8)),
        "/broken.jpg": b"text",
    }
    assert run_crawl() == {
        "index": "site",
        "done": {"pages": 1, "added": 2},
        "skipped": {
            "disallowed by robots.txt": 2,
            "HTTP 404": 1,
            "HTTP 410": 1,
            "not a picture": 1,
            "noindex": 1,
            "too small": 1,
        },
    }
    website.add_page("/", "panda")
    assert run_crawl() == {
        "index": "site",
        "done": {"pages": 1, "unchanged": 1, "removed": 1},
        "skipped": {"disallowed by robots.txt": 1, "HTTP 410": 1, "noindex": 1},
    }
