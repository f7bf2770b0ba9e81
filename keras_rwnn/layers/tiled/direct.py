"""Convolutions that use the backend's own kernels."""

import math

import keras
import numpy as np
from keras import ops

from keras_rwnn.backend import Tensor
from keras_rwnn.processor import is_avx2_only

_MAX_ONEDNN_KERNEL_WIDTH = 13


def convolve_directly(
    images: Tensor,
    kernel: Tensor,
    strides: tuple[int, ...] = (1, 1),
    padding: str = "same",
    training: bool = True,
) -> Tensor:
    """Convolve channels-last `images` on a CPU, avoiding oneDNN's slow cases with AVX2."""
    if training and keras.backend.backend() == "tensorflow" and is_avx2_only():
        if tuple(kernel.shape[:2]) == strides == (1, 1):
            return _convolve_pointwise(images, kernel)
        if _has_slow_onednn_gradient(images, kernel):
            return _convolve_without_onednn(images, kernel, strides, padding)
    return ops.conv(images, kernel, strides, padding, "channels_last")


def _convolve_pointwise(images: Tensor, kernel: Tensor) -> Tensor:
    """Apply a 1x1 `kernel` as one matrix product, which trains faster than the convolution."""
    *_, channels, filters = kernel.shape
    pixels = ops.matmul(ops.reshape(images, (-1, channels)), ops.reshape(kernel, (channels, -1)))
    return ops.reshape(pixels, (*ops.shape(images)[:3], filters))


def _convolve_without_onednn(
    images: Tensor, kernel: Tensor, strides: tuple[int, ...], padding: str
) -> Tensor:
    import tensorflow as tf

    pad_width = [(0, 0)] * 4
    if padding == "same":
        for axis, stride in enumerate(strides):
            size = images.shape[axis + 1]
            total = max((math.ceil(size / stride) - 1) * stride + kernel.shape[axis] - size, 0)
            pad_width[axis + 1] = (total // 2, total - total // 2)
    # TensorFlow does not pass a convolution with explicit padding to oneDNN.
    return tf.nn.conv2d(images, kernel, list(strides), pad_width)


def _has_slow_onednn_gradient(images: Tensor, kernel: Tensor) -> bool:
    """Return whether oneDNN has no AVX2 code for the kernel's gradient: it is 10 times slower."""
    height, width = images.shape[1:3]
    return None not in (height, width) and (
        kernel.shape[0] > height or kernel.shape[1] > _MAX_ONEDNN_KERNEL_WIDTH
    )


def convolve_by_rows(
    images: Tensor, kernel: Tensor, padding: str = "same", training: bool = True
) -> Tensor:
    """Apply each row of `kernel` as a separate filter, then shift and sum the results.

    This fills the SIMD lanes that the stock kernel leaves empty when there are few filters.
    """
    rows, columns, channels, filters = kernel.shape
    row_kernel = ops.reshape(ops.transpose(kernel, (1, 2, 0, 3)), (1, columns, channels, -1))
    identity = np.eye(rows * filters, dtype="float32").reshape(-1, rows, 1, filters)
    shift_kernel = identity.transpose(1, 2, 0, 3)
    row_outputs = convolve_directly(images, row_kernel, padding=padding, training=training)
    return convolve_directly(row_outputs, shift_kernel, padding=padding, training=False)
