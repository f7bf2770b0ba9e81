"""The loss and the metric of masks with class indices and ignored pixels."""

from typing import Any

import keras
from keras import ops

from keras_rwnn.analysis.keras_metrics import F1
from keras_rwnn.backend import Tensor
from keras_rwnn.data.mask_conversion import IGNORED
from keras_rwnn.distribution import all_gather_batch

_SMOOTHING_PIXELS = 1.0


class CrossEntropyDice(keras.Loss):
    """Cross-entropy plus the Dice loss of the foreground classes, for a sigmoid or a softmax.

    The Dice term pools the whole batch over all replicas, since single masks are often empty.
    """

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        labels, weights = _split_labels(y_true)
        if y_pred.shape[-1] == 1:
            targets, probabilities = labels, y_pred
            cross_entropy = ops.binary_crossentropy(labels, y_pred)
        else:
            one_hot = ops.one_hot(ops.cast(labels[..., 0], "int32"), y_pred.shape[-1])
            targets, probabilities = one_hot[..., 1:], y_pred[..., 1:]
            cross_entropy = ops.categorical_crossentropy(one_hot, y_pred)[..., None]

        def sum_over_batch(values: Tensor) -> Tensor:
            return ops.sum(all_gather_batch(ops.sum(weights * values, axis=(1, 2))), axis=0)

        intersection = sum_over_batch(targets * probabilities)
        total = sum_over_batch(targets + probabilities)
        dice = (2 * intersection + _SMOOTHING_PIXELS) / (total + _SMOOTHING_PIXELS)
        return ops.mean(weights * cross_entropy, axis=(1, 2, 3)) + 1 - ops.mean(dice)


class LabeledF1(F1):
    """`F1` of the pixels that are not ignored."""

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        labels, weights = _split_labels(y_true)
        super().update_state(labels, y_pred, weights)


def _split_labels(masks: Tensor) -> tuple[Tensor, Tensor]:
    """Return `masks` with 0 for the ignored pixels, and a weight of 0 or 1 for each pixel."""
    masks = ops.cast(masks, "float32")
    weights = ops.cast(ops.not_equal(masks, IGNORED), "float32")
    return masks * weights, weights
