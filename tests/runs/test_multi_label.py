import csv
import io
import json

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import accuracy_score, average_precision_score, f1_score
from tiny import invoke_cli

import keras_rwnn as rwnn

COLORS = ["blue", "green", "red"]


def get_cli_output(*arguments):
    result = invoke_cli(*arguments)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def write_table(directory, count, seed):
    """Write images whose bright channels are their tags, in a table with a second label column."""
    rng, lines = np.random.default_rng(seed), ["path,tags,site"]
    for index in range(count):
        is_bright = rng.permutation([True, index % 2 == 0, index % 6 == 0])
        pixels = rng.integers(0, 80, (8, 8, 3)) + 170 * is_bright[::-1]
        Image.fromarray(pixels.astype("uint8")).save(directory / f"{index}.png")
        lines.append(f"{index}.png,{'+'.join(np.array(COLORS)[is_bright])},site{index % 2}")
    (directory / "labels.csv").write_text("\n".join(lines))
    return directory / "labels.csv"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    table = write_table(tmp_path_factory.mktemp("photos"), 120, seed=0)
    directory = tmp_path_factory.mktemp("run")
    options = ["--label=tags", "--label-separator=+", "--nodes=3", "--length=2", "--filters=8"]
    assert "exact match" in get_cli_output(
        "train", table, "--out", directory, "--epochs=6", *options
    )
    return rwnn.Run(directory)


def test_scores_match_scikit_learn_and_the_run_learns(run):
    labels, probabilities = run.test_probabilities()
    product = run.model("ensemble").predict(run.test_images().x, verbose=0)
    all_scores = [*run.results["members"], run.results["ensemble_scores"]["product"]]
    for scores, rows in zip(all_scores, [*probabilities, product], strict=True):
        assert scores["exact_match"] == accuracy_score(labels, rows > 0.5)
        assert scores["class_f1"] == pytest.approx(f1_score(labels, rows > 0.5, average=None))
        assert scores["average_precision"] == pytest.approx(average_precision_score(labels, rows))
        assert scores["macro_f1"] > 0.9
    assert set(run.results["ensemble"]) == {"product", "sum", "vote", "stack"}
    assert "Exact match" in (run.folder / "report.html").read_text("utf-8")


def test_evaluate_reads_with_the_stored_options(run, tmp_path):
    results = json.loads(get_cli_output("evaluate", run.folder, "--json"))
    assert results["ensemble_scores"] == run.results["ensemble_scores"]
    table = get_cli_output("evaluate", run.folder, write_table(tmp_path, 12, seed=1))
    assert all(
        text in table
        for text in ("12 images", "Classes of member 1", "recall", "average precision", *COLORS)
    )


def test_predict_and_export_give_every_class_above_one_half(run, tmp_path):
    Image.fromarray(np.full((8, 8, 3), (210, 40, 210), "uint8")).save(tmp_path / "purple.png")
    (row,) = csv.DictReader(io.StringIO(get_cli_output("predict", run.folder, tmp_path)))
    assert sorted(row["labels"].split(";")) == ["blue", "red"]
    rwnn.export_run(run, tmp_path / "model.keras", format="keras")
    outputs = rwnn.load_export(tmp_path / "model.keras")(run.test_images().x)
    np.testing.assert_allclose(outputs, run.test_probabilities()[1][0], atol=1e-4)


def test_class_weight_is_refused(tmp_path):
    data = np.random.default_rng(0).integers(0, 256, (30, 8, 8), "uint8"), np.tri(30, 3, dtype=int)
    with pytest.raises(ValueError, match=r"multi-label\. Remove class_weight"):
        rwnn.train_run(data, tmp_path, class_weight="balanced", verbose=0)
