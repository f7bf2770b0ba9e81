import keras
import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn.metrics import f1_score, log_loss

from keras_rwnn.training.decision_threshold import calibrate_threshold
from keras_rwnn.training.segmentation_loss import CrossEntropyDice, LabeledF1


@pytest.mark.parametrize("class_count", [2, 4])
def test_loss_and_metric_match_scikit_learn_on_the_labeled_pixels(class_count):
    rng = np.random.default_rng(0)
    masks = rng.choice([*range(class_count), 255], (3, 6, 5, 1)).astype(np.uint8)
    probabilities = softmax(rng.normal(size=(3, 6, 5, class_count)), axis=-1).astype(np.float32)
    outputs = probabilities[..., 1:] if class_count == 2 else probabilities
    is_labeled = masks[..., 0] != 255
    labels, rows = masks[is_labeled, 0], probabilities[is_labeled]
    dice = [
        (2 * rows[labels == k, k].sum() + 1) / (rows[:, k].sum() + np.sum(labels == k) + 1)
        for k in range(1, class_count)
    ]
    expected = log_loss(labels, rows) * is_labeled.mean() + 1 - np.mean(dice)
    assert float(CrossEntropyDice()(masks, outputs)) == pytest.approx(expected, 1e-5)
    expected = f1_score(labels, rows.argmax(-1), average="binary" if class_count == 2 else "macro")
    assert float(LabeledF1(class_count)(masks, outputs)) == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize("has_object", [True, False])
@pytest.mark.parametrize("channels", [1, 2])
def test_threshold_is_folded_into_the_last_bias(channels, has_object):
    inputs, layer = keras.Input((1, 40, 1)), keras.layers.Conv2D(channels, 1)
    activation = keras.layers.Activation("sigmoid" if channels == 1 else "softmax")
    model = keras.Model(inputs, activation(layer(inputs)))
    layer.set_weights([np.eye(channels)[-1].reshape(1, 1, 1, -1), np.zeros(channels)])
    logits = np.linspace(-3.9, 3.9, 40, dtype=np.float32).reshape(1, 1, 40, 1)
    masks = np.uint8((logits > 2) & has_object)
    expected_shift = 2 if has_object else 0
    assert calibrate_threshold(model, [(logits, masks)]) == expected_shift
    actual = np.asarray(model(logits))[..., -1:]
    np.testing.assert_allclose(actual, expit(logits - expected_shift), atol=1e-6)
