"""Usage: kill_crawls.py URL DIRECTORY.

Crawls URL into DIRECTORY/0.db. Then crawls it into each of 1.db to 20.db, and kills that crawl after a random delay.
"""

import os
import random
import signal
import sys
import time
from pathlib import Path

import es_acg
from es_acg.jobs.crawl import job

KILL_COUNT = 20


def fork_crawl(url, index_path, kill_delay=None):
    """Crawl in a child process, which is killed after `kill_delay` seconds. Return whether it was still running."""
    pid = os.fork()
    if pid == 0:
        job.crawl(url, es_acg.open_index(index_path), delay=0, vectors=False, save_images=index_path.with_suffix(""))
        os._exit(0)
    if kill_delay is not None:
        time.sleep(kill_delay)
        os.kill(pid, signal.SIGKILL)
    _, status = os.waitpid(pid, 0)
    assert status in (0, signal.SIGKILL)
    return status == signal.SIGKILL


def main(url, directory):
    job.WRITE_BATCH_SIZE = 4  # Even a small site then has many commits.
    start_time = time.monotonic()
    fork_crawl(url, Path(directory, "0.db"))
    crawl_seconds = time.monotonic() - start_time
    generator = random.Random(9)
    for run_index in range(1, KILL_COUNT + 1):
        index_path = Path(directory, f"{run_index}.db")
        kill_delay = generator.uniform(0.1, 1) * crawl_seconds
        while not fork_crawl(url, index_path, kill_delay):
            index_path.unlink()
            kill_delay *= 0.7


if __name__ == "__main__":
    main(*sys.argv[1:])
