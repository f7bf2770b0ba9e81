"""The commands. Each imports the library only once it runs, so that `--help` is instant."""

import json
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from rwnn_cli import options, output
from rwnn_cli.console import import_keras_silently, parse_image_size, print_text, report_errors

app = typer.Typer(
    help="Train, combine and ship randomly wired networks.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
_WORKER_OPTIONS = ("jobs", "scheduler", "threads")
_KERAS_FREE_SUFFIXES = (".onnx", ".tflite")


@app.command()
@report_errors()
def train(
    context: typer.Context,
    data: options.TrainingData,
    out: Annotated[Path | None, typer.Option(help="The directory for the run.")] = None,
    task: options.Task = None,
    preset: options.Preset = None,
    seed: options.Seed = None,
    size: options.Size = None,
    limit: options.Limit = None,
    label: options.Label = None,
    label_separator: options.LabelSeparator = None,
    source_splits: options.SourceSplits = None,
    group: options.Group = None,
    near_duplicates: options.NearDuplicates = None,
    pixel_range: options.PixelRange = None,
    skip_unreadable: options.SkipUnreadable = False,
    dry_run: options.DryRun = False,
    backbone: options.Backbone = None,
    fine_tune: options.FineTune = None,
    init: options.Init = None,
    family: options.Family = None,
    k: options.Neighbors = None,
    p: options.Probability = None,
    m: options.NewEdges = None,
    node: options.Node = None,
    nodes: options.Nodes = None,
    stages: options.Stages = None,
    filters: options.Filters = None,
    factor: options.Factor = None,
    head_filters: options.HeadFilters = None,
    stem_stride: options.StemStride = None,
    dropout: options.Dropout = None,
    length: options.Length = None,
    step: options.Step = None,
    chains: options.Chains = None,
    max_parameters: options.MaxParameters = None,
    method: options.Method = None,
    teachers: options.Teachers = None,
    recipe: options.Recipe = None,
    epochs: options.Epochs = None,
    interval: options.Interval = None,
    batch_size: options.BatchSize = None,
    learning_rate: options.LearningRate = None,
    decay_every: options.DecayEvery = None,
    kernel_decay: options.KernelDecay = None,
    patience: options.Patience = None,
    class_weight: options.ClassWeight = None,
    precision: options.Precision = None,
    flip: options.Flip = None,
    shift: options.Shift = None,
    rotate: options.Rotate = None,
    tensorboard: options.TensorBoard = False,
    masks: options.Masks = None,
    mask_name: options.MaskName = None,
    mask_class: options.MaskClass = None,
    ignore: options.Ignore = None,
    mask_orientation: options.MaskOrientation = None,
    parents: options.Parents = None,
    parameters: options.Parameters = None,
    train_parents: options.TrainParents = None,
    scale: options.Scale = None,
    patch_size: options.PatchSize = None,
    channels: options.Channels = None,
    steps_per_epoch: options.StepsPerEpoch = None,
    split_seed: options.SplitSeed = None,
    jobs: options.Jobs = None,
    scheduler: options.Scheduler = None,
    threads: options.Threads = None,
) -> None:
    """Train a classifier or a segmenter, and score it. Repeat the command to resume the run."""
    if out is None and not dry_run:
        raise typer.BadParameter("Pass a directory for the run.", param_hint="--out")
    settings = _collect_keywords(context, "dry_run", *(_WORKER_OPTIONS if dry_run else ()))
    rwnn = _import_library(uses_batches=batch_size != 1)
    if dry_run:
        output.print_estimate(rwnn.estimate_run(**settings))
    else:
        run = rwnn.train_run(**settings)
        print_text(run.task.format_results(run.results))


@app.command()
@report_errors()
def evaluate(
    context: typer.Context,
    run: options.RunOrExport,
    data: Annotated[str | None, typer.Argument(help="By default, the run's test images.")] = None,
    label: options.Label = None,
    label_separator: options.LabelSeparator = None,
    source_splits: options.SourceSplits = None,
    masks: options.Masks = None,
    mask_name: options.MaskName = None,
    mask_orientation: options.MaskOrientation = None,
    skip_unreadable: options.SkipUnreadable = False,
    as_json: options.AsJson = False,
) -> None:
    """Score each model and class on labeled images. A run leaves out those that it trained on."""
    rwnn = _import_library(run)
    results = rwnn.evaluate_run(**_collect_keywords(context, "as_json"))
    if as_json:
        print(json.dumps(results, indent=1))
    else:
        output.print_evaluation(run, results)


@app.command()
@report_errors()
def predict(
    context: typer.Context,
    run: options.RunOrExport,
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Images or directories.")],
    model: options.Model = "smallest",
    top_k: options.TopK = None,
    to: options.MaskDirectory = None,
    scale: options.Scale = None,
    threshold: options.Threshold = None,
    skip_unreadable: options.SkipUnreadable = False,
    as_json: options.AsJson = False,
) -> None:
    """Classify images and print a CSV of path,label,probability, or write their masks."""
    rwnn = _import_library(run)
    predictions = rwnn.predict_run(**_collect_keywords(context, "as_json"))
    if isinstance(predictions[0], Path):
        output.print_paths(predictions, as_json)
    elif as_json:
        output.print_predictions_as_json(predictions)
    else:
        output.print_predictions_as_csv(predictions, is_ranked=top_k is not None)


@app.command()
@report_errors()
def export(
    run: options.RunDirectory,
    format: Annotated[Literal["keras", "savedmodel", "litert", "onnx"], typer.Option()],
    out: Annotated[Path, typer.Option(help="The file or directory to write.")],
    model: options.Model = "smallest",
    int8: Annotated[bool, typer.Option("--int8", help="Quantize; LiteRT only.")] = False,
    data: options.MovedData = None,
) -> None:
    """Write a model that runs without this library, then run it and report how it did."""
    rwnn = _import_library()
    print_text(rwnn.export_run(run, out, format=format, model=model, int8=int8, data=data))


@app.command()
@report_errors()
def report(run: options.RunDirectory, data: options.MovedData = None) -> None:
    """Write the run's report.html again, and print its path."""
    rwnn = _import_library(uses_batches=_is_segmentation_run(run))
    path = rwnn.write_report(
        rwnn.Run(run, data), progress=lambda note: print_text(note, sys.stderr)
    )
    print_text(path)


@app.command()
@report_errors()
def reproduce(
    context: typer.Context,
    tables: Annotated[
        list[str], typer.Argument(metavar="TABLE...", help="table1 to table5, figure5, or all.")
    ],
    data: Annotated[list[str], typer.Option(help=f"{options.DATA} Repeat it for more.")],
    out: Annotated[Path, typer.Option(help="The directory for the runs and the tables.")],
    scale: Annotated[
        Literal["cpu", "paper"], typer.Option(help="Defaults for the other options.")
    ] = "cpu",
    seeds: Annotated[int | None, typer.Option(help="3 at CPU scale, 5 at paper scale.")] = None,
    size: options.Size = None,
    limit: options.Limit = None,
    label: options.Label = None,
    label_separator: options.LabelSeparator = None,
    source_splits: options.SourceSplits = None,
    group: options.Group = None,
    near_duplicates: options.NearDuplicates = None,
    pixel_range: options.PixelRange = None,
    skip_unreadable: options.SkipUnreadable = False,
    dry_run: options.DryRun = False,
    jobs: options.Jobs = None,
    scheduler: options.Scheduler = None,
    threads: options.Threads = None,
    family: options.Family = None,
    k: options.Neighbors = None,
    p: options.Probability = None,
    m: options.NewEdges = None,
    node: options.Node = None,
    nodes: options.Nodes = None,
    stages: options.Stages = None,
    filters: options.Filters = None,
    factor: options.Factor = None,
    head_filters: options.HeadFilters = None,
    stem_stride: options.StemStride = None,
    dropout: options.Dropout = None,
    length: options.Length = None,
    step: options.Step = None,
    recipe: options.Recipe = None,
    epochs: options.Epochs = None,
    interval: options.Interval = None,
    batch_size: options.BatchSize = None,
    learning_rate: options.LearningRate = None,
    decay_every: options.DecayEvery = None,
    kernel_decay: options.KernelDecay = None,
    class_weight: options.ClassWeight = None,
    precision: options.Precision = None,
    flip: options.Flip = None,
    shift: options.Shift = None,
    rotate: options.Rotate = None,
) -> None:
    """Run the paper's experiments. Tables share their runs, and the same command resumes."""
    settings = _collect_keywords(context)
    rwnn = _import_library(uses_batches=batch_size != 1)
    reproduction = rwnn.reproduce(**settings)
    output.print_reproduction(reproduction)
    reproduction.raise_failures()


def main() -> None:
    app(prog_name="rwnn")


def _collect_keywords(context: typer.Context, *excluded_names: str) -> dict[str, Any]:
    """Return the options that have a value, as the library's keywords."""
    size = context.params.get("size")
    values = {**context.params, "size": size and parse_image_size(size)}
    return {k: v for k, v in values.items() if v not in (None, (), []) and k not in excluded_names}


def _import_library(model_path: Path | None = None, *, uses_batches: bool = False) -> Any:
    """Import the library, and Keras unless `model_path` runs without it."""
    if model_path is None or model_path.suffix not in _KERAS_FREE_SUFFIXES:
        import_keras_silently(uses_batches or _is_segmentation_run(model_path))
    import keras_rwnn

    return keras_rwnn


def _is_segmentation_run(path: Path | None) -> bool:
    """Return whether `path` is a run that predicts masks, which it does in batches of tiles."""
    if path is not None:
        with suppress(OSError, ValueError):  # The library reports a missing or damaged manifest.
            match json.loads((path / "run.json").read_bytes()):
                case {"task": "segment" | "iris"}:
                    return True
    return False
