"""Convolution as a few large matrix products over transformed tiles."""

from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_rwnn.backend import Tensor
from keras_rwnn.layers.scheduling import add_control_dependency
from keras_rwnn.layers.tiled.layout import TileLayout
from keras_rwnn.layers.tiled.transforms import (
    KARATSUBA_TILE_SIZE,
    LinearMap,
    Transform,
    get_transform,
)

# Up to this size, one dense product over the feature map is faster than gathering patches.
_MAX_DENSE_PIXELS = 64
_MAX_STORED_FILTERS = 256


def convolve_tiled(
    images: Tensor,
    kernel: Tensor,
    tile_size: int,
    padding: str = "same",
    training: bool = True,
    *,
    product_dtype: str = "float32",
) -> Tensor:
    """Convolve channels-last float32 `images` with a square `kernel` of odd size, at stride 1.

    The transforms are computed in float32, and the products between them in `product_dtype`.
    """
    kernel_size = kernel.shape[0]
    kernel_map = get_transform(tile_size, kernel_size).kernel
    layout = TileLayout(tuple(images.shape[1:3]), tile_size, kernel_size, padding)
    if (tile_size, kernel_size) == (KARATSUBA_TILE_SIZE, 3) and not supports_karatsuba(layout):
        raise ValueError(
            f"tile_size={tile_size} supports only feature maps of up to {tile_size}x{tile_size} "
            f'with padding="same"; received {layout.input_size} with padding={padding!r}. Increase '
            "`tile_size`."
        )

    # A custom gradient would break JAX's transformations, and a branch of an exported graph.
    allows_custom_gradient = training and keras.backend.backend() == "tensorflow"
    forward, backward = _MatrixTransforms(layout), _MatrixTransforms(layout.get_backward_layout())

    def multiply_operands(left: Tensor, right: Tensor) -> Tensor:
        products = ops.matmul(ops.cast(left, product_dtype), ops.cast(right, product_dtype))
        return ops.cast(products, "float32")

    def compute_outputs(images: Tensor, kernel: Tensor) -> Tensor:
        patches = forward.transform_patches(images)
        weights = _transform_kernel(kernel_map, add_control_dependency(kernel, patches))
        return forward.assemble_outputs(multiply_operands(patches, weights))

    if should_store_transforms(layout, kernel.shape[3]) or not allows_custom_gradient:
        return compute_outputs(images, kernel)

    # The gradient is a convolution with the flipped kernel. In that form it needs only `images`
    # and `kernel`, so their transforms, which are 2 to 4 times larger, are not stored.
    @ops.custom_gradient
    def convolve_images(images: Tensor, kernel: Tensor) -> tuple[Tensor, Any]:
        def compute_gradients(upstream: Tensor) -> tuple[Tensor, Tensor]:
            patches = backward.transform_patches(ops.convert_to_tensor(upstream))
            flipped_map = kernel_map.flip()

            tiles = backward.transform_tiles(add_control_dependency(images, patches))
            kernel_products = multiply_operands(ops.swapaxes(tiles, 1, 2), patches)
            kernel_gradient = _apply_transposed_map(flipped_map, kernel_products)

            delayed_kernel = add_control_dependency(kernel, kernel_gradient)
            weights = _transform_transposed_kernel(flipped_map, delayed_kernel)
            image_gradient = backward.assemble_outputs(multiply_operands(patches, weights))
            return image_gradient, ops.reshape(kernel_gradient, kernel.shape)

        return compute_outputs(images, kernel), compute_gradients

    # `custom_gradient` requires tensors, so variables are read first.
    return convolve_images(ops.copy(images), ops.copy(kernel))


def supports_karatsuba(layout: TileLayout) -> bool:
    """Return whether the border of a 4x4 patch is all padding, as Karatsuba's transform assumes."""
    return max(layout.input_size) <= KARATSUBA_TILE_SIZE and layout.padding == "same"


def should_store_transforms(layout: TileLayout, filters: int) -> bool:
    """Return whether the transformed operands are small enough to store for the backward pass.

    Automatic differentiation stores them, and so needs one pass fewer than the custom gradient.
    """
    is_small_kernel = filters <= _MAX_STORED_FILTERS or layout.tile_size == KARATSUBA_TILE_SIZE
    return _uses_dense_transform(layout) and not layout.has_partial_tiles and is_small_kernel


def _uses_dense_transform(layout: TileLayout) -> bool:
    patch_map = get_transform(layout.tile_size, layout.kernel_size).patch
    return patch_map.row_matrix is None and layout.pixel_count <= _MAX_DENSE_PIXELS


@dataclass(frozen=True)
class _MatrixTransforms:
    """The transforms as matrix products, to and from (products, tiles * batch, channels)."""

    layout: TileLayout

    @property
    def _transform(self) -> Transform:
        return get_transform(self.layout.tile_size, self.layout.kernel_size)

    def transform_patches(self, inputs: Tensor) -> Tensor:
        layout, linear_map = self.layout, self._transform.patch
        if _uses_dense_transform(layout):
            one_hot = layout.compute_patch_indices()[..., None] == np.arange(layout.pixel_count)
            matrix = np.tensordot(linear_map.matrices, one_hot, 1).reshape(-1, layout.pixel_count)
            patches = _apply_matrices(matrix, layout.to_pixel_matrix(inputs))
        else:
            patches = _apply_map(linear_map, layout.to_patches(inputs))
        return ops.reshape(patches, (linear_map.product_count, -1, inputs.shape[-1]))

    def transform_tiles(self, outputs: Tensor) -> Tensor:
        """Apply the transpose of `assemble_outputs`."""
        linear_map = self._transform.output
        tiles = _apply_map(linear_map, self.layout.to_tiles(outputs))
        return ops.reshape(tiles, (linear_map.product_count, -1, outputs.shape[-1]))

    def assemble_outputs(self, products: Tensor) -> Tensor:
        """Transform `products` back to tiles, and join the tiles into feature maps."""
        tiles = _apply_transposed_map(self._transform.output, products)
        return self.layout.from_tiles(tiles, products.shape[-1])


def _transform_kernel(linear_map: LinearMap, kernel: Tensor) -> Tensor:
    """Return the transformed kernel, as (products, channels, filters)."""
    weights = _apply_map(linear_map, kernel)
    return ops.reshape(weights, (linear_map.product_count, *kernel.shape[2:]))


def _transform_transposed_kernel(linear_map: LinearMap, kernel: Tensor) -> Tensor:
    """Return the transformed kernel, as (products, filters, channels)."""
    if linear_map.row_matrix is None:  # This transpose is folded into the following product.
        return ops.swapaxes(_transform_kernel(linear_map, kernel), 1, 2)
    return _transform_kernel(linear_map, ops.swapaxes(kernel, 2, 3))


def _apply_map(linear_map: LinearMap, x: Tensor) -> Tensor:
    """Apply `linear_map` to the two leading spatial axes of `x`, which may be flattened."""
    if linear_map.row_matrix is not None:
        x = _apply_matrices(linear_map.row_matrix, x)
    return _apply_matrices(linear_map.matrices, x)


def _apply_transposed_map(linear_map: LinearMap, x: Tensor) -> Tensor:
    x = _apply_matrices(linear_map.matrices.swapaxes(-1, -2), x)
    return x if linear_map.row_matrix is None else _apply_matrices(linear_map.row_matrix.T, x)


def _apply_matrices(matrices: np.ndarray, x: Tensor) -> Tensor:
    return ops.matmul(matrices, ops.reshape(x, (*matrices.shape[:-2], matrices.shape[-1], -1)))
