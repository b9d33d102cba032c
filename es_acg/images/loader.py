"""Reading an image file's bytes from a path or a URL."""

import os
import stat
from pathlib import Path
from urllib.parse import unquote, urlsplit
lazy from urllib.request import url2pathname

from es_acg.errors import InvalidInputError, ItemError, SkipReason, format_exception
from es_acg.net.urls import get_origin, is_url, normalize_url
lazy from es_acg.net.client import HttpClient, download_url

MAX_FILE_BYTES = 1000 * 2**20


def read_image_bytes(location: str) -> bytes:
    """Return the bytes at `location`, a path or a URL that the user supplied and that is therefore trusted.

    Raises:
        ItemError: The file or URL cannot be read, or is too large.
    """
    if is_url(location):
        return download_url(location)
    path = Path(location)
    try:
        file_status = path.stat()
        if not stat.S_ISREG(file_status.st_mode):
            raise ItemError(SkipReason.NOT_A_FILE, location)
        if file_status.st_size > MAX_FILE_BYTES:
            raise ItemError(SkipReason.FILE_TOO_LARGE, f"over {MAX_FILE_BYTES // 2**20} MiB")
        return path.read_bytes()
    except FileNotFoundError:
        raise ItemError(SkipReason.FILE_NOT_FOUND, location) from None
    except (OSError, ValueError) as error:
        raise ItemError(SkipReason.UNREADABLE_FILE, format_exception(error)) from None


class ImageLoader:
    """Reads images from untrusted locations, so that a document's author gains no access to files or private hosts.

    A location must be under `image_base`, or on the public internet.

    Args:
        image_base: The directory or URL that relative locations are resolved against.
        engine_url: Without `image_base`, the other ports of this host are trusted, because the user has named it.

    Raises:
        InvalidInputError: `image_base` is neither a directory nor an http or https URL without a query.
    """

    def __init__(self, image_base: str | None, engine_url: str | None = None) -> None:
        self._base_directory: Path | None = None
        self._base_url: str | None = None
        self._base_client = self._external_client = HttpClient([])
        if not image_base:
            engine_url = normalize_url(engine_url or "")
            if engine_url:
                engine_origin = get_origin(engine_url)
                self._external_client = HttpClient([engine_url], origin_filter=lambda origin: origin != engine_origin)
        elif _is_remote(image_base):
            base_url = normalize_url(image_base)
            if not base_url or "?" in base_url:
                # The value is omitted, because it may contain credentials.
                raise InvalidInputError(
                    "image_base (--image-base) must be a directory, or an http or https URL without a query."
                )
            self._base_url = base_url.removesuffix("/") + "/"
            self._base_client = HttpClient([image_base], origin_filter=lambda origin: origin == get_origin(base_url))
        else:
            self._base_directory = Path(_convert_file_url(image_base)).expanduser().resolve()
            if not self._base_directory.is_dir():
                raise InvalidInputError(
                    f"{self._base_directory} is not a directory. "
                    "Set image_base (--image-base) to the directory or URL of the images."
                )

    @property
    def base(self) -> str | None:
        """The absolute form of `image_base`. It has no credentials, so the index may record it."""
        return str(self._base_directory) if self._base_directory else self._base_url

    def get_file_signature(self, location: str) -> str:
        """Return the size and modification time of the file at `location`, which change when it is replaced.

        The result is empty for a URL, and `unread` for an inaccessible file. It is hashed into stored fingerprints.
        """
        try:
            path = self._resolve_path(location)
            if path is None:
                return ""
            file_status = path.stat()
        except ItemError, OSError:
            return "unread"
        return f"{file_status.st_size:x}-{int(file_status.st_mtime * 1000):x}"

    def read_image(self, location: str) -> bytes:
        """Return the bytes at `location`.

        Raises:
            ItemError: `location` is not permitted, or cannot be read.
        """
        if path := self._resolve_path(location):
            return read_image_bytes(str(path))
        url = self._resolve_url(location)
        has_parent_segment = ".." in unquote(url).replace("\\", "/").split("/")
        is_under_base = self._base_url and url.startswith(self._base_url) and not has_parent_segment
        try:
            return download_url(url, self._base_client if is_under_base else self._external_client)
        except ItemError as error:
            if error.reason == SkipReason.PRIVATE_ADDRESS:
                remedy = "to read images from a private host, set image_base (--image-base) to its URL"
                raise ItemError(error.reason, remedy) from None
            raise

    def _resolve_path(self, location: str) -> Path | None:
        """Return the file that `location` names under the base directory, or None if it is to be read as a URL."""
        if self._base_directory is None or _is_remote(location):
            return None
        try:
            file_name = _convert_file_url(location).replace("\\", "/")
            # A web site's `/media/a.jpg` is relative to the base, not to the root of the file system.
            for candidate in (file_name, file_name.lstrip("/")):
                path = Path(os.path.realpath(self._base_directory / candidate))
                if path.is_relative_to(self._base_directory):
                    return path
        except ValueError:
            raise ItemError(SkipReason.INVALID_URL, "not a valid file name") from None
        raise ItemError(SkipReason.OUTSIDE_IMAGE_BASE, location[:200])

    def _resolve_url(self, location: str) -> str:
        if location.startswith("//"):
            url = normalize_url(location, self._base_url or "https:")
        elif is_url(location):
            url = normalize_url(location)
        elif self._base_url:
            if not location.startswith(urlsplit(self._base_url).path):
                location = f"./{location.lstrip('/')}"
            url = normalize_url(location, self._base_url)
        else:
            remedy = "set image_base (--image-base) to the directory or URL that it is relative to"
            raise ItemError(SkipReason.RELATIVE_URL, remedy)
        if not url:
            raise ItemError(SkipReason.INVALID_URL, "not a valid http or https URL")
        return url


def _is_remote(location: str) -> bool:
    return is_url(location) and not location.startswith("file:")


def _convert_file_url(location: str) -> str:
    """Return the path of a `file:` URL, or any other `location` unchanged."""
    return url2pathname(urlsplit(location).path) if location.startswith("file:") else location
