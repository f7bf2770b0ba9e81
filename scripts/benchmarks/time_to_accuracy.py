"""Print, as Markdown, the time to a target accuracy of the `quick` preset and a ResNet-20.

python scripts/benchmarks/time_to_accuracy.py CIFAR-10/
"""

import time
from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter
from typing import Annotated, Literal, NamedTuple, cast

import measurement
import typer
from fresh_process import Options, SkippedError, run_in_fresh_process
from measurement import (
    COMPILED,
    SpeedResult,
    TrainingResult,
    format_markdown_header,
    format_markdown_row,
)

RWNN, PEER = "`quick`, `--length 1`", "ResNet-20, PyTorch"
_EPOCHS_FACTOR = 3  # A guess of the epochs to 90%, over those to 85%.
_MAX_EPOCHS = 60


class Candidate(NamedTuple):
    function_name: str
    initial_epochs: int  # The epochs to 85% on CIFAR-10. Affects only the length of the search.


CANDIDATES = {
    RWNN: Candidate("time_to_accuracy.train_quick_preset", 4),
    PEER: Candidate("resnet20.train_resnet20", 6),
}


def train_quick_preset(options: Options, epochs: int, seed: int) -> TrainingResult:
    """Train the model of `rwnn train --length 1`. Building and tracing time is included."""
    import keras_rwnn as rwnn
    from keras_rwnn.runs.chains import build_compiled_chain, get_fit_arguments
    from keras_rwnn.runs.settings import Settings

    data = rwnn.load_images(str(options.data))
    requested = Settings(epochs=epochs, seed=seed, length=1, precision=options.precision)
    settings = requested.completed(data)
    start_time = time.perf_counter()
    chain = build_compiled_chain(settings, data)
    chain.fit(
        **get_fit_arguments(settings, data.train, data.validation.subset(slice(0))), verbose=0
    )
    seconds = time.perf_counter() - start_time
    accuracies = []
    for split in (data.validation, data.test):
        probabilities = chain[0].predict(rwnn.batches(split.x, batch_size=256), verbose=0)
        accuracies.append(float((probabilities.argmax(-1) == split.y).mean()))
    return TrainingResult(epochs, seconds, *accuracies)


def search_epochs(
    run_training: Callable[[int], TrainingResult], epochs: int, target: float, max_epochs: int
) -> Iterator[TrainingResult]:
    """Yield results of runs from scratch, until the minimum epoch count for `target` is known."""
    epochs = min(epochs, max_epochs)
    first_result = run_training(epochs)
    yield first_result
    reached = first_result.validation >= target
    for next_epochs in range(epochs - 1, 0, -1) if reached else range(epochs + 1, max_epochs + 1):
        result = run_training(next_epochs)
        yield result
        if (result.validation >= target) != reached:
            return


def benchmark_time_to_target(options: Options, target: float = 0.9) -> SpeedResult:
    """Time each candidate's shortest run that reaches `target`, with a seed for each round."""
    if options.data is None:
        raise SkippedError("requires `--data`")
    seconds: dict[str, list[float]] = {}
    notes = []
    for name, column in ((RWNN, measurement.RWNN), (PEER, COMPILED)):
        candidate = CANDIDATES[name]
        epochs, shortest_runs = _EPOCHS_FACTOR * candidate.initial_epochs, []
        for seed in range(options.rounds):
            run_training = partial(_run_candidate, candidate, options, seed)
            results = search_epochs(run_training, epochs, target, _MAX_EPOCHS)
            if not (passing := [result for result in results if result.validation >= target]):
                raise ValueError(f"{name} is below {target:.0%} after {_MAX_EPOCHS} epochs.")
            shortest_runs.append(min(passing, key=attrgetter("epochs")))
            epochs = shortest_runs[-1].epochs
        seconds[column] = [result.seconds for result in shortest_runs]
        notes.append(f"{name}: {', '.join(str(run.epochs) for run in shortest_runs)} epochs.")
    return SpeedResult("a whole run, against ResNet-20", seconds, notes)


def _run_candidate(
    candidate: Candidate, options: Options, seed: int, epochs: int
) -> TrainingResult:
    return cast(
        TrainingResult, run_in_fresh_process(candidate.function_name, options, epochs, seed)
    )


def main(
    data: str,
    target: Annotated[
        float, typer.Option(min=0, max=1, help="The validation accuracy to reach.")
    ] = 0.85,
    most_epochs: Annotated[int, typer.Option(min=1)] = 30,
    epochs: Annotated[
        tuple[int, int] | None,
        typer.Option(min=1, help="Run each model once, with these epoch counts."),
    ] = None,
    seed: int = 0,
    precision: Literal["float32", "mixed_bfloat16"] = "float32",
) -> None:
    """Find the minimum epoch count of each model. Each run uses a separate process."""
    options = Options(precision=precision, data=data)
    print(run_in_fresh_process("machine.describe_machine", options)[0], end="\n\n")
    print(format_markdown_header("contender", "epochs", "seconds", "validation", "test"))
    best: dict[str, TrainingResult] = {}
    for index, (name, candidate) in enumerate(CANDIDATES.items()):
        run_training = partial(_run_candidate, candidate, options, seed)
        results = search_epochs(run_training, candidate.initial_epochs, target, most_epochs)
        for result in [run_training(epochs[index])] if epochs else results:
            scores = (f"{result.validation:.1%}", f"{result.test:.1%}")
            print(
                format_markdown_row([name, str(result.epochs), f"{result.seconds:.0f}", *scores]),
                flush=True,
            )
            if result.validation >= target:
                best[name] = result
    if epochs:  # Neither run need be the shortest, so their ratio is not the speed-up.
        return
    print()
    if below_target := [name for name in CANDIDATES if name not in best]:
        print(f"Not at {target:.0%} in {most_epochs} epochs: {'; '.join(below_target)}.")
    else:
        print(f"Speed-up: {best[PEER].seconds / best[RWNN].seconds:.2f}.")


if __name__ == "__main__":
    typer.run(main)
