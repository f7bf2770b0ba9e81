"""The segmentation task: U-Nets and their merge, at the resolution that the masks need."""

import math
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import keras
import numpy as np

from keras_rwnn.data.augmentation import PatchAugment
from keras_rwnn.data.disk_array import iter_blocks, select_rows
from keras_rwnn.data.mask_conversion import (
    IGNORED,
    MaskConversion,
    MaskStatistics,
    infer_mask_conversion,
    renumber_classes,
)
from keras_rwnn.data.mask_encoding import MaskEncoding
from keras_rwnn.data.mask_geometry import select_sample_rows
from keras_rwnn.data.pairs import count_class_pixels, describe_class_shares, read_pairs
from keras_rwnn.data.patches import PatchSource, PatchStore
from keras_rwnn.data.pixel_conversion import PixelConversion
from keras_rwnn.data.ragged_array import RaggedArray
from keras_rwnn.data.sources import ArraySource
from keras_rwnn.distribution import get_strategy_scope
from keras_rwnn.models.merge.architectures import build_unet_parents
from keras_rwnn.models.merge.plan import MergePlan
from keras_rwnn.models.receptive_field import create_segmenter
from keras_rwnn.progress import ItemCount
from keras_rwnn.runs.history import TENSORBOARD_NAME, add_tensorboard_logging, validate_tensorboard
from keras_rwnn.runs.lifecycle import MANIFEST_NAME, is_from_another_release
from keras_rwnn.runs.segmentation_data import (
    THUMBNAIL_SHAPE,
    LabeledImages,
    count_classes,
    create_pair_options,
    report_left_out,
    restore_split,
    validate_source,
)
from keras_rwnn.runs.segmentation_parents import InputShape, adapt_parents, load_parents
from keras_rwnn.runs.segmentation_report import MERGED_NAME
from keras_rwnn.runs.segmentation_settings import (
    DataSummary,
    ResolvedSegmentationSettings,
    SegmentationSettings,
    count_working_pixels,
    resolve_settings,
)
from keras_rwnn.runs.semi_parallel import SemiParallelTask
from keras_rwnn.training.callbacks import OneCycle
from keras_rwnn.training.chain import Chain
from keras_rwnn.training.decision_threshold import calibrate_threshold
from keras_rwnn.training.member_callbacks import create_member_callbacks
from keras_rwnn.training.methods import Independent
from keras_rwnn.training.optimizers import ConvMuon
from keras_rwnn.training.segmentation_loss import CrossEntropyDice, LabeledF1

_KERNEL_DECAY = 0.05
_VALIDATION_BATCH_COUNT = 16
_CALIBRATION_PIXELS = 2**23
_MAX_IMPLICIT_CLASSES = 32
_MIN_DISTINCT_INSTANCE_COUNTS = 4


class SegmentationTask(SemiParallelTask):
    """Segments one class or many, with defaults that follow from the images and masks."""

    name = "segment"
    settings: SegmentationSettings

    def prepare(self, stored_manifest: Mapping[str, Any] | None) -> None:
        options = dict(self.options)
        options.pop("skip_unreadable", None)  # Unusable pairs are always listed and left out.
        self.callbacks = options.pop("callbacks", None)
        if options.pop("tensorboard", False):
            validate_tensorboard()
            directory = self.directory / TENSORBOARD_NAME
            self.progress = add_tensorboard_logging(self.progress, directory, member_offset=0)
        self.validate_options(options, SegmentationSettings)
        self.settings = SegmentationSettings(**options)
        self.user_parents, self.parent_shape = load_parents(self.settings.parents)
        self._read_data(stored_manifest)

        stored = stored_manifest or {}
        stored_values = stored and stored["settings"] | {"epochs": stored["epochs"]}
        self.resolved = resolve_settings(
            self.settings, self._summarize_data(), self.parent_shape, stored_values
        )
        self.epochs = self.resolved.epochs
        self.progress(self.resolved.describe_inputs())
        self.build_models()
        self.spec_fields = _create_spec_fields(asdict(self.resolved), self.mask_conversion)
        self.spec_fields["conversion"] = self.data.pairs.pixel_conversion

    def _read_data(self, stored_manifest: Mapping[str, Any] | None) -> None:
        """Set `data`, `split`, `pixel_counts`, `mask_conversion` and `class_names`."""
        settings, root = self.settings, validate_source(self.source)
        earlier_manifest = stored_manifest if is_from_another_release(stored_manifest) else None

        def select_conversion(statistics: MaskStatistics, suffixes: set[str]) -> MaskConversion:
            if earlier_manifest:
                self.mask_conversion = MaskConversion.from_dict(earlier_manifest["mask_conversion"])
            else:
                inferred = infer_mask_conversion(
                    statistics, settings.mask_class, suffixes, keeps_classes=True
                )
                self.mask_conversion = renumber_classes(inferred, settings.ignore)
            return self.mask_conversion

        pairs, store = read_pairs(
            root,
            THUMBNAIL_SHAPE[:2],
            THUMBNAIL_SHAPE[2],
            create_pair_options(vars(settings)),
            select_conversion,
            PixelConversion.from_dict(stored_manifest["pixel_conversion"])
            if stored_manifest
            else None,
        )
        restored = earlier_manifest and restore_split(pairs, earlier_manifest, self.progress)
        pairs = restored[0] if restored else pairs
        masks = map(LabeledImages(pairs, root, store).read_mask, range(len(pairs)))
        self.pixel_counts = count_class_pixels(masks)
        names = self.mask_conversion.class_names
        notes = [
            f"Read {len(pairs):,} images with masks from {root}.",
            *pairs.notes[1:-1],
            describe_class_shares(self.pixel_counts, names, IGNORED),
        ]
        self.data = LabeledImages(replace(pairs, notes=notes), root, store)
        for note in notes:
            self.progress(note)
        report_left_out(pairs, self.progress, MANIFEST_NAME)

        has_class = self.pixel_counts[:, :IGNORED] > 0
        _validate_classes(has_class, settings)
        # A thumbnail may lose a thin class, so the split gets each mask's list of classes instead.
        class_lists = (has_class * np.arange(IGNORED, dtype=np.uint8))[..., None, None]
        self.split = (
            restored[1]
            if restored
            else replace(pairs, masks=class_lists).split(seed=settings.split_seed)
        )
        if not has_class[self.split.train, 1:].any():
            raise ValueError(
                "Every training mask is empty. Add masks with objects, or try another split_seed."
            )
        class_count = count_classes(self.mask_conversion)
        self.class_names = (
            ["background", "object"] if class_count == 2 else [names[i] for i in range(class_count)]
        )

    def _summarize_data(self) -> DataSummary:
        rows = self.split.train
        sample_rows = rows[select_sample_rows(self.pixel_counts[rows])]
        histogram, is_gray = np.zeros(256), True
        for block in iter_blocks(select_rows(self.data.pairs.images, rows)):
            histogram += np.bincount(block.ravel(), minlength=256)
            is_gray &= bool(np.all(block == block[..., :1]))
        mean = np.average(np.arange(256), weights=histogram)
        variance = np.average((np.arange(256) - mean) ** 2, weights=histogram)
        return DataSummary(
            masks=RaggedArray(map(self.data.read_mask, sample_rows)),
            areas=self.pixel_counts[rows].sum(axis=1, dtype=np.int64),
            channels=1 if is_gray else 3,
            pixel_mean=round(mean),
            pixel_deviation=max(round(math.sqrt(variance)), 1),
        )

    def get_input_shape(self) -> InputShape:
        """Return the networks' input shape. Without a fixed size, they accept large tiles."""
        resolved = self.resolved
        has_fixed_parent = self.parent_shape is not None and None not in self.parent_shape
        if resolved.size and (has_fixed_parent or resolved.size == resolved.patch_size):
            return (*resolved.size, resolved.channels)
        return (*(resolved.patch_size if has_fixed_parent else (None, None)), resolved.channels)

    def get_builder_options(self) -> dict[str, Any]:
        """Return the arguments of `build_unet_parents`."""
        resolved, class_count = self.resolved, len(self.class_names)
        # Per-image standardization would make a tile's prediction depend on its extent.
        scaling = keras.layers.Rescaling(
            1 / resolved.pixel_deviation,
            -resolved.pixel_mean / resolved.pixel_deviation,
            name="standardize",
        )
        return {
            "input_shape": self.get_input_shape(),
            "parameters": resolved.parameters,
            "classes": 1 if class_count == 2 else class_count,
            "preprocessing": scaling,
        }

    def build_models(self) -> None:
        """Set `plan` and `models`, with initial weights that depend only on the seed."""
        options = self.get_builder_options()
        keras.utils.set_random_seed(self.resolved.seed)
        with get_strategy_scope():
            if self.user_parents:
                shape, paths = options["input_shape"], self.settings.parents
                parents = adapt_parents(
                    self.user_parents, paths, shape, options["classes"], self.progress
                )
            else:
                parents = build_unet_parents(**options)
            self.plan = MergePlan(
                parents, self.resolved.parameters or "mean", rebuild="all", output_kernel=1
            )
            merged = self.plan.build(MERGED_NAME)
        self.set_models(parents if self.resolved.train_parents else [], merged)

    def get_identity(self) -> dict[str, Any]:
        settings = asdict(self.resolved) | {"parents": self.hash_parent_files()}
        del settings["epochs"]
        return {"settings": settings, "data": self.describe_data()}

    def get_resolved_settings(self) -> ResolvedSegmentationSettings:
        return self.resolved

    def count_working_pixels(self, rows: np.ndarray) -> float:
        areas = self.pixel_counts[rows].sum(axis=1, dtype=np.int64)
        return count_working_pixels(areas, self.resolved.size, self.resolved.scale)

    def create_optimizer(self) -> keras.Optimizer:
        """Return the optimizer that each network gets a copy of."""
        return ConvMuon(self.resolved.learning_rate, kernel_decay=_KERNEL_DECAY)

    def compile_chain(self, chain: Chain) -> None:
        metric = LabeledF1(len(self.class_names), name="f1")
        chain.compile(self.create_optimizer(), CrossEntropyDice(), metrics=[metric])

    def create_fit_arguments(self) -> dict[str, Any]:
        resolved = self.resolved
        training, self._validation = map(self._store_patches, self.split[:2])
        validation = self._validation.read_grid(_VALIDATION_BATCH_COUNT * resolved.batch_size)
        user_callbacks = create_member_callbacks(self.callbacks, len(self.models))
        return {
            "x": PatchSource(training, resolved.batch_size, resolved.steps_per_epoch),
            "validation_data": ArraySource(validation, resolved.batch_size, None),
            "method": Independent(interval=1),
            "augment": PatchAugment(resolved.flip_axes, is_whole_image=resolved.size is not None),
            "callbacks": lambda index: [OneCycle(resolved.learning_rate), *user_callbacks[index]],
        }

    def _store_patches(self, rows: np.ndarray) -> PatchStore:
        spec = create_segmenter(next(iter(self.models.values())), **self.spec_fields).spec

        def read_pair(index: int) -> tuple[np.ndarray, np.ndarray]:
            self.progress(ItemCount("Reading images", index + 1, len(rows)))
            return self.data.read_pair(rows[index], spec)

        return PatchStore(map(read_pair, range(len(rows))), self.resolved.patch_size)

    def apply_validation(self, model: keras.Model, history: Mapping[str, Any]) -> dict[str, Any]:
        resolved = self.resolved
        patch_count = math.ceil(_CALIBRATION_PIXELS / math.prod(resolved.patch_size))
        source = ArraySource(self._validation.read_grid(patch_count), resolved.batch_size, None)
        return {
            **{key: float(history[key][-1]) for key in ("val_loss", "val_f1")},
            "background_bias": calibrate_threshold(model, source.iter_epoch(None)),
        }

    @classmethod
    def get_spec_fields(cls, manifest: Mapping[str, Any], model: keras.Model) -> dict[str, Any]:
        conversion = MaskConversion.from_dict(manifest["mask_conversion"])
        return _create_spec_fields(manifest["settings"], conversion)


def _create_spec_fields(settings: Mapping[str, Any], conversion: MaskConversion) -> dict[str, Any]:
    return {
        "size": settings["size"] and tuple(settings["size"]),
        "scale": settings["scale"] or 1.0,
        "encoding": MaskEncoding.from_conversion(conversion, range(count_classes(conversion))),
    }


def _validate_classes(has_class: np.ndarray, settings: SegmentationSettings) -> None:
    """Raise unless the masks have objects, and their values can only be classes."""
    class_count = np.count_nonzero(has_class.any(axis=0))
    if class_count < 2:
        raise ValueError(
            "The masks have only one class, so there is nothing to segment. Check masks, "
            f"mask_class={settings.mask_class!r} and ignore={settings.ignore!r}."
        )
    # Instances are numbered from 1 in each mask, and their number varies.
    counts = has_class[:, 1:].sum(axis=1)
    is_consecutive = np.array_equal(has_class[:, 1:], np.arange(IGNORED - 1) < counts[:, None])
    has_instances = is_consecutive and len(set(counts) - {0}) >= _MIN_DISTINCT_INSTANCE_COUNTS
    if settings.mask_class is None and (has_instances or class_count > _MAX_IMPLICIT_CLASSES):
        raise ValueError(
            f"The masks have {class_count} values, which may be classes or the numbers of objects. "
            "Set mask_class (--mask-class) to 'all' for classes, or to 'any' for objects."
        )
