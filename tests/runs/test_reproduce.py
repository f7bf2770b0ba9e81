"""Every table in miniature. The tests share one serial run of them all."""

import csv
import json
import os
import shutil
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import tiny
from rwnn_cli.main import app
from typer.testing import CliRunner

import keras_rwnn as rwnn
from keras_rwnn.runs.experiments import design, tables
from keras_rwnn.storage.snapshots import read_snapshot

SIZES = {"seeds": 1, "nodes": 3, "stages": 1, "length": 2, "epochs": 2, "limit": 300}
SIZES |= {"recipe": "paper", "filters": 4, "head_filters": 16}
MINIATURE = {**SIZES, "batch_size": 15, "verbose": 0}


@pytest.fixture(scope="module", autouse=True)
def shallow_teachers():
    """Give the CPU scale's teachers one block in each stage, since tracing them is slow."""
    scale = design._SCALES["cpu"]
    teachers = tuple(teacher._replace(depth=0.01) for teacher in scale.teachers)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(design._SCALES, "cpu", replace(scale, teachers=teachers))
        yield


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    directory = tmp_path_factory.mktemp("reproduced")
    rwnn.reproduce("all", "digits", directory, **MINIATURE).raise_failures()
    return directory


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_table(out, name):
    return {(row["method"], row["model"]): row for row in read_csv(out / f"{name}.csv")}


def read_trial(out, name):
    (directory,) = out.glob(f"runs/{name}-seed0-*")
    result = json.loads((directory / "result.json").read_text())
    return {**result, **read_snapshot(directory / "predictions.npz"), "directory": directory}


def expect_accuracy(scores, labels):
    return pytest.approx(100 * np.mean(scores.argmax(-1) == labels), abs=1e-3)


def test_every_table_is_complete_and_states_the_reduction(out):
    rows = {"table1": 8, "table2": 6, "table3": 10, "table4": 19, "table5": 18, "figure5": 3}
    for name, count in rows.items():
        lines = read_csv(out / f"{name}.csv")
        assert len(lines) == count
        assert {(line["seeds"], line["std"], line["paper"]) for line in lines} == {("1", "", "")}
        assert "Control" in {line["method"] for line in lines}
        for text in (lines[0]["scale"], (out / f"{name}.md").read_text("utf-8")):
            assert "limit 300 (all but up to 2,000 for validation)" in text
            assert "filters 4 (78)" in text
        assert (out / f"{name}.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("accuracies", "expected"), [((0.2, 0.57, 0.59), "2 of 3"), ((0.59, 0.9), None)]
)
def test_models_at_chance_are_counted(accuracies, expected):
    # On 150 images, half of one class, two standard errors are 0.082.
    summary = SimpleNamespace(
        label="mine",
        data=SimpleNamespace(test=SimpleNamespace(y=np.repeat([0, 1, 2], [25, 75, 50]))),
        list_trials=lambda table: ["finished", "failed"],
        get_result={"finished": {"models": [{"accuracy": each} for each in accuracies]}}.get,
    )
    messages = " ".join(tables._iter_chance_notes("table1", summary))
    assert expected in messages if expected else not messages


def test_tables_share_their_runs_and_no_checkpoint_is_left(out):
    # 3 for each of 8 chains, 2 more controls, 4 more methods and 3 teachers.
    assert len(list(out.glob("runs/*"))) == 3 * 8 + 2 + 4 + 3
    kept = {path.name for path in out.glob("runs/*/*")} - {".lock"}
    assert kept == {"result.json", "predictions.npz", "model.keras"}


def test_methods_start_alike_and_the_control_has_the_rings_epochs(out):
    alone, ring, mother, control = (
        [model["history"] for model in read_trial(out, f"chain4-{method_name}")["models"]]
        for method_name in ("independent", "dcl", "mothernets", "control1")
    )
    assert alone[0]["loss"][0] == ring[0]["loss"][0] == control[0]["loss"][0]
    assert alone[0] == mother[0]
    assert alone[1]["loss"][0] != ring[1]["loss"][0]
    assert alone[0]["learning_rate"] == pytest.approx([0.1, 0.01])
    assert control[0]["learning_rate"] == pytest.approx([0.1, 0.1, 0.01, 0.01])
    sizes = [model["parameters"] for model in read_trial(out, "chain4-dcl")["models"]]
    assert [
        read_trial(out, f"chain4-control{n}")["models"][0]["parameters"] for n in (1, 2)
    ] == sizes


def test_rows_are_what_the_stored_predictions_give(out):
    labels = read_trial(out, "chain4-dml")["labels"]
    dml, alone = (
        read_trial(out, f"chain4-{method_name}")["probabilities"][1]
        for method_name in ("dml", "independent")
    )
    baseline = float(read_table(out, "table1")["Independent", "member 2"]["mean"])
    assert baseline == expect_accuracy(alone, labels)
    assert baseline + float(
        read_table(out, "table3")["DML", "member 2"]["mean"]
    ) == expect_accuracy(dml, labels)

    def read_probabilities(method_name, chains):
        return np.concatenate(
            [read_trial(out, f"chain{n}-{method_name}")["probabilities"] for n in chains]
        )

    summed = read_table(out, "table4")["DCL", "sum rule"]["mean"]
    assert float(summed) == expect_accuracy(read_probabilities("dcl", (1, 2)).sum(0), labels)
    control = read_table(out, "table5")["Control", "3 chains (6 models)"]["mean"]
    assert float(control) == expect_accuracy(
        np.log(read_probabilities("control2", (1, 2, 3))).sum(0), labels
    )


def test_row_compute_includes_its_dependencies(out):
    rows = read_table(out, "table1") | read_table(out, "table3")
    epochs = {method: int(row["epochs"]) for (method, model), row in rows.items() if "2" in model}
    assert epochs == {
        "Independent": 2,
        "DCL": 4,
        "MotherNets": 4,
        "Control": 4,
        "DML": 4,
        "AvgMKD": 2 + 3 * 6,
        "AMTML-KD": 2 + 3 * 6,
    }
    student = read_trial(out, "chain4-avgmkd")["models"][0]["multiply_adds"]
    teachers = sum(
        read_trial(out, f"teacher-{name}")["models"][0]["multiply_adds"]
        for name in ("resnet", "vgg19", "densenet")
    )
    row = rows["AvgMKD", "member 1"]
    assert int(row["teacher_multiply_adds"]) == 300 * teachers * (3 * 6 + 2)
    assert int(row["multiply_adds"]) - int(row["teacher_multiply_adds"]) == 300 * student * 3 * 2


def test_figure5_follows_the_ensemble_and_the_control_at_equal_compute(out):
    points = read_csv(out / "figure5-curves.csv")
    assert len(points) == 3 * 2 * 2
    for method, method_name in {"DCL": "dcl", "Control": "control2"}.items():
        chains = [
            read_trial(out, f"chain{number}-{method_name}")["curves"]["training"]
            for number in (5, 6)
        ]
        product = chains[0]["probabilities"] * chains[1]["probabilities"]
        means = [p["mean"] for p in points if (p["method"], p["images"]) == (method, "training")]
        assert list(map(float, means)) == [
            expect_accuracy(epoch, chains[0]["labels"]) for epoch in product
        ]
    control = read_trial(out, "chain5-control2")
    last = control["curves"]["validation"]
    final = 100 * control["models"][0]["validation_accuracy"]
    assert final == expect_accuracy(last["probabilities"][-1], last["labels"])


@pytest.mark.parametrize(
    ("change", "left"), [({}, 0), ({"seeds": 2}, 5), ({"shift": 0}, 5), ({"limit": 301}, 5)]
)
def test_only_the_same_settings_and_data_find_a_result(out, change, left):
    cost = rwnn.reproduce("table1", "digits", out, dry_run=True, **MINIATURE | change).cost
    assert cost.runs_left == left


def test_a_dry_run_costs_what_the_runs_did_and_writes_nothing(out, tmp_path):
    cost = rwnn.reproduce("table2", "digits", tmp_path / "new", dry_run=True, **MINIATURE).cost
    sizes = sum(model["multiply_adds"] for model in read_trial(out, "chain8-dcl")["models"])
    assert (cost.runs_left, cost.epochs) == (4, 2 * 2 * 2 + 2 * 4)
    assert cost.multiply_adds == 3 * 300 * sizes * (2 + 2 + 4)
    assert not (tmp_path / "new").exists()


def test_corrupt_trials_exit_1_and_leave_the_other_rows(out, tmp_path):
    copy = shutil.copytree(out, tmp_path / "copy")
    names = ("chain4-mothernets", "chain4-control1", "chain1-dcl")
    stopped, control, ring = broken = [read_trial(copy, name)["directory"] for name in names]
    (stopped / "result.json").unlink()
    (stopped / "unfinished/checkpoint").mkdir(parents=True)
    (stopped / "unfinished/checkpoint/ledger.json").touch()
    (control / "result.json").write_text("{")
    (ring / "predictions.npz").write_bytes(b"PK")
    options = [f"--{name.replace('_', '-')}={value}" for name, value in SIZES.items()]
    command = ["reproduce", "table1", "table4", "--data=digits", f"--out={copy}", "--batch-size=15"]
    result = CliRunner().invoke(app, [*command, *options], catch_exceptions=False)
    assert result.exit_code == 1
    for directory in broken:
        assert f"delete {directory}." in result.stderr.split("error: ")[1]
        assert directory.name in result.stdout
    for name, methods in {"table1": {"MotherNets", "Control"}, "table4": {"DCL"}}.items():
        rows, before = read_table(copy, name), read_table(out, name)
        changed = [key for key in rows if rows[key] != before[key]]
        assert {(key[0], rows[key]["seeds"]) for key in changed} == {(m, "0") for m in methods}


def list_process_trees(processes):
    return [member for process in processes for member in (process, *process.children(True))]


@pytest.mark.tensorflow
def test_a_cluster_that_loses_a_worker_gives_the_serial_results(out, tmp_path):
    from distributed import LocalCluster

    # Left to choose, Dask listens on every interface and probes a public address.
    loopback = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=0, local_directory=tmp_path, **loopback) as cluster:
        command = [
            *(sys.executable, "-m", "dask", "worker", cluster.scheduler_address),
            *("--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"),
            *("--nthreads=1", f"--local-directory={tmp_path}"),
        ]
        environment = tiny.make_environment(KILLED_MARK=str(tmp_path / "killed"))
        environment["PYTHONPATH"] += f"{os.pathsep}{Path(__file__).with_name('dying_worker')}"
        with (tmp_path / "log").open("a") as log:
            workers = [psutil.Popen(command, env=environment, stderr=log) for _ in range(2)]
        try:
            cluster.wait_for_workers(2, timeout=600)
            processes = list_process_trees(workers)
            sockets = [socket for process in processes for socket in process.net_connections()]
            assert {end.ip for s in sockets for end in (s.laddr, s.raddr) if end} == {"127.0.0.1"}
            cluster_directory = tmp_path / "cluster_directory"
            rwnn.reproduce(
                "table2",
                "digits",
                cluster_directory,
                scheduler=cluster.scheduler_address,
                **MINIATURE,
            ).raise_failures()
        finally:
            for process in list_process_trees(workers):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(workers)
    assert int((tmp_path / "killed").read_text()) in [process.pid for process in processes]
    assert "after turn 3" in (tmp_path / "log").read_text()
    assert (cluster_directory / "table2.md").read_bytes() == (out / "table2.md").read_bytes()
    for method_name in ("dcl", "independent", "control1", "control2"):
        actual, expected = (
            read_trial(cluster_directory, f"chain8-{method_name}"),
            read_trial(out, f"chain8-{method_name}"),
        )
        assert actual["models"] == expected["models"]
        np.testing.assert_array_equal(actual["probabilities"], expected["probabilities"])
