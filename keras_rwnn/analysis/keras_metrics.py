"""F1 and the Matthews correlation coefficient as Keras metrics."""

from typing import Any

import keras
from keras import ops


def _count_label_outcomes(targets: Any, predictions: Any, weights: Any, classes: int) -> list[Any]:
    """Return the per-class TP, FN, FP and TN of 1-D labels, in O(samples + classes) memory."""
    correct_weights = weights * ops.cast(targets == predictions, weights.dtype)
    incorrect_weights = weights - correct_weights
    tp = ops.segment_sum(correct_weights, targets, classes)
    fn = ops.segment_sum(incorrect_weights, targets, classes)
    fp = ops.segment_sum(incorrect_weights, predictions, classes)
    negatives = ops.sum(tp + fn) - (tp + fn)
    return [tp, fn, fp, ops.maximum(negatives - fp, 0)]


def _count_mask_outcomes(targets: Any, predictions: Any, weights: Any, classes: int) -> list[Any]:
    """Return the per-class TP, FN, FP and TN of masks, whose pixels overflow a segment sum."""
    targets = ops.one_hot(targets, classes, dtype=weights.dtype)
    predictions = ops.one_hot(predictions, classes, dtype=weights.dtype)
    counts = []
    for target in (targets, 1 - targets):
        for prediction in (predictions, 1 - predictions):
            count = target * prediction * weights[..., None]
            # Reduce one axis at a time: a float32 accumulator saturates at 2**24 pixels.
            for _ in predictions.shape[1:]:
                count = ops.sum(count, axis=0)
            counts.append(count)
    return counts


class _ConfusionMetric(keras.Metric):
    """Counts true and false positives and negatives of each class, over all pixels or samples.

    With one output channel, a prediction is positive above `threshold` (use 0 for logits). With
    `classes` channels the argmax is used, and targets are class indices or one-hot.
    """

    def __init__(
        self,
        classes: int = 2,
        threshold: float = 0.5,
        name: str | None = None,
        dtype: str | None = None,
    ) -> None:
        if classes < 2:
            raise ValueError(
                "classes includes the background and must be at least 2. "
                f"Received classes={classes}."
            )
        super().__init__(name=name or type(self).__name__.lower(), dtype=dtype)
        self.classes = classes
        self.threshold = threshold
        self.counts = self.add_variable((4, classes), initializer="zeros", name="counts")

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        y_true, y_pred = ops.convert_to_tensor(y_true), ops.convert_to_tensor(y_pred)
        channel_count = y_pred.shape[-1]
        if channel_count == 1:
            predictions = ops.cast(y_pred[..., 0], self.dtype) > self.threshold
            targets = ops.cast(y_true, self.dtype) > 0.5
        elif channel_count == self.classes:
            predictions = ops.argmax(y_pred, axis=-1)
            is_one_hot = (
                len(y_true.shape) == len(y_pred.shape) and y_true.shape[-1] == channel_count
            )
            targets = ops.argmax(y_true, axis=-1) if is_one_hot else y_true
        else:
            raise ValueError(
                f"{type(self).__name__} has classes={self.classes}, but the model outputs "
                f"{channel_count} channels. Pass classes={channel_count}."
            )
        weights = ops.ones_like(predictions, dtype=self.dtype)
        if sample_weight is not None:
            sample_weights = ops.cast(sample_weight, self.dtype)
            while len(sample_weights.shape) < len(y_pred.shape):
                sample_weights = sample_weights[..., None]
            weights = weights * sample_weights[..., 0]
        targets = ops.cast(ops.reshape(targets, ops.shape(predictions)), "int32")
        predictions = ops.cast(predictions, "int32")
        count_outcomes = (
            _count_label_outcomes if len(predictions.shape) == 1 else _count_mask_outcomes
        )
        self.counts.assign_add(
            ops.stack(count_outcomes(targets, predictions, weights, self.classes))
        )

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "classes": self.classes, "threshold": self.threshold}

    def _compute_ratio(self, numerator: Any, denominator: Any) -> Any:
        """Divide, with 0/0 as in `segmentation_scores`: 1 without misclassifications, else 0."""
        is_exact = ops.cast(ops.sum(self.counts[1]) == 0, self.dtype)
        return ops.where(denominator > 0, ops.divide_no_nan(numerator, denominator), is_exact)


@keras.saving.register_keras_serializable(package="keras_rwnn")
class F1(_ConfusionMetric):
    """F1 of the positive class; with more than two classes, the mean over those present.

    Counts accumulate over all pixels or samples of an epoch. Targets are masks, class indices
    or one-hot vectors.

    Args:
        classes: The number of classes, including the background.
        threshold: With one output channel, predictions above it are positive. Use 0 for logits.
        name: The metric name. Defaults to `"f1"`.
        dtype: The dtype of the counts.
    """

    def result(self) -> Any:
        tp, fn, fp, _ = ops.unstack(self.counts.value, 4)
        if self.classes == 2:
            return self._compute_ratio(2 * tp[1], (2 * tp + fp + fn)[1])
        is_present = ops.cast(tp + fp + fn > 0, self.dtype)
        return self._compute_ratio(
            ops.sum(ops.divide_no_nan(2 * tp, 2 * tp + fp + fn)), ops.sum(is_present)
        )


@keras.saving.register_keras_serializable(package="keras_rwnn")
class MCC(_ConfusionMetric):
    """The Matthews correlation coefficient, for two or more classes.

    Accepts the same targets and predictions as `F1`.

    Args:
        classes: The number of classes, including the background.
        threshold: With one output channel, predictions above it are positive. Use 0 for logits.
        name: The metric name. Defaults to `"mcc"`.
        dtype: The dtype of the counts.
    """

    def result(self) -> Any:
        # Normalize first, because products of pixel counts overflow float32.
        fractions = ops.divide_no_nan(self.counts, ops.sum(self.counts[:, 0]))
        tp, fn, fp, tn = ops.unstack(fractions, 4)
        variance_product = ops.sum((tp + fn) * (fp + tn)) * ops.sum((tp + fp) * (fn + tn))
        return self._compute_ratio(ops.sum(tp * tn - fp * fn), ops.sqrt(variance_product))
