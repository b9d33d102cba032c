"""`es-acg search`"""

import json

import pytest

import es_acg
from tests.support.samples import add_rows, generate_dataset


@pytest.mark.parametrize("populated_target", ["embedded", "es9"], indirect=True)
def test_search_command_prints_same_page_as_reranker(populated_target, populated_index, run_cli):
    page = es_acg.Reranker(populated_index).search("dog", size=5, start=2)
    command = ["search", "--index", populated_target, "dog", "--size", 5, "--from", 2]
    response = json.loads(run_cli(*command, "--json").stdout)
    assert (response["hits"], response["acg"]) == (page.response["hits"], page.response["acg"])

    output = run_cli(*command, "--explain").stdout
    first_row = next(line.split() for line in output.splitlines() if f" {page.hits[0]['_id']} " in line)
    assert first_row[:2] == ["3", str(page.response["acg"]["text_ranks"][0])]
    assert "husky" in output.partition("Rank")[0]


def test_search_command_without_hits_suggests_annotate_only_for_untagged_images(index_target, run_cli):
    rows, vectors = generate_dataset(20)
    with es_acg.open_index(index_target) as index:
        add_rows(index, rows, vectors)
        result = run_cli("search", "--index", index_target, "zeppelin")
        assert (result.stdout, result.stderr) == ("No hits.\n", "")
        add_rows(index, [{"id": "untagged"}], vectors[:1])
    assert "es-acg annotate" in run_cli("search", "--index", index_target, "zeppelin").stderr


@pytest.mark.parametrize("populated_target", ["embedded"], indirect=True)
def test_search_command_with_default_ranker_runs_without_slow_imports(populated_target, run_cli, tmp_path, monkeypatch):
    # Importing either package takes longer than the rest of the command.
    for package in "scipy", "sklearn":
        (tmp_path / f"{package}.py").write_text("raise ImportError('The default ranker must not need this package.')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert "husky" in run_cli("search", "--index", populated_target, "dog", "--concept", "husky").stdout
