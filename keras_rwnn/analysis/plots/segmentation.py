"""Plots of segmentation results: losses, scores and mask overlays."""

from collections.abc import Mapping, Sequence
from itertools import cycle, islice

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex, to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from PIL import Image

from keras_rwnn.analysis.plots.style import (
    BLUE,
    GREEN,
    ORANGE,
    PINK,
    SKY,
    apply_axes_style,
    create_figure,
)
from keras_rwnn.analysis.segmentation_metrics import LOWER_IS_BETTER, MEASURES, segmentation_scores
from keras_rwnn.data.decoding import to_pil_image

Scores = Mapping[str, np.ndarray]

_OUTCOME_COLORS = {
    "found": GREEN,
    "missed": SKY,
    "wrongly found": ORANGE,
    "wrong class": PINK,
}
# These differ from the outcome colors, which appear beside them.
_CLASS_COLORS = (
    *("#e6194b", "#2846e6", "#ffe119", "#911eb4", "#a0e632", "#8c4b14"),
    *(to_hex(colormaps["tab20b"](index)) for index in range(20)),
)
_OVERLAY_OPACITY = 0.6
_MAX_MARKED_EPOCHS = 50


def plot_losses(histories: Mapping[str, Mapping[str, Sequence[float]]], title: str = "") -> Figure:
    """Plot each model's `loss` and `val_loss` on a log scale, and `val_f1` if all have it."""
    headings = {"loss": "Training loss", "val_loss": "Validation loss"}
    if all("val_f1" in history for history in histories.values()):
        headings["val_f1"] = "Validation F1"
    figure = create_figure(11, 3.8, title)
    panels = figure.subplots(1, len(headings))
    panels[1].sharey(panels[0])
    for axes, (key, heading) in zip(panels, headings.items(), strict=True):
        for name, history in histories.items():
            marker = "." if len(history[key]) <= _MAX_MARKED_EPOCHS else None
            axes.plot(range(1, len(history[key]) + 1), history[key], marker=marker, label=name)
        axes.set(title=heading, xlabel="Epoch", yscale="linear" if key == "val_f1" else "log")
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
        axes.grid(alpha=0.3, which="both")
    panels[0].legend()
    return figure


def plot_f1_histogram(image_f1: np.ndarray) -> Figure:
    """Plot the number of images at each F1, from 0 to 1."""
    figure = create_figure(9, 2.6)
    axes = figure.subplots()
    axes.hist(image_f1[~np.isnan(image_f1)], bins=50, range=(0, 1), color=BLUE)
    axes.set(xlabel="F1", ylabel="Images")
    axes.locator_params(axis="y", integer=True)
    apply_axes_style(axes)
    return figure


def plot_score_histograms(scores: Scores, title: str = "") -> Figure:
    """Plot a histogram of each per-image score in `scores`, with its mean in the title."""
    figure = create_figure(13, 7, title)
    for position, (key, values) in enumerate(scores.items(), 1):
        axes = figure.add_subplot(3, 5, position)
        values = values[~np.isnan(values)]  # Images that are entirely ignored.
        low = min(values.min(), 0.99)  # The range spans at least 0.01 and ends at or below 1.
        axes.hist(values, bins=20, range=(low, max(values.max(), low + 0.01)))
        axes.set_title(f"{MEASURES[key]}: {values.mean():.4f}")
        axes.locator_params(axis="x", nbins=4)
        axes.locator_params(axis="y", integer=True)
    figure.supylabel("Images")
    return figure


def plot_mean_scores(scores: Mapping[str, Scores], title: str = "") -> Figure:
    """Plot the mean scores of each model, with the error rates in a separate panel."""
    figure = create_figure(12, 4.5, title)
    higher_is_better = [key for key in MEASURES if key not in LOWER_IS_BETTER]
    panels = figure.subplots(1, 2, width_ratios=(len(higher_is_better), len(LOWER_IS_BETTER)))
    for axes, keys, direction in zip(
        panels, (higher_is_better, LOWER_IS_BETTER), ("Higher", "Lower"), strict=True
    ):
        offsets = np.linspace(-0.25, 0.25, len(scores))
        for offset, (name, model_scores) in zip(offsets, scores.items(), strict=True):
            means = [np.nanmean(model_scores[key]) for key in keys]
            axes.plot(np.arange(len(keys)) + offset, means, "o", label=name)
        axes.set_xticks(range(len(keys)), [MEASURES[key] for key in keys], rotation=25)
        axes.set_xticks(np.arange(len(keys) + 1) - 0.5, minor=True)
        axes.set(title=f"{direction} is better", xlim=(-0.5, len(keys) - 0.5))
        axes.grid(axis="y", alpha=0.3)
        axes.grid(axis="x", which="minor", alpha=0.3)
    panels[0].set_ylabel("Mean over images")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
    return figure


def plot_masks(
    images: np.ndarray, masks: np.ndarray, predicted: Mapping[str, np.ndarray], title: str = ""
) -> Figure:
    """Overlay predicted masks on 0-255 `images`: one column per image, one row per model.

    `predicted` maps each model name to its boolean masks. Each overlay is labeled with its F1.
    """
    height, width = images.shape[1:3]
    row_count = len(predicted) + 1
    figure = create_figure(max(1.9 * len(images), 8), 1.8 * row_count * height / width + 0.9, title)
    grid = figure.subplots(row_count, len(images), squeeze=False)
    for column, image in enumerate(images):
        background = create_background(image, (height, width))
        true_mask = masks[column].reshape(height, width) > 0
        grid[0, column].imshow(background)
        for axes, model_masks in zip(grid[1:, column], predicted.values(), strict=True):
            predicted_mask = model_masks[column].reshape(height, width) > 0.5
            axes.imshow(overlay_outcomes(background, true_mask, predicted_mask))
            # Without the score, an overlay of only false negatives looks like a correct mask.
            caption = f"F1 {segmentation_scores(true_mask, predicted_mask)['f1'][0]:.2f}"
            axes.text(
                0.04, 0.05, caption, size=8, backgroundcolor="white", transform=axes.transAxes
            )
    for axes in grid.flat:
        axes.set(xticks=[], yticks=[])
    for axes, name in zip(grid[:, 0], ["image", *predicted], strict=True):
        axes.set_ylabel(name)
    handles = [Patch(color=color, label=name) for name, color in list_outcome_colors(2)]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)
    return figure


def create_background(image: np.ndarray, size: tuple[int, int]) -> Image.Image:
    """Return the 0-255 pixels of `image` as an RGB image of `size`, for an overlay."""
    pixels = np.atleast_3d(image)
    if pixels.dtype != np.uint8:
        pixels = np.rint(pixels * (255 / max(pixels.max(), 1))).clip(0, 255).astype(np.uint8)
    background = to_pil_image(pixels).resize(size[::-1], Image.Resampling.BILINEAR).convert("RGB")
    # Stretch the contrast, because infrared images are dark.
    gain = 255 / max(np.percentile(np.asarray(background), 99), 1)
    return background.point(lambda level: min(round(level * gain), 255))


def list_outcome_colors(class_count: int) -> list[tuple[str, str]]:
    """Return the name and color of each outcome that `overlay_outcomes` can show."""
    outcomes = list(_OUTCOME_COLORS.items())
    return outcomes if class_count > 2 else outcomes[:-1]


def list_class_colors(class_count: int) -> list[str]:
    """Return the color of each class after class 0, which has none."""
    return list(islice(cycle(_CLASS_COLORS), class_count - 1))


def overlay_outcomes(
    background: Image.Image, mask: np.ndarray, predicted: np.ndarray, class_count: int = 2
) -> Image.Image:
    """Color each pixel by outcome. Pixels whose `mask` value is not a class stay uncolored."""
    outcomes = np.zeros(mask.shape, np.uint8)
    is_object, is_predicted = mask != 0, predicted != 0
    selections = (
        is_object & (mask == predicted),
        is_object & ~is_predicted,
        ~is_object & is_predicted,
        is_object & is_predicted & (mask != predicted),
    )
    for number, selection in enumerate(selections, 1):
        outcomes[selection] = number
    outcomes[mask >= class_count] = 0
    return overlay_colors(background, outcomes, list(_OUTCOME_COLORS.values()))


def overlay_colors(background: Image.Image, values: np.ndarray, colors: list[str]) -> Image.Image:
    """Blend `colors[i]` into a gray `background` where `values` is i + 1. Sizes may differ."""
    palette = np.zeros((256, 4), np.uint8)
    for number, color in enumerate(colors, 1):
        palette[number] = np.rint(255 * np.array([*to_rgb(color), _OVERLAY_OPACITY]))
    layer = Image.fromarray(values.astype(np.uint8, copy=False))
    layer.putpalette(palette.tobytes(), "RGBA")
    # Averaging keeps the thin structures that nearest-neighbor reduction would drop.
    layer = layer.convert("RGBA").resize(background.size, Image.Resampling.BOX)
    gray_background = background.convert("L").convert("RGBA")  # No color can match the overlay.
    return Image.alpha_composite(gray_background, layer).convert("RGB")
