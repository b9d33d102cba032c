"""`es-acg serve` in a subprocess."""

import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Service:
    url: str
    process: subprocess.Popen
    log_path: Path


@contextmanager
def run_service(target, *options, env=None):
    with tempfile.TemporaryDirectory() as directory, (log_path := Path(directory, "log")).open("w") as stream:
        command = [sys.executable, "-m", "es_acg", "serve", "--index", str(target), "--port", "0", *map(str, options)]
        process = subprocess.Popen(command, stderr=stream, env={**os.environ, **(env or {})})
        try:
            while not (match := re.search(r"Serving on (\S+)\n", log_path.read_text())):
                assert process.poll() is None, log_path.read_text()
                time.sleep(0.05)
            yield Service(match[1], process, log_path)
        finally:
            process.terminate()
            process.wait(40)
        assert "Traceback" not in log_path.read_text(), log_path.read_text()
