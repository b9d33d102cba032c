import pytest

from tests.support.websites import Website


@pytest.fixture
def external_site():
    """A second server, on another loopback address."""
    with Website("127.0.0.2") as server:
        yield server
