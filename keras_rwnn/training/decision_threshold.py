"""Selecting the threshold between background and objects, and folding it into a model's bias."""

from collections.abc import Iterable

import keras
import numpy as np

from keras_rwnn.analysis.segmentation_metrics import ConfusionCounts
from keras_rwnn.data.mask_conversion import IGNORED
from keras_rwnn.data.sources import Batch
from keras_rwnn.models.merge.layer_types import find_final_activation
from keras_rwnn.models.receptive_field import create_segmenter

_LOGIT_THRESHOLDS = (0, -0.5, 0.5, -1, 1, -2, 2, -3, 3, 4)
_MIN_F1_GAIN = 0.005  # A smaller gain on the validation images is noise.


def calibrate_threshold(model: keras.Model, batches: Iterable[Batch]) -> float:
    """Shift the last bias of `model` to maximize the pooled F1 on `batches`, and return the shift.

    The shift is that of the background's logit relative to the objects', so a threshold of 0.5 or
    an argmax stays correct. `model` must come from `clone_model`. Without a last bias, it is kept.
    """
    layer = _find_output_layer(model)
    if layer is None:
        return 0.0
    segmenter = create_segmenter(model)
    class_count = max(model.output.shape[-1], 2)
    counts = [ConfusionCounts(class_count, IGNORED) for _ in _LOGIT_THRESHOLDS]
    for images, masks in batches:
        probabilities = segmenter.predict_scores(list(images))
        if probabilities.shape[-1] == 1:
            probabilities = np.concatenate([1 - probabilities, probabilities], axis=-1)
        background, objects = probabilities[..., 0], probabilities[..., 1:]
        classes, best_probabilities = objects.argmax(-1).astype(np.uint8) + 1, objects.max(-1)
        for threshold, threshold_counts in zip(_LOGIT_THRESHOLDS, counts, strict=True):
            is_object = best_probabilities > np.float32(np.exp(threshold)) * background
            threshold_counts.add(masks[..., 0], classes * is_object)
    if not counts[0].outcomes[:, 1:, [0, 2]].any():  # Without an object, a blank mask is best.
        return 0.0

    scores = np.array([item.summarize()["pooled"]["f1"] for item in counts])
    if scores.max() - scores[0] < _MIN_F1_GAIN:
        return 0.0
    threshold = float(_LOGIT_THRESHOLDS[scores.argmax()])
    bias = layer.bias.numpy()
    bias[0] += threshold if len(bias) > 1 else -threshold
    layer.bias.assign(bias)
    return threshold


def _find_output_layer(model: keras.Model) -> keras.Layer | None:
    """Return the layer whose bias is added directly before the final activation, if any."""
    activation = find_final_activation(model)
    if activation is None or getattr(activation, "bias", None) is not None:
        return activation
    for layer in model.layers:
        is_linear = getattr(layer, "activation", None) is keras.activations.linear
        if is_linear and layer.output is activation.input:
            return layer if getattr(layer, "bias", None) is not None else None
    return None
