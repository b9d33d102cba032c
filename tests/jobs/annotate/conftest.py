import pytest

import es_acg
from tests.support.samples import add_rows, generate_dataset


@pytest.fixture
def dataset():
    """300 rows and their vectors. Every fifth row has no tags."""
    rows, vectors = generate_dataset(300)
    for row in rows[::5]:
        del row["tags"]
    return rows, vectors


@pytest.fixture
def index(index_target, dataset):
    """An index of each kind that holds `dataset`."""
    with es_acg.open_index(index_target) as populated_index:
        add_rows(populated_index, *dataset)
        yield populated_index


@pytest.fixture
def empty_index(tmp_path):
    """An embedded index at `tmp_path / "photos.db"`."""
    with es_acg.open_index(tmp_path / "photos.db") as new_index:
        yield new_index


@pytest.fixture
def embedded_index(empty_index, dataset):
    add_rows(empty_index, *dataset)
    return empty_index
