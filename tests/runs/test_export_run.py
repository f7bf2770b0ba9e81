import json
import shutil

import keras
import numpy as np
import pytest
from PIL import Image

from keras_rwnn import (
    Run,
    evaluate_run,
    export_run,
    iris_parents,
    merge_models,
)
from keras_rwnn.data.eyes import synthetic_eyes
from keras_rwnn.data.loading import load_labeled
from keras_rwnn.export.api import export_model
from keras_rwnn.export.metadata import find_seen_images, read_metadata
from keras_rwnn.export.runtimes import load_export
from keras_rwnn.runs.datasets import SPLIT_NAMES
from keras_rwnn.storage.documents import write_document

EYES = synthetic_eyes(12, (12, 16))


@pytest.fixture
def calls(monkeypatch):
    recorded_options = []

    def record_export(*args, **options):
        recorded_options.append(options)
        return export_model(*args, **options)

    monkeypatch.setattr("keras_rwnn.runs.run.export_model", record_export)
    return recorded_options


@pytest.fixture
def run_without_data(tiny_run, tmp_path):
    directory = shutil.copytree(tiny_run, tmp_path / "run")
    manifest = json.loads((directory / "run.json").read_text())
    (directory / "run.json").write_text(json.dumps(manifest | {"source": str(tmp_path / "moved")}))
    return directory


@pytest.fixture(scope="module")
def iris_run(tmp_path_factory):
    """An untrained merged network in an iris run's directory, beside its images."""
    directory = tmp_path_factory.mktemp("iris")
    names = [f"{index}.png" for index in range(len(EYES))]
    for name, pixels in zip(names, EYES.images, strict=True):
        Image.fromarray(pixels[..., 0]).save(directory / name)
    standardization = keras.layers.GroupNormalization(1, center=False, scale=False)
    merged = merge_models(iris_parents((12, 16, 1), 6_000, preprocessing=standardization)[1:], None)
    merged.save(directory / "spdnn.keras")
    manifest = {"data": {"synthetic": False}, "split": {"train": names[:8], "test": names[8:]}}
    write_document(
        directory / "run.json",
        "run",
        {"task": "iris", "class_names": ["background", "iris"], **manifest},
    )
    write_document(directory / "results.json", "set of results", {"models": {"spdnn": {}}})
    return directory


@pytest.mark.parametrize("model", ["smallest", "ensemble"])
def test_export_takes_raw_pixels_and_scores_as_the_run_did(tiny_run, tmp_path, model):
    run, path = Run(tiny_run), tmp_path / "digits.keras"
    result = export_run(tiny_run, path, format="keras", model=model, check_images=10_000)
    _, probabilities = run.test_probabilities()
    product = probabilities.prod(0) ** (1 / run.results["ensemble_temperature"])
    expected = probabilities[0] if model == "smallest" else product
    actual = load_export(path)(run.test_images().x)
    np.testing.assert_allclose(actual, expected / expected.sum(-1, keepdims=True), atol=1e-4)
    scores = run.results["members"][0] if model == "smallest" else None
    assert result.accuracy == (scores["accuracy"] if scores else run.results["ensemble"]["product"])
    assert read_metadata(path)["class_names"] == list("0123456789")
    assert "8 high by 8 wide" in read_metadata(path)["resize_rule"]


@pytest.mark.tensorflow
def test_int8_is_calibrated_on_training_images_only(tiny_run, tmp_path, calls):
    result = export_run(tiny_run, tmp_path / "m.tflite", format="litert", int8=True)
    held_out = {image.tobytes() for image in Run(tiny_run).test_images().x}
    assert len(calls[0]["calibration"]) > 100
    assert held_out.isdisjoint(image.tobytes() for image in calls[0]["calibration"])
    assert result.int8
    assert result.difference < 0.05


def test_float_export_works_when_the_data_has_moved(run_without_data, tmp_path):
    result = export_run(run_without_data, tmp_path / "m.keras", format="keras")
    assert "random images" in str(result)
    assert result.accuracy is None


@pytest.mark.tensorflow
def test_int8_without_the_data_is_rejected(run_without_data, iris_run, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"calibrated on training images.*moved"):
        export_run(run_without_data, tmp_path / "m.tflite", format="litert", int8=True)
    with pytest.raises(ValueError, match="Pass the training directory"):
        export_run(iris_run, tmp_path / "m.tflite", format="litert", int8=True)


def test_a_runs_own_models_are_never_overwritten(run_without_data):
    with pytest.raises(FileExistsError):
        export_run(run_without_data, run_without_data / "ensemble.keras", format="keras")


@pytest.mark.tensorflow
@pytest.mark.parametrize("int8", [False, True], ids=["onnx", "int8"])
def test_iris_run_exports_its_merged_network(iris_run, tmp_path, calls, int8):
    if int8:
        result = export_run(
            iris_run, tmp_path / "m.tflite", format="litert", int8=True, data=iris_run
        )
        np.testing.assert_array_equal(calls[0]["calibration"], EYES.images[:8])
    else:
        result = export_run(iris_run, tmp_path / "m.onnx", format="onnx")
    expected = keras.saving.load_model(iris_run / "spdnn.keras")(EYES.images)
    actual = load_export(result.path)(EYES.images)
    np.testing.assert_allclose(actual, expected, atol=0.02 if int8 else 1e-4)


def test_unknown_model_or_directory_is_rejected(iris_run, tmp_path):
    with pytest.raises(ValueError, match="one of spdnn; received 'ensemble'"):
        export_run(iris_run, tmp_path / "m.keras", format="keras", model="ensemble")
    with pytest.raises(FileNotFoundError, match="not a saved run"):
        export_run(tmp_path, tmp_path / "m.keras", format="keras")


def test_corrupt_manifest_is_reported(run_without_data, tmp_path):
    (run_without_data / "run.json").write_text("{")
    with pytest.raises(ValueError, match=r"run\.json is truncated"):
        export_run(run_without_data, tmp_path / "m.keras", format="keras")


def test_export_recognizes_the_data_set_of_its_run_but_no_single_image(tiny_run, tmp_path):
    run, path = Run(tiny_run), tmp_path / "m.keras"
    export_run(run, path, format="keras", check_images=1)
    digits = load_labeled("digits", run.form)[0]
    used = digits.subset(
        np.isin(digits.digests, np.concatenate([run.split[n] for n in SPLIT_NAMES]))
    )
    results = evaluate_run(path, (used.x, used.y), verbose=0)
    assert results["images"] == len(run.split["test"])
    assert results["members"][0]["accuracy"] == run.results["members"][0]["accuracy"]
    metadata = read_metadata(path)
    assert metadata["task"] == "classify"
    seen_digests = np.concatenate([run.split["validation"], run.split["train"]])
    assert find_seen_images(metadata, seen_digests).all()
    assert find_seen_images(metadata, seen_digests[1:]) is None
