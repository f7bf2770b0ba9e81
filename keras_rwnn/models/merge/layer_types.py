"""Classification of Keras layers for the merge, and lookup of a model's final activation."""

from collections.abc import Hashable, Iterator
from typing import Any

import keras
import numpy as np
from keras import layers

from keras_rwnn.graphs.contraction import (
    CONCATENATION,
    CONVOLUTION,
    DENSE,
    ELEMENTWISE_JOINS,
    POOLING,
)
from keras_rwnn.models.cloning import as_functional, clone_layer, get_keras_class, has_graph
from keras_rwnn.models.merge.tracing import Call


def _get_layer_classes(*patterns: str) -> tuple[Any, ...]:
    """Return the 1D, 2D and 3D layer classes whose names match `patterns`."""
    names = (pattern.format(f"{rank}D") for pattern in patterns for rank in (1, 2, 3))
    return tuple(getattr(layers, name) for name in names if hasattr(layers, name))


CONVOLUTION_LAYERS = _get_layer_classes(
    "Conv{}", "Conv{}Transpose", "SeparableConv{}", "DepthwiseConv{}"
)
POOLING_LAYERS = _get_layer_classes(
    "MaxPooling{}", "AveragePooling{}", "GlobalMaxPooling{}", "GlobalAveragePooling{}"
)
NORMALIZATION_LAYERS = (
    layers.BatchNormalization,
    layers.GroupNormalization,
    layers.LayerNormalization,
    layers.RMSNormalization,
    layers.UnitNormalization,
)
ACTIVATION_LAYERS = (
    layers.Activation,
    layers.ELU,
    layers.LeakyReLU,
    layers.PReLU,
    layers.ReLU,
    layers.Softmax,
)
REGULARIZATION_LAYERS = (
    layers.ActivityRegularization,
    layers.AlphaDropout,
    layers.Dropout,
    layers.GaussianDropout,
    layers.GaussianNoise,
)
SHAPE_PRESERVING_LAYERS = (
    *NORMALIZATION_LAYERS,
    *ACTIVATION_LAYERS,
    *REGULARIZATION_LAYERS,
    layers.Identity,
)
RESHAPING_LAYERS = (
    layers.Flatten,
    *_get_layer_classes("ZeroPadding{}", "Cropping{}", "UpSampling{}"),
)

_EQUIVALENT_ACTIVATION_LAYERS: dict[str, tuple[Any, dict[str, Any]]] = {
    "relu": (layers.ReLU, {"max_value": None, "negative_slope": 0, "threshold": 0}),
    "softmax": (layers.Softmax, {"axis": -1}),
    "elu": (layers.ELU, {"alpha": 1}),
    "leaky_relu": (layers.LeakyReLU, {"negative_slope": 0.2}),
}
# Config keys that affect the forward pass, unlike initializers and regularizers.
_COMPUTATION_CONFIG_KEYS = (
    *("strides", "padding", "dilation_rate", "depth_multiplier", "keepdims", "axis", "groups"),
    *("alpha", "max_value", "negative_slope", "threshold", "shared_axes"),
    *("cropping", "size", "interpolation"),
    *("crop_to_aspect_ratio", "pad_to_aspect_ratio", "antialias"),
)
# Two channel counts that reveal how a `keras.ops` function treats the channel axis.
_PROBE_CHANNEL_COUNTS = (13, 4099)


def get_operation_code(layer: keras.Layer) -> str | None:
    """Return `CONVOLUTION`, `POOLING` or `DENSE`, or None if `layer` does not start a node."""
    if isinstance(layer, CONVOLUTION_LAYERS):
        return CONVOLUTION
    if isinstance(layer, POOLING_LAYERS):
        return POOLING
    return DENSE if isinstance(layer, layers.Dense) else None


def get_width_argument(layer: keras.Layer) -> str | None:
    """Return the name of the argument that sets the layer's width, if it has one."""
    return next((name for name in ("filters", "units") if getattr(layer, name, None)), None)


def supports_any_width(layer: keras.Operation) -> bool:
    """Return whether `layer` has a known type and can be rebuilt for any channel count."""
    if not (
        get_operation_code(layer)
        or isinstance(layer, (*SHAPE_PRESERVING_LAYERS, *RESHAPING_LAYERS))
    ):
        return False
    is_grouped = isinstance(layer, CONVOLUTION_LAYERS) and getattr(layer, "groups", 1) > 1
    has_fixed_noise_channels = (layer.get_config().get("noise_shape") or [None])[-1] not in (
        None,
        1,
    )
    return not (is_grouped or has_fixed_noise_channels or is_channels_first(layer))


def can_rebuild(call: Call) -> bool:
    """Return whether `call` can be repeated for any channel count with `rebuild="all"`."""
    operation = call.operation
    if len(call.outputs) != 1 or any(len(x.shape) < 2 for x in (*call.inputs, call.output)):
        return False
    if len(call.inputs) > 1:
        return get_join_code(call) is not None
    if get_target_shape_argument(call):
        return call.inputs[0].shape[-1] == call.output.shape[-1]
    if isinstance(operation, layers.Rescaling):
        return np.size(operation.scale) == np.size(operation.offset) == 1
    if isinstance(operation, layers.Resizing):
        return not is_channels_first(operation)
    if call.is_layer:
        return supports_any_width(operation) or get_join_code(call) is not None
    return _probe_channels(call) in (_PROBE_CHANNEL_COUNTS, (1, 1))


def get_join_code(call: Call) -> str | None:
    """Return `CONCATENATION` or one of `ELEMENTWISE_JOINS`, or None if `call` is neither."""
    operation_class = type(call.operation)
    if not operation_class.__module__.startswith("keras."):
        return None
    name = operation_class.__name__.removeprefix("True")  # `x / y` is TrueDivide.
    if name == "Concatenate":
        return CONCATENATION if call.operation.axis in (-1, len(call.output.shape) - 1) else None
    # The function `keras.ops.average` is a weighted reduction, unlike the layer.
    is_join = name in ELEMENTWISE_JOINS and (call.is_layer or name != "Average")
    return name if is_join and len(call.inputs) > 1 else None


def reduces_channels(call: Call) -> bool:
    """Return whether `call` is a function, such as a channel mean, that returns one channel."""
    return not call.is_layer and len(call.inputs) == 1 and _probe_channels(call) == (1, 1)


def _probe_channels(call: Call) -> tuple[int | None, ...] | None:
    """Return the output channels for `_PROBE_CHANNEL_COUNTS`, if no other axis depends on them."""
    leading_shape = call.inputs[0].shape[:-1]
    try:
        shapes = [call.compute_output_shape((*leading_shape, n)) for n in _PROBE_CHANNEL_COUNTS]
    except (TypeError, ValueError):  # A constant argument has a fixed number of channels.
        return None
    return tuple(shape[-1] for shape in shapes) if shapes[0][:-1] == shapes[1][:-1] else None


def get_target_shape_argument(call: Call) -> str | None:
    """Return the name of the config key that holds the target shape, if `call` is a reshape."""
    if isinstance(call.operation, layers.Reshape):
        return "target_shape"
    return "newshape" if not call.is_layer and hasattr(call.operation, "newshape") else None


def is_channels_first(layer: keras.Operation) -> bool:
    return getattr(layer, "data_format", None) == "channels_first"


def get_activation_name(layer: keras.Operation) -> str | None:
    """Return the canonical name of the activation that `layer` applies, or None if linear."""
    for function_name, (layer_class, expected_config) in _EQUIVALENT_ACTIVATION_LAYERS.items():
        if isinstance(layer, layer_class) and expected_config.items() <= layer.get_config().items():
            return function_name
    if get_operation_code(layer) in (CONVOLUTION, DENSE) or isinstance(layer, layers.Activation):
        if isinstance(layer.activation, keras.Layer):
            return get_activation_name(layer.activation)
        name = getattr(layer.activation, "__name__", repr(layer.activation))
        return None if name == "linear" else name
    if isinstance(layer, ACTIVATION_LAYERS):
        return _describe_layer(layer)
    # A call such as keras.ops.sigmoid(x) creates an operation of that name, not a layer.
    name = type(layer).__name__.lower()
    is_function = not isinstance(layer, keras.Layer)
    return name if is_function and name in ("sigmoid", "softmax", "softplus", "tanh") else None


def _describe_layer(layer: keras.Layer) -> str:
    """Return the class name of `layer` and the arguments that affect its forward pass."""
    config = layer.get_config()
    arguments = ", ".join(
        f"{key}={config[key]}" for key in _COMPUTATION_CONFIG_KEYS if key in config
    )
    return f"{get_keras_class(layer).__name__}({arguments})"


def _describe_function(call: Call) -> Hashable:
    """Return the name and the constant arguments of a `keras.ops` call."""
    config = {key: value for key, value in call.operation.get_config().items() if key != "name"}
    name = type(call.operation).__name__
    if not config and hasattr(keras.activations, name.lower()):
        return name.lower()
    arguments = call.apply_function(lambda *args, **kwargs: (args, kwargs), [None])
    constants = [
        keras.ops.convert_to_numpy(leaf).tobytes() if hasattr(leaf, "shape") else repr(leaf)
        for leaf in keras.tree.flatten(arguments)
    ]
    return name, repr(config), *constants


def get_traits(calls: list[Call]) -> tuple[Hashable, ...]:
    """Return the contraction key of `calls`. Regularization layers do not prevent a merge."""
    traits: list[Hashable] = []
    for call in calls:
        layer = call.operation
        if get_join_code(call) or get_target_shape_argument(call):
            continue  # The label and the output size describe it.
        if not call.is_layer:
            traits.append(get_activation_name(layer) or _describe_function(call))
            continue
        if isinstance(layer, layers.Rescaling):
            traits.append(f"Rescaling({layer.scale}, {layer.offset})")
        elif not isinstance(layer, (*ACTIVATION_LAYERS, *REGULARIZATION_LAYERS, layers.Identity)):
            traits.append(_describe_layer(layer))
        traits.append(get_activation_name(layer))
    return tuple(filter(None, traits))


# A final activation can be moved past these layers, which only rearrange or resample values.
_VALUE_PRESERVING_LAYERS = (
    *RESHAPING_LAYERS,
    *REGULARIZATION_LAYERS,
    layers.Identity,
    layers.Reshape,
    layers.Resizing,
)


def iter_operations(model: keras.Model) -> Iterator[keras.Operation]:
    """Yield the layers and `keras.ops` calls from input to output, including nested models."""
    for operation in as_functional(model).operations:
        if has_graph(operation):
            yield from iter_operations(operation)
        elif not isinstance(operation, layers.InputLayer):
            yield operation


def find_final_activation(model: keras.Model) -> keras.Operation | None:
    """Return the operation that applies the last activation of `model`, or None for logits.

    `model` must come from `clone_model`: `layer.output` refers to a layer's first call, which in
    the original may belong to another model.
    """
    last_operation = model.operations[-1]
    if not has_graph(last_operation) and last_operation.output is not model.output:
        raise ValueError(
            f"{model.name} uses its output layer more than once, so its final activation cannot "
            "be removed. End it with an unshared layer, such as keras.layers.Activation."
        )
    for operation in reversed(list(iter_operations(model))):
        if name := get_activation_name(operation):
            if "softmax" in name.lower() and operation.output.shape[-1] != model.output.shape[-1]:
                raise ValueError(
                    f"{model.name} reshapes its output after the softmax in {operation.name}, "
                    "so the softmax cannot be moved after the output merge. End the model at "
                    "that layer, and reshape the merged model's output."
                )
            return operation
        if not isinstance(operation, (*_VALUE_PRESERVING_LAYERS, layers.Activation)):
            break
    return None


def clone_without_activation(operation: keras.Operation) -> keras.Layer:
    """Return an unbuilt copy of `operation` with its activation removed."""
    if isinstance(operation, ACTIVATION_LAYERS) or not isinstance(operation, keras.Layer):
        return layers.Identity(name=operation.name)
    return clone_layer(operation, activation=None)
