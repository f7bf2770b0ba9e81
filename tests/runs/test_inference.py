"""`predict` and `evaluate` on exported files."""

import json
import pickle
import re

import keras
import numpy as np
import pytest
import tiny
from PIL import Image

import keras_rwnn as rwnn
from keras_rwnn.data.image_set import ImageSpec

COLORS = ["red", "green", "blue"]
PIXELS = np.uint8(255 * np.eye(3))[:, None, None].repeat(4, 1).repeat(4, 2)
KERAS_FREE_SCRIPT = """
import sys
from rwnn_cli.main import app
directory, pairs, mask_directory, segmenter, *paths = sys.argv[1:]
for command, heavy_modules in (
    ("predict", {"keras", "tensorflow", "sklearn", "scipy", "matplotlib", "networkx"}),
    ("evaluate", {"keras", "tensorflow"}),
):
    for path in paths:
        app([command, path, directory], standalone_mode=False)
    assert not heavy_modules & set(sys.modules), heavy_modules & set(sys.modules)
app(["predict", segmenter, pairs, "--to", mask_directory], standalone_mode=False)
app(["evaluate", segmenter, pairs], standalone_mode=False)
assert not {"keras", "tensorflow"} & set(sys.modules)
"""


def export_color_model(path, format="keras", activation="softmax", output_count=3, **options):
    """Export a model whose logits are 2 for a saturated channel and -2 for a dark one."""
    dense = keras.layers.Dense(output_count, activation)
    model = keras.Sequential([keras.Input((4, 4, 3)), keras.layers.GlobalMaxPooling2D(), dense])
    dense.set_weights([np.eye(3, output_count) * 4 / 255, np.full(output_count, -2)])
    rwnn.export_model(model, path, format, **{"images": PIXELS, "class_names": COLORS, **options})
    return path


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """One image of each color, a red one labeled as blue, and one of an unknown class."""
    directory = tmp_path_factory.mktemp("photos")
    names = ["red/0", "green/0", "blue/0", "blue/1", "other/0"]
    for name, pixels in zip(names, PIXELS[[0, 1, 2, 0, 1]], strict=True):
        (directory / name).parent.mkdir(exist_ok=True)
        Image.fromarray(pixels).resize((9, 7)).save(directory / f"{name}.png")
    return directory


@pytest.fixture(scope="module")
def keras_export(tmp_path_factory):
    return export_color_model(tmp_path_factory.mktemp("export") / "model.keras")


def test_export_of_a_run_predicts_and_scores_as_the_run(tiny_run, tmp_path):
    run, path = rwnn.Run(tiny_run), tmp_path / "model.keras"
    rwnn.export_run(run, path, format="keras", check_images=1)
    test, (_, probabilities) = run.test_images(), run.test_probabilities()
    for prediction, row in zip(rwnn.predict_run(path, test.x), probabilities[0], strict=True):
        expected = dict(zip(run.class_names, row.tolist(), strict=True))
        assert prediction.class_probabilities == pytest.approx(expected, abs=1e-4)
    (scores,) = rwnn.evaluate_run(path, (test.x, test.y))["members"]
    for name in ("accuracy", "class_precision", "class_recall", "calibration_error"):
        assert scores[name] == pytest.approx(run.results["members"][0][name], abs=2e-4)


def test_prediction_unpacks_as_three_values_and_keeps_the_top_classes(keras_export):
    (prediction,) = rwnn.predict_run(keras_export, PIXELS[1:2], top_k=2)
    expected = np.exp([4, 0]) / (np.exp(4) + 2)
    assert prediction == ("images[0]", "green", pytest.approx(expected[0]))
    probabilities = pickle.loads(pickle.dumps(prediction)).class_probabilities
    assert list(probabilities) == ["green", "red"]
    assert list(probabilities.values()) == pytest.approx(expected, rel=1e-5)


def test_evaluate_matches_the_classes_of_an_export_by_name(keras_export, photos):
    results = json.loads(tiny.invoke_cli("evaluate", keras_export, photos, "--json").stdout)
    assert results["left_out"] == {"trained_on": 0, "unknown_class": 1}
    (scores,) = results["members"]
    assert (scores["class_precision"], scores["class_recall"]) == ([0.5, 1, 1], [1, 1, 0.5])
    assert scores["calibration_error"] == pytest.approx(1 / (1 + 2 / np.exp(4)) - 0.75, abs=1e-4)


def test_sigmoid_exports_predict_labels_or_one_of_two_classes(tmp_path):
    yellow = PIXELS[:1] + PIXELS[1:2]
    path = export_color_model(tmp_path / "model.keras", activation="sigmoid")
    assert rwnn.predict_run(path, yellow)[0].labels == ("red", "green")
    export_color_model(path, activation="sigmoid", output_count=1, class_names=["cold", "warm"])
    assert [p.label for p in rwnn.predict_run(path, PIXELS)] == ["warm", "cold", "cold"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"images": PIXELS / 255}, "does not record how to decode"),
        ({"resize_rule": "Crop the center."}, "resize_rule='Crop the center.'"),
        ({"activation": None}, "does not return a probability"),
    ],
)
def test_export_with_unknown_inputs_or_outputs_is_refused(tmp_path, options, message):
    path = export_color_model(tmp_path / "model.keras", **options)
    with pytest.raises(ValueError, match=message):
        rwnn.predict_run(path, PIXELS)


def test_resize_rule_of_an_image_spec_is_followed(tmp_path):
    rule = ImageSpec(4, 4, 3).resize_rule
    path = export_color_model(tmp_path / "model.keras", images=PIXELS // 9, resize_rule=rule)
    assert [prediction.label for prediction in rwnn.predict_run(path, PIXELS)] == COLORS


def test_options_of_a_run_are_refused_for_an_export(keras_export, photos):
    with pytest.raises(ValueError, match="no test images"):
        rwnn.evaluate_run(keras_export)
    with pytest.raises(ValueError, match="model='ensemble' selects from a run"):
        rwnn.predict_run(keras_export, photos, model="ensemble")


@pytest.mark.tensorflow
def test_saved_model_directory_is_an_export(tmp_path):
    path = export_color_model(tmp_path / "model", "savedmodel")
    assert [prediction.label for prediction in rwnn.predict_run(path, PIXELS)] == COLORS


@pytest.mark.tensorflow
def test_onnx_and_litert_run_without_keras(photos, tmp_path):
    paths = [
        export_color_model(tmp_path / "model.onnx", "onnx"),
        export_color_model(tmp_path / "model.tflite", "litert"),
    ]
    pairs, mask = tmp_path / "pairs", np.uint8(255 * np.tri(8))
    pairs.mkdir()
    Image.fromarray(mask // 2 + 60).save(pairs / "a.png")
    Image.fromarray(mask).save(pairs / "a_mask.png")
    threshold = keras.layers.Conv2D(1, 1, activation="sigmoid")
    model = keras.Sequential([keras.Input((8, 8, 1)), threshold])
    threshold.set_weights([np.full((1, 1, 1, 1), 0.1), np.array([-12])])
    segmenter = tmp_path / "segmenter.onnx"
    rwnn.export_model(model, segmenter, "onnx", images=mask[None, ..., None])

    masks = tmp_path / "masks"
    output = tiny.run_python("-c", KERAS_FREE_SCRIPT, photos, pairs, masks, segmenter, *paths)
    np.testing.assert_array_equal(Image.open(masks / "a_mask.png"), mask)
    assert re.search(r"^F1\b.* 1\.0000$", output, re.M)
    assert output.count(f"{photos / 'blue' / '1.png'},red,0.9647") == 2
    assert output.count("Results on 4 images") == 2
