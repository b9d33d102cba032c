"""A reader for the image files in a directory tree."""

import logging
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import override

from es_acg.document import Document
from es_acg.errors import InvalidInputError, ItemError, SkipReason
from es_acg.images.formats import IMAGE_SUFFIXES
from es_acg.sources.files import RowReader, build_read_error, format_path
from es_acg.sources.image_text import SIDECAR_SUFFIXES, ImageEntry, build_image_document
from es_acg.sources.validation import InvalidRow

# Lowercase names of thumbnail caches, recycle bins and system directories.
_EXCLUDED_DIRECTORIES = frozenset(
    {"thumbnails", "thumbs", "_thumbs", "@eadir", "@__thumb", "__macosx"}
    | {"$recycle.bin", "#recycle", "@recycle", "#snapshot", "system volume information", "lost+found"}
)
# Image formats that are not decoded. Their files are counted in a warning.
_UNSUPPORTED_SUFFIXES = frozenset(
    {".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".rw2", ".eps", ".jp2", ".jxl", ".psd", ".svg"}
)

logger = logging.getLogger(__name__)


class DirectoryReader(RowReader):
    """Reads the images in a directory tree, depth first and in name order.

    Args:
        root: The directory, with symbolic links resolved.
        file_name: If set, only this image in `root` is read.
    """

    def __init__(self, root: Path, file_name: str | None = None) -> None:
        self._root = root
        self._file_name = file_name
        self._row_count: int | None = None
        # The mount point of an unmounted drive is an empty directory. `prune` must not delete its documents.
        if next(self._walk_tree(Counter()), None) is None:
            raise InvalidInputError(
                f"{format_path(root)} contains no JPEG, PNG, WebP, GIF, AVIF, HEIC, TIFF or BMP file. Check the path."
            )

    @override
    def count_rows(self) -> int:
        if self._row_count is None:
            self._row_count = sum(1 for _ in self._walk_tree(Counter()))
        return self._row_count

    @override
    def read_rows(self) -> Iterator[Document | InvalidRow]:
        unsupported_counts: Counter[str] = Counter()
        for entry in self._walk_tree(unsupported_counts):
            yield entry if isinstance(entry, InvalidRow) else build_image_document(entry, self._root)
        if unsupported_counts:
            summary = ", ".join(f"{count:,} {suffix}" for suffix, count in unsupported_counts.most_common())
            logger.warning("Ignored images in unsupported formats: %s.", summary)

    def _walk_tree(self, unsupported_counts: Counter[str]) -> Iterator[ImageEntry | InvalidRow]:
        """Yield each image file, and count the files of unsupported formats by suffix in `unsupported_counts`."""
        try:
            entries, sidecar_names = _list_directory(self._root)
        except OSError as error:
            raise build_read_error(self._root, error) from None
        if self._file_name:
            yield ImageEntry(self._file_name, sidecar_names)
            return
        visited_directories: set[Path] = set()
        stack = [("", entries, sidecar_names)]
        while stack:
            prefix, entries, sidecar_names = stack[-1]
            entry = next(entries, None)
            if entry is None:
                stack.pop()
                continue
            relative_path = prefix + entry.name
            suffix = Path(entry.name).suffix.lower()
            try:
                if entry.is_dir():
                    if self._visit_directory(entry, visited_directories):
                        stack.append((relative_path + "/", *_list_directory(self._root / relative_path)))
                elif suffix in IMAGE_SUFFIXES and entry.is_file():
                    yield ImageEntry(relative_path, sidecar_names)
                elif suffix in _UNSUPPORTED_SUFFIXES:
                    unsupported_counts[suffix] += 1
                elif entry.is_symlink() and (suffix in IMAGE_SUFFIXES or not suffix):
                    entry.stat()  # Raises for a dangling link, such as one to an unmounted drive.
            except OSError as error:
                reason = SkipReason.UNREADABLE_FILE if suffix in IMAGE_SUFFIXES else SkipReason.UNREADABLE_DIRECTORY
                yield InvalidRow(format_path(relative_path), ItemError(reason, error.strerror or ""))

    def _visit_directory(self, entry: os.DirEntry[str], visited_directories: set[Path]) -> bool:
        """Return whether to descend into `entry`, and if so add it to `visited_directories`.

        A symbolic link is followed, unless its target is inside the root, is an ancestor of it, or was visited.
        """
        target = Path(entry.path).resolve()
        is_cycle = entry.is_symlink() and (target.is_relative_to(self._root) or self._root.is_relative_to(target))
        if entry.name.lower() in _EXCLUDED_DIRECTORIES or is_cycle or target in visited_directories:
            return False
        visited_directories.add(target)
        return True


def _list_directory(directory: Path) -> tuple[Iterator[os.DirEntry[str]], dict[str, str]]:
    """Return the non-hidden entries of `directory` in name order, and its sidecar file names by lowercase name."""
    with os.scandir(directory) as scan:
        entries = sorted((entry for entry in scan if not entry.name.startswith(".")), key=lambda entry: entry.name)
    names = (entry.name for entry in entries)
    return iter(entries), {name.lower(): name for name in names if name.lower().endswith(SIDECAR_SUFFIXES)}
