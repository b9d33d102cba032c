"""Atomic creation of files and directories."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def create_atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a new file or directory, and rename it to `path` if the block succeeds.

    The temporary name is fixed, so that a later call removes what a killed process left. Concurrent calls for one
    `path` need a lock.
    """
    temporary_path = path.with_name(f".{path.name}.partial")
    _remove_path(temporary_path)
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        _remove_path(temporary_path)


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Open a binary file for writing, which replaces `path` only if the block succeeds."""
    with create_atomic(path) as temporary_path, temporary_path.open("wb") as stream:
        yield stream


def _remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
