"""Print, as Markdown, the speed of keras-rwnn relative to stock Keras and PyTorch.

python scripts/benchmarks/speed.py                  # every row
python scripts/benchmarks/speed.py paper quick --rounds 5
"""

import traceback
from collections.abc import Callable
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import typer
from commands import benchmark_digits, benchmark_export_prediction
from fresh_process import Options, SkippedError, run_in_fresh_process
from measurement import CHECKS_HEADER, SPEED_HEADER, CheckResult, Target, format_markdown_row
from time_to_accuracy import benchmark_time_to_target

_MAX_MEMORY_RATIO = 1.25


class Benchmark(NamedTuple):
    title: str
    measure: Callable[[Options], Any]
    target: Target | None = None


def _bind_subprocess(function_name: str, *arguments: object) -> Callable[[Options], Any]:
    return lambda options: run_in_fresh_process(function_name, options, *arguments)


def _create_step_benchmark(workload: str, description: str, target: Target) -> Benchmark:
    return Benchmark(
        f"training step, {description}",
        _bind_subprocess("train_step.benchmark_single_device", workload),
        target,
    )


def _create_predict_benchmark(workload: str, description: str) -> Benchmark:
    return Benchmark(
        f"`predict`, {description}",
        _bind_subprocess("inference.benchmark_predict", workload),
        Target(2, 3),
    )


def _create_segmentation_benchmark(height: int, width: int) -> Benchmark:
    return Benchmark(
        "a mask from the merged U-Nets",
        _bind_subprocess("large_images.benchmark_segmentation", height, width),
        Target(1, 2),
    )


def _create_gpu_benchmark(preset: str) -> Benchmark:
    return Benchmark(
        f"an epoch on a GPU, the `{preset}` preset, against CUDA graphs",
        _bind_subprocess("gpu_epoch.benchmark_epoch", preset),
        Target(1, 2),
    )


def _benchmark_bfloat16(options: Options) -> Any:
    options = options._replace(precision="mixed_bfloat16")
    return run_in_fresh_process("train_step.benchmark_single_device", options, "strided")


def check_peak_memory(
    options: Options, names: tuple[str, ...] = ("strided", "quick", "iris")
) -> CheckResult:
    """Compare the peak training memory of each workload with stock Keras's.

    This runs in the parent process, which must not import Keras: child processes inherit its peak.
    """
    ratios, notes = {}, []
    for name in names:
        (rwnn_baseline, rwnn_peak), (stock_baseline, stock_peak) = (
            run_in_fresh_process("scaling.measure_peak_memory", options, name, use_stock_model)
            for use_stock_model in (False, True)
        )
        ratios[name] = rwnn_peak / stock_peak
        notes.append(
            f"`{name}` takes {rwnn_peak / 1e9:.2f} GB against {stock_peak / 1e9:.2f}, or "
            f"{(rwnn_peak - rwnn_baseline) / (stock_peak - stock_baseline):.2f}x "
            "without the imported libraries."
        )
    measured = ", ".join(f"`{name}` {ratio:.2f}" for name, ratio in ratios.items())
    return CheckResult(
        measured, f"at most {_MAX_MEMORY_RATIO}", max(ratios.values()) <= _MAX_MEMORY_RATIO, notes
    )


BENCHMARKS = {
    "paper": _create_step_benchmark("paper", "the paper's model, stem stride 1", Target(2.5, 4)),
    "mid": _create_step_benchmark("mid", "8 nodes, factor 2", Target(1.7, 2.5)),
    "deep": _create_step_benchmark("deep", "32 nodes, 3 stages, factor 2", Target(1.7, 2.5)),
    "quick": _create_step_benchmark("quick", "the `quick` preset with Muon", Target(1.5, 2)),
    "quick96": _create_step_benchmark("quick96", "the `quick` preset with Muon", Target(1.5, 2)),
    "bfloat16": Benchmark(
        "training step in bfloat16, the paper's model", _benchmark_bfloat16, Target(1.3, 2)
    ),
    "randwire": _create_step_benchmark("randwire", "Xie et al.'s small regime", Target(1.2, 2)),
    "unets": _create_step_benchmark("unets", "the merged U-Nets", Target(1.2, 2)),
    "accuracy": Benchmark("time to 90% accuracy", benchmark_time_to_target, Target(2, 3)),
    "digits": Benchmark("`rwnn train digits`", benchmark_digits, Target(1.5, 3)),
    "startup": Benchmark(
        "`rwnn predict` of one image from an export", benchmark_export_prediction, Target(2, 2)
    ),
    "gpu-paper": _create_gpu_benchmark("paper"),
    "gpu-quick": _create_gpu_benchmark("quick"),
    "paper64": _create_step_benchmark("paper64", "the paper's model", Target(2, 3)),
    "iris": _create_step_benchmark("iris", "the merged iris network", Target(2, 3)),
    "separable": _create_step_benchmark("separable", "8 separable nodes", Target(1, 2)),
    "features": Benchmark(
        "features of the default backbone",
        _bind_subprocess("large_images.benchmark_features"),
        Target(1, 2),
    ),
    "mask": _create_segmentation_benchmark(512, 512),
    "tiles": _create_segmentation_benchmark(2048, 3072),
    "predict": _create_predict_benchmark("strided", "the paper's model"),
    "ensemble": _create_predict_benchmark("ensemble", "an ensemble of 6"),
    "export": Benchmark(
        "the fastest export of the `quick` model",
        _bind_subprocess("inference.benchmark_exports", "quick"),
        Target(1, 1.5),
    ),
    "mirrored": Benchmark(
        "training step under MirroredStrategy, the paper's model",
        _bind_subprocess("train_step.benchmark_mirrored", "strided"),
        Target(1.5, 2),
    ),
    "memory": Benchmark("peak memory in training, over stock Keras's", check_peak_memory),
    "kernels": Benchmark(
        "worst speed-up of a layer of an untuned shape",
        _bind_subprocess("kernel_rule.check_kernel_selection"),
    ),
    "growth": Benchmark(
        "time per node at 320 nodes, over that at 32",
        _bind_subprocess("scaling.check_linear_growth"),
    ),
    "run": Benchmark(
        "share of `rwnn train` spent in steps", _bind_subprocess("whole_run.check_step_fraction")
    ),
}


def main(
    rows: Annotated[
        list[str] | None, typer.Argument(help=f"Any of {', '.join(BENCHMARKS)}.")
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Timed rounds per implementation.")] = 3,
    steps: Annotated[
        int | None, typer.Option(min=1, help="Batches per round; increase it on a GPU.")
    ] = None,
    precision: Literal["float32", "mixed_bfloat16"] = "float32",
    data: Annotated[
        str | None, typer.Option(help="CIFAR-10, for the rows `accuracy` and `run`.")
    ] = None,
    baseline: Annotated[
        Path | None,
        typer.Option(exists=True, help="A checkout of an earlier release, for the row `digits`."),
    ] = None,
    compile_peer: Annotated[
        bool, typer.Option(help="In the GPU rows, compile PyTorch's step before capturing it.")
    ] = True,
    variants: Annotated[
        bool, typer.Option(help="In the GPU rows, also time settings that are not defaults.")
    ] = False,
) -> None:
    """Run each benchmark in a separate process. Exit with status 1 if any fails."""
    if unknown := set(rows or ()) - set(BENCHMARKS):
        raise typer.BadParameter(
            f"{', '.join(sorted(unknown))} is not one of {', '.join(BENCHMARKS)}."
        )
    options = Options(rounds, steps, precision, data, baseline, compile_peer, variants)
    machine, peak_flops = run_in_fresh_process("machine.describe_machine", options)
    print(machine)
    print(
        f"\nTimes are milliseconds a batch in {precision}, each the median of {rounds} rounds. "
        "The speed-up is over the fastest peer of each round, with its range. The share of the "
        "peak counts the products of direct convolution, and then those really executed. "
        "Randomly wired models of the paper have a stem stride of 2 unless stated."
    )
    failed = False
    selected = [name for name in BENCHMARKS if not rows or name in rows]
    for is_comparison, names in groupby(selected, lambda name: BENCHMARKS[name].target is not None):
        print(f"\n{SPEED_HEADER if is_comparison else CHECKS_HEADER}", flush=True)
        notes = []
        for name in names:
            benchmark = BENCHMARKS[name]
            title = f"`{name}`: {benchmark.title}"
            try:
                result = benchmark.measure(options)
            except SkippedError as reason:
                cells = [title, f"skipped: {reason}"]
            except Exception as error:  # Continue with the remaining benchmarks.
                traceback.print_exc()
                cells, failed = [title, f"failed: {type(error).__name__}"], True
            else:
                cells = (
                    result.format_cells(title, benchmark.target, peak_flops)
                    if is_comparison
                    else result.format_cells(title)
                )
                notes.append(f"- `{name}`: {' '.join(result.notes)}")
            print(format_markdown_row(cells), flush=True)
        print("", *notes, sep="\n", flush=True)
    raise typer.Exit(int(failed))


if __name__ == "__main__":
    typer.run(main)
