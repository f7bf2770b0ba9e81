"""Storage for arrays of different shapes, so that memory use is independent of their number."""

import math
import os
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from keras_rwnn.data import disk_array
from keras_rwnn.storage.atomic import translate_disk_full


class RaggedArray:
    """A thread-safe list of arrays, in memory up to 32 MiB and in a temporary file beyond that."""

    def __init__(self, arrays: Iterable[np.ndarray] = (), dtype: DTypeLike = np.uint8) -> None:
        self.dtype = np.dtype(dtype)
        self.shapes: list[tuple[int, ...]] = []
        self._offsets: list[int] = []
        self._lock = threading.Lock()
        self._directory = Path(disk_array.get_temporary_directory())
        self._file = tempfile.SpooledTemporaryFile(  # noqa: SIM115 - see the finalizer
            max(disk_array.IN_MEMORY_BYTES, 1), dir=str(self._directory)
        )
        weakref.finalize(self, self._file.close)
        for array in arrays:
            self.append(array)

    def __len__(self) -> int:
        return len(self.shapes)

    def __getitem__(self, index: int) -> np.ndarray:
        return self.read_rows(index, 0, self.shapes[index][0])

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self[index] for index in range(len(self)))

    def append(self, array: np.ndarray) -> int:
        """Store `array`, and return its index."""
        with self._lock, translate_disk_full(self._directory):
            self._offsets.append(self._file.seek(0, os.SEEK_END))
            self._file.write(array.astype(self.dtype, copy=False).tobytes())
            self.shapes.append(array.shape)
            return len(self.shapes) - 1

    def read_rows(self, index: int, start: int, stop: int) -> np.ndarray:
        """Return the read-only `self[index][start:stop]`, without reading the other rows."""
        row_count, *row_shape = self.shapes[index]
        row_bytes = math.prod(row_shape) * self.dtype.itemsize
        with self._lock:
            self._file.seek(self._offsets[index] + start * row_bytes)
            content = self._file.read((min(stop, row_count) - start) * row_bytes)
        return np.frombuffer(content, self.dtype).reshape(-1, *row_shape)
