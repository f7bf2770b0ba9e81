import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import precision_recall_fscore_support
from sklearn.utils.class_weight import compute_class_weight

from keras_rwnn.analysis.metrics import (
    compute_accuracy_interval,
    compute_class_weights,
    compute_classification_scores,
    compute_multi_label_scores,
)


def test_scores_of_imbalanced_labels_match_manual_computation():
    scores = compute_classification_scores(np.array([0, 0, 0, 1]), np.array([0, 0, 1, 1]), 3)
    assert scores["accuracy"] == 3 / 4
    assert scores["balanced_accuracy"] == pytest.approx((2 / 3 + 1) / 2)
    assert scores["macro_f1"] == pytest.approx((4 / 5 + 2 / 3) / 2)
    assert scores["class_accuracy"] == [pytest.approx(2 / 3), 1, None]
    assert scores["class_recall"] == scores["class_accuracy"]
    assert scores["class_precision"] == [1, 1 / 2, None]


@given(st.integers(0, 1000), st.integers(1, 12))
@settings(max_examples=20)
def test_precision_recall_and_f1_match_scikit_learn(seed, image_count):
    rng = np.random.default_rng(seed)
    labels, predicted = rng.integers(0, 4, (2, image_count))
    multi_hot, probabilities = rng.integers(0, 2, (image_count, 4)), rng.random((image_count, 4))
    multi_hot[0, 0] = 1
    for scores, arguments in (
        (compute_classification_scores(labels, predicted, 4), (labels, predicted)),
        (compute_multi_label_scores(multi_hot, probabilities), (multi_hot, probabilities > 0.5)),
    ):
        precision, recall, f1, support = precision_recall_fscore_support(
            *arguments, labels=range(4), average=None, zero_division=np.nan
        )
        np.testing.assert_allclose(np.array(scores["class_precision"], float), precision)
        np.testing.assert_allclose(np.array(scores["class_recall"], float), recall)
        assert scores["macro_f1"] == pytest.approx(f1[support > 0].mean())


def test_class_weights_match_scikit_learn():
    labels = np.repeat([0, 1, 2], [7, 2, 1])
    expected = compute_class_weight("balanced", classes=np.arange(3), y=labels)
    assert list(compute_class_weights(labels).values()) == pytest.approx(expected)


def test_class_weights_equal_the_values_stored_in_checkpoints_exactly():
    # Release 0.3.0 stored (10 / 3) / count. For count=7, scikit-learn's 10 / (3 * count) differs.
    labels = np.repeat([0, 1, 2], [7, 2, 1])
    assert compute_class_weights(labels) == {0: 10 / 3 / 7, 1: 10 / 3 / 2, 2: 10 / 3}


@pytest.mark.parametrize(
    ("correct_count", "sample_count", "expected"),
    # Newcombe (1998), Statistics in Medicine 17, table II, the score method.
    [(81, 263, (0.2553, 0.3662)), (0, 20, (0, 0.1611)), (1, 29, (0.0061, 0.1718))],
)
def test_accuracy_interval_matches_published_values(correct_count, sample_count, expected):
    interval = compute_accuracy_interval(correct_count / sample_count, sample_count)
    assert interval == pytest.approx(expected, abs=5e-5)
