"""Classifying unlabeled images with a run's model or an export. This module imports no Keras."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from keras_rwnn.analysis.metrics import DECISION_THRESHOLD
from keras_rwnn.data.image_set import Images, ImageSpec
from keras_rwnn.data.loading import load_labeled, load_unlabeled
from keras_rwnn.progress import ProgressCallback, create_reader_progress
from keras_rwnn.validation import StrPath, validate_int

BlockFunction = Callable[[Images], Iterable[np.ndarray]]
"""Yields one model's probabilities for consecutive images, in blocks of (rows, 1, classes)."""

_MAX_CHANNELS = 4  # RGBA


@dataclass(frozen=True)
class ClassifierSpec:
    """How a classifier's inputs are decoded, and what its outputs mean."""

    form: ImageSpec
    class_names: Sequence[str]
    multi_label: bool


class _ClassProbabilities:
    """Adds `class_probabilities` to a named tuple, without changing how it unpacks."""

    # Arrays until they are read: a dictionary for each image would be 20 times as large.
    _class_names: Sequence[str]
    _probabilities: np.ndarray

    @property
    def class_probabilities(self) -> dict[str, float]:
        """The probability of every class, or of the `top_k` classes, in descending order."""
        indices = _rank_classes(self._probabilities)
        return {self._class_names[index]: float(self._probabilities[index]) for index in indices}


class _PredictionFields(NamedTuple):
    path: str
    label: str
    probability: float


class _MultiLabelPredictionFields(NamedTuple):
    path: str
    labels: tuple[str, ...]
    probabilities: tuple[float, ...]


class Prediction(_PredictionFields, _ClassProbabilities):
    """An image's path, its most probable class, and the probability of that class."""


class MultiLabelPrediction(_MultiLabelPredictionFields, _ClassProbabilities):
    """An image's path, and its classes of probability above 0.5, most probable first."""


def classify_images(
    iter_blocks: BlockFunction,
    spec: ClassifierSpec,
    inputs: list[StrPath] | np.ndarray,
    options: Mapping[str, Any],
    progress: ProgressCallback,
) -> list[Prediction | MultiLabelPrediction]:
    """Return a prediction for each image. `options` may have `top_k` and `skip_unreadable`."""
    top_k = validate_int("top_k", options["top_k"]) if "top_k" in options else None
    read_options: dict[str, Any] = {
        "skip_unreadable": options.get("skip_unreadable", False),
        "progress": create_reader_progress(progress),
        "note": progress,
    }
    if isinstance(inputs, np.ndarray):
        _validate_image_batch(inputs)
        images, _ = load_labeled((inputs, np.zeros(len(inputs), int)), spec.form, **read_options)
        images = replace(images, names=[f"images[{index}]" for index in range(len(images))])
    else:
        images = load_unlabeled(inputs, spec.form, **read_options)
    rows = (row for block in iter_blocks(images) for row in block[:, 0])
    return [
        _create_prediction(name, row, spec, top_k)
        for name, row in zip(images.names, rows, strict=True)
    ]


def _validate_image_batch(images: np.ndarray) -> None:
    """Raise unless the first axis of `images` can only be the image count."""
    may_be_one_image = images.ndim == 3 and images.shape[-1] <= _MAX_CHANNELS
    if images.ndim not in (3, 4) or may_be_one_image:
        raise ValueError(
            f"The array has shape {images.shape}, but must have shape (images, height, width, "
            "channels). Pass x[None] for one image, or x[..., None] for grayscale images."
        )


def _create_prediction(
    path: str, probabilities: np.ndarray, spec: ClassifierSpec, top_k: int | None
) -> Prediction | MultiLabelPrediction:
    names, ranking = spec.class_names, _rank_classes(probabilities)
    prediction: Prediction | MultiLabelPrediction
    if spec.multi_label:
        indices = ranking[probabilities[ranking] > DECISION_THRESHOLD]
        labels = tuple(names[index] for index in indices)
        prediction = MultiLabelPrediction(path, labels, tuple(probabilities[indices].tolist()))
    else:
        prediction = Prediction(path, names[ranking[0]], float(probabilities[ranking[0]]))
    if top_k is not None:
        indices = ranking[:top_k]
        names, probabilities = [names[index] for index in indices], probabilities[indices]
    prediction._class_names, prediction._probabilities = names, probabilities
    return prediction


def _rank_classes(probabilities: np.ndarray) -> np.ndarray:
    return np.argsort(-probabilities, kind="stable")
