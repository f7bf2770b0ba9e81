"""Data-parallel training with TensorFlow's distribution strategies."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import keras
import numpy as np

from keras_rwnn.backend import Tensor


def get_strategy_scope() -> AbstractContextManager[Any]:
    """Return a scope to build and compile in: MirroredStrategy's if there are several devices."""
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        if not tf.distribute.has_strategy() and len(list_replica_devices()) > 1:
            return get_mirrored_strategy().scope()
    return nullcontext()


@cache
def get_mirrored_strategy() -> Any:
    """Return this process's single strategy: a second one would reuse its collective keys."""
    import tensorflow as tf

    return tf.distribute.MirroredStrategy(list_replica_devices())


def get_model_scope(model: keras.Model) -> AbstractContextManager[Any]:
    """Return the scope that `model` was built in, for creating variables on the same devices."""
    strategy = getattr(model, "distribute_strategy", None)
    return strategy.scope() if strategy else nullcontext()


def count_replicas(model: keras.Model) -> int:
    """Return the number of replicas that `model` runs on."""
    strategy = getattr(model, "distribute_strategy", None)
    return int(strategy.num_replicas_in_sync) if strategy else 1


def predict_batch(model: keras.Model, images: np.ndarray) -> np.ndarray:
    """Return the output of `model` for one batch, computed on one device."""
    if count_replicas(model) == 1:
        return np.asarray(model.predict_on_batch(images))
    # Under a strategy, `predict_on_batch` would run the whole batch on every replica.
    return np.asarray(keras.ops.convert_to_numpy(model(images, training=False)))


def all_gather_batch(local_batch: Tensor) -> Tensor:
    """Concatenate the batches of all replicas, in replica order. This is differentiable."""
    if get_replica_index() is None:
        return local_batch
    import tensorflow as tf

    return tf.distribute.get_replica_context().all_gather(local_batch, axis=0)


def is_true_on_all_replicas(condition: Tensor) -> Tensor:
    """Return the logical AND of a scalar `condition` over the replicas."""
    if get_replica_index() is None:
        return condition
    import tensorflow as tf

    failure = 1 - tf.cast(condition, "float32")
    return tf.equal(tf.distribute.get_replica_context().all_reduce("SUM", failure), 0)


def list_replica_devices() -> list[str]:
    """Return TensorFlow's GPUs or, without any, its logical CPUs."""
    import tensorflow as tf

    devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
    return [device.name for device in devices]


def get_replica_index() -> Any:
    """Return this replica's index as a tensor, or `None` if there are no other replicas."""
    if keras.backend.backend() != "tensorflow":
        return None
    import tensorflow as tf

    context = tf.distribute.get_replica_context()
    if context is None or context.num_replicas_in_sync == 1:
        return None
    return context.replica_id_in_sync_group
