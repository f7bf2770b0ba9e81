"""The self-contained HTML report of a classification run."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from keras_rwnn.analysis.metrics import (
    DECISION_THRESHOLD,
    Decisions,
    Predictions,
    compute_accuracy_interval,
)
from keras_rwnn.analysis.pages import encode_figure, encode_image, render_page, use_page_style
from keras_rwnn.analysis.plots.graphs import plot_wiring
from keras_rwnn.analysis.plots.predictions import (
    MAX_NAMED_CLASSES,
    draw_calibration,
    draw_confusion,
)
from keras_rwnn.analysis.plots.training import (
    HistoryRow,
    plot_accuracy_against_size,
    plot_learning_curves,
)
from keras_rwnn.data.decoding import to_pil_image
from keras_rwnn.data.image_set import Images

_MAX_MISTAKES, _MAX_TABLE_ROWS = 24, 10
_THUMBNAIL_SIZE = (160, 160)


@dataclass(frozen=True)
class Report:
    """The content of a report.

    Attributes:
        facts: Tables of run metadata, as a mapping from heading to name to value.
        results: The content of the run's `results.json`.
        chains: The members of each chain, smallest first. Each iterable is consumed once.
        featured: The index of the member whose predictions are analyzed.
        decisions: The decisions of that member on the test images.
        ensemble_decisions: Those of the product-rule ensemble.
        images: The test images in the order of `labels`, or `None` if they are unavailable.
    """

    title: str
    facts: Mapping[str, Mapping[str, Any]]
    notes: Sequence[str]
    results: Mapping[str, Any]
    history: Sequence[HistoryRow]
    chains: Sequence[Iterable[keras.Model]]
    class_names: Sequence[str]
    labels: np.ndarray
    featured: int
    decisions: Decisions
    ensemble_decisions: Decisions
    images: Images | None


def render_report(report: Report) -> str:
    """Return `report` as an HTML page without scripts or external resources."""
    with use_page_style():
        if report.labels.ndim == 2:
            template_name, variables = "multi_label_report.html", _analyze_multi_label(report)
        else:
            template_name, variables = "report.html", _analyze_single_label(report)
    return render_page(
        template_name,
        report=report,
        results=report.results,
        member=report.results["members"][report.featured],
        **variables,
    )


def _analyze_single_label(report: Report) -> dict[str, Any]:
    predictions, ensemble_predictions = (
        Predictions(report.labels, classes, probabilities.astype(float), report.class_names)
        for classes, probabilities in (report.decisions, report.ensemble_decisions)
    )
    mistake_indices = predictions.find_mistakes()
    member = report.results["members"][report.featured]
    tested_classes = np.unique(report.labels).tolist()
    predictions_by_model = {f"member {report.featured + 1}": predictions}
    if len(report.results["members"]) > 1:
        predictions_by_model["ensemble"] = ensemble_predictions
    return {
        "interval": compute_accuracy_interval(member["accuracy"], len(report.labels)),
        "figures": {
            **_render_training_figures(report, "accuracy", "Accuracy"),
            "calibration": encode_figure(draw_calibration(predictions_by_model)),
            "confusion": encode_figure(draw_confusion(predictions)),
        },
        "show_class_indices": len(report.class_names) > MAX_NAMED_CLASSES,
        "worst_classes": sorted(tested_classes, key=member["class_accuracy"].__getitem__)[
            :_MAX_TABLE_ROWS
        ],
        "confusions": predictions.count_confusions().most_common(_MAX_TABLE_ROWS),
        "mistake_count": len(mistake_indices),
        "mistakes": [
            {
                "true_class": report.class_names[report.labels[index]],
                "predicted_class": report.class_names[predictions.predicted[index]],
                "confidence": predictions.confidence[index],
                **_describe_image(report.images, index),
            }
            for index in mistake_indices[:_MAX_MISTAKES]
        ],
    }


def _analyze_multi_label(report: Report) -> dict[str, Any]:
    classes, probabilities = report.decisions
    has_class = report.labels[np.arange(len(classes)), classes] != 0
    confidence = np.maximum(probabilities, 1 - probabilities).astype(float)
    indices = np.flatnonzero(has_class != (probabilities > DECISION_THRESHOLD))
    indices = indices[np.argsort(-confidence[indices], kind="stable")]

    def format_label(index: int, is_present: bool) -> str:
        return f"{'' if is_present else 'not '}{report.class_names[classes[index]]}"

    return {
        "figures": _render_training_figures(report, "macro_f1", "Macro-F1"),
        "mistake_count": len(indices),
        "mistakes": [
            {
                "true_class": format_label(index, has_class[index]),
                "predicted_class": format_label(index, not has_class[index]),
                "confidence": confidence[index],
                **_describe_image(report.images, index),
            }
            for index in indices[:_MAX_MISTAKES]
        ],
    }


def _render_training_figures(report: Report, score_name: str, axis_label: str) -> dict[str, Any]:
    members, chain_count = report.results["members"], len(report.chains)
    size_figure = plot_accuracy_against_size(
        [member["parameters"] for member in members],
        [member[score_name] for member in members],
        length=len(members) // chain_count,
        ensemble=report.results["ensemble"]["product"] if len(members) > 1 else None,
    )
    size_figure.axes[0].set_ylabel(axis_label)
    return {
        "size": encode_figure(size_figure),
        "wiring": [encode_figure(plot_wiring(chain)) for chain in report.chains],
        "curves": [
            encode_figure(
                plot_learning_curves(row for row in report.history if row["chain"] == chain_number)
            )
            for chain_number in range(1, chain_count + 1)
        ],
    }


def _describe_image(images: Images | None, index: int) -> dict[str, str]:
    if images is None:
        return {}
    thumbnail = to_pil_image(images.x[index])
    thumbnail.thumbnail(_THUMBNAIL_SIZE)
    return {"thumbnail": encode_image(thumbnail, "PNG"), "name": images.names[index]}
