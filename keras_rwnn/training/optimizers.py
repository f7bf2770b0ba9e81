"""Optimizers: Muon for convolution kernels, and a wrapper that combines several optimizers."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, reduce
from typing import Any, Literal

import keras
from keras import ops

from keras_rwnn.backend import Tensor
from keras_rwnn.layers.scheduling import is_tracing_without_xla
from keras_rwnn.validation import validate_float

# The Newton-Schulz polynomial of Muon's authors, steepest at 0 rather than exact at 1.
_A, _B, _C = 3.4445, -4.775, 2.0315
_ITERATIONS = 3

type _KernelLayout = Literal["standard", "depthwise", "transposed"]
_LAYER_LAYOUTS: dict[type[keras.Layer], _KernelLayout] = {
    keras.layers.Conv2D: "standard",
    keras.layers.DepthwiseConv2D: "depthwise",
    keras.layers.Conv2DTranspose: "transposed",
}


@keras.saving.register_keras_serializable("keras_rwnn")
class ConvMuon(keras.optimizers.SGD):
    """SGD whose step for each 2D convolution kernel has about the same length in every direction.

    A kernel's momentum is approximately orthogonalized, so its step does not depend on the
    gradient's magnitude. This suits kernels followed by batch normalization. Build them with
    `l2=0`, since this optimizer decays them. All other weights, including dense kernels, take a
    plain SGD step without that decay.

    The orthogonalized matrix has a vector for each output channel, also for grouped, depthwise and
    transposed kernels. A `Chain` identifies the last two by their layers. In a model's own `fit`,
    they are identified by Keras's default layer names; a layer with another name is treated as
    depthwise if its kernel's last axis has size 1.

    Args:
        learning_rate: A number or a schedule, as for SGD.
        momentum: Above 0, and at most 1.
        nesterov: As for SGD.
        kernel_step: The length of a kernel's step, as a multiple of the learning rate.
        kernel_decay: The fraction of a kernel that a step of length 1 removes. A good value is
            12 / steps_per_epoch, at most 0.3.
        **kwargs: The keyword arguments of `keras.optimizers.Optimizer`.
    """

    def __init__(
        self,
        learning_rate: Any = 0.1,
        momentum: float = 0.9,
        nesterov: bool = True,
        kernel_step: float = 0.4,
        kernel_decay: float = 0.1,
        **kwargs: Any,
    ) -> None:
        if not momentum:
            raise ValueError(f"momentum must be above 0; received momentum={momentum}.")
        super().__init__(learning_rate, momentum, nesterov, **{"name": "conv_muon", **kwargs})
        self.kernel_step = validate_float("kernel_step", kernel_step)
        self.kernel_decay = validate_float("kernel_decay", kernel_decay, allow_zero=True)
        self._layer_layouts: dict[int, _KernelLayout] = {}

    def register_layers(self, layers: Iterable[keras.Layer]) -> None:
        """Take the layout of these layers' kernels from their classes, instead of their names."""
        for layer in layers:
            for layer_class, layout in _LAYER_LAYOUTS.items():
                if isinstance(layer, layer_class) and layer.built:
                    self._layer_layouts[id(layer.kernel)] = layout

    def update_step(self, gradient: Tensor, variable: Any, learning_rate: Tensor) -> None:
        if len(variable.shape) == 4:
            self._update_kernel(gradient, variable, learning_rate)
        elif is_tracing_without_xla():
            self._update_with_fused_sgd(gradient, variable, learning_rate)
        else:
            super().update_step(gradient, variable, learning_rate)

    def _update_kernel(self, gradient: Tensor, variable: Any, learning_rate: Tensor) -> None:
        gradient = ops.cast(gradient, variable.dtype)
        index = self._get_variable_index(variable)
        momentum_buffer = self.momentums[index]
        velocity = self.momentum * momentum_buffer + gradient
        self.assign(momentum_buffer, velocity)
        direction = self.momentum * velocity + gradient if self.nesterov else velocity
        length = self.kernel_step * ops.cast(learning_rate, variable.dtype)
        kernel = self._trainable_variables[index]  # On TensorFlow, `variable` has no path.
        layout = self._layer_layouts.get(id(kernel)) or _infer_kernel_layout(kernel)
        orthogonalize = (
            _create_shared_orthogonalization()
            if is_tracing_without_xla()
            else _orthogonalize_kernel
        )
        step = orthogonalize(direction, layout, length)
        decayed_kernel = ops.multiply(variable, 1 - length * self.kernel_decay)
        self.assign(variable, decayed_kernel - step)

    def _update_with_fused_sgd(
        self, gradient: Tensor, variable: Any, learning_rate: Tensor
    ) -> None:
        """Take SGD's step in one operation, which is far quicker to trace than Keras's dozen."""
        import tensorflow as tf

        tf.raw_ops.ResourceApplyKerasMomentum(
            var=variable.handle,
            accum=self.momentums[self._get_variable_index(variable)].handle,
            lr=ops.cast(learning_rate, variable.dtype),
            grad=tf.cast(tf.convert_to_tensor(gradient), variable.dtype),  # Densifies slices.
            momentum=self.momentum,
            use_nesterov=self.nesterov,
        )

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "kernel_step": self.kernel_step,
            "kernel_decay": self.kernel_decay,
        }


def _infer_kernel_layout(kernel: keras.Variable) -> _KernelLayout:
    layer_name = kernel.path.rpartition("/")[0].rpartition("/")[2]
    if kernel.name != "kernel":  # The kernels of a separable convolution have their own names.
        return "depthwise" if kernel.name == "depthwise_kernel" else "standard"
    if "transpose" in layer_name:
        return "transposed"
    if "depthwise" in layer_name or (kernel.shape[-1] == 1 and not layer_name.startswith("conv2d")):
        return "depthwise"
    return "standard"


@cache
def _create_shared_orthogonalization() -> Callable[..., Tensor]:
    """Return `_orthogonalize_kernel`, traced once for each shape instead of for each kernel."""
    import tensorflow as tf

    return tf.function(_orthogonalize_kernel, autograph=False)


def _orthogonalize_kernel(kernel: Tensor, layout: _KernelLayout, length: Tensor) -> Tensor:
    """Orthogonalize `kernel` as a matrix with a column for each output channel."""
    if layout == "transposed":  # (height, width, outputs, inputs)
        step = _orthogonalize_kernel(ops.swapaxes(kernel, 2, 3), "standard", length)
        return ops.swapaxes(step, 2, 3)
    *_, input_count, output_count = kernel.shape
    if layout == "depthwise":  # (height, width, inputs, multiplier)
        output_count *= input_count
    matrix = ops.reshape(kernel, (-1, output_count))
    return ops.reshape(orthogonalize_matrix(matrix, length), kernel.shape)


def orthogonalize_matrix(matrix: Tensor, length: Tensor) -> Tensor:
    """Return `matrix` with its singular values moved towards `length`, except the smallest.

    The iteration runs on the small Gram matrix, so the large one is multiplied only twice.
    """
    if matrix.shape[0] < matrix.shape[1]:
        return ops.transpose(orthogonalize_matrix(ops.transpose(matrix), length))
    gram = ops.matmul(ops.transpose(matrix), matrix)
    identity = ops.eye(gram.shape[0], dtype=gram.dtype)
    squared_norm = ops.sum(gram * identity) + 1e-14
    gram, product = gram / squared_norm, None
    for remaining_iterations in reversed(range(_ITERATIONS)):
        factor = _A * identity + _B * gram + _C * ops.matmul(gram, gram)
        product = factor if product is None else ops.matmul(product, factor)
        if remaining_iterations:
            gram = ops.matmul(ops.matmul(factor, gram), factor)
    return ops.matmul(matrix, product * (length / ops.sqrt(squared_norm)))


class JointOptimizer(keras.optimizers.Optimizer):
    """Applies `optimizers` to consecutive groups of `counts` variables. It has no state.

    Keras's `MultiOptimizer` would rebuild them, and rejects those that scale the loss.
    """

    def __init__(self, optimizers: Sequence[keras.Optimizer], counts: Sequence[int]) -> None:
        super().__init__(learning_rate=0.0)
        self.optimizers, self.counts = list(optimizers), list(counts)
        self.build([])

    @property
    def variables(self) -> list[keras.Variable]:
        return [variable for optimizer in self.optimizers for variable in optimizer.variables]

    def scale_loss(self, loss: Tensor) -> Tensor:
        """Use the smallest loss scale, which overflows for no optimizer."""
        scales = [optimizer.scale_loss(1.0) for optimizer in self.optimizers]
        scales = [scale for scale in scales if not _is_unit_scale(scale)]
        return loss * reduce(ops.minimum, scales) if scales else loss

    def apply(self, grads: Sequence[Tensor], trainable_variables: Any = None) -> None:
        groups = self._split_gradients(grads), _split_by_counts(trainable_variables, self.counts)
        for optimizer, gradients, variables in zip(self.optimizers, *groups, strict=True):
            optimizer.apply(gradients, variables)

    def stateless_apply(
        self, optimizer_variables: Any, grads: Any, trainable_variables: Any
    ) -> tuple[list[Tensor], list[Tensor]]:
        with keras.StatelessScope(list(zip(self.variables, optimizer_variables, strict=True))):
            gradient_groups = self._split_gradients(grads)
        states = _split_by_counts(optimizer_variables, [len(o.variables) for o in self.optimizers])
        groups = states, gradient_groups, _split_by_counts(trainable_variables, self.counts)
        results = [
            optimizer.stateless_apply(*args)
            for optimizer, *args in zip(self.optimizers, *groups, strict=True)
        ]
        new_variables, new_states = zip(*results, strict=True)
        return list(itertools.chain(*new_variables)), list(itertools.chain(*new_states))

    def _split_gradients(self, grads: Sequence[Tensor]) -> list[list[Tensor]]:
        """Return each optimizer's gradients, rescaled to that optimizer's loss scale."""
        groups, applied_scale = [], self.scale_loss(1.0)
        for optimizer, gradients in zip(
            self.optimizers, _split_by_counts(grads, self.counts), strict=True
        ):
            ratio = optimizer.scale_loss(1.0) / applied_scale
            groups.append(
                [g if g is None or _is_unit_scale(ratio) else g * ratio for g in gradients]
            )
        return groups


def _is_unit_scale(scale: Any) -> bool:
    return isinstance(scale, float) and scale == 1


def _split_by_counts(items: Sequence[Any], counts: Sequence[int]) -> Iterator[list[Any]]:
    iterator = iter(items)
    return (list(itertools.islice(iterator, count)) for count in counts)
