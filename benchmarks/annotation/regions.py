"""Image segmentation, and the color, texture and shape features of each region (section 4 of the RWR paper)."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import fft, ndimage
from skimage import color, filters, measure, segmentation

MAX_REGION_COUNT = 10

_MAX_SIDE_PIXELS = 96
_SUPERPIXEL_COUNT = 80
_MAX_CUT_COST = 0.25
_MIN_AREA_FRACTION = 0.02
_GABOR_KERNELS = [filters.gabor_kernel(0.25, np.radians(degrees)) for degrees in range(0, 180, 30)]
_GABOR_PADDING_PIXELS = 16


class _NormalizedCut(NamedTuple):
    """The best cut of a region: its `superpixels` in the order of the second eigenvector, split at `position`."""

    cost: float
    superpixels: np.ndarray
    position: int


def extract_region_features(path: Path) -> np.ndarray:
    """Return the features of the image at `path`, in the shape (region_count, 24).

    They are the mean and standard deviation of RGB and LUV, six Gabor energies, area, centroid and three for shape.
    """
    with Image.open(path) as image:
        image.thumbnail((_MAX_SIDE_PIXELS, _MAX_SIDE_PIXELS))
        rgb = np.asarray(image.convert("RGB"), np.float32) / 255
    luv = color.rgb2luv(rgb)
    channels = np.dstack([rgb, luv, *_compute_gabor_energies(luv[..., 0])])
    rows = []
    for region in measure.regionprops(_segment_image(luv)):
        pixels = channels[region.slice][region.image]
        appearance = [*pixels.mean(axis=0), *pixels[:, :6].std(axis=0)]
        geometry = [region.area / luv[..., 0].size, *(region.coords.mean(axis=0) / luv.shape[:2])]
        inertia = region.coords.var(axis=0).sum() / region.area
        rows.append([*appearance, *geometry, region.solidity, inertia, region.perimeter / region.area])
    return np.array(rows, np.float32)


def _compute_gabor_energies(lightness: np.ndarray) -> list[np.ndarray]:
    height, width = lightness.shape
    spectrum = fft.fft2(np.pad(lightness - lightness.mean(), _GABOR_PADDING_PIXELS, mode="reflect"))
    energies = []
    for kernel in _GABOR_KERNELS:
        top, left = (_GABOR_PADDING_PIXELS + side // 2 for side in kernel.shape)
        response = fft.ifft2(spectrum * fft.fft2(kernel.astype(np.complex64), spectrum.shape))
        energies.append(np.abs(response)[top : top + height, left : left + width])
    return energies


def _segment_image(luv: np.ndarray) -> np.ndarray:
    """Return each pixel's region, from 1. Normalized cuts over superpixels are applied greedily, lowest cost first."""
    pixel_labels = segmentation.slic(luv, _SUPERPIXEL_COUNT, 0.15, max_num_iter=4, convert2lab=False, start_label=0)
    superpixels = np.arange(pixel_labels.max() + 1)
    colors = np.column_stack([ndimage.mean(luv[..., channel], pixel_labels, superpixels) for channel in range(3)])
    is_adjacent = np.eye(len(superpixels), dtype=bool)
    is_adjacent[pixel_labels[1:], pixel_labels[:-1]] = True
    is_adjacent[pixel_labels[:, 1:], pixel_labels[:, :-1]] = True
    color_similarity = np.exp(-((colors[:, None] - colors) ** 2).sum(axis=2) / 15**2)
    affinity = (is_adjacent | is_adjacent.T) * (color_similarity + 1e-3)
    area_fractions = np.bincount(pixel_labels.ravel()) / pixel_labels.size
    cuts = [_find_best_cut(superpixels, affinity, area_fractions)]
    while len(cuts) < MAX_REGION_COUNT and min(cut.cost for cut in cuts) < _MAX_CUT_COST:
        cuts.sort(key=lambda cut: cut.cost)
        best_cut = cuts.pop(0)
        for region in np.split(best_cut.superpixels, [best_cut.position]):
            cuts.append(_find_best_cut(region, affinity, area_fractions))
    region_labels = np.empty_like(superpixels)
    for label, cut in enumerate(cuts, 1):
        region_labels[cut.superpixels] = label
    return region_labels[pixel_labels]


def _find_best_cut(superpixels: np.ndarray, affinity: np.ndarray, area_fractions: np.ndarray) -> _NormalizedCut:
    if len(superpixels) < 2:
        return _NormalizedCut(np.inf, superpixels, 0)
    weights = affinity[np.ix_(superpixels, superpixels)]
    scale = weights.sum(axis=1) ** -0.5
    order = np.argsort(np.linalg.eigh(scale[:, None] * weights * scale).eigenvectors[:, -2] * scale)
    weights = weights[np.ix_(order, order)]
    superpixels = superpixels[order]
    volumes = np.cumsum(weights.sum(axis=1))[:-1]
    areas = np.cumsum(area_fractions[superpixels])
    cut_weights = volumes - weights.cumsum(axis=0).cumsum(axis=1).diagonal()[:-1]
    costs = cut_weights / volumes + cut_weights / (weights.sum() - volumes)
    costs[np.minimum(areas[:-1], areas[-1] - areas[:-1]) < _MIN_AREA_FRACTION] = np.inf
    return _NormalizedCut(costs.min(), superpixels, costs.argmin() + 1)
