"""The paper's low-level image features, and its baseline distances `spm-sift` and `adaptive`. For comparison only."""

from functools import cache
from pathlib import Path

import cv2
import numpy as np
from sklearn.cluster import MiniBatchKMeans

from benchmarks import get_data_directory, read_rows
from benchmarks.ranking.datasets import CACHE_DIRECTORY
from es_acg.linalg import Indices, Matrix, Vector, normalize_rows
from es_acg.ranking.coherence import sample_rows_evenly
from es_acg.ranking.distances import DistanceFunction, build_visual_distance

IMAGE_SIDE_PIXELS = 128
# Dense SIFT has this many keypoints along each side of an image.
KEYPOINT_GRID_SIZE = 8
CODEBOOK_SIZE = 100
# The codebook is fitted on every 25th image.
CODEBOOK_SAMPLE_STEP = 25
# The adaptive distance compares each candidate's nearest neighbors with the rest of a sample of the candidates.
NEIGHBOR_COUNT = 10
NEIGHBOR_SAMPLE_SIZE = 300

_CELL_PIXELS = IMAGE_SIDE_PIXELS / KEYPOINT_GRID_SIZE
_KEYPOINTS = [
    cv2.KeyPoint((x + 0.5) * _CELL_PIXELS, (y + 0.5) * _CELL_PIXELS, 4, 0)
    for y, x in np.ndindex(KEYPOINT_GRID_SIZE, KEYPOINT_GRID_SIZE)
]
_SIFT = cv2.SIFT_create()


@cache
def load_low_level_features() -> dict[str, Matrix]:
    """Return each feature of the flickr images, of shape (image_count, dimensions), with a total variance of 1."""
    cache_path = CACHE_DIRECTORY / "features.npz"
    if not cache_path.exists():
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        np.savez(cache_path, **_extract_dataset_features())
    with np.load(cache_path) as archive:
        features = {name: values.astype(np.float32) for name, values in archive.items()}
    return {
        name: (values - values.mean(axis=0)) / np.sqrt(values.var(axis=0).sum()) for name, values in features.items()
    }


@cache
def load_concatenated_features() -> Matrix:
    """Return all features as one unit vector per image. The SVM and Algorithm 1 use these in place of SigLIP's."""
    return normalize_rows(np.hstack(list(load_low_level_features().values())))


def build_spm_sift_distance(rows: Indices) -> DistanceFunction:
    """Return the Euclidean distance between the spatial pyramids of SIFT visual words of the images at `rows`."""
    return build_visual_distance(load_low_level_features()["sift"][rows])


def build_adaptive_distance(rows: Indices) -> DistanceFunction:
    """Return a weighted mean of all features' distances between the images at `rows`.

    For each image, a feature's weight grows with how well it separates the nearest neighbors from the other images.
    The cited work learns the weights from labeled image categories, which are not available.
    """
    distances = [build_visual_distance(values[rows]) for values in load_low_level_features().values()]
    sample_rows = sample_rows_evenly(len(rows), NEIGHBOR_SAMPLE_SIZE)
    separations = []
    for distance in distances:
        sorted_distances = np.sort(distance(sample_rows), axis=1)
        neighbor_distances = sorted_distances[:, 1 : NEIGHBOR_COUNT + 1]
        separations.append(1 - neighbor_distances.mean(axis=1) / sorted_distances.mean(axis=1))
    feature_weights = np.array(separations) / np.sum(separations, axis=0)
    return lambda columns: sum(
        (weights[:, None] + weights[columns]) / 2 * distance(columns)
        for weights, distance in zip(feature_weights, distances, strict=True)
    )


def _extract_dataset_features() -> dict[str, Matrix]:
    image_paths = [get_data_directory() / "flickr" / record["image"] for record in read_rows("flickr/images.jsonl")]
    descriptors = [_compute_sift_descriptors(_read_image(path)) for path in image_paths[::CODEBOOK_SAMPLE_STEP]]
    codebook = MiniBatchKMeans(CODEBOOK_SIZE, random_state=0).fit(np.concatenate(descriptors)).cluster_centers_
    image_features = [_extract_image_features(_read_image(path), codebook) for path in image_paths]
    return {name: np.array([features[name] for features in image_features], np.float16) for name in image_features[0]}


def _read_image(path: Path) -> Matrix:
    return cv2.resize(cv2.imread(str(path)), (IMAGE_SIDE_PIXELS, IMAGE_SIDE_PIXELS))


def _compute_sift_descriptors(image: Matrix) -> Matrix:
    _, descriptors = _SIFT.compute(cv2.cvtColor(image, cv2.COLOR_BGR2GRAY), _KEYPOINTS)
    return descriptors


def _extract_image_features(image: Matrix, codebook: Matrix) -> dict[str, Vector]:
    visual_words = (_compute_sift_descriptors(image) @ codebook.T - np.square(codebook).sum(axis=1) / 2).argmax(axis=1)
    word_grid = np.eye(CODEBOOK_SIZE)[visual_words].reshape(KEYPOINT_GRID_SIZE, KEYPOINT_GRID_SIZE, CODEBOOK_SIZE)
    pyramid = [_average_cells(word_grid, grid_size) / grid_size**2 for grid_size in (1, 2, 4)]

    hsv_image = cv2.cvtColor(image, cv2.COLOR_BGR2HSV)
    color_histogram = cv2.calcHist([hsv_image], [0, 1, 2], None, [8, 4, 4], [0, 180, 0, 256, 0, 256])

    gray_image = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY).astype(np.float32)
    magnitudes, angles = cv2.cartToPolar(cv2.Sobel(gray_image, -1, 1, 0), cv2.Sobel(gray_image, -1, 0, 1))
    oriented_gradients = np.eye(8, dtype=np.float32)[(angles * 8 / np.pi).astype(int) % 8] * magnitudes[..., None]
    high_pass_images = [np.abs(cv2.GaussianBlur(gray_image, (0, 0), sigma) - gray_image) for sigma in (1, 2, 4)]
    return {
        "sift": np.sqrt(np.concatenate(pyramid)),
        "color": np.sqrt(color_histogram.ravel() / IMAGE_SIDE_PIXELS**2),
        "layout": _average_cells(cv2.cvtColor(image, cv2.COLOR_BGR2Lab) / 255, 4),
        "edges": normalize_rows(np.sqrt(_average_cells(oriented_gradients, 4))),
        "texture": np.log1p(_average_cells(np.stack(high_pass_images, axis=2), 2)),
    }


def _average_cells(values: Matrix, grid_size: int) -> Vector:
    """Average `values`, of shape (side, side, channel_count), in each cell of a `grid_size` by `grid_size` grid."""
    cell_side = len(values) // grid_size
    return values.reshape(grid_size, cell_side, grid_size, cell_side, -1).mean(axis=(1, 3)).ravel()
