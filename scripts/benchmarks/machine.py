"""The hardware and library versions, peak FLOP/s, and the FLOP count of a training step."""

import math
import platform
import re
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

import keras
import numpy as np
import psutil
import pytorch
import torch
from fresh_process import Options
from measurement import EAGER, RWNN, compare_speed, create_timer

from keras_rwnn.models.cost import count_multiply_adds

_LIBRARIES = ("keras-rwnn", "keras", "torch", "onnxruntime", "ai-edge-litert")


def describe_machine(options: Options) -> tuple[str, float]:
    """Return a description of the machine, and its peak FLOP/s."""
    threads = pytorch.configure_torch()
    hardware = (
        f"{_get_processor_name()}, {threads} threads, {psutil.virtual_memory().total / 1e9:.0f} GB"
    )
    if pytorch.DEVICE == "cuda":
        hardware += f", {torch.cuda.get_device_name()}"
    installed = {
        distribution.name.replace("_", "-"): distribution.version
        for distribution in metadata.distributions()
    }
    names = [name for name in (keras.backend.backend(), *_LIBRARIES) if name in installed]
    versions = ", ".join(f"{name} {installed[name]}" for name in names)
    peak_flops = _measure_peak_flops()
    return (
        f"{hardware}; {versions}. Matrix products peak at {peak_flops / 1e9:,.0f} GFLOP/s.",
        peak_flops,
    )


def _get_processor_name() -> str:
    cpuinfo_path = Path("/proc/cpuinfo")
    text = cpuinfo_path.read_text() if cpuinfo_path.exists() else ""
    name = re.search(r"model name\s*: (.*)", text)
    processor = name[1] if name else platform.machine()
    return f"{processor} with AVX-512" if "avx512f" in text else processor


def _measure_peak_flops() -> float:
    """Return the highest FLOP/s of any installed library on a large square matrix product."""
    matrix_size, call_count = (8192, 20) if pytorch.DEVICE == "cuda" else (2048, 1)
    dtype = keras.config.dtype_policy().compute_dtype
    array = np.random.default_rng(0).random((matrix_size, matrix_size), "float32")
    tensor = keras.ops.cast(array, dtype)
    torch_tensor = torch.from_numpy(array).to(pytorch.DEVICE, getattr(torch, dtype))
    # Reading a value synchronizes with the GPU.
    products: dict[str, Callable[[], object]] = {
        RWNN: lambda: float(keras.ops.matmul(tensor, tensor)[0, 0]),
        EAGER: lambda: float((torch_tensor @ torch_tensor)[0, 0]),
    }
    if pytorch.DEVICE == "cpu":
        products["NumPy"] = lambda: array @ array
    timers = {
        name: create_timer(product, call_count=call_count) for name, product in products.items()
    }
    return 2 * matrix_size**3 / min(map(min, compare_speed("", timers, rounds=5).seconds.values()))


def count_step_flops(model: keras.Model, batch: np.ndarray) -> list[float]:
    """Return the FLOPs of direct convolution and, on TensorFlow, those of the traced graph."""
    counts = [3 * len(batch) * count_multiply_adds(model)]
    if keras.backend.backend() == "tensorflow":
        counts.append(_count_graph_multiply_adds(_trace_training_step(model, batch)))
    return [2.0 * count for count in counts]


def _trace_training_step(model: keras.Model, batch: np.ndarray) -> Any:
    import tensorflow as tf

    def compute_gradients(x: Any) -> Any:
        with tf.GradientTape() as tape:
            y = model(x, training=True)
        return tape.gradient(y, model.trainable_variables)

    return tf.function(compute_gradients, autograph=False).get_concrete_function(batch).graph


def _count_graph_multiply_adds(graph: Any) -> int:
    return sum(map(_count_op_multiply_adds, graph.get_operations()))


def _count_op_multiply_adds(op: Any) -> int:
    match op.type:
        case "PartitionedCall" | "StatefulPartitionedCall":
            return _count_graph_multiply_adds(op.graph._get_function(op.get_attr("f").name).graph)
        case "MatMul" | "BatchMatMulV2" | "BatchMatMulV3":
            is_transposed = op.get_attr("transpose_a" if op.type == "MatMul" else "adj_x")
            return math.prod(op.outputs[0].shape) * op.inputs[0].shape[-2 if is_transposed else -1]
        case "Conv2D":  # Includes its two gradients, which cost the same.
            return 3 * math.prod(op.outputs[0].shape) * math.prod(op.inputs[1].shape[:-1])
    return 0
