"""Running a benchmark in a new process, so that its memory and threads affect no other."""

import multiprocessing
import os
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from rwnn_cli.console import import_keras_silently


class Options(NamedTuple):
    """The command-line options passed to a benchmark, and the start time of its process."""

    rounds: int = 3
    steps: int | None = None
    precision: str = "float32"
    data: str | None = None
    baseline: Path | None = None
    compile_peer: bool = True
    variants: bool = False
    process_start_time: float = 0.0


class SkippedError(Exception):
    """The benchmark cannot run in this environment. The message states the reason."""


def run_in_fresh_process(function_name: str, options: Options, *arguments: Any) -> Any:
    """Call `function_name` with `options` and `arguments` in a new process, and return the result.

    The function is named as `"module.function"`, so that the caller need not import Keras.
    """
    options = options._replace(process_start_time=time.time())
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(_run_benchmark, function_name, options, *arguments).result()


def require_tensorflow() -> None:
    import keras

    if keras.backend.backend() != "tensorflow":
        raise SkippedError("needs the TensorFlow backend")


def get_peak_memory() -> int:
    """Return the peak resident memory of this process in bytes."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _run_benchmark(function_name: str, options: Options, *arguments: Any) -> Any:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs GPU memory too.
    os.dup2(2, 1)  # Reserve stdout for the parent's table.
    import_keras_silently()
    import keras

    from keras_rwnn.progress import suppress_retracing_warnings

    keras.config.set_dtype_policy(options.precision)
    module, name = function_name.split(".")
    with suppress_retracing_warnings():
        return getattr(import_module(module), name)(options, *arguments)
