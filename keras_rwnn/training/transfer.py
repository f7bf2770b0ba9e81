"""Copying weights between nested models: section 3.2.1 of Essa and Xie 2021."""

import keras
import numpy as np

from keras_rwnn.graphs.dags import is_nested
from keras_rwnn.layers.weighted_sum import WeightedSum
from keras_rwnn.models.cloning import refresh_normalization_state
from keras_rwnn.models.randomly_wired import wiring


def transfer_weights(
    source: keras.Model, target: keras.Model, *, preserve_function: bool = True
) -> None:
    """Copy every weight and batch-norm statistic that two members of a chain have in common.

    Nodes match by stage and label, and edges by their two ends. Models that are not nested are
    rejected before anything is copied.

    Args:
        source: The model to read.
        target: The model to modify. It may be larger or smaller than `source`.
        preserve_function: Zero the outgoing edges of nodes that `source` lacks (equation 5), so
            that a larger `target` computes what `source` does.
    """
    pairs = match_layers(source, target)
    source_nodes = [set(graph) for graph in wiring(source)]
    source_layers = {layer.name: layer for layer, _ in pairs}
    for layer in target.layers:
        source_layer = source_layers.get(layer.name)
        if isinstance(layer, WeightedSum) and layer.predecessors:
            edges = _get_edge_weights(layer) | (
                _get_edge_weights(source_layer) if source_layer else {}
            )
            zeroed_nodes = (
                set(layer.predecessors) - source_nodes[layer.stage] if preserve_function else set()
            )
            # A new node keeps its incoming edges: if those were zero too, it could not learn.
            values = [
                0 if source_layer and node in zeroed_nodes else edges[node]
                for node in layer.predecessors
            ]
            layer.edge_weights.assign(np.array(values, layer.edge_weights.dtype))
        elif source_layer not in (None, layer):  # Members share a frozen backbone.
            for weight, value in zip(layer.weights, source_layer.weights, strict=True):
                # JAX would share the buffer, and free it on the next step of either model.
                weight.assign(keras.ops.copy(value))
            refresh_normalization_state(layer)


def match_layers(source: keras.Model, target: keras.Model) -> list[tuple[keras.Layer, keras.Layer]]:
    """Return the (source, target) pairs of shared layers. Raises if the models are not nested."""

    def make_error(reason: str) -> ValueError:
        return ValueError(
            f"Cannot transfer weights from {source.name!r} to {target.name!r}: {reason}. Use two "
            "members of one chain."
        )

    source_graphs, target_graphs = wiring(source), wiring(target)
    if not source_graphs or not target_graphs:
        raise make_error("both must be randomly wired networks")
    if len(source_graphs) != len(target_graphs):
        raise make_error(f"they have {len(source_graphs)} and {len(target_graphs)} stages")
    if not all(map(is_nested, source_graphs, target_graphs)) and not all(
        map(is_nested, target_graphs, source_graphs)
    ):
        raise make_error("their graphs are not nested")

    source_layers, target_layers = (
        {layer.name: layer for layer in model.layers if not isinstance(layer, keras.layers.Dropout)}
        for model in (source, target)
    )
    smaller_layers = min(source_layers, target_layers, key=len)
    required_names = smaller_layers.keys() | {
        name for name in source_layers | target_layers if not name.startswith("stage")
    }
    if unmatched_names := required_names - (source_layers.keys() & target_layers.keys()):
        raise make_error(f"only one of them has the layer {min(unmatched_names)!r}")
    pairs = [(source_layers[name], target_layers[name]) for name in smaller_layers]
    for pair in pairs:
        source_signature, target_signature = map(_get_layer_signature, pair)
        if source_signature != target_signature:
            raise make_error(
                f"the layer {pair[0].name!r} has {source_signature} in the source and "
                f"{target_signature} in the target"
            )
    return pairs


def _get_layer_signature(layer: keras.Layer) -> str:
    if isinstance(layer, WeightedSum):
        return "edges"
    if isinstance(layer, keras.layers.Rescaling):
        return f"scale {layer.scale} and offset {layer.offset}"
    strides = f" at strides {layer.strides}" if hasattr(layer, "strides") else ""
    return f"weights of shape {[tuple(weight.shape) for weight in layer.weights]}{strides}"


def _get_edge_weights(layer: WeightedSum) -> dict[int | str, float]:
    return dict(zip(layer.predecessors, layer.edge_weights.numpy(), strict=True))
