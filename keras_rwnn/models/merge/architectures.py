"""Parents for segmentation: the paper's three networks (its figures 3 to 5), and U-Nets."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import keras

from keras_rwnn.backend import Tensor
from keras_rwnn.layers.normalization import BatchNormalization
from keras_rwnn.layers.tiled.conv import TiledConv2D
from keras_rwnn.models.blocks import apply_preprocessing, validate_image_shape
from keras_rwnn.models.merge.widths import (
    BUDGET_TOLERANCE,
    WIDTH_ALIGNMENT,
    fit_aligned_widths,
    fit_widths,
)
from keras_rwnn.validation import validate_int

PAPER_PARAMETER_COUNT = 1_100_000

_PARENT_KERNEL_SIZES = ((7,) * 8, (3,) * 6, (3, 5, 7, 9, 11))
_BATCH_NORM_PARAMETERS_PER_CHANNEL = 4

# The number of resolutions and the bottleneck kernel of each U-Net parent.
_UNET_PARENTS = ((3, 7), (4, 5), (5, 3))
UNET_PARENT_STRIDE = 2 ** (_UNET_PARENTS[-1][0] - 1)
_MAX_UNET_LEVELS = 8


def iris_parents(
    input_shape: Sequence[int | None] = (96, 128, 1),
    parameters: int = PAPER_PARAMETER_COUNT,
    *,
    classes: int = 1,
    preprocessing: keras.Layer | None = None,
) -> list[keras.Model]:
    """Return the paper's parents: 8 layers of 7x7, 6 of 3x3, and 3x3 growing to 11x11.

    Batch norm and ReLU follow every convolution but the last, and the image size is constant.
    The paper does not specify widths, so they are near-uniform and scaled to `parameters`.

    Args:
        input_shape: Height, width and channels. Height and width may be None.
        parameters: The parameter count of each network. The default follows the authors' later
            networks.
        classes: 1 gives a sigmoid mask; more give a softmax over that many classes.
        preprocessing: A layer such as `Rescaling`. Each network gets a copy.
    """
    shape = validate_image_shape(input_shape)
    classes, parameters = validate_int("classes", classes), validate_int("parameters", parameters)
    parents = []
    for number, kernel_sizes in enumerate(_PARENT_KERNEL_SIZES, 1):
        count_parameters = partial(_count_stack_parameters, kernel_sizes, shape[-1], classes)
        widths = fit_widths([1] * (len(kernel_sizes) - 1), count_parameters, parameters)
        _validate_budget(count_parameters(widths), parameters, f"parent{number}")
        inputs = keras.Input(shape)
        x = apply_preprocessing(inputs, preprocessing, getattr(preprocessing, "name", ""))
        for kernel_size, width in zip(kernel_sizes[:-1], widths, strict=True):
            x = _apply_conv_block(x, width, kernel_size)
        x = _apply_output_layers(x, classes, kernel_sizes[-1])
        parents.append(keras.Model(inputs, x, name=f"parent{number}"))
    return parents


def build_unet_parents(
    input_shape: Sequence[int | None],
    parameters: int = 60_000,
    *,
    classes: int = 1,
    preprocessing: keras.Layer | None = None,
) -> list[keras.Model]:
    """Return three U-Nets of equal size, to be merged with `rebuild="all"`.

    They have 3, 4 and 5 resolutions, and a 7x7, 5x5 and 3x3 kernel in the bottleneck. Their other
    layers are alike, so the merged network computes the expensive high resolutions only once.

    Args:
        input_shape: Height, width and channels. Height and width are multiples of 16, or None.
        parameters: The parameter count of each network, met within 5%.
        classes: 1 gives a sigmoid mask; more give a softmax over that many classes.
        preprocessing: A layer such as `Rescaling`. Each network gets a copy.
    """
    shape = _validate_unet_shape(input_shape, UNET_PARENT_STRIDE)
    parents = []
    for number, (levels, kernel_size) in enumerate(_UNET_PARENTS, 1):
        # Doubling would leave the high resolutions of the deepest parent too narrow.
        widths = [WIDTH_ALIGNMENT * (level + 1) for level in range(levels)]
        parents.append(
            _build_scaled_unet(
                shape, parameters, widths, kernel_size, classes, preprocessing, f"parent{number}"
            )
        )
    return parents


def build_unet(
    input_shape: Sequence[int | None],
    parameters: int = 60_000,
    *,
    levels: int = 4,
    classes: int = 1,
    preprocessing: keras.Layer | None = None,
    name: str = "unet",
) -> keras.Model:
    """Return a plain U-Net with `levels` resolutions, 3x3 kernels and widths that double.

    The other arguments are those of `build_unet_parents`, and widths are rounded in the same way.
    """
    levels = validate_int("levels", levels, 2, _MAX_UNET_LEVELS)
    shape = _validate_unet_shape(input_shape, 2 ** (levels - 1))
    widths = [WIDTH_ALIGNMENT * 2**level for level in range(levels)]
    return _build_scaled_unet(shape, parameters, widths, 3, classes, preprocessing, name)


def _validate_unet_shape(input_shape: Sequence[int | None], stride: int) -> tuple[Any, ...]:
    shape = validate_image_shape(input_shape)
    if any(side is not None and (side < 1 or side % stride) for side in shape[:2]):
        raise ValueError(
            f"The height and width of input_shape must be positive multiples of {stride}, or "
            f"None; received input_shape={shape}. Pad or resize the images."
        )
    return shape


def _build_scaled_unet(
    shape: tuple[Any, ...],
    parameters: int,
    level_widths: Sequence[int],
    bottleneck_kernel: int,
    classes: int,
    preprocessing: keras.Layer | None,
    name: str,
) -> keras.Model:
    """Return a U-Net whose widths are proportional to `level_widths`."""
    classes, parameters = validate_int("classes", classes), validate_int("parameters", parameters)
    inputs = keras.Input(shape)
    x = apply_preprocessing(inputs, preprocessing, getattr(preprocessing, "name", ""))
    count_parameters = partial(_count_unet_parameters, bottleneck_kernel, x.shape[-1], classes)
    *widths, bottleneck_width = fit_aligned_widths(level_widths, count_parameters, parameters)
    _validate_budget(count_parameters([*widths, bottleneck_width]), parameters, name)

    skips = []
    for width in widths:
        skips.append(_apply_conv_block(_apply_conv_block(x, width), width))
        x = keras.layers.MaxPooling2D()(skips[-1])
    x = _apply_conv_block(x, bottleneck_width)
    x = _apply_conv_block(x, bottleneck_width, bottleneck_kernel)
    for width in reversed(widths):
        x = keras.layers.Conv2DTranspose(width, 2, strides=2, use_bias=False)(x)
        x = keras.layers.Concatenate()([skips.pop(), x])
        x = _apply_conv_block(_apply_conv_block(x, width), width)
    return keras.Model(inputs, _apply_output_layers(x, classes, 1), name=name)


def _count_unet_parameters(
    bottleneck_kernel: int, channels: int, classes: int, widths: Sequence[int]
) -> int:
    first_convolutions = sum(
        9 * inputs * outputs for inputs, outputs in pairwise([channels, *widths])
    )
    # The second encoder convolution, the upsampling and the two decoder convolutions.
    other_convolutions = sum(
        (9 + 18 + 9) * width**2 + 4 * width * deeper_width
        for width, deeper_width in pairwise(widths)
    )
    bottleneck = (bottleneck_kernel * widths[-1]) ** 2
    batch_norm = _BATCH_NORM_PARAMETERS_PER_CHANNEL * (4 * sum(widths[:-1]) + 2 * widths[-1])
    output_layer = (widths[0] + 1) * classes
    return first_convolutions + other_convolutions + bottleneck + batch_norm + output_layer


def _apply_conv_block(x: Tensor, width: int, kernel_size: int = 3) -> Tensor:
    x = TiledConv2D(width, kernel_size, padding="same", use_bias=False)(x)
    return keras.layers.ReLU()(BatchNormalization(momentum=0.9)(x))


def _apply_output_layers(x: Tensor, classes: int, kernel_size: int) -> Tensor:
    x = TiledConv2D(classes, kernel_size, padding="same")(x)
    return keras.layers.Activation("sigmoid" if classes == 1 else "softmax", dtype="float32")(x)


def _validate_budget(parameter_count: int, parameters: int, name: str) -> None:
    if abs(parameter_count / parameters - 1) > BUDGET_TOLERANCE:
        raise ValueError(
            f"parameters={parameters} is too few: the nearest size of {name} is "
            f"{parameter_count}. Increase it."
        )


def _count_stack_parameters(
    kernel_sizes: Sequence[int], channels: int, classes: int, widths: Sequence[int]
) -> int:
    layer_sizes = zip(kernel_sizes, pairwise([channels, *widths, classes]), strict=True)
    kernel_parameter_count = sum(
        kernel_size**2 * inputs * outputs for kernel_size, (inputs, outputs) in layer_sizes
    )
    return kernel_parameter_count + _BATCH_NORM_PARAMETERS_PER_CHANNEL * sum(widths) + classes
