"""Printing what the commands return. The library is imported only when a function is called."""

import csv
import json
import sys
from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from rwnn_cli.console import print_text


def print_estimate(estimate: Any) -> None:
    """Print the cost of a run."""
    from keras_rwnn.runs.score_tables import format_table

    names = estimate.names or [f"member {i + 1}" for i in range(len(estimate.parameters))]
    sizes = zip(names, estimate.parameters, estimate.multiply_adds, strict=True)
    rows = [(name, f"{count:,}", f"{multiply_adds:,}") for name, count, multiply_adds in sizes]
    print(format_table(("model", "parameters", "multiply-adds per image"), rows))
    print(f"Epochs of each member: {estimate.settings.epochs}")
    print(f"Memory: about {estimate.memory / 1e9:.1f} GB")
    print(f"Time: about {timedelta(seconds=round(estimate.seconds))}")


def print_evaluation(run: Path, results: Mapping[str, Any]) -> None:
    """Print the scores of a run or an export."""
    from keras_rwnn.runs.inference import format_evaluation

    print_text(format_evaluation(run, results))


def print_paths(paths: Sequence[Path], as_json: bool) -> None:
    """Print one path on each line, or a JSON list."""
    if as_json:
        print(json.dumps(list(map(str, paths)), indent=1))
    else:
        for path in paths:
            print_text(path)


def print_predictions_as_json(predictions: Sequence[Any]) -> None:
    """Print a list of records, creating one at a time, since each has every class."""
    for index, prediction in enumerate(predictions):
        record = prediction._asdict() | {"class_probabilities": prediction.class_probabilities}
        print("," if index else "[", json.dumps(record, indent=1), sep="\n", end="")
    print("\n]")


def print_predictions_as_csv(predictions: Sequence[Any], is_ranked: bool) -> None:
    """Print a row for each image or, if `is_ranked`, for each of its `class_probabilities`.

    What a spreadsheet or a terminal would evaluate is escaped.
    """
    from keras_rwnn.formatting import escape_control_characters, escape_csv_cell

    def format_value(value: object) -> str:
        if isinstance(value, tuple):
            return ";".join(map(format_value, value))
        return f"{value:.4f}" if isinstance(value, float) else str(value)

    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(("path", "label", "probability") if is_ranked else predictions[0]._fields)
    for prediction in predictions:
        rows = [prediction]
        if is_ranked:
            rows = [(prediction.path, *item) for item in prediction.class_probabilities.items()]
        for row in rows:
            cells = (escape_csv_cell(format_value(value)) for value in row)
            writer.writerow(map(escape_control_characters, cells))


def print_reproduction(reproduction: Any) -> None:
    """Print each table or, after a dry run, the cost."""
    from keras_rwnn.analysis.comparison import format_markdown

    tables = "\n".join(map(format_markdown, reproduction.tables.values()))
    print(tables or f"{reproduction.cost.scale}\n{reproduction.cost}\n", end="")
