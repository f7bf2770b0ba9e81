"""What a run fits on its validation images: temperatures (Guo et al., 2017), and stacking.

Scores are log-probabilities, or logits for multi-hot labels, of shape (images, models, classes).
They are processed in blocks of rows, so memory is independent of the number of images.
"""

import math
from collections.abc import Iterator, Sequence

import keras
import numpy as np
from scipy.special import expit, log_softmax, logit, softmax

from keras_rwnn.data.disk_array import Pixels, store_blocks
from keras_rwnn.data.image_set import Images
from keras_rwnn.layers.ensemble import Combine
from keras_rwnn.models.heads import LOGIT_LAYER_PREFIX, is_logit_layer
from keras_rwnn.runs.scoring import (
    BLOCK_VALUES,
    EnsembleParameters,
    get_classifier_activation,
    iter_probabilities,
)

# The weight of the prior, in nats. Alone, it allows about a factor of 2 either way.
_PRIOR_WEIGHT = 2
_MAX_TEMPERATURE_RATIO = 20
_BISECTION_STEPS = 12
_STACKING_STEPS = 30  # More would overfit a small validation set.
_STACKING_LEARNING_RATE = 0.01
_FLOAT32 = np.finfo(np.float32)


def calibrate_members(members: Sequence[keras.Model], images: Images) -> EnsembleParameters:
    """Divide each member's logits by its temperature, in place, and fit the ensemble rules.

    The members run once. Without `images` they are unchanged.
    """
    # The product of identical calibrated members is calibrated at this temperature.
    prior_temperature = float(len(members))
    if not len(images):
        return EnsembleParameters(prior_temperature, None)
    labels, scores = images.y, compute_scores(members, images)
    temperatures = fit_temperatures(scores, labels)
    for member, temperature in zip(members, temperatures, strict=True):
        _divide_logits(member, temperature)

    scaled_blocks = (block / temperatures[:, None] for block, _ in _iter_blocks(scores, labels))
    if labels.ndim == 1:
        scaled_blocks = (log_softmax(block, axis=-1) for block in scaled_blocks)
    scores = store_blocks(scaled_blocks, scores.shape, np.float32)
    stacking_weights = fit_stacking(scores, labels)
    if len(members) == 1:
        return EnsembleParameters(1.0, stacking_weights)
    summed_blocks = (block.sum(axis=1, keepdims=True) for block, _ in _iter_blocks(scores, labels))
    product_scores = store_blocks(summed_blocks, (len(labels), 1, scores.shape[2]), np.float32)
    (product_temperature,) = fit_temperatures(product_scores, labels, prior_temperature)
    return EnsembleParameters(float(product_temperature), stacking_weights)


def compute_scores(members: Sequence[keras.Model], images: Images) -> Pixels:
    """Return the scores of `members` on `images`, stored on disk if they are large."""
    blocks = (
        logit(block.clip(_FLOAT32.epsneg, 1 - _FLOAT32.epsneg))
        if images.y.ndim == 2
        else np.log(np.maximum(block, _FLOAT32.tiny))
        for block in iter_probabilities(members, images)
    )
    shape = (len(images), len(members), members[0].output_shape[-1])
    return store_blocks(blocks, shape, np.float32)


def fit_temperatures(
    scores: Pixels, labels: np.ndarray, prior_temperature: float = 1
) -> np.ndarray:
    """Return the most probable temperature of each model, given a gamma prior on its inverse.

    The cross-entropy alone has its minimum at 0 if every image is classified correctly. With the
    prior, which has its mode at `prior_temperature`, the objective is still convex in the inverse
    temperature, so bisection on its derivative finds the minimum.
    """
    temperatures = np.full(scores.shape[1], prior_temperature, np.float32)
    step = math.log(_MAX_TEMPERATURE_RATIO)
    for _ in range(_BISECTION_STEPS):
        derivatives = _PRIOR_WEIGHT * (prior_temperature - temperatures.astype(float))
        for block, block_labels in _iter_blocks(scores, labels):
            errors = _compute_errors(block / temperatures[:, None], block_labels)
            derivatives += (errors * block).sum(axis=(0, 2), dtype=float)
        step /= 2
        temperatures *= np.exp(step * np.sign(derivatives))
    return temperatures


def fit_stacking(scores: Pixels, labels: np.ndarray) -> list[np.ndarray]:
    """Return the weights of `Combine("stack")`, fitted to the members' `scores`.

    Each step of Adam uses the cross-entropy gradient of all images. It is computed in closed form,
    because automatic differentiation of the layer is several times slower.
    """
    image_count, member_count, class_count = scores.shape
    layer = Combine("stack", get_classifier_activation(labels))
    layer.build([(image_count, class_count)] * member_count)
    optimizer = keras.optimizers.Adam(_STACKING_LEARNING_RATE)
    for _ in range(_STACKING_STEPS):
        weights, bias = layer.get_weights()
        weight_gradient, bias_gradient = np.zeros_like(weights), np.zeros_like(bias)
        for block, block_labels in _iter_blocks(scores, labels):
            logits = np.einsum("imc,mc->ic", block, weights) + bias
            errors = _compute_errors(logits[:, None], block_labels)[:, 0]
            weight_gradient += np.einsum("imc,ic->mc", block, errors)
            bias_gradient += errors.sum(axis=0)
        gradients = [gradient / labels.size for gradient in (weight_gradient, bias_gradient)]
        optimizer.apply(list(map(keras.ops.convert_to_tensor, gradients)), layer.weights)
    return list(layer.get_weights())


def _iter_blocks(scores: Pixels, labels: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    block_rows = max(BLOCK_VALUES // math.prod(scores.shape[1:]), 1)
    for start in range(0, len(labels), block_rows):
        yield scores[start : start + block_rows], labels[start : start + block_rows]


def _compute_errors(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the gradient of the cross-entropy for `logits` of shape (images, models, classes)."""
    if labels.ndim == 2:
        return np.asarray(expit(logits) - labels[:, None])
    errors: np.ndarray = softmax(logits, axis=-1)
    errors[np.arange(len(labels)), :, labels] -= 1
    return errors


def _divide_logits(member: keras.Model, temperature: float) -> None:
    """Divide the weights of the dense layers whose outputs sum to the logits of `member`."""
    logit_layers = list(filter(is_logit_layer, member.layers))
    if not logit_layers:
        raise ValueError(f"{member.name} has no Dense layer named {LOGIT_LAYER_PREFIX}*.")
    for layer in logit_layers:
        layer.set_weights([weight / temperature for weight in layer.get_weights()])
