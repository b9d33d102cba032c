"""Image decoding, thumbnail creation and row reading, each against a baseline without es-acg."""

import csv
import io
import json
import tempfile
import timeit
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from benchmarks import describe_cpu, get_data_directory, read_rows
from es_acg.images.decoding import create_thumbnail, decode_image
from es_acg.sources.csv_file import write_csv
from es_acg.sources.reader import read_documents

TILE_PIXELS = 128


def generate_photo(size, seed):
    """Return a JPEG of a real photo enlarged to `size`, blended with a mosaic of others that adds fine detail."""
    generator = np.random.default_rng(seed)
    tile_paths = sorted((get_data_directory() / "flickr/images").glob("0[0-3]/*.jpg"))
    if seed % 4:
        background = Image.open(generator.choice(tile_paths))
    else:
        background = Image.open(get_data_directory() / "exif/Landscape_1.jpg").crop((seed * 8, seed * 4, 1800, 1200))
    tiles = [Image.open(path) for path in generator.choice(tile_paths, 64)]
    mosaic = Image.new("RGB", size)
    for x in range(0, size[0], TILE_PIXELS):
        for y in range(0, size[1], TILE_PIXELS):
            mosaic.paste(tiles[generator.integers(len(tiles))], (x, y))
    stream = io.BytesIO()
    Image.blend(background.convert("RGB").resize(size), mosaic, 0.1).save(stream, "JPEG", quality=92)
    return stream.getvalue()


def decode_with_pillow(image_bytes):
    return ImageOps.exif_transpose(Image.open(io.BytesIO(image_bytes))).convert("RGB")


def decode_and_resize(decode, image_bytes):
    return decode(image_bytes).resize((224, 224), Image.Resampling.BICUBIC)


def create_thumbnail_with_pillow(image):
    ImageOps.contain(image, (192, 192)).save(io.BytesIO(), "JPEG", quality=65, optimize=True)


def count_documents(path):
    return sum(1 for _ in read_documents(path))


def count_rows_without_validation(path):
    with path.open(encoding="utf-8", newline="") as stream:
        return sum(1 for _ in (csv.DictReader(stream) if path.suffix == ".csv" else map(json.loads, stream)))


def measure_best_ms(function, repeat_count):
    return 1000 * min(timeit.repeat(function, "gc.enable()", repeat=repeat_count, number=1))


def print_comparison(label, function, baseline_function, repeat_count):
    duration_ms = measure_best_ms(function, repeat_count)
    baseline_ms = measure_best_ms(baseline_function, repeat_count)
    print(f"{label:<46} {duration_ms:9.1f} ms   baseline {baseline_ms:9.1f} ms   {baseline_ms / duration_ms:5.2f}x")


def benchmark_images(sizes=((640, 480), (1920, 1280), (4032, 3024), (8064, 6048))):
    for width, height in sizes:
        image_bytes = generate_photo((width, height), 0)
        print_comparison(
            f"JPEG {width} x {height} ({len(image_bytes) / 1e6:.1f} MB) to 224 x 224",
            partial(decode_and_resize, decode_image, image_bytes),
            partial(decode_and_resize, decode_with_pillow, image_bytes),
            repeat_count=3,
        )
        if width in (640, 4032):
            image = decode_image(image_bytes)
            print_comparison(
                "  thumbnail",
                partial(create_thumbnail, image),
                partial(create_thumbnail_with_pillow, image),
                repeat_count=20,
            )


def benchmark_rows(directory, row_counts=(10_000, 100_000)):
    sample_rows = [row | {"price": 9.5} for row in read_rows("flickr/images.jsonl")]
    for row_count in row_counts:
        rows = (sample_rows * 8)[:row_count]
        (directory / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        with (directory / "rows.csv").open("w", encoding="utf-8", newline="") as stream:
            write_csv(rows.__iter__, stream)
        for path in (directory / "rows.jsonl", directory / "rows.csv"):
            print_comparison(
                f"{row_count:,} rows of {path.suffix} (baseline: parse only)",
                partial(count_documents, path),
                partial(count_rows_without_validation, path),
                repeat_count=1,
            )


if __name__ == "__main__":
    print(describe_cpu())
    benchmark_images()
    with tempfile.TemporaryDirectory() as temporary_directory:
        benchmark_rows(Path(temporary_directory))
