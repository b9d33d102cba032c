import os
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.clock import FakeClock
from tests.support.engines import ENGINE_KINDS, Engine
from tests.support.websites import Website
lazy from tests.support.fake_encoder import register_fake_model

REPOSITORY_ROOT = Path(__file__).parents[1]

settings.register_profile("seeded", derandomize=True, max_examples=50, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """With ES_ACG_NO_SKIPS set, as in CI, a skipped test fails."""
    report = yield
    if report.skipped and os.environ.get("ES_ACG_NO_SKIPS"):
        report.outcome = "failed"
    return report


@pytest.fixture(scope="session")
def data_directory():
    if "ES_ACG_DATA" not in os.environ:
        pytest.skip("ES_ACG_DATA is not set to the benchmark data directory")
    return Path(os.environ["ES_ACG_DATA"])


@pytest.fixture(params=ENGINE_KINDS)
def engine(request, monkeypatch):
    """Each real engine, with its credentials in the environment. `parametrize_engines` selects fewer."""
    with Engine(request.param).activate(monkeypatch) as active_engine:
        yield active_engine


@pytest.fixture(params=["embedded", "es9"])
def index_target(request, monkeypatch, tmp_path):
    """The path or URL of an index that does not exist yet. Indirect parametrization selects other kinds."""
    if request.param == "embedded":
        yield str(tmp_path / f"test-{uuid.uuid4().hex[:8]}.db")
    else:
        with Engine(request.param).activate(monkeypatch) as active_engine:
            yield f"{active_engine.url}/{active_engine.create_index_name()}"


@pytest.fixture
def website():
    with Website() as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    """Chromium, restricted to loopback. The scope is a module, because Playwright holds the thread's event loop."""
    executable = shutil.which("chromium")
    if not executable:
        pytest.skip("chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        loopback_only = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.*, EXCLUDE localhost"
        yield playwright.chromium.launch(executable_path=executable, args=[loopback_only])


@pytest.fixture(scope="session")
def fake_model():
    """The name of a registered model with instant, deterministic encoders, for tests that are not about the model."""
    return register_fake_model()


@pytest.fixture
def rate_limiter_clock(monkeypatch):
    """The clock of `limit_rate`. Its `now` is the number of seconds that the rate limiter has slept."""
    clock = FakeClock()
    monkeypatch.setattr("es_acg.utils.iterators.time", clock)
    return clock


@pytest.fixture
def disable_retry_delays(monkeypatch):
    """Make every `RetryPolicy` retry without waiting."""
    monkeypatch.setattr("es_acg.utils.retry.time", FakeClock())


@pytest.fixture
def run_cli():
    """A function that runs `es-acg` in a subprocess, and checks its exit code."""

    def run_command(*arguments, exit_code=0, with_fake_model=False, **options):
        program = [REPOSITORY_ROOT / "tests/support/fake_encoder.py"] if with_fake_model else ["-m", "es_acg"]
        command = [sys.executable, "-P", *program, *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, encoding="utf-8", check=False, **options)
        assert result.returncode == exit_code, result.stderr
        assert "Traceback" not in result.stderr
        return result

    return run_command
