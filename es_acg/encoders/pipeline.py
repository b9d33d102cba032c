"""The pipeline from an image file's bytes to its thumbnail and embedding: its stages, and a streaming form.

Worker processes that only create thumbnails import this module, so it must not import NumPy eagerly.
"""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from es_acg.encoders.base import ImageEncoder, ModelInput
from es_acg.errors import ItemError
from es_acg.utils.concurrency import CPU_COUNT
lazy from es_acg.images.decoding import MemoryLimitError, create_thumbnail, decode_image
lazy from es_acg.linalg import Vector

# `NamedTuple` evaluates its annotations, but not the value of an alias, which would import NumPy.
type _OptionalVector = Vector | None

# The limits on what `embed_images` reads ahead of its consumer.
MAX_PENDING_ITEMS = max(128, 4 * CPU_COUNT)
MAX_PENDING_BYTES = 256 * 2**20
# The threads for I/O, in addition to those that the model keeps busy.
_READER_THREAD_COUNT = 8

# Concurrent decoding is limited, because a decoded panorama takes hundreds of megabytes.
_decoder_slots = threading.Semaphore(min(CPU_COUNT, 8))


class ProcessedImage(NamedTuple):
    """A decoded image, reduced to what the later stages need.

    Attributes:
        size: The width and height of the original, after its EXIF orientation is applied.
        format: Pillow's name for the file format, such as `JPEG`.
        thumbnail: The encoded thumbnail.
        model_input: The input for `ImageEncoder.encode_images`, or None without an encoder.
    """

    size: tuple[int, int]
    format: str
    thumbnail: bytes
    model_input: ModelInput | None


class ImageFeatures(NamedTuple):
    """The embedding of an image, which is None without an encoder, and its encoded thumbnail."""

    vector: _OptionalVector
    thumbnail: bytes


type EmbeddingResult = ImageFeatures | ItemError | None


def process_image(
    data: bytes, encoder: ImageEncoder | None = None, max_memory_bytes: float = math.inf
) -> ProcessedImage:
    """Decode the image file in `data`, create its thumbnail, and preprocess it for `encoder`. Thread-safe.

    Raises:
        ItemError: `data` is not a readable image, or decoding it would take more than `max_memory_bytes`.
    """
    with _decoder_slots:
        image = decode_image(data, max_memory_bytes)
        thumbnail = create_thumbnail(image)
        model_input = encoder.preprocess_image(image) if encoder else None
    return ProcessedImage(image.info["size"], image.info["format"], thumbnail, model_input)


def process_image_within_budget(data: bytes, max_memory_bytes: int) -> ProcessedImage | None:
    """Process `data` without an encoder, or return None if decoding would take more than `max_memory_bytes`."""
    try:
        return process_image(data, None, max_memory_bytes)
    except MemoryLimitError:
        return None


def encode_in_parallel(model_inputs: Iterable[ModelInput], encoder: ImageEncoder) -> list[Vector]:
    """Return the embedding of each of `model_inputs`, in order, with `encoder` running on all cores."""
    with ThreadPoolExecutor(CPU_COUNT + 1, "es-acg-encode") as executor:
        return list(executor.map(lambda model_input: encoder.encode_images([model_input])[0], model_inputs))


def embed_image(data: bytes, encoder: ImageEncoder | None) -> ImageFeatures:
    """Return the thumbnail of the image file in `data`, and its embedding if there is an `encoder`.

    Raises:
        ItemError: `data` is not a readable image.
    """
    image = process_image(data, encoder)
    if encoder is None or image.model_input is None:
        return ImageFeatures(None, image.thumbnail)
    return ImageFeatures(encoder.encode_images([image.model_input])[0], image.thumbnail)


def embed_images[T](
    items: Iterable[T],
    encoder: ImageEncoder | None,
    *,
    has_image: Callable[[T], bool],
    read_image: Callable[[T], bytes],
) -> Iterator[tuple[T, EmbeddingResult]]:
    """Yield each of `items` with its features, in order, while threads read, decode and encode the following images.

    An item without an image is yielded with None, and one that cannot be read or decoded with its `ItemError`.

    Args:
        items: The items, which are consumed lazily on the calling thread.
        encoder: The encoder, which is not loaded until an item has an image. With None, there are only thumbnails.
        has_image: Returns whether an item has an image to read. It runs on the calling thread.
        read_image: Returns the bytes of an item's image file, or raises `ItemError`. It runs on a worker thread.
    """
    pending: deque[tuple[T, Future[EmbeddingResult] | None]] = deque()
    # Files are assumed to be large until some have been read.
    recent_file_sizes = deque([MAX_PENDING_BYTES // 4] * 4, maxlen=4)

    def embed_item(item: T) -> EmbeddingResult:
        data = b""
        try:
            try:
                data = read_image(item)
            finally:
                recent_file_sizes.append(len(data))
            return embed_image(data, encoder)
        except ItemError as error:
            # The frames of the tracebacks would keep the file's bytes in memory.
            error.__cause__ = error.__context__ = None
            return error.with_traceback(None)

    def should_yield_oldest() -> bool:
        _, future = pending[0]
        if future is None or future.done():
            return True
        capacity = MAX_PENDING_BYTES // max(1, *recent_file_sizes)
        return len(pending) >= min(MAX_PENDING_ITEMS, max(2, capacity))

    def pop_oldest() -> tuple[T, EmbeddingResult]:
        item, future = pending.popleft()
        return item, future.result() if future else None

    executor = ThreadPoolExecutor(CPU_COUNT + _READER_THREAD_COUNT, "es-acg-embed")
    is_encoder_loaded = False
    try:
        for item in items:
            future = None
            if has_image(item):
                if encoder and not is_encoder_loaded:
                    encoder.warm_up()  # On this thread, Ctrl-C can interrupt the download.
                    is_encoder_loaded = True
                future = executor.submit(embed_item, item)
            pending.append((item, future))
            while pending and should_yield_oldest():
                yield pop_oldest()
        while pending:
            yield pop_oldest()
    finally:
        executor.shutdown(wait=False, cancel_futures=True)
