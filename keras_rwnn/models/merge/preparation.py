"""Validation of the parents, and their copies without the final activation."""

from collections.abc import Sequence
from dataclasses import dataclass

import keras
from keras import layers

from keras_rwnn.models.cloning import clone_model, has_graph
from keras_rwnn.models.merge.layer_types import (
    ACTIVATION_LAYERS,
    clone_without_activation,
    find_final_activation,
    get_activation_name,
    is_channels_first,
    iter_operations,
)
from keras_rwnn.models.merge.tracing import Shape

# Substitute for an unknown dimension, divisible by any common pooling factor.
PROBE_SIZE = 4096


@dataclass(frozen=True)
class PreparedParents:
    """Copies of the parents with a common input. `trunks` exclude the final `activation`."""

    trunks: list[keras.Model]
    input_shape: Shape
    input_dtype: str
    activation: keras.Layer | None


def prepare_parents(parents: Sequence[keras.Model]) -> PreparedParents:
    """Validate that `parents` are compatible, and copy them without their final activation."""
    if len(parents) < 2:
        raise ValueError(f"A merge needs at least 2 parents, but received {len(parents)}.")
    names = [_validate_parent(parent, number) for number, parent in enumerate(parents, 1)]
    shape = _get_common_input_shape(parents, names)
    dtypes = {parent.inputs[0].dtype for parent in parents}
    dtype = dtypes.pop() if len(dtypes) == 1 else keras.config.floatx()

    # Hidden layers may share the final activation layer. Cloning separates those calls.
    parents = [clone_model(parent) for parent in parents]
    final_activations = [find_final_activation(parent) for parent in parents]
    trunks = [
        clone_model(
            parent,
            keras.Input(shape, dtype=dtype),
            replace={final_activation: clone_without_activation(final_activation)}
            if final_activation
            else None,
        )
        for parent, final_activation in zip(parents, final_activations, strict=True)
    ]
    _validate_output_shapes(trunks, names)

    activations = [
        get_activation_name(final_activation) if final_activation else "no activation"
        for final_activation in final_activations
    ]
    for name, activation in zip(names, activations, strict=True):
        if activation != activations[0]:
            raise ValueError(
                f"{names[0]} ends in {activations[0]}, but {name} ends in {activation}. Outputs "
                "are joined before the final activation, so all parents must use the same one."
            )
    return PreparedParents(
        trunks,
        shape,
        dtype,
        _get_activation_layer(final_activations[0]) if final_activations[0] else None,
    )


def get_probe_shape(shape: Shape, size: int = PROBE_SIZE) -> Shape:
    """Return `shape` with a batch axis, and with `size` for each unknown dimension."""
    return (None, *(size if dimension is None else dimension for dimension in shape))


def _validate_parent(parent: keras.Model, number: int) -> str:
    """Validate `parent` and return its display name for error messages."""
    if not isinstance(parent, keras.Model):
        raise ValueError(f"Parent {number} must be a keras.Model, but received {parent!r}.")
    name = f"parent {number} ({parent.name})"
    if not has_graph(parent):
        raise ValueError(
            f"{name} has no layer graph. Start a Sequential model with "
            "keras.Input(shape), or wrap a subclassed one: keras.Model(inputs, model(inputs))."
        )
    if len(parent.inputs) != 1 or len(parent.outputs) != 1:
        raise ValueError(
            f"Each parent must have one input and one output, but {name} maps "
            f"{parent.input_shape} to {parent.output_shape}. Select one of each with keras.Model."
        )
    output = parent.outputs[0].shape
    if len(output) < 2 or output[-1] is None:
        raise ValueError(
            f"The output of {name} has shape {output}, with no known number of values or "
            "channels on its last axis. Add one with keras.layers.Reshape."
        )
    if len(output) > 2 and any(map(is_channels_first, iter_operations(parent))):
        raise ValueError(
            f"The output of {name} has shape {output} with channels first, but outputs are joined "
            "on the last axis. Build it with data_format='channels_last'."
        )
    return name


def _get_common_input_shape(parents: Sequence[keras.Model], names: list[str]) -> Shape:
    shapes = [tuple(parent.inputs[0].shape[1:]) for parent in parents]
    for index, shape in enumerate(shapes):
        for name, other_shape in zip(names, shapes[:index], strict=False):
            if len(shape) != len(other_shape) or any(
                size and other_size and size != other_size
                for size, other_size in zip(shape, other_shape, strict=True)
            ):
                raise ValueError(
                    f"The input shapes are incompatible: {name} takes {(None, *other_shape)}, but "
                    f"{names[index]} takes {(None, *shape)}. Build them for the same input."
                )
    return tuple(next(filter(None, dimensions), None) for dimensions in zip(*shapes, strict=True))


def _validate_output_shapes(trunks: list[keras.Model], names: list[str]) -> None:
    shapes, condition = [trunk.output.shape for trunk in trunks], ""
    if len(set(shapes)) == 1 and None in shapes[0][1:]:
        probe_shape = get_probe_shape(trunks[0].input.shape[1:])
        shapes = [tuple(trunk.compute_output_shape(probe_shape)) for trunk in trunks]
        condition = f" for an input of {probe_shape}"
    for name, shape in zip(names, shapes, strict=True):
        if shape != shapes[0]:
            raise ValueError(
                f"The output shapes are incompatible{condition}: {names[0]} returns "
                f"{shapes[0]}, but {name} returns {shape}. Build them with the same output shape."
            )


def _get_activation_layer(final_activation: keras.Operation) -> keras.Layer:
    if isinstance(final_activation, ACTIVATION_LAYERS):
        return final_activation
    activation = getattr(final_activation, "activation", None) or get_activation_name(
        final_activation
    )
    return activation if isinstance(activation, keras.Layer) else layers.Activation(activation)
