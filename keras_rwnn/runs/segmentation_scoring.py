"""Scoring segmentation networks or an export against masks, and formatting the scores."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from keras_rwnn.analysis.segmentation_metrics import MEASURES, ConfusionCounts
from keras_rwnn.data.mask_conversion import IGNORED
from keras_rwnn.data.tiled_prediction import Segmenter
from keras_rwnn.progress import ItemCount, ProgressCallback
from keras_rwnn.runs.segmentation_data import (
    LabeledImages,
    read_evaluation_data,
    report_left_out,
    select_test_rows,
    validate_source,
)

_MIN_MCC = 0.05  # A blank, full or random mask has 0.
_MAX_UNREMARKED_EMPTY_FRACTION = 0.1


def iter_predictions(
    segmenter: Segmenter, data: LabeledImages, rows: Sequence[int] | np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield each row's image at the working resolution, its mask, and the predicted mask."""
    pairs = ((data.read_image(row, segmenter.spec), data.read_mask(row)) for row in rows)
    pending: deque[tuple[np.ndarray, np.ndarray]] = deque()

    def iter_inputs() -> Iterator[tuple[np.ndarray, tuple[int, int]]]:
        for image, mask in pairs:
            pending.append((image, mask))
            yield image, (mask.shape[0], mask.shape[1])

    for predicted in segmenter.segment(iter_inputs()):
        yield *pending.popleft(), predicted


def count_outcomes(
    segmenters: Mapping[str, Segmenter],
    data: LabeledImages,
    rows: np.ndarray,
    progress: ProgressCallback,
) -> dict[str, ConfusionCounts]:
    """Return the confusion counts of each network on the images at `rows`."""
    counts = {}
    for name, segmenter in segmenters.items():
        counts[name] = ConfusionCounts(len(segmenter.spec.encoding.values), IGNORED)
        for index, (_, mask, predicted) in enumerate(iter_predictions(segmenter, data, rows), 1):
            counts[name].add(mask, predicted)
            progress(ItemCount(f"Scoring {name}", index, len(rows)))
    return counts


def find_images_with_object(counts: ConfusionCounts) -> np.ndarray:
    """Return whether each image's true mask has any class other than 0."""
    return np.asarray(counts.outcomes[:, 1:, [0, 2]].any(axis=(1, 2)))


def summarize_counts(counts: Mapping[str, ConfusionCounts]) -> dict[str, Any]:
    """Return the entries of `results.json` that hold scores."""
    summaries = {name: model_counts.summarize() for name, model_counts in counts.items()}
    has_object = find_images_with_object(next(iter(counts.values())))
    scores = {name: model_counts.score_images() for name, model_counts in counts.items()}
    return {
        "test_images": len(has_object),
        "empty_masks": int(np.count_nonzero(~has_object)),
        **{
            key: {name: summary[part] for name, summary in summaries.items()}
            for key, part in (("models", "mean"), ("pooled", "pooled"), ("classes", "classes"))
        },
        "nonempty": {
            name: {measure: float(values[has_object].mean()) for measure, values in table.items()}
            for name, table in scores.items()
            if has_object.any()
        },
        "warnings": list_score_warnings(has_object, scores),
    }


def list_score_warnings(
    has_object: np.ndarray, scores: Mapping[str, Mapping[str, np.ndarray]]
) -> list[str]:
    """Return warnings about networks no better than a constant, and about many empty masks."""
    if not has_object.any():
        return [
            "No test mask shows an object, so these scores are uninformative. Try another split "
            "seed."
        ]
    warnings = []
    failed_names = [
        name for name, values in scores.items() if values["mcc"][has_object].mean() < _MIN_MCC
    ]
    if failed_names:
        warnings.append(
            f"No better than a blank mask: {', '.join(failed_names)}. Train for more epochs or on "
            "more images. A custom parent may need another learning rate."
        )
    if np.mean(~has_object) > _MAX_UNREMARKED_EMPTY_FRACTION:
        warnings.append(
            f"{np.sum(~has_object):,} of {len(has_object):,} test masks are empty, and a blank "
            "prediction scores 1 on each of them. Compare networks by the pooled F1."
        )
    return warnings


def evaluate_export(
    segmenter: Segmenter,
    metadata: Mapping[str, Any],
    source: Any,
    options: Mapping[str, Any],
    progress: ProgressCallback,
) -> dict[str, Any]:
    """Score an export on the test split of `source`, or on all of its images if it has none."""
    data = read_evaluation_data(source, metadata, options, segmenter.spec.conversion)
    report_left_out(data.pairs, progress)
    rows = select_test_rows(data.pairs.names, options)
    return {
        "data": validate_source(source).name,
        "class_names": metadata.get("class_names"),
        **summarize_counts(count_outcomes({"export": segmenter}, data, rows, progress)),
    }


def format_segmentation_results(results: Mapping[str, Any], detailed: bool = False) -> str:
    """Return a table with a column for each network. `detailed` adds the F1 of each class."""
    models = results["models"]
    rows = [["", *models]]
    if "training" in results:
        counts = (results["training"][name]["parameters"] for name in models)
        rows.append(["Parameters", *(f"{count:,}" for count in counts)])

    def add_row(label: str, values: Iterable[float | None]) -> None:
        rows.append([label, *("-" if value is None else f"{value:.4f}" for value in values)])

    for key, label in MEASURES.items():
        add_row(label, (means[key] for means in models.values()))
    if "pooled" in results:
        add_row("Pooled F1", (scores["f1"] for scores in results["pooled"].values()))
    if results.get("empty_masks") and results["nonempty"]:
        add_row("Non-empty F1", (means["f1"] for means in results["nonempty"].values()))
    class_names = results.get("class_names") or ()
    if detailed and len(class_names) > 2:
        for index, name in enumerate(class_names):
            add_row(f"F1 of {name}", (table[index]["f1"] for table in results["classes"].values()))

    size = "{}x{}".format(*results["size"]) if results.get("size") else "the masks' own size"
    heading = f"Mean over {results['test_images']:,} test images of {results['data']}, at {size}."
    width = max(len(label) for label, *_ in rows)
    lines = (f"{label:<{width}}" + "".join(f"{c:>11}" for c in cells) for label, *cells in rows)
    return "\n".join(filter(None, [heading, results.get("split"), *lines, *results["warnings"]]))
