"""Equivalent models built from stock Keras layers only."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_rwnn.layers.ensemble import Combine, FixedMember
from keras_rwnn.layers.weighted_sum import WeightedSum

PENALTY_ATTRIBUTES = ("kernel_regularizer", "depthwise_regularizer")


class PlainSum(keras.layers.Layer):
    """A weighted sum of the inputs. With `edge_count=0`, returns the single input."""

    def __init__(self, edge_count: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.edge_count = edge_count
        if edge_count:
            self.edge_weights = self.add_weight(
                shape=(edge_count,), initializer="ones", constraint=keras.constraints.NonNeg()
            )

    def call(self, inputs: Sequence[Any]) -> Any:
        if not self.edge_count:
            return inputs[0]
        weights = ops.unstack(self.edge_weights, self.edge_count)
        first, *others = (x * weight for x, weight in zip(inputs, weights, strict=True))
        return sum(others, first)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape[0]


class ProductRule(keras.layers.Layer):
    def call(self, probabilities: Sequence[Any]) -> Any:
        return ops.softmax(ops.sum(ops.log(ops.stack(probabilities)), axis=0))


def build_stock_model(model: keras.Model, synchronized: bool = False) -> keras.Model:
    """Return the stock equivalent of `model`, with the same weights."""
    stock_model = keras.models.clone_model(
        model, clone_function=lambda layer: build_stock_layer(layer, synchronized)
    )
    stock_model.set_weights(model.get_weights())
    return stock_model


def build_stock_layer(layer: keras.Layer, synchronized: bool = False) -> keras.Layer:
    """Return an unbuilt stock equivalent of `layer`. `synchronized` applies to batch norm."""
    match layer:
        case WeightedSum():
            return PlainSum(len(layer.predecessors), name=layer.name, dtype=layer.dtype_policy)
        case Combine(rule="product"):
            return ProductRule(name=layer.name, dtype=layer.dtype_policy)
        case FixedMember():
            member = keras.models.clone_model(layer.model, clone_function=build_stock_layer)
            member.name, member.trainable = layer.name, False
            return member
    stock_class: Any = next(
        base for base in type(layer).__mro__ if base.__module__.startswith("keras.")
    )
    if stock_class is keras.Layer:
        raise ValueError(f"{type(layer).__name__} has no stock equivalent.")
    config = stock_class.get_config(layer)
    for name in PENALTY_ATTRIBUTES:
        if config.get(name):
            config[name] = keras.regularizers.L2(getattr(layer, name).l2)
    if "synchronized" in config:
        config["synchronized"] = synchronized
    return stock_class.from_config(config)


def build_jit_variants(stock_model: keras.Model) -> dict[bool, keras.Model]:
    """Return a model for each `jit_compile` value of the backend. The models share weights."""
    jit_options = (False, True) if keras.backend.backend() == "tensorflow" else (True,)
    return {jit: keras.Model(stock_model.inputs[0], stock_model.outputs[0]) for jit in jit_options}
