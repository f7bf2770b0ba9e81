"""The semi-parallel paper's experiment: its parents and its recipe, on images of irises."""

import math
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import keras
import numpy as np
from matplotlib.figure import Figure

from keras_rwnn.analysis.keras_metrics import F1
from keras_rwnn.analysis.plots.segmentation import (
    plot_losses,
    plot_masks,
    plot_mean_scores,
    plot_score_histograms,
)
from keras_rwnn.analysis.segmentation_metrics import ConfusionCounts
from keras_rwnn.data.augmentation import Augment, LowQuality
from keras_rwnn.data.disk_array import select_rows
from keras_rwnn.data.eyes import synthetic_eyes
from keras_rwnn.data.mask_encoding import MaskEncoding
from keras_rwnn.data.sources import ArraySource
from keras_rwnn.data.tiled_prediction import SegmentationSpec
from keras_rwnn.distribution import get_strategy_scope
from keras_rwnn.models.merge.architectures import iris_parents
from keras_rwnn.models.merge.plan import MergePlan
from keras_rwnn.progress import ProgressCallback, open_progress
from keras_rwnn.runs.iris_data import read_iris_data
from keras_rwnn.runs.iris_settings import IrisScale, IrisSettings
from keras_rwnn.runs.run import Run, select_evenly_spaced
from keras_rwnn.runs.segmentation_data import LabeledImages, validate_source
from keras_rwnn.runs.segmentation_parents import adapt_parents, load_parents
from keras_rwnn.runs.segmentation_report import MERGED_NAME
from keras_rwnn.runs.segmentation_scoring import iter_predictions
from keras_rwnn.runs.semi_parallel import SemiParallelTask, describe_source
from keras_rwnn.training.chain import Chain
from keras_rwnn.training.methods import Independent
from keras_rwnn.validation import StrPath

_HALF_LEARNING_RATE_EPOCH = 3
_UNLIMITED_EPOCHS = 10**9
_PLOTTED_MASK_COUNT = 6


@dataclass(frozen=True)
class _IrisAugmentation:
    stored_id: ClassVar[str] = "_EyeAugmentation"

    low_quality: bool

    def __call__(
        self, images: np.ndarray, masks: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        images, masks = Augment()(images, masks, rng)
        return LowQuality()(images, masks, rng) if self.low_quality else (images, masks)


class IrisTask(SemiParallelTask):
    """Segments irises in whole images of one size, at which they are also scored."""

    name = "iris"
    settings: IrisSettings

    def prepare(self, stored_manifest: Mapping[str, Any] | None) -> None:
        self.validate_options(self.options, IrisSettings)
        self.settings = settings = IrisSettings(self.source, **self.options)
        self.epochs = settings.scale.epochs
        root = None if self.source is None else validate_source(self.source)
        keras.utils.set_random_seed(settings.seed)
        with get_strategy_scope():
            parents = build_parents(settings, self.progress)
            self.plan = MergePlan(parents, settings.parameters or "mean")
            self.set_models(parents, self.plan.build(MERGED_NAME))
        shape = parents[0].input_shape[1:]
        pairs, self.split = read_iris_data(settings, shape, stored_manifest, self.progress)
        self.data = LabeledImages(pairs, root)
        self.class_names = ["background", "iris"]
        self.spec_fields = self.get_spec_fields({}, parents[0])

    def get_identity(self) -> dict[str, Any]:
        settings, scale = self.settings, self.settings.scale
        return {
            "settings": {
                "size": self.data.pairs.images.shape[1:3],
                "parameters": settings.parameters if settings.parents else scale.parameters,
                "parents": self.hash_parent_files(),
                "learning_rate": scale.learning_rate,
                "batch_size": settings.batch_size,
                "low_quality": settings.low_quality,
                "seed": settings.seed,
                "split_seed": settings.split_seed,
                "pixel_range": settings.pixel_range,
            },
            "data": {"synthetic": settings.data is None, **self.describe_data()},
        }

    def get_resolved_settings(self) -> IrisScale:
        return self.settings.scale

    def count_working_pixels(self, rows: np.ndarray) -> float:
        return len(rows) * math.prod(self.data.pairs.images.shape[1:3])

    def compile_chain(self, chain: Chain) -> None:
        rate = self.settings.scale.learning_rate
        optimizer = keras.optimizers.SGD(rate, momentum=0.9, nesterov=True)
        chain.compile(optimizer, "binary_crossentropy", metrics=[F1()])

    def create_fit_arguments(self) -> dict[str, Any]:
        settings, pairs = self.settings, self.data.pairs
        initial_rate = settings.scale.learning_rate
        training, validation = (
            ArraySource(
                [select_rows(pairs.images, rows), select_rows(pairs.masks, rows)],
                settings.batch_size,
                steps=None,
            )
            for rows in (self.split.train, self.split.validation)
        )
        callbacks = [
            # Independent of `epochs`, so that a run can be extended.
            keras.callbacks.LearningRateScheduler(
                lambda epoch, _: initial_rate / (1 + epoch / _HALF_LEARNING_RATE_EPOCH)
            ),
            # Never stops training; it restores the best validation epoch.
            keras.callbacks.EarlyStopping(patience=_UNLIMITED_EPOCHS, restore_best_weights=True),
        ]
        return {
            "x": training,
            "validation_data": validation,
            "method": Independent(),
            "augment": _IrisAugmentation(settings.low_quality),
            "callbacks": callbacks,
        }

    def apply_validation(self, model: keras.Model, history: Mapping[str, Any]) -> dict[str, Any]:
        best_index = int(np.argmin(history["val_loss"]))
        return {
            "best_epoch": best_index + 1,
            **{key: float(history[key][best_index]) for key in ("val_loss", "val_f1")},
        }

    def plot_figures(self, counts: Mapping[str, ConfusionCounts]) -> Iterator[tuple[str, Figure]]:
        yield from super().plot_figures(counts)
        test_rows, data_name = self.split.test, describe_source(self.data)
        scores = {name: model_counts.score_images() for name, model_counts in counts.items()}
        caption = f"{len(test_rows):,} test images of {data_name}"
        yield "losses", plot_losses(self.histories, f"Binary cross-entropy on {data_name}")
        yield "comparison", plot_mean_scores(scores, caption)
        for name, model_scores in scores.items():
            yield f"histograms_{name}", plot_score_histograms(model_scores, f"{name}: {caption}")

        ranks = select_evenly_spaced(len(test_rows), _PLOTTED_MASK_COUNT)
        rows = test_rows[np.argsort(scores[MERGED_NAME]["f1"])[ranks]]
        examples = {
            name: np.stack([mask for *_, mask in iter_predictions(segmenter, self.data, rows)])
            for name, segmenter in self.segmenters.items()
        }
        title = f"Test images of {data_name}, from the worst F1 of {MERGED_NAME} to its best"
        pairs = self.data.pairs
        yield "masks", plot_masks(pairs.images[rows], pairs.masks[rows], examples, title)

    @classmethod
    def get_spec_fields(cls, manifest: Mapping[str, Any], model: keras.Model) -> dict[str, Any]:
        return {"size": tuple(model.input_shape[1:3]), "encoding": MaskEncoding()}

    @classmethod
    def get_scored_shape(cls, spec: SegmentationSpec) -> tuple[int, int, int]:
        return (*spec.tiling.tile_size, spec.channels)

    @classmethod
    def read_own_data(
        cls, run: Run, spec: SegmentationSpec, names: Container[str]
    ) -> LabeledImages:
        if not run.manifest["data"]["synthetic"]:
            return super().read_own_data(run, spec, names)
        return LabeledImages(synthetic_eyes(size=spec.tiling.tile_size, channels=spec.channels))

    @classmethod
    def read_own_images(
        cls, run: Run, spec: SegmentationSpec, names: Sequence[str]
    ) -> Iterator[np.ndarray]:
        if not run.manifest["data"]["synthetic"]:
            return super().read_own_images(run, spec, names)
        data = cls.read_own_data(run, spec, names)
        return (data.read_image(row, spec) for row in data.find_rows(names))


def build_parents(settings: IrisSettings, progress: ProgressCallback) -> list[keras.Model]:
    """Return the paper's parents or the user's, all on one input shape."""
    models, shape = load_parents(settings.parents)
    scale = settings.scale
    if shape is None:
        # Exposure differs more between people than between iris and skin, so each image is
        # brought to mean 0 and variance 1.
        standardization = keras.layers.GroupNormalization(
            1, center=False, scale=False, name="standardise", dtype="float32"
        )
        return iris_parents((*scale.size, 1), scale.parameters, preprocessing=standardization)
    size = settings.size or (scale.size if None in shape else shape[:2])
    return adapt_parents(models, settings.parents, (*size, shape[-1]), 1, progress)


def run_iris(
    data: StrPath | None,
    out: StrPath,
    *,
    verbose: int = 1,
    progress: ProgressCallback | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Train and test the parents and the merged network, and return what `results.json` holds.

    The same call resumes an interrupted run, and more `epochs` extend a finished one.

    Args:
        data: A directory that `load_pairs` reads, or None for synthetic eyes.
        out: A new or empty directory, or the directory of this run.
        verbose: 0 is silent.
        progress: Receives each event, instead of the display on stderr.
        **settings: The options of the script, which are the fields of `IrisSettings`.
    """
    with open_progress(progress, verbose) as progress:
        IrisTask(data, Path(out), progress, settings).execute()
    return Run(out).results
