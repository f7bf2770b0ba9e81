"""The files of every format version must keep opening. Never regenerate an archive; add one."""

import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tiny
from PIL import Image

import keras_rwnn as rwnn
from keras_rwnn.storage.documents import read_document

STORED = Path(__file__).with_name("stored")


@pytest.fixture(params=sorted(path.name for path in STORED.glob("version-*.zip")))
def stored(request, tmp_path):
    """A run, a chain and a merged model, all written on TensorFlow, with what they predicted."""
    shutil.unpack_archive(STORED / request.param, tmp_path)
    return tmp_path


def test_stored_models_predict_what_they_did(stored):
    expected = json.loads((stored / "expected.json").read_text())
    run, x = rwnn.Run(stored / "run"), np.array(expected["images"], "float32")
    models = {
        "smallest": run.model(),
        "ensemble": run.model("ensemble"),
        "chain": rwnn.load_chain(stored / "chain")[-1],
        "merged": keras.saving.load_model(stored / "merged.keras"),
    }
    for name, model in models.items():
        np.testing.assert_allclose(tiny.compute_outputs(model, x), expected[name], atol=1e-4)
    reevaluated = rwnn.evaluate_run(run, verbose=0)
    assert reevaluated["ensemble"] == pytest.approx(run.results["ensemble"], abs=0.01)


@pytest.mark.tensorflow
def test_a_stored_run_can_be_extended(stored):
    settings = json.loads((stored / "expected.json").read_text())["settings"]
    before = rwnn.Run(stored / "run").history()
    run = rwnn.train_run("digits", stored / "run", verbose=0, **{**settings, "epochs": 2})
    assert run.history()[: len(before)] == before
    assert len(run.history()) == 2 * len(before)


@pytest.mark.parametrize(("side", "stride"), [(31, 1), (32, 2), (128, 2), (129, 4)])
def test_migration_fills_in_the_values_that_version_2_derived(tmp_path, side, stride):
    shutil.unpack_archive(STORED / "version-2.zip", tmp_path)
    path = tmp_path / "run" / "run.json"
    manifest = json.loads(path.read_text())
    manifest["form"] |= {"height": side, "width": 200}
    manifest["settings"] |= {"stem_stride": None, "filters": 5, "factor": 3, "stages": 2}
    manifest["settings"] |= {"head_filters": None}
    path.write_text(json.dumps(manifest))
    settings = read_document(path, "run")["settings"]
    assert (settings["stem_stride"], settings["head_filters"]) == (stride, 90)
    assert settings["size"] == [side, 200]


@pytest.mark.tensorflow
@pytest.mark.parametrize("archive", sorted(path.name for path in STORED.glob("iris-*.zip")))
def test_stored_iris_runs_open_and_resume(archive, tmp_path, monkeypatch):
    shutil.unpack_archive(STORED / archive, tmp_path)
    monkeypatch.setattr("keras_rwnn.runs.iris.IrisTask.plot_figures", lambda *_: [])
    parents = [tmp_path / "a.keras", tmp_path / "b.keras"]
    settings = {"parents": parents, "epochs": 1, "batch_size": 140, "verbose": 0}
    finished = rwnn.Run(tmp_path / "finished")
    assert rwnn.run_iris(None, finished.folder, **settings) == finished.results
    assert (finished.folder / "report.html").exists()
    for name, scores in rwnn.evaluate_run(finished, verbose=0)["models"].items():
        assert scores == pytest.approx(finished.results["models"][name], abs=1e-3)
    rwnn.run_iris(None, tmp_path / "interrupted", **settings)
    resumed = rwnn.Run(tmp_path / "interrupted")
    np.testing.assert_allclose(
        tiny.flatten_weights([resumed.model()]), tiny.flatten_weights([finished.model()]), atol=1e-5
    )


@pytest.mark.tensorflow
def test_trials_of_version_2_are_reused(tmp_path):
    shutil.unpack_archive(STORED / "reproduction-version-2.zip", tmp_path)
    architecture = {"nodes": 3, "stages": 1, "length": 2, "filters": 2, "factor": 2}
    training = {"limit": 100, "epochs": 1, "recipe": "paper", "batch_size": 100, "seeds": 1}
    options = {
        "scale": "paper",
        "head_filters": 8,
        "dry_run": True,
        "verbose": 0,
        **architecture,
        **training,
    }
    cost = rwnn.reproduce("table1", "digits", tmp_path, **options).cost
    assert (cost.runs, cost.runs_left) == (5, 0)
    assert (
        rwnn.reproduce("table1", "digits", tmp_path, stem_stride=2, **options).cost.runs_left == 5
    )


@pytest.fixture
def stored_photos(tmp_path):
    """Runs of 0.3.0 with `family="ba"`, on photos that this release reads and splits differently.

    The photos have near-duplicates, white shapes on transparency, and split directories inside
    their class directories.
    """
    shutil.unpack_archive(STORED / "photos-version-2.zip", tmp_path)
    return tmp_path, json.loads((tmp_path / "expected.json").read_text())


@pytest.mark.tensorflow
@pytest.mark.parametrize(("name", "has_new_file"), [("interrupted", False), ("finished", True)])
def test_stored_run_keeps_its_split_pixels_and_graphs(stored_photos, name, has_new_file):
    directory, expected = stored_photos
    if has_new_file:  # 0.3.0 overlooked images without an extension.
        Image.new("RGB", (24, 24), "red").save(directory / "photos/a/train/overlooked", "PNG")
    run = rwnn.train_run(directory / "photos", directory / name, epochs=2, **expected["settings"])
    assert run.split["test"].tolist() == expected["test"]
    assert [row["loss"] for row in run.history()] == pytest.approx(expected["losses"], abs=1e-4)
    assert rwnn.evaluate_run(run, verbose=0)["members"] == run.results["members"]


def test_stored_run_refuses_changed_labels(stored_photos):
    directory, expected = stored_photos
    (directory / "photos/a/train/1-0.png").rename(directory / "photos/b/train/moved.png")
    with pytest.raises(ValueError, match="fingerprint was"):
        rwnn.train_run(directory / "photos", directory / "finished", **expected["settings"])


@pytest.mark.tensorflow
@pytest.mark.parametrize("name", ["backbone", "segment"])
def test_stored_backbone_and_segmentation_runs_open_and_extend(name, tmp_path, monkeypatch):
    shutil.unpack_archive(STORED / "tasks-version-3.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    expected, run = json.loads(Path("expected.json").read_text())[name], rwnn.Run(name)
    outputs = tiny.compute_outputs(run.model(), np.array(expected["images"], "float32"))
    np.testing.assert_allclose(outputs, expected["outputs"], atol=1e-4)
    history_path = run.folder / "history.csv"
    _, *stored_rows = history_path.read_text().splitlines()
    rwnn.train_run(f"{name}-data", name, epochs=2, verbose=0, **expected["settings"])
    _, *rows = history_path.read_text().splitlines()
    assert set(stored_rows) < set(rows)
    assert len(rows) == 2 * len(stored_rows)
