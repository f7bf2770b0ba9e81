import tracemalloc

import keras
import numpy as np
import pytest

import keras_rwnn as rwnn
from keras_rwnn.data.image_set import Images
from keras_rwnn.runs import calibration, scoring

UNFITTED = scoring.EnsembleParameters(1, None)


def fit_stacking(members, images):
    return calibration.fit_stacking(calibration.compute_scores(members, images), images.y)


def create_inputs(image_count, class_count):
    keras.utils.set_random_seed(0)
    layers = keras.layers
    members = [
        keras.Sequential(
            [
                keras.Input((2, 2, 1)),
                layers.Rescaling(1 / 64),
                layers.Flatten(),
                layers.Dense(class_count, "softmax"),
            ]
        )
        for _ in range(2)
    ]
    rng = np.random.default_rng(0)
    x, y = rng.integers(0, 256, (image_count, 2, 2, 1), "uint8"), np.arange(image_count)
    return members, Images(x, y % class_count, list(map(str, y)), y)


def test_block_size_changes_neither_stacking_nor_scores(monkeypatch):
    members, images = create_inputs(300, 5)
    weights = fit_stacking(members, images)
    parameters = scoring.EnsembleParameters(1, weights)
    expected = scoring.compute_results(members, images, parameters, 0)
    for module in (scoring, calibration):
        monkeypatch.setattr(module, "BLOCK_VALUES", 1000)
    for actual, expected_array in zip(fit_stacking(members, images), weights, strict=True):
        np.testing.assert_allclose(actual, expected_array, atol=1e-4)
    assert (
        scoring.compute_results(members, images, scoring.EnsembleParameters(1, weights), 0).results
        == expected.results
    )


def test_scoring_never_holds_one_members_probabilities(monkeypatch):
    members, images = create_inputs(2560, 4000)
    monkeypatch.setattr(scoring, "BLOCK_VALUES", 2**19)
    scoring.compute_results(members, images.subset(slice(2)), UNFITTED, 0)  # Imports and traces.
    tracemalloc.start()
    try:
        scores = scoring.compute_results(members, images, UNFITTED, 0)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert scores.probabilities is None
    assert peak_bytes < 4 * 2560 * 4000


def test_probabilities_that_are_not_stored_are_predicted(tiny_run):
    run = rwnn.Run(tiny_run)
    _, expected = run.test_probabilities()
    run.split["test_probabilities"] = None
    assert run.test_probabilities()[1] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("activation", "loss"),
    [("softmax", "sparse_categorical_crossentropy"), ("sigmoid", "binary_crossentropy")],
)
def test_stacking_equals_training_the_layer_with_keras(activation, loss):
    members, images = create_inputs(40, 5)
    if activation == "sigmoid":
        images = Images(images.x, np.tri(5, dtype="uint8")[images.y], images.names, images.digests)
    inputs = [keras.Input((5,)) for _ in members]
    expected = keras.Model(inputs, scoring.Combine("stack", activation)(inputs))
    expected.compile(keras.optimizers.Adam(0.01), loss)
    probabilities = [member(images.x.astype("float32")) for member in members]
    for _ in range(30):
        expected.train_on_batch(probabilities, images.y)
    weights = fit_stacking(members, images)
    for actual_array, expected_array in zip(weights, expected.get_weights(), strict=True):
        np.testing.assert_allclose(actual_array, expected_array, atol=1e-4)
