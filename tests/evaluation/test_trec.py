import pytest

from es_acg.errors import InvalidInputError
from es_acg.evaluation.trec import read_qrels, read_queries, read_request

QRELS = {"q1": {"a": 1, "B7": 0}, "q2": {"a": 2}}
QUERIES = {"q1": "red, white car", "q2": "熊猫"}


@pytest.fixture
def write_file(tmp_path):
    def write_text(text, encoding="utf-8"):
        path = tmp_path / "file.txt"
        path.write_bytes(text.encode(encoding))
        return path

    return write_text


@pytest.mark.parametrize(
    "text",
    [
        "q1 0 a 1\nq1 0 B7 0\nq2 0 a 2\n",
        "\ufeffq1\t0\ta\t1\r\n\r\nq1\t0\tB7\t0\r\n\t\t\t\r\nq2\t0\ta\t2",
        "Q1   Q0  a  1 \rq1 Q0 B7 0\rq2 Q0 a 2\rq2 Q0 a 2\r",
        "query-id\tcorpus-id\tscore\nq1\ta\t1\nq1\tB7\t0\nq2\ta\t2\n",
        "Judgments of March 2026;;;\n;;;\nQuery;Iteration;Doc;Grade\nq1;0;a;1,0\nq1;0;B7;0,0\nq2;0;a;2,0\n",
        '"query","doc","grade"\n"q1","a",1.0\n"q1","B7",0.0\n"q2","a",2.0\n',
        "Our picture judgments round 2\n# first\nq1, 0, a, 1\nq1, 0, B7, 0\n# more\nq2, 0, a, 2,,\n",
        "Judgments March 2026\nq1 0 a 1\nq1 0 B7 0\nq2 0 a 2\n",
        "Judgments round 2\nq1 0 a 1\nq1 0 B7 0\nq2 0 a 2\n",
        "Document,Query,Relevance\na,q1,1\nB7,q1,0\na,q2,2\n",
    ],
)
def test_read_qrels_with_any_dialect_returns_same_judgments(write_file, text):
    assert read_qrels(write_file(text)) == QRELS


@pytest.mark.parametrize(
    ("text", "expected"),
    [("red car\t0\tmy photo.jpg\t1\n", {"red car": {"my photo.jpg": 1}}), ("q1 0 a,b.jpg 1\n", {"q1": {"a,b.jpg": 1}})],
)
def test_read_qrels_with_other_delimiter_in_id_keeps_id_intact(write_file, text, expected):
    assert read_qrels(write_file(text)) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "expected a query id"),
        ("q1 0 a 1\nq1 0 b yes\n", "line 2.*integer grade"),
        ("q1 0 a 0.5\nq1 0 b 1\n", "line 1.*integer grade"),
        ("q1 0 a 1\nq1 0 7\n", "line 2"),
        ("q1 Q0 a 1 20 default\n", "but found 'q1 Q0"),
        ("q1 0 my photo.jpg 1\n", "tabs if an id contains a space"),
        ("q1 0 a 1\nq1 0 a 0\n", "line 2.*two different grades"),
    ],
)
def test_read_qrels_with_invalid_judgment_raises(write_file, text, message):
    with pytest.raises(InvalidInputError, match=message):
        read_qrels(write_file(text))


@pytest.mark.parametrize(
    "text",
    [
        "q1\tred, white car\nq2\t熊猫\n",
        '\ufeffq1\t"red, white car"\t\r\n\r\nq2 \t 熊猫\r\n\t\r\n',
        "q1 red, white car\nq2   熊猫",
        "q1,red, white car\nq2,熊猫\n",
        'My queries,\nID,Query\nq1,"red, white car"\nq2,熊猫\n',
        "Notes;Text;Id\nhard;red, white car;q1\n;熊猫;q2\n",
        "red, white car\tq1\n熊猫\tq2\n",
        "q1\tred, white car\tA longer description\nq2\t熊猫\nq2\t熊猫\n",
    ],
)
def test_read_queries_with_any_dialect_returns_same_queries(write_file, text):
    assert read_queries(write_file(text), QRELS) == QUERIES


def test_read_queries_preserves_literal_quotes_and_id_case(write_file):
    path = write_file('Q1\t"red car" Paris\nq2\t"""12"" disc"""\n')
    assert read_queries(path, QRELS) == {"Q1": '"red car" Paris', "q2": '"12" disc"'}


def test_read_queries_with_one_column_uses_id_as_text(write_file):
    assert read_queries(write_file("dog\nred car\n"), ["dog", "red car"]) == {"dog": "dog", "red car": "red car"}


def test_read_queries_logs_unjudged_and_missing_queries(write_file, caplog):
    assert read_queries(write_file("q1\tdog\nq9\tcat\n"), QRELS) == {"q1": "dog"}
    assert "line 2, which has no judgments" in caplog.text
    assert "'q2'" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "No query"),
        ("1\tdog\n2\tcat\n", "No query.*such as 'q1'"),
        ("q1\tdog\nq1\tcat\n", "line 2.*two queries"),
        ("q1\tdog\nq2\t\n", "line 2.*has no text"),
    ],
)
def test_read_queries_with_invalid_query_raises(write_file, text, message):
    with pytest.raises(InvalidInputError, match=message):
        read_queries(write_file(text), QRELS)


def test_read_queries_with_utf16_file_raises(write_file):
    with pytest.raises(InvalidInputError, match="Save it as UTF-8"):
        read_queries(write_file("q1\tdog\n", "utf-16"), QRELS)


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"query": {query}}', "not JSON"), ('{"query": {}}', "in place of the query text"), ('["{query}"]', "body")],
)
def test_read_request_with_invalid_template_raises(write_file, text, message):
    with pytest.raises(InvalidInputError, match=message):
        read_request(write_file(text))
