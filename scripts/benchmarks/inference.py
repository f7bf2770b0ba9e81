"""Inference time of `predict` and of exports, compared with stock Keras and PyTorch."""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import keras
import numpy as np
import pytorch
from fresh_process import Options, SkippedError, require_tensorflow
from measurement import (
    COMPILED,
    EAGER,
    RWNN,
    STOCK,
    XLA,
    SpeedResult,
    compare_speed,
    create_timer,
    validate_outputs,
)
from stock_keras import build_jit_variants, build_stock_model
from workloads import WORKLOADS, calibrate_batch_norm, prepare_batches

import keras_rwnn as rwnn
from keras_rwnn.backend import is_cpu_only
from keras_rwnn.export.formats import FORMATS
from keras_rwnn.export.runtimes import suppress_output

Predict = Callable[[], np.ndarray]

_DEFAULT_STEPS, _SINGLE_IMAGE_CALLS = 2, 200


def benchmark_predict(options: Options, name: str) -> SpeedResult:
    """Time complete `predict` calls on the workload `name`, including their setup."""
    pytorch.configure_torch()
    workload, steps = WORKLOADS[name](), options.steps or _DEFAULT_STEPS
    calibrate_batch_norm(workload.model)
    stock_model, (x, _) = build_stock_model(workload.model), workload.generate_data(steps)

    models = {RWNN: workload.model}
    for jit, stock in build_jit_variants(stock_model).items():
        stock.compile(jit_compile=jit)
        models[XLA if jit else STOCK] = stock
    inputs = prepare_batches(x, None, workload.batch_size)
    keras_predictors = {
        name: partial(model.predict, inputs, verbose=0) for name, model in models.items()
    }
    implementations: dict[str, Predict] = {
        **keras_predictors,
        **_create_pytorch_predictors(stock_model, x, workload.batch_size),
    }
    outputs = {name: predict() for name, predict in implementations.items()}
    agreement = validate_outputs(outputs.pop(RWNN), outputs)
    timers = {name: create_timer(predict, steps) for name, predict in implementations.items()}
    return compare_speed(str(workload), timers, options.rounds, agreement, is_warmed_up=True)


def benchmark_exports(options: Options, name: str) -> SpeedResult:
    """Time single-image inference in each export runtime and by each peer's fastest call."""
    require_tensorflow()
    import tensorflow as tf

    if options.precision != "float32" or not is_cpu_only():
        raise SkippedError("exports run in float32, on a CPU")
    if not all(find_spec(module) for format in _RUNTIMES for module in FORMATS[format].modules):
        raise SkippedError("needs the `onnx` and `litert` extras")
    thread_count = pytorch.configure_torch()
    workload = replace(WORKLOADS[name](), batch_size=1)
    calibrate_batch_norm(workload.model)
    stock_model, (x, _) = build_stock_model(workload.model), workload.generate_data(1)

    def create_stock_predictor(jit: bool) -> Predict:
        call = tf.function(stock_model, jit_compile=jit).get_concrete_function(
            tf.TensorSpec(x.shape)
        )
        return lambda: call(tf.constant(x)).numpy()

    implementations = {}
    with tempfile.TemporaryDirectory() as output_directory:
        for format, open_export in _RUNTIMES.items():
            path = Path(output_directory, f"model{FORMATS[format].suffix}")
            rwnn.export_model(workload.model, path, format, images=x)
            with suppress_output():
                implementations[f"{RWNN}: {format}"] = open_export(
                    path.read_bytes(), x, thread_count
                )
    implementations |= {
        STOCK: create_stock_predictor(False),
        XLA: create_stock_predictor(True),
        **_create_pytorch_predictors(stock_model, x, 1),
    }
    outputs = {name: predict() for name, predict in implementations.items()}
    agreement = validate_outputs(workload.model(x).numpy(), outputs)
    timers = {
        name: create_timer(predict, call_count=_SINGLE_IMAGE_CALLS)
        for name, predict in implementations.items()
    }
    thread_note = f"Each has {thread_count} threads."
    return compare_speed(
        str(workload), timers, options.rounds, agreement, thread_note, is_warmed_up=True
    )


def _create_pytorch_predictors(
    stock_model: keras.Model, x: np.ndarray, batch_size: int
) -> dict[str, Predict]:
    return {
        name: pytorch.create_predictor(stock_model, x, batch_size, compiled)
        for name, compiled in ((EAGER, False), (COMPILED, True))
    }


def _open_onnx(content: bytes, x: np.ndarray, thread_count: int) -> Predict:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = thread_count
    session = onnxruntime.InferenceSession(content, settings, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, {"images": x})[0]


def _open_litert(content: bytes, x: np.ndarray, thread_count: int) -> Predict:
    from ai_edge_litert.interpreter import Interpreter

    runner = Interpreter(model_content=content, num_threads=thread_count).get_signature_runner()
    return lambda: runner(images=x)["output_0"]


_RUNTIMES = {"onnx": _open_onnx, "litert": _open_litert}
