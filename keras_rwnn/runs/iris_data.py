"""Reading and splitting the images and masks of an iris run, to start it or to resume it."""

from collections.abc import Mapping
from typing import Any

from keras_rwnn.data.disk_array import iter_blocks
from keras_rwnn.data.eyes import synthetic_eyes
from keras_rwnn.data.mask_conversion import MaskConversion
from keras_rwnn.data.pairs import Pairs, load_pairs
from keras_rwnn.data.pixel_conversion import PixelConversion
from keras_rwnn.data.splitting import Split
from keras_rwnn.progress import ProgressCallback
from keras_rwnn.runs.iris_settings import IrisSettings
from keras_rwnn.runs.lifecycle import MANIFEST_NAME, is_from_another_release
from keras_rwnn.runs.segmentation_data import report_left_out, restore_split
from keras_rwnn.runs.segmentation_settings import READ_SETTINGS


def read_iris_data(
    settings: IrisSettings,
    shape: tuple[int, int, int],
    stored_manifest: Mapping[str, Any] | None,
    progress: ProgressCallback,
) -> tuple[Pairs, Split]:
    """Read the pairs at `shape`, and split them. A resumed run keeps its conversion and split."""
    size, channels = shape[:2], shape[2]
    if settings.data is None:
        pairs = synthetic_eyes(size=size, channels=channels)
    else:
        options = _get_read_options(settings, stored_manifest)
        pairs = load_pairs(settings.data, size, channels=channels, **options)
    for note in pairs.notes:
        progress(note)
    report_left_out(pairs, progress, MANIFEST_NAME)
    max_value = max(block.max() for block in iter_blocks(pairs.masks))
    if max_value == 0:
        raise ValueError(
            f"Every mask is empty at {size[0]}x{size[1]}. Check the masks, or increase size."
        )
    if max_value > 1:
        raise ValueError(
            f"An iris run segments one class, but mask_class={settings.mask_class!r} gives "
            "several. Set it to the iris's value or color, or to 'any', or use task='segment'."
        )
    restored = None
    if stored_manifest and is_from_another_release(stored_manifest):
        restored = restore_split(pairs, stored_manifest, progress)
    return restored or (pairs, pairs.split(seed=settings.split_seed))


def _get_read_options(
    settings: IrisSettings, stored_manifest: Mapping[str, Any] | None
) -> dict[str, Any]:
    options = {name: getattr(settings, name) for name in READ_SETTINGS}
    if stored_manifest is None:
        return options
    options["pixel_conversion"] = PixelConversion.from_dict(stored_manifest.get("pixel_conversion"))
    if not is_from_another_release(stored_manifest):
        return options
    if mask_conversion := stored_manifest.get("mask_conversion"):
        options["mask_conversion"] = MaskConversion.from_dict(mask_conversion)
    if stored_manifest.get("first_release") is None:  # The behavior up to 0.3.0.
        options["mask_orientation"] = settings.mask_orientation or "displayed"
        options["group"] = settings.group or settings.person or "directories"
    return options
