import hashlib
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from es_acg.encoders.base import ModelSpec
from es_acg.encoders.hub import ModelFiles, ensure_cache_entry
from es_acg.errors import ModelUnavailableError

WEIGHTS = bytes(range(256)) * 4000
WEIGHTS_SHA256 = hashlib.sha256(WEIGHTS).hexdigest()
COMMIT = "a" * 40
# About 48 years. httpcore2 2.19 raises OverflowError when it connects with such a timeout.
HUGE_TIMEOUT_SECONDS = "1500000000"
DOWNLOAD_PROGRAM = """
import hashlib, os, sys, time
from es_acg.encoders.base import ModelSpec
from es_acg.encoders.hub import ModelFiles
from es_acg.errors import ModelUnavailableError
time.sleep = lambda seconds: None  # The Hub client sleeps between its retries.
environment = dict(os.environ)
try:
    print(hashlib.sha256(ModelFiles(ModelSpec(sys.argv[1])).fetch_file("model.safetensors").read_bytes()).hexdigest())
except ModelUnavailableError as error:
    print(error)
assert os.environ == environment
"""


class HubHandler(BaseHTTPRequestHandler):
    """Serves the server's `files` as example/model. It closes each connection, so every request has to connect."""

    def do_HEAD(self):
        self.send_file_headers()

    def do_GET(self):
        body = self.send_file_headers()
        self.wfile.write(body[: len(body) // 2] if self.server.truncates_responses else body)

    def send_file_headers(self):
        """Send the status and the headers, and return the body that they describe."""
        self.server.requests.append((self.path, self.headers["User-Agent"]))
        is_known_model = self.path.startswith("/example/model/resolve/")
        content = self.server.files.get(self.path.rpartition("/")[2], b"") if is_known_model else b""
        offset = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")[0])
        if content:
            self.send_response(206 if offset else 200)
        else:
            self.send_response(404)
            if is_known_model:
                self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
        self.send_header("Content-Length", str(len(content[offset:])))
        self.end_headers()
        return content[offset:]

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A Hub on loopback. Subprocesses use it, with an empty download cache."""
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.files = {"model.safetensors": WEIGHTS}
        server.requests = []
        server.truncates_responses = False
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def test_fetch_file_after_interrupted_download_reports_cause_and_then_succeeds(hub, run_python):
    hub.truncates_responses = True
    message = run_python(DOWNLOAD_PROGRAM, "example/model")
    assert message.startswith("Cannot download model.safetensors of example/model (RemoteProtocolError: peer closed")
    hub.truncates_responses = False
    assert run_python(DOWNLOAD_PROGRAM, "example/model") == WEIGHTS_SHA256


def test_fetch_file_downloads_once_without_telemetry(hub, run_python):
    assert run_python(DOWNLOAD_PROGRAM, "example/model") == WEIGHTS_SHA256
    assert {path for path, _ in hub.requests} == {"/example/model/resolve/main/model.safetensors"}
    assert not any("torch" in user_agent or "agent/" in user_agent for _, user_agent in hub.requests)
    hub.requests.clear()
    assert run_python(DOWNLOAD_PROGRAM, "example/model") == WEIGHTS_SHA256
    assert not hub.requests


@pytest.mark.parametrize("variable", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
def test_fetch_file_with_huge_timeout_variable_succeeds(hub, run_python, variable):
    assert run_python(DOWNLOAD_PROGRAM, "example/model", **{variable: HUGE_TIMEOUT_SECONDS}) == WEIGHTS_SHA256


def test_from_pretrained_with_huge_timeout_variable_succeeds(tiny_model, hub, run_python):
    program = """
import huggingface_hub.file_download  # A host program may have imported the client already.
from PIL import Image
from es_acg.encoders.registry import get_image_encoder
encoder = get_image_encoder("example/model")
print(encoder.encode_images([encoder.preprocess_image(Image.new("RGB", (9, 9)))]).shape)
"""
    hub.files = {path.name: path.read_bytes() for path in Path(tiny_model).iterdir()}
    assert run_python(program, HF_HUB_ETAG_TIMEOUT=HUGE_TIMEOUT_SECONDS) == "(1, 32)"


def test_configure_hub_client_keeps_ordinary_timeouts(run_python):
    program = """
from huggingface_hub import constants
from es_acg.encoders.hub import configure_hub_client
configure_hub_client()
print(constants.HF_HUB_ETAG_TIMEOUT, constants.HF_HUB_DOWNLOAD_TIMEOUT)
"""
    assert run_python(program, HF_HUB_ETAG_TIMEOUT="86400", HF_HUB_DOWNLOAD_TIMEOUT="5") == "86400 5"


@pytest.mark.parametrize("model_name", ["example/misspelled", "/no/such/directory"])
@pytest.mark.usefixtures("hub")
def test_fetch_file_of_unknown_model_reports_name_instead_of_network(run_python, model_name):
    message = run_python(DOWNLOAD_PROGRAM, model_name)
    assert message.startswith(f'model="{model_name}" is neither a directory nor a Hugging Face model')


def test_read_config_with_invalid_json_reports_cause(tmp_path):
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(ModelUnavailableError, match=r"config\.json is not valid JSON \(JSONDecodeError: Expecting"):
        ModelFiles(ModelSpec(str(tmp_path))).read_config()


def test_ensure_cache_entry_with_concurrent_callers_builds_once(model_cache):
    build_directories = []
    with ThreadPoolExecutor(4) as executor:
        directories = set(executor.map(lambda _: ensure_cache_entry("model", build_directories.append), range(4)))
    assert directories == {model_cache / "model"}
    assert len(build_directories) == 1


def test_ensure_cache_entry_after_killed_build_discards_partial_files(model_cache, run_python):
    program = """
import os
from es_acg.encoders.hub import ensure_cache_entry
ensure_cache_entry("model", lambda directory: ((directory / "partial").touch(), os._exit(0)))
"""
    run_python(program)
    assert list(model_cache.glob("*/partial"))
    directory = ensure_cache_entry("model", lambda output_directory: (output_directory / "complete").touch())
    assert list(model_cache.glob("*/*")) == [directory / "complete"]
