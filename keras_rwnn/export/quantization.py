"""int8 quantization for LiteRT, by the first scheme that preserves the outputs on held-out images.

Activations have one range for each tensor, which is too coarse where channels differ widely in
scale, as in MobileNetV3. Weights have one for each output channel, and rarely suffer.
"""

from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import keras
import networkx as nx
import numpy as np

from keras_rwnn.export.litert import open_converter
from keras_rwnn.export.runtimes import create_litert_predictor, predict_in_batches
from keras_rwnn.export.scoring import OutputScorer

# Limits on `OutputScorer.compute_relative_error`. The second is stricter because meeting it costs
# a few percent of the file size, whereas float32 activations can cost speed.
_MAX_ACTIVATION_ERROR, _MAX_WEIGHT_ERROR = 0.05, 0.02
# Small kernels add most of the error and little of the size, so they are the first to stay float32.
_FLOAT_WEIGHT_FRACTIONS = (0, 0.01, 0.02, 0.04, 0.08)
_HOLDOUT_INTERVAL = 4
_MAX_INT8 = 127
_PER_CHANNEL_DEQUANTIZE_VERSION = 5
# The axis of the output channels in the kernel, which is each operator's second input.
_KERNEL_OUTPUT_AXES = {
    "CONV_2D": 0,
    "CONV_3D": 4,
    "DEPTHWISE_CONV_2D": 3,
    "TRANSPOSE_CONV": 0,
    "FULLY_CONNECTED": 0,
}


class Quantization(NamedTuple):
    """Whether an int8 export has int8 activations, and a description of its scheme for the user."""

    int8_activations: bool
    description: str


def write_int8_litert(
    model: keras.Model, path: Path, images: np.ndarray, scorer: OutputScorer
) -> Quantization:
    """Write `model` with int8 weights, and with int8 activations if they preserve its outputs.

    Every fourth of `images` is held out to compare the schemes, and the others set the ranges.
    """
    is_held_out = np.arange(1, len(images) + 1) % _HOLDOUT_INTERVAL == 0
    held_out_images = images[is_held_out] if is_held_out.any() else images
    with open_converter(model, path.parent) as converter:
        float_content = converter.convert()
        content = _quantize_weights_and_activations(converter, images[~is_held_out])
    expected = predict_in_batches(create_litert_predictor(float_content), held_out_images)

    def measure_error(content: bytes) -> float:
        actual = predict_in_batches(create_litert_predictor(content), held_out_images)
        return scorer.compute_relative_error(actual, expected)

    error = activation_error = measure_error(content)
    int8_activations = activation_error <= _MAX_ACTIVATION_ERROR
    if int8_activations:
        description = f"weights and activations; {error:.1%} error on held-out calibration images"
    else:
        for content, int8_fraction in _iter_weight_quantizations(float_content):  # noqa: B007
            if (error := measure_error(content)) <= _MAX_WEIGHT_ERROR:
                break
        description = (
            f"{int8_fraction:.0%} of the weights; {error:.1%} error on held-out calibration "
            f"images. Activations stay float32, because int8 ones gave {activation_error:.1%}"
        )
    path.write_bytes(content)
    return Quantization(int8_activations, description)


def _iter_weight_quantizations(float_content: bytes) -> Iterator[tuple[bytes, float]]:
    """Yield models with ever fewer int8 kernels, and the fraction of weights that these hold."""
    from ai_edge_litert.tools import flatbuffer_utils

    model: Any = flatbuffer_utils.read_model_from_bytearray(float_content)
    tensors, output_axes = model.subgraphs[0].tensors, _find_kernels(model)
    sizes = {index: int(np.prod(tensors[index].shape)) for index in output_axes}
    kernel_indices = sorted(sizes, key=sizes.__getitem__)
    cumulative_fractions = np.cumsum([0, *sorted(sizes.values())]) / max(sum(sizes.values()), 1)
    float_counts = np.searchsorted(cumulative_fractions, _FLOAT_WEIGHT_FRACTIONS, "right") - 1
    for float_count in np.unique(float_counts):
        model = flatbuffer_utils.read_model_from_bytearray(float_content)
        _quantize_kernels(model, {i: output_axes[i] for i in kernel_indices[float_count:]})
        content = bytes(flatbuffer_utils.convert_object_to_bytearray(model))
        yield content, float(cumulative_fractions[-1] - cumulative_fractions[float_count])


def _find_kernels(model: Any) -> dict[int, int]:
    """Return the output axis of each constant kernel, by its tensor index."""
    tensors = model.subgraphs[0].tensors
    return {
        int(operator.inputs[1]): axis
        for name, axis in _KERNEL_OUTPUT_AXES.items()
        for operator in _find_operators(model, name)
        if model.buffers[tensors[operator.inputs[1]].buffer].data is not None
    }


def _quantize_kernels(model: Any, output_axes: dict[int, int]) -> None:
    """Make each kernel in `output_axes` the output of a DEQUANTIZE of an int8 constant.

    The runtime evaluates these once on loading, and then runs its float32 kernels. The converter's
    own dynamic-range mode is slower and less accurate, because it quantizes activations per call.
    """
    from ai_edge_litert import schema_py_generated as schema

    subgraph, code = model.subgraphs[0], schema.BuiltinOperator.DEQUANTIZE
    model.operatorCodes.append(
        schema.OperatorCodeT(
            builtinCode=code, deprecatedBuiltinCode=code, version=_PER_CHANNEL_DEQUANTIZE_VERSION
        )
    )
    float_buffers, dequantize_operators = set(), []
    for index, axis in output_axes.items():
        tensor = subgraph.tensors[index]
        kernel = np.frombuffer(model.buffers[tensor.buffer].data, "<f4").reshape(tensor.shape)
        other_axes = tuple(other for other in range(kernel.ndim) if other != axis)
        scales = np.abs(kernel).max(other_axes, keepdims=True) / _MAX_INT8
        scales = np.maximum(scales, np.finfo(np.float32).tiny)  # The runtime rejects 0.
        values = np.round(kernel / scales).astype(np.int8)
        model.buffers.append(schema.BufferT(data=values.ravel().view(np.uint8)))
        subgraph.tensors.append(
            schema.TensorT(
                name=f"int8_kernel_{index}",
                shape=tensor.shape,
                type=schema.TensorType.INT8,
                buffer=len(model.buffers) - 1,
                quantization=schema.QuantizationParametersT(
                    scale=scales.ravel(),
                    zeroPoint=np.zeros(scales.size, np.int64),
                    quantizedDimension=axis,
                ),
            )
        )
        dequantize_operators.append(
            schema.OperatorT(
                opcodeIndex=len(model.operatorCodes) - 1,
                inputs=[len(subgraph.tensors) - 1],
                outputs=[index],
            )
        )
        float_buffers.add(tensor.buffer)
        tensor.buffer = 0  # The empty buffer of computed tensors.
    subgraph.operators = [*dequantize_operators, *subgraph.operators]
    # The converter stores equal constants in one buffer.
    used_buffers = {tensor.buffer for graph in model.subgraphs for tensor in graph.tensors}
    for index in float_buffers - used_buffers:
        model.buffers[index].data = None


def _quantize_weights_and_activations(converter: Any, images: np.ndarray) -> bytes:
    import tensorflow as tf
    from ai_edge_litert.tools import flatbuffer_utils

    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([x[None].astype("float32")] for x in images)
    # The debugger is TensorFlow's public way to quantize part of a model.
    quantizer = tf.lite.experimental.QuantizationDebugger(converter=converter)
    float_tensor_names = _get_float_tensor_names(
        flatbuffer_utils.read_model_from_bytearray(quantizer.calibrated_model)
    )
    quantizer.options = tf.lite.experimental.QuantizationDebugOptions(
        denylisted_nodes=float_tensor_names
    )
    model = flatbuffer_utils.read_model_from_bytearray(quantizer.get_nondebug_quantized_model())
    _remove_quantize_dequantize_pairs(model)
    return bytes(flatbuffer_utils.convert_object_to_bytearray(model))


def _get_float_tensor_names(model: Any) -> list[str]:
    """Return the names of the tensors before the first weighted operator or after the last.

    They are cheap to compute in float32. In int8, a probability below 1/512 would round to zero,
    which eliminates its class under the product rule.
    """
    subgraph, graph = model.subgraphs[0], nx.DiGraph()
    for operator in subgraph.operators:
        graph.add_edges_from(product(operator.inputs, operator.outputs))
    weighted_outputs = [
        operator.outputs[0] for operator in _find_operators(model, *_KERNEL_OUTPUT_AXES)
    ]
    descendants, ancestors = (
        set().union(*nx.bfs_layers(direction, weighted_outputs))
        for direction in (graph, graph.reverse())
    )
    float_tensors = (
        tensor for tensor in graph.nodes - (descendants & ancestors) if graph.in_degree(tensor)
    )
    return [subgraph.tensors[tensor].name.decode() for tensor in float_tensors]


def _remove_quantize_dequantize_pairs(model: Any) -> None:
    """Remove the int8 round trip that the converter inserts even after a float softmax."""
    subgraph = model.subgraphs[0]
    quantize_inputs = {
        operator.outputs[0]: operator.inputs[0] for operator in _find_operators(model, "QUANTIZE")
    }
    dequantize_operators = _find_operators(model, "DEQUANTIZE")
    float_sources = {
        operator.outputs[0]: quantize_inputs[operator.inputs[0]]
        for operator in dequantize_operators
        if operator.inputs[0] in quantize_inputs
        and subgraph.tensors[quantize_inputs[operator.inputs[0]]].type
        == subgraph.tensors[operator.outputs[0]].type
    }
    required_tensors, required_operators = set(subgraph.outputs), []
    for operator in reversed(subgraph.operators):
        if required_tensors.intersection(operator.outputs):
            operator.inputs = [float_sources.get(tensor, tensor) for tensor in operator.inputs]
            required_tensors.update(operator.inputs)
            required_operators.append(operator)
    subgraph.operators = required_operators[::-1]


def _find_operators(model: Any, *operator_names: str) -> list[Any]:
    from ai_edge_litert.schema_py_generated import BuiltinOperator

    codes = {getattr(BuiltinOperator, name) for name in operator_names}
    operators = model.subgraphs[0].operators
    return [
        operator
        for operator in operators
        if model.operatorCodes[operator.opcodeIndex].builtinCode in codes
    ]
