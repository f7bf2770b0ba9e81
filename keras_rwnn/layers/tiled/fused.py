"""Winograd's convolution as XLA programs, for training with TensorFlow on a CPU.

Each transform is a loop along one axis that reads the tiles in place, so feature maps are never
padded, transposed or gathered. The gradients apply the transposes of the same transforms.
"""

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any

import numpy as np
from keras import ops

from keras_rwnn.backend import Tensor
from keras_rwnn.layers.scheduling import add_control_dependency, fuse_operations, prevent_fusion
from keras_rwnn.layers.tiled.layout import TileLayout
from keras_rwnn.layers.tiled.transforms import get_axis_matrices

# The transformed operands are larger than the originals. Up to these element counts they are
# stored for the backward pass; above them they are computed again.
_MAX_STORED_PATCH_ELEMENTS = 24_000  # Per image.
_MAX_STORED_KERNEL_ELEMENTS = 1_000_000


def convolve_fused(
    images: Tensor, kernel: Tensor, tile_size: int, padding: str = "same", stride: int = 1
) -> Tensor:
    """Convolve channels-last float32 `images` with a 3x3 `kernel`, inside a `tf.function`."""
    import tensorflow as tf

    layout = TileLayout(tuple(images.shape[1:3]), tile_size, 3, padding, stride)
    convolution = _create_convolution(layout, *kernel.shape[2:])

    @ops.custom_gradient
    def convolve_images(images: Tensor, kernel: Tensor) -> tuple[Tensor, Any]:
        outputs, stored_patches, stored_weights = convolution.run_forward(images, kernel)

        # These are separate programs, so that TensorFlow can prune a gradient that is not used.
        def compute_gradients(upstream: Tensor) -> tuple[Tensor, Tensor]:
            tiles = convolution.transform_tiles(upstream)
            patches = stored_patches
            if patches is None:
                patches = convolution.transform_patches(add_control_dependency(images, upstream))
            products = _create_transposed_matmul()(patches, tiles)
            kernel_gradient = convolution.assemble_kernel(products)
            if stored_patches is None:  # Free large patches before the next layer allocates more.
                tiles = add_control_dependency(tiles, kernel_gradient)
            image_gradient = convolution.compute_image_gradient(tiles, kernel, stored_weights)
            return tf.ensure_shape(image_gradient, images.shape), kernel_gradient

        return outputs, compute_gradients

    # `custom_gradient` requires tensors, so variables are read first.
    outputs = convolve_images(ops.copy(images), ops.copy(kernel))
    return tf.ensure_shape(outputs, (images.shape[0], *layout.output_size, kernel.shape[3]))


@dataclass(frozen=True, eq=False)
class _WindowTransform:
    """A matrix applied along both axes to each window of a feature map.

    Attributes:
        matrix: Has a row for each product along one axis, and a column for each window pixel.
        stride: The distance between windows.
        margins: The zero padding before the first row and the first column.
        grid_size: The number of rows and columns of windows.
        shape: The (height, width, channels) of the feature map.
    """

    matrix: np.ndarray
    stride: int
    margins: Sequence[int]
    grid_size: Sequence[int]
    shape: Sequence[int]

    def apply(self, x: Tensor) -> Tensor:
        """Map feature maps to (products, batch * windows, channels)."""
        (height, width, channels), product_count = self.shape, len(self.matrix)
        x = ops.reshape(x, (-1, height, width * channels))
        # With the products next to each other, the rows that they share stay in the cache.
        x = prevent_fusion(_combine_terms(self._list_window_terms(x, 0), axis=2))
        x = ops.swapaxes(ops.reshape(x, (-1, product_count, width, channels)), 0, 1)
        x = _combine_terms(self._list_window_terms(x, 1), axis=1)
        return prevent_fusion(ops.reshape(x, (product_count**2, -1, channels)))

    def apply_transpose(self, x: Tensor) -> Tensor:
        """Map (products, batch * windows, channels) to feature maps. Overlapping windows add up."""
        (height, width, channels), product_count = self.shape, len(self.matrix)
        padded_height, padded_width = (
            math.ceil(size / self.stride) * self.stride for size in (height, width)
        )
        x = ops.reshape(x, (product_count, product_count, -1, self.grid_size[1], channels))
        products = [x[:, index] for index in range(product_count)]
        x = prevent_fusion(_combine_terms(self._list_overlap_terms(products, 1), axis=3))
        x = ops.reshape(x, (product_count, -1, self.grid_size[0], padded_width * channels))
        products = [x[index, :, :, : width * channels] for index in range(product_count)]
        x = _combine_terms(self._list_overlap_terms(products, 0), axis=2)
        return ops.reshape(x, (-1, padded_height, width, channels))[:, :height]

    def _list_window_terms(self, x: Tensor, axis: int) -> list[tuple[Tensor, np.ndarray]]:
        """Pair each pixel of the windows along the spatial `axis` with its column of `matrix`."""
        first_indices = self.stride * np.arange(self.grid_size[axis]) - self.margins[axis]
        return [
            (_slice_padded(x, axis + 1, first_indices + offset, self.stride), column)
            for offset, column in enumerate(self.matrix.T)
        ]

    def _list_overlap_terms(
        self, products: Sequence[Tensor], axis: int
    ) -> list[tuple[Tensor, np.ndarray]]:
        """Pair each product with the coefficients that it adds to a block of `stride` pixels.

        A block receives from its own window and from the two neighboring windows.
        """
        block_indices = np.arange(math.ceil(self.shape[axis] / self.stride))
        padded_matrix = np.pad(self.matrix, ((0, 0), (self.stride, 2 * self.stride)))
        terms = []
        for shift in (-1, 0, 1):
            start = self.margins[axis] + (1 - shift) * self.stride
            rows = padded_matrix[:, start : start + self.stride]
            terms += [
                (_slice_padded(product, axis + 1, block_indices + shift, 1), row)
                for product, row in zip(products, rows, strict=True)
                if row.any()
            ]
        return terms


class _Convolution:
    """The passes of one shape of convolution. Each public attribute is one XLA program."""

    def __init__(self, layout: TileLayout, channels: int, filters: int) -> None:
        size, grid_size = layout.tile_size, layout.grid_size
        patch, kernel, output = get_axis_matrices(size, layout.stride)
        input_shape, output_shape = (*layout.input_size, channels), (*layout.output_size, filters)
        margins = layout.leading_margins
        self._patch = _WindowTransform(patch, size * layout.stride, margins, grid_size, input_shape)
        self._output = _WindowTransform(output, size, (0, 0), grid_size, output_shape)
        self._kernel = _WindowTransform(kernel, 3, (0, 0), (1, 1), (3, 3, channels * filters))
        self._matrix_shape = channels, filters
        tile_elements = len(patch) ** 2 * channels
        self._stores_patches = tile_elements * math.prod(grid_size) <= _MAX_STORED_PATCH_ELEMENTS
        self._stores_weights = tile_elements * filters <= _MAX_STORED_KERNEL_ELEMENTS
        self.run_forward = fuse_operations(self._run_forward)
        self.transform_patches = fuse_operations(self._patch.apply)
        self.transform_tiles = fuse_operations(self._output.apply)
        self.compute_image_gradient = fuse_operations(self._compute_image_gradient)
        self.assemble_kernel = fuse_operations(self._assemble_kernel)

    def _run_forward(self, images: Tensor, kernel: Tensor) -> tuple[Tensor, ...]:
        """Return the outputs, and the patches and weights or `None` for those not stored."""
        patches, weights = self._patch.apply(images), self._transform_kernel(kernel)
        return (
            self._output.apply_transpose(ops.matmul(patches, weights)),
            patches if self._stores_patches else None,
            weights if self._stores_weights else None,
        )

    def _compute_image_gradient(self, tiles: Tensor, kernel: Tensor, weights: Tensor) -> Tensor:
        weights = self._transform_kernel(kernel) if weights is None else weights
        return self._patch.apply_transpose(ops.matmul(tiles, ops.swapaxes(weights, 1, 2)))

    def _assemble_kernel(self, weights: Tensor) -> Tensor:
        """Apply the transpose of the kernel's transform."""
        return ops.reshape(self._kernel.apply_transpose(weights), (3, 3, *self._matrix_shape))

    def _transform_kernel(self, kernel: Tensor) -> Tensor:
        return ops.reshape(self._kernel.apply(kernel), (-1, *self._matrix_shape))


_create_convolution = cache(_Convolution)  # Layers of equal shape share the compiled programs.


@cache
def _create_transposed_matmul() -> Any:
    """Return a batched `left.T @ right`, which TensorFlow traces once for each shape.

    With a transposed `left`, a `MatMul` for each pair is faster than `BatchMatMul` and XLA.
    """
    import tensorflow as tf

    def multiply_pairs(left: Tensor, right: Tensor) -> Tensor:
        pairs = zip(tf.unstack(left), tf.unstack(right), strict=True)
        return tf.stack([tf.matmul(a, b, transpose_a=True) for a, b in pairs])

    return tf.function(multiply_pairs, autograph=False)


def _slice_padded(x: Tensor, axis: int, indices: np.ndarray, step: int) -> Tensor | None:
    """Take `indices`, which are `step` apart, with zeros out of bounds; `None` if all are."""
    valid_indices = indices[(indices >= 0) & (indices < x.shape[axis])].tolist()
    if not valid_indices:
        return None
    pad_width = [(0, 0)] * len(x.shape)
    pad_width[axis] = int(np.sum(indices < 0)), int(np.sum(indices >= x.shape[axis]))
    selection = slice(valid_indices[0], valid_indices[-1] + 1, step)
    return ops.pad(x[(slice(None),) * axis + (selection,)], pad_width)


def _combine_terms(terms: Iterable[tuple[Tensor | None, np.ndarray]], axis: int) -> Tensor:
    """Sum the outer products of each tensor with its coefficients, which form a new `axis`."""
    outer_products = (
        ops.expand_dims(x, axis) * coefficients.reshape(-1, *[1] * (len(x.shape) - axis))
        for x, coefficients in terms
        if x is not None
    )
    return reduce(operator.add, outer_products)
