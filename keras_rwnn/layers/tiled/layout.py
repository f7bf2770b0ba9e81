"""The geometry of a tiled convolution, and copying feature maps to and from tiles."""

import math
from dataclasses import dataclass

import numpy as np
from keras import ops

from keras_rwnn.backend import Tensor


@dataclass(frozen=True)
class TileLayout:
    """The square tiles that cover the outputs of a convolution, and the input patch of each.

    `padding` is "valid", "same" or "full". The gradient of a "valid" convolution uses "full".
    The methods that copy data support only a `stride` of 1.
    """

    input_size: tuple[int, ...]
    tile_size: int
    kernel_size: int
    padding: str
    stride: int = 1

    @property
    def margin(self) -> int:
        """The number of padding pixels on each side of the input."""
        margins = {"valid": 0, "same": self.kernel_size // 2, "full": self.kernel_size - 1}
        return margins[self.padding]

    @property
    def leading_margins(self) -> tuple[int, ...]:
        """The padding before the first row and column. With a stride it can be below `margin`."""
        return tuple(
            max((count - 1) * self.stride + self.kernel_size - size, 0) // 2
            for size, count in zip(self.input_size, self.output_size, strict=True)
        )

    @property
    def patch_size(self) -> int:
        return (self.tile_size - 1) * self.stride + self.kernel_size

    @property
    def output_size(self) -> tuple[int, ...]:
        padded_size = (size + 2 * self.margin for size in self.input_size)
        return tuple((size - self.kernel_size) // self.stride + 1 for size in padded_size)

    @property
    def grid_size(self) -> tuple[int, ...]:
        """The number of rows and columns of tiles."""
        return tuple(math.ceil(size / self.tile_size) for size in self.output_size)

    @property
    def pixel_count(self) -> int:
        return math.prod(self.input_size)

    @property
    def has_partial_tiles(self) -> bool:
        return any(size % self.tile_size for size in self.output_size)

    def get_backward_layout(self) -> "TileLayout":
        """Return the layout of the convolution that computes the gradient of the inputs."""
        padding = "full" if self.padding == "valid" else "same"
        return TileLayout(self.output_size, self.tile_size, self.kernel_size, padding)

    def compute_patch_indices(self) -> np.ndarray:
        """Return flat pixel indices, as (patch pixels, tiles). Padding has index `pixel_count`."""
        (height, width), patch_size = self.input_size, self.patch_size
        rows, columns = (
            np.arange(patch_size)[:, None] + self.tile_size * np.arange(count) - self.margin
            for count in self.grid_size
        )
        rows, columns = rows[:, None, :, None], columns[None, :, None, :]
        in_bounds = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
        indices = np.where(in_bounds, rows * width + columns, self.pixel_count)
        return indices.reshape(patch_size * patch_size, -1).astype("int32")

    def to_pixel_matrix(self, inputs: Tensor) -> Tensor:
        """Rearrange `inputs` to (pixels, batch * channels)."""
        pixels = ops.reshape(inputs, (-1, self.pixel_count, inputs.shape[-1]))
        return ops.reshape(ops.transpose(pixels, (1, 0, 2)), (self.pixel_count, -1))

    def to_patches(self, inputs: Tensor) -> Tensor:
        """Rearrange `inputs` to (patch pixels * tiles, batch * channels)."""
        padded_matrix = ops.pad(self.to_pixel_matrix(inputs), [(0, 1), (0, 0)])
        return _gather_rows(padded_matrix, self.compute_patch_indices().ravel())

    def to_tiles(self, outputs: Tensor) -> Tensor:
        """Rearrange `outputs` to (tile_size, tile_size, rows, columns, batch, filters)."""
        height, width = self.output_size
        rows, columns = self.grid_size
        size, filters = self.tile_size, outputs.shape[-1]
        pad_width = [(0, 0), (0, rows * size - height), (0, (columns * size - width) * filters)]
        outputs = ops.pad(ops.reshape(outputs, (-1, height, width * filters)), pad_width)
        tiles = ops.reshape(outputs, (-1, rows, size, columns, size, filters))
        return ops.transpose(tiles, (2, 4, 1, 3, 0, 5))

    def from_tiles(self, tiles: Tensor, filters: int) -> Tensor:
        """Invert `to_tiles`."""
        height, width = self.output_size
        rows, columns = self.grid_size
        size = self.tile_size
        tiles = ops.reshape(tiles, (size, size, rows, columns, -1, filters))
        if not self.has_partial_tiles:
            outputs = ops.transpose(tiles, (4, 2, 0, 3, 1, 5))
            return ops.reshape(outputs, (-1, height, width, filters))
        # A gather copies the data once; a transpose and a crop would copy it twice.
        indices = np.arange(size * size * rows * columns, dtype="int32").reshape(tiles.shape[:4])
        indices = indices.transpose(2, 0, 3, 1).reshape(rows * size, -1)[:height, :width]
        batch_size = ops.shape(tiles)[4]
        batch_indices = ops.reshape(ops.arange(batch_size, dtype="int32"), (-1, 1, 1))
        matrix = ops.reshape(tiles, (-1, filters))
        return _gather_rows(matrix, batch_indices + ops.multiply(indices, batch_size))


def _gather_rows(matrix: Tensor, indices: Tensor) -> Tensor:
    # On axis 0, TensorFlow would return a sparse gradient and warn when it is converted to dense.
    return ops.squeeze(ops.take(ops.expand_dims(matrix, 0), indices, axis=1), 0)
