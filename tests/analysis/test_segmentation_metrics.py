import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics

from keras_rwnn.analysis import segmentation_metrics
from keras_rwnn.analysis.keras_metrics import F1, MCC
from keras_rwnn.analysis.segmentation_metrics import ConfusionCounts, segmentation_scores


def compute_reference_scores(true_mask, predicted_mask):
    (npv, precision), (specificity, sensitivity), (_, f1), _ = (
        metrics.precision_recall_fscore_support(true_mask, predicted_mask, average=None)
    )
    rates = metrics.confusion_matrix(true_mask, predicted_mask, normalize="true")
    return {
        "accuracy": metrics.accuracy_score(true_mask, predicted_mask),
        "sensitivity": sensitivity,
        "specificity": specificity,
        "precision": precision,
        "npv": npv,
        "fpr": rates[0, 1],
        "fnr": rates[1, 0],
        "fdr": metrics.confusion_matrix(true_mask, predicted_mask, normalize="pred")[0, 1],
        "f1": f1,
        "mcc": metrics.matthews_corrcoef(true_mask, predicted_mask),
        "informedness": metrics.balanced_accuracy_score(true_mask, predicted_mask, adjusted=True),
        "markedness": metrics.balanced_accuracy_score(predicted_mask, true_mask, adjusted=True),
        "iou": metrics.jaccard_score(true_mask, predicted_mask),
    }


@settings(max_examples=15)
@given(st.integers(0, 999), st.floats(0.2, 0.8), st.floats(0.2, 0.8))
def test_every_measure_agrees_with_scikit_learn(seed, fraction, threshold):
    rng = np.random.default_rng(seed)
    masks, predicted = rng.random((2, 9, 11)) < fraction, rng.random((2, 9, 11, 1))
    scores = segmentation_scores(masks * np.uint8(255), predicted, threshold)
    for index in range(2):
        expected = compute_reference_scores(
            masks[index].ravel(), predicted[index].ravel() > threshold
        )
        assert {key: values[index] for key, values in scores.items()} == pytest.approx(expected)


@pytest.mark.parametrize("fill", [0, 1])
def test_exact_prediction_of_uniform_mask_has_optimal_scores(fill):
    masks = np.full((1, 4, 4), fill)
    for key, (value,) in segmentation_scores(masks, masks).items():
        assert value == (0 if key in ("fpr", "fnr", "fdr") else 1)


def test_incorrect_prediction_with_an_empty_mask_scores_zero():
    empty, diagonal = np.zeros((4, 4)), np.eye(4)
    scores = segmentation_scores([empty, diagonal], [diagonal, empty])
    for key in ("sensitivity", "precision", "f1", "mcc", "iou"):
        assert list(scores[key]) == [0, 0]
    assert list(scores["accuracy"]) == [0.75, 0.75]


def test_large_masks_overflow_neither_the_scores_nor_the_metric():
    mask, predicted_mask = np.zeros((2, 1, 1200, 1200, 1), np.uint8)
    mask[:, :600], predicted_mask[:, 150:750] = (
        1,
        1,
    )  # tp = tn = 3/8 and fp = fn = 1/8, so MCC is 1/2
    assert segmentation_scores(mask, predicted_mask)["mcc"] == pytest.approx([0.5])
    metric = MCC()
    metric.update_state(mask, predicted_mask, sample_weight=np.array([1e9]))
    assert float(metric.result()) == pytest.approx(0.5, abs=1e-4)


def test_one_class_of_many_is_scored_against_the_rest():
    rng = np.random.default_rng(0)
    masks, predicted = rng.integers(0, 4, (1, 9, 9, 1)), rng.random((1, 9, 9, 4))
    expected = metrics.f1_score(masks.ravel(), predicted.argmax(-1).ravel(), average=None)[2]
    for predictions in (predicted, predicted.argmax(-1)):
        assert segmentation_scores(masks, predictions, label=2)["f1"] == pytest.approx([expected])


@pytest.mark.parametrize(
    ("masks", "predicted", "message"),
    [
        (np.zeros((2, 4, 4)), np.zeros((2, 4, 5)), r"\(2, 4, 4\) and .* \(2, 4, 5\)"),
        (np.zeros((2, 4, 4)), np.zeros((2, 4, 4, 3)), "label="),
        (np.arange(4).reshape(1, 2, 2), np.zeros((1, 2, 2)), "more than two values"),
        (np.zeros((1, 2, 2)), np.full((1, 2, 2), np.nan), "NaN"),
    ],
)
def test_invalid_arrays_are_rejected(masks, predicted, message):
    with pytest.raises(ValueError, match=message):
        segmentation_scores(masks, predicted)


@pytest.mark.parametrize("one_hot", [False, True])
def test_metrics_of_many_classes_agree_with_scikit_learn_across_weighted_batches(one_hot):
    rng = np.random.default_rng(0)
    labels, predicted, weights = rng.integers(0, 3, 60), rng.random((60, 3)), rng.random(60)
    f1, mcc = F1(classes=3), MCC(classes=3)
    for rows in (slice(25), slice(25, None)):
        for metric in (f1, mcc):
            targets = np.eye(3)[labels[rows]] if one_hot else labels[rows]
            metric.update_state(targets, predicted[rows], weights[rows])
    pair, weighted = (labels, predicted.argmax(-1)), {"sample_weight": weights}
    assert float(f1.result()) == pytest.approx(metrics.f1_score(*pair, average="macro", **weighted))
    assert float(mcc.result()) == pytest.approx(
        metrics.matthews_corrcoef(*pair, **weighted), abs=1e-6
    )


def test_compiled_metrics_round_trip_through_saving(tmp_path):
    rng = np.random.default_rng(0)
    predicted = rng.random((7, 6, 6, 1)).astype("float32")
    masks = (predicted + rng.normal(0, 0.3, predicted.shape) > 0.5).astype(np.uint8)
    model = keras.Sequential([keras.Input((6, 6, 1)), keras.layers.Identity()])
    model.compile(loss="binary_crossentropy", metrics=[F1(threshold=0.6), MCC(threshold=0.6)])
    model.save(tmp_path / "model.keras")

    loaded = keras.saving.load_model(tmp_path / "model.keras")
    logs = loaded.evaluate(predicted, masks, batch_size=3, return_dict=True, verbose=0)
    expected = compute_reference_scores(masks.ravel(), predicted.ravel() > 0.6)
    assert (logs["f1"], logs["mcc"]) == pytest.approx((expected["f1"], expected["mcc"]), abs=1e-6)


@pytest.mark.parametrize("class_count", [2, 50])
def test_compiled_keras_metrics_on_labels_match_scikit_learn(class_count):
    rng = np.random.default_rng(0)
    probabilities = rng.random((70, class_count), "float32")
    predicted = probabilities.argmax(-1)
    labels = np.where(rng.random(70) < 0.5, predicted, rng.integers(class_count, size=70))
    model = keras.Sequential([keras.Input((class_count,)), keras.layers.Identity()])
    model.compile(
        loss="sparse_categorical_crossentropy", metrics=[F1(class_count), MCC(class_count)]
    )
    logs = model.evaluate(probabilities, labels, batch_size=32, return_dict=True, verbose=0)
    average = "binary" if class_count == 2 else "macro"
    assert logs["f1"] == pytest.approx(
        metrics.f1_score(labels, predicted, average=average), abs=1e-6
    )
    assert logs["mcc"] == pytest.approx(metrics.matthews_corrcoef(labels, predicted), abs=1e-6)


SCIKIT_LEARN_MEASURES = {
    "f1": metrics.f1_score,
    "iou": metrics.jaccard_score,
    "precision": metrics.precision_score,
    "sensitivity": metrics.recall_score,
}


@pytest.mark.parametrize("class_count", [2, 5])
def test_mean_pooled_and_class_scores_match_scikit_learn(class_count, monkeypatch):
    monkeypatch.setattr(segmentation_metrics, "_MAX_BLOCK_PIXELS", 7)
    rng, counts, pairs = np.random.default_rng(0), ConfusionCounts(class_count, ignore=255), []
    for side, max_class in ((4, 1), (9, class_count - 1), (6, class_count // 2)):
        mask, predicted = rng.integers(max_class + 1, size=(2, side, side), dtype=np.uint8)
        mask[0] = 255
        counts.add(mask, predicted)
        pairs.append((mask[1:].ravel(), predicted[1:].ravel()))
    summary, all_pixels = counts.summarize(), np.concatenate(pairs, axis=1)
    average = "binary" if class_count == 2 else "macro"
    for key, score in SCIKIT_LEARN_MEASURES.items():
        expected = [score(*pair, average=average) for pair in pairs]
        assert counts.score_images()[key] == pytest.approx(expected)
        assert summary["mean"][key] == pytest.approx(np.mean(expected))
        assert summary["pooled"][key] == pytest.approx(score(*all_pixels, average=average))
        class_scores = [row[key] for row in summary["classes"]]
        assert class_scores == pytest.approx(score(*all_pixels, average=None))
    for index, row in enumerate(summary["classes"]):
        assert row["mcc"] == pytest.approx(metrics.matthews_corrcoef(*(all_pixels == index)))
        assert row["pixels"] == (all_pixels[0] == index).sum()
        assert row["images"] == sum(index in mask for mask, _ in pairs)


def test_empty_masks_raise_the_mean_but_not_the_pooled_score():
    counts, blank = ConfusionCounts(2), np.zeros((2, 2), np.uint8)
    for mask in (*[blank] * 9, np.eye(2, dtype=np.uint8)):
        counts.add(mask, blank)
    summary = counts.summarize()
    assert (summary["mean"]["f1"], summary["pooled"]["f1"]) == (0.9, 0)


def test_ignored_images_and_absent_classes_have_no_score():
    counts, predicted = ConfusionCounts(3, ignore=9), np.array([[0, 1]])
    counts.add(np.array([[9, 9]]), predicted)
    with pytest.raises(ValueError, match="ignore=9"):
        counts.summarize()
    counts.add(np.array([[0, 0]]), predicted)
    np.testing.assert_allclose(counts.score_images()["f1"], [np.nan, (2 / 3 + 0) / 2])
    summary = counts.summarize()
    assert summary["mean"]["f1"] == pytest.approx(1 / 3)
    assert [row["iou"] for row in summary["classes"]] == [0.5, 0, None]
    with pytest.raises(ValueError, match="masks contains 3"):
        counts.add(np.array([[0, 3]]), predicted)


def test_classes_and_ignore_apply_to_arrays_of_scores():
    rng = np.random.default_rng(0)
    masks, predicted = rng.integers(0, 3, (1, 9, 9, 1)), rng.random((1, 9, 9, 3))
    masks[:, 0] = 255
    true_classes, classes = masks[:, 1:].ravel(), predicted[:, 1:].argmax(-1).ravel()
    scores = segmentation_scores(masks, predicted, classes=3, ignore=255)
    assert scores["iou"] == pytest.approx(
        [metrics.jaccard_score(true_classes, classes, average="macro")]
    )
    binary_masks = np.where(masks == 2, 0, masks)
    scores = segmentation_scores(binary_masks, predicted.argmax(-1) == 1, ignore=255)
    assert scores["f1"] == pytest.approx([metrics.f1_score(true_classes == 1, classes == 1)])
