"""Timing of implementations in alternating rounds, and the results as Markdown.

The parent process imports this module, so Keras is imported lazily.
"""

import gc
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

import numpy as np

COLUMNS = RWNN, STOCK, XLA, EAGER, COMPILED = (
    "keras-rwnn",
    "stock Keras",
    "Keras, XLA",
    "PyTorch",
    "PyTorch, compiled",
)


# Runs once and returns the seconds per batch.
Timer = Callable[[], float]

_TOLERANCE = 1e-4
_LOW_PRECISION_TOLERANCE = 0.1
_MAX_PEER_SLOWDOWN = 1.5
_LONG_ROUND_SECONDS = 30


class Target(NamedTuple):
    """The required and the desired speedup over the fastest peer."""

    minimum: float
    goal: float


class TrainingResult(NamedTuple):
    """The duration and final accuracies of one training run from scratch."""

    epochs: int
    seconds: float
    validation: float
    test: float


@dataclass
class SpeedResult:
    """Seconds per batch for each implementation and round. A dropped peer has fewer rounds.

    An implementation is named `"column"`, or `"column: variant"` if its column has several.
    `flop_counts` holds the operation count of one batch for each counting method.
    """

    workload: str
    seconds: dict[str, list[float]]
    notes: list[str]
    flop_counts: list[float] = field(default_factory=list)

    def get_fastest_variant(self, column: str) -> list[float] | None:
        variants = (times for name, times in self.seconds.items() if get_column(name) == column)
        return min(variants, key=median, default=None)

    def compute_speedups(self) -> list[float]:
        """Return each round's speedup of the fastest keras-rwnn variant over the fastest peer."""
        peers = [times for name, times in self.seconds.items() if get_column(name) != RWNN]
        return [
            min(times[round_index] for times in peers if round_index < len(times)) / rwnn_seconds
            for round_index, rwnn_seconds in enumerate(self.get_fastest_variant(RWNN) or ())
        ]

    def format_cells(self, title: str, target: Target, peak_flops: float) -> list[str]:
        ratios, rwnn_seconds = self.compute_speedups(), median(self.get_fastest_variant(RWNN) or ())
        ratio = median(ratios)
        other_peers = (
            f"; {name} takes {format_milliseconds(times)}"
            for name, times in self.seconds.items()
            if get_column(name) not in COLUMNS
        )
        return [
            f"{title} ({self.workload}{''.join(other_peers)})",
            *(
                format_milliseconds(times) if times else ""
                for times in map(self.get_fastest_variant, COLUMNS)
            ),
            f"**{ratio:.2f}** ({min(ratios):.2f} to {max(ratios):.2f})",
            *(f"{level:g}" for level in target),
            "yes, and the aim" if ratio >= target.goal else _format_status(ratio >= target.minimum),
            ", ".join(f"{count / rwnn_seconds / peak_flops:.0%}" for count in self.flop_counts),
        ]


@dataclass
class CheckResult:
    """A measured value and its limit."""

    measured: str
    limit: str
    passed: bool
    notes: list[str]

    def format_cells(self, title: str) -> list[str]:
        return [title, self.measured, self.limit, _format_status(self.passed)]


def get_column(implementation: str) -> str:
    return implementation.partition(":")[0]


def format_milliseconds(seconds: Sequence[float]) -> str:
    value = 1000 * median(seconds)
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def format_markdown_row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _format_status(passed: bool) -> str:
    return "yes" if passed else "**no**"


def format_markdown_header(*names: str) -> str:
    return f"{format_markdown_row(names)}\n{format_markdown_row('---' for _ in names)}"


SPEED_HEADER = format_markdown_header(
    "work", *COLUMNS, "speed-up", "must reach", "aim", "met", "share of peak"
)
CHECKS_HEADER = format_markdown_header("check", "measured", "limit", "met")


def create_timer(
    function: Callable[[], object], batch_count: int = 1, call_count: int = 1
) -> Timer:
    """Return a timer of `call_count` calls of `function`, each of `batch_count` batches."""

    def measure_seconds() -> float:
        start_time = time.perf_counter()
        for _ in range(call_count):
            function()
        return (time.perf_counter() - start_time) / (batch_count * call_count)

    return measure_seconds


def validate_outputs(expected: np.ndarray, outputs: Mapping[str, np.ndarray]) -> str:
    """Raise if `outputs` differ from `expected` beyond rounding. Return a note on the error."""
    import keras

    from keras_rwnn.backend import is_cpu_only

    scale = max(1.0, float(np.abs(expected).max()))
    errors = {
        name: float(np.abs(output - expected).max()) / scale for name, output in outputs.items()
    }
    # A GPU rounds the factors of float32 products to 10 bits.
    is_full_precision = keras.config.dtype_policy().name == "float32" and is_cpu_only()
    for name, error in errors.items():
        if not error <= (_TOLERANCE if is_full_precision else _LOW_PRECISION_TOLERANCE):
            raise ValueError(f"The outputs of {name} differ from the reference by {error:.2g}.")
    return f"Outputs agree to {max(errors.values()):.0e}."


def compare_speed(
    workload: str,
    timers: Mapping[str, Timer],
    rounds: int,
    *extra_notes: str,
    is_warmed_up: bool = False,
) -> SpeedResult:
    """Run `timers` alternately for `rounds` rounds. `is_warmed_up` skips the first warm-up."""
    if not is_warmed_up:
        _run_round(timers)  # Traces and compiles.
    # Otherwise a full garbage collection over the traced graphs runs inside a timed call.
    gc.collect()
    gc.freeze()
    start_time = time.perf_counter()
    warmup_round = _run_round(timers)
    # Allocators still grow in the second round, which is negligible only if it is long.
    first_round = (
        warmup_round
        if time.perf_counter() - start_time > _LONG_ROUND_SECONDS
        else _run_round(timers)
    )

    # Use the minimum of two rounds, so that one outlier cannot drop the fastest peer.
    peers = {
        name: min(warmup_round[name], first_round[name])
        for name in timers
        if get_column(name) != RWNN
    }
    dropped = [
        name
        for name, duration in peers.items()
        if duration > _MAX_PEER_SLOWDOWN * min(peers.values())
    ]
    active_timers = {name: timer for name, timer in timers.items() if name not in dropped}
    round_timings = [first_round, *(_run_round(active_timers) for _ in range(rounds - 1))]
    seconds = {
        name: [timings[name] for timings in round_timings if name in timings] for name in timers
    }

    notes = [f"{name}, {format_milliseconds(seconds[name])} ms." for name in timers if ":" in name]
    if dropped and rounds > 1:
        notes.append(
            f"Timed once, being over {_MAX_PEER_SLOWDOWN}x the fastest peer: {'; '.join(dropped)}."
        )
    return SpeedResult(workload, seconds, [*extra_notes, *notes])


def _run_round(timers: Mapping[str, Timer]) -> dict[str, float]:
    seconds = {}
    for name, timer in timers.items():
        _wait_until_idle()
        seconds[name] = timer()
    return seconds


def _wait_until_idle(interval: float = 0.01, max_polls: int = 100) -> None:
    """Wait until thread pools stop spinning, since they occupy cores after their work ends."""
    for _ in range(max_polls):
        cpu_time = time.process_time()
        time.sleep(interval)
        if time.process_time() - cpu_time < interval / 10:
            return
