"""Ensemble layers: frozen members, equations 6 to 8 of Essa and Xie 2021, and stacking."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_rwnn.backend import Tensor
from keras_rwnn.validation import validate_float

RULES = ("product", "sum", "vote", "stack")
CLASSIFIER_ACTIVATIONS = ("softmax", "sigmoid", None)
TIE_BREAK_WEIGHT = 1e-3  # Added to the vote count of the class that wins a tie.

_MIN_PROBABILITY = float(np.finfo("float32").tiny)
# A float32 sigmoid rounds to 1 within this distance. Clipping both ends keeps them symmetric.
_MIN_SIGMOID = float(np.finfo("float32").epsneg)


@keras.saving.register_keras_serializable("keras_rwnn")
class FixedMember(keras.layers.Layer):
    """Run `model` frozen and in inference mode, even while the enclosing model trains.

    `trainable = False` alone would leave its dropout active.
    """

    def __init__(self, model: keras.Model, **kwargs: Any) -> None:
        kwargs.setdefault("autocast", False)
        super().__init__(**kwargs)
        self.model = model
        self.trainable = False

    def build(self, input_shape: Any) -> None:
        """Do nothing: `model` is already built."""

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        outputs = self.model(inputs, training=False)
        # Keras passes the latest explicit `training` to all later layers, so this restores it.
        keras.layers.Dropout(0.0, name="restore_mode")(ops.zeros((1,)), training=training)
        return outputs

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "model": keras.saving.serialize_keras_object(self.model)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "FixedMember":
        return cls(**{**config, "model": keras.saving.deserialize_keras_object(config["model"])})


@keras.saving.register_keras_serializable("keras_rwnn")
class Combine(keras.layers.Layer):
    """Combine a list of member outputs. Softmax outputs give rows that sum to 1.

    - `"product"` multiplies them, in log space to avoid underflow. The sum of the logarithms is
      divided by `temperature`; the number of members gives the geometric mean.
    - `"sum"` averages them.
    - `"vote"` returns each class's fraction of the votes. The summed probability breaks ties.
    - `"stack"` learns a weight for each member's log-probability of each class, and a bias. It is
      initialized to the geometric mean, which ranks classes as the product does.

    With `classifier_activation="sigmoid"`, the rule applies to each output as a two-class problem.
    With `None`, `"sum"` is the mean and `"stack"` is linear; the other rules need probabilities.
    """

    def __init__(
        self,
        rule: str = "product",
        classifier_activation: str | None = "softmax",
        temperature: float = 1.0,
        **kwargs: Any,
    ) -> None:
        kwargs.setdefault("dtype", "float32")
        super().__init__(**kwargs)
        if rule not in RULES:
            raise ValueError(f"rule must be one of {', '.join(RULES)}; received rule={rule!r}.")
        if classifier_activation is None and rule not in ("sum", "stack"):
            raise ValueError(
                f"rule={rule!r} needs probabilities, but the members return logits or regression "
                'values. For regression, use rule="sum" (the mean) or rule="stack". For logits, '
                'append keras.layers.Softmax() or keras.layers.Activation("sigmoid") to each.'
            )
        self.temperature = validate_float("temperature", temperature)
        if self.temperature != 1 and rule != "product":
            raise ValueError(
                f'temperature={temperature} applies only to rule="product"; received rule={rule!r}.'
            )
        self.rule = rule
        self.classifier_activation = validate_classifier_activation(classifier_activation)

    def build(self, input_shape: Any) -> None:
        if self.rule == "stack":
            member_count, class_count = len(input_shape), input_shape[0][-1]
            self.member_weights = self.add_weight(
                name="trust",
                shape=(member_count, class_count),
                initializer=keras.initializers.Constant(1 / member_count),
            )
            self.bias = self.add_weight(name="bias", shape=(class_count,), initializer="zeros")

    def call(self, inputs: Sequence[Tensor]) -> Tensor:
        outputs = ops.stack(inputs, axis=-2)
        if self.classifier_activation == "softmax":
            return self._combine_distributions(outputs)
        if self.rule == "sum":
            return ops.mean(outputs, axis=-2)
        if self.classifier_activation is None:
            return self._sum_scores(outputs)
        if self.rule == "vote":
            return _compute_binary_vote(outputs)
        positive, negative = (ops.maximum(x, _MIN_SIGMOID) for x in (outputs, 1 - outputs))
        return ops.sigmoid(self._sum_scores(ops.log(positive) - ops.log(negative)))

    def _combine_distributions(self, probabilities: Tensor) -> Tensor:
        if self.rule == "sum":
            return _normalize_rows(ops.sum(probabilities, axis=-2))
        if self.rule == "vote":
            return _normalize_rows(_count_votes(probabilities))
        return ops.softmax(self._sum_scores(ops.log(ops.maximum(probabilities, _MIN_PROBABILITY))))

    def _sum_scores(self, scores: Tensor) -> Tensor:
        """Sum `scores` over the member axis, with the learned weights and bias if stacking."""
        if self.rule == "stack":
            return ops.sum(scores * self.member_weights, axis=-2) + self.bias
        return ops.sum(scores, axis=-2) / self.temperature

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape[0]

    def get_config(self) -> dict[str, Any]:
        config = {**super().get_config(), "rule": self.rule}
        if self.classifier_activation != "softmax":
            config["classifier_activation"] = self.classifier_activation
        if self.temperature != 1:
            config["temperature"] = self.temperature
        return config


def validate_classifier_activation(activation: str | None) -> str | None:
    """Return `activation`, if it is one of `CLASSIFIER_ACTIVATIONS`."""
    if activation not in CLASSIFIER_ACTIVATIONS:
        raise ValueError(
            'classifier_activation must be "softmax", "sigmoid" or None; received '
            f"classifier_activation={activation!r}."
        )
    return activation


def _compute_binary_vote(probabilities: Tensor) -> Tensor:
    """Return the fraction of members above 0.5. A tie moves toward the mean probability."""
    member_count = probabilities.shape[-2]
    votes = ops.sum(ops.cast(probabilities > 0.5, "float32"), axis=-2)
    is_tied = ops.cast(ops.equal(votes, member_count / 2), "float32")
    is_positive = ops.cast(ops.mean(probabilities, axis=-2) > 0.5, "float32")
    tie_break = TIE_BREAK_WEIGHT * is_tied
    return (votes + tie_break * is_positive) / (tie_break + member_count)


def _normalize_rows(scores: Tensor) -> Tensor:
    return scores / ops.sum(scores, axis=-1, keepdims=True)


def _count_votes(probabilities: Tensor) -> Tensor:
    class_count = probabilities.shape[-1]
    predictions = ops.one_hot(ops.argmax(probabilities, -1), class_count, dtype="float32")
    votes = ops.sum(predictions, axis=-2)
    has_max_votes = ops.cast(votes == ops.max(votes, axis=-1, keepdims=True), "float32")
    top_class = ops.argmax(has_max_votes * ops.sum(probabilities, axis=-2), axis=-1)
    is_tied = ops.minimum(ops.sum(has_max_votes, axis=-1, keepdims=True) - 1, 1)
    return votes + TIE_BREAK_WEIGHT * is_tied * ops.one_hot(top_class, class_count, dtype="float32")
