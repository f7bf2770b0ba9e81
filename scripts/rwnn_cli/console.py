"""What every command shares: a silent import, escaped output, and errors as one message."""

import gc
import io
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import TextIO


def import_keras_silently(uses_batches: bool = True) -> None:
    """Load Keras without TensorFlow's start-up log, and with oneDNN if `uses_batches`."""
    if "keras" in sys.modules:
        return
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    if find_spec("tensorflow") is None:
        os.environ.setdefault("KERAS_BACKEND", "jax")
    # TensorFlow's C++ code logs some lines before it reads the log level.
    sys.stderr.flush()
    saved_stderr = os.dup(2)
    gc.disable()  # Garbage collection would take a fifth of the import time.
    try:
        with open(os.devnull, "w") as null_device:  # noqa: PTH123
            os.dup2(null_device.fileno(), 2)
        if uses_batches:
            import_module("keras_rwnn.processor").enable_onednn()
        import_module("keras")
    finally:
        gc.freeze()
        gc.enable()
        os.dup2(saved_stderr, 2)
        os.close(saved_stderr)


def print_text(text: object, file: TextIO | None = None) -> None:
    """Print `text` with its control characters escaped, since it may contain users' names."""
    # An error may precede the library's import, or come from it. No name has been read then.
    if formatting := sys.modules.get("keras_rwnn.formatting"):
        text = formatting.escape_control_characters(str(text), keep="\n")
    print(text, file=file)


@contextmanager
def report_errors() -> Iterator[None]:
    """Exit with one message and no traceback: 2 for bad input, 1 for a failure, 130 for Ctrl-C."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may lack a name's characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except BrokenPipeError:
        raise  # The reader closed the pipe, as `head` does. Typer then exits silently.
    except (ValueError, OSError, FloatingPointError, MemoryError) as error:
        print_text(f"error: {str(error) or type(error).__name__}", sys.stderr)
        is_failure = isinstance(error, FloatingPointError | ChildProcessError | MemoryError)
        raise SystemExit(1 if is_failure else 2) from None
    except KeyboardInterrupt as interrupt:
        hint = str(interrupt) or "It is safe to run the same command again."
        print_text(f"Interrupted. {hint}", sys.stderr)
        raise SystemExit(130) from None


def parse_image_size(text: str) -> tuple[int, int]:
    """Parse `64` or `96x128` as (height, width)."""
    if not (match := re.fullmatch(r"(\d+)(?:x(\d+))?", text.lower())):
        raise ValueError(f"--size must be a number or HxW, such as 96x128; received {text!r}.")
    return int(match[1]), int(match[2] or match[1])
