import keras
import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, logit, softmax

import keras_rwnn as rwnn
from keras_rwnn.data.image_set import Images
from keras_rwnn.layers.ensemble import Combine
from keras_rwnn.runs.calibration import calibrate_members, fit_temperatures


def sample_labels(logits, multi_label):
    """Return labels for which `logits` are calibrated."""
    rng = np.random.default_rng(1)
    if multi_label:
        return (rng.random(logits.shape) < expit(logits)).astype("uint8")
    return (logits + rng.gumbel(size=logits.shape)).argmax(-1)


def create_member(kernel, activation):
    layer = keras.layers.Dense(kernel.shape[1], activation, name="classify")
    layers = [keras.layers.Rescaling(1 / 128, -1), keras.layers.Flatten(), layer]
    member = keras.Sequential([keras.Input((2, 2, 1)), *layers])
    layer.set_weights([kernel, np.zeros(kernel.shape[1])])
    return member


@pytest.mark.parametrize("multi_label", [False, True])
def test_known_temperatures_are_recovered(multi_label):
    logits = np.random.default_rng(0).normal(0, 2, (4000, 5))
    expected = np.array([0.3, 1, 4])
    scores = (logits[:, None] * expected[:, None]).astype("float32")
    temperatures = fit_temperatures(scores, sample_labels(logits, multi_label))
    np.testing.assert_allclose(temperatures, expected, rtol=0.06)


@given(st.integers(1, 300), st.floats(0.5, 3))
def test_confidence_on_a_perfect_validation_set_reflects_its_size(image_count, margin):
    scores = np.tile(np.float32([margin, 0]), (image_count, 1, 1))
    (temperature,) = fit_temperatures(scores, np.zeros(image_count, int))
    # Laplace's rule of succession gives this error rate after no error.
    expected_error = min(1 / (image_count + 2), expit(-margin))
    assert expit(-margin / temperature) > expected_error / 4
    assert temperature < 1


@pytest.mark.parametrize("scores", [[0, -87], [-87, 0], [0, 0]])
def test_extreme_scores_give_a_bounded_temperature(scores):
    (temperature,) = fit_temperatures(np.float32([[scores]]), np.array([0]))
    assert 0.99 <= temperature <= 20


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
def test_members_and_product_get_the_true_probabilities_and_keep_their_decisions(activation):
    rng = np.random.default_rng(0)
    x, kernel = rng.integers(0, 256, (3000, 2, 2, 1), "uint8"), rng.normal(0, 1, (4, 3))
    logits, multi_label = (x.reshape(-1, 4) / 128 - 1) @ kernel, activation == "sigmoid"
    images = Images(x, sample_labels(logits, multi_label), [""] * len(x), np.arange(len(x)))
    members = [create_member(kernel * factor, activation) for factor in (0.5, 3)]
    temperature, _ = calibrate_members(members, images)

    expected = expit(logits) if multi_label else softmax(logits, axis=-1)
    for model in (*members, rwnn.build_ensemble(members, temperature=temperature)):
        actual = tiny.compute_outputs(model, x.astype("float32"))
        np.testing.assert_allclose(actual, expected, atol=0.025)
        if multi_label:
            np.testing.assert_array_equal(actual > 0.5, logits > 0)
        else:
            np.testing.assert_array_equal(actual.argmax(-1), logits.argmax(-1))


def test_without_validation_images_the_product_is_the_geometric_mean():
    members = [create_member(np.eye(4), "softmax") for _ in range(3)]
    images = Images(np.zeros((0, 2, 2, 1), "uint8"), np.zeros(0, int), [], np.zeros(0))
    assert calibrate_members(members, images) == (3, None)
    np.testing.assert_array_equal(members[0].get_weights()[0], np.eye(4))


def test_temperature_survives_freezing_and_needs_the_product_rule():
    member, x = create_member(np.eye(4), "sigmoid"), np.float32([[[[0], [64]], [[160], [255]]]])
    frozen = rwnn.freeze(rwnn.build_ensemble([member, member], temperature=4))
    expected = expit(logit(tiny.compute_outputs(member, x)) / 2)
    np.testing.assert_allclose(tiny.compute_outputs(frozen, x), expected, atol=1e-6)
    with pytest.raises(ValueError, match="received rule='sum'"):
        Combine("sum", temperature=2)


def test_results_have_the_calibration_error_of_the_saved_models(tiny_run):
    run = rwnn.Run(tiny_run)
    test, evaluation = run.test_images(), rwnn.evaluate_run(run, verbose=0)
    assert run.results["ensemble_temperature"] != 1
    for name in ("1", "ensemble"):
        probabilities = tiny.compute_outputs(run.model(name), np.float32(test.x))
        confidence = probabilities.max(-1)
        gaps = confidence - (probabilities.argmax(-1) == test.y)
        bin_gaps, _ = np.histogram(confidence, 10, (0, 1), weights=gaps)
        for results in (run.results, evaluation):
            scores = results["members"][0] if name == "1" else results["ensemble_scores"]["product"]
            expected = np.abs(bin_gaps).sum() / len(test)
            assert scores["calibration_error"] == pytest.approx(expected, abs=2e-4)
    report = (tiny_run / "report.html").read_text("utf-8")
    assert all(heading in report for heading in ("Calibration error", "Precision", "Recall"))
