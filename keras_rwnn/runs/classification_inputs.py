"""The images and pretrained weights of a classification run, which determine each other."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import keras

from keras_rwnn.data.image_set import ImageSet, ImageSpec, validate_size
from keras_rwnn.data.pixel_conversion import PixelConversion
from keras_rwnn.data.readers.arrays import IN_MEMORY_SOURCE
from keras_rwnn.models import mobilenet
from keras_rwnn.models.backbones import get_required_size, load_backbone, prepare_backbone
from keras_rwnn.progress import ProgressCallback
from keras_rwnn.runs.datasets import (
    DataReference,
    DataSource,
    read_data,
    restore_data,
    select_values,
    validate_no_read_settings,
)
from keras_rwnn.runs.lifecycle import SPLIT_NAME, is_from_another_release
from keras_rwnn.runs.pretrained import (
    PHOTO_SIZE,
    InitialRun,
    Pretrained,
    find_from_scratch_reason,
    has_photo_size,
)
from keras_rwnn.runs.settings import (
    CUSTOM,
    NO_BACKBONE,
    READ_SETTINGS,
    Settings,
    get_explicit_values,
)
from keras_rwnn.validation import StrPath


class Inputs(NamedTuple):
    """What a run trains on and starts from.

    Attributes:
        data: The three splits.
        worker_data: What a worker needs to get the same.
        backbone_name: The resolved `Settings.backbone`.
        pretrained: The backbone, or the run that the members come from.
    """

    data: ImageSet
    worker_data: DataReference | ImageSet
    backbone_name: str = NO_BACKBONE
    pretrained: Pretrained = None


@dataclass(frozen=True)
class InputReader:
    """Reads the inputs of a new run, or of the run in `directory` that has `stored_manifest`."""

    source: DataSource
    requested: Settings
    skip_unreadable: bool
    directory: Path
    stored_manifest: Mapping[str, Any] | None
    progress: ProgressCallback

    def read_for_initial_run(self, initial_run: InitialRun) -> Inputs:
        """Read the images in the shape that the members of `initial_run` take."""
        form = ImageSpec.from_dict(initial_run.manifest["form"])
        data = self._read_images(form.size, form.conversion, channels=form.channels).data
        if data.form.shape != form.shape:
            raise ValueError(
                f"The run in {initial_run.directory} takes images of shape {form.shape}; received "
                f"{data.form.shape}. Pass that size and channels to load_images."
            )
        data = initial_run.exclude_seen_images(data)
        return Inputs(data, data, initial_run.manifest["settings"]["backbone"], initial_run)

    def read_for_backbone(self, backbone: StrPath | keras.Model | None) -> Inputs:
        """Read the images for the user's `backbone`, or else the stored or the default one."""
        name = self.requested.backbone or self._get_stored_setting("backbone")
        if name is None:
            return self._read_for_default_backbone()
        if name == NO_BACKBONE:
            return self._read_images()
        if name == CUSTOM and backbone is None:
            raise ValueError(f"The run in {self.directory} has a custom backbone. Pass it again.")
        network = backbone if isinstance(backbone, keras.Model) else load_backbone(backbone or name)
        size = PHOTO_SIZE if name == mobilenet.NAME else get_required_size(network)
        return self._add_backbone(self._read_images(size, photo_size=PHOTO_SIZE), name, network)

    def _read_for_default_backbone(self) -> Inputs:
        reason = find_from_scratch_reason(self.requested)
        inputs = self._read_images(photo_size=None if reason else PHOTO_SIZE)
        if not has_photo_size(inputs.data):
            return inputs
        if not reason:
            # The classifiers of many classes may exceed a parameter budget.
            reason = find_from_scratch_reason(self.requested, len(inputs.data.class_names))
            if not reason:
                return self._add_backbone(inputs, mobilenet.NAME, load_backbone())
            inputs = self._read_images()
        self.progress(
            f"Training from scratch, because {reason}. On photos, --backbone {mobilenet.NAME} is "
            "usually more accurate."
        )
        return inputs

    def _add_backbone(self, inputs: Inputs, name: str, network: keras.Model) -> Inputs:
        if name == mobilenet.NAME:
            self.progress(
                f"Backbone: {mobilenet.REPOSITORY} ({mobilenet.LICENSE} license). --backbone none "
                "trains from scratch."
            )
        fine_tune = self.requested.fine_tune
        fine_tune = self._get_stored_setting("fine_tune") if fine_tune is None else fine_tune
        backbone = prepare_backbone(network, inputs.data.form.shape, fine_tune=bool(fine_tune))
        return inputs._replace(backbone_name=name, pretrained=backbone)

    def _get_stored_setting(self, name: str) -> Any:
        return self.stored_manifest["settings"][name] if self.stored_manifest else None

    def _read_images(
        self,
        default_size: tuple[int, int] | None = None,
        conversion: PixelConversion | None = None,
        **options: Any,
    ) -> Inputs:
        """Read and split the source. `options` are further keywords of `load_images`."""
        source, manifest, progress = self.source, self.stored_manifest, self.progress
        values = select_values(get_stored_preset_values(manifest), ("size", *READ_SETTINGS))
        values.setdefault("size", default_size)
        settings = Settings(**(values | get_explicit_values(self.requested)))
        if isinstance(source, ImageSet):
            validate_no_read_settings(self.requested)
        elif manifest and is_from_another_release(manifest):
            split_path = self.directory / SPLIT_NAME
            if data := restore_data(
                source, settings, self.skip_unreadable, progress, manifest, split_path
            ):
                progress("Keeping the images and splits that this run started with.")
                return Inputs(data, data)
        conversion = ImageSpec.from_dict(manifest["form"]).conversion if manifest else conversion
        data = read_data(source, settings, self.skip_unreadable, progress, conversion, **options)
        if data.source == IN_MEMORY_SOURCE:
            return Inputs(data, data)
        return Inputs(data, DataReference.from_data(data, settings, self.skip_unreadable))


def get_stored_preset_values(manifest: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return the settings that the preset supplied when a run started."""
    if manifest is None:
        return {}
    values = manifest["settings"] | {"epochs": manifest["epochs"]}
    values["size"] = validate_size(values["size"])  # JSON has no tuples.
    return {name: values[name] for name in manifest["left_to_preset"]}
