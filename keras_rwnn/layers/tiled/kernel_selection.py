"""The cost model that selects a convolution kernel from static shapes.

The unit of cost is one multiply-add of the stock kernel, which is the backend's convolution. The
constants are fitted to timings of random layers.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

import keras

from keras_rwnn.backend import Tensor
from keras_rwnn.layers.tiled.direct import convolve_by_rows
from keras_rwnn.layers.tiled.fused import convolve_fused
from keras_rwnn.layers.tiled.layout import TileLayout
from keras_rwnn.layers.tiled.tiling import (
    convolve_tiled,
    should_store_transforms,
    supports_karatsuba,
)
from keras_rwnn.layers.tiled.transforms import KARATSUBA_TILE_SIZE, get_transform
from keras_rwnn.processor import is_avx2_only


class KernelSelection(NamedTuple):
    """A `convolve(images, kernel)` and the smallest batch on which it is the fastest kernel."""

    convolve: Callable[[Tensor, Tensor], Tensor]
    min_batch_size: int


class _KernelCost(NamedTuple):
    fixed: float
    per_image: float


class _UnitCosts(NamedTuple):
    """The memory-traffic cost per activation and per weight, and the overhead per small matrix."""

    activation: int
    weight: int
    matrix: int = 0


class _CostModel(NamedTuple):
    """The constants of one kind of processor.

    Attributes:
        fused: The costs of `convolve_fused`, or `None` where it is not used.
        matmul: The cost of a multiply-add in a matrix product.
        dispatch: The overhead of launching several operations instead of one.
        skips_padding: Whether the stock kernel saves time on the products with padding.
    """

    stock: _UnitCosts
    winograd: _UnitCosts
    stored_transform: _UnitCosts
    fused: _UnitCosts | None
    matmul: float
    dispatch: float
    simd_width: int
    skips_padding: bool


# Fitted with AVX-512.
_GENERAL_MODEL = _CostModel(
    stock=_UnitCosts(40, 150),
    winograd=_UnitCosts(138, 70),
    stored_transform=_UnitCosts(75, 50),
    fused=None,
    matmul=0.7,
    dispatch=15e6,
    simd_width=16,
    skips_padding=True,
)
# For training 3x3 kernels with TensorFlow and AVX2, where products cost more relative to memory.
_AVX2_TRAINING_MODEL = _CostModel(
    stock=_UnitCosts(18, 140),
    winograd=_UnitCosts(56, 70),
    stored_transform=_UnitCosts(40, 60),
    fused=_UnitCosts(54, 55, 50_000),
    matmul=0.75,
    dispatch=1e6,
    simd_width=8,
    skips_padding=False,
)
_WINOGRAD_TILE_SIZES = (3, 4, 5, 6)
_STRIDED_TILE_SIZES = (3, 4)
# With more channels or more tiles, the rounding error of a 7x7 tile approaches 1e-4.
_MAX_7X7_TILE_CHANNELS = 256
_FOURIER_COSTS = _UnitCosts(160, 70, 40_000)
_ROW_KERNEL_COST_FACTOR = 1.4  # Relative to the two stock convolutions in `convolve_by_rows`.
_MIN_FUSED_PIXELS = 9  # On smaller feature maps, a dense matrix is as fast and needs no compiling.
_MAX_BFLOAT16_TILE_SIZE = 4  # Rounding errors reach 1.5% at this size, and 6% at the next.

# Relative to the stock kernel, which is most efficient in the forward pass.
_MAX_TRAINING_COST_RATIO = 0.92
_MAX_INFERENCE_COST_RATIO = 0.78

# On 2x2 feature maps, the model underestimates the cost of narrower layers and smaller batches.
_KARATSUBA_MIN_CHANNELS = 129
_KARATSUBA_MIN_BATCH_SIZE = 16

_TYPICAL_BATCH_SIZE = 32
_MAX_BATCH_SIZE = 1024


@lru_cache(maxsize=1024)
def select_kernel(
    image_shape: tuple[int, ...],
    kernel_size: int,
    filters: int,
    padding: str,
    training: bool,
    uses_bfloat16: bool = False,
    stride: int = 1,
    can_compile: bool = False,
) -> KernelSelection | None:
    """Return the kernel of lowest cost for `image_shape`, or `None` if it is the stock kernel.

    Its operands are float32. With `uses_bfloat16`, small tiles are multiplied in bfloat16.
    `can_compile` allows the kernel that calls XLA, which alone supports a `stride` of 2.
    """
    height, width, channels = image_shape
    model = _select_cost_model(kernel_size, training)
    layout = TileLayout((height, width), KARATSUBA_TILE_SIZE, kernel_size, padding, stride)
    fused_costs = model.fused if can_compile and layout.pixel_count >= _MIN_FUSED_PIXELS else None
    if min(layout.output_size) < 1 or (stride > 1 and not fused_costs):
        return None
    stock_cost = _estimate_stock_cost(model, layout, (kernel_size, kernel_size), channels, filters)
    costs: dict[partial[Tensor], _KernelCost] = {}
    if stride == 1:
        row_cost = _estimate_row_kernel_cost(model, layout, channels, filters)
        costs[partial(convolve_by_rows, training=training)] = row_cost
    for tile_size in _list_tile_sizes(layout, channels, filters):
        tile_layout = replace(layout, tile_size=tile_size)
        if fused_costs:
            convolve = partial(convolve_fused, tile_size=tile_size, stride=stride)
        else:
            is_rounded = uses_bfloat16 and tile_size <= _MAX_BFLOAT16_TILE_SIZE
            dtype = "bfloat16" if is_rounded else "float32"
            convolve = partial(
                convolve_tiled, tile_size=tile_size, training=training, product_dtype=dtype
            )
        unit_costs = fused_costs or _select_unit_costs(model, tile_layout, filters, training)
        costs[convolve] = _estimate_tiled_cost(model, unit_costs, tile_layout, channels, filters)
    convolve, cost = min(
        costs.items(), key=lambda item: item[1].fixed + _TYPICAL_BATCH_SIZE * item[1].per_image
    )

    max_ratio = _MAX_TRAINING_COST_RATIO if training else _MAX_INFERENCE_COST_RATIO
    saving_per_image = max_ratio * stock_cost.per_image - cost.per_image
    if saving_per_image <= 0:
        return None
    overhead = cost.fixed + model.dispatch - max_ratio * stock_cost.fixed
    min_batch_size = max(math.ceil(overhead / saving_per_image), 1)
    if max(height, width) <= KARATSUBA_TILE_SIZE:
        min_batch_size = max(min_batch_size, _KARATSUBA_MIN_BATCH_SIZE)
    if min_batch_size > _MAX_BATCH_SIZE:
        return None
    return KernelSelection(partial(convolve, padding=padding), min_batch_size)


def _select_cost_model(kernel_size: int, training: bool) -> _CostModel:
    if training and kernel_size == 3 and keras.backend.backend() == "tensorflow" and is_avx2_only():
        return _AVX2_TRAINING_MODEL
    return _GENERAL_MODEL


def _select_unit_costs(
    model: _CostModel, layout: TileLayout, filters: int, training: bool
) -> _UnitCosts:
    """Return the costs of `convolve_tiled`, which depend on its transform."""
    if layout.kernel_size > 3:
        return _FOURIER_COSTS
    if training and should_store_transforms(layout, filters):
        return model.stored_transform
    return model.winograd


def _list_tile_sizes(layout: TileLayout, channels: int, filters: int) -> tuple[int, ...]:
    if layout.kernel_size != 3:
        return (8, 12, 16, 24, 32)
    if layout.stride > 1:
        return _STRIDED_TILE_SIZES
    if supports_karatsuba(layout) and min(channels, filters) >= _KARATSUBA_MIN_CHANNELS:
        return (KARATSUBA_TILE_SIZE, *_WINOGRAD_TILE_SIZES)
    if max(layout.output_size) == 7 and max(channels, filters) <= _MAX_7X7_TILE_CHANNELS:
        return (*_WINOGRAD_TILE_SIZES, 7)
    return _WINOGRAD_TILE_SIZES


def _estimate_stock_cost(
    model: _CostModel,
    layout: TileLayout,
    kernel_shape: tuple[int, int],
    channels: int,
    filters: int,
) -> _KernelCost:
    """Estimate a stock convolution. Each side of `kernel_shape` is 1 or `layout.kernel_size`."""
    product_count = math.prod(
        size if kernel_size == 1 else _count_axis_products(model, layout, size)
        for size, kernel_size in zip(layout.input_size, kernel_shape, strict=True)
    )
    if layout.stride > 1:  # The gradients cost about one extra output column.
        product_count += product_count // layout.output_size[1]
    activation_count = layout.pixel_count * (channels + filters / layout.stride**2)
    memory_cost = model.stock.activation * activation_count
    return _KernelCost(
        fixed=model.stock.weight * math.prod(kernel_shape) * channels * filters,
        per_image=product_count * channels * _round_up_to_simd_width(model, filters) + memory_cost,
    )


def _estimate_row_kernel_cost(
    model: _CostModel, layout: TileLayout, channels: int, filters: int
) -> _KernelCost:
    size = layout.kernel_size
    row_cost = _estimate_stock_cost(model, layout, (1, size), channels, size * filters)
    shift_cost = _estimate_stock_cost(model, layout, (size, 1), size * filters, filters)
    return _KernelCost(
        fixed=_ROW_KERNEL_COST_FACTOR * (row_cost.fixed + shift_cost.fixed),
        per_image=_ROW_KERNEL_COST_FACTOR * (row_cost.per_image + shift_cost.per_image),
    )


def _estimate_tiled_cost(
    model: _CostModel, unit_costs: _UnitCosts, layout: TileLayout, channels: int, filters: int
) -> _KernelCost:
    matmul_cost = model.matmul * channels * _round_up_to_simd_width(model, filters)
    memory_cost = unit_costs.activation * (channels + filters)
    product_count = layout.patch_size**2
    if layout.stride == 1:
        product_count = get_transform(layout.tile_size, layout.kernel_size).kernel.product_count
    return _KernelCost(
        fixed=product_count * (unit_costs.weight * channels * filters + unit_costs.matrix),
        per_image=product_count * math.prod(layout.grid_size) * (matmul_cost + memory_cost),
    )


def _count_axis_products(model: _CostModel, layout: TileLayout, size: int) -> int:
    """Count the products along an axis of `size` pixels that take time in the stock kernel."""
    kernel_size, margin = layout.kernel_size, layout.margin
    starts = range(-margin, size + margin - kernel_size + 1, layout.stride)
    if not model.skips_padding:
        return len(starts) * kernel_size
    return sum(min(start + kernel_size, size) - max(start, 0) for start in starts)


def _round_up_to_simd_width(model: _CostModel, filters: int) -> int:
    return model.simd_width * math.ceil(filters / model.simd_width)
