import json
import shutil
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
import tiny

import keras_rwnn as rwnn
from keras_rwnn.runs.chains import build_compiled_chain, get_fit_arguments
from keras_rwnn.runs.classification import ClassificationTask
from keras_rwnn.runs.settings import PRESETS, ResolvedSettings, Settings
from keras_rwnn.storage.migrations import ADDED_SETTINGS


def prepare_task(source="digits", **settings):
    task = ClassificationTask(source, Path("unused"), lambda event: None, settings)
    task.prepare(None)
    return task


@pytest.fixture
def run_copy(tiny_run, tmp_path):
    return shutil.copytree(tiny_run, tmp_path / "run")


def test_results_match_the_saved_models_on_held_out_images(tiny_run):
    run, data = rwnn.Run(tiny_run), rwnn.load_images("digits", limit=200)
    results = json.loads((tiny_run / "results.json").read_text())
    assert results["split"] == "test"
    assert not set(run.split["test"]) & {*data.train.digests, *data.validation.digests}
    assert set(results["ensemble"]) == {"product", "sum", "vote", "stack"}

    def compute_accuracy(model):
        return np.mean(
            tiny.compute_outputs(model, np.asarray(data.test.x)).argmax(1) == data.test.y
        )

    for model, member in zip(run.members(), results["members"], strict=True):
        assert (member["accuracy"], member["parameters"]) == (
            compute_accuracy(model),
            model.count_params(),
        )
    assert results["ensemble"]["product"] == compute_accuracy(run.model("ensemble"))
    turns = [(row["member"], row["epoch"], row["source"]) for row in run.history()]
    assert turns == [(1, 1, None), (2, 1, 1), (1, 2, 2), (2, 2, 1)]
    assert (tiny_run / "report.html").exists()


def test_finished_run_is_unchanged_until_more_epochs_extend_it(run_copy, tiny_settings):
    (run_copy / "report.html").unlink()
    messages, modified_time = [], (run_copy / "member-1.keras").stat().st_mtime_ns
    before = rwnn.train_run("digits", run_copy, progress=messages.append, **tiny_settings).history()
    assert "is finished" in messages[-1]
    assert (run_copy / "report.html").exists()
    assert (run_copy / "member-1.keras").stat().st_mtime_ns == modified_time

    after = rwnn.train_run(
        "digits", run_copy, verbose=0, **{**tiny_settings, "epochs": 3}
    ).history()
    assert after[:4] == before
    assert [row["epoch"] for row in after[4:]] == [3, 3]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"filters": 5}, "filters was 4 and is now 5"),
        ({"limit": 300}, "limit was 200.*training images was 200"),
        ({"epochs": 1}, "finished 2 epochs"),
    ],
)
def test_other_settings_are_refused_and_change_nothing(run_copy, tiny_settings, change, message):
    before = (run_copy / "run.json").read_text()
    with pytest.raises(ValueError, match=message):
        rwnn.train_run("digits", run_copy, verbose=0, **{**tiny_settings, **change})
    assert (run_copy / "run.json").read_text() == before


def test_run_without_checkpoint_cannot_be_extended(run_copy, tiny_settings):
    shutil.rmtree(run_copy / "checkpoint")
    with pytest.raises(FileNotFoundError, match="cannot be extended"):
        rwnn.train_run("digits", run_copy, verbose=0, **{**tiny_settings, "epochs": 3})


def test_the_paper_preset_is_the_papers_model_and_recipe():
    task = prepare_task(preset="paper", size=32, limit=50)
    arguments = get_fit_arguments(task.settings, task.data.train, task.data.validation)
    (decay,) = arguments["callbacks"](0)
    assert (arguments["epochs"], arguments["batch_size"], arguments["method"].interval) == (
        60,
        100,
        5,
    )
    assert (task.settings.learning_rate, decay.every, decay.factor) == (0.1, 20, 0.1)
    assert arguments["augment"] == rwnn.Augment(flip=False)  # These are digits.
    assert [round(member.count_params() / 1e6, -1) for member in task.symbolic_chains[0]][-1] == 70


@pytest.mark.parametrize("size", [5, 28, (50, 70), 224])
def test_quick_preset_adapts_to_the_image_size(size):
    model = prepare_task(size=size, limit=20, length=1, backbone="none").symbolic_chains[0][0]
    assert 3 <= model.get_layer("pool").input.shape[1] <= 6


@pytest.mark.parametrize(("size", "stages"), [(28, 5), (32, 3), (40, 6)])
def test_quick_preset_lowers_the_stem_stride_for_more_stages(size, stages):
    settings = prepare_task(size=size, stages=stages, limit=20, length=1, nodes=1).settings
    assert settings.stem_stride == 1
    assert settings.filters <= 24


@pytest.mark.parametrize(
    ("overrides", "decay"),
    [
        ({"batch_size": 1}, 0.06),
        ({"batch_size": 2}, 0.12),
        ({"batch_size": 2, "epochs": 500}, 0.12),
        ({"batch_size": 50}, 0.3),
        ({"kernel_decay": 0}, 0),
    ],
)
def test_kernels_decay_less_in_each_step_of_a_long_epoch(overrides, decay):
    task = prepare_task(limit=200, length=2, nodes=3, filters=2, **overrides)
    assert build_compiled_chain(task.settings, task.data)[0].optimizer.kernel_decay == decay


@pytest.mark.parametrize(
    ("overrides", "shift"),
    [
        ({"epochs": 4}, 1 / 16),
        ({"epochs": 5}, 1 / 8),
        ({"epochs": 8, "method": "independent"}, 1 / 16),
        ({"epochs": 4, "recipe": "cosine"}, 1 / 8),
        ({"epochs": 4, "shift": 0.25}, 0.25),
    ],
)
def test_a_short_tuned_run_shifts_its_images_less(overrides, shift):
    assert prepare_task(limit=20, length=2, **overrides).settings.shift == shift


@pytest.mark.parametrize(("length", "step"), [(1, 1), (2, 1), (3, 1), (3, 3)])
def test_the_smallest_quick_member_has_as_many_nodes_in_any_chain(length, step):
    smallest = prepare_task(limit=20, length=length, step=step).symbolic_chains[0][0]
    assert [len(graph) for graph in rwnn.wiring(smallest)] == [4]


def test_chains_differ_and_the_budget_holds_for_each():
    task = prepare_task(max_parameters=20_000, chains=2, length=2, limit=20)
    one, other = (chain[0] for chain in task.symbolic_chains)
    assert task.symbolic_chains[0].seed != task.symbolic_chains[1].seed
    assert 15_000 < max(one.count_params(), other.count_params()) <= 20_000


def test_test_images_that_are_also_training_images_are_left_out(tmp_path):
    x, y = np.random.default_rng(0).integers(0, 256, (50, 8, 8), "uint8"), np.arange(50) % 2
    np.savez(tmp_path / "data.npz", x_train=x[:40], y_train=y[:40], x_test=x[30:], y_test=y[30:])
    data = prepare_task(tmp_path / "data.npz", length=1).data
    assert {image.tobytes() for image in np.asarray(data.test.x)} == {i.tobytes() for i in x[40:]}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"filters": 20_000}, "GB of memory.*Lower filters"),
        ({"max_parameters": 10}, "max_parameters=10 is too small"),
        ({"length": 9, "nodes": 4}, "length=9"),
        ({"stages": 5}, "too small for stages=5"),
        ({"preset": "fast"}, "quick or paper"),
        ({"epochs": 0}, "epochs=0"),
        ({"recipe": "paper", "kernel_decay": 0.1}, "Add recipe tuned"),
    ],
)
def test_invalid_settings_are_rejected_before_any_write(settings, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        rwnn.train_run("digits", tmp_path / "run", limit=20, verbose=0, **settings)
    assert not (tmp_path / "run").exists()


def test_a_dry_run_counts_what_the_run_builds(tiny_run, tiny_settings):
    estimate = rwnn.estimate_run("digits", verbose=0, **tiny_settings)
    assert estimate.parameters == [model.count_params() for model in rwnn.Run(tiny_run).members()]
    assert estimate.multiply_adds[1] - estimate.multiply_adds[0] == 4 * 4 * 9 * 8 * 8  # One node.


def test_resumed_run_keeps_its_stored_preset_values(run_copy, tiny_settings, monkeypatch):
    new_defaults = {**rwnn.Run(run_copy).manifest["settings"], "epochs": 2, "dropout": 0.5}
    monkeypatch.setitem(PRESETS, "quick", lambda *_: new_defaults)
    for named in ({"dropout": 0.0}, {}):  # Naming a stored value once does not make it needed.
        run = rwnn.train_run("digits", run_copy, verbose=0, **tiny_settings, **named)
        assert run.manifest["settings"]["dropout"] == 0
    with pytest.raises(ValueError, match=r"data: settings length was 2 and is now 9\."):
        rwnn.train_run("digits", run_copy, verbose=0, **{**tiny_settings, "length": 9})
    new_defaults["filters"] = 6
    with pytest.raises(ValueError, match="filters was 4 and is now 6"):  # Its user had overrides 4.
        rwnn.train_run("digits", run_copy, verbose=0, **{**tiny_settings, "filters": None})


@pytest.mark.parametrize(
    ("recipe", "optimizer", "schedule", "has_penalty"),
    [
        (None, "ConvMuon", "OneCycle", False),
        ("cosine", "SGD", "LearningRateScheduler", True),
        ("paper", "SGD", "StepDecay", True),
    ],
)
def test_each_recipe_has_its_optimizer_schedule_and_decay(recipe, optimizer, schedule, has_penalty):
    task = prepare_task(recipe=recipe, nodes=2, length=1, filters=2, limit=20)
    (model,) = build_compiled_chain(task.settings, task.data)
    (callback,) = get_fit_arguments(task.settings, task.data.train, task.data.validation)[
        "callbacks"
    ](0)
    assert (type(model.optimizer).__name__, type(callback).__name__) == (optimizer, schedule)
    assert bool(model.losses) == has_penalty


def test_resolved_settings_have_the_fields_of_settings():
    assert {f.name for f in fields(ResolvedSettings)} == {f.name for f in fields(Settings)}


@pytest.mark.parametrize(("size", "stride"), [(32, 1), (64, 1), (65, 2), (129, 4)])
def test_paper_preset_resolves_the_stem_stride(size, stride):
    data = rwnn.load_images("digits", size=size, limit=20)
    assert Settings(preset="paper").completed(data).stem_stride == stride


def test_manifest_records_the_task_devices_and_derived_values(tiny_run):
    manifest = json.loads((tiny_run / "run.json").read_text())
    assert (manifest["task"], manifest["format_version"]) == ("classify", 3)
    assert manifest["backend"] in manifest["versions"]
    assert manifest["devices"]
    assert (manifest["settings"]["head_filters"], manifest["settings"]["size"]) == (16, [8, 8])


def test_run_stored_before_a_setting_existed_keeps_its_value(run_copy, tiny_settings, monkeypatch):
    manifest = json.loads((run_copy / "run.json").read_text())
    del manifest["settings"]["rotate"]
    manifest["left_to_preset"].remove("rotate")
    (run_copy / "run.json").write_text(json.dumps(manifest))
    monkeypatch.setitem(ADDED_SETTINGS, "rotate", 7.0)
    run = rwnn.train_run("digits", run_copy, verbose=0, **tiny_settings)
    assert run.manifest["settings"]["rotate"] == 7
