"""Seeded shuffling and augmentation of batches, sized for distribution across replicas."""

import itertools
import math
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import keras
import numpy as np

from keras_rwnn.data.augmentation import Augmentation
from keras_rwnn.data.sources import (
    ArraySource,
    Batch,
    DatasetSource,
    Source,
    as_source,
    prefetch_map,
)
from keras_rwnn.distribution import list_replica_devices

_PREFETCH_THREADS = 3


def batches(
    x: Any,
    y: Any = None,
    batch_size: int = 32,
    *,
    training: bool = True,
    shuffle: bool = True,
    augment: Augmentation | None = None,
    sample_weight: Any = None,
    seed: int = 0,
) -> Any:
    """Return an input for a Keras model's `fit`, `evaluate` or `predict`.

    Each epoch has a different order. Any sample count and batch size works under
    `tf.distribute.MirroredStrategy`, and `fit` does not stall after its last step.

    Args:
        x: The images.
        y: The labels or masks. Omit them for `predict`.
        batch_size: The number of samples per step, summed over all replicas.
        training: `False` for evaluation: no shuffling, no augmentation, equal sample weights.
        shuffle: Whether to shuffle training data.
        augment: `Augment()`, or a function `(images, targets, rng) -> (images, targets)`.
        sample_weight: The weight of each sample.
        seed: The seed of the order and augmentation of every epoch.
    """
    source = as_source(x, y, sample_weight, batch_size)
    if training and (y is not None or not isinstance(source, ArraySource)):
        sequence = TrainingBatches(source, _count_available_replicas(), seed, shuffle, augment)
        if isinstance(source, ArraySource) and sequence.replicas == 1:
            return IndexedBatches(source, sequence)
        # On several replicas a PyDataset stalls `fit` after each epoch, for up to a minute. Keras's
        # notice about a tf.data.Dataset does not apply, since this one shuffles itself.
        warnings.filterwarnings("ignore", "`shuffle=True` was passed.*tf.data", UserWarning)
        return sequence.to_keras_input()
    return EvaluationBatches(source, _count_available_replicas()).to_keras_input()


@dataclass
class BatchSequence:
    """The batches of a source, convertible to a Keras input."""

    source: Source
    replicas: int

    def __len__(self) -> int:
        return len(self.source)

    def iter_epoch(self) -> Iterator[Batch]:
        raise NotImplementedError

    def to_keras_input(self) -> Any:
        """Return a `tf.data.Dataset` on TensorFlow, and a `PyDataset` on other backends."""
        if keras.backend.backend() != "tensorflow":
            return _SequentialPyDataset(self)
        import tensorflow as tf

        options = tf.data.Options()
        options.autotune.enabled = False  # Its thread stalls `fit` for seconds after the last step.
        options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
        dataset = tf.data.Dataset.from_generator(
            self.iter_epoch, output_signature=self.tensor_specs
        )
        return dataset.apply(tf.data.experimental.assert_cardinality(len(self))).with_options(
            options
        )

    @cached_property
    def tensor_specs(self) -> tuple[Any, ...]:
        """A `tf.TensorSpec` for each array of a batch of any size."""
        import tensorflow as tf

        # A dataset's images may change size.
        has_fixed_shape = not isinstance(self.source, DatasetSource)
        return tuple(
            tf.TensorSpec(
                (None, *part.shape[1:]) if has_fixed_shape else [None] * part.ndim, part.dtype
            )
            for part in next(self.iter_epoch())
        )


@dataclass
class TrainingBatches(BatchSequence):
    """Training batches, as a function of the seed, the member and the epoch.

    A chain sets `position` to (member, epoch). By default, completed epochs are counted.
    The inputs of up to `retained_count` evenly spaced batches of the latest epoch are kept.
    """

    seed: int
    shuffle: bool = True
    augment: Augmentation | None = None
    class_weight: Mapping[int, float] | None = None
    position: tuple[int, int] | None = None
    retained_count: int = 0
    _completed_epochs: int = 0
    _retained_inputs: dict[int, np.ndarray] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if isinstance(self.augment, keras.Layer | type | bool):
            raise ValueError(
                "augment must be rwnn.Augment() or a function (images, targets, rng); received "
                f"{self.augment!r}. Keras's random layers go in the model, as preprocessing=."
            )

    def iter_epoch(self) -> Iterator[Batch]:
        key = (self.seed, *(self.position or (0, self._completed_epochs)))
        source_batches = self.source.iter_epoch(
            np.random.default_rng([*key, 0]) if self.shuffle else None
        )
        jobs = ((batch, (*key, step)) for step, batch in enumerate(source_batches, start=1))
        for step, batch in enumerate(
            prefetch_map(jobs, self.prepare_batch, _PREFETCH_THREADS), start=1
        ):
            # Keras stops iterating at the last batch.
            self._completed_epochs += step == len(self)
            yield batch

    def get_retained_inputs(self) -> list[np.ndarray]:
        """Return the retained inputs, in the order of their steps."""
        return [self._retained_inputs[step] for step in sorted(self._retained_inputs)]

    def prepare_batch(self, job: tuple[Batch, tuple[int, ...]]) -> Batch:
        """Augment, weight and pad the batch of `job`, which is (batch, random key)."""
        (x, y, *weights), key = job
        if self.augment is not None:
            x, y = self.augment(x, y, np.random.default_rng(key))
        if self.class_weight is not None:
            weights = [_compute_sample_weights(y, self.class_weight)]
        step = key[-1]
        if self.retained_count and (step - 1) % math.ceil(len(self) / self.retained_count) == 0:
            self._retained_inputs[step] = x
        # Repeating a batch until it splits evenly keeps its statistics and its gradient.
        return _repeat_batch((x, y, *weights), self.replicas // math.gcd(len(x), self.replicas))


@dataclass
class EvaluationBatches(BatchSequence):
    """Every sample with equal weight, so that results are the same on any number of replicas."""

    def __len__(self) -> int:
        return self._length

    @cached_property
    def _length(self) -> int:
        return len(self.source) if self.replicas == 1 else sum(1 for _ in self.iter_epoch())

    def iter_epoch(self) -> Iterator[Batch]:
        source_batches = _merge_small_batches(self.source.iter_epoch(None), self.replicas)
        first_batch = next(source_batches)
        count, leading_batches, repeat_count = len(first_batch[0]), [first_batch], 1
        # `evaluate` crashes unless its first batch splits evenly.
        if count % self.replicas and len(first_batch) > 1:
            if count > 2 * self.replicas:
                leading_batches = list(
                    zip(*(np.split(part, [self.replicas]) for part in first_batch), strict=True)
                )
            else:
                repeat_count = self.replicas
        return (
            _repeat_batch(batch, repeat_count)
            for batch in itertools.chain(leading_batches, source_batches)
        )


class IndexedBatches(keras.utils.PyDataset):
    """Training batches of arrays, each a function of the epoch and its index.

    By default `fit` warns about a `tf.data.Dataset`, which it cannot shuffle. With several workers,
    Keras disables the autotuning that would stall `fit` on a `PyDataset`. On JAX, `fit` first
    samples a batch, and workers would carry their prefetched batches into the first epoch.
    """

    def __init__(self, source: ArraySource, sequence: TrainingBatches) -> None:
        worker_count = _PREFETCH_THREADS if keras.backend.backend() == "tensorflow" else 1
        super().__init__(workers=worker_count, max_queue_size=worker_count)
        self.source, self._sequence = source, sequence
        self._next_epoch, self._has_ended = 0, False
        self._select_epoch(0)

    def __len__(self) -> int:
        return len(self.source)

    def __iter__(self) -> Iterator[Batch]:
        self.on_epoch_end()
        self.on_epoch_begin()
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Batch:
        key, order = self._epoch_state
        batch = self.source.get_batch(order, index)
        return self._sequence.prepare_batch((batch, (*key, index + 1)))

    def on_epoch_begin(self) -> None:
        # `fit` calls `on_epoch_end` before its first epoch, but not before it samples a batch.
        if self._has_ended:
            self._select_epoch(self._next_epoch)
            self._next_epoch += 1
            self._has_ended = False

    def on_epoch_end(self) -> None:
        self._has_ended = True

    def _select_epoch(self, epoch: int) -> None:
        key, order = (self._sequence.seed, 0, epoch), np.arange(self.source.count)
        if self._sequence.shuffle:
            order = np.random.default_rng([*key, 0]).permutation(order)
        self._epoch_state = key, order


class _SequentialPyDataset(keras.utils.PyDataset):
    """An adapter for backends without `tf.data`. Any index returns the next batch."""

    def __init__(self, sequence: BatchSequence) -> None:
        super().__init__()
        self._sequence, self._length = sequence, len(sequence)
        self.on_epoch_begin()

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Batch]:
        return self._sequence.iter_epoch()

    def on_epoch_begin(self) -> None:
        self._batches = self._sequence.iter_epoch()

    def __getitem__(self, index: int) -> Batch:
        if (batch := next(self._batches, None)) is None:
            self.on_epoch_begin()
            return next(self._batches)
        return batch


def _compute_sample_weights(y: np.ndarray, class_weight: Mapping[int, float]) -> np.ndarray:
    """Return the weight of each label, or of each pixel of a mask."""
    if y.ndim in (2, 4):  # The last axis has one-hot rows, or a single class index.
        y = y.argmax(-1) if y.shape[-1] > 1 else y[..., 0]
    labels, inverse = np.unique(np.rint(y), return_inverse=True)
    weights = np.array([class_weight.get(int(label), 1) for label in labels], "float32")
    return weights[inverse].reshape(y.shape)


def _merge_small_batches(batches: Iterator[Batch], replicas: int) -> Iterator[Batch]:
    """Merge batches too small to distribute, since some kernels fail on an empty replica."""
    pending = next(batches)
    for batch in batches:
        is_too_small = replicas > 1 and (
            len(batch[0]) < replicas or len(pending[0]) <= 2 * replicas
        )
        if is_too_small and pending[0].shape[1:] == batch[0].shape[1:]:
            pending = tuple(map(np.concatenate, zip(pending, batch, strict=True)))
        else:
            yield pending
            pending = batch
    yield pending


def _repeat_batch(batch: Batch, repeat_count: int) -> Batch:
    return (
        batch
        if repeat_count == 1
        else tuple(np.concatenate([part] * repeat_count) for part in batch)
    )


def _count_available_replicas() -> int:
    """Count the replicas of the active strategy or, outside one, of a default MirroredStrategy."""
    if keras.backend.backend() != "tensorflow":
        return 1
    import tensorflow as tf

    if tf.distribute.has_strategy():
        return int(tf.distribute.get_strategy().num_replicas_in_sync)
    return len(list_replica_devices())
