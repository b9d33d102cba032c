"""Decoding an image file to upright RGB within a memory budget, and creating its thumbnail."""

import ctypes
import io
import math
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from PIL import ExifTags, Image, JpegImagePlugin, WebPImagePlugin  # noqa: F401  The plugins encode the thumbnails.

from es_acg.errors import ItemError, SkipReason
from es_acg.images import color
from es_acg.images.formats import open_image

THUMBNAIL_MAX_SIDE_PIXELS = 192
THUMBNAIL_MAX_BYTES = 8000

# The memory that all threads together may use for decoding. It is reserved in blocks.
_BUDGET_BLOCK_BYTES = 32_000_000
_BUDGET_BLOCK_COUNT = 16
DECODE_BUDGET_BYTES = _BUDGET_BLOCK_BYTES * _BUDGET_BLOCK_COUNT

# No side is downscaled below these lengths, because aliasing would change the embedding. A JPEG decoder's DCT scaling
# aliases less than a box filter.
_MIN_DCT_SCALED_SIDE_PIXELS = 512
_MIN_BOX_FILTERED_SIDE_PIXELS = 672
# A side that is a multiple of this length is downscaled on its own, even if the other side is too short for that.
_LONG_SIDE_PIXELS = 16 * _MIN_BOX_FILTERED_SIDE_PIXELS
# The size of the horizontal strips in which a large image is converted.
_STRIP_PIXELS = 2_000_000

_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

_free_blocks = threading.Semaphore(_BUDGET_BLOCK_COUNT)
_reservation_lock = threading.Lock()
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


class MemoryLimitError(ItemError):
    """Decoding an image would take more memory than the caller allows."""


def decode_image(data: bytes, max_memory_bytes: float = math.inf) -> Image.Image:
    """Decode the first frame of the image file in `data`, upright, in sRGB, and composited on white.

    A large image is downscaled. The result's `info` has the original's upright `size`, and its `format`.

    Raises:
        ItemError: `data` is not a readable image.
        MemoryLimitError: Decoding would take more than `max_memory_bytes`.
    """
    with open_image(io.BytesIO(data)) as source:
        width, height = source.size
        draft = source.draft(None, (min(width, _MIN_DCT_SCALED_SIDE_PIXELS), min(height, _MIN_DCT_SCALED_SIDE_PIXELS)))
        memory_bytes = _estimate_memory(source, width * height)
        if memory_bytes > max_memory_bytes:
            raise MemoryLimitError(SkipReason.TOO_MANY_PIXELS, f"max_memory_bytes={max_memory_bytes} is too small")
        with _reserve_memory(memory_bytes), closing(source):
            source.load()
            orientation = _read_orientation(source)
            icc_profile = source.info.get("icc_profile")
            image = _downscale_image(source, draft[1][2:] if draft else source.size)
        image = color.convert_to_srgb(image, icc_profile)
    if orientation in _TRANSPOSE_BY_ORIENTATION:
        image = image.transpose(_TRANSPOSE_BY_ORIENTATION[orientation])
    image.info = {"size": (height, width) if orientation >= 5 else (width, height), "format": source.format}
    return image


def create_thumbnail(image: Image.Image) -> bytes:
    """Encode the decoded `image` within `THUMBNAIL_MAX_SIDE_PIXELS` and `THUMBNAIL_MAX_BYTES`.

    A JPEG gets a JPEG thumbnail, which takes a quarter of the time. Any other format may hold a drawing, whose edges
    need WebP. The two initial qualities give equal fidelity.
    """
    image_format, initial_quality = ("JPEG", 65) if image.info.get("format") == "JPEG" else ("WEBP", 60)
    width, height = image.info.get("size", image.size)
    scale = min(1, THUMBNAIL_MAX_SIDE_PIXELS / max(width, height))
    size = max(1, round(width * scale)), max(1, round(height * scale))
    thumbnail = image.resize(size, Image.Resampling.BILINEAR, reducing_gap=1)
    for quality in (initial_quality, 25, 5):
        stream = io.BytesIO()
        thumbnail.save(stream, image_format, quality=quality, method=0, optimize=True)
        if stream.tell() <= THUMBNAIL_MAX_BYTES:
            return stream.getvalue()
    # Only noise is too large at the lowest quality.
    thumbnail.info = {}
    return create_thumbnail(thumbnail.resize((math.ceil(size[0] * 0.7), math.ceil(size[1] * 0.7))))


def _estimate_memory(image: Image.Image, original_pixel_count: int) -> int:
    """Return the bytes that decoding `image` takes."""
    if image.info.get("progressive"):  # The decoder buffers all coefficients of a progressive JPEG, at any scale.
        return 6 * original_pixel_count
    return image.width * image.height * (16 if image.format in ("WEBP", "AVIF", "HEIF") else 4)


@contextmanager
def _reserve_memory(byte_count: int) -> Iterator[None]:
    """Wait until `byte_count` fits in the budget. Less than a block never waits. More than the budget runs alone."""
    required_blocks = min(_BUDGET_BLOCK_COUNT, byte_count // _BUDGET_BLOCK_BYTES)
    acquired_blocks = 0
    try:
        if required_blocks:
            with _reservation_lock:
                while acquired_blocks < required_blocks:
                    _free_blocks.acquire()
                    acquired_blocks += 1
        yield
    finally:
        if acquired_blocks > 2 and _malloc_trim:
            # glibc keeps freed memory in the arena of the thread that used it, so each would retain a panorama's.
            _malloc_trim(0)
        if acquired_blocks:
            _free_blocks.release(acquired_blocks)


def _read_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation that remains to be applied to `image`. Corrupt EXIF data is ignored."""
    with suppress(Exception):
        orientation = image.getexif().get(ExifTags.Base.Orientation)
        if orientation in _TRANSPOSE_BY_ORIENTATION and image.format != "TIFF":  # Pillow rotates a TIFF on loading.
            return int(orientation)
    return 1


def _downscale_image(source: Image.Image, source_extent: tuple[float, float]) -> Image.Image:
    """Downscale the loaded `source`. `source_extent` is its exact size, which DCT scaling has rounded up."""
    common_factor = max(1, min(source.size) // _MIN_BOX_FILTERED_SIDE_PIXELS)
    x_factor, y_factor = (max(common_factor, side // _LONG_SIDE_PIXELS) for side in source.size)
    image = _flatten_and_reduce(source, x_factor, y_factor)
    extent = source_extent[0] / x_factor, source_extent[1] / y_factor
    if extent == image.size:
        return image
    # The last row or column covers a fraction of a pixel. Keeping it shifts the others enough to change the embedding.
    return image.resize((int(extent[0]), int(extent[1])), Image.Resampling.BICUBIC, box=(0, 0, *extent))


def _flatten_and_reduce(source: Image.Image, x_factor: int, y_factor: int) -> Image.Image:
    """Flatten `source` and box-filter it by integer factors, strip by strip to avoid a second full-size copy."""
    factors = x_factor, y_factor
    if source.mode in ("L", "RGB") and not source.has_transparency_data:
        return source.reduce(factors)
    strip_height = y_factor * max(1, _STRIP_PIXELS // (source.width * y_factor))
    boxes = [
        (0, top, source.width, min(top + strip_height, source.height)) for top in range(0, source.height, strip_height)
    ]
    white_level = 255.0
    if color.is_high_bit_depth(source):
        max_value = max(float(color.convert_to_floats(source.crop(box)).max()) for box in boxes)
        white_level = color.infer_white_level(max_value)
    if len(boxes) == 1:
        return color.flatten_image(source, white_level).reduce(factors)
    strips = [color.flatten_image(source.crop(box), white_level).reduce(factors) for box in boxes]
    image = Image.new(strips[0].mode, (strips[0].width, sum(strip.height for strip in strips)))
    for strip_index, strip in enumerate(strips):
        image.paste(strip, (0, strip_index * strip_height // y_factor))
    return image
