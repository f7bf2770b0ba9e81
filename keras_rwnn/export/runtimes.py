"""Running an export in the runtime of its format. ONNX and LiteRT need no Keras or TensorFlow."""

import io
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path

import numpy as np

from keras_rwnn.export.metadata import read_metadata, validate_installed
from keras_rwnn.validation import StrPath

PredictFunction = Callable[[np.ndarray], np.ndarray]

_VALUES_PER_BATCH = 100_000


def load_export(path: StrPath) -> PredictFunction:
    """Return a function from a batch of images to outputs, using the export's runtime.

    An ONNX or LiteRT file is run without importing Keras or TensorFlow.

    Args:
        path: The output of `export_model` or `export_run`, in any format.
    """
    format = read_metadata(path)["export_format"]
    with suppress_output():
        predict = LOADERS[format](Path(path))

    def predict_images(images: np.ndarray) -> np.ndarray:
        with suppress_output():
            return predict_in_batches(predict, np.asarray(images))

    return predict_images


def predict_in_batches(predict: PredictFunction, images: np.ndarray) -> np.ndarray:
    """Return the float32 outputs of `predict` for `images`, in batches of bounded size."""
    # With oneDNN, TensorFlow's convolutions can be many times slower on a batch of one image.
    batch_size = max(2, _VALUES_PER_BATCH // images[0].size)
    batches = np.array_split(images, max(1, len(images) // batch_size))
    return np.concatenate([predict(np.asarray(x, "float32")) for x in batches], dtype="float32")


def create_litert_predictor(content: bytes) -> PredictFunction:
    """Return the prediction function of the serialized LiteRT model `content`."""
    validate_installed("litert", ["ai_edge_litert"])
    from ai_edge_litert.interpreter import Interpreter

    runner = Interpreter(model_content=content).get_signature_runner()
    return lambda images: next(iter(runner(images=images).values()))


def _load_keras(path: Path) -> PredictFunction:
    from keras_rwnn.storage.models import load_model

    return load_model(path).predict_on_batch


def _load_saved_model(path: Path) -> PredictFunction:
    import tensorflow as tf

    loaded = tf.saved_model.load(str(path))
    return lambda images: loaded.serve(images).numpy()


def _load_litert(path: Path) -> PredictFunction:
    return create_litert_predictor(path.read_bytes())


def _load_onnx(path: Path) -> PredictFunction:
    validate_installed("onnx", ["onnxruntime"])
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda images: session.run(None, {"images": images})[0]


LOADERS: dict[str, Callable[[Path], PredictFunction]] = {
    "keras": _load_keras,
    "savedmodel": _load_saved_model,
    "litert": _load_litert,
    "onnx": _load_onnx,
}


@contextmanager
def suppress_output() -> Iterator[None]:
    """Suppress the output, logs and warnings of converters and runtimes, including C++ code."""
    with ExitStack() as stack:
        null_file = stack.enter_context(Path(os.devnull).open("w"))
        for stream, descriptor in ((sys.stdout, 1), (sys.stderr, 2)):
            stream.flush()
            saved_descriptor = os.dup(descriptor)
            stack.callback(os.close, saved_descriptor)
            stack.callback(os.dup2, saved_descriptor, descriptor)
            os.dup2(null_file.fileno(), descriptor)
        stack.enter_context(redirect_stdout(io.StringIO()))
        stack.enter_context(redirect_stderr(io.StringIO()))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.CRITICAL)
        yield
