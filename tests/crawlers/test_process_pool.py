import io
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest
from PIL import Image

from es_acg.crawlers.extractors.page import parse_page
from es_acg.crawlers.process_pool import ProcessPool
from es_acg.encoders.pipeline import process_image, process_image_within_budget
from es_acg.errors import EsAcgError, ItemError, SkipReason
from tests.support.waiting import wait_until

UNGUARDED_SCRIPT = """
import os, sys
from es_acg.crawlers.process_pool import ProcessPool
print(ProcessPool().run_task(os.getpid), flush=True)
sys.stdin.read()
"""


def generate_png(width, height=10):
    stream = io.BytesIO()
    Image.effect_noise((width, height), 40).save(stream, "PNG")
    return stream.getvalue()


def decode_in_worker(pool, data):
    return pool.run_task(process_image_within_budget, data, 10**8)


def get_worker_pids():
    pids = [pid for task in Path("/proc/self/task").iterdir() for pid in (task / "children").read_text().split()]
    return [int(pid) for pid in pids if b"crawlers.process_pool" in Path(f"/proc/{pid}/cmdline").read_bytes()]


def is_running(pid):
    """A zombie counts as exited, because the init process of a container may not reap it."""
    try:
        return "State:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    except FileNotFoundError, ProcessLookupError:
        return False


@pytest.fixture
def pool():
    with closing(ProcessPool()) as process_pool:
        yield process_pool
    assert not get_worker_pids()


def test_run_task_on_many_threads_returns_each_caller_its_own_result(pool):
    files = [generate_png(width, 2000 if width % 10 == 0 else 10) for width in range(20, 220)]
    with ThreadPoolExecutor(16) as executor:
        assert list(executor.map(partial(decode_in_worker, pool), files)) == list(map(process_image, files))


def test_run_task_with_item_error_preserves_reason_and_detail(pool):
    with pytest.raises(ItemError, match="JPEG") as error:
        decode_in_worker(pool, b"<html>")
    assert error.value.reason == SkipReason.NOT_AN_IMAGE
    assert decode_in_worker(pool, generate_png(30)).size == (30, 10)


def test_run_task_with_unexpected_exception_fails_only_that_task(pool):
    with pytest.raises(ItemError, match=r"^unreadable: ValueError: invalid literal"):
        pool.run_task(int, "one")
    assert pool.run_task(int, "1") == 1


def test_run_task_after_worker_is_killed_loses_no_task(pool):
    os.kill(pool.run_task(os.getpid), signal.SIGKILL)
    widths = list(range(20, 60))
    with ThreadPoolExecutor(8) as executor:
        images = executor.map(partial(decode_in_worker, pool), map(generate_png, widths))
        assert [image.size[0] for image in images] == widths


def test_run_task_with_decoder_crash_loses_only_that_image(pool, monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os\n"
        "from PIL.Image import Image\n"
        "reduce = Image.reduce\n"
        "Image.reduce = lambda image, *arguments: os._exit(139) if image.width == 33 else reduce(image, *arguments)"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with ThreadPoolExecutor(8) as executor:
        futures = {width: executor.submit(decode_in_worker, pool, generate_png(width)) for width in range(20, 60)}
    assert futures.pop(33).exception().reason == SkipReason.PARSER_FAILED
    assert all(future.result().size == (width, 10) for width, future in futures.items())


def test_run_task_with_broken_interpreter_raises_job_error(pool, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/bin/false")
    with pytest.raises(EsAcgError, match="cannot start a worker") as error:
        pool.run_task(int)
    assert not isinstance(error.value, ItemError)


def test_worker_cpus_sets_affinity_of_workers_only():
    allowed_cpus = os.sched_getaffinity(0)
    worker_cpus = {max(allowed_cpus)}
    with closing(ProcessPool(worker_cpus=worker_cpus)) as pool:
        assert pool.run_task(os.sched_getaffinity, 0) == worker_cpus
    assert os.sched_getaffinity(0) == allowed_cpus


def test_worker_parses_and_decodes_without_importing_numpy(pool):
    pool.run_task(parse_page, b"<p>", "http://site.test/")
    decode_in_worker(pool, generate_png(20))
    assert not pool.run_task(eval, "'numpy' in __import__('sys').modules")


def test_worker_of_script_without_main_guard_exits_when_parent_is_killed(tmp_path):
    script_path = tmp_path / "script.py"
    script_path.write_text(UNGUARDED_SCRIPT)
    with subprocess.Popen([sys.executable, script_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        worker_pid = int(parent.stdout.readline())
        assert is_running(worker_pid)
        parent.kill()
    wait_until(lambda: not is_running(worker_pid))
