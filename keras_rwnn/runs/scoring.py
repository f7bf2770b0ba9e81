"""The predictions and scores of classifiers and their ensembles.

Probabilities are processed in blocks of rows, so memory is independent of the number of images.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_rwnn.analysis.metrics import Decisions
from keras_rwnn.backend import translate_out_of_memory
from keras_rwnn.data.batching import batches
from keras_rwnn.data.image_set import Images
from keras_rwnn.layers.ensemble import RULES, Combine
from keras_rwnn.models.backbones import detach_head, find_shared_backbone
from keras_rwnn.progress import suppress_retracing_warnings
from keras_rwnn.runs.evaluation import score_outputs
from keras_rwnn.training.feature_cache import compute_features

BLOCK_VALUES = 2**21

_MAX_BATCH_SIZE = 256
_MAX_BATCH_PIXELS = _MAX_BATCH_SIZE * 32 * 32
_BLOCK_TEMPORARIES = 12  # Arrays of a block's size in an ensemble rule or a step of stacking.
_MAX_KEPT_VALUES = 2**23


class EnsembleParameters(NamedTuple):
    """The temperature of the product rule, and the weights of stacking if it was fitted."""

    temperature: float
    stacking_weights: list[np.ndarray] | None


class Scores(NamedTuple):
    """The result of `compute_results`.

    Attributes:
        results: The entries of `results.json`.
        decisions: Those of each member, then those of the product rule.
        probabilities: An array of shape (members, images, classes), or None above 32 MiB.
    """

    results: dict[str, Any]
    decisions: list[Decisions]
    probabilities: np.ndarray | None


def get_classifier_activation(labels: np.ndarray) -> str:
    """Return "sigmoid" for multi-hot `labels`, and "softmax" for class indices."""
    return "sigmoid" if labels.ndim == 2 else "softmax"


@suppress_retracing_warnings()
def predict_probabilities(model: keras.Model, images: Images) -> np.ndarray:
    """Return one row of class probabilities for each image."""
    batch_size = min(max(_MAX_BATCH_PIXELS // math.prod(images.x.shape[1:-1]), 1), _MAX_BATCH_SIZE)
    with translate_out_of_memory():
        return np.asarray(model.predict(batches(images.x, batch_size=batch_size), verbose=0))


def iter_probabilities(models: Sequence[keras.Model], images: Images) -> Iterator[np.ndarray]:
    """Yield the outputs for consecutive images, in blocks of shape (rows, models, classes)."""
    if len(images) and (backbone := find_shared_backbone(models)):
        images = replace(images, x=compute_features(backbone, images.x))
        models = list(map(detach_head, models))
    start, row_count = 0, _MAX_BATCH_SIZE
    while start < len(images):
        subset = images.subset(slice(start, start + row_count))
        outputs = np.stack([predict_probabilities(model, subset) for model in models], axis=1)
        block_rows = max(BLOCK_VALUES // outputs[0].size, 1)
        for offset in range(0, len(outputs), block_rows):
            yield outputs[offset : offset + block_rows]
        start += row_count
        # Each call of `predict` has a fixed cost, so it gets at least one whole batch.
        row_count = max(block_rows // _MAX_BATCH_SIZE, 1) * _MAX_BATCH_SIZE


def estimate_scoring_bytes(member_count: int, class_count: int, image_count: int) -> int:
    """Return the approximate peak memory of `calibrate_members` and `compute_results`."""
    row_values = member_count * class_count
    block_values = min(image_count * row_values, BLOCK_VALUES)
    return 4 * (_BLOCK_TEMPORARIES * block_values + 3 * _MAX_BATCH_SIZE * row_values)


def compute_accuracy(probabilities: np.ndarray, labels: np.ndarray) -> float:
    """Return the fraction of rows whose most probable class is their label."""
    return float(np.mean(probabilities.argmax(-1) == labels))


def combine_probabilities(
    member_probabilities: Sequence[np.ndarray],
    rule: str,
    stacking_weights: list[np.ndarray] | None = None,
    activation: str = "softmax",
    temperature: float = 1.0,
) -> np.ndarray:
    """Apply an ensemble rule to the members' probabilities. `temperature` is the product's."""
    layer = Combine(rule, activation, temperature if rule == "product" else 1.0)
    if rule == "stack":
        layer.build([probabilities.shape for probabilities in member_probabilities])
        layer.set_weights(stacking_weights)
    return np.asarray(keras.ops.convert_to_numpy(layer(list(member_probabilities))))


def compute_results(
    members: Sequence[keras.Model],
    images: Images,
    ensemble_parameters: EnsembleParameters,
    majority_label: Any,
) -> Scores:
    """Score each member, each ensemble rule, and the baseline of always `majority_label`."""
    labels, member_count, class_count = images.y, len(members), members[0].output_shape[-1]
    temperature, stacking_weights = ensemble_parameters
    rules = [rule for rule in RULES if stacking_weights or rule != "stack"]
    blocks: Iterable[np.ndarray] = iter_probabilities(members, images)
    kept_probabilities = None
    if len(images) * member_count * class_count <= _MAX_KEPT_VALUES:
        blocks = list(blocks)
        kept_probabilities = np.concatenate(blocks).swapaxes(0, 1)

    def append_rule_outputs(block: np.ndarray) -> np.ndarray:
        outputs, activation = list(block.swapaxes(0, 1)), get_classifier_activation(labels)
        combined = [
            combine_probabilities(outputs, rule, stacking_weights, activation, temperature)
            for rule in rules
        ]
        return np.stack([*outputs, *combined], axis=1)

    shape = (len(images), member_count + len(rules), class_count)
    scores, decisions, entries = score_outputs(
        map(append_rule_outputs, blocks), shape, labels, majority_label
    )
    rule_scores = dict(zip(rules, scores[member_count:], strict=True))
    main_score = "macro_f1" if labels.ndim == 2 else "accuracy"
    results = {
        **entries,
        "members": [
            {"parameters": member.count_params(), **member_scores}
            for member, member_scores in zip(members, scores[:member_count], strict=True)
        ],
        "ensemble": {rule: values[main_score] for rule, values in rule_scores.items()},
        "ensemble_scores": rule_scores,
        "ensemble_temperature": temperature,
    }
    product_decisions = decisions[member_count + rules.index("product")]
    return Scores(results, [*decisions[:member_count], product_decisions], kept_probabilities)
