"""An ensemble of models as one Keras model: section 3.2.3 of Essa and Xie 2021."""

from collections.abc import Iterable
from typing import Any

import keras
import numpy as np

from keras_rwnn.layers.ensemble import Combine, FixedMember
from keras_rwnn.models.backbones import detach_head, find_shared_backbone
from keras_rwnn.models.cloning import clone_model
from keras_rwnn.models.heads import infer_classifier_activation

Shape = tuple[int | None, ...]

_PROBE_SIZE = 64  # Substituted for dynamic axes in the batch that validates member outputs.
_OUTPUT_DESCRIPTIONS = {
    "softmax": "softmax probabilities over two or more classes",
    "sigmoid": "independent sigmoid probabilities",
    None: "logits or regression values",
}


def build_ensemble(
    members: Iterable[keras.Model],
    rule: str = "product",
    *,
    classifier_activation: str | None = "auto",
    temperature: float = 1.0,
    name: str = "ensemble",
) -> keras.Model:
    """Return a model that combines the outputs of `members` by `rule`.

    The ensemble contains frozen copies of the members with their current weights. For
    `rule="stack"`, compile it and fit it on images that the members did not train on. A frozen
    backbone that the members have in common is shared with them, and runs once.

    Args:
        members: Models with one input and one output, all with the same shapes and activation.
        rule: `"product"`, `"sum"`, `"vote"` or `"stack"`. Sigmoid outputs are combined label by
            label. Regression values take `"sum"`, which is their mean, or `"stack"`.
        classifier_activation: The members' last activation: `"softmax"`, `"sigmoid"` or `None`.
            `"auto"` reads it from their last layer, or else from the range of their outputs.
        temperature: Divides the logits of the product rule, which is overconfident at 1 if the
            members are similar. It changes no decision.
        name: Name of the model.
    """
    members = list(members)
    backbone = None
    if members and all(isinstance(member, keras.Model) for member in members):
        backbone = find_shared_backbone(members)
    if backbone:
        members = list(map(detach_head, members))
    input_shape, activations = _validate_members(members)
    if classifier_activation == "auto":
        classifier_activation = _validate_equal_activations(activations)
    combine = Combine(rule, classifier_activation, temperature, name="combine")
    images = keras.Input(backbone.model.input_shape[1:] if backbone else input_shape, name="images")
    x = backbone(images) if backbone else images
    member_outputs = [
        FixedMember(clone_model(member), name=f"member{index}")(x)
        for index, member in enumerate(members, start=1)
    ]
    return keras.Model(images, combine(member_outputs), name=name)


def _validate_members(members: list[keras.Model]) -> tuple[Shape, dict[str, str | None]]:
    """Check the shapes of `members`. Return their input shape, and each one's activation."""
    if not members:
        raise ValueError("members is empty. An ensemble needs at least one member.")
    members_by_name = {
        _format_member_name(index, member): member for index, member in enumerate(members)
    }
    input_shapes = {name: _get_input_shape(model, name) for name, model in members_by_name.items()}
    input_shape = _validate_equal_shapes("input", input_shapes)
    batch_shape = (2, *(size or _PROBE_SIZE for size in input_shape))
    batch = np.random.default_rng(0).random(batch_shape, "float32")
    outputs = {name: _predict_batch(model, batch, name) for name, model in members_by_name.items()}
    _validate_equal_shapes("output", {name: output.shape[1:] for name, output in outputs.items()})
    activations = {
        name: infer_classifier_activation(model, outputs[name])
        for name, model in members_by_name.items()
    }
    return input_shape, activations


def _validate_equal_activations(activations: dict[str, str | None]) -> str | None:
    """Return the activation that all members have."""
    expected_name, expected_activation = next(iter(activations.items()))
    for name, activation in activations.items():
        if activation != expected_activation:
            raise ValueError(
                f"{name} returns {_OUTPUT_DESCRIPTIONS[activation]}, but {expected_name} returns "
                f"{_OUTPUT_DESCRIPTIONS[expected_activation]}. End all members with the same "
                "activation, or set classifier_activation= if they already do."
            )
    return expected_activation


def _format_member_name(index: int, member: Any) -> str:
    if not isinstance(member, keras.Model):
        raise ValueError(
            f"members[{index}] is a {type(member).__name__}, not a keras.Model. Unpack chains: "
            "build_ensemble([*chain, *other_chain])."
        )
    return f"members[{index}] ({member.name!r})"


def _get_input_shape(member: keras.Model, name: str) -> Shape:
    if not member.built:
        raise ValueError(f"{name} has not been built. Call it on a batch first.")
    if inputs := getattr(member, "inputs", None):
        shape = inputs[0].shape if len(inputs) == 1 else None
    else:
        shape = (member.get_build_config() or {}).get("input_shape")
    if not shape or not all(isinstance(size, int | None) for size in shape):
        raise ValueError(f"{name} must take one input. Wrap it in a single-input keras.Model.")
    return tuple(shape[1:])


def _validate_equal_shapes(kind: str, shapes: dict[str, Shape]) -> Shape:
    """Return the shape that all members have. `kind` is "input" or "output"."""
    expected_name, expected_shape = next(iter(shapes.items()))
    for name, shape in shapes.items():
        if shape != expected_shape:
            raise ValueError(
                f"{name} has {kind} shape {shape}, but {expected_name} has {kind} shape "
                f"{expected_shape}. Members must have the same image size and classes."
            )
    return expected_shape


def _predict_batch(member: keras.Model, batch: np.ndarray, name: str) -> np.ndarray:
    output = member(batch, training=False)
    if keras.tree.is_nested(output):
        raise ValueError(f"{name} has several outputs. Wrap it in a single-output keras.Model.")
    if len(output.shape) < 2:
        raise ValueError(
            f"{name} returns a scalar for each image. Append keras.layers.Reshape((1,))."
        )
    return np.asarray(keras.ops.convert_to_numpy(keras.ops.cast(output, "float32")))
