"""Compare the default `rwnn train` with fine-tuning and with logistic regression, on photo sets.

    python scripts/benchmarks/photos.py --out trials ants=ants_and_bees/ beans=beans/data \\
        solar=elpv/labels.csv --label solar=2 --seeds ants=3

Each contender is a whole command on the same three splits. Results in --out are reused.
The exit status is 1 if a target is missed.
"""

import argparse
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path
from statistics import mean, stdev
from typing import NamedTuple

from rwnn_cli.console import import_keras_silently

_RWNN = "rwnn"
_FINE_TUNING = "fine-tuning"
_PEERS = (_FINE_TUNING, "logistic-regression")
_CONTENDERS = (_RWNN, *_PEERS)
_MAX_DEFICIT = 0.02
_MAX_TIME_RATIO = 0.5
_MIN_TIMED_IMAGES = 1000


class Result(NamedTuple):
    """The test accuracy and wall time of one command, and the size of its data set."""

    accuracy: float
    seconds: float
    image_count: int


def write_splits(source: str, label: str | None, seed: int, directory: Path) -> None:
    """Copy the files of `source` into train/, val/ and test/, as `load_images` splits them."""
    import_keras_silently()
    from keras_rwnn import load_images

    data = load_images(source, label=label, seed=seed)
    root = Path(data.source) if Path(data.source).is_dir() else Path(data.source).parent
    staging_directory = directory.with_suffix(".partial")
    shutil.rmtree(staging_directory, ignore_errors=True)
    for name, images in (("train", data.train), ("val", data.validation), ("test", data.test)):
        for index, (path, class_index) in enumerate(zip(images.names, images.y, strict=True)):
            target = staging_directory / name / f"class{class_index}" / f"{name}{index}"
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(root / path, target.with_suffix(Path(path).suffix))
    staging_directory.rename(directory)


def run_contender(contender: str, splits_directory: Path, seed: int) -> Result:
    run_directory = splits_directory.with_name("run")
    if contender == _RWNN:
        shutil.rmtree(run_directory, ignore_errors=True)
        command = ["-m", "rwnn_cli", "train", str(splits_directory), "--out", str(run_directory)]
    else:
        command = [
            str(Path(__file__).with_name("photo_peers.py")),
            contender,
            str(splits_directory),
        ]
    start_time = time.perf_counter()
    output = subprocess.check_output([sys.executable, *command, "--seed", str(seed)], text=True)
    seconds = time.perf_counter() - start_time
    if contender == _RWNN:
        members = json.loads((run_directory / "results.json").read_text())["members"]
        accuracy = min(members, key=lambda member: member["parameters"])["accuracy"]
    else:
        accuracy = float(output)
    return Result(accuracy, seconds, len(list(splits_directory.glob("*/*/*"))))


def get_result(
    contender: str, source: str, label: str | None, seed: int, directory: Path
) -> Result:
    """Return the result stored in `directory`, after running the contender if there is none."""
    result_path, splits_directory = directory / f"{contender}.json", directory / "splits"
    if not result_path.exists():
        if not splits_directory.exists():
            write_splits(source, label, seed, splits_directory)
        result_path.write_text(json.dumps(run_contender(contender, splits_directory, seed)))
    return Result(*json.loads(result_path.read_text()))


def format_cell(results: list[Result]) -> str:
    percentages = [100 * result.accuracy for result in results]
    spread = f" ± {stdev(percentages):.1f}" if len(results) > 1 else ""
    return f"{mean(percentages):.1f}{spread} in {mean(r.seconds for r in results):.0f} s"


def list_missed_targets(results: dict[str, dict[str, list[Result]]]) -> list[str]:
    """Return a message for each missed target. `results` is indexed by set, then by contender."""
    missed = []
    totals = dict.fromkeys(_CONTENDERS, 0.0)
    for name, by_contender in results.items():
        accuracies = {c: mean(r.accuracy for r in runs) for c, runs in by_contender.items()}
        seconds = {c: mean(r.seconds for r in runs) for c, runs in by_contender.items()}
        totals = {contender: totals[contender] + accuracies[contender] for contender in totals}
        if (deficit := max(accuracies.values()) - accuracies[_RWNN]) > _MAX_DEFICIT:
            missed.append(f"{name}: {100 * deficit:.1f} points behind the better peer.")
        ratio = seconds[_RWNN] / seconds[_FINE_TUNING]
        if by_contender[_RWNN][0].image_count > _MIN_TIMED_IMAGES and ratio > _MAX_TIME_RATIO:
            missed.append(f"{name}: {ratio:.2f} of the time of fine-tuning.")
    return missed + [f"Mean accuracy is below {p}'s." for p in _PEERS if totals[p] > totals[_RWNN]]


def parse_assignments(texts: list[str]) -> dict[str, str]:
    return dict(text.split("=", 1) for text in texts)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sources", nargs="+", metavar="NAME=SOURCE")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--label", action="append", default=[], metavar="NAME=LABEL")
    parser.add_argument("--seeds", action="append", default=[], metavar="NAME=COUNT")
    parser.add_argument("--contenders", nargs="+", choices=_CONTENDERS, default=_CONTENDERS)
    arguments = parser.parse_args()
    labels, seed_counts = parse_assignments(arguments.label), parse_assignments(arguments.seeds)
    print("| set |", " | ".join(arguments.contenders), "|")
    print("| --- " * (len(arguments.contenders) + 1) + "|", flush=True)
    results = {}
    for name, source in parse_assignments(arguments.sources).items():
        results[name] = {
            contender: [
                get_result(
                    contender, source, labels.get(name), seed, arguments.out / f"{name}-{seed}"
                )
                for seed in range(int(seed_counts.get(name, 1)))
            ]
            for contender in arguments.contenders
        }
        print(f"| {name} |", " | ".join(map(format_cell, results[name].values())), "|", flush=True)
    missed = list_missed_targets(results) if set(arguments.contenders) == set(_CONTENDERS) else []
    print(*missed, sep="\n")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
