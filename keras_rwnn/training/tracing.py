"""Tracing TensorFlow's steps once, where Keras would trace them again for a smaller last batch."""

from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import keras

from keras_rwnn.data.batching import BatchSequence
from keras_rwnn.data.sources import ArraySource
from keras_rwnn.layers.tiled.conv import ASSUMED_BATCH_SIZE

# Longer epochs keep the graph for the exact batch size, which never holds two kernels for a layer.
_MAX_STEPS_PER_EPOCH = 64


class SingleTrace(keras.callbacks.Callback):
    """Traces the steps for any batch size before they run, so that all batches share one graph."""

    def __init__(self, training: BatchSequence, validation: BatchSequence | None) -> None:
        super().__init__()
        self._training, self._validation = training, validation
        self._traced_functions: WeakSet[Callable[..., Any]] = WeakSet()

    def on_train_begin(self, logs: Any = None) -> None:
        self._trace_step(self.model.train_function, self._training)

    def on_test_begin(self, logs: Any = None) -> None:
        self._trace_step(self.model.test_function, self._validation)

    def _trace_step(self, step: Callable[..., Any], batches: BatchSequence | None) -> None:
        if (
            keras.backend.backend() != "tensorflow"
            or step in self._traced_functions
            or batches is None
            or not _has_short_uneven_epochs(batches)
            or self.model.run_eagerly
            or self.model.jit_compile
            or self.model.steps_per_execution > 1
        ):
            return
        import tensorflow as tf

        # Keras's own `tf.function` caches this trace, and reuses it for each compatible shape.
        run_step = tf.function(lambda batch: step(iter([batch])), autograph=False)
        run_step.get_concrete_function(batches.tensor_specs)
        self._traced_functions.add(step)


def _has_short_uneven_epochs(batches: BatchSequence) -> bool:
    source = batches.source
    return (
        isinstance(source, ArraySource)
        and batches.replicas == 1
        and source.batch_size >= ASSUMED_BATCH_SIZE
        and 1 < len(source) <= _MAX_STEPS_PER_EPOCH
        and source.count < len(source) * source.batch_size
    )
