"""Scoring a run's models or an export on labeled images. This module imports no Keras."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from keras_rwnn.analysis.metrics import (
    Decisions,
    compute_calibration,
    compute_chance_precision,
    compute_classification_scores,
    compute_multi_label_scores,
    select_decisions,
)
from keras_rwnn.data.disk_array import iter_blocks, store_blocks
from keras_rwnn.data.grouping import hash_images
from keras_rwnn.data.image_set import Images, ImageSet
from keras_rwnn.data.loading import load_labeled
from keras_rwnn.data.readers.arrays import IN_MEMORY_SOURCE
from keras_rwnn.formatting import format_truncated_list
from keras_rwnn.progress import ProgressCallback, create_reader_progress
from keras_rwnn.runs.predictions import ClassifierSpec

if TYPE_CHECKING:
    from keras_rwnn.runs.datasets import DataSource


class OutputScores(NamedTuple):
    """Each model's scores and decisions, and the entries of `results.json` on the labels."""

    scores: list[dict[str, Any]]
    decisions: list[Decisions]
    entries: dict[str, Any]


def describe_source(source: "DataSource") -> str:
    """Return the name or path of `source`, or a placeholder for data in memory."""
    return IN_MEMORY_SOURCE if isinstance(source, tuple | Mapping | ImageSet) else str(source)


def read_labeled_images(
    source: "DataSource",
    spec: ClassifierSpec,
    options: Mapping[str, Any],
    progress: ProgressCallback,
) -> tuple[Images, list[str]]:
    """Return the test images of `source`, labeled by `convert_labels`, and its unknown classes.

    `options` has keywords of `load_labeled`.
    """
    if isinstance(source, ImageSet):
        if source.form != spec.form:
            raise ValueError(
                f"data has the form {source.form}, but the model has {spec.form}. Call load_images "
                "with size=run.form.size and conversion=run.form.conversion."
            )
        images = replace(source.test, digests=hash_images(source.test.x))
        class_names = source.class_names
    else:
        images, class_names = load_labeled(
            source, spec.form, progress=create_reader_progress(progress), note=progress, **options
        )
    unknown_names = sorted(set(class_names) - set(spec.class_names))
    return replace(images, y=convert_labels(images.y, class_names, spec)), unknown_names


def convert_labels(
    labels: np.ndarray, class_names: Sequence[str], spec: ClassifierSpec
) -> np.ndarray:
    """Return `labels` in the encoding of `spec`, matching classes by name. An unknown one is -1."""
    output_indices = {name: index for index, name in enumerate(spec.class_names)}
    indices = np.array([output_indices.get(name, -1) for name in class_names])
    if not spec.multi_label:
        if labels.ndim == 2:
            raise ValueError(
                "The data has several labels per image, but the model predicts one class. Select "
                "one column with --label, or read cells whole with --label-separator none."
            )
        return np.asarray(indices[labels])
    rows, columns = np.nonzero(labels) if labels.ndim == 2 else (np.arange(len(labels)), labels)
    is_known = indices[columns] >= 0
    if len(columns) and not is_known.any():
        raise ValueError(
            f"The data has the classes {format_truncated_list(class_names)}, but the model has "
            f"{format_truncated_list(spec.class_names)}. Check --label and --label-separator."
        )
    multi_hot = np.zeros((len(labels), len(spec.class_names)), np.uint8)
    multi_hot[rows[is_known], indices[columns[is_known]]] = 1
    return multi_hot


def select_scorable_images(
    images: Images,
    is_seen: np.ndarray,
    unknown_names: Sequence[str],
    source_name: str,
    spec: ClassifierSpec,
    progress: ProgressCallback,
) -> tuple[Images, dict[str, int]]:
    """Return the `images` that are neither seen nor of an unknown class, and counts of the rest."""
    is_unknown = (images.y < 0).reshape(len(images), -1).any(axis=1) & ~is_seen
    seen_count, unknown_count = int(is_seen.sum()), int(is_unknown.sum())
    name_list = f" ({format_truncated_list(unknown_names)})" if unknown_names else ""
    if seen_count + unknown_count == len(images):
        reasons = []
        if seen_count:
            reasons.append(f"the run trained on {seen_count:,} of its images")
        if unknown_count:
            reasons.append(f"{unknown_count:,} images have unknown classes{name_list}")
        raise ValueError(
            f"{source_name} leaves nothing to evaluate: {', and '.join(reasons)}. Pass new images "
            f"of {format_truncated_list(spec.class_names)}."
        )
    if seen_count:
        progress(f"Left out {seen_count:,} images that the run trained or validated on.")
    if unknown_count:
        progress(f"Left out {unknown_count:,} images of unknown classes{name_list}.")
    elif unknown_names and spec.multi_label:
        progress(f"Ignored the labels that the model lacks{name_list}.")
    counts = {"trained_on": seen_count, "unknown_class": unknown_count}
    return images.subset(~(is_seen | is_unknown)), counts


def find_majority_label(labels: np.ndarray) -> Any:
    """Return the most frequent class index, or the most frequent multi-hot row."""
    if labels.ndim == 1:
        return int(np.bincount(labels).argmax())
    _, rows, counts = np.unique(
        np.packbits(labels != 0, axis=1), axis=0, return_index=True, return_counts=True
    )
    return labels[rows[counts.argmax()]]


def score_outputs(
    blocks: Iterable[np.ndarray],
    shape: tuple[int, int, int],
    labels: np.ndarray,
    majority_label: Any,
) -> OutputScores:
    """Score each model, and the baseline of always `majority_label`.

    `blocks` are consecutive rows of probabilities, of `shape` (images, models, classes) in all.
    """
    score_blocks = _score_multi_label if labels.ndim == 2 else _score_single_label
    scores, decisions, entries = score_blocks(blocks, shape, labels)
    is_majority = (labels == majority_label).reshape(len(labels), -1).all(axis=1)
    entries = {"images": len(labels), **entries, "majority_baseline": float(is_majority.mean())}
    return OutputScores(scores, decisions, entries)


def _score_single_label(
    blocks: Iterable[np.ndarray], shape: tuple[int, int, int], labels: np.ndarray
) -> OutputScores:
    classes, probabilities = zip(*((b.argmax(-1), b.max(-1)) for b in blocks), strict=True)
    decisions = list(map(Decisions, np.concatenate(classes).T, np.concatenate(probabilities).T))
    scores = [
        {
            **compute_classification_scores(labels, predicted, shape[-1]),
            "calibration_error": _round_error(
                compute_calibration(confidence, predicted == labels).error
            ),
        }
        for predicted, confidence in decisions
    ]
    class_images = np.bincount(labels, minlength=shape[-1]).tolist()
    return OutputScores(scores, decisions, {"class_images": class_images})


def _score_multi_label(
    blocks: Iterable[np.ndarray], shape: tuple[int, int, int], labels: np.ndarray
) -> OutputScores:
    """Average precision needs all rows, so they are stored and read for one model at a time."""
    stored = store_blocks(blocks, shape, np.float32)
    scores, decisions = [], []
    for index in range(shape[1]):
        probabilities = np.concatenate([block[:, index].copy() for block in iter_blocks(stored)])
        class_errors = [
            compute_calibration(column, label_column != 0).error
            for column, label_column in zip(probabilities.T, labels.T, strict=True)
        ]
        scores.append(
            {
                **compute_multi_label_scores(labels, probabilities),
                "calibration_error": _round_error(float(np.mean(class_errors))),
            }
        )
        decisions.append(select_decisions(probabilities, labels))
    entries = {
        "multi_label": True,
        "class_images": np.count_nonzero(labels, axis=0).tolist(),
        "chance_precision": compute_chance_precision(labels),
    }
    return OutputScores(scores, decisions, entries)


def _round_error(error: float) -> float:
    """Drop the digits that depend on the order and batching of the images."""
    return round(error, 4)
