import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
from tiny_backbone import build_backbone, generate_images

import keras_rwnn as rwnn
from keras_rwnn.runs import classification, classification_inputs
from keras_rwnn.runs.chains import build_members

DATA = generate_images(60)
SETTINGS = {"length": 2, "nodes": 4, "filters": 4, "head_filters": 4, "learning_rate": 0.05}


def prepare_task(source, **options):
    messages = []
    task = classification.ClassificationTask(source, Path("unused"), messages.append, options)
    task.prepare(None)
    return task, " ".join(map(str, messages))


def compute_outputs(model, x):
    return keras.ops.convert_to_numpy(model(np.asarray(x[:], "float32")))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    return rwnn.train_run(DATA, directory, backbone=build_backbone(), verbose=0, **SETTINGS)


@pytest.mark.parametrize(
    ("side", "options", "expected_backbone", "expected_side"),
    [
        (65, {}, "mobilenet_v3", 224),
        (65, {"size": 80}, "mobilenet_v3", 80),
        (65, {"max_parameters": 5_000_000}, "mobilenet_v3", 224),
        (16, {"backbone": "mobilenet_v3"}, "mobilenet_v3", 224),
        (64, {}, "none", 64),
        (65, {"size": 32}, "none", 32),
        (65, {"backbone": "none"}, "none", 65),
        (65, {"preset": "paper", "filters": 2, "nodes": 4}, "none", 65),
        (65, {"max_parameters": 1_000_000, "filters": 2}, "none", 65),
        (65, {"learning_rate": 0.1}, "none", 65),
    ],
)
def test_photos_get_the_backbone_by_default(
    monkeypatch, side, options, expected_backbone, expected_side
):
    monkeypatch.setattr(classification_inputs, "load_backbone", lambda *source: build_backbone())
    task, messages = prepare_task(generate_images(10, side), length=1, **options)
    assert task.settings.backbone == expected_backbone
    assert task.settings.size == (expected_side, expected_side)
    assert ("Apache-2.0" in messages) == (expected_backbone != "none")
    assert (task.symbolic_chains[0][0].layers[1].name == "backbone") == (
        expected_backbone != "none"
    )


def test_a_run_stores_the_backbone_once_and_its_models_take_pixels(run):
    names = sorted(path.name for path in run.folder.glob("*.keras"))
    assert names == ["ensemble.keras", "head-1.keras", "head-2.keras"]
    images = run.test_images()
    labels, probabilities = run.test_probabilities()
    for member, expected, scores in zip(
        run.members(), probabilities, run.results["members"], strict=True
    ):
        np.testing.assert_allclose(compute_outputs(member, images.x), expected, atol=1e-4)
        assert (scores["parameters"], scores["accuracy"]) == (member.count_params(), 1)
    ensemble = keras.saving.load_model(run.folder / "ensemble.keras")
    np.testing.assert_array_equal(compute_outputs(ensemble, images.x).argmax(1), labels)


def test_a_run_is_extended_only_with_the_same_backbone(run, tmp_path):
    directory = shutil.copytree(run.folder, tmp_path / "run")
    options = {**SETTINGS, "epochs": run.results["epochs"] + 1, "verbose": 0}
    with pytest.raises(ValueError, match="has a custom backbone"):
        rwnn.train_run(DATA, directory, **options)
    other = build_backbone()
    other.set_weights([weight * 2 for weight in other.get_weights()])
    with pytest.raises(ValueError, match="pretrained weights"):
        rwnn.train_run(DATA, directory, backbone=other, **options)
    build_backbone().save(tmp_path / "backbone.keras")
    extended = rwnn.train_run(DATA, directory, backbone=tmp_path / "backbone.keras", **options)
    assert extended.history()[:-2] == run.history()
    assert extended.results["members"][0]["accuracy"] == 1


def test_init_keeps_the_weights_of_known_classes_and_excludes_seen_test_images(run, tmp_path):
    new_images, _ = generate_images(90, class_count=3, seed=1)
    images = np.concatenate([DATA[0], new_images[2::3]])
    labels = np.concatenate([DATA[1], np.full(30, 2)])
    task, _ = prepare_task((images, labels), init=run, seed=1, size=16)
    member = build_members(task.settings, task.data, 0, task.pretrained)[0]
    known = compute_outputs(member, images[:4]).astype(float)[:, :2]
    expected = compute_outputs(run.model(1), images[:4])
    np.testing.assert_allclose(known / known.sum(1, keepdims=True), expected, atol=1e-4)

    options = {"seed": 1, "learning_rate": 0.05, "verbose": 0}
    continued = rwnn.train_run((images, labels), tmp_path, init=run.folder, **options)
    assert continued.results["members"][0]["accuracy"] == 1
    assert not set(continued.split["test"]) & {*run.split["train"], *run.split["validation"]}
    assert not set(continued.split["validation"]) & set(run.split["train"])
    assert "initial run" in continued.manifest["notes"][-1]


def test_init_continues_a_run_from_scratch_on_images_of_another_shape(tiny_run):
    task, _ = prepare_task(generate_images(20), init=tiny_run)
    member = build_members(task.settings, task.data, 0, task.pretrained)[0]
    assert (member.input_shape[1:], member.output_shape[1:]) == ((8, 8, 1), (2,))
    expected = rwnn.Run(tiny_run).model(1).get_layer("stem_conv").kernel.numpy()
    np.testing.assert_array_equal(member.get_layer("stem_conv").kernel.numpy(), expected)


def test_init_rejects_other_architectures_and_unfinished_runs(run, tmp_path):
    with pytest.raises(ValueError, match="Remove filters=8"):
        prepare_task(DATA, init=run, filters=8)
    with pytest.raises(FileNotFoundError, match="not the directory of a finished run"):
        prepare_task(DATA, init=tmp_path)


@pytest.mark.parametrize("length", [1, 3])
def test_few_images_get_enough_steps_for_batch_normalization(length):
    task, _ = prepare_task(generate_images(24), backbone=build_backbone(), length=length)
    steps_per_epoch = len(task.data.train) // task.settings.batch_size
    assert 0.9 ** (length * task.settings.epochs * steps_per_epoch) < 1e-4


@pytest.mark.parametrize(
    ("is_emulated", "expected"), [(True, "float32"), (False, "mixed_bfloat16")]
)
def test_run_avoids_emulated_bfloat16(is_emulated, expected, monkeypatch):
    monkeypatch.setattr(classification, "is_bfloat16_emulated", lambda: is_emulated)
    task, messages = prepare_task(DATA, precision="mixed_bfloat16", **SETTINGS)
    assert task.settings.precision == expected
    assert ("uses float32" in messages) == is_emulated
