"""Print, as Markdown, the validation accuracy for each value that the DCL paper leaves open.

python scripts/benchmarks/paper_choices.py CIFAR-10/ --images 2000 --filters 20 --stem-stride 2

Each row changes one value of `--preset paper`. The test images are not used.
"""

from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean
from typing import Annotated, Any

import numpy as np
import typer
from measurement import format_markdown_header, format_markdown_row
from rwnn_cli.console import import_keras_silently

PositiveInt = Annotated[int, typer.Option(min=1)]

_MAX_VALIDATION_IMAGES = 10_000
_CHANGES: tuple[dict[str, float], ...] = (
    {},
    *({"l2": value} for value in (5e-5, 1e-3)),
    *({"dropout": value} for value in (0.0, 0.2)),
    {"shift": 0.0625},
    {"rotate": 5.0},
)


def iter_rows(source: str, images: int, seeds: int, options: dict[str, Any]) -> Iterator[list[str]]:
    """Yield each change, with the mean training accuracy and each seed's validation accuracy."""
    import keras_rwnn as rwnn
    from keras_rwnn.runs.chains import build_and_compile, create_standardization, get_fit_arguments
    from keras_rwnn.runs.scoring import compute_accuracy, predict_probabilities
    from keras_rwnn.runs.settings import ARCHITECTURE_SETTINGS, Settings

    data = rwnn.load_images(source, near_duplicates=False)
    rows = np.random.default_rng(0).permutation(len(data.train))
    train, unused = (
        data.train.subset(np.sort(part))
        for part in (rows[:images], rows[images:][-_MAX_VALIDATION_IMAGES:])
    )
    validation = max(data.validation, unused, key=len)  # More images give a more precise score.
    base = Settings(preset="paper", method="independent", length=1, **options).completed(data)

    def compute_accuracies(change: dict[str, Any], seed: int) -> list[float]:
        penalty = {name: value for name, value in change.items() if name == "l2"}
        settings = replace(base, **{name: change[name] for name in change.keys() - penalty})
        chain = build_and_compile(
            settings,
            lambda: rwnn.build_chain(
                data.form.shape,
                len(data.class_names),
                preprocessing=create_standardization(train),
                seed=seed,
                **{name: getattr(settings, name) for name in ARCHITECTURE_SETTINGS},
                **penalty,
            ),
        )
        chain.fit(**get_fit_arguments(settings, train, validation.subset(slice(0))), verbose=0)
        return [
            100 * compute_accuracy(predict_probabilities(chain[0], split), split.y)
            for split in (train, validation)
        ]

    for change in _CHANGES:
        training, held_out = zip(
            *(compute_accuracies(change, s) for s in range(seeds)), strict=True
        )
        label = ", ".join(f"`{name}={value:g}`" for name, value in change.items()) or "none"
        yield [label, f"{fmean(training):.1f}", ", ".join(f"{value:.1f}" for value in held_out)]


def main(
    data: str,
    images: Annotated[int, typer.Option(min=1, help="The number of training images.")] = 48_000,
    seeds: PositiveInt = 1,
    nodes: PositiveInt = 6,
    filters: PositiveInt = 78,
    head_filters: PositiveInt = 128,
    stem_stride: PositiveInt = 1,
    epochs: PositiveInt = 60,
    precision: str = "float32",
) -> None:
    """Train one network with factor 2 for each change and seed."""
    import_keras_silently()
    options = {"nodes": nodes, "filters": filters, "factor": 2, "head_filters": head_filters}
    schedule = {"epochs": epochs, "interval": epochs, "decay_every": -(-epochs // 3)}
    print(format_markdown_header("change", "training accuracy, %", "validation accuracy, %"))
    for cells in iter_rows(
        data,
        images,
        seeds,
        options | schedule | {"stem_stride": stem_stride, "precision": precision},
    ):
        print(format_markdown_row(cells), flush=True)


if __name__ == "__main__":
    typer.run(main)
