import csv
import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tiny
from PIL import Image
from tiny import invoke_cli

CLASSES = ["=1+1", "[bold]café, noir", "<script>"]


def write_photos(directory, classes, count, seed):
    rng = np.random.default_rng(seed)
    for name in classes:
        (directory / name).mkdir(parents=True)
        for number in range(count):
            pixels = rng.integers(0, 60, (8, 8, 3), "uint8")
            pixels[..., CLASSES.index(name) if name in CLASSES else slice(3)] += 180
            Image.fromarray(pixels).save(directory / name / f"{number}.png")
    return directory


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Photos, their run, and what the command printed in a process of its own."""
    directory = tmp_path_factory.mktemp("cli")
    photos = write_photos(directory / "photos", CLASSES, 20, seed=0)
    options = ["--nodes=3", "--length=2", "--filters=8", "--epochs=8", "--class-weight=balanced"]
    command = [
        sys.executable,
        "-m",
        "rwnn_cli",
        "train",
        photos,
        "--out",
        directory / "run",
        *options,
    ]
    environment = tiny.make_environment()
    del environment["TF_CPP_MIN_LOG_LEVEL"]
    process = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert process.returncode == 0, process.stderr
    return photos, directory / "run", process


def test_train_shows_progress_then_a_table_and_no_noise(trained):
    *_, process = trained
    lines = process.stderr.splitlines()
    assert len(lines) == 4 + 16 + 2, process.stderr
    assert lines[2].startswith("Backend: ")
    assert all(word in lines[-3] for word in ("round 8/8", "member 2/2", "val_accuracy", "left"))
    assert all(word in process.stdout for word in ("12 test", "member 2", "product", "majority"))


def test_evaluate_repeats_the_results_and_leaves_out_what_was_trained_on(trained):
    photos, run, _ = trained
    stored = json.loads((run / "results.json").read_text())
    results = json.loads(invoke_cli("evaluate", run, photos, "--json").stdout)
    assert results["left_out"] == {"trained_on": 48, "unknown_class": 0}
    assert (results["members"], results["ensemble"]) == (stored["members"], stored["ensemble"])
    table = invoke_cli("evaluate", run).stdout
    assert all(name in table for name in ["12 test images", *CLASSES])


def test_evaluate_matches_classes_by_name(trained, tmp_path):
    others = write_photos(tmp_path, ["0 stranger", CLASSES[1]], 3, seed=1)
    results = json.loads(invoke_cli("evaluate", trained[1], others, "--json").stdout)
    assert results["left_out"] == {"trained_on": 0, "unknown_class": 3}
    by_class = dict(
        zip(results["class_names"], results["members"][1]["class_accuracy"], strict=True)
    )
    assert by_class == {CLASSES[0]: None, CLASSES[1]: 1, CLASSES[2]: None}


def test_predict_keeps_names_as_text_in_csv_and_exact_in_json(trained, tmp_path):
    others = write_photos(tmp_path, CLASSES, 1, seed=1)
    files = [others / name / "0.png" for name in CLASSES]
    rows = list(
        csv.reader(io.StringIO(invoke_cli("predict", trained[1], *files, "--model=2").stdout))
    )
    assert rows[0] == ["path", "label", "probability"]
    assert [row[1] for row in rows[1:]] == ["'=1+1", *CLASSES[1:]]
    records = json.loads(
        invoke_cli("predict", trained[1], others, "--model=ensemble", "--json").stdout
    )
    assert {r["path"]: r["label"] for r in records} == dict(
        zip(map(str, files), CLASSES, strict=True)
    )


def test_top_k_rows_are_the_largest_probabilities_of_the_json(trained, tmp_path):
    photos = write_photos(tmp_path, CLASSES[1:], 1, seed=1)
    expected_rows = [["path", "label", "probability"]]
    for record in json.loads(invoke_cli("predict", trained[1], photos, "--json").stdout):
        probabilities = record["class_probabilities"]
        assert sorted(probabilities) == sorted(CLASSES)
        assert sum(probabilities.values()) == pytest.approx(1)
        for name in sorted(probabilities, key=probabilities.get, reverse=True)[:2]:
            label = name.replace("=", "'=")
            expected_rows.append([record["path"], label, f"{probabilities[name]:.4f}"])
    table = invoke_cli("predict", trained[1], photos, "--top-k=2").stdout
    assert list(csv.reader(io.StringIO(table))) == expected_rows


def test_predict_skips_unreadable_files(trained, tmp_path):
    write_photos(tmp_path, CLASSES, 1, seed=1)
    (tmp_path / "empty.jpg").touch()
    result = invoke_cli("predict", trained[1], tmp_path, "--skip-unreadable")
    assert len(result.stdout.splitlines()) == 1 + 3
    assert "empty.jpg" in result.stderr


def test_export_and_report_write_their_files(trained, tmp_path):
    result = invoke_cli("export", trained[1], "--format=keras", "--out", tmp_path / "small.keras")
    assert result.exit_code == 0
    assert (tmp_path / "small.keras").exists()
    assert "&lt;script&gt;" in Path(invoke_cli("report", trained[1]).stdout.strip()).read_text(
        "utf-8"
    )


def test_bad_input_exits_2_with_one_message(trained, tmp_path):
    photos, run, _ = trained
    unfinished = shutil.copytree(run, tmp_path / "unfinished")
    (unfinished / "results.json").unlink()
    for arguments, message in [
        (["train", tmp_path / "nowhere", "--out", tmp_path / "a"], "nowhere"),
        (["train", photos, "--out", photos], "not part of any run"),
        (["train", photos, "--out", run, "--size=big"], "'big'"),
        (["train", photos, "--out", run], "length was 2 and is now 3"),
        (["train", photos, "--dry-run", "--factor=inf"], "factor must be"),
        (["train", photos, "--dry-run", "--stem-stride=-1"], "1 or 2 or 4"),
        (["train", photos, "--dry-run", "--recipe=fast"], "tuned or adamw or cosine or paper"),
        (["train", photos, "--dry-run", "--task=detect"], "classify or segment or iris"),
        (["train", photos, "--out", run, "--task=iris"], "task was 'classify'"),
        (["train", photos, "--out", tmp_path / "a", "--task=iris", "--nodes=3"], "no option nodes"),
        (["train", photos, "--dry-run", "--masks=masks"], "task='classify' has no option masks"),
        (["evaluate", run, photos, "--masks=masks"], "(--masks) applies to segmentation"),
        (["predict", run, photos, "--to=masks"], "(--to) applies to segmentation"),
        (["predict", run, photos, "--top-k=0"], "top_k=0"),
        (["predict", tmp_path / "absent.onnx", photos], "absent.onnx is not a saved run or"),
        (["predict", run / "run.json", photos], "not a keras-rwnn export"),
        (["evaluate", photos], "not a saved run"),
        (["evaluate", unfinished], "has not finished"),
        (["predict", run, run / "run.json"], "run.json"),
        (["predict", run, photos, "--model=3"], "from 1 to 2"),
    ]:
        result = invoke_cli(*arguments)
        assert (result.exit_code, result.stdout) == (2, "")
        assert message in result.stderr.split("error: ")[1]


def test_help_does_not_load_the_library():
    code = (
        "import sys; from rwnn_cli.main import app; "
        "app(['train', '--help'], standalone_mode=False); "
        "assert not {'keras', 'numpy'} & set(sys.modules)"
    )
    assert "--max-parameters" in tiny.run_python("-c", code, COLUMNS="200", TERM="dumb")


@pytest.mark.tensorflow
def test_out_of_memory_in_prediction_exits_1_with_one_message(trained, monkeypatch):
    import tensorflow as tf

    def exhaust_memory(*arguments, **options):
        raise tf.errors.ResourceExhaustedError(None, None, "OOM when allocating a tensor")

    monkeypatch.setattr("keras.Model.predict", exhaust_memory)
    result = invoke_cli("evaluate", trained[1])
    assert result.exit_code == 1
    assert "ran out of memory while predicting" in result.stderr.split("error: ")[1]
    assert "batch_size" not in result.stderr


def test_control_characters_in_names_never_reach_the_terminal(trained, tmp_path):
    name = "\x1b]0;x\x07\x9b2J\r\u202e"
    run = shutil.copytree(trained[1], tmp_path / f"run{name}")
    manifest = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(manifest | {"class_names": [name, *CLASSES[1:]]}))
    photos = write_photos(tmp_path / f"photos{name}", [name], 1, seed=1)
    (photos / name / "empty.png").touch()
    for arguments in [
        ["evaluate", run, photos, "--skip-unreadable"],
        ["evaluate", photos],
        ["predict", run, photos, "--skip-unreadable"],
    ]:
        result = invoke_cli(*arguments)
        assert r"\x1b]0;x\x07\x9b2J\r\u202e" in result.output
        assert not set("\x1b\x07\x9b\r\u202e") & set(result.output)
