"""Operation fusion and ordering for TensorFlow graphs that run on a CPU without XLA."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import keras

from keras_rwnn.backend import Tensor, is_cpu_only

_MIN_SAMPLE_SIZE = 512  # For fewer elements per sample, compiling costs more than it saves.


def should_fuse(x: Tensor) -> bool:
    """Return whether `x` is on a CPU and has a static sample shape large enough for fusion."""
    sample_shape = x.shape[1:]
    return (
        all(isinstance(size, int) for size in sample_shape)
        and math.prod(sample_shape) >= _MIN_SAMPLE_SIZE
        and is_cpu_only()
    )


def is_tracing_without_xla() -> bool:
    """Return whether TensorFlow is tracing a graph that runs one operation at a time."""
    if keras.backend.backend() != "tensorflow":
        return False
    import tensorflow as tf

    return tf.inside_function() and tf.__internal__.get_enclosing_xla_context() is None


@cache
def fuse_operations(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` with XLA. Layers of equal shape share the compilation.

    Use it in training only, because exporters cannot convert the compiled function. Its outputs
    may lose their static shapes.
    """
    if keras.backend.backend() != "tensorflow":
        return function
    import tensorflow as tf

    compiled = tf.function(function, jit_compile=True, autograph=False, reduce_retracing=True)

    def wrap_in_identity(x: Any) -> Any:
        return tf.identity(x) if tf.is_symbolic_tensor(x) else x

    # In the gradient of a `tf.cond`, a compiled call cannot itself capture a forward tensor.
    return lambda *arguments: compiled(*tf.nest.map_structure(wrap_in_identity, arguments))


def prevent_fusion(x: Tensor) -> Tensor:
    """Make XLA store `x`, which it would otherwise compute again for each use. TensorFlow only."""
    import tensorflow as tf
    from tensorflow.compiler.tf2xla.python import xla

    return tf.grad_pass_through(lambda x: xla.optimization_barrier(x)[0])(x)


def add_control_dependency(x: Tensor, dependency: Tensor) -> Tensor:
    """Return `x`, delayed until `dependency` is computed.

    This reduces peak memory: tensors derived from `x` are not allocated before they are needed.
    """
    if keras.backend.backend() != "tensorflow":
        return x
    import tensorflow as tf

    with tf.control_dependencies([dependency]):
        return tf.identity(x)
