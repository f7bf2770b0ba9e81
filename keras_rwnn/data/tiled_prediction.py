"""Segmenting images of any size in overlapping tiles, with any function on NumPy batches.

Tiles start at multiples of the model's stride, and only pixels whose receptive field lies inside
a tile are kept. A tile at the border ends where the image ends, so the model's own padding applies
there. The result therefore equals that of one call on the entire image.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from itertools import batched, groupby, pairwise, product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from keras_rwnn.data.decoding import (
    MAX_PIXELS,
    Size,
    UnreadableImageError,
    read_image,
    read_oriented_size,
)
from keras_rwnn.data.file_tree import ImageFile
from keras_rwnn.data.image_set import ImageSpec
from keras_rwnn.data.mask_encoding import MaskEncoding
from keras_rwnn.data.pixel_conversion import PLAIN_8_BIT, PixelConversion
from keras_rwnn.validation import validate_float, validate_int

_MAX_CLASSES = 256
_MAX_BATCH_SIZE = 32
_MAX_BATCH_PIXELS = 2**18
_MAX_STRIP_PIXELS = 2**21
# Each input shape may cost a trace or a compilation. Lengths that must be padded or divided anyway
# are rounded up to this multiple, and after this many shapes, tiles have power-of-two sides.
_LENGTH_MULTIPLE = 32
_MAX_SHAPES = 32


@dataclass(frozen=True)
class Tiling:
    """How a model's input is divided into tiles. All values are in input pixels.

    Attributes:
        stride: The model's total downsampling factor.
        margin: The radius of its receptive field.
        tile_size: The (height, width) of the largest tile.
        is_fixed: Whether the model accepts only `tile_size`.
        is_exact: Whether `margin` is known to cover the receptive field.
    """

    stride: int
    margin: int
    tile_size: Size
    is_fixed: bool = False
    is_exact: bool = True

    def __post_init__(self) -> None:
        validate_int("margin", self.margin, 0)
        validate_int("stride", self.stride, 1, min(self.tile_size))

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "Tiling":
        """Create a tiling from the output of `dataclasses.asdict`."""
        return cls(**{**fields, "tile_size": tuple(fields["tile_size"])})

    @classmethod
    def from_input_size(cls, height: int | None, width: int | None) -> "Tiling":
        """Return the tiling of a model of which only the input size is known."""
        if height is None or width is None:
            return cls(32, 96, (512, 512), is_exact=False)
        return cls(1, min(height, width) // 4, (height, width), is_fixed=True, is_exact=False)


@dataclass(frozen=True)
class SegmentationSpec:
    """Everything that segmenting an image file requires, except the model.

    Attributes:
        channels: The model's input channels: 1 or 3.
        tiling: The tiling of the model.
        scale: The working resolution, as a multiple of each image's own.
        size: If not None, the (height, width) that every image is resized to, instead of `scale`.
        conversion: How the values in image files become 8-bit pixels.
        encoding: The value of each class in mask files.
        threshold: With one output channel, outputs above it are class 1. With several, the largest
            output decides.
    """

    channels: int
    tiling: Tiling
    scale: float = 1.0
    size: Size | None = None
    conversion: PixelConversion = PLAIN_8_BIT
    encoding: MaskEncoding = field(default_factory=MaskEncoding)
    threshold: float = 0.5

    def __post_init__(self) -> None:
        validate_float("scale", self.scale)
        if not math.isfinite(self.threshold):
            raise ValueError(f"threshold must be finite; received threshold={self.threshold!r}.")

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "SegmentationSpec":
        """Create a spec from the output of `to_dict`."""
        encoding = fields["encoding"]
        return cls(
            fields["channels"],
            Tiling.from_dict(fields["tiling"]),
            fields["scale"],
            fields["size"] and tuple(fields["size"]),
            PixelConversion.from_dict(fields["conversion"]),
            MaskEncoding(tuple(encoding["values"]), encoding["uses_palette"]),
            fields["threshold"],
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON-serializable fields."""
        return asdict(self)

    @property
    def resize_rule(self) -> str:
        """The preprocessing instructions for users of an exported model."""
        if self.size is not None:
            return ImageSpec(*self.size, self.channels, self.conversion).resize_rule
        steps = ["Apply the EXIF orientation", self.conversion.describe()]
        if self.scale != 1:
            steps.append(
                f"multiply its height and width by {self.scale:.6g} with antialiased bilinear "
                "resampling"
            )
        if self.tiling.is_fixed:
            steps.append("divide it into tiles {} high by {} wide".format(*self.tiling.tile_size))
        elif self.tiling.stride > 1:
            steps.append(f"pad its bottom and right sides to a multiple of {self.tiling.stride}")
        color = "RGB" if self.channels == 3 else "grayscale (0.299 R + 0.587 G + 0.114 B)"
        return f"{', '.join(steps)}, and pass it as {color} values from 0 to 255."

    def get_working_size(self, image_size: Size) -> Size:
        """Return the size at which the model sees an image of `image_size`."""
        height, width = (max(1, round(self.scale * side)) for side in image_size)
        return self.size or (height, width)

    def read_image(self, file: ImageFile) -> tuple[np.ndarray, Size]:
        """Return the uint8 pixels of `file` at the working size, and the file's oriented size."""
        if self.size is None and self.scale == 1:
            pixels = read_image(file, None, self.channels, self.conversion)
            return pixels, (pixels.shape[0], pixels.shape[1])
        image_size = read_oriented_size(file)
        working_size = self.get_working_size(image_size)
        if math.prod(working_size) > MAX_PIXELS:
            reason = f"at scale={self.scale} it has more than {MAX_PIXELS:,} pixels; reduce scale"
            raise UnreadableImageError(file, reason)
        return read_image(file, working_size, self.channels, self.conversion), image_size


class _Span(NamedTuple):
    """The extent of a tile along one axis.

    Attributes:
        indices: The input position of each tile position. Padding mirrors the image.
        unpadded_length: The number of `indices` that are not padding.
        output: The mask positions that this tile decides.
        box: The start and stop of `output`, in tile coordinates.
        is_resampled: Whether the mask's length differs from the input's.
    """

    indices: np.ndarray
    unpadded_length: int
    output: slice
    box: tuple[float, float]
    is_resampled: bool


class _Tile(NamedTuple):
    pixels: np.ndarray
    rows: _Span
    columns: _Span
    mask_size: Size
    is_last: bool


class Segmenter:
    """Predicts masks in memory that is proportional to the image, whatever the number of classes.

    Args:
        predict: Maps a float32 batch of pixels from 0 to 255 to one or more scores for each pixel.
        spec: The tiling, working resolution and threshold.
        min_batch_size: A smaller batch is filled with copies of its last tile.
    """

    def __init__(
        self,
        predict: Callable[[np.ndarray], ArrayLike],
        spec: SegmentationSpec,
        min_batch_size: int = 1,
    ) -> None:
        self.predict = predict
        self.spec = spec
        self.min_batch_size = min_batch_size
        self._tile_sizes: set[Size] = set()

    def segment(self, items: Iterable[tuple[np.ndarray, Size]]) -> Iterator[np.ndarray]:
        """Yield the uint8 class indices of each image, reading at most one batch ahead.

        Args:
            items: Each image's pixels at the working size, and the size of its mask. Scores are
                resampled to that size before the class is chosen, which gives smooth contours.
        """
        tiles = (tile for pixels, size in items for tile in self._split_image(pixels, size))
        mask = None
        for tile, scores in self._predict_tiles(tiles):
            if mask is None:
                mask = np.empty(tile.mask_size, np.uint8)
            target = mask[tile.rows.output, tile.columns.output]
            _select_classes(scores, tile.rows, tile.columns, self.spec.threshold, target)
            if tile.is_last:
                yield mask
                mask = None

    def predict_scores(self, images: list[np.ndarray]) -> np.ndarray:
        """Return the (images, height, width, channels) scores of one call of the model."""
        copies = [images[-1]] * (self.min_batch_size - len(images))
        inputs = np.stack([*images, *copies], dtype=np.float32)
        scores = np.asarray(self.predict(inputs), np.float32)
        if scores.shape == inputs.shape[:3]:
            scores = scores[..., None]
        if scores.shape[:-1] != inputs.shape[:3] or scores.shape[-1] > _MAX_CLASSES:
            raise ValueError(
                f"A segmentation model must return 1 to {_MAX_CLASSES} scores for each input "
                f"pixel, but inputs of shape {inputs.shape} gave outputs of shape {scores.shape}."
            )
        if np.isnan(scores.max()):
            raise ValueError(
                "The model's outputs contain NaN. Check that training did not diverge."
            )
        return scores[: len(images)]

    def _split_image(self, pixels: np.ndarray, mask_size: Size) -> Iterator[_Tile]:
        if pixels.shape[2:] != (self.spec.channels,) or not pixels.size:
            raise ValueError(
                f"An image must have shape (height, width, {self.spec.channels}); received "
                f"{pixels.shape}."
            )
        tiling = self.spec.tiling
        axes = [
            _Axis(tiling, *lengths)
            for lengths in zip(pixels.shape[:2], mask_size, tiling.tile_size, strict=True)
        ]
        height, width = (axis.select_tile_length() for axis in axes)
        if (height, width) not in self._tile_sizes and len(self._tile_sizes) >= _MAX_SHAPES:
            height, width = (axis.select_power_of_two_length() for axis in axes)
        self._tile_sizes.add((height, width))
        spans = list(product(axes[0].list_spans(height), axes[1].list_spans(width)))
        for number, (rows, columns) in enumerate(spans, 1):
            tile_pixels = pixels.take(rows.indices, axis=0).take(columns.indices, axis=1)
            yield _Tile(tile_pixels, rows, columns, mask_size, number == len(spans))

    def _predict_tiles(self, tiles: Iterable[_Tile]) -> Iterator[tuple[_Tile, np.ndarray]]:
        tiling = self.spec.tiling
        batch_pixels = _MAX_BATCH_PIXELS
        if not tiling.is_fixed:
            batch_pixels = min(batch_pixels, math.prod(tiling.tile_size))
        for size, group in groupby(tiles, lambda tile: tile.pixels.shape[:2]):
            batch_size = min(batch_pixels // math.prod(size), _MAX_BATCH_SIZE)
            batch_size = max(batch_size, self.min_batch_size)
            for candidates in batched(group, batch_size):
                # A remainder is divided, so that a tile size has only two batch sizes.
                is_full = len(candidates) == batch_size
                for batch in batched(candidates, batch_size if is_full else self.min_batch_size):
                    scores = self.predict_scores([tile.pixels for tile in batch])
                    yield from zip(batch, scores, strict=True)


class _Axis:
    """Divides the rows or the columns of one image into overlapping spans."""

    def __init__(self, tiling: Tiling, length: int, mask_length: int, max_tile_length: int) -> None:
        self._tiling, self._length, self._mask_length = tiling, length, mask_length
        self._multiple = math.lcm(tiling.stride, _LENGTH_MULTIPLE)
        self._margin = tiling.margin
        if mask_length != length:  # The support of the resampling filter.
            self._margin += math.ceil(length / mask_length) + 1
        if tiling.is_fixed:
            self._max_tile_length = max_tile_length
            excess = max(length - max_tile_length, 0)
            self._padded_length = max_tile_length + _round_up(excess, tiling.stride)
        else:
            self._max_tile_length = max_tile_length - max_tile_length % tiling.stride
            is_aligned = length % tiling.stride == 0
            self._padded_length = length if is_aligned else _round_up(length, self._multiple)

    def select_tile_length(self) -> int:
        """Return the smallest length that requires no more tiles than the largest does."""
        if self._tiling.is_fixed or self._padded_length <= self._max_tile_length:
            return min(self._padded_length, self._max_tile_length)
        step = self._get_step(self._max_tile_length)
        overlap = self._max_tile_length - step
        tile_count = math.ceil((self._padded_length - overlap) / step)
        length = math.ceil((self._padded_length - overlap) / tile_count) + overlap
        return min(_round_up(length, self._multiple), self._max_tile_length)

    def select_power_of_two_length(self) -> int:
        """Return `select_tile_length()` rounded down to a power of two, if the margin allows."""
        length = self.select_tile_length()
        rounded = _round_up(1 << (length.bit_length() - 1), self._tiling.stride)
        is_usable = rounded >= 4 * self._margin + self._tiling.stride and not self._tiling.is_fixed
        return rounded if is_usable else length

    def list_spans(self, tile_length: int) -> list[_Span]:
        """Return spans whose outputs cover each mask position once."""
        step, last_start = self._get_step(tile_length), self._padded_length - tile_length
        starts = [*range(0, last_start, step), last_start]
        ratio = self._length / self._mask_length
        boundaries = (round((start + (tile_length - step) // 2) / ratio) for start in starts[1:])
        boundaries = (min(boundary, self._mask_length) for boundary in boundaries)
        indices = np.pad(
            np.arange(self._length), (0, self._padded_length - self._length), "symmetric"
        )
        spans = []
        for start, (first, stop) in zip(
            starts, pairwise([0, *boundaries, self._mask_length]), strict=True
        ):
            if first < stop:
                unpadded_length = min(tile_length, self._length - start)
                box = max(first * ratio - start, 0), min(stop * ratio - start, unpadded_length)
                tile_indices = indices[start : start + tile_length]
                spans.append(
                    _Span(tile_indices, unpadded_length, slice(first, stop), box, ratio != 1)
                )
        return spans

    def _get_step(self, tile_length: int) -> int:
        stride = self._tiling.stride
        return max((tile_length - 2 * self._margin) // stride, 1) * stride


def _select_classes(
    scores: np.ndarray, rows: _Span, columns: _Span, threshold: float, target: np.ndarray
) -> None:
    """Write the classes of one tile to `target`, resampling one strip of one class at a time."""
    scores = scores[: rows.unpadded_length, : columns.unpadded_length]
    (top, bottom), (left, right) = rows.box, columns.box
    if not rows.is_resampled and not columns.is_resampled:
        scores = scores[round(top) : round(bottom), round(left) : round(right)]
        target[...] = scores[..., 0] > threshold if scores.shape[-1] == 1 else scores.argmax(-1)
        return
    height, width = target.shape
    strip_height, ratio = max(_MAX_STRIP_PIXELS // width, 1), (bottom - top) / height
    planes = [Image.fromarray(scores[..., index]) for index in range(scores.shape[-1])]
    for start in range(0, height, strip_height):
        strip = target[start : start + strip_height]
        box = (left, top + start * ratio, right, min(top + (start + len(strip)) * ratio, bottom))
        resampled_planes = (
            np.array(plane.resize(strip.shape[::-1], Image.Resampling.BILINEAR, box))
            for plane in planes
        )
        best_scores = next(resampled_planes)
        strip[...] = best_scores > threshold if len(planes) == 1 else 0
        for index, class_scores in enumerate(resampled_planes, 1):
            strip[class_scores > best_scores] = index
            np.maximum(best_scores, class_scores, out=best_scores)


def _round_up(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple
