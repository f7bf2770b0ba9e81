"""A `Conv2D` that selects between the backend's kernel and faster CPU kernels."""

from functools import partial

import keras
from keras import ops

from keras_rwnn.backend import Tensor, is_cpu_only
from keras_rwnn.layers.scheduling import is_tracing_without_xla
from keras_rwnn.layers.tiled.direct import convolve_directly
from keras_rwnn.layers.tiled.kernel_selection import KernelSelection, select_kernel
from keras_rwnn.processor import has_bfloat16_matrix_unit, has_bfloat16_products

# Training with an unknown batch size assumes this size, to avoid tracing two kernels' gradients.
ASSUMED_BATCH_SIZE = 16


@keras.saving.register_keras_serializable("keras_rwnn")
class TiledConv2D(keras.layers.Conv2D):
    """`keras.layers.Conv2D` with the same arguments, weights and results, but faster on a CPU.

    Kernel selection depends only on shape, dtype, device, execution mode and the processor's
    instruction sets, so results are reproducible.
    """

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        if not self._has_cpu_kernels():
            return super().call(inputs)
        selection = self.kernel_for(tuple(inputs.shape), bool(training))
        kernel = ops.copy(self.kernel)  # Read the variable once, outside both branches.
        if selection or not has_bfloat16_products():
            inputs, kernel = ops.cast(inputs, "float32"), ops.cast(kernel, "float32")
        outputs = ops.cast(
            self._convolve(inputs, kernel, selection, bool(training)), self.compute_dtype
        )
        return self.activation(outputs + self.bias if self.use_bias else outputs)

    def kernel_for(
        self, shape: tuple[int | None, ...], training: bool = True
    ) -> KernelSelection | None:
        """Return the kernel selected for inputs of `shape`, or `None` for the stock kernel.

        The compiled kernel is a candidate only while TensorFlow traces a graph without XLA.
        """
        batch_size, *image_shape = shape
        static_shape = tuple(size for size in image_shape if isinstance(size, int))
        kernel_size = self.kernel_size[0]
        if not (
            self._has_cpu_kernels()
            and self.kernel_size == (kernel_size, kernel_size)
            and kernel_size % 2 == 1
            and kernel_size > 1
            and self.strides in ((1, 1), (2, 2))
            and len(static_shape) == len(image_shape) == 3
        ):
            return None
        uses_bfloat16 = self.compute_dtype == "bfloat16" and has_bfloat16_products()
        selection = select_kernel(
            static_shape,
            kernel_size,
            self.filters,
            self.padding,
            training,
            uses_bfloat16,
            self.strides[0],
            can_compile=training and is_tracing_without_xla(),
        )
        if selection and isinstance(batch_size, int) and batch_size < selection.min_batch_size:
            return None
        return selection

    def _has_cpu_kernels(self) -> bool:
        """Return whether this package's kernels support the layer's settings and device."""
        return (
            self.dilation_rate == (1, 1)
            and self.groups == 1
            and type(self).convolution_op is keras.layers.Conv2D.convolution_op  # Not overridden.
            and self.data_format == "channels_last"
            and (
                self.compute_dtype == "float32"
                or (self.compute_dtype == "bfloat16" and not has_bfloat16_matrix_unit())
            )
            and is_cpu_only()
        )

    def _convolve(
        self, inputs: Tensor, kernel: Tensor, selection: KernelSelection | None, training: bool
    ) -> Tensor:
        convolve_stock = partial(
            convolve_directly, inputs, kernel, self.strides, self.padding, training
        )
        if selection is None:
            return convolve_stock()
        convolve = partial(selection.convolve, inputs, kernel)
        assumed_batch_size = ASSUMED_BATCH_SIZE if training else 1
        if isinstance(inputs.shape[0], int) or selection.min_batch_size <= assumed_batch_size:
            return convolve()
        is_large_batch = ops.greater_equal(ops.shape(inputs)[0], selection.min_batch_size)
        return ops.cond(is_large_batch, convolve, convolve_stock)
