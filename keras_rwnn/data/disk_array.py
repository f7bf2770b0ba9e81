"""Pixel storage in an unnamed temporary file, so that memory use is independent of image count."""

import math
import multiprocessing
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from multiprocessing import reduction
from multiprocessing.context import get_spawning_popen
from typing import IO, Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

IN_MEMORY_BYTES = 32 * 2**20
BLOCK_BYTES = 4 * 2**20


class DiskArray(NDArrayOperatorsMixin):
    """A read-only, thread-safe array that reads only the indexed rows from disk.

    Operators and the other `numpy.ndarray` methods read the entire array into memory. It is not a
    memory map, whose pages would count toward the process's resident memory once accessed.

    `multiprocessing` passes it to a worker as a file descriptor, where the platform supports that.
    Any other pickle contains its rows.
    """

    def __init__(
        self, blocks: Iterable[np.ndarray], shape: tuple[int, ...], dtype: DTypeLike = np.uint8
    ) -> None:
        """Store `blocks` of `dtype`, with one or more rows each. `shape[0]` is the row limit."""
        self.dtype = np.dtype(dtype)
        self._row_shape = shape[1:]
        self._row_bytes = math.prod(self._row_shape) * self.dtype.itemsize
        self._file = _TemporaryStorage.from_blocks(blocks, shape[0] * self._row_bytes)
        self._rows = np.arange(self._file.size // self._row_bytes)

    def __reduce__(self) -> tuple[Any, ...]:
        return DiskArray, (list(iter_blocks(self)), self.shape, self.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self), *self._row_shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return len(self) * self._row_bytes

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        return f"DiskArray(shape={self.shape})"

    def __getitem__(self, index: Any) -> np.ndarray:
        if isinstance(index, tuple):
            return self._read_multi_axis(index)
        if isinstance(index, np.ndarray) and index.dtype == bool and index.ndim > 1:
            return self[:][index]
        rows = self._rows[index]
        gathered = np.empty((*rows.shape, *self._row_shape), self.dtype)
        targets = gathered.reshape(-1).view(np.uint8).reshape(-1, self._row_bytes)
        for target, row in zip(targets, rows.flat, strict=True):
            self._file.read_into(target, int(row) * self._row_bytes)
        return gathered

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(output, DiskArray) for output in options.get("out", ())):
            raise ValueError("A DiskArray is read-only. Copy it with numpy.array(x) to modify it.")
        arrays = [value[:] if isinstance(value, DiskArray) else value for value in inputs]
        return getattr(ufunc, method)(*arrays, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"DiskArray has no attribute {name!r}.")
        array = self[:]
        array.flags.writeable = False  # An in-place method would modify only this copy.
        return getattr(array, name)

    def _read_multi_axis(self, index: tuple[Any, ...]) -> np.ndarray:
        """Index several axes, reading only the rows that the first index selects."""
        row_index = index[0] if index else None
        if isinstance(row_index, slice):
            return self[row_index][:, *index[1:]]
        is_mask = np.asarray(row_index).dtype == bool
        if row_index is None or row_index is Ellipsis or (is_mask and np.ndim(row_index) != 1):
            return self[:][index]
        rows = np.arange(len(self))[row_index]
        # An index of the same shape keeps NumPy's broadcasting with the other indices.
        return self[rows.ravel()][np.arange(rows.size).reshape(rows.shape), *index[1:]]

    def subset(self, index: Any) -> "DiskArray":
        """Return a view of the rows at `index` without reading them."""
        return _make_view(vars(self) | {"_rows": self._rows[index]})


Pixels = np.ndarray | DiskArray


def store_blocks(
    blocks: Iterable[np.ndarray], shape: tuple[int, ...], dtype: DTypeLike = np.uint8
) -> Pixels:
    """Concatenate `blocks` in memory if `shape` fits `IN_MEMORY_BYTES`, and on disk otherwise."""
    if math.prod(shape) * np.dtype(dtype).itemsize > IN_MEMORY_BYTES:
        return DiskArray(blocks, shape, dtype)
    content = bytearray()
    for block in blocks:
        content += block.tobytes()
    return np.frombuffer(content, dtype).reshape(-1, *shape[1:])


def select_rows(x: Pixels, index: Any) -> Pixels:
    """Return the rows of `x` at `index`. Rows on disk are not read."""
    return x.subset(index) if isinstance(x, DiskArray) else x[index]


def iter_blocks(x: Pixels) -> Iterator[np.ndarray]:
    """Yield the rows of `x` in order, in blocks of about `BLOCK_BYTES`."""
    step = max(1, BLOCK_BYTES // (math.prod(x.shape[1:]) * x.dtype.itemsize))
    for start in range(0, len(x), step):
        yield x[start : start + step]


class _TemporaryStorage:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._seek_lock = threading.Lock()
        weakref.finalize(self, file.close)

    @classmethod
    def from_blocks(cls, blocks: Iterable[np.ndarray], max_bytes: int) -> "_TemporaryStorage":
        directory = get_temporary_directory()
        if max_bytes > (free_bytes := shutil.disk_usage(directory).free):
            raise OSError(
                f"The decoded images need {max_bytes / 1e9:.1f} GB in {directory}, which has "
                f"{free_bytes / 1e9:.1f} GB free. Choose a smaller size or a limit, or set TMPDIR "
                "to a directory on a larger disk."
            )
        storage = cls(tempfile.TemporaryFile(dir=directory))  # noqa: SIM115 - see the finalizer
        storage._file.writelines(block.tobytes() for block in blocks)
        storage._file.flush()
        return storage

    @property
    def size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def __reduce__(self) -> tuple[Any, ...]:
        return _open_shared_storage, (reduction.DupFd(self._file.fileno()),)

    def read_into(self, target: np.ndarray, offset: int) -> None:
        if hasattr(os, "preadv"):  # No shared file offset, so it is also safe after a fork.
            os.preadv(self._file.fileno(), [target.data], offset)
        else:
            with self._seek_lock:
                self._file.seek(offset)
                target.data[:] = self._file.read(target.nbytes)


def _make_view(attributes: dict[str, Any]) -> DiskArray:
    view = DiskArray.__new__(DiskArray)
    vars(view).update(attributes)
    return view


def _open_shared_storage(descriptor: Any) -> _TemporaryStorage:
    return _TemporaryStorage(os.fdopen(descriptor.detach(), "rb"))


def _reduce_for_worker(array: DiskArray) -> tuple[Any, ...]:
    # The sender of a descriptor must outlive its receipt, which a worker's result may not.
    is_sent_to_worker = multiprocessing.parent_process() is None or get_spawning_popen() is not None
    if is_sent_to_worker and hasattr(os, "preadv"):
        return _make_view, (vars(array),)
    return array.__reduce__()


reduction.ForkingPickler.register(DiskArray, _reduce_for_worker)


def get_temporary_directory() -> str:
    # Many Linux systems mount /tmp in memory, but /var/tmp on disk.
    if "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK):
        return "/var/tmp"
    return tempfile.gettempdir()
