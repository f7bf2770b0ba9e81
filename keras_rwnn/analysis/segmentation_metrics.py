"""Segmentation scores from confusion counts. This module imports no Keras."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from keras_rwnn.validation import validate_int

MEASURES = {
    "accuracy": "Accuracy",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "precision": "Precision",
    "npv": "NPV",
    "fpr": "FPR",
    "fnr": "FNR",
    "fdr": "FDR",
    "f1": "F1",
    "mcc": "MCC",
    "informedness": "Informedness",
    "markedness": "Markedness",
    "iou": "IoU",
}
LOWER_IS_BETTER = ("fpr", "fnr", "fdr")

_MAX_BLOCK_PIXELS = 2**20


class ConfusionCounts:
    """Accumulates each class's true and false positives and negatives, image by image.

    With two classes, a score is that of class 1. With more, it is the mean over the classes that
    occur in the ground truth or the prediction, including class 0.

    Args:
        class_count: The number of classes, including the background.
        ignore: The value of the ground-truth pixels that are not scored.
    """

    def __init__(self, class_count: int, ignore: int | None = None) -> None:
        self.class_count = validate_int("classes", class_count, 2)
        self.ignore = ignore
        self._image_outcomes: list[np.ndarray] = []

    @property
    def outcomes(self) -> np.ndarray:
        """TP, FP, FN and TN, with shape (images, classes, 4)."""
        return np.array(self._image_outcomes, np.int64).reshape(-1, self.class_count, 4)

    def add(self, mask: np.ndarray, predicted: np.ndarray) -> None:
        """Count one image, given the true and the predicted class index of each pixel."""
        if mask.shape != predicted.shape:
            raise ValueError(
                f"mask has shape {mask.shape}, but predicted has shape {predicted.shape}."
            )
        true_classes, predicted_classes = mask.ravel(), predicted.ravel()
        counts = np.zeros((3, self.class_count), np.int64)
        # `bincount` copies its input to 64-bit integers.
        for start in range(0, mask.size, _MAX_BLOCK_PIXELS):
            true_block = true_classes[start : start + _MAX_BLOCK_PIXELS]
            predicted_block = predicted_classes[start : start + _MAX_BLOCK_PIXELS]
            if self.ignore is not None:
                is_scored = true_block != self.ignore
                true_block, predicted_block = true_block[is_scored], predicted_block[is_scored]
            counts[0] += self._count_classes("masks", true_block)
            counts[1] += self._count_classes("predicted", predicted_block)
            counts[2] += self._count_classes("masks", true_block[true_block == predicted_block])
        true_counts, predicted_counts, tp = counts
        fp, fn = predicted_counts - tp, true_counts - tp
        self._image_outcomes.append(np.stack([tp, fp, fn, true_counts.sum() - tp - fp - fn], -1))

    def score_images(self) -> dict[str, np.ndarray]:
        """Return each measure for each image. An image that is entirely ignored has NaN."""
        return _average_classes(self.outcomes)

    def summarize(self) -> dict[str, Any]:
        """Return the JSON-serializable scores of all images together.

        Returns:
            `mean`, each measure's mean over the images; `pooled`, each measure of the summed
                counts; and `classes`, for each class its pooled measures and the number of `pixels`
                and `images` that it has in the ground truth. The measures of a class that is in
                neither the ground truth nor the prediction are None.
        """
        outcomes = self.outcomes
        outcomes = outcomes[outcomes.any(axis=(1, 2))]
        if not len(outcomes):
            raise ValueError(
                f"No pixel can be scored: there is no mask, or all equal ignore={self.ignore}."
            )
        totals = outcomes.sum(axis=0)
        class_scores = _compute_measures(totals)
        true_counts = outcomes[..., 0] + outcomes[..., 2]
        return {
            "mean": {key: float(row.mean()) for key, row in _average_classes(outcomes).items()},
            "pooled": {key: float(row[0]) for key, row in _average_classes(totals[None]).items()},
            "classes": [
                {
                    "pixels": int(true_counts[:, index].sum()),
                    "images": int(np.count_nonzero(true_counts[:, index])),
                    **{
                        key: float(row[index]) if totals[index, :3].any() else None
                        for key, row in class_scores.items()
                    },
                }
                for index in range(self.class_count)
            ],
        }

    def _count_classes(self, name: str, values: np.ndarray) -> np.ndarray:
        is_valid = (values >= 0) & (values < self.class_count)
        if values.dtype.kind == "f":
            is_valid &= values == values.round()
        if not is_valid.all():
            raise ValueError(
                f"{name} contains {values[~is_valid][0]}, which is not a class index from 0 to "
                f"{self.class_count - 1}. Increase classes=, or pass a mask value as ignore=."
            )
        return np.bincount(values.astype(np.intp), minlength=self.class_count)


def segmentation_scores(
    masks: ArrayLike,
    predicted: ArrayLike,
    threshold: float = 0.5,
    *,
    label: int | None = None,
    classes: int | None = None,
    ignore: int | None = None,
) -> dict[str, np.ndarray]:
    """Score each predicted mask against its ground truth. A 2-D array is a single image.

    A ratio of 0/0, as for an empty mask, counts as 1 if that image is predicted exactly and as
    0 if not. FPR, FNR and FDR are always 1 minus specificity, sensitivity and precision.

    Args:
        masks: Ground truth as booleans, 0/1 or 0/255, or as class indices with `label` or
            `classes`.
        predicted: Probabilities or masks of the same shape, with an optional last axis of size 1.
        threshold: Pixels above this value are positive. Use 0 for logits.
        label: The class to score against all others. `predicted` then holds class indices, a
            last axis of scores per class, or the probability of that one class.
        classes: The number of classes, including the background, to score all of them.
            `predicted` then holds class indices or a last axis of scores per class. With more than
            two, an image's score is the mean over the classes in its mask or its prediction.
        ignore: The value of the pixels in `masks` that are not scored. An image without any other
            pixel has NaN.

    Returns:
        One value per image under each of `accuracy`, `sensitivity`, `specificity`, `precision`,
            `npv`, `fpr`, `fnr`, `fdr`, `f1`, `mcc`, `informedness`, `markedness` and `iou`.
    """
    if label is not None and classes is not None:
        raise ValueError(f"label={label} and classes={classes} conflict. Set only one of them.")
    counts = ConfusionCounts(2 if classes is None else classes)
    masks, predicted = _align_masks(np.asarray(masks), np.asarray(predicted), label, classes)
    has_class_indices = np.issubdtype(predicted.dtype, np.integer)
    if label is not None:
        true_classes = masks == label
        predicted = predicted == label if has_class_indices else predicted > threshold
    elif classes is not None:
        true_classes = masks
        predicted = predicted > threshold if classes == 2 and not has_class_indices else predicted
    else:
        _validate_binary(masks if ignore is None else masks[masks != ignore])
        true_classes, predicted = masks > 0, predicted > threshold
    for mask, true_image, predicted_image in zip(masks, true_classes, predicted, strict=True):
        selection = ... if ignore is None else mask != ignore
        counts.add(true_image[selection], predicted_image[selection])
    return counts.score_images()


def _average_classes(outcomes: np.ndarray) -> dict[str, np.ndarray]:
    """Return each measure for each row of `outcomes`, of shape (rows, classes, 4)."""
    if outcomes.shape[1] == 2:
        outcomes = outcomes[:, 1:]
        is_included = outcomes.any(axis=-1)
    else:
        is_included = outcomes[..., :3].any(axis=-1)
    class_counts = np.where(is_included.any(axis=1), is_included.sum(axis=1), np.nan)
    return {
        key: values.sum(axis=1, where=is_included) / class_counts
        for key, values in _compute_measures(outcomes).items()
    }


def _compute_measures(outcomes: np.ndarray) -> dict[str, np.ndarray]:
    """Return each measure of `outcomes`, whose last axis has TP, FP, FN and TN."""
    # Products of four counts overflow 64-bit integers at a few hundred pixels a side.
    tp, fp, fn, tn = np.moveaxis(outcomes.astype(np.float64), -1, 0)

    def compute_ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
        is_exact = (fp + fn == 0).astype(np.float64)
        return np.divide(numerator, denominator, out=is_exact, where=denominator > 0)

    sensitivity, specificity = compute_ratio(tp, tp + fn), compute_ratio(tn, tn + fp)
    precision, npv = compute_ratio(tp, tp + fp), compute_ratio(tn, tn + fn)
    return {
        "accuracy": compute_ratio(tp + tn, tp + tn + fp + fn),
        "sensitivity": sensitivity,
        "specificity": specificity,
        "precision": precision,
        "npv": npv,
        "fpr": 1 - specificity,
        "fnr": 1 - sensitivity,
        "fdr": 1 - precision,
        "f1": compute_ratio(2 * tp, 2 * tp + fp + fn),
        "mcc": compute_ratio(
            tp * tn - fp * fn, np.sqrt((tp + fp) * (tp + fn) * (tn + fp) * (tn + fn))
        ),
        "informedness": sensitivity + specificity - 1,
        "markedness": precision + npv - 1,
        "iou": compute_ratio(tp, tp + fp + fn),
    }


def _align_masks(
    masks: np.ndarray, predicted: np.ndarray, label: int | None, classes: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return both arrays as (images, height, width), with scores per class as class indices."""
    shapes = f"masks of shape {masks.shape} and predictions of shape {predicted.shape}"
    # The maximum propagates NaN without allocating an array of the same shape.
    if np.isnan(predicted.max(initial=0)):
        raise ValueError("predicted contains NaN. Check that training did not diverge.")
    if masks.ndim > 2 and masks.shape[-1] == 1 and predicted.shape != masks.shape:
        masks = masks[..., 0]
    if predicted.shape[:-1] == masks.shape:
        if predicted.shape[-1] == 1:
            predicted = predicted[..., 0]
        elif classes == predicted.shape[-1] or label in range(predicted.shape[-1]):
            predicted = predicted.argmax(axis=-1)
        else:
            raise ValueError(
                f"With {shapes}, pass the class to score as label=, from 0 to "
                f"{predicted.shape[-1] - 1}, or classes={predicted.shape[-1]} to score all. "
                f"Received label={label} and classes={classes}."
            )
    if masks.shape != predicted.shape or masks.ndim < 2:
        raise ValueError(f"Expected two arrays of (images, height, width), but received {shapes}.")
    return (masks[None], predicted[None]) if masks.ndim == 2 else (masks, predicted)


def _validate_binary(masks: np.ndarray) -> None:
    if not ((masks == 0) | (masks == masks.max(initial=0))).all():
        raise ValueError(
            f"masks contains more than two values, such as {np.unique(masks)[:6].tolist()}. "
            "Pass the class to score as label=, their number as classes=, or threshold them first."
        )
