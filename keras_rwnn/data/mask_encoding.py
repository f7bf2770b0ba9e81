"""Encoding predicted class indices as mask files that read back as the same classes."""

import io
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from keras_rwnn.data.mask_conversion import MaskConversion
from keras_rwnn.data.mask_decoding import COLOR_OFFSET, unpack_colors

_MAX_8_BIT, _MAX_16_BIT = 255, 65535


@dataclass(frozen=True)
class MaskEncoding:
    """The value that a mask file has for each class.

    Attributes:
        values: The gray level, class number or packed color of each class.
        uses_palette: Whether `values` are written as the indices of a palette image.
    """

    values: tuple[int, ...] = (0, 255)
    uses_palette: bool = False

    @classmethod
    def from_class_count(cls, class_count: int) -> "MaskEncoding":
        """Return 0 and 255 for up to two classes, and palette indices for more."""
        return cls() if class_count <= 2 else cls(tuple(range(class_count)), uses_palette=True)

    @classmethod
    def from_conversion(
        cls, conversion: MaskConversion | None, targets: Sequence[int] | None = None
    ) -> "MaskEncoding":
        """Return an inverse of `conversion`.

        Args:
            conversion: That of the training masks, or None if they were not files.
            targets: The target of `conversion` that each class stands for; by default all of its
                targets, in ascending order.
        """
        if conversion is None:
            return cls.from_class_count(len(targets or ()))
        if targets is None:
            targets = sorted({0, 1} if max(conversion.targets) <= 1 else set(conversion.targets))
        values = tuple(_select_value(conversion, target) for target in targets)
        fits_palette = min(values) >= 0 and max(values) <= _MAX_8_BIT
        return cls(values, conversion.uses_indices and fits_palette)

    @property
    def suffix(self) -> str:
        """The file extension: PNG cannot store negative values, or more than 16 bits."""
        levels = [value for value in self.values if value < COLOR_OFFSET]
        return ".png" if all(0 <= level <= _MAX_16_BIT for level in levels) else ".tif"

    def encode_mask(self, mask: np.ndarray) -> bytes:
        """Return the file content for the class indices in `mask`."""
        if mask.max() >= len(self.values):
            raise ValueError(
                f"The model predicts class {mask.max()}, but the mask encoding has only "
                f"{len(self.values)} values. Use a model with the classes of the training masks."
            )
        image = Image.fromarray(self._create_lookup_table()[mask])
        if self.uses_palette:
            image.putpalette(create_palette().tobytes())
        buffer = io.BytesIO()
        image.save(buffer, "PNG" if self.suffix == ".png" else "TIFF")
        return buffer.getvalue()

    def _create_lookup_table(self) -> np.ndarray:
        values = np.array(self.values, np.int32)
        if self.suffix == ".tif":
            return values
        if values.max() < COLOR_OFFSET:
            return values.astype(np.uint8 if values.max() <= _MAX_8_BIT else np.uint16)
        colors = unpack_colors(values)
        if COLOR_OFFSET in self.values:  # Opaque black is a class, and 0 is transparent.
            colors = np.column_stack([colors, np.where(values == 0, 0, _MAX_8_BIT)])
        return colors.astype(np.uint8)


def create_palette() -> np.ndarray:
    """Return the 256 distinct RGB colors of Pascal VOC's masks, of which the first is black."""
    indices = np.arange(256)[:, None]
    channels = np.arange(3)
    bits = (((indices >> (3 * step + channels)) & 1) << (7 - step) for step in range(3))
    return np.sum(list(bits), axis=0).astype(np.uint8)


def _select_value(conversion: MaskConversion, target: int) -> int:
    """Return a file value that `conversion` maps to `target`."""
    pairs = zip(conversion.values, conversion.targets, strict=True)
    values = [value for value, value_target in pairs if value_target == target]
    if not values:  # The training masks lack this class.
        return _MAX_8_BIT if 0 in conversion.values else 0
    if target == 0:
        return min(values, key=abs)
    # With mask_class="any", the union of several classes is none of them, so it is white.
    is_union = len(values) > 1 and target == conversion.default_target
    return _MAX_8_BIT if is_union else max(values)
