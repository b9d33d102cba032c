import io
import random
import struct
import subprocess
import sys
import warnings
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, ImageOps
from PIL.ExifTags import Base

from es_acg.errors import ItemError, SkipReason
from es_acg.images.decoding import create_thumbnail, decode_image
from es_acg.utils.process import ignore_decoder_warnings

IMAGE_FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "AVIF", "HEIF", "TIFF", "BMP"]
RED, GREEN, BLUE, YELLOW, WHITE = (220, 30, 30), (30, 200, 30), (30, 30, 220), (230, 220, 40), (255, 255, 255)
CORRUPT_EXIF = b"Exif\0\0II*\0\x08\0\0\0\x05\0abc"


@pytest.fixture(autouse=True)
def strict_warning_filters():
    """Use the filters of `python -W error -m es_acg`, so that a warning which the entry point misses fails the test."""
    with warnings.catch_warnings(action="error"):
        ignore_decoder_warnings()
        yield


@pytest.fixture
def downscale_small_images(monkeypatch):
    """Lower the downscaling thresholds, because encoding large AVIF and HEIF test images takes seconds each."""
    monkeypatch.setattr("es_acg.images.decoding._MIN_DCT_SCALED_SIDE_PIXELS", 32)
    monkeypatch.setattr("es_acg.images.decoding._MIN_BOX_FILTERED_SIDE_PIXELS", 24)


def encode_image(image, image_format, **options):
    stream = io.BytesIO()
    if image_format == "HEIF":
        pillow_heif.from_pillow(image).save(stream, **options)
    else:
        image.save(stream, image_format, **options)
    return stream.getvalue()


def build_quadrant_image(size=(96, 64)):
    return Image.fromarray(np.array([[RED, GREEN], [BLUE, YELLOW]], np.uint8)).resize(size, Image.Resampling.NEAREST)


def get_quadrant_colors(image):
    return np.array([image.getpixel((image.width * x // 4, image.height * y // 4)) for y in (1, 3) for x in (1, 3)])


def is_upright(image):
    return np.allclose(get_quadrant_colors(image), [RED, GREEN, BLUE, YELLOW], atol=14)


def generate_textured_image(size):
    """Return an image with detail at every scale, like a photograph."""
    generator = np.random.default_rng(0)
    coarse, medium, fine = (
        Image.fromarray(generator.integers(0, 256, (side, side, 3), np.uint8)).resize(size) for side in (8, 90, 700)
    )
    return Image.blend(Image.blend(coarse, medium, 0.4), fine, 0.25)


def compute_model_input_difference(first_image, second_image):
    """Return the mean absolute difference of two images at the default model's input size."""
    first_pixels, second_pixels = (
        np.asarray(image.resize((224, 224), Image.Resampling.BICUBIC), float) for image in (first_image, second_image)
    )
    return np.abs(first_pixels - second_pixels).mean()


def get_skip_reason(data):
    with pytest.raises(ItemError) as raised:
        decode_image(data)
    return raised.value.reason


def build_cmyk_profile():
    """Return an ICC profile in which cyan ink prints middle gray (L* = 50), and black ink prints black."""
    identity_matrix = struct.pack(">9i", 65536, 0, 0, 0, 65536, 0, 0, 0, 65536)
    curve = bytes(range(256))
    grid = bytes([255, 128, 128, 0, 128, 128]) * 4 + bytes([128, 128, 128, 0, 128, 128]) * 4
    table = b"mft1" + bytes(4) + bytes([4, 3, 2, 0]) + identity_matrix + curve * 4 + grid + curve * 3
    header = struct.pack(">I4xI4s4s4s12x4s", 144 + len(table), 0x02100000, b"prtr", b"CMYK", b"Lab ", b"acsp")
    return header.ljust(128, b"\0") + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table


def build_png_chunk(chunk_type, body):
    return struct.pack(">I", len(body)) + chunk_type + body + struct.pack(">I", zlib.crc32(chunk_type + body))


def build_white_png(width, height, row_count=None):
    """Compress `row_count` rows one at a time, so that the test holds no large image."""
    compressor = zlib.compressobj(1)
    row = b"\0" + b"\xff" * 3 * width
    pixels = b"".join(compressor.compress(row) for _ in range(row_count or height)) + compressor.flush()
    chunks = {b"IHDR": struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0), b"IDAT": pixels, b"IEND": b""}
    return b"\x89PNG\r\n\x1a\n" + b"".join(build_png_chunk(*chunk) for chunk in chunks.items())


@pytest.mark.parametrize("image_format", IMAGE_FORMATS)
def test_decode_image_reads_every_format(image_format):
    image = decode_image(encode_image(build_quadrant_image(), image_format))
    assert (image.mode, image.size, image.info) == ("RGB", (96, 64), {"size": (96, 64), "format": image_format})
    assert is_upright(image)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF"])
@pytest.mark.usefixtures("downscale_small_images")
def test_decode_image_applies_exif_orientation_once(image_format, orientation):
    source = build_quadrant_image()
    # Every orientation except these two is its own inverse.
    source.getexif()[Base.Orientation] = {6: 8, 8: 6}.get(orientation, orientation)
    exif = Image.Exif()
    exif[Base.Orientation] = orientation
    image = decode_image(encode_image(ImageOps.exif_transpose(source), image_format, exif=exif.tobytes()))
    assert (image.size, image.info["size"]) == ((48, 32), (96, 64))
    assert is_upright(image)


def test_decode_image_of_real_photo_in_eight_orientations_gives_same_pixels(data_directory):
    expected, *images = [decode_image(path.read_bytes()) for path in sorted((data_directory / "exif").glob("*.jpg"))]
    assert len(images) == 7
    for image in images:
        assert image.info["size"] == (1800, 1200)
        assert compute_model_input_difference(image, expected) < 3


@pytest.mark.parametrize("image_format", ["PNG", "WEBP", "GIF", "AVIF", "HEIF", "TIFF"])
@pytest.mark.usefixtures("downscale_small_images")
def test_decode_image_composites_alpha_on_white(image_format):
    source = Image.new("RGBA", (64, 64), (0, 0, 0, 0))
    source.paste((*RED, 255), (0, 0, 64, 32))
    image = decode_image(encode_image(source, image_format))
    assert np.allclose(get_quadrant_colors(image), [RED, RED, WHITE, WHITE], atol=10)


@pytest.mark.parametrize(
    ("mode", "color", "options", "expected_gray"),
    [
        ("LA", (0, 128), {}, 127),
        ("P", 0, {"transparency": 0}, 255),
        ("P", 0, {"transparency": b"\x80"}, 127),
        ("RGB", (1, 2, 3), {"transparency": (1, 2, 3)}, 255),
        ("L", 9, {"transparency": 9}, 255),
        ("I;16", 9000, {"transparency": 9000}, 255),
        ("1", 1, {}, 255),
    ],
)
def test_decode_image_composites_every_png_transparency_type_on_white(mode, color, options, expected_gray):
    image = decode_image(encode_image(Image.new(mode, (8, 8), color), "PNG", **options))
    assert image.getpixel((4, 4)) == (expected_gray,) * 3


@pytest.mark.parametrize(
    ("image_format", "dtype", "white_level"),
    [
        ("PNG", "<u2", 65535),
        ("TIFF", "<u2", 65535),
        ("TIFF", ">u2", 65535),
        ("TIFF", "<u2", 4095),
        ("TIFF", "<i4", 65535),
        ("TIFF", "<f4", 1),
    ],
)
def test_decode_image_scales_high_bit_depth_without_clipping(image_format, dtype, white_level):
    pixels = np.kron([[0, 0.25], [0.5, 0.75]], np.ones((8, 8))) * white_level
    image = decode_image(encode_image(Image.fromarray(pixels.astype(dtype)), image_format))
    assert np.allclose(get_quadrant_colors(image)[:, 0], [0, 64, 128, 191], atol=1)


def test_decode_image_maps_missing_float_values_to_black():
    pixels = np.array([[-3.4e38, np.nan], [np.inf, 1]], np.float32).repeat(8, 0).repeat(8, 1)
    image = decode_image(encode_image(Image.fromarray(pixels), "TIFF"))
    assert get_quadrant_colors(image)[:, 0].tolist() == [0, 0, 0, 255]


@pytest.mark.parametrize("image_format", ["JPEG", "TIFF"])
def test_decode_image_converts_cmyk_without_profile(image_format):
    assert is_upright(decode_image(encode_image(build_quadrant_image().convert("CMYK"), image_format)))


def test_decode_image_applies_cmyk_profile():
    pixels = np.array([[(255, 0, 0, 0), (0, 255, 0, 0)]] * 2, np.uint8).repeat(16, 0).repeat(16, 1)
    source = Image.frombytes("CMYK", (32, 32), pixels.tobytes())
    image = decode_image(encode_image(source, "JPEG", icc_profile=build_cmyk_profile()))
    assert np.allclose(get_quadrant_colors(image)[:2], [(119, 119, 119), WHITE], atol=4)


def test_decode_image_applies_only_valid_rgb_profile():
    source = build_quadrant_image()
    srgb_profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    bgr_profile = srgb_profile.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    image = decode_image(encode_image(source, "PNG", icc_profile=bgr_profile))
    assert np.allclose(get_quadrant_colors(image)[0], BLUE, atol=3)
    for icc_profile in (srgb_profile, b"corrupt", build_cmyk_profile()):
        assert np.array_equal(decode_image(encode_image(source, "PNG", icc_profile=icc_profile)), source)


@pytest.mark.parametrize("image_format", ["GIF", "PNG", "WEBP", "TIFF", "AVIF", "MPO"])
def test_decode_image_with_several_frames_returns_first(image_format):
    data = encode_image(build_quadrant_image(), image_format, save_all=True, append_images=[Image.new("RGB", (96, 64))])
    assert is_upright(decode_image(data))


@pytest.mark.parametrize(
    ("image_format", "size"), [("JPEG", (4032, 3024)), ("JPEG", (1921, 1025)), ("BMP", (2051, 1345))]
)
def test_decode_image_with_downscaling_preserves_model_input(image_format, size):
    data = encode_image(generate_textured_image(size), image_format)
    image = decode_image(data)
    assert image.info["size"] == size
    assert 512 <= min(image.size) < 2 * 672
    assert compute_model_input_difference(image, Image.open(io.BytesIO(data))) < 1.2


@pytest.mark.parametrize("image_format", ["JPEG", "PNG"])
@pytest.mark.parametrize("size", [(1, 1), (511, 3000), (1023, 1025), (1345, 1347), (30000, 20)])
def test_decode_image_keeps_each_side_within_limits(image_format, size):
    image = decode_image(encode_image(Image.new("L", size), image_format))
    for original_side, decoded_side in zip(size, image.size, strict=True):
        assert min(original_side, 512) <= decoded_side <= min(original_side, 32 * 672)


@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")
def test_decode_image_with_three_concurrent_panoramas_uses_memory_of_one():
    program = """
import re, sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from es_acg.images.decoding import decode_image
sizes = {image.info["size"] for image in ThreadPoolExecutor(3).map(decode_image, [sys.stdin.buffer.read()] * 3)}
assert sizes == {(20000, 5000)}
print(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
"""
    command = [sys.executable, "-W", "error", "-c", program]
    result = subprocess.run(command, input=build_white_png(20000, 5000), capture_output=True, check=True)
    assert int(result.stdout) < 650_000  # One panorama has 400 MB of pixels.
    assert not result.stderr


@pytest.mark.parametrize(("image_format", "options"), [("JPEG", {}), ("TIFF", {"compression": "packbits"})])
def test_decode_image_over_pillow_warning_threshold_succeeds(image_format, options):
    image = decode_image(encode_image(Image.new("L", (20000, 5000), 90), image_format, **options))
    assert (image.info["size"], image.getpixel((5, 5))) == ((20000, 5000), (90, 90, 90))


def test_decode_image_reads_48_megapixel_avif():
    assert decode_image(encode_image(Image.new("L", (8064, 6048)), "AVIF", speed=10)).info["size"] == (8064, 6048)


def test_decode_image_rejects_too_many_pixels_from_header():
    assert get_skip_reason(build_white_png(20000, 12501, row_count=1)) == SkipReason.TOO_MANY_PIXELS
    assert get_skip_reason(build_white_png(20000, 100, row_count=1)[:-30]) == SkipReason.DAMAGED_IMAGE


def test_decode_image_rejects_unsupported_data():
    assert get_skip_reason(b"") == SkipReason.EMPTY_FILE
    for data in (b"<!doctype html><title>404</title>", b"BMW is a make of car, and this is text", b"\0" * 99):
        assert get_skip_reason(data) == SkipReason.NOT_AN_IMAGE
    for image_format in ("EPS", "PCX", "PPM", "ICO", "TGA"):
        assert get_skip_reason(encode_image(build_quadrant_image(), image_format)) == SkipReason.NOT_AN_IMAGE


@pytest.mark.parametrize("image_format", IMAGE_FORMATS)
def test_decode_image_rejects_truncated_file(image_format):
    data = encode_image(generate_textured_image((96, 64)), image_format)
    assert get_skip_reason(data[: len(data) * 2 // 3]) == SkipReason.DAMAGED_IMAGE


@pytest.mark.parametrize("image_format", IMAGE_FORMATS)
def test_decode_image_with_random_corruption_succeeds_or_raises_item_error(image_format):
    generator = random.Random(1)
    original = encode_image(build_quadrant_image((32, 32)), image_format)
    for _ in range(40):
        data = bytearray(original)
        data[generator.randrange(min(len(data), 300))] = generator.randrange(256)
        try:
            assert decode_image(bytes(data)).mode == "RGB"
        except ItemError as error:
            assert error.reason in (SkipReason.NOT_AN_IMAGE, SkipReason.DAMAGED_IMAGE, SkipReason.TOO_MANY_PIXELS)
            assert not isinstance(error.__cause__, Warning)


def test_decode_image_with_corrupt_exif_succeeds():
    assert is_upright(decode_image(encode_image(build_quadrant_image(), "JPEG", exif=CORRUPT_EXIF)))


def test_decode_image_with_invalid_animation_chunk_succeeds():
    data = encode_image(build_quadrant_image(), "PNG")
    offset = data.index(b"IDAT") - 4
    assert is_upright(decode_image(data[:offset] + build_png_chunk(b"acTL", bytes(8)) + data[offset:]))


def test_decode_image_leaves_warning_filters_unchanged():
    with warnings.catch_warnings(action="default"):
        expected = list(warnings.filters)
        decode_image(encode_image(build_quadrant_image(), "PNG"))
        assert warnings.filters == expected


@pytest.mark.parametrize(
    ("context_aware_warnings", "expected"), [(0, "damaged picture: UserWarning: Corrupt EXIF"), (1, "(96, 64)")]
)
def test_decode_image_with_warnings_as_errors_needs_context_aware_warnings(context_aware_warnings, expected):
    program = """
import sys
from es_acg.errors import ItemError
from es_acg.images.decoding import decode_image
try:
    print(decode_image(sys.stdin.buffer.read()).size)
except ItemError as error:
    print(error)
"""
    command = [sys.executable, "-W", "error", "-X", f"context_aware_warnings={context_aware_warnings}", "-c", program]
    data = encode_image(build_quadrant_image(), "JPEG", exif=CORRUPT_EXIF)
    assert subprocess.check_output(command, input=data).decode().startswith(expected)


@pytest.mark.parametrize(("image_format", "expected_format"), [("JPEG", "JPEG"), ("PNG", "WEBP")])
def test_create_thumbnail_downscales_and_selects_format(image_format, expected_format):
    image = decode_image(encode_image(build_quadrant_image((1500, 1000)), image_format))
    thumbnail = Image.open(io.BytesIO(create_thumbnail(image)))
    assert (thumbnail.format, thumbnail.size) == (expected_format, (192, 128))
    assert is_upright(thumbnail)


def test_create_thumbnail_drops_all_metadata():
    exif = Image.Exif()
    exif[Base.Artist] = "private"
    data = encode_image(build_quadrant_image((150, 100)), "JPEG", exif=exif, comment="private", xmp=b"<x>private</x>")
    assert data.count(b"private") == 3
    assert b"private" not in create_thumbnail(decode_image(data))


@pytest.mark.parametrize("size", [(192, 192), (1, 1), (5000, 2), (640, 480)])
@pytest.mark.parametrize("image_format", ["JPEG", "PNG"])
def test_create_thumbnail_of_noise_stays_within_limits(size, image_format):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 2, (size[1], size[0], 3), np.uint8) * 255)
    noise.info["format"] = image_format
    thumbnail = create_thumbnail(noise)
    assert len(thumbnail) <= 8000
    assert max(Image.open(io.BytesIO(thumbnail)).size) <= min(192, max(size))
