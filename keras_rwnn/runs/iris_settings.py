"""The settings of an iris run."""

from dataclasses import dataclass, field
from typing import NamedTuple

from keras_rwnn.models.merge.architectures import PAPER_PARAMETER_COUNT
from keras_rwnn.runs.segmentation_settings import READ_SETTINGS, CommonSettings
from keras_rwnn.validation import StrPath


class IrisScale(NamedTuple):
    """The resolved values of the settings whose default depends on the data."""

    size: tuple[int, int]
    parameters: int
    epochs: int
    learning_rate: float


SYNTHETIC = IrisScale((36, 48), 20_000, 10, 0.04)
SMALL = IrisScale((48, 64), 60_000, 20, 0.04)
FULL = IrisScale((96, 128), PAPER_PARAMETER_COUNT, 40, 0.01)


@dataclass(frozen=True)
class IrisSettings(CommonSettings):
    """The options of an iris run. `scale` has the resolved sizes and learning rate.

    Attributes:
        data: A directory of images and masks. Without it, the run uses synthetic eyes.
        size: The (height, width) that images are stretched to, and scored at.
        parameters: The size of each of the paper's parents; with `parents`, of the merged network.
        epochs: The number of epochs of each network.
        full_size: Use the authors' image and network sizes, which need a GPU.
        parents: `.keras` files to use instead of the paper's parents.
        batch_size: Images in a step, over all devices.
        learning_rate: The initial rate for SGD with Nesterov momentum.
        low_quality: Train with contrast changes, shadows and motion blur.
        seed: Fixes the initial weights, the order of the images and their augmentation.
        split_seed: Fixes the held-out people, so that runs of any `seed` share a test set.
        masks: The directory of the masks, or the name of their directories, as in `load_pairs`.
        mask_name: How a mask is named after its image, as in `load_pairs`.
        mask_class: The iris's value or "#rrggbb" color, in masks of several classes, or "any".
        person: Another name for `group`.
        group: A regular expression for the person in an image's path, as in `load_pairs`.
        near_duplicates: Whether near-duplicate images stay in one split.
        mask_orientation: "displayed" or "stored", as in `load_pairs`.
        pixel_range: The (black, white) levels of images of more than 8 bits.
    """

    data: StrPath | None = None
    full_size: bool = False
    batch_size: int = field(default=8, kw_only=True)
    low_quality: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in READ_SETTINGS:
            if self.data is None and getattr(self, name) != getattr(IrisSettings, name):
                raise ValueError(
                    f"{name} describes a data directory, but none was given. Pass data."
                )

    @property
    def scale(self) -> IrisScale:
        """The resolved `size`, `parameters`, `epochs` and `learning_rate`."""
        defaults = FULL if self.full_size else SYNTHETIC if self.data is None else SMALL
        return IrisScale(
            *(getattr(self, name) or getattr(defaults, name) for name in IrisScale._fields)
        )
