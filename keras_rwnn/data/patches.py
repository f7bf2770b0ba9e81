"""Batches of equally sized patches, from images and masks of any sizes."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import product
from typing import Any

import numpy as np

from keras_rwnn.data.decoding import Size
from keras_rwnn.data.disk_array import Pixels, store_blocks
from keras_rwnn.data.mask_conversion import IGNORED, encode_runs
from keras_rwnn.data.ragged_array import RaggedArray
from keras_rwnn.data.sources import Batch

_CLASS_PATCH_FRACTION = 0.5  # The other patches are at uniform positions.
_MAX_POSITIONS_PER_CLASS = 100_000
_MAX_POSITIONS_PER_MASK = 1024


class PatchStore:
    """Images with their masks of class indices, from which patches of `patch_size` are read."""

    def __init__(self, pairs: Iterable[tuple[np.ndarray, np.ndarray]], patch_size: Size) -> None:
        self.patch_size = patch_size
        self.images, self.masks = RaggedArray(), RaggedArray()
        for image, mask in pairs:
            self.images.append(image)
            self.masks.append(mask)

    def read_patch(self, index: int, top: int, left: int) -> tuple[np.ndarray, np.ndarray]:
        """Return a patch and its mask. Beyond the image, pixels are mirrored and `IGNORED`."""
        height, width = self.patch_size
        image, mask = (
            array.read_rows(index, top, top + height)[:, left : left + width]
            for array in (self.images, self.masks)
        )
        mask = mask[..., None]
        if mask.shape[:2] == self.patch_size:
            return image, mask
        padding = (0, height - mask.shape[0]), (0, width - mask.shape[1]), (0, 0)
        return np.pad(image, padding, "symmetric"), np.pad(mask, padding, constant_values=IGNORED)

    def read_grid(self, max_count: int) -> tuple[Pixels, Pixels]:
        """Return up to `max_count` patches that tile the images, and their masks."""
        corners = [
            (index, top, left)
            for index, shape in enumerate(self.masks.shapes)
            for top, left in product(*map(_list_grid_starts, shape, self.patch_size))
        ]
        # A fixed stride could select the same region of every image.
        selection = np.sort(np.random.default_rng(0).permutation(len(corners))[:max_count])
        images, masks = (
            store_blocks(
                (self.read_patch(*corners[row])[part] for row in selection),
                (len(selection), *self.patch_size, channels),
            )
            for part, channels in enumerate((self.images.shapes[0][-1], 1))
        )
        return images, masks


class PatchSource:
    """Random patches as a `Source`, of which half contain a pixel of a chosen class.

    The probability of a class is inversely proportional to the square root of its pixel count.
    """

    def __init__(self, store: PatchStore, batch_size: int, steps: int) -> None:
        self.store, self.batch_size, self.steps = store, batch_size, steps
        areas = np.array([math.prod(shape) for shape in store.masks.shapes])
        self._cumulative_areas = np.cumsum(areas)
        self._positions, pixel_counts = _sample_class_positions(store.masks)
        self._class_probabilities = pixel_counts**-0.5 / np.sum(pixel_counts**-0.5)

    def __len__(self) -> int:
        return self.steps

    def iter_epoch(self, rng: np.random.Generator | None) -> Iterator[Batch]:
        generator = rng or np.random.default_rng(0)
        for _ in range(self.steps):
            patches = [self._sample_patch(generator) for _ in range(self.batch_size)]
            yield tuple(np.stack(parts) for parts in zip(*patches, strict=True))

    def inspect_batches(
        self, inspect: Callable[[Batch], None], digest: bool = False
    ) -> dict[str, Any]:
        inspect(next(self.iter_epoch(None)))
        arrays = (self.store.images, self.store.masks) if digest else ()
        return {
            "samples": len(self.store.images),
            "batch_size": self.batch_size,
            "steps": self.steps,
            "patch_size": self.store.patch_size,
            "contents": list(map(hash_arrays, arrays)),
        }

    def _sample_patch(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        shapes = self.store.masks.shapes
        if rng.random() < _CLASS_PATCH_FRACTION:
            class_index = rng.choice(len(self._positions), p=self._class_probabilities)
            index, position = rng.choice(self._positions[class_index])
        else:
            offset = rng.integers(self._cumulative_areas[-1])
            index = np.searchsorted(self._cumulative_areas, offset, "right")
            position = rng.integers(math.prod(shapes[index]))
        # The pixel is anywhere in its patch, so that the network cannot learn its position.
        corner = np.unravel_index(position, shapes[index]) - rng.integers(self.store.patch_size)
        max_corner = np.maximum(np.subtract(shapes[index], self.store.patch_size), 0)
        return self.store.read_patch(int(index), *corner.clip(0, max_corner).tolist())


def hash_arrays(arrays: Iterable[np.ndarray]) -> str:
    """Return a short hash of the concatenated bytes of `arrays`."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(array.tobytes())
    return digest.hexdigest()[:16]


def _list_grid_starts(length: int, patch_length: int) -> list[int]:
    last_start = max(length - patch_length, 0)
    return [*range(0, last_start, patch_length), last_start]


def _sample_class_positions(masks: RaggedArray) -> tuple[list[np.ndarray], np.ndarray]:
    """Return rows of (mask index, flat position) for each class that occurs, and its pixel count.

    Each mask with a class has equally many rows, so small objects are not outweighed by large ones.
    """
    rng = np.random.default_rng(0)
    sample_count = min(math.ceil(_MAX_POSITIONS_PER_CLASS / len(masks)), _MAX_POSITIONS_PER_MASK)
    positions, pixel_counts = defaultdict(list), np.zeros(IGNORED)
    for index, mask in enumerate(masks):
        values, lengths = encode_runs(mask)
        stops = np.cumsum(lengths)
        for value in np.unique(values[values != IGNORED]).tolist():
            runs = np.flatnonzero(values == value)
            pixel_count = lengths[runs].sum()
            runs = rng.choice(runs, sample_count, p=lengths[runs] / pixel_count)
            flat_positions = stops[runs] - 1 - rng.integers(lengths[runs])
            positions[value].append(np.column_stack([np.full(sample_count, index), flat_positions]))
            pixel_counts[value] += pixel_count
    return [np.concatenate(rows) for rows in positions.values()], pixel_counts[list(positions)]
