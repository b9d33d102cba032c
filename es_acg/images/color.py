"""Conversion of any pixel format to 8-bit sRGB on a white background."""

import io
from functools import lru_cache
from itertools import chain, product

from PIL import Image, ImageCms
lazy import numpy as np  # Few images need it, and it would double the startup time of a worker process.

lazy from es_acg.linalg import Matrix

# Floating-point images end at 1. Scanners and microscopes store 8 or 12 bits in 16.
_WHITE_LEVELS = (1, 255, 4095, 65535)
# The RGB pixels on which a color profile is compared with sRGB.
_PROBE_PIXELS = bytes(chain.from_iterable(product((40, 128, 215), repeat=3)))


def is_high_bit_depth(image: Image.Image) -> bool:
    """Return whether `image` is grayscale with more than 8 bits, which Pillow's conversion would clip to white."""
    return image.mode.startswith(("I", "F"))


def infer_white_level(max_value: float) -> float:
    """Return the pixel value that represents white in an image whose brightest pixel is `max_value`."""
    return next((white_level for white_level in _WHITE_LEVELS if max_value <= white_level * 1.1), max_value)


def convert_to_floats(image: Image.Image) -> Matrix:
    """Return the pixels of the grayscale `image`, with 0 for each one that is not finite."""
    return np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)


def flatten_image(image: Image.Image, white_level: float) -> Image.Image:
    """Convert `image` to opaque L, RGB or CMYK, whose pixels can be averaged. `white_level` scales a high bit depth."""
    if is_high_bit_depth(image):
        pixels = convert_to_floats(image)
        if "transparency" in image.info:
            pixels[pixels == image.info["transparency"]] = white_level
        with np.errstate(over="ignore"):  # Float images mark missing data with values such as -3.4e38.
            return Image.fromarray((pixels * (255 / white_level)).round().clip(0, 255).astype("uint8"))
    if image.has_transparency_data:
        foreground = image if image.mode == "RGBA" else image.convert("RGBA")
        background = Image.new("RGB", image.size, "white")
        background.paste(foreground, mask=foreground)
        return background
    if image.mode in ("L", "RGB", "CMYK"):
        return image
    return image.convert("L" if image.mode == "1" else "RGB")


def convert_to_srgb(image: Image.Image, icc_profile: object) -> Image.Image:
    """Convert the flattened `image` to RGB, through its embedded `icc_profile` if that is usable."""
    if image.mode != "L" and isinstance(icc_profile, bytes):
        transform = _build_transform(icc_profile, image.mode)
        if transform:
            return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


@lru_cache(maxsize=8)
def _build_transform(icc_profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the transform to sRGB, or None if `icc_profile` is corrupt, not for `mode`, or equivalent to sRGB."""
    try:
        transform = ImageCms.buildTransform(io.BytesIO(icc_profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    if mode == "RGB":
        transformed = transform.apply(Image.frombytes(mode, (len(_PROBE_PIXELS) // 3, 1), _PROBE_PIXELS)).tobytes()
        if all(abs(after - before) <= 3 for after, before in zip(transformed, _PROBE_PIXELS, strict=True)):
            return None
    return transform
