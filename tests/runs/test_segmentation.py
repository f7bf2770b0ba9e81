import csv
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers
from PIL import Image
from sklearn.metrics import f1_score

import keras_rwnn as rwnn
from keras_rwnn.progress import EpochStatus
from keras_rwnn.runs.mask_files import load_export_segmenter
from keras_rwnn.runs.segmentation import SegmentationTask
from keras_rwnn.runs.segmentation_scoring import evaluate_export
from keras_rwnn.runs.semi_parallel import SemiParallelTask

COLORS = np.array([[30, 30, 30], [220, 40, 40], [40, 220, 40]])


def write_pairs(directory, count, values=(0, 1, 2), ignored=255, seed=0, is_gray=False):
    """Write noisy images of different sizes, with a thin red line and a green rectangle."""
    rng = np.random.default_rng(seed)
    for name in ("images", "masks"):
        (directory / name).mkdir(parents=True)
    for index in range(count):
        classes = np.zeros((24 + 8 * (index % 2), 32), int)
        top, left = rng.integers(16, size=2)
        classes[top : top + 8, left : left + 12] = len(values) - 1
        classes[:, rng.integers(32)] = 1
        pixels = np.uint8(COLORS[classes] + rng.integers(-30, 30, (*classes.shape, 3)))
        Image.fromarray(pixels).convert("L" if is_gray else "RGB").save(
            directory / f"images/{index}.png"
        )
        mask = np.uint8(values)[classes]
        if ignored is not None:
            mask[0] = ignored
        Image.fromarray(mask).save(directory / f"masks/{index}.png")
    return directory


def prepare_task(directory, **options):
    """Return a task with its data and settings, but without networks."""
    task = SegmentationTask(directory, directory / "run", lambda _: None, options)
    task.build_models = lambda: None
    task.prepare(None)
    return task


@pytest.fixture(scope="module", autouse=True)
def no_figures():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SemiParallelTask, "plot_figures", lambda *_: [])
        yield


@pytest.fixture(scope="module")
def arguments(tmp_path_factory):
    directory = tmp_path_factory.mktemp("segment")
    write_pairs(directory / "data/train", 12)
    write_pairs(directory / "data/test", 3, seed=1)
    parents = [directory / "a.keras", directory / "b.keras"]
    for path, kernel in zip(parents, (1, 3), strict=True):
        stack = [layers.Conv2D(12, 1, activation="relu"), layers.Conv2D(3, kernel, padding="same")]
        keras.Sequential([keras.Input((None, None, 3)), *stack]).save(path)
    options = {"epochs": 2, "steps_per_epoch": 30, "batch_size": 4, "learning_rate": 0.3}
    return {"data": directory / "data", "task": "segment", "parents": parents, **options}


@pytest.fixture(scope="module")
def run(arguments):
    out = arguments["data"].parent / "run"
    return rwnn.train_run(out=out, train_parents=False, verbose=0, **arguments)


def test_scores_are_those_of_the_saved_model_on_the_sources_test_masks(run, arguments):
    names = run.manifest["split"]["test"]
    assert names == [f"test/images/{index}.png" for index in range(3)]
    model, expected = keras.saving.load_model(run.folder / "spdnn.keras"), []
    for name in names:
        mask = np.array(Image.open(arguments["data"] / name.replace("images", "masks")))
        pixels = np.array(Image.open(arguments["data"] / name), np.float32)
        predicted = np.array(model(pixels[None]))[0].argmax(-1)
        expected.append(f1_score(mask[1:].ravel(), predicted[1:].ravel(), average="macro"))
    assert list(run.results["models"]) == ["spdnn"]
    assert run.results["models"]["spdnn"]["f1"] == pytest.approx(np.mean(expected))
    assert np.mean(expected) > 0.9
    rows = csv.DictReader((run.folder / "scores.csv").read_text().splitlines())
    assert [float(row["f1"]) for row in rows] == pytest.approx(expected, 1e-5)
    page = (run.folder / "report.html").read_text()
    assert names[0] in page
    assert str(arguments["data"]) not in page


def test_interrupted_run_resumes_exactly_and_rejects_other_settings(run, arguments, tmp_path):
    def raise_interrupt(event):
        if isinstance(event, EpochStatus) and event.epoch == 2:
            raise KeyboardInterrupt

    arguments = {**arguments, "out": tmp_path, "train_parents": False}
    with pytest.raises(KeyboardInterrupt):
        rwnn.train_run(progress=raise_interrupt, **arguments)
    with pytest.raises(ValueError, match=r"scale was 1\.0 and is now 0\.5"):
        rwnn.train_run(verbose=0, scale=0.5, **arguments)
    del arguments["epochs"], arguments["batch_size"]  # The run has stored them.
    assert rwnn.train_run(verbose=0, **arguments).results == run.results


def test_evaluate_repeats_the_results_and_excludes_training_images(run, arguments, tmp_path):
    assert rwnn.evaluate_run(run, verbose=0)["models"] == run.results["models"]
    write_pairs(tmp_path, 2, seed=2)
    for part in ("images", "masks"):
        shutil.copy(arguments["data"] / f"train/{part}/0.png", tmp_path / f"{part}/copy.png")
    results = rwnn.evaluate_run(run, tmp_path, verbose=0)
    assert (results["test_images"], results["left_out"]) == (2, {"trained_on": 1})
    assert "F1 of 2" in run.task.format_results(results, detailed=True)
    with pytest.raises(ValueError, match="leaves nothing to evaluate"):
        rwnn.evaluate_run(run, arguments["data"] / "train", verbose=0)


def test_export_scores_as_the_run_does(run, arguments, tmp_path):
    path = rwnn.export_run(run, tmp_path / "model.keras", format="keras").path
    segmenter, metadata = load_export_segmenter(path), rwnn.read_metadata(path)
    results = evaluate_export(segmenter, metadata, arguments["data"], {}, lambda _: None)
    assert results["models"]["export"] == pytest.approx(run.results["models"]["spdnn"])


def test_dry_run_stores_nothing_and_counts_every_network(arguments, tmp_path):
    estimate = rwnn.estimate_run(out=tmp_path / "run", verbose=0, **arguments)
    assert estimate.parameters[:2] == [3 * 12 + 12 + 12 * 3 * k**2 + 3 for k in (1, 3)]
    assert (len(estimate.multiply_adds), estimate.settings.epochs) == (3, 2)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("values", "ignored", "options", "expected"),
    [
        ((0, 255), None, {}, {0: 0, 255: 1}),
        ((0, 1, 2), 255, {}, {0: 0, 1: 1, 2: 2, 255: 255}),
        ((0, 1), 255, {}, {0: 0, 1: 1, 255: 255}),
        ((0, 128, 255), None, {}, {0: 0, 128: 1, 255: 2}),
        ((0, 1), 255, {"ignore": "none"}, {0: 0, 1: 1, 255: 2}),
        ((0, 255), 128, {"ignore": "128"}, {0: 0, 128: 255, 255: 1}),
        ((0, 1, 2), 255, {"mask_class": 2}, {0: 0, 1: 0, 2: 1, 255: 255}),
        ((3, 7, 9), None, {"mask_class": "all"}, {3: 0, 7: 1, 9: 2}),
    ],
)
def test_mask_values_become_consecutive_classes(tmp_path, values, ignored, options, expected):
    task = prepare_task(write_pairs(tmp_path, 5, values, ignored), **options)
    stored = np.array(Image.open(tmp_path / "masks/0.png"))
    np.testing.assert_array_equal(task.data.read_mask(0), np.vectorize(expected.get)(stored))
    assert len(task.class_names) == len(set(expected.values()) - {255})


@pytest.mark.parametrize(("is_gray", "expected"), [(True, 1), (False, 3)])
def test_channels_follow_from_the_images(tmp_path, is_gray, expected):
    assert prepare_task(write_pairs(tmp_path, 5, is_gray=is_gray)).resolved.channels == expected


def test_numbered_objects_are_not_taken_for_classes(tmp_path):
    write_pairs(tmp_path, 6)
    for index, path in enumerate(sorted(tmp_path.glob("masks/*"))):
        mask = np.zeros_like(np.array(Image.open(path)))
        mask[:, : 4 * index] = np.arange(4 * index) // 4 + 1
        Image.fromarray(mask).save(path)
    with pytest.raises(ValueError, match="classes or the numbers of objects"):
        prepare_task(tmp_path)
    assert len(prepare_task(tmp_path, mask_class="any").class_names) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 32, "scale": 0.5}, "conflicts with scale"),
        ({"patch_size": 40}, "multiple of 16"),
        ({"scale": 0}, "scale must be"),
        ({"ignore": "#ff00ff"}, "No mask has the value ignore"),
        ({"nodes": 3}, "no option nodes"),
        ({"data": (np.zeros((4, 8, 8)),) * 2}, "reads a directory"),
    ],
)
def test_bad_settings_are_rejected_before_anything_is_written(
    arguments, tmp_path, options, message
):
    with pytest.raises(ValueError, match=message):
        rwnn.train_run(out=tmp_path / "run", verbose=0, **arguments | options)
    assert not Path(tmp_path, "run").exists()
