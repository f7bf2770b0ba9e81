"""A common batch iteration interface for arrays, `tf.data.Dataset` and `PyDataset`."""

import hashlib
import itertools
import math
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol, runtime_checkable

import keras
import numpy as np

from keras_rwnn.data.disk_array import DiskArray
from keras_rwnn.validation import validate_int

Batch = tuple[np.ndarray, ...]

_MAX_PASS_EPOCHS = 16  # A `tf.data.Dataset` that is longer is probably repeated.
# JAX has no 64-bit types by default, and a strategy cannot average booleans.
_DTYPE_CASTS = {"float64": "float32", "int64": "int32", "bool": "float32"}


@runtime_checkable
class Source(Protocol):
    def iter_epoch(self, rng: np.random.Generator | None) -> Iterator[Batch]:
        """Yield the batches of one epoch, shuffled by `rng` if the source supports it."""

    def inspect_batches(
        self, inspect: Callable[[Batch], None], digest: bool = False
    ) -> dict[str, Any]:
        """Call `inspect` on each batch and return a description, with hashes if `digest`."""

    def __len__(self) -> int:
        """The number of batches in an epoch."""


def is_dataset(x: Any) -> bool:
    """Return whether `x` yields batches, instead of being an array of samples."""
    return isinstance(x, keras.utils.PyDataset | Iterator) or hasattr(x, "as_numpy_iterator")


def iter_dataset_inputs(dataset: Any, steps: int | None) -> Iterator[np.ndarray]:
    """Yield the inputs of up to `steps` batches of a dataset, which may have no labels."""
    if steps is not None:
        validate_int("steps", steps)
    elif not isinstance(dataset, Iterator):
        steps = _count_batches(dataset)
    if isinstance(dataset, keras.utils.PyDataset):
        dataset = _iter_py_dataset(dataset, None)
    for item in itertools.islice(dataset, steps):
        yield _cast_array(np.asarray(item[0] if isinstance(item, tuple | list) else item))


def as_source(
    x: Any,
    y: Any = None,
    sample_weight: Any = None,
    batch_size: int | None = None,
    steps: int | None = None,
    *,
    restart: bool = False,
) -> Source:
    """Wrap the data arguments of `fit`. With `restart`, each epoch starts at the first batch."""
    if isinstance(x, Source):
        return x
    if not is_dataset(x):
        if y is None and sample_weight is not None:
            raise ValueError("y is missing: sample_weight requires labels.")
        return ArraySource(
            [array for array in (x, y, sample_weight) if array is not None], batch_size, steps
        )
    if y is not None or sample_weight is not None:
        raise ValueError("A dataset provides the labels and weights. Omit y and sample_weight.")
    return DatasetSource(x, steps, restart)


class ArraySource:
    """Arrays in memory or on disk. An epoch has `steps` batches, by default all of them."""

    def __init__(self, arrays: Iterable[Any], batch_size: int | None, steps: int | None) -> None:
        self.arrays = [
            array if isinstance(array, DiskArray) else np.asarray(array) for array in arrays
        ]
        self.batch_size = validate_int("batch_size", 32 if batch_size is None else batch_size)
        counts = [len(array) if array.ndim else 0 for array in self.arrays]
        if len(set(counts)) != 1 or not counts[0]:
            raise ValueError(f"x and y must be arrays of one length above 0; received {counts}.")
        self.count = counts[0]
        max_steps = math.ceil(self.count / self.batch_size)
        self.steps = max_steps if steps is None else validate_int("steps", steps, maximum=max_steps)

    def __len__(self) -> int:
        return self.steps

    def iter_epoch(self, rng: np.random.Generator | None) -> Iterator[Batch]:
        order = np.arange(self.count) if rng is None else rng.permutation(self.count)
        return (self.get_batch(order, index) for index in range(self.steps))

    def get_batch(self, order: np.ndarray, index: int) -> Batch:
        """Return batch `index` of the samples in `order`."""
        rows = order[index * self.batch_size : (index + 1) * self.batch_size]
        return tuple(_cast_array(array[rows]) for array in self.arrays)

    def inspect_batches(
        self, inspect: Callable[[Batch], None], digest: bool = False
    ) -> dict[str, Any]:
        hashes = [hashlib.sha256() for _ in self.arrays if digest]
        order = np.arange(self.count)
        for index in range(math.ceil(self.count / self.batch_size)):
            batch = self.get_batch(order, index)
            inspect(batch)
            for hasher, part in zip(hashes, batch, strict=False):
                hasher.update(part.tobytes())
        return {
            "samples": self.count,
            "batch_size": self.batch_size,
            "steps": self.steps,
            "contents": [hasher.hexdigest()[:16] for hasher in hashes],
        }


class DatasetSource:
    """A batched dataset. With `steps`, each epoch continues where the last one ended."""

    def __init__(self, dataset: Any, steps: int | None, restart: bool) -> None:
        self.dataset = dataset
        self._continues_across_epochs = steps is not None and not restart
        self._iterator: Iterator[Batch] = iter(())
        self._iterator_lock = threading.Lock()
        self.steps = _count_batches(dataset) if steps is None else validate_int("steps", steps)

    def __len__(self) -> int:
        return self.steps

    def iter_epoch(self, rng: np.random.Generator | None) -> Iterator[Batch]:
        if self._continues_across_epochs:
            return (self._get_next_batch(rng) for _ in range(self.steps))
        return itertools.islice(self._iter_dataset(rng), self.steps)

    def inspect_batches(
        self, inspect: Callable[[Batch], None], digest: bool = False
    ) -> dict[str, Any]:
        # Passes may differ, so a checkpoint compares fingerprints instead of hashes.
        shapes, sizes = [], []
        for batch in itertools.islice(self._iter_dataset(None), self.steps):
            inspect(batch)
            shapes = [part.shape[-1:] if part.ndim > 1 else () for part in batch]
            sizes.append(len(batch[0]))
        description = {"steps": self.steps, "batch_size": max(sizes, default=0), "channels": shapes}
        if not self._continues_across_epochs:
            description["samples"] = sum(sizes)
        return description

    def iter_pass(self) -> Iterator[Batch]:
        """Yield the batches that identify the dataset: all, unless it is infinite or repeated."""
        count = 0
        if isinstance(self.dataset, keras.utils.PyDataset):
            count = self.dataset.num_batches or 0
        elif not isinstance(self.dataset, Iterator):
            count = min(int(self.dataset.cardinality()), _MAX_PASS_EPOCHS * self.steps)
        return itertools.islice(self._iter_dataset(None), max(count, self.steps))

    def _get_next_batch(self, rng: np.random.Generator | None) -> Batch:
        with self._iterator_lock:
            if (batch := next(self._iterator, None)) is None:
                self._iterator = self._iter_dataset(rng)
                if (batch := next(self._iterator, None)) is None:
                    raise ValueError(
                        f"The dataset ran out of batches before steps={self.steps}. Repeat it or "
                        "reduce `steps_per_epoch`."
                    )
            return batch

    def _iter_dataset(self, rng: np.random.Generator | None) -> Iterator[Batch]:
        if isinstance(self.dataset, keras.utils.PyDataset):
            return map(_convert_to_batch, _iter_py_dataset(self.dataset, rng))
        return map(_convert_to_batch, self.dataset)


def prefetch_map(
    items: Iterable[Any], function: Callable[[Any], Any], thread_count: int
) -> Iterator[Any]:
    """Yield `function(item)` in order, computing up to `thread_count` results in advance."""
    with ThreadPoolExecutor(thread_count) as pool:
        pending = []
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > thread_count:
                yield pending.pop(0).result()
        for future in pending:
            yield future.result()


def _count_batches(dataset: Any) -> int:
    count = None
    if isinstance(dataset, keras.utils.PyDataset):
        count = dataset.num_batches
    elif not isinstance(dataset, Iterator):
        import tensorflow as tf

        if (cardinality := int(dataset.cardinality())) != tf.data.INFINITE_CARDINALITY:
            count = cardinality if cardinality >= 0 else sum(1 for _ in dataset)
    if not count:
        raise ValueError(
            "This dataset is infinite or empty, so the epoch length is unknown. If it is "
            "infinite, set steps_per_epoch (or validation_steps, or steps)."
        )
    return int(count)


def _iter_py_dataset(
    dataset: keras.utils.PyDataset, rng: np.random.Generator | None
) -> Iterator[Any]:
    count = dataset.num_batches
    order: Iterable[int] = itertools.count() if count is None else range(count)
    if count is not None and rng is not None:
        order = rng.permutation(count).tolist()
    dataset.on_epoch_begin()
    items = prefetch_map(order, dataset.__getitem__, max(dataset.workers, 1))
    for step, item in enumerate(items, start=1):
        if step == count:  # Keras stops iterating at the last batch.
            dataset.on_epoch_end()
        yield item


def _convert_to_batch(item: Any) -> Batch:
    if not isinstance(item, tuple | list) or not 2 <= len(item) <= 3:
        raise ValueError(
            "A dataset must yield batches of (images, labels) or (images, labels, weights); "
            f"received a {type(item).__name__}."
        )
    batch = tuple(_cast_array(np.asarray(part)) for part in item)
    if any(part.ndim == 0 or len(part) != len(batch[0]) for part in batch):
        raise ValueError(
            "A dataset must yield batches of arrays; received shapes "
            f"{[part.shape for part in batch]}. Call .batch(...) on it."
        )
    return batch


def _cast_array(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind in "OUS":
        raise ValueError(
            f"Images and labels must be arrays of numbers; received {array.ravel()[:1]!r}. Convert "
            "class names to indices with numpy.unique(names, return_inverse=True)."
        )
    return array.astype(_DTYPE_CASTS.get(array.dtype.name, array.dtype), copy=False)
