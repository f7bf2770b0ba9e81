"""The scores of a classification run as tables for a terminal."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from keras_rwnn.formatting import escape_control_characters

# The heading of each score.
_SINGLE_LABEL_COLUMNS = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced",
    "macro_f1": "macro-F1",
    "calibration_error": "ECE",
}
_MULTI_LABEL_COLUMNS = {
    "exact_match": "exact match",
    "macro_f1": "macro-F1",
    "average_precision": "average precision",
    "calibration_error": "ECE",
}


def format_model_scores(results: Mapping[str, Any]) -> str:
    """Return a table of the scores of each member and rule."""
    baseline = _format_percent(results["majority_baseline"])
    if results.get("multi_label"):
        columns = _MULTI_LABEL_COLUMNS
        baseline_row = ["baseline", "", baseline, "", _format_percent(results["chance_precision"])]
    else:
        columns, baseline_row = _SINGLE_LABEL_COLUMNS, ["majority class", "", baseline]

    def format_scores(scores: Mapping[str, float]) -> list[str]:
        return [_format_percent(scores.get(name)) for name in columns]  # No ECE up to 0.4.0.

    member_rows = [
        (
            results.get("export", f"member {number}"),
            f"{member['parameters']:,}" if "parameters" in member else "",
            *format_scores(member),
        )
        for number, member in enumerate(results["members"], start=1)
    ]
    rule_rows = [
        (f"ensemble, {rule}", "", *format_scores(scores))
        for rule, scores in results.get("ensemble_scores", {}).items()
    ]
    headers = ("model", "parameters", *columns.values())
    images = "test images" if results["split"] == "test" else f"images of {results['split']}"
    table = format_table(headers, member_rows, rule_rows, [baseline_row])
    return f"Results on {results['images']:,} {images}\n{table}"


def format_class_scores(results: Mapping[str, Any]) -> str:
    """Return tables of the scores on each class, of the first member and of the ensemble."""
    scores_by_model = {results.get("export", "member 1"): results["members"][0]}
    if len(results["members"]) > 1:
        scores_by_model["ensemble, product"] = results["ensemble_scores"]["product"]
    columns = {"class_precision": "precision", "class_recall": "recall"}
    if results.get("multi_label"):
        columns |= {"class_f1": "F1", "class_average_precision": "average precision"}
    tables = []
    for model_name, scores in scores_by_model.items():
        rows = zip(
            results["class_names"],
            (f"{count:,}" for count in results["class_images"]),
            *(map(_format_percent, scores[name]) for name in columns),
            strict=True,
        )
        table = format_table(("class", "images", *columns.values()), rows)
        tables.append(f"Classes of {model_name}\n{table}")
    return "\n".join(tables)


def format_table(headers: Sequence[str], *sections: Iterable[Sequence[str]]) -> str:
    """Render rows for stdout, with every column but the first aligned to the right."""
    number_columns = (Column(header, justify="right") for header in headers[1:])
    table = Table(Column(headers[0], overflow="fold"), *number_columns, box=box.SIMPLE_HEAD)
    for section in sections:
        for row in section:
            # `Text` is never parsed as markup.
            table.add_row(*(Text(escape_control_characters(cell)) for cell in row))
        table.add_section()
    console = Console()
    with console.capture() as capture:
        console.print(table)
    return capture.get().removesuffix("\n")


def _format_percent(fraction: float | None) -> str:
    return "" if fraction is None else f"{fraction:.2%}"
