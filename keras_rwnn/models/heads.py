"""What a model's outputs mean: class probabilities, independent probabilities, or values."""

import keras
import numpy as np
from keras import activations, layers

from keras_rwnn.layers.ensemble import Combine, validate_classifier_activation
from keras_rwnn.models.cloning import has_graph
from keras_rwnn.validation import validate_int

LOGIT_LAYER_PREFIX = "classify"

_VALUE_PRESERVING_LAYERS = (layers.Dropout, layers.Flatten, layers.Identity, layers.Reshape)
_SIGMOIDS = (activations.sigmoid, activations.hard_sigmoid)
_ACTIVATION_LAYERS = (layers.ELU, layers.LeakyReLU, layers.PReLU, layers.ReLU, layers.Softmax)


def validate_output_count(classes: int | None, classifier_activation: str | None) -> int:
    """Return `classes`, if a head with `classifier_activation` can have that many outputs."""
    validate_classifier_activation(classifier_activation)
    classes = validate_int("classes", classes)
    if classes == 1 and classifier_activation == "softmax":
        raise ValueError(
            "A softmax over classes=1 always returns 1. Use classes=2, or "
            'classifier_activation="sigmoid" for a binary label, or None for regression.'
        )
    return classes


def is_logit_layer(layer: keras.Operation) -> bool:
    """Return whether `layer` is a dense layer that contributes to a built-in model's logits."""
    return isinstance(layer, layers.Dense) and layer.name.startswith(LOGIT_LAYER_PREFIX)


def infer_classifier_activation(model: keras.Model, outputs: np.ndarray) -> str | None:
    """Return `"softmax"`, `"sigmoid"`, or `None` if `model` returns logits or other values.

    The last layer's activation decides. If it declares none, as in a subclassed model, the range
    of `outputs`, which `model` returned for any batch, decides.
    """
    operation = _find_output_operation(model)
    if isinstance(operation, Combine):
        return operation.classifier_activation
    activation = getattr(operation, "activation", None)
    if activation in _SIGMOIDS or type(operation).__name__ == "Sigmoid":  # `keras.ops.sigmoid`.
        return "sigmoid"
    has_several_outputs = outputs.shape[-1] > 1
    if activation is activations.softmax and has_several_outputs:
        return "softmax"
    tolerance = 2e-2 if "16" in getattr(operation, "compute_dtype", model.compute_dtype) else 1e-4
    if activation is activations.linear or not np.all((outputs >= 0) & (outputs <= 1 + tolerance)):
        return None
    if has_several_outputs and np.allclose(outputs.sum(-1), 1, atol=tolerance):
        return "softmax"
    has_activation = activation is not None or isinstance(operation, _ACTIVATION_LAYERS)
    return None if has_activation else "sigmoid"


def _find_output_operation(operation: keras.Operation) -> keras.Operation:
    """Return the last operation that changes the values, searching nested models."""
    if not has_graph(operation):
        return operation
    is_sequential = isinstance(operation, keras.Sequential)
    for candidate in reversed(operation.layers if is_sequential else operation.operations):
        is_cast = (
            type(candidate) is layers.Activation and candidate.activation is activations.linear
        )
        if not (is_cast or isinstance(candidate, _VALUE_PRESERVING_LAYERS)):
            return _find_output_operation(candidate)
    return operation
