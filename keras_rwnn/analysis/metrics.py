"""Classification metrics: scores, class weights, confusions and calibration."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

CALIBRATION_BIN_COUNT = 10
DECISION_THRESHOLD = 0.5


class Decisions(NamedTuple):
    """One class for each image, and its probability.

    It is the most probable class or, for multi-label data, the one with the largest error.
    """

    classes: np.ndarray
    probabilities: np.ndarray


def select_decisions(probabilities: np.ndarray, labels: np.ndarray) -> Decisions:
    """Return each row's most probable class or, for multi-hot `labels`, its largest error."""
    ranking = np.abs(probabilities - labels) if labels.ndim == 2 else probabilities
    classes = ranking.argmax(-1)
    return Decisions(classes, probabilities[np.arange(len(classes)), classes])


def compute_classification_scores(
    labels: np.ndarray, predicted: np.ndarray, class_count: int
) -> dict[str, Any]:
    """Return accuracy, balanced accuracy, macro-F1, and each class's precision and recall.

    The averages cover the classes present in `labels`. An absent class has recall `None`, and one
    that is never predicted has precision `None`. A class's accuracy is its recall.
    """
    counts = (
        np.bincount(indices, minlength=class_count)
        for indices in (labels[predicted == labels], labels, predicted)
    )
    precision, recall, f1 = _compute_class_scores(*counts)
    return {
        "accuracy": float(np.mean(predicted == labels)),
        "balanced_accuracy": _average_present(recall),
        "macro_f1": _average_present(f1),
        "class_accuracy": recall,
        "class_precision": precision,
        "class_recall": list(recall),
    }


def compute_multi_label_scores(labels: np.ndarray, probabilities: np.ndarray) -> dict[str, Any]:
    """Return the exact-match ratio, macro averages, and each class's scores.

    A class is predicted if its probability exceeds 0.5. The averages cover the classes present in
    the multi-hot `labels`. An undefined score is `None`.
    """
    from sklearn.metrics import average_precision_score

    is_true, is_predicted = labels != 0, probabilities > DECISION_THRESHOLD
    precision, recall, f1 = _compute_class_scores(
        *(mask.sum(axis=0) for mask in (is_true & is_predicted, is_true, is_predicted))
    )
    average_precision = [
        float(average_precision_score(column, scores)) if column.any() else None
        for column, scores in zip(is_true.T, probabilities.T, strict=True)
    ]
    return {
        "exact_match": float((is_true == is_predicted).all(axis=1).mean()),
        "macro_f1": _average_present(f1),
        "average_precision": _average_present(average_precision),
        "class_f1": f1,
        "class_average_precision": average_precision,
        "class_precision": precision,
        "class_recall": recall,
    }


def _compute_class_scores(
    correct_counts: np.ndarray, true_counts: np.ndarray, predicted_counts: np.ndarray
) -> tuple[list[float | None], ...]:
    """Return each class's precision, recall and F1. An absent class has no recall and no F1."""
    f1_denominators = np.where(true_counts, (true_counts + predicted_counts) / 2, 0)
    return tuple(
        [
            correct / total if total else None
            for correct, total in zip(correct_counts.tolist(), totals.tolist(), strict=True)
        ]
        for totals in (predicted_counts, true_counts, f1_denominators)
    )


def compute_chance_precision(labels: np.ndarray) -> float:
    """Return the macro average precision of constant scores on the multi-hot `labels`."""
    return _average_present([share or None for share in labels.mean(axis=0).tolist()])


def _average_present(scores: Sequence[float | None]) -> float:
    return fmean([score for score in scores if score is not None] or [0])


def compute_accuracy_interval(accuracy: float, sample_count: int) -> tuple[float, float]:
    """Return the 95% Wilson interval, which is valid for small samples and at 0% and 100%."""
    from scipy.stats import binomtest

    interval = binomtest(round(accuracy * sample_count), sample_count).proportion_ci(
        method="wilson"
    )
    return float(interval.low), float(interval.high)


def compute_class_weights(labels: np.ndarray) -> dict[int, float]:
    """Return weights inversely proportional to class frequency, with mean 1 over `labels`."""
    # Checkpoints store these values and compare them exactly. scikit-learn's "balanced" weights
    # divide in another order, so they differ in the last bit and would prevent resuming.
    classes, counts = np.unique(labels, return_counts=True)
    return dict(zip(classes.tolist(), (counts.mean() / counts).tolist(), strict=True))


@dataclass(frozen=True)
class Calibration:
    """The index, sample count, mean confidence and accuracy of each non-empty confidence bin."""

    bins: np.ndarray
    sample_counts: np.ndarray
    confidence: np.ndarray
    accuracy: np.ndarray

    @property
    def error(self) -> float:
        """The expected calibration error: the mean of |confidence - accuracy| over samples."""
        return float(
            np.average(np.abs(self.confidence - self.accuracy), weights=self.sample_counts)
        )


def compute_calibration(probabilities: np.ndarray, outcomes: np.ndarray) -> Calibration:
    """Group events into equal-width bins by their `probabilities`. `outcomes` are boolean."""
    probabilities = np.asarray(probabilities, float)
    bin_indices = np.digitize(
        probabilities, np.arange(1, CALIBRATION_BIN_COUNT) / CALIBRATION_BIN_COUNT
    )
    bins, sample_counts = np.unique(bin_indices, return_counts=True)
    confidence, accuracy = (
        np.bincount(bin_indices, values)[bins] / sample_counts
        for values in (probabilities, outcomes)
    )
    return Calibration(bins, sample_counts, confidence, accuracy)


@dataclass(frozen=True, eq=False)
class Predictions:
    """The true label, predicted class and confidence of each sample."""

    labels: np.ndarray
    predicted: np.ndarray
    confidence: np.ndarray
    class_names: Sequence[str]

    @classmethod
    def from_probabilities(
        cls, labels: ArrayLike, probabilities: ArrayLike, class_names: Sequence[str] | None = None
    ) -> "Predictions":
        """Validate the arguments, and select each sample's most probable class."""
        labels, probabilities = np.asarray(labels), np.asarray(probabilities)
        if (
            probabilities.ndim != 2
            or not probabilities.size
            or labels.shape not in ((len(probabilities),), (len(probabilities), 1))
        ):
            raise ValueError(
                "Expected one class index and one row of probabilities per image. Received "
                f"labels of shape {labels.shape} and probabilities of shape {probabilities.shape}."
            )
        class_count = probabilities.shape[1]
        is_valid_label = np.isin(labels, range(class_count))
        if not is_valid_label.all():
            raise ValueError(
                f"labels must be class indices from 0 to {class_count - 1}. "
                f"Received {labels[~is_valid_label].tolist()[0]!r}."
            )
        confidence = probabilities.max(-1).astype(float)
        minimum, maximum = probabilities.min(), confidence.max()
        if not 0 <= minimum <= maximum <= 1.01:
            raise ValueError(
                f"probabilities must be in the range from 0 to 1. Received values from {minimum:g} "
                f"to {maximum:g}. Apply a softmax to logits first."
            )
        names = range(class_count) if class_names is None else class_names
        class_names = [str(name) for name in names]
        if len(class_names) != class_count:
            raise ValueError(
                f"class_names must have one name for each of the {class_count} classes; "
                f"received {len(class_names)} names."
            )
        return cls(labels.ravel().astype(int), probabilities.argmax(-1), confidence, class_names)

    def find_mistakes(self) -> np.ndarray:
        """Return the indices of the misclassified samples, by descending confidence."""
        indices = np.flatnonzero(self.predicted != self.labels)
        return indices[np.argsort(-self.confidence[indices], kind="stable")]

    def count_confusions(self) -> Counter[tuple[int, int]]:
        """Count the misclassified samples by (true class, predicted class)."""
        indices = self.find_mistakes()
        return Counter(
            zip(self.labels[indices].tolist(), self.predicted[indices].tolist(), strict=True)
        )

    def compute_calibration(self) -> Calibration:
        """Group the samples into equal-width confidence bins."""
        return compute_calibration(self.confidence, self.predicted == self.labels)
