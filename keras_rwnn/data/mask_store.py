"""The masks of a data set, each decoded once and kept run-length encoded at its own size."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from keras_rwnn.data.decoding import Size, UnreadableImageError
from keras_rwnn.data.mask_conversion import MaskConversion, MaskStatistics, encode_runs
from keras_rwnn.data.mask_decoding import (
    MaskOrientation,
    RawMask,
    align_stored_mask,
    compare_orientations,
    find_stored_masks,
    read_mask,
    resize_mask,
)
from keras_rwnn.data.pixel_conversion import PixelConversion
from keras_rwnn.data.ragged_array import RaggedArray


class _EncodedMask(NamedTuple):
    """A mask's shape, and the indices of the runs of `RawMask.levels` and `RawMask.indices`."""

    shape: tuple[int, ...]
    levels: int
    indices: int | None


class MaskStore:
    """Decodes the masks of each image. Their conversion needs the statistics of all of them.

    Attributes:
        statistics: The values in the masks.
        stored_masks: The masks that were drawn on their image's stored pixels.
        errors: The error of each image with an unusable mask.
    """

    def __init__(
        self,
        masks_by_image: Mapping[Path, Sequence[Path]],
        orientation: MaskOrientation | None,
        pixel_conversion: PixelConversion,
    ) -> None:
        self.statistics = MaskStatistics()
        self.errors: dict[Path, UnreadableImageError] = {}
        self._masks_by_image = masks_by_image
        self._runs = RaggedArray(dtype=np.int32)
        self._encoded_masks: dict[Path, _EncodedMask] = {}
        evidence = []
        for image_path, mask_paths in masks_by_image.items():
            try:
                for path in mask_paths:
                    mask = read_mask(path)
                    evidence.append(
                        compare_orientations(image_path, path, mask, orientation, pixel_conversion)
                    )
                    self.statistics.add(mask)
                    self._encoded_masks[path] = self._encode_mask(mask)
            except UnreadableImageError as error:
                # A copy without the traceback, whose frames reference the decoded mask.
                self.errors[image_path] = UnreadableImageError(error.file, error.reason)
        self.stored_masks = find_stored_masks([item for item in evidence if item])

    def read_targets(
        self, image_path: Path, conversion: MaskConversion, size: Size | None = None
    ) -> np.ndarray:
        """Return the union of an image's masks, at `size` or else at the first one's size."""
        layers = []
        for mask_path in self._masks_by_image[image_path]:
            shape, levels, indices = self._encoded_masks[mask_path]
            runs = self._runs[
                indices if conversion.uses_indices and indices is not None else levels
            ]
            layer = conversion.apply_to_runs(runs[0], runs[1], shape)
            if mask_path in self.stored_masks:
                layer = align_stored_mask(layer, image_path, mask_path)
            size = size or (layer.shape[0], layer.shape[1])
            layers.append(resize_mask(layer, size))
        return np.asarray(np.maximum.reduce(layers))

    def _encode_mask(self, mask: RawMask) -> _EncodedMask:
        def store_runs(pixels: np.ndarray) -> int:
            return self._runs.append(np.stack(encode_runs(pixels)))

        indices = None if mask.indices is None else store_runs(mask.indices)
        return _EncodedMask(mask.levels.shape, store_runs(mask.levels), indices)
