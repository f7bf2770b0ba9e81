"""The aggregation of a node's inputs: equation 2 of Essa and Xie 2021."""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import keras
from keras import ops

from keras_rwnn.backend import Tensor
from keras_rwnn.graphs.dags import NodeId
from keras_rwnn.layers.scheduling import fuse_operations, is_tracing_without_xla, should_fuse


@keras.saving.register_keras_serializable("keras_rwnn")
class WeightedSum(keras.layers.Layer):
    """Sum a node's inputs, each multiplied by a learned non-negative edge weight.

    The config stores the node's stage, ID and predecessors, so the graph can be recovered from a
    loaded model. An input node has no predecessors and no weights, and returns the stage's input.

    Args:
        stage: Zero-based index of the node's stage.
        node: ID of the node in that stage's graph.
        predecessors: IDs of the node's predecessors, in the order of the layer's inputs.
    """

    def __init__(
        self, stage: int, node: NodeId, predecessors: Sequence[NodeId], **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.stage = stage
        self.node = node
        self.predecessors = tuple(predecessors)

    def build(self, input_shape: Any) -> None:
        if self.predecessors:
            self.edge_weights = self.add_weight(
                name="edge_weights",
                shape=(len(self.predecessors),),
                initializer=keras.initializers.Constant(0.5),
                constraint=keras.constraints.NonNeg(),
            )

    def call(self, inputs: Sequence[Tensor], training: bool | None = None) -> Tensor:
        if not self.predecessors:
            return inputs[0]
        if training and self._has_fused_path(inputs):
            return _sum_in_one_pass(ops.convert_to_tensor(self.edge_weights), *inputs)
        return _sum_products(self.edge_weights, inputs)

    def _has_fused_path(self, inputs: Sequence[Tensor]) -> bool:
        return (
            is_tracing_without_xla()
            and self.compute_dtype == "float32"
            and should_fuse(inputs[0])
            and all(x.shape[1:] == inputs[0].shape[1:] for x in inputs)
        )

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape[0]

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "stage": self.stage,
            "node": self.node,
            "predecessors": list(self.predecessors),
        }


def _sum_products(weights: Tensor, inputs: Sequence[Tensor]) -> Tensor:
    pairs = zip(inputs, ops.unstack(weights, len(inputs)), strict=True)
    return reduce(operator.add, (x * weight for x, weight in pairs))


def _sum_in_one_pass(weights: Tensor, *inputs: Tensor) -> Tensor:
    """Compute `_sum_products` and its gradients on TensorFlow, without storing any product."""
    import tensorflow as tf

    @tf.custom_gradient
    def sum_inputs(weights: Tensor, *inputs: Tensor) -> tuple[Tensor, Any]:
        rows = [tf.reshape(x, (1, -1)) for x in inputs]

        def compute_gradients(upstream: Tensor) -> list[Tensor]:
            upstream_row = tf.reshape(upstream, (1, -1))
            dot_products = [tf.matmul(upstream_row, row, transpose_b=True) for row in rows]
            input_gradients = (upstream * weight for weight in tf.unstack(weights))
            return [tf.reshape(tf.concat(dot_products, 0), (-1,)), *input_gradients]

        if len(inputs) == 1:
            return inputs[0] * weights, compute_gradients
        total = tf.reshape(fuse_operations(_sum_products)(weights, rows), tf.shape(inputs[0]))
        return tf.ensure_shape(total, inputs[0].shape), compute_gradients

    return sum_inputs(weights, *inputs)
