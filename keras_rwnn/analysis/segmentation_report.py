"""The self-contained HTML report of a segmentation run."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from keras_rwnn.analysis.pages import (
    encode_figure,
    encode_image,
    format_data_uri,
    render_page,
    use_page_style,
)
from keras_rwnn.analysis.plots.segmentation import (
    create_background,
    list_class_colors,
    list_outcome_colors,
    overlay_colors,
    overlay_outcomes,
    plot_f1_histogram,
    plot_losses,
)
from keras_rwnn.analysis.segmentation_metrics import LOWER_IS_BETTER, MEASURES

_WORST_COUNT, _OTHER_COUNT = 6, 6
_THUMBNAIL_SIDE = 400
# Chroma subsampling would remove the color of thin structures.
_JPEG_OPTIONS = {"quality": 80, "subsampling": 0}


class Example(NamedTuple):
    """A test image and its prediction.

    Attributes:
        name: The image's relative path.
        f1: The F1 of `predicted`.
        image: uint8 pixels of shape (height, width, channels), at any resolution.
        mask: The true class indices. Any other value marks an ignored pixel.
        predicted: The predicted class indices, at the size of `mask`.
    """

    name: str
    f1: float
    image: np.ndarray
    mask: np.ndarray
    predicted: np.ndarray


@dataclass(frozen=True)
class SegmentationReport:
    """The content of a report.

    Attributes:
        facts: Tables of run metadata, as a mapping from heading to name to value.
        results: The content of the run's `results.json`.
        histories: Each network's metrics by epoch.
        image_f1: The featured network's F1 on each test image.
        contraction: A PNG file of the graphs before and after contraction, if there is one.
        examples: The images of `select_examples`, in its order, or none if the data is
            unavailable. The iterable is consumed once, one image at a time.
        featured: The name of the merged network.
    """

    title: str
    facts: Mapping[str, Mapping[str, Any]]
    notes: Sequence[str]
    results: Mapping[str, Any]
    class_names: Sequence[str]
    histories: Mapping[str, Mapping[str, Sequence[float]]]
    image_f1: np.ndarray
    contraction: bytes | None
    examples: Iterable[Example]
    featured: str = "spdnn"


def select_examples(f1: np.ndarray, has_object: np.ndarray | None = None) -> list[int]:
    """Return the indices of the worst images, then of others evenly spaced up to the best.

    Args:
        f1: The F1 of each image. Images with NaN are excluded.
        has_object: Whether each mask has a class other than 0. An empty mask scores 0 for one
            wrong pixel and 1 for none, so such images take at most half of the worst positions,
            and none of the others, unless there are too few images with an object.
    """
    order = np.argsort(f1, kind="stable")[: np.count_nonzero(~np.isnan(f1))]
    is_empty = np.zeros(len(order), bool) if has_object is None else ~has_object[order]
    empty_quota = max(_WORST_COUNT // 2, _WORST_COUNT - np.count_nonzero(~is_empty))
    worst = order[~is_empty | (is_empty.cumsum() <= empty_quota)][:_WORST_COUNT]
    others = order[~is_empty & ~np.isin(order, worst)]
    ranks = np.linspace(len(others) - 1, 0, min(len(others), _OTHER_COUNT)).round().astype(int)
    return [*worst.tolist(), *others[ranks[::-1]].tolist()]


def render_segmentation_report(report: SegmentationReport) -> str:
    """Return `report` as an HTML page without scripts or external resources."""
    class_count = len(report.class_names)
    examples = [
        _describe_example(example, class_count)
        for example in islice(report.examples, _WORST_COUNT + _OTHER_COUNT)
    ]
    with use_page_style():
        figures = {
            "curves": encode_figure(plot_losses(report.histories)),
            "histogram": encode_figure(plot_f1_histogram(report.image_f1)),
            "contraction": report.contraction and format_data_uri("image/png", report.contraction),
        }
    models = report.results["models"]
    parent_names = [name for name in models if name != report.featured]
    return render_page(
        "segmentation_report.html",
        report=report,
        results=report.results,
        best_parent=max(parent_names, key=lambda name: models[name]["f1"], default=None),
        measures=MEASURES,
        lower_is_better=LOWER_IS_BETTER,
        figures=figures,
        worst_examples=examples[:_WORST_COUNT],
        other_examples=examples[_WORST_COUNT:],
        outcome_colors=list_outcome_colors(class_count),
        class_colors=list_class_colors(class_count),
    )


def _describe_example(example: Example, class_count: int) -> dict[str, Any]:
    mask_size = example.mask.shape[:2]
    mask, predicted = example.mask.reshape(mask_size), example.predicted.reshape(mask_size)
    height, width = (max(round(side * _THUMBNAIL_SIDE / max(mask_size)), 1) for side in mask_size)
    background = create_background(example.image, (height, width))
    panels = {"image": background}
    if class_count > 2:
        colors = list_class_colors(class_count)
        panels["true classes"] = overlay_colors(background, mask, colors)
        panels["predicted classes"] = overlay_colors(background, predicted, colors)
    panels["outcomes"] = overlay_outcomes(background, mask, predicted, class_count)
    return {
        "name": example.name,
        "f1": example.f1,
        "panels": {
            key: encode_image(panel, "JPEG", **_JPEG_OPTIONS) for key, panel in panels.items()
        },
    }
