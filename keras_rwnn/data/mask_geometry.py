"""What a data set's masks imply for training: the working resolution, and which flips are safe."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from keras_rwnn.data.decoding import Size
from keras_rwnn.data.mask_conversion import IGNORED
from keras_rwnn.data.mask_decoding import resize_mask

# A disk reaches it at a radius of about 8 pixels.
_MIN_ROUND_TRIP_F1 = 0.97
_WHOLE_IMAGE_SIDES = (64, 96, 128)
_SCALES = tuple(round(2 ** (-exponent / 2), 4) for exponent in range(8, 0, -1))
_MAX_OBJECT_COUNT = 4
_MAX_SAMPLE_COUNT = 64
_MAX_SAMPLE_PIXELS = 2**26
_MIN_CENTROID_OFFSET = 0.08  # As a fraction of the side.


class Resolution(NamedTuple):
    """Either the size that every image is resized to, or the factor that each is scaled by."""

    size: Size | None
    scale: float | None


def select_sample_rows(pixel_counts: np.ndarray) -> np.ndarray:
    """Return evenly spaced rows with each foreground class, given `count_class_pixels`."""
    mean_area = pixel_counts.sum(axis=1, dtype=np.int64).mean()
    sample_count = min(_MAX_SAMPLE_COUNT, _MAX_SAMPLE_PIXELS / mean_area)
    rows_by_class = [np.flatnonzero(counts) for counts in pixel_counts.T[1:IGNORED] if counts.any()]
    samples = (
        rows[:: math.ceil(len(rows) * len(rows_by_class) / sample_count)] for rows in rows_by_class
    )
    return np.unique(np.concatenate(list(samples)))


def select_resolution(
    masks: Iterable[np.ndarray], multiple: int, allows_fixed_size: bool = True
) -> Resolution:
    """Return the lowest resolution that preserves every class of `masks`.

    A few large objects are framed by their image, so it is resized to a fixed size, whose sides are
    multiples of `multiple`. Other structures have a size in pixels, so all images share a scale.
    """
    median_side = float(np.median([math.sqrt(mask.size) for mask in masks]))
    aspect = math.sqrt(np.median([mask.shape[0] / mask.shape[1] for mask in masks]))
    for side in (side for side in _WHOLE_IMAGE_SIDES if allows_fixed_size and side < median_side):
        height, width = (
            max(round(side * f / multiple), 1) * multiple for f in (aspect, 1 / aspect)
        )
        size = height, width
        if _preserves_classes(masks, Resolution(size, None)):
            if (
                np.median([_count_objects(resize_mask(m, size)) for m in masks])
                <= _MAX_OBJECT_COUNT
            ):
                return Resolution(size, None)
            break
    for scale in (scale for scale in _SCALES if scale * median_side >= _WHOLE_IMAGE_SIDES[0]):
        if _preserves_classes(masks, Resolution(None, scale)):
            return Resolution(None, scale)
    return Resolution(None, 1.0)


def find_flip_axes(masks: Iterable[np.ndarray]) -> tuple[int, ...]:
    """Return the axes along which no class keeps to one side, as the sky or a left lung does."""
    offsets = defaultdict(list)
    for mask in masks:
        thumbnail = resize_mask(mask, (128, 128))
        for value, is_class in _iter_classes(thumbnail):
            offsets[value].append((np.argwhere(is_class).mean(axis=0) + 0.5) / 128 - 0.5)
    is_one_sided = np.zeros(2, bool)
    for values in offsets.values():
        if len(values) > 1:
            limit = np.maximum(np.std(values, axis=0), _MIN_CENTROID_OFFSET)
            is_one_sided |= np.abs(np.mean(values, axis=0)) > limit
    return tuple(np.flatnonzero(~is_one_sided).tolist())


def _preserves_classes(masks: Iterable[np.ndarray], resolution: Resolution) -> bool:
    """Return whether each class has a high mean F1 after a reduction and an enlargement."""
    scores = defaultdict(list)
    for mask in masks:
        height, width = (max(round(side * (resolution.scale or 1)), 1) for side in mask.shape)
        reduced = resize_mask(mask, resolution.size or (height, width))
        restored = resize_mask(reduced, (mask.shape[0], mask.shape[1]))
        is_labeled = (mask != IGNORED) & (restored != IGNORED)
        true_values, restored_values = mask[is_labeled], restored[is_labeled]
        true_counts, restored_counts, matches = (
            np.bincount(values, minlength=IGNORED)
            for values in (
                true_values,
                restored_values,
                true_values[true_values == restored_values],
            )
        )
        for value in np.flatnonzero(true_counts):
            scores[value].append(2 * matches[value] / (true_counts + restored_counts)[value])
    return all(np.mean(values) >= _MIN_ROUND_TRIP_F1 for values in scores.values())


def _count_objects(mask: np.ndarray) -> int:
    """Return the largest number of connected components of any foreground class."""
    counts = (ndimage.label(pixels, np.ones((3, 3)))[1] for _, pixels in _iter_classes(mask))
    return int(max(counts, default=0))


def _iter_classes(mask: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    return ((value, mask == value) for value in np.unique(mask).tolist() if 0 < value < IGNORED)
