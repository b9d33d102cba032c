"""The supported image formats, and opening a file without decoding its pixels."""

import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module
from types import SimpleNamespace
from typing import IO, Any

from PIL import Image, ImageFile

from es_acg.errors import ItemError, SkipReason, format_exception

MAX_PIXELS = 250_000_000

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".apng", ".gif", ".webp", ".bmp", ".tif", ".tiff"}
    | {".avif", ".heic", ".heif", ".hif"}
)

# The file signature, module and class of each decoder. `Image.open` would try every registered decoder. This allowlist
# keeps crawled bytes away from formats such as EPS, which runs Ghostscript, and registers no HEIF opener in Pillow.
_DECODERS = [
    (rb"\xff\xd8\xff", "PIL.JpegImagePlugin", "JpegImageFile"),
    (rb"\x89PNG", "PIL.PngImagePlugin", "PngImageFile"),
    (rb"RIFF....WEBP", "PIL.WebPImagePlugin", "WebPImageFile"),
    (rb"GIF8[79]a", "PIL.GifImagePlugin", "GifImageFile"),
    (rb"II[*+]\0|MM\0[*+]", "PIL.TiffImagePlugin", "TiffImageFile"),
    (rb"BM.{13}\0\0\0", "PIL.BmpImagePlugin", "BmpImageFile"),
    (rb"....ftyp(....){0,8}avi[fs]", "PIL.AvifImagePlugin", "AvifImageFile"),
    (rb"....ftyp(he[iv][cxms]|m[is]f1)", "pillow_heif", "HeifImageFile"),
]


@contextmanager
def open_image(stream: IO[bytes]) -> Iterator[ImageFile.ImageFile]:
    """Read the header of the image in `stream`, and yield the image.

    Raises:
        ItemError: The format is unsupported, the image has more than `MAX_PIXELS`, or the block raised an exception.
    """
    decoder_type = _select_decoder(stream.read(64))
    stream.seek(0)
    try:
        # Unless warnings are context-aware, a filter would affect all threads, and is left to the entry point.
        with warnings.catch_warnings(action="ignore") if sys.flags.context_aware_warnings else nullcontext():
            image = decoder_type(stream)
            if image.width * image.height > MAX_PIXELS:
                raise ItemError(SkipReason.TOO_MANY_PIXELS, f"{image.width} x {image.height} is over {MAX_PIXELS:,}")
            if image.format == "AVIF":
                _increase_avif_size_limit(image)
            yield image
    except ItemError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning, MemoryError) as error:
        raise ItemError(SkipReason.TOO_MANY_PIXELS, format_exception(error)) from error
    except Exception as error:  # Decoders raise a dozen exception types for corrupt data.
        raise ItemError(SkipReason.DAMAGED_IMAGE, format_exception(error)) from error


def _select_decoder(header: bytes) -> type[ImageFile.ImageFile]:
    if not header:
        raise ItemError(SkipReason.EMPTY_FILE)
    for signature, module_name, class_name in _DECODERS:
        if re.match(signature, header, re.DOTALL):
            decoder_type: type[ImageFile.ImageFile] = getattr(import_module(module_name), class_name)
            return decoder_type
    raise ItemError(SkipReason.NOT_AN_IMAGE, "expected JPEG, PNG, WebP, GIF, AVIF, HEIC, TIFF or BMP")


def _increase_avif_size_limit(image: Any) -> None:
    """Let the AVIF `image` be decoded at its declared size.

    Pillow limits an AV1 frame to 45 megapixels, which is less than a phone's photo, and has only a global setting.
    """
    decoder = image._decoder
    pixel_count = image.width * image.height

    def get_frame(frame_index: int, *size_limits: int) -> Any:
        return decoder.get_frame(frame_index, *(limit and max(limit, pixel_count) for limit in size_limits))

    if pixel_count > 40_000_000:
        image._decoder = SimpleNamespace(get_frame=get_frame)
