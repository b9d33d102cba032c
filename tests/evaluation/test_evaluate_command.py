import json
from xml.etree import ElementTree

import ir_measures
import numpy as np
import pytest
from PIL import Image

import es_acg
from es_acg.linalg import normalize_rows
from tests.support.samples import add_rows, get_hit_ids
from tests.support.subjects import generate_subject_vectors

# Each group is a tag, a document count, and whether the images show what the tag says.
GROUPS = [("dog", 30, True), ("dog", 20, False), ("car", 30, True), ("car", 20, False), ("other", 100, False)]

embedded_only = pytest.mark.parametrize("index_target", ["embedded"], indirect=True)


@pytest.fixture
def evaluate_arguments(index_target, tmp_path):
    """The arguments that evaluate a small index, in which the relevant images of each query form a cluster."""
    generator = np.random.default_rng(0)
    labels = [(tag, is_relevant) for tag, count, is_relevant in GROUPS for _ in range(count)]
    generator.shuffle(labels)
    centroids = {tag: normalize_rows(generator.standard_normal(96)) for tag in ("dog", "car")}
    vectors = normalize_rows(generator.standard_normal((len(labels), 96)))
    rows, judgments = [], ["none 0 p0 1"]
    for position, (tag, is_relevant) in enumerate(labels):
        rows.append({"id": f"p{position}", "tags": [tag], "shelf": position % 2})
        if is_relevant:
            vectors[position] += 1.2 * centroids[tag]
            judgments.append(f"{tag} 0 p{position} 1")
    with es_acg.open_index(index_target) as index:
        add_rows(index, rows, vectors)
    (tmp_path / "queries.tsv").write_text('dog\tdog\ncar\tcar "<b>\\\nnone\tunicorn\n')
    (tmp_path / "qrels").write_text("\n".join(judgments))
    return ["evaluate", "--index", index_target, "--queries", tmp_path / "queries.tsv", "--qrels", tmp_path / "qrels"]


@pytest.fixture
def evaluate_rankers(evaluate_arguments, run_cli):
    return lambda *options: json.loads(run_cli(*evaluate_arguments, "--json", *options).stdout)["rankers"]


@pytest.fixture
def evaluate_hybrid(index_target, fake_model, run_cli, tmp_path):
    """A function that evaluates an index with 20 images of dogs. The tag `dog` is on 4 of them, and on 2 others."""
    rows = [{"id": f"p{position}", "tags": ["dog" if 16 <= position < 22 else "other"]} for position in range(100)]
    with es_acg.open_index(index_target) as index:
        add_rows(index, rows, generate_subject_vectors(["dog"] * 20 + [None] * 80), model=fake_model)
    (tmp_path / "queries.tsv").write_text("dog\tdog\n")
    (tmp_path / "qrels").write_text("".join(f"dog 0 p{position} {int(position < 20)}\n" for position in range(100)))
    files = "--queries", tmp_path / "queries.tsv", "--qrels", tmp_path / "qrels"

    def run_evaluation(*options):
        result = run_cli("evaluate", "--index", index_target, *files, "--json", *options, with_fake_model=True)
        return {name: run["map"] for name, run in json.loads(result.stdout)["rankers"].items()}, result.stderr

    return run_evaluation


def test_evaluate_with_several_retrieval_modes_names_one_run_for_each(evaluate_hybrid, tmp_path):
    scores, _ = evaluate_hybrid("--retrieval", "text", "vector", "hybrid", "--run", tmp_path / "run.txt")
    assert list(scores) == ["text", "default.text", "default.vector", "default.hybrid"]
    assert scores["text"] <= scores["default.text"] == pytest.approx(4 / 20)
    assert min(scores["default.vector"], scores["default.hybrid"]) > 0.8
    assert " p21 " in (tmp_path / "run.default.hybrid.txt").read_text()
    assert " p21 " not in (tmp_path / "run.default.vector.txt").read_text()
    assert evaluate_hybrid() == ({"text": scores["text"], "default": scores["default.hybrid"]}, "")


@embedded_only
def test_evaluate_with_request_defaults_to_retrieval_of_its_clause(evaluate_hybrid, tmp_path):
    request_path = tmp_path / "request.json"
    request = {"query": {"match": {"tags": "{query}"}}}
    request_path.write_text(json.dumps(request))
    assert evaluate_hybrid("--request", request_path)[0]["default"] == pytest.approx(4 / 20)
    request_path.write_text(json.dumps(request | {"rescore": {"acg": {"retrieval": "hybrid"}}}))
    assert evaluate_hybrid("--request", request_path)[0]["default"] > 0.8
    assert evaluate_hybrid("--request", request_path, "--retrieval", "text")[0]["default"] == pytest.approx(4 / 20)


@embedded_only
def test_evaluate_with_judgments_of_text_hits_only_warns_about_hybrid_run(evaluate_hybrid, tmp_path):
    (tmp_path / "qrels").write_text("".join(f"dog 0 p{position} {int(position < 20)}\n" for position in range(17, 21)))
    assert "pass --retrieval text" in evaluate_hybrid()[1]
    assert evaluate_hybrid("--retrieval", "text")[1] == ""


def test_evaluate_run_file_matches_search_order_and_reported_map(evaluate_rankers, index_target, tmp_path):
    result = evaluate_rankers("--window", 40, "--run", tmp_path / "run")["default"]
    run = list(ir_measures.read_trec_run(str(tmp_path / "run")))
    with es_acg.open_index(index_target) as index:
        page = es_acg.Reranker(index).search("dog", size=100, window=40)
    assert [hit.doc_id for hit in run if hit.query_id == "dog"] == get_hit_ids(page.hits)
    expected_map = ir_measures.AP.calc_aggregate(ir_measures.read_trec_qrels(str(tmp_path / "qrels")), run)
    assert result["map"] == pytest.approx(expected_map)
    assert (result["wins"], result["losses"]) == (2, 0)


def test_evaluate_with_request_uses_its_filter_and_ranker(evaluate_rankers, tmp_path):
    query = {"bool": {"must": {"match": {"tags": "{query}"}}, "filter": {"term": {"shelf": 1}}}}
    request = {"query": query, "rescore": {"acg": {"ranker": "kernel-topn", "distance": "visual"}}}
    (tmp_path / "request.json").write_text(json.dumps(request), encoding="utf-8-sig")
    results = evaluate_rankers("--request", tmp_path / "request.json", "--run", tmp_path / "run")
    assert list(results) == ["text", "kernel-topn"]
    assert {int(hit.doc_id[1:]) % 2 for hit in ir_measures.read_trec_run(str(tmp_path / "run"))} == {1}


@embedded_only
def test_evaluate_with_request_without_query_text_counts_skipped_queries(evaluate_rankers, tmp_path):
    (tmp_path / "request.json").write_text('{"query": {"term": {"tags": "{query}"}}}')
    results = evaluate_rankers("--request", tmp_path / "request.json")
    assert (results["default"]["skipped"], results["default"]["map"]) == (3, results["text"]["map"])


@embedded_only
def test_evaluate_with_two_rankers_writes_table_plot_and_two_runs(evaluate_arguments, run_cli, tmp_path):
    options = "--ranker", "default", "qrel", "--run", tmp_path / "run.txt", "--plot", tmp_path / "plot.svg"
    *_, header, text_row, default_row, qrel_row = map(
        str.split, run_cli(*evaluate_arguments, *options).stdout.splitlines()
    )
    assert header[2:6] == ["MAP", "NDCG@10", "NDCG@50", "NDCG@100"]
    assert (text_row[0], default_row[:2], qrel_row[0]) == ("text", ["default", "0.667"], "qrel")
    assert {path.name for path in tmp_path.glob("run*")} == {"run.default.txt", "run.qrel.txt"}
    assert {'car "<b>\\', "qrel"} <= set(ElementTree.parse(tmp_path / "plot.svg").getroot().itertext())


@embedded_only
def test_evaluate_with_png_plot_draws_ranker_color(evaluate_rankers, tmp_path):
    evaluate_rankers("--plot", tmp_path / "plot.PNG")
    with Image.open(tmp_path / "plot.PNG") as plot:
        assert (0, 0x72, 0xB2) in {color for _, color in plot.convert("RGB").getcolors(1 << 20)}


@embedded_only
def test_evaluate_with_unmatched_document_ids_fails(evaluate_arguments, run_cli, tmp_path):
    (tmp_path / "qrels").write_text("dog 0 p1.jpg 1")
    assert "None of the hits has a judgment" in run_cli(*evaluate_arguments, exit_code=1).stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "pass either"),
        (["--queries", "q"], "pass either"),
        (["--annotation", "--qrels", "q"], "cannot be combined"),
        (["--annotation", "--retrieval", "text"], "cannot be combined with --retrieval"),
        (["--plot", "a.pdf"], "must end in .svg or .png"),
        (["--run", "no/such/directory/run"], "directory that exists"),
    ],
)
def test_evaluate_with_invalid_options_exits_with_usage_error(run_cli, options, message):
    assert message in run_cli("evaluate", *options, exit_code=2).stderr
