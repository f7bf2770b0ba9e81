import csv
import json
import re
import runpy
import shutil
from dataclasses import replace
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers
from PIL import Image
from sklearn.metrics import f1_score, log_loss

from keras_rwnn import evaluate_run, write_report
from keras_rwnn.analysis.segmentation_metrics import segmentation_scores
from keras_rwnn.data.eyes import synthetic_eyes
from keras_rwnn.progress import EpochStatus
from keras_rwnn.runs import iris_data
from keras_rwnn.runs.iris import IrisTask, build_parents, run_iris
from keras_rwnn.runs.iris_settings import IrisSettings
from keras_rwnn.runs.mask_files import segment_images
from keras_rwnn.runs.segmentation_scoring import list_score_warnings

main = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "spdnn_iris.py"))["main"]
QUICK = {"epochs": 5, "batch_size": 2, "learning_rate": 0.1, "low_quality": False}
EYES = synthetic_eyes(50, (12, 16))


def save_parent(path, *parts, shape=(None, None, 1)):
    keras.Sequential([keras.Input(shape), *parts]).save(path)
    return path


def create_conv(width, kernel=3, activation=None):
    return layers.Conv2D(width, kernel, padding="same", activation=activation)


def read_split_rows(run, part):
    names = json.loads((run / "run.json").read_text())["split"][part]
    return [int(Path(name).stem.split("_")[2]) for name in names]


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    directory = tmp_path_factory.mktemp("iris")
    (directory / "eyes").mkdir()
    for index, person in enumerate(EYES.people):
        for ending, pixels in (("", EYES.images[index]), ("m", EYES.masks[index] * 255)):
            Image.fromarray(pixels[..., 0]).save(
                directory / f"eyes/{person}_Left_{index}{ending}.png"
            )
    Image.new("L", (16, 12)).save(directory / "eyes/0_Right_99.png")
    keras.utils.set_random_seed(0)
    parents = [
        save_parent(
            directory / "a.keras", create_conv(16, 3, "relu"), create_conv(1, 3, "sigmoid")
        ),
        save_parent(
            directory / "b.keras",
            layers.Rescaling(1 / 64, -2),
            create_conv(16, 3, "relu"),
            create_conv(1),
        ),
    ]
    return {"data": directory / "eyes", "size": (12, 16), "parents": parents, **QUICK}


@pytest.fixture(scope="module")
def finished(settings):
    run, events = settings["data"].parent / "run", []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(IrisTask, "plot_figures", lambda *_: [])
        run_iris(out=run, progress=events.append, **settings)
    return run, [event for event in events if isinstance(event, str)]


@pytest.fixture
def no_figures(monkeypatch):
    """Drawing takes longer than these runs train. One test keeps it."""
    monkeypatch.setattr(IrisTask, "plot_figures", lambda *_: [])


def test_script_trains_on_synthetic_eyes_without_data(tmp_path, capsys):
    options = "--size 12x16 --parameters 2000 --epochs 1 --batch-size 70"
    main(["--out", str(tmp_path), *options.split()])
    results = json.loads((tmp_path / "results.json").read_text())
    assert list(results["models"]) == ["parent1", "parent2", "parent3", "spdnn"]
    assert all(len(means) == 13 for means in results["models"].values())
    assert (results["synthetic"], results["test_images"]) == (True, 80)
    assert "synthetic" in capsys.readouterr().out
    histograms = {f"histograms_{name}" for name in results["models"]}
    figures = {path.stem for path in (tmp_path / "figures").iterdir()}
    assert figures == {"graph", "losses", "comparison", "masks", *histograms}


def test_results_match_the_saved_models_on_held_out_people(finished):
    run, _ = finished
    test_rows = read_split_rows(run, "test")
    others = read_split_rows(run, "train") + read_split_rows(run, "validation")
    assert not {EYES.people[row] for row in test_rows} & {EYES.people[row] for row in others}
    results = json.loads((run / "results.json").read_text())["models"]
    assert results["spdnn"]["f1"] > 0.3
    for name, means in results.items():
        actual = keras.saving.load_model(run / f"{name}.keras")(EYES.images[test_rows]) > 0.5
        pairs = zip(EYES.masks[test_rows], np.array(actual), strict=True)
        assert means["f1"] == pytest.approx(
            np.mean([f1_score(a.ravel(), b.ravel()) for a, b in pairs])
        )


def test_evaluate_and_report_use_the_runs_own_data(finished, settings, tmp_path):
    run = shutil.copytree(finished[0], tmp_path / "run")
    (run / "report.html").unlink()
    expected = json.loads((run / "results.json").read_text())
    assert evaluate_run(run, verbose=0)["models"] == expected["models"]
    test_names = json.loads((run / "run.json").read_text())["split"]["test"]
    page = write_report(run).read_text()
    assert any(name in page for name in test_names)
    (run / "split.npz").unlink()  # As up to 0.4.0.
    results = evaluate_run(run, settings["data"], verbose=0)
    assert results["models"] == expected["models"]
    assert results["left_out"] == {"trained_on": len(EYES) - len(test_names)}


def test_each_saved_model_is_from_its_best_validation_epoch(finished):
    run, _ = finished
    rows = read_split_rows(run, "validation")
    history = list(csv.DictReader((run / "history.csv").read_text().splitlines()))
    for name in ("parent1", "parent2", "spdnn"):
        predicted = np.array(keras.saving.load_model(run / f"{name}.keras")(EYES.images[rows]))
        best = min(float(row["val_loss"]) for row in history if row["model"] == name)
        assert log_loss(EYES.masks[rows].ravel(), predicted.ravel()) == pytest.approx(best, 1e-3)


def test_run_reports_its_split_skipped_files_and_added_layers(finished):
    messages = "\n".join(finished[1])
    assert "Split by person" in messages
    assert "Left out 0_Right_99.png: it has no mask" in messages
    assert "a.keras does not scale its input" in messages
    assert "b.keras does not scale" not in messages
    assert "b.keras ends in no activation" in messages
    assert re.search(r"member 2 is parent2 \(.*b\.keras\); member 3 is spdnn\.", messages)


def test_networks_at_chance_are_listed_below_the_table(finished):
    masks = EYES.masks[:4] * np.uint8([0, 1, 1, 1]).reshape(4, 1, 1, 1)
    actual = {"blank": masks * 0, "good": masks, "full": masks * 0 + 1}
    scores = {name: segmentation_scores(masks, predicted) for name, predicted in actual.items()}
    results = json.loads((finished[0] / "results.json").read_text())
    assert "spdnn" not in "".join(results.pop("warnings"))
    table = IrisTask.format_results(results | {"warnings": []})
    warnings = list_score_warnings(masks.any(axis=(1, 2, 3)), scores)
    warned = IrisTask.format_results(results | {"warnings": warnings})
    assert warned.startswith(f"{table}\nNo better than a blank mask: blank, full.")
    assert warnings[1].startswith("1 of 4 test masks are empty")
    assert "No test mask shows an object" in list_score_warnings(np.zeros(4, bool), scores)[0]


def test_segmentation_reports_the_empty_mask_count(finished, tmp_path, monkeypatch):
    bright = keras.Sequential([keras.Input((4, 4, 1)), layers.Rescaling(1 / 255)])
    monkeypatch.setattr(IrisTask, "load_model", lambda *_: bright)
    for shade in (0, 255):
        Image.new("L", (4, 4), shade).save(tmp_path / f"{shade}.png")
    events = []
    segment_images(finished[0], tmp_path, tmp_path / "masks", progress=events.append)
    assert f"No iris was found in 1 of 2 images, such as {tmp_path / '0.png'}." in events


@pytest.mark.usefixtures("no_figures")
def test_interrupted_and_extended_run_equals_an_uninterrupted_one(settings, finished, tmp_path):
    def raise_interrupt(event):
        if isinstance(event, EpochStatus) and event.member == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_iris(out=tmp_path, progress=raise_interrupt, **settings | {"epochs": 3})
    with pytest.raises(FileNotFoundError, match="has not finished"):
        segment_images(tmp_path, settings["data"])
    run_iris(out=tmp_path, **settings | {"epochs": 3})
    run_iris(out=tmp_path, **settings)
    for table in ("history.csv", "scores.csv"):
        assert (tmp_path / table).read_text() == (finished[0] / table).read_text()


@pytest.mark.usefixtures("no_figures")
def test_no_file_name_becomes_a_formula_or_stops_the_results(settings, tmp_path, monkeypatch):
    renamed = replace(EYES, names=[f"=1+{row}\udcff" for row in range(len(EYES))])
    monkeypatch.setattr(iris_data, "load_pairs", lambda *_, **__: renamed)
    run_iris(out=tmp_path, verbose=0, **settings | {"epochs": 1, "batch_size": 50})
    rows = csv.DictReader((tmp_path / "scores.csv").read_text("utf-8").splitlines())
    assert {row["image"][:4] for row in rows} == {"'=1+"}


def test_one_side_is_a_square_and_one_path_is_one_parent():
    assert IrisSettings(size=24).scale.size == (24, 24)
    with pytest.raises(ValueError, match=r"at least 2 parents, but received only a\.keras"):
        IrisSettings(parents="a.keras")


def test_other_settings_data_and_directories_are_rejected(settings, finished, tmp_path):
    run, _ = finished
    before = {path: path.read_bytes() for path in run.glob("*.*") if path.name != ".lock"}
    with pytest.raises(ValueError, match="seed was 0 and is now 1"):
        run_iris(out=run, **settings | {"seed": 1})
    fewer = shutil.copytree(settings["data"], tmp_path / "eyes")
    (fewer / "0_Left_0.png").unlink()
    with pytest.raises(ValueError, match="count was 50 and is now 49"):
        run_iris(out=run, **settings | {"data": fewer})
    with pytest.raises(FileExistsError, match="not part of"):
        run_iris(out=fewer, **settings)
    assert {path: path.read_bytes() for path in before} == before


def test_new_images_get_masks_of_their_own_size_and_nothing_is_overwritten(finished, tmp_path):
    run, _ = finished
    (tmp_path / "new/day").mkdir(parents=True)
    Image.fromarray(EYES.images[0, ..., 0]).save(tmp_path / "new/small.png")
    Image.new("RGB", (50, 30)).save(tmp_path / "new/day/large.jpg")
    (tmp_path / "new/broken.png").touch()
    main(["--out", str(run), "--segment", str(tmp_path / "new"), "--to", str(tmp_path / "masks")])

    with Image.open(tmp_path / "masks/day/large_mask.png") as large:
        assert large.size == (50, 30)
    expected = np.array(keras.saving.load_model(run / "spdnn.keras")(EYES.images[:1]))[0, ..., 0]
    small = tmp_path / "masks/small_mask.png"
    np.testing.assert_array_equal(Image.open(small), (expected > 0.5) * 255)
    small.write_bytes(b"corrected by hand")
    with pytest.raises(FileExistsError, match=r"small_mask\.png exists"):
        segment_images(run, tmp_path / "new", tmp_path / "masks")


@pytest.mark.parametrize(
    ("parts", "shape", "message"),
    [
        (lambda: [create_conv(1)], (8, 8, 1), r"\(8, 8, 1\), but this run's are \(12, 16, 1\)"),
        (lambda: [create_conv(2)], (12, 16, 1), r"returns \(None, 12, 16, 2\)"),
        (lambda: [create_conv(1, 3, "tanh")], (12, 16, 1), "ends in tanh"),
        (lambda: [layers.Lambda(lambda x: x)], (12, 16, 1), "Python code in a Lambda"),
        (lambda: [layers.Dense(1)], (5,), "must take one input of"),
    ],
)
def test_a_parent_that_cannot_segment_is_refused(settings, tmp_path, parts, shape, message):
    parents = [settings["parents"][0], save_parent(tmp_path / "c.keras", *parts(), shape=shape)]
    with pytest.raises(ValueError, match=message):
        build_parents(IrisSettings(size=(12, 16), parents=parents), print)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--size 96by128", "96by128"),
        ("--epochs 0", "epochs must be"),
        ("--parents a.keras", "at least 2 parents"),
        ("--parents a.keras b.keras", "a.keras does not exist"),
        ("--mask-class 2", "none was given"),
        ("--to masks", "without --segment"),
        ("nowhere", "nowhere is not a"),
    ],
)
def test_bad_input_exits_2_and_writes_nothing(tmp_path, capsys, arguments, message):
    with pytest.raises(SystemExit) as stop:
        main(["--out", str(tmp_path / "run"), *arguments.split()])
    assert stop.value.code == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_run_of_an_earlier_release_keeps_its_files_and_split(settings, finished, tmp_path):
    manifest = json.loads((finished[0] / "run.json").read_text())
    manifest["split"] |= {"train": manifest["split"]["test"], "test": manifest["split"]["train"]}
    del manifest["first_release"], manifest["pixel_conversion"], manifest["mask_conversion"]
    data = shutil.copytree(settings["data"], tmp_path / "eyes")
    shutil.copy(data / "0_Left_0m.png", data / "0_Right_99m.png")
    messages = []
    pairs, split = iris_data.read_iris_data(
        IrisSettings(**settings | {"data": data}), (12, 16, 1), manifest, messages.append
    )
    assert (len(pairs), pairs.pixel_conversion.per_source) == (50, True)
    assert [pairs.names[row] for row in split.test] == manifest["split"]["test"]
    assert all(any(text in m for m in messages) for text in ("The masks are", "Share of pixels"))
