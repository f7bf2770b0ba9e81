import numpy as np
import pytest
from matplotlib.colors import to_rgb
from PIL import Image

from keras_rwnn.analysis.plots.segmentation import (
    list_outcome_colors,
    overlay_outcomes,
    plot_masks,
    plot_score_histograms,
)


def test_a_histogram_of_perfect_scores_ends_at_1():
    (axes,) = plot_score_histograms({"f1": np.ones(3)}).axes
    assert axes.dataLim.xmax == pytest.approx(1)
    assert sum(bar.get_height() for bar in axes.patches) == 3


def test_each_mask_overlay_is_labeled_with_its_f1():
    masks = np.array([[[1, 1], [0, 0]]], bool)
    predicted_mask = {"blank": masks & False, "half": masks & [True, False]}
    figure = plot_masks(np.ones((1, 2, 2, 1)), masks, predicted_mask)
    assert [text.get_text() for axes in figure.axes for text in axes.texts] == [
        "F1 0.00",
        "F1 0.67",
    ]


def test_each_outcome_has_its_legend_color_and_ignored_pixels_have_none():
    mask, predicted = np.uint8([[1, 1, 0, 1, 0, 255]]), np.uint8([[1, 0, 1, 2, 0, 1]])
    (pixels,) = np.array(overlay_outcomes(Image.new("RGB", (6, 1)), mask, predicted, 3))
    colors = dict(list_outcome_colors(3))
    names = ("found", "missed", "wrongly found", "wrong class")
    expected = [*(to_rgb(colors[name]) for name in names), (0, 0, 0), (0, 0, 0)]
    np.testing.assert_allclose(pixels, 0.6 * 255 * np.array(expected), atol=2)


def test_a_thin_line_stays_visible_in_a_reduced_overlay():
    mask = np.zeros((40, 40), np.uint8)
    mask[0] = 1
    assert np.array(overlay_outcomes(Image.new("RGB", (10, 10)), mask, mask))[0].any(axis=-1).all()
