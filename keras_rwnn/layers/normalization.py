"""Batch normalization that synchronizes replicas, with fused paths for a single CPU."""

from typing import Any

import keras
from keras import ops

from keras_rwnn.backend import Tensor, is_cpu_only
from keras_rwnn.distribution import get_replica_index
from keras_rwnn.layers.scheduling import fuse_operations, should_fuse


@keras.saving.register_keras_serializable("keras_rwnn")
class BatchNormalization(keras.layers.BatchNormalization):
    """`keras.layers.BatchNormalization` with statistics shared by all replicas.

    It synchronizes whenever there are several replicas, and always saves `synchronized=False`, so
    that the file also loads on JAX. On a single CPU it makes fewer passes over memory.
    """

    def call(self, inputs: Tensor, training: bool | None = None, mask: Tensor = None) -> Tensor:
        self.synchronized = get_replica_index() is not None
        is_training = bool(training and self.trainable)
        if mask is not None or not self._has_fused_path(inputs, is_training):
            return super().call(inputs, training=training, mask=mask)
        x = ops.cast(inputs, "float32")
        if not is_training:
            return ops.cast(self._apply_moving_statistics(x), self.compute_dtype)
        outputs, mean, variance = _normalize_batch(x, self.gamma, self.beta, self.epsilon)
        for average, value in ((self.moving_mean, mean), (self.moving_variance, variance)):
            average.assign(average * self.momentum + value * (1 - self.momentum))
        return ops.cast(outputs, self.compute_dtype)

    def _apply_moving_statistics(self, x: Tensor) -> Tensor:
        """Normalize in one operation, which TensorFlow can merge into the preceding convolution."""
        import tensorflow as tf

        variables = self.gamma, self.beta, self.moving_mean, self.moving_variance
        return tf.compat.v1.nn.fused_batch_norm(
            x, *map(tf.convert_to_tensor, variables), epsilon=self.epsilon, is_training=False
        )[0]

    def _has_fused_path(self, inputs: Tensor, is_training: bool) -> bool:
        """Return whether a fused implementation supports `inputs` and is faster than Keras's."""
        return (
            self.center
            and self.scale
            and not (self.synchronized or self.renorm)
            and self.axis in (-1, len(inputs.shape) - 1)
            and self.dtype_policy.name in ("float32", "mixed_bfloat16")
            and keras.backend.backend() == "tensorflow"
            and is_cpu_only()
            and (_has_vectorized_kernel(inputs) or (is_training and should_fuse(inputs)))
        )

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "synchronized": False}


def _has_vectorized_kernel(x: Tensor) -> bool:
    """Return whether TensorFlow's kernel is vectorized for `x`. It is slow for other shapes."""
    return len(x.shape) == 4 and x.shape[-1] is not None and x.shape[-1] % 8 == 0


def _normalize_batch(
    x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Normalize over all axes but the last. Return the outputs, mean and biased variance."""
    import tensorflow as tf

    x, gamma, beta = map(tf.convert_to_tensor, (x, gamma, beta))
    if _has_vectorized_kernel(x):
        count = ops.cast(ops.size(x) // x.shape[-1], x.dtype)
        y, mean, variance = tf.compat.v1.nn.fused_batch_norm(x, gamma, beta, epsilon=epsilon)
        return y, mean, variance * ((count - 1) / count)  # Undo Bessel's correction.

    @ops.custom_gradient
    def normalize_rows(x: Tensor, gamma: Tensor, beta: Tensor) -> tuple[Any, Any]:
        def restore_shapes(results: tuple[Tensor, ...]) -> list[Tensor]:
            pairs = zip(results, (x, gamma, beta), strict=True)
            return [tf.ensure_shape(result, reference.shape) for result, reference in pairs]

        results = fuse_operations(_compute_outputs)(x, gamma, beta, epsilon)
        y, mean, variance = restore_shapes(results)

        def compute_gradients(upstream: Tensor, *_: Tensor) -> Any:
            compute = fuse_operations(_compute_gradients)
            return restore_shapes(compute(upstream, x, gamma, mean, variance, epsilon))

        return (y, mean, variance), compute_gradients

    y, mean, variance = normalize_rows(ops.reshape(x, (-1, x.shape[-1])), gamma, beta)
    return ops.reshape(y, ops.shape(x)), mean, variance


def _compute_outputs(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> tuple[Tensor, ...]:
    mean = ops.mean(x, 0)
    variance = ops.mean(ops.square(x - mean), 0)
    return (x - mean) * (gamma * ops.rsqrt(variance + epsilon)) + beta, mean, variance


def _compute_gradients(
    upstream: Tensor, x: Tensor, gamma: Tensor, mean: Tensor, variance: Tensor, epsilon: float
) -> tuple[Tensor, ...]:
    """Return the gradients with respect to `x`, `gamma` and `beta`."""
    count = ops.cast(ops.shape(x)[0], x.dtype)
    centered, inverse_std = x - mean, ops.rsqrt(variance + epsilon)
    beta_gradient = ops.sum(upstream, 0)
    gamma_gradient = ops.sum(upstream * centered, 0) * inverse_std
    projection = centered * (gamma_gradient * inverse_std / count) + beta_gradient / count
    return (upstream - projection) * (gamma * inverse_std), gamma_gradient, beta_gradient
