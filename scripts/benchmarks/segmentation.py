"""Compare the merged network of `--task segment` with its parents and with a plain U-Net.

    python scripts/benchmarks/segmentation.py drive=DRIVE/datasets eyes=IrisEye --out trials \\
        --masks drive=1st_manual --seeds 3

All networks have the same parameter count, data pipeline and loss. `unet` has the task's recipe,
and `unet-adam` has Adam instead of its optimizer. Both train for as long as the merged network:
their steps are its steps times the ratio of the step times, which is measured unless --step-ratio
gives it. Results in --out are reused, and several processes with one --out share the work.
"""

import argparse
import ast
import json
import tempfile
import time
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import mean, stdev
from typing import Any

import filelock
import keras

from keras_rwnn.models.merge.architectures import build_unet
from keras_rwnn.models.receptive_field import create_segmenter
from keras_rwnn.runs.segmentation import SegmentationTask
from keras_rwnn.runs.segmentation_scoring import count_outcomes, summarize_counts
from keras_rwnn.storage.atomic import atomic_write

_MERGED, _UNET, _ADAM_UNET = "spdnn", "unet", "unet-adam"
_NETWORKS = (_MERGED, _UNET, _ADAM_UNET, "parent1", "parent2", "parent3")
_ADAM_LEARNING_RATE = 0.01
_TIMED_STEPS = 30


class BenchmarkTask(SegmentationTask):
    """The segmentation task, for one network at a time and without stored outputs."""

    def __init__(self, source: str, options: dict[str, Any]) -> None:
        super().__init__(source, Path(), lambda _: None, options)
        self.network = _MERGED
        self.prepare(None)
        self.default_settings = self.resolved

    def create_optimizer(self) -> keras.Optimizer:
        if self.network == _ADAM_UNET:
            return keras.optimizers.Adam(self.resolved.learning_rate)
        return super().create_optimizer()

    def select_network(self, network: str, seed: int, step_ratio: float = 1) -> None:
        """Build `network` as the only one to train, with `step_ratio` times the default steps."""
        self.network, defaults = network, self.default_settings
        self.settings = replace(self.settings, seed=seed)
        self.resolved = replace(
            defaults,
            seed=seed,
            steps_per_epoch=round(step_ratio * defaults.steps_per_epoch),
            learning_rate=_ADAM_LEARNING_RATE if network == _ADAM_UNET else defaults.learning_rate,
        )
        if network in (_UNET, _ADAM_UNET):
            keras.utils.set_random_seed(seed)
            self.models = {network: build_unet(**self.get_builder_options())}
        else:
            self.build_models()
            self.models = {network: self.models[network]}

    def measure_step_seconds(self, network: str) -> float:
        """Return the median time of a training step of `network`."""
        self.select_network(network, seed=0)
        return self.time_steps(self.create_fit_arguments(), _TIMED_STEPS)[network]

    def run_trial(self, split_name: str) -> dict[str, Any]:
        """Train the selected network, and return its scores on one split."""
        start_time = time.perf_counter()
        with tempfile.TemporaryDirectory() as directory:
            self.checkpoint_directory = Path(directory)
            self.train()
        seconds = time.perf_counter() - start_time
        model, training = self.finalize_network(self.network)
        segmenters = {self.network: create_segmenter(model, **self.spec_fields)}
        rows = getattr(self.split, split_name)
        scores = summarize_counts(count_outcomes(segmenters, self.data, rows, self.progress))
        return {
            "f1": scores["models"][self.network]["f1"],
            "pooled_f1": scores["pooled"][self.network]["f1"],
            "steps": self.epochs * self.resolved.steps_per_epoch,
            "seconds": seconds,
            **training,
        }


def write_json(path: Path, content: object) -> None:
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(json.dumps(content))


def get_step_ratios(task: BenchmarkTask, path: Path) -> dict[str, float]:
    """Return each U-Net's steps in the time of one step of the merged network, stored at `path`."""
    with filelock.FileLock(path.with_suffix(".lock")):
        if not path.exists():
            seconds = {name: task.measure_step_seconds(name) for name in _NETWORKS[:3]}
            write_json(path, {name: seconds[_MERGED] / seconds[name] for name in _NETWORKS[1:3]})
    return dict(json.loads(path.read_text()))


def run_missing_trials(arguments: argparse.Namespace, name: str, source: str) -> None:
    """Run the trials of one data set that have no result, and that no other process has locked."""
    options = {key: ast.literal_eval(text) for key, text in map(split_assignment, arguments.set)}
    options["masks"] = dict(map(split_assignment, arguments.masks)).get(name)
    step_ratios = {key: float(text) for key, text in map(split_assignment, arguments.step_ratio)}
    task = None
    for seed, network in product(range(arguments.seeds), arguments.networks):
        path = get_result_path(arguments, name, seed, network)
        try:
            lock = filelock.FileLock(path.with_suffix(".lock")).acquire(blocking=False)
        except filelock.Timeout:
            continue
        with lock:
            if path.exists():
                continue
            task = task or BenchmarkTask(source, options)
            step_ratio = step_ratios.get(network, 1)
            if network in (_UNET, _ADAM_UNET) and network not in step_ratios:
                step_ratio = get_step_ratios(task, arguments.out / f"{name}-ratios.json")[network]
            task.select_network(network, seed, step_ratio)
            write_json(path, task.run_trial(arguments.split))


def get_result_path(arguments: argparse.Namespace, name: str, seed: int, network: str) -> Path:
    variant = "".join(f"-{assignment}" for assignment in sorted(arguments.set))
    return Path(arguments.out, f"{name}-{arguments.split}{variant}-{network}-{seed}.json")


def format_row(name: str, network: str, results: list[dict[str, Any]]) -> str:
    cells = [name, network, str(len(results))]
    cells += [f"{results[0][key]:,}" for key in ("parameters", "steps")]
    for key in ("f1", "pooled_f1"):
        values = [result[key] for result in results]
        cells.append(f"{mean(values):.3f}" + (f" ± {stdev(values):.3f}" if len(values) > 1 else ""))
    return f"| {' | '.join(cells)} | {mean(result['seconds'] for result in results):.0f} |"


def split_assignment(text: str) -> tuple[str, str]:
    key, _, value = text.partition("=")
    return key, value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("sources", nargs="+", metavar="NAME=DIR")
    add("--out", type=Path, required=True)
    add("--masks", action="append", default=[], metavar="NAME=MASKS")
    add("--seeds", type=int, default=3)
    add("--networks", nargs="+", choices=_NETWORKS, default=_NETWORKS)
    add("--split", choices=("test", "validation"), default="test", help="the images to score")
    add("--set", action="append", default=[], metavar="SETTING=VALUE", help="such as epochs=3")
    add("--step-ratio", action="append", default=[], metavar="NETWORK=RATIO")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    sources = dict(map(split_assignment, arguments.sources))
    for name, source in sources.items():
        run_missing_trials(arguments, name, source)

    print("| set | network | seeds | parameters | steps | mean F1 | pooled F1 | seconds |")
    print("| --- " * 8 + "|")
    for name, network in product(sources, arguments.networks):
        paths = (get_result_path(arguments, name, seed, network) for seed in range(arguments.seeds))
        if results := [json.loads(path.read_text()) for path in paths if path.exists()]:
            print(format_row(name, network, results))


if __name__ == "__main__":
    main()
