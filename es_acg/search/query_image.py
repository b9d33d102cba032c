"""Reading and decoding the image that a request searches by, within limits."""

import io
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

lazy from PIL.Image import Image

from es_acg.errors import InvalidRequestError, ItemError
from es_acg.utils.serialization import decode_base64
lazy from es_acg.images.decoding import MemoryLimitError, decode_image
lazy from es_acg.images.formats import open_image
lazy from es_acg.images.loader import read_image_bytes

# A path, an http or https URL, or the bytes of an image file.
type ImageSource = str | os.PathLike[str] | bytes

# The limit on a file in the clause. As base64, it fits in the body of a search.
MAX_QUERY_IMAGE_BYTES = 7 * 2**20
# The limit on a file that a Python caller passes.
MAX_LOCAL_IMAGE_BYTES = 100 * 2**20
MAX_QUERY_IMAGE_PIXELS = 64_000_000
# Enough for `MAX_QUERY_IMAGE_PIXELS` in most formats, and for 25 megapixels of WebP, AVIF or HEIC.
_MAX_DECODE_MEMORY_BYTES = 400_000_000


def read_query_image(source: ImageSource) -> bytes:
    """Return the file at `source`, which must be the local user's own argument, and never a part of a request.

    Raises:
        InvalidRequestError: The file cannot be read, or is too large.
    """
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if not isinstance(source, str | os.PathLike):
        raise InvalidRequestError(f"image must be a path, a URL or bytes, not {type(source).__name__}.")
    file_size = 0
    with suppress(OSError, ValueError):
        file_size = Path(source).stat().st_size
    _check_file_size(file_size, MAX_LOCAL_IMAGE_BYTES)
    try:
        return read_image_bytes(os.fspath(source))
    except ItemError as error:
        raise InvalidRequestError(f"[image] cannot be read ({error}). Check its path or URL.") from None


def parse_query_image(value: Any) -> bytes:
    """Return the file in `value`, the clause's `image`. It is base64, or the result of `read_query_image`.

    Raises:
        InvalidRequestError: `value` is neither, or the file is too large.
    """
    if isinstance(value, bytes):
        _check_file_size(len(value), MAX_LOCAL_IMAGE_BYTES)
        return value
    try:
        data = decode_base64(value.replace("\n", "").replace("\r", ""))
    except AttributeError, ValueError:
        raise InvalidRequestError(
            "[image] must be an image file as base64, without a `data:` prefix. It cannot be a URL or a path."
        ) from None
    _check_file_size(len(data), MAX_QUERY_IMAGE_BYTES)
    return data


def decode_query_image(data: bytes) -> Image:
    """Decode the image file in `data`, as indexing does.

    Raises:
        InvalidRequestError: `data` is not a readable image, or has too many pixels.
    """
    try:
        with open_image(io.BytesIO(data)) as header:
            width, height = header.size
        if width * height <= MAX_QUERY_IMAGE_PIXELS:
            with suppress(MemoryLimitError):
                return decode_image(data, _MAX_DECODE_MEMORY_BYTES)
    except ItemError as error:
        raise InvalidRequestError(f"[image] cannot be decoded ({error}). Use another image file.") from None
    raise InvalidRequestError(
        f"[image] is too large: it has {width} x {height} pixels, and the limit is {MAX_QUERY_IMAGE_PIXELS // 10**6} "
        "megapixels, or 25 for WebP, AVIF and HEIC. Downscale it."
    )


def _check_file_size(byte_count: int, max_bytes: int) -> None:
    if byte_count > max_bytes:
        raise InvalidRequestError(
            f"[image] is too large: it has {byte_count:,} bytes, and the limit is {max_bytes // 2**20} MiB. "
            "Downscale it."
        )
