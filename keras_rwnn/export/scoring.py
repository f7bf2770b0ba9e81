"""Agreement with the source model, and scores on labels, for each kind of output."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

VALUE_TOLERANCE = (
    0.05  # Two values agree within this fraction of the range of the source's outputs.
)

_ROUNDING_TOLERANCE = 1e-4
_MIN_PROBABILITY = 1e-7  # A float32 probability rounds to 1 within about this distance.


@dataclass(frozen=True)
class OutputScorer:
    """Compares the predictions that outputs stand for.

    Attributes:
        prediction: `"class"` for the largest output, `"label"` for each output compared with
            `threshold`, or `"value"` for the outputs themselves.
        threshold: The output above which a label is predicted.
        has_probabilities: Whether the outputs are probabilities, rather than logits or values.
    """

    prediction: str
    threshold: float = 0.5
    has_probabilities: bool = False

    def compute_agreement(self, actual: np.ndarray, expected: np.ndarray) -> float:
        """Return the fraction of predictions that `actual` and `expected` share."""
        if self.prediction != "value":
            return float(np.mean(self._predict(actual) == self._predict(expected)))
        tolerance = VALUE_TOLERANCE * np.ptp(expected) + _ROUNDING_TOLERANCE
        return float(np.mean(np.isclose(actual, expected, _ROUNDING_TOLERANCE, tolerance)))

    def compute_relative_error(self, actual: np.ndarray, expected: np.ndarray) -> float:
        """Return the RMS error of the decision margins, as a fraction of their RMS size.

        A margin is the difference between the logits of the two classes that `expected` ranks
        highest, or a label's logit. Values are measured from their mean. Unlike agreement, this
        is stable on few images, and shows errors on images that are classified with confidence.
        """
        actual_margins, expected_margins = (
            self._compute_margins(outputs.astype("float64"), expected)
            for outputs in (actual, expected)
        )
        error = np.linalg.norm(actual_margins - expected_margins)
        return float(error / (np.linalg.norm(expected_margins) + _ROUNDING_TOLERANCE))

    def compute_accuracy(self, outputs: np.ndarray, labels: np.ndarray | None) -> float | None:
        """Return the fraction of correct predictions; None without `labels`, or for values."""
        if labels is None or self.prediction == "value":
            return None
        return float(np.mean(self._predict(outputs) == labels))

    def compute_error(self, outputs: np.ndarray, labels: np.ndarray | None) -> float | None:
        """Return the mean absolute error of values; None without `labels`, or for a classifier."""
        if labels is None or self.prediction != "value":
            return None
        return float(np.mean(np.abs(outputs - labels)))

    def validate_labels(self, labels: ArrayLike | None, outputs: np.ndarray) -> np.ndarray | None:
        """Return `labels` in the shape of the predictions for `outputs`."""
        if labels is None:
            return None
        shape = outputs.shape[:-1] if self.prediction == "class" else outputs.shape
        array = np.asarray(labels)
        is_valid = array.dtype.kind in "buif" and (
            shape in (array.shape, (*array.shape, 1)) or array.shape == (*shape, 1)
        )
        if not is_valid or (self.prediction == "label" and not np.isin(array, (0, 1)).all()):
            expected_labels = {"class": "class indices", "label": "0 or 1", "value": "targets"}
            raise ValueError(
                f"labels must be {expected_labels[self.prediction]} of shape {shape}; received "
                f"{array.dtype} of shape {array.shape}."
            )
        return array.reshape(shape)

    def _compute_margins(self, outputs: np.ndarray, expected: np.ndarray) -> np.ndarray:
        if self.prediction == "value":
            return outputs - expected.mean()
        if self.prediction == "class":
            top_classes = np.argpartition(expected, -2)[..., -2:]
            second, first = np.moveaxis(np.take_along_axis(outputs, top_classes, -1), -1, 0)
        else:
            second, first = 1 - outputs if self.has_probabilities else 0, outputs
        if self.has_probabilities:
            second, first = (np.log(np.maximum(x, _MIN_PROBABILITY)) for x in (second, first))
        return np.asarray(first - second)

    def _predict(self, outputs: np.ndarray) -> np.ndarray:
        return outputs.argmax(-1) if self.prediction == "class" else outputs > self.threshold


def select_scorer(
    activation: str | None,
    output_shape: tuple[int, ...],
    labels: ArrayLike | None,
    class_names: Sequence[str] | None,
) -> OutputScorer:
    """Return the scorer for outputs of `activation`, given what the caller says of the classes."""
    *sample_shape, output_count = output_shape
    # Class indices show that sigmoid outputs or logits stand for exclusive classes.
    has_class_indices = labels is not None and np.shape(labels) in (
        (*sample_shape,),
        (*sample_shape, 1),
    )
    if output_count > 1 and (activation == "softmax" or has_class_indices):
        return OutputScorer("class", has_probabilities=activation is not None)
    if activation is not None:
        return OutputScorer("label", has_probabilities=True)
    if output_count == 1 and class_names is not None and len(class_names) == 2:
        return OutputScorer("label", threshold=0)  # The logit of the second class.
    return OutputScorer("value")
