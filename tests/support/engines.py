"""The real engines that `.ci/engines` starts, and ES_ACG_TEST_ENGINES lists."""

import os
import uuid
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest
import requests

ENGINE_KINDS = ["es9", "es8", "os3", "os2"]
INDEX_KINDS = ["embedded", *ENGINE_KINDS]


def parametrize_engines(*kinds):
    """Run a test with the `engine` fixture on `kinds` only."""
    return pytest.mark.parametrize("engine", kinds, indirect=True)


class Engine:
    def __init__(self, kind):
        entries = os.environ.get("ES_ACG_TEST_ENGINES", "").split(",")
        urls = dict(entry.split("=") for entry in entries if entry)
        if kind not in urls:
            pytest.skip(f"ES_ACG_TEST_ENGINES does not list {kind}")
        url = urlsplit(urls[kind])
        self.kind = kind
        self.url = f"{url.scheme}://{url.hostname}:{url.port}"
        self.auth = (url.username, url.password) if url.username else None
        self.index_names = []

    def send_request(self, method, path, body=None, **options):
        """Send a request as the administrator, and return the parsed response."""
        response = requests.request(method, f"{self.url}/{path}", json=body, auth=self.auth, timeout=60, **options)
        assert response.ok, response.text
        return response.json()

    def create_index_name(self):
        """Return a unique name for an index, which is deleted after the test."""
        self.index_names.append(f"test-{uuid.uuid4().hex[:12]}")
        return self.index_names[-1]

    @contextmanager
    def activate(self, monkeypatch):
        """Put the credentials in the environment, and delete the test's indexes on exit."""
        if self.auth:
            monkeypatch.setenv("ES_ACG_USERNAME", self.auth[0])
            monkeypatch.setenv("ES_ACG_PASSWORD", self.auth[1])
        try:
            yield self
        finally:
            for name in self.index_names:
                self.send_request("DELETE", f"{name}?ignore_unavailable=true")
