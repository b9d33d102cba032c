"""`es-acg search` with retrieval modes, examples, filters and exclusions."""

import json
import shutil
from pathlib import Path

import pytest

import es_acg
from tests.support.samples import add_rows, get_hit_ids
from tests.support.subjects import generate_subject_vectors
from tests.support.websites import generate_image

TAGS_BY_ID = {"plain": ["beach"], "crowd": ["beach", "people"], "riding": ["beach", "horse", "red car"], "untagged": []}


@pytest.fixture(scope="module")
def target(fake_model, tmp_path_factory):
    """An index in which the documents of `TAGS_BY_ID` show a beach, and 60 others do not."""
    rows = [{"id": document_id, "tags": tags} for document_id, tags in TAGS_BY_ID.items()]
    rows += [{"id": f"other{position}", "tags": ["red", "tree"]} for position in range(60)]
    rows = [row | {"price": position} for position, row in enumerate(rows)]
    path = tmp_path_factory.mktemp("cli") / "photos.db"
    with es_acg.open_index(path) as index:
        add_rows(index, rows, generate_subject_vectors(["beach"] * len(TAGS_BY_ID) + [None] * 60), model=fake_model)
    return path


@pytest.fixture
def run_search(target, run_cli):
    return lambda *arguments, **options: run_cli(
        "search", "--index", target, *arguments, with_fake_model=True, **options
    )


@pytest.fixture
def search_ids(run_search):
    return lambda *arguments: get_hit_ids(json.loads(run_search("--json", *arguments).stdout)["hits"]["hits"])


def test_search_labels_hits_found_by_meaning(run_search):
    result = run_search("beach")
    rows = [line.split() for line in result.stdout.splitlines()]
    assert [row[1:] for row in rows if "untagged" in row] == [["meaning", "untagged"]]
    assert next(row for row in rows if "plain" in row)[1] == "1"
    assert result.stderr == ""
    assert "meaning" not in run_search("beach", "--retrieval", "text").stdout


@pytest.mark.parametrize(
    ("arguments", "excluded_ids"),
    [
        (["beach", "-people"], {"crowd"}),
        (["beach -people"], {"crowd"}),
        (["-people beach"], {"crowd"}),
        (["-horse", "beach", "--size", 20, "-people"], {"crowd", "riding"}),
        (["beach", "-red car"], {"riding"}),
        (["beach", "-car people"], set()),
        (["--", "beach", "-people"], {"crowd"}),
    ],
    ids=lambda value: str(sorted(value) if isinstance(value, set) else value),
)
def test_search_with_exclusion_omits_its_text_matches(search_ids, arguments, excluded_ids):
    assert TAGS_BY_ID.keys() - search_ids(*arguments) == excluded_ids


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "pass a QUERY, --image, --like or --filter"),
        (["beach", "--jsn"], "unrecognized arguments: --jsn"),
        (["beach", "-json"], "unrecognized arguments: -json"),
        (["--like", "-plain", "beach"], "--like: expected one argument"),
        (["beach", "--retrieval", "both"], "invalid choice"),
    ],
)
def test_search_with_invalid_arguments_exits_with_usage_error(run_search, arguments, message):
    assert message in run_search(*arguments, exit_code=2).stderr


def test_search_with_short_help_option_prints_help(run_search):
    assert "--image FILE_OR_URL" in run_search("beach", "-h").stdout


def test_search_with_filters_applies_all_of_them_to_vector_hits(search_ids):
    assert sorted(search_ids("beach", "--filter", "price>=2", "--filter", "price<=3")) == ["riding", "untagged"]
    assert search_ids("--filter", "tags=horse") == ["riding"]


def test_search_with_like_alone_returns_that_document_and_its_neighbors(search_ids):
    hit_ids = search_ids("--like", "untagged")
    assert (hit_ids[0], set(hit_ids[:4])) == ("untagged", TAGS_BY_ID.keys())


def test_search_with_image_returns_its_document_first(fake_model, run_cli, tmp_path):
    for seed in range(8):
        (tmp_path / f"{seed}.jpg").write_bytes(generate_image(seed))
    with es_acg.open_index(tmp_path / "photos.db") as index:
        index.add(es_acg.read_documents(tmp_path), model=fake_model)
    command = "search", "--index", tmp_path / "photos.db", "--json", "--image", tmp_path / "5.jpg"
    first_hit = json.loads(run_cli(*command, with_fake_model=True).stdout)["hits"]["hits"][0]
    assert first_hit["_source"]["image"].endswith("5.jpg")
    (tmp_path / "5.jpg").write_bytes(b"not an image")
    assert "[image] cannot be" in run_cli(*command, with_fake_model=True, exit_code=1).stderr


def test_search_without_hits_suggests_annotate_only_for_unfiltered_text_retrieval(run_search):
    assert "es-acg annotate" in run_search("ZX9981723", "--retrieval", "text").stderr
    for options in [], ["--retrieval", "text", "--filter", "price=1"]:
        result = run_search("ZX9981723", *options)
        assert (result.stdout, result.stderr) == ("No hits.\n", "")


def test_search_on_format_1_suggests_upgrade_once(run_cli, tmp_path):
    path = shutil.copy(Path(__file__).parents[1] / "compatibility/1/photos.db", tmp_path)
    assert run_cli("search", "--index", path, "pandas").stderr.count("es-acg upgrade") == 1
    assert run_cli("search", "--index", path, "pandas", "--retrieval", "text").stderr == ""
    run_cli("upgrade", "--index", path)
    assert run_cli("search", "--index", path, "pandas").stderr == ""
