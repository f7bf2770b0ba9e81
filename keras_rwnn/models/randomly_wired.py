"""Randomly wired networks: build a model from DAGs, and recover the DAGs from a model."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import keras
import networkx as nx
from keras import layers

from keras_rwnn.backend import Tensor, use_dtype_policy
from keras_rwnn.graphs.dags import NodeId, find_input_nodes, find_output_nodes, validate_dag
from keras_rwnn.layers.normalization import BatchNormalization
from keras_rwnn.layers.weighted_sum import WeightedSum
from keras_rwnn.models.backbones import Backbone, prepare_backbone
from keras_rwnn.models.blocks import (
    BlockBuilder,
    create_model_rng,
    use_as_global_rng,
    validate_stem_stride,
)
from keras_rwnn.models.cost import validate_parameter_count
from keras_rwnn.models.heads import validate_output_count
from keras_rwnn.validation import validate_float, validate_int

NodeBuilder = Callable[[Tensor, int, int], Tensor]

# Keras traverses a model recursively, and each node is five or six layers deep.
MAX_DEPTH = 150
# Limits on one network, over all stages. Building and tracing take time for each node and edge.
MAX_NETWORK_NODES = 500
MAX_NETWORK_EDGES = 10_000
MAX_NETWORK_PARAMETERS = 2_000_000_000

_POOLED_DROPOUT_RATE = 0.3
_POOLED_LENGTH = 5.0
_STAGE_WEIGHT = 1 / 3


def build_rwnn(
    graphs: nx.DiGraph | Sequence[nx.DiGraph],
    input_shape: Sequence[int | None],
    classes: int | None = None,
    *,
    filters: int | Sequence[int] = 78,
    factor: float | None = None,
    stem_filters: Sequence[int] | None = None,
    head_filters: int = 1280,
    stem_stride: int | None = None,
    dropout: float = 0.1,
    l2: float = 2.5e-4,
    node: NodeBuilder | str | None = None,
    include_top: bool = True,
    classifier_activation: str | None = "softmax",
    preprocessing: keras.Layer | None = None,
    backbone: Backbone | None = None,
    fine_tune: bool = False,
    seed: int | None = None,
    name: str = "rwnn",
) -> keras.Model:
    """Build a randomly wired network, by default a classifier that returns class probabilities.

    A network may have 500 nodes, 10,000 edges, a path of 150 nodes and 2 billion parameters.

    Args:
        graphs: One DAG per stage, with int or string labels. Each stage halves the resolution.
        input_shape: (height, width, channels). Height and width may be `None`.
        classes: Number of outputs. A softmax needs at least 2.
        filters: Number of filters in the stem, which `factor` scales; or a list of each stage's.
        factor: Ratio of each stage's filter count to that of the previous stage; 3 by default.
        stem_filters: Number of filters in each of the stem's one or two convolutions. Defaults to
            two with `filters`, or with its first element.
        head_filters: Number of filters in the 1x1 convolution before global pooling.
        stem_stride: 1, 2 or 4. Defaults to 1 up to 64 pixels, 2 up to 128, and 4 above.
        dropout: Dropout rate after each built-in block.
        l2: L2 penalty on built-in kernels. 2.5e-4 equals PyTorch's `weight_decay=5e-4`.
        node: The block applied to a node's weighted sum: by default a full 3x3 convolution,
            `"separable"` for a 3x3 depthwise and a 1x1 convolution, or a function
            `node(x, filters, strides)`.
        include_top: If false, omit pooling and the dense layer, and return the feature maps.
        classifier_activation: `"softmax"` for exclusive classes, `"sigmoid"` for binary or
            multi-label targets, or `None` for logits or regression.
        preprocessing: A layer to copy and apply first, such as `keras.layers.Rescaling(1 / 255)`.
        backbone: A pretrained network to freeze and use as the stem: a Keras model that returns
            one or more feature maps, largest first, or an argument of `load_backbone`. The stages
            read its smallest map of at least 8x8, or else its largest. Their logits are averaged
            with those of a linear classifier on all of its pooled maps.
        fine_tune: Whether to train a copy of the backbone's layers after the map that is read.
        seed: Seed of the initial weights. `None` follows `keras.utils.set_random_seed`.
        name: Name of the model.
    """
    stage_graphs = validate_stage_graphs(graphs)
    output_count = validate_output_count(classes, classifier_activation) if include_top else 0
    stem_widths, stage_widths = _resolve_widths(filters, factor, stem_filters, len(stage_graphs))
    head_filters = validate_int("head_filters", head_filters)
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout must be at least 0 and below 1; received dropout={dropout}.")
    if not (node is None or node == "separable" or callable(node)):
        raise ValueError(f'node must be None, "separable" or a function; received node={node!r}.')
    validate_parameter_count(
        9 * math.prod(stem_widths)
        + _estimate_stage_parameters(stage_graphs, [stem_widths[-1], *stage_widths], node)
        + head_filters * (stage_widths[-1] + output_count),
        MAX_NETWORK_PARAMETERS,
        f"A network with stage widths {stage_widths}, head_filters={head_filters} and "
        f"classes={classes}",
    )
    if backbone is None and fine_tune:
        raise ValueError("fine_tune=True needs a backbone. Pass backbone=, or omit fine_tune.")
    if backbone is not None and stem_stride not in (None, 1):
        raise ValueError(f"A backbone replaces the stem. Omit stem_stride={stem_stride}.")
    with create_model_rng(seed) as rng:
        prepared_backbone = None
        if backbone is not None:
            prepared_backbone = prepare_backbone(backbone, input_shape, preprocessing, fine_tune)
        builder = _StageBuilder(rng, l2, dropout, node)
        if prepared_backbone is None:
            images, x = builder.create_input(input_shape, preprocessing)
            stem_stride = _resolve_stem_stride(stem_stride, x.shape[1:3], len(stage_graphs))
            x = builder.apply_stem(x, stem_widths, stem_stride)
        else:
            images = keras.Input(input_shape, name="images")
            x, pooled_features = prepared_backbone.apply(images)
            x = builder.apply_conv_batch_norm(x, "stem", stem_widths[-1], kernel_size=1)
        for index, (graph, width) in enumerate(zip(stage_graphs, stage_widths, strict=True)):
            x = builder.apply_stage(x, index, graph, width)
        x = builder.apply_block(x, "head", head_filters, kernel_size=1)
        if include_top:
            x = layers.GlobalAveragePooling2D(name="pool")(x)
            if prepared_backbone is None:
                x = builder.apply_classifier(x, output_count, classifier_activation)
            else:
                x = builder.apply_two_classifiers(
                    x, pooled_features, output_count, classifier_activation
                )
        return keras.Model(images, x, name=name)


def wiring(model: keras.Model) -> list[nx.DiGraph]:
    """Return the DAG of each stage, with each edge's learned value as its `weight` attribute.

    Args:
        model: A randomly wired model, built or loaded. Any other model returns `[]`.
    """
    stage_graphs: dict[int, nx.DiGraph] = {}
    for layer in model.layers:
        if isinstance(layer, WeightedSum):
            graph = stage_graphs.setdefault(layer.stage, nx.DiGraph())
            graph.add_node(layer.node)
            weights = layer.edge_weights.numpy() if layer.predecessors else []
            for predecessor, weight in zip(layer.predecessors, weights, strict=True):
                graph.add_edge(predecessor, layer.node, weight=float(weight))
    return [stage_graphs[index] for index in sorted(stage_graphs)]


@dataclass(frozen=True)
class _StageBuilder(BlockBuilder):
    dropout_rate: float
    node_builder: NodeBuilder | str | None

    def apply_stem(self, x: Tensor, widths: Sequence[int], stride: int) -> Tensor:
        """Apply a convolution for each of `widths`. Their strides multiply to `stride`."""
        if len(widths) == 1:
            return self.apply_conv_batch_norm(x, "stem", widths[0], strides=stride)
        x = self.apply_conv_batch_norm(x, "stem", widths[0], strides=min(stride, 2))
        return self.apply_block(x, "stem_block", widths[1], strides=max(stride // 2, 1))

    def apply_two_classifiers(
        self, x: Tensor, pooled_features: Tensor, classes: int, activation: str | None
    ) -> Tensor:
        """Average the logits of `x` with those of a linear classifier on `pooled_features`.

        In training each image gets the logits of only one of the two. Otherwise the linear
        classifier would fit the training images first, and leave the stage nothing to learn from.
        """
        normalization = BatchNormalization(
            momentum=0.9, center=False, scale=False, name="pooled_norm"
        )
        # A vector of bounded length lets the linear classifier share the stage's learning rate.
        scale = min(1.0, _POOLED_LENGTH / math.sqrt(pooled_features.shape[-1]))
        features = layers.Rescaling(scale, name="pooled_scale")(normalization(pooled_features))
        features = self.apply_dropout(features, "pooled", _POOLED_DROPOUT_RATE)
        with use_dtype_policy("float32"):
            # Random weights on thousands of features would add noise that few images cannot remove.
            linear_logits = layers.Dense(
                classes, kernel_initializer="zeros", name="classify_pooled"
            )(features)
            x = layers.Subtract(name="difference")(
                [self.apply_classifier(x, classes, None), linear_logits]
            )
            x = self.apply_dropout(x, "difference", 1 - _STAGE_WEIGHT, noise_shape=(None, 1))
            x = layers.Rescaling(_STAGE_WEIGHT, name="difference_scale")(x)
            x = layers.Add(name="logits")([linear_logits, x])
            return layers.Activation(activation, name="output")(x)

    def apply_stage(self, x: Tensor, index: int, graph: nx.DiGraph, filters: int) -> Tensor:
        """Apply the nodes of the topologically sorted `graph`, and average its output nodes."""
        node_outputs: dict[NodeId, Tensor] = {}
        for node in graph:
            name = f"stage{index + 1}_node{_escape_node_id(node)}"
            predecessors = list(graph.pred[node])
            if predecessors:
                inputs, strides = [node_outputs[predecessor] for predecessor in predecessors], 1
            else:
                inputs, strides = [x], 2
            weighted_sum = WeightedSum(index, node, predecessors, name=f"{name}_sum")(inputs)
            node_outputs[node] = self.apply_node(weighted_sum, name, filters, strides)
        outputs = [node_outputs[node] for node in find_output_nodes(graph)]
        if len(outputs) == 1:
            return outputs[0]
        return layers.Average(name=f"stage{index + 1}")(outputs)

    def apply_node(self, x: Tensor, name: str, filters: int, strides: int) -> Tensor:
        """Apply the block from `node_builder`, or the built-in block that it names."""
        if self.node_builder == "separable":
            x = self.apply_depthwise_conv(self.apply_relu(x, name), name, strides)
            x = self.apply_conv_batch_norm(x, name, filters, kernel_size=1)
            return self.apply_dropout(x, name, self.dropout_rate)
        if not callable(self.node_builder):
            return self.apply_block(x, name, filters, strides=strides)
        # A nested model gives the block the same name in every member of a chain.
        inputs = keras.Input(x.shape[1:], dtype=x.dtype)
        with use_as_global_rng(self.rng):
            outputs = self.node_builder(inputs, filters, strides)
            y = keras.Model(inputs, outputs, name=f"{name}_block")(x)
        output_size = [None if size is None else math.ceil(size / strides) for size in x.shape[1:3]]
        expected_shape = (*output_size, filters)
        if tuple(y.shape[1:]) != expected_shape:
            raise ValueError(
                f"node(x, {filters}, {strides}) must map shape {x.shape[1:]} to {expected_shape}, "
                f'but returned {y.shape[1:]}. Apply `filters` and `strides`, with padding="same".'
            )
        return y

    def apply_block(
        self, x: Tensor, name: str, filters: int, strides: int = 1, kernel_size: int = 3
    ) -> Tensor:
        """Apply ReLU, convolution, batch normalization and dropout."""
        x = self.apply_relu(x, name)
        x = self.apply_conv_batch_norm(x, name, filters, strides, kernel_size)
        return self.apply_dropout(x, name, self.dropout_rate)


def validate_stage_graphs(graphs: nx.DiGraph | Sequence[nx.DiGraph]) -> list[nx.DiGraph]:
    """Return `graphs` as a list of DAGs in canonical order, if they are within the limits."""
    if isinstance(graphs, nx.Graph):
        graphs = [graphs]
    stage_graphs = [validate_dag(graph) for graph in graphs]
    if not stage_graphs:
        raise ValueError("graphs is empty. Pass one DAG for each stage.")
    validate_node_count([len(graph) for graph in stage_graphs])
    edge_count = sum(graph.number_of_edges() for graph in stage_graphs)
    if edge_count > MAX_NETWORK_EDGES:
        raise ValueError(
            f"The stages have {edge_count:,} edges, but at most {MAX_NETWORK_EDGES:,} are "
            "supported. Reduce `nodes`, `k`, `p` or `m`."
        )
    depth = sum(len(nx.dag_longest_path(graph)) for graph in stage_graphs)
    if depth > MAX_DEPTH:
        raise ValueError(
            f"The longest path through the stages has {depth} nodes, but at most {MAX_DEPTH} are "
            "supported. Use fewer nodes, fewer stages or a sparser graph."
        )
    return stage_graphs


def validate_node_count(node_counts: Sequence[int]) -> None:
    """Raise ValueError if stages with `node_counts` nodes exceed the limit of one network."""
    if sum(node_counts) > MAX_NETWORK_NODES:
        raise ValueError(
            f"Stages with nodes={list(node_counts)} have {sum(node_counts):,} nodes, but a network "
            f"may have at most {MAX_NETWORK_NODES}. Reduce `nodes` or `stages`."
        )


def _resolve_widths(
    filters: int | Sequence[int],
    factor: float | None,
    stem_filters: Sequence[int] | None,
    stage_count: int,
) -> tuple[list[int], list[int]]:
    """Return the filter count of each convolution of the stem, and of each stage."""
    if is_scalar(filters):
        base_width = validate_int("filters", filters)
        factor = 3 if factor is None else validate_float("factor", factor)
        stage_widths = [max(1, round(base_width * factor ** (i + 1))) for i in range(stage_count)]
    else:
        stage_widths = validate_int_list("filters", filters)
        if factor is not None:
            raise ValueError(f"filters={stage_widths} sets every width. Omit factor={factor}.")
        if len(stage_widths) != stage_count:
            raise ValueError(
                f"filters={stage_widths} must have one width for each of the {stage_count} stages."
            )
        base_width = stage_widths[0]
    if stem_filters is None:
        return [base_width, base_width], stage_widths
    stem_widths = validate_int_list("stem_filters", stem_filters)
    if len(stem_widths) not in (1, 2):
        raise ValueError(f"stem_filters must list one or two widths; received {stem_filters!r}.")
    return stem_widths, stage_widths


def is_scalar(value: object) -> bool:
    """Return whether `value` is one setting for all stages, instead of one for each."""
    return isinstance(value, str) or not isinstance(value, Iterable)


def validate_int_list(name: str, values: Any) -> list[int]:
    """Return one positive integer, or an iterable of them, as a list."""
    return [validate_int(name, value) for value in ([values] if is_scalar(values) else values)]


def _estimate_stage_parameters(
    graphs: Sequence[nx.DiGraph], widths: Sequence[int], node: NodeBuilder | str | None
) -> int:
    """Count the nodes' kernel weights. `widths` starts with that of the stem's output.

    Separable and custom nodes count as 1x1 convolutions.
    """
    weight_count = 0
    for graph, (input_width, width) in zip(graphs, pairwise(widths), strict=True):
        input_count = len(find_input_nodes(graph))
        weight_count += width * (input_count * input_width + (len(graph) - input_count) * width)
    return weight_count * (9 if node is None else 1)


def _resolve_stem_stride(
    stride: int | None, image_size: Sequence[int | None], stage_count: int
) -> int:
    """Return `stride` or its default, if `image_size` is large enough for all the stages."""
    shorter_side = min((size for size in image_size if size is not None), default=None)
    stride = validate_stem_stride(
        get_default_stem_stride(shorter_side) if stride is None else stride
    )
    min_size = stride * 2 ** (stage_count - 1) + 1
    if shorter_side is not None and shorter_side < min_size:
        raise ValueError(
            f"Images of {image_size[0]}x{image_size[1]} pixels are too small for "
            f"stages={stage_count} with stem_stride={stride}: each stage halves the resolution, so "
            f"each side needs at least {min_size} pixels. Use fewer stages, a smaller stem_stride "
            "or larger images."
        )
    return stride


def get_default_stem_stride(shorter_side: int | None) -> int:
    """Return the default `stem_stride` for images whose shorter side has that many pixels."""
    if shorter_side is None or 64 < shorter_side <= 128:
        return 2
    return 1 if shorter_side <= 64 else 4


def _escape_node_id(node: NodeId) -> str:
    """Encode `node` uniquely in the characters that layer names allow."""
    if isinstance(node, int):
        return str(node)
    return "_" + re.sub("[^A-Za-z0-9]", lambda match: f".{ord(match[0]):x}.", node)
