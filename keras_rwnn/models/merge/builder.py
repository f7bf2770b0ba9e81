"""Conversion of a contracted graph to a Keras model: step 5 of the merge."""

from collections import Counter
from collections.abc import Mapping, Sequence
from math import gcd

import keras
import networkx as nx
import numpy as np
from keras import layers

from keras_rwnn.graphs.contraction import CONCATENATION, INPUT, OUTPUT, NodeIndex, layer_nodes
from keras_rwnn.layers.tiled.conv import TiledConv2D
from keras_rwnn.models.cloning import clone_layer, clone_model
from keras_rwnn.models.merge.layer_types import (
    get_join_code,
    get_target_shape_argument,
    get_width_argument,
)
from keras_rwnn.models.merge.parents import Component, CopiedBlock, LayerGroup
from keras_rwnn.models.merge.preparation import PreparedParents
from keras_rwnn.models.merge.tracing import Call


def build_merged_model(
    parents: PreparedParents,
    graph: nx.DiGraph,
    components: Mapping[NodeIndex, Component],
    output_kernel: tuple[int, ...],
    name: str,
) -> keras.Model:
    """Return the functional model of `graph`, building each node from `components`."""
    inputs = keras.Input(parents.input_shape, dtype=parents.input_dtype, name=INPUT)
    tensors: dict[NodeIndex | str, keras.KerasTensor] = {INPUT: inputs}
    name_counts: Counter[str] = Counter()
    for index in layer_nodes(graph):
        component, prefix = components[index], _format_node_name(graph, index)
        name_counts[prefix] += 1
        if name_counts[prefix] > 1:
            prefix += f"_branch{name_counts[prefix]}"
        sources = [tensors[source] for source in graph.nodes[index]["sources"]]
        if isinstance(component, CopiedBlock):
            clone = clone_model(component.model)
            tensors[index] = keras.Model(clone.input, clone.output, name=prefix)(sources[0])
        else:
            tensors[index] = _build_layer_group(
                component, sources, graph.nodes[index]["width"], prefix
            )

    parent_outputs = [tensors[index] for index in sorted(graph.predecessors(OUTPUT))]
    outputs = _merge_outputs(parent_outputs, output_kernel)
    if parents.activation is not None:
        # Probabilities stay in full precision under a mixed policy.
        dtype = keras.config.floatx()
        outputs = clone_layer(parents.activation, name=OUTPUT, dtype=dtype)(outputs)
    return keras.Model(inputs, outputs, name=name)


def _format_node_name(graph: nx.DiGraph, index: NodeIndex) -> str:
    """Return the name of a node's main layer, such as parents1_3_7C3 or parent2_keptwhole."""
    node = graph.nodes[index]
    parent_numbers = "_".join(str(member.parent + 1) for member in node["members"])
    prefix = f"parents{parent_numbers}" if len(node["members"]) > 1 else f"parent{parent_numbers}"
    label = "".join(filter(str.isalnum, str(node["label"])))
    return f"{prefix}_{label}"


def _build_layer_group(
    node: LayerGroup, sources: list[keras.KerasTensor], width: int | None, prefix: str
) -> keras.KerasTensor:
    if node.has_vector_input:
        sources = [
            layers.Flatten(name=f"{prefix}_flatten{number}")(source)
            if len(source.shape) != 2
            else source
            for number, source in enumerate(sources, 1)
        ]
    join_code = get_join_code(node.main_call)
    if len(sources) > 1 and join_code in (None, CONCATENATION):
        sources = [layers.Concatenate(name=prefix if join_code else f"{prefix}_join")(sources)]
    for number, call in enumerate(node.calls):
        if call is not node.main_call:
            name = f"{prefix}_{number}_{type(call.operation).__name__.lower()}"
            sources = [_repeat_call(call, sources, name)]
        elif join_code != CONCATENATION:
            sources = [_repeat_call(call, sources, prefix, width)]
    return sources[0]


def _repeat_call(
    call: Call, inputs: list[keras.KerasTensor], name: str, width: int | None = None
) -> keras.KerasTensor:
    """Apply a copy of the operation of `call`, adapted to the channels of `inputs`."""
    operation, channels = call.operation, inputs[0].shape[-1]
    overrides: dict[str, object] = {"name": name}
    if width_argument := get_width_argument(operation):
        overrides[width_argument] = width
    elif shape_argument := get_target_shape_argument(call):
        overrides[shape_argument] = (*getattr(operation, shape_argument)[:-1], channels)
    elif isinstance(operation, layers.GroupNormalization) and operation.groups > 0:
        overrides["groups"] = gcd(operation.groups, channels)
    clone = clone_layer(operation, **overrides)
    if call.is_layer:
        return clone(inputs if len(inputs) > 1 else inputs[0])
    return call.apply_function(clone, inputs)


def _merge_outputs(
    parent_outputs: Sequence[keras.KerasTensor], kernel: tuple[int, ...]
) -> keras.KerasTensor:
    """Map N outputs of p channels or values to one (the paper's figures 1 and 2)."""
    width = parent_outputs[0].shape[-1]
    layer_kwargs = {"name": "output_merge", "dtype": keras.config.floatx()}
    if kernel:
        convolution_class = (layers.Conv1D, TiledConv2D, layers.Conv3D)[len(kernel) - 1]
        merge_layer = convolution_class(
            width, kernel, padding="same", data_format="channels_last", **layer_kwargs
        )
    else:
        merge_layer = layers.Dense(width, **layer_kwargs)
    outputs = merge_layer(layers.Concatenate(name="output_join")(list(parent_outputs)))

    # Initializing to the mean preserves the predictions of trained parents.
    mean_kernel = np.zeros(merge_layer.kernel.shape)
    center = tuple((size - 1) // 2 for size in kernel)
    mean_kernel[center] = np.tile(np.eye(width), (len(parent_outputs), 1))
    merge_layer.kernel.assign(mean_kernel / len(parent_outputs))
    return outputs
