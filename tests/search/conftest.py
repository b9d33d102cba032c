import pytest

import es_acg
from tests.support.engines import INDEX_KINDS
from tests.support.samples import create_populated_index


@pytest.fixture(scope="module", params=INDEX_KINDS)
def populated_target(request, tmp_path_factory):
    """The path or URL of an index that holds the sample dataset. Tests must not write to it."""
    with create_populated_index(request.param, tmp_path_factory.mktemp("search")) as target:
        yield target


@pytest.fixture
def populated_index(populated_target):
    with es_acg.open_index(populated_target) as index:
        yield index
