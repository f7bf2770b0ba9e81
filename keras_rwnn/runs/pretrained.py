"""The weights that a classification run starts from: a backbone, or an earlier run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_rwnn.data.image_set import ImageSet, validate_size
from keras_rwnn.data.parallel_decoding import MAX_TINY_SIDE
from keras_rwnn.models import mobilenet
from keras_rwnn.models.backbones import PreparedBackbone
from keras_rwnn.models.cloning import clone_layer
from keras_rwnn.models.heads import is_logit_layer
from keras_rwnn.runs.lifecycle import MANIFEST_KIND, MANIFEST_NAME, RESULTS_NAME, SPLIT_NAME
from keras_rwnn.runs.model_files import ENSEMBLE_NAME, load_members
from keras_rwnn.runs.settings import (
    ARCHITECTURE_SETTINGS,
    CUSTOM,
    FUNCTION_SETTINGS,
    NO_BACKBONE,
    Settings,
    serialize_settings,
)
from keras_rwnn.storage.atomic import hash_file
from keras_rwnn.storage.documents import read_document
from keras_rwnn.storage.snapshots import read_snapshot
from keras_rwnn.training import methods
from keras_rwnn.validation import StrPath

PHOTO_SIZE = (224, 224)

# Their values mean something else on a backbone, so setting one selects training from scratch.
_FROM_SCRATCH_SETTINGS = (
    *("stem_stride", "stages"),
    *("recipe", "learning_rate", "kernel_decay", "decay_every"),
)
# Upper bounds on the size of the narrowest default head.
_HEAD_PARAMETERS = 10_000
_HEAD_PARAMETERS_PER_CLASS = 2_600
_INHERITED_SETTINGS = (*ARCHITECTURE_SETTINGS, "backbone", "fine_tune", "chains", "precision")


def get_backbone_name(backbone: StrPath | keras.Model | None) -> str | None:
    """Return the value of `Settings.backbone` for the user's `backbone` option."""
    if backbone is None or backbone in (NO_BACKBONE, mobilenet.NAME):
        return backbone
    is_builtin = not isinstance(backbone, keras.Model) and str(backbone).endswith(".safetensors")
    return mobilenet.NAME if is_builtin else CUSTOM


def find_from_scratch_reason(settings: Settings, class_count: int = 2) -> str | None:
    """Return the setting because of which photos do not get the default backbone, if any."""
    if settings.fine_tune:
        return None
    if settings.preset != "quick":
        return f"preset={settings.preset}"
    if methods.needs_teachers(settings.method):
        return f"method={settings.method}"
    head_size = _HEAD_PARAMETERS + _HEAD_PARAMETERS_PER_CLASS * class_count
    if settings.max_parameters and settings.max_parameters < mobilenet.PARAMETER_COUNT + head_size:
        return f"max_parameters={settings.max_parameters:,}"
    values = {name: getattr(settings, name) for name in _FROM_SCRATCH_SETTINGS}
    return next((f"{name}={value}" for name, value in values.items() if value is not None), None)


def has_photo_size(data: ImageSet) -> bool:
    """Return whether the images are large enough to gain from the default backbone."""
    return min(data.form.size) > MAX_TINY_SIDE


@dataclass(frozen=True)
class InitialRun:
    """The finished classification run in `directory`, whose members a new run continues."""

    directory: Path

    @cached_property
    def manifest(self) -> dict[str, Any]:
        """The content of its `run.json`."""
        if not (self.directory / RESULTS_NAME).is_file():
            raise FileNotFoundError(
                f"init={self.directory} is not the directory of a finished run."
            )
        manifest = read_document(self.directory / MANIFEST_NAME, MANIFEST_KIND)
        if manifest["task"] != "classify":
            raise ValueError(
                f"init={self.directory} has task={manifest['task']!r}. Pass a classification run."
            )
        return manifest

    @cached_property
    def _split(self) -> dict[str, Any]:
        return dict(read_snapshot(self.directory / SPLIT_NAME))

    def hash_models(self) -> str:
        """Return a hash of the file that contains all of its members."""
        return hash_file(self.directory / ENSEMBLE_NAME)

    def inherit_settings(self, settings: Settings) -> Settings:
        """Return `settings` with its architecture and, unless one is set, its recipe."""
        stored, requested = self.manifest["settings"], serialize_settings(settings)
        defaults = serialize_settings(Settings())
        requested["size"] = settings.size and list(validate_size(settings.size))
        if settings.backbone == CUSTOM:
            raise ValueError(f"init={self.directory} determines the backbone. Remove backbone.")
        for name in (*_INHERITED_SETTINGS, "size", "max_parameters"):
            if requested[name] not in (defaults[name], stored[name]):
                raise ValueError(
                    f"init={self.directory} determines the models and their image size. Remove "
                    f"{name}={requested[name]!r}."
                )
        # The stored members contain the custom nodes and graphs.
        names = [
            n for n in _INHERITED_SETTINGS if n not in FUNCTION_SETTINGS or stored[n] != CUSTOM
        ]
        values = {name: stored[name] for name in names}
        return replace(
            settings, **values, max_parameters=None, recipe=settings.recipe or stored["recipe"]
        )

    def read_seen_digests(self) -> np.ndarray:
        """Return the digests of the images that its weights were fitted to."""
        return list_seen_digests(self._split)

    def exclude_seen_images(self, data: ImageSet) -> ImageSet:
        """Return `data` without the validation and test images that its weights have seen."""
        seen_digests = self.read_seen_digests()
        test = data.test.subset(~np.isin(data.test.digests, seen_digests))
        if not len(test):
            raise ValueError(
                f"The run in {self.directory} was trained on every test image of {data.source}. "
                "Add new images, or use that run's seed."
            )
        # Its own validation images set only a temperature, which the new run fits again.
        trained_digests = np.setdiff1d(seen_digests, self._split["validation"])
        validation = data.validation.subset(~np.isin(data.validation.digests, trained_digests))
        counts = len(data.validation) - len(validation), len(data.test) - len(test)
        if not any(counts):
            return data
        note = "Left out: {:,} validation and {:,} test images that the initial run was trained on."
        notes = [*data.notes, note.format(*counts)]
        return replace(data, validation=validation, test=test, notes=notes)

    def load_chain_members(
        self, chain_index: int, class_names: Sequence[str], activation: str
    ) -> list[keras.Model]:
        """Load one chain, with classifiers for `class_names`. Known classes keep their weights."""
        length = self.manifest["settings"]["length"]
        numbers = range(chain_index * length + 1, (chain_index + 1) * length + 1)
        indices = {name: index for index, name in enumerate(self.manifest["class_names"])}
        columns = np.array([indices.get(name, -1) for name in class_names])
        return [
            _replace_classifier(member, columns, activation)
            for member in load_members(self.directory, numbers)
        ]


def list_seen_digests(split: Mapping[str, Any]) -> np.ndarray:
    """Return the digests of the images that a run, or any run that it started from, has fitted."""
    names = [name for name in ("train", "validation", "inherited") if name in split]
    return np.concatenate([split[name] for name in names])


def _replace_classifier(member: keras.Model, columns: np.ndarray, activation: str) -> keras.Model:
    """Return `member` with output i as column `columns[i]`, or with zero weights if it is -1."""
    output_layer, weights_by_layer = member.layers[-1], {}

    def replace_layer(layer: keras.Operation) -> keras.Operation:
        changes: dict[str, Any] = {"activation": activation} if layer is output_layer else {}
        if not is_logit_layer(layer):
            return clone_layer(layer, **changes) if changes else layer
        classifier = clone_layer(layer, units=len(columns), **changes)
        weights_by_layer[classifier] = [
            np.where(columns >= 0, weight[..., columns], 0) for weight in layer.get_weights()
        ]
        return classifier

    new_member = keras.models.clone_model(member, clone_function=replace_layer)
    for layer, weights in weights_by_layer.items():
        layer.set_weights(weights)
    return new_member


Pretrained = PreparedBackbone | InitialRun | None
"""What the members of a run are built from. `None` means random weights."""
