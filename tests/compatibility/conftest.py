import shutil
from pathlib import Path

import pytest


@pytest.fixture
def format_1(tmp_path, monkeypatch):
    """The working directory, with a copy of the files that commit ac5f151 wrote. Never regenerate those in `1/`."""
    shutil.copytree(Path(__file__).with_name("1"), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path
