"""Loading images with their segmentation masks."""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from keras_rwnn.data.decoding import Size, UnreadableImageError, decode_image, read_oriented_size
from keras_rwnn.data.disk_array import Pixels, select_rows, store_blocks
from keras_rwnn.data.grouping import GroupOptions, find_people
from keras_rwnn.data.image_set import validate_size
from keras_rwnn.data.mask_conversion import (
    MaskClass,
    MaskConversion,
    MaskStatistics,
    encode_runs,
    infer_mask_conversion,
)
from keras_rwnn.data.mask_decoding import MaskOrientation
from keras_rwnn.data.mask_store import MaskStore
from keras_rwnn.data.parallel_decoding import decode_images
from keras_rwnn.data.pixel_conversion import PLAIN_8_BIT, PixelConversion, validate_pixel_range
from keras_rwnn.data.readers.listing import TRAIN, infer_roles
from keras_rwnn.data.readers.masks import match_masks
from keras_rwnn.data.splitting import Split, split_pairs
from keras_rwnn.formatting import format_count
from keras_rwnn.validation import StrPath

_MAX_LISTED_CLASSES = 32


@dataclass(frozen=True, eq=False)
class Pairs:
    """Images and their masks, aligned by row.

    Arrays above 32 MiB are stored on disk and are read-only. Indexing reads only the selected
    rows; any other NumPy operation reads the entire array.

    Attributes:
        images: uint8 pixels of shape (count, height, width, channels).
        masks: uint8 values of shape (count, height, width, 1): 0 and 1, or class indices.
        names: The path of each image, relative to the source directory.
        people: The person ID of each image, or None if its path has none.
        left_out: The reason for each file that was excluded.
        notes: Messages that state which masks were used and the share of each class.
        pixel_conversion: How the values in the image files became `images`.
        mask_conversion: How the values in the mask files became `masks`, or None without files.
        group_options: Which images `split` keeps together.
    """

    images: Pixels = field(repr=False)
    masks: Pixels = field(repr=False)
    names: list[str] = field(repr=False)
    people: list[str | None] = field(repr=False)
    left_out: dict[str, str] = field(default_factory=dict, repr=False)
    notes: list[str] = field(default_factory=list)
    pixel_conversion: PixelConversion = field(default=PLAIN_8_BIT, repr=False)
    mask_conversion: MaskConversion | None = field(default=None, repr=False)
    group_options: GroupOptions = field(default=GroupOptions(), repr=False)

    def __len__(self) -> int:
        return len(self.images)

    def split(self, validation: float = 0.1, test: float = 0.2, seed: int = 0) -> Split:
        """Return the training, validation and test indices, grouped by person.

        The source's `train` and `test` directories are kept unless they share a person or an image.

        Args:
            validation: The fraction of images in the validation split.
            test: The fraction of images in the test split.
            seed: The seed that selects the held-out groups.
        """
        roles = infer_roles(self.names)
        return split_pairs(
            self.images,
            self.masks,
            self.names,
            self.people,
            self.group_options,
            validation,
            test,
            seed,
            roles,
        )


@dataclass(frozen=True)
class PairOptions:
    """The arguments of `load_pairs` that find, orient and group the files."""

    masks: StrPath | None = None
    mask_name: str | None = None
    mask_orientation: MaskOrientation | None = None
    group: str | None = None
    person: str | None = None
    near_duplicates: bool = True
    pixel_range: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        if self.mask_orientation not in (None, "displayed", "stored"):
            raise ValueError(
                "mask_orientation must be 'displayed', 'stored' or None; received "
                f"mask_orientation={self.mask_orientation!r}."
            )
        if self.group is not None and self.person not in (None, self.group):
            raise ValueError(
                f"group={self.group!r} and person={self.person!r} conflict. Set only one of them."
            )

    @property
    def group_pattern(self) -> str | None:
        """`group` or `person`, whichever is set."""
        return self.person if self.group is None else self.group


def load_pairs(
    path: StrPath,
    size: int | Size | None = None,
    *,
    channels: int = 1,
    masks: StrPath | None = None,
    mask_name: str | None = None,
    mask_class: MaskClass = None,
    mask_orientation: MaskOrientation | None = None,
    group: str | None = None,
    person: str | None = None,
    near_duplicates: bool = True,
    pixel_range: tuple[float, float] | None = None,
    pixel_conversion: PixelConversion | None = None,
    mask_conversion: MaskConversion | None = None,
) -> Pairs:
    """Read every image under `path` that has a mask. All other files are listed in `left_out`.

    Args:
        path: A directory, searched recursively. docs/segmentation.md lists the recognized layouts.
        size: The (height, width) to resize to; by default the most frequent size. Masks are
            resized by nearest neighbor.
        channels: 1 for grayscale, or 3 for RGB.
        masks: The mask directory, or the name of the mask directories under `path`, such as
            "1st_manual" or "*_vessels".
        mask_name: The pattern of a mask's file name, such as "{stem}_iris", or "label.png" with one
            directory per image. With a wildcard, as in "{stem}_mask*", an image's mask is the union
            of all matching files.
        mask_class: The value, palette index or "#rrggbb" color to segment, if the masks have
            several. "any" segments every value except 0. "all" keeps the class indices; colors and
            values outside 0 to 255 are numbered in sorted order.
        mask_orientation: Whether the masks were drawn on the "displayed" images or on their
            "stored" pixels, where the EXIF orientations differ. By default it is inferred.
        group: A regular expression that extracts the ID of a person, patient or video from an
            image's relative path or file name, such as r"^(\\d+)_". "directories" treats each
            directory as a person, and "none" disables grouping by name.
        person: Another name for `group`.
        near_duplicates: Whether `Pairs.split` keeps near-duplicate images together.
        pixel_range: The (black, white) levels of images that have more than 8 bits.
        pixel_conversion: That of an earlier `Pairs`, to use instead of inferring one.
        mask_conversion: That of an earlier `Pairs`, to use instead of `mask_class`.
    """
    options = PairOptions(
        masks, mask_name, mask_orientation, group, person, near_duplicates, pixel_range
    )

    def select_conversion(statistics: MaskStatistics, suffixes: set[str]) -> MaskConversion:
        return mask_conversion or infer_mask_conversion(statistics, mask_class, suffixes)

    return read_pairs(path, size, channels, options, select_conversion, pixel_conversion)[0]


def read_pairs(
    path: StrPath,
    size: int | Size | None,
    channels: int,
    options: PairOptions,
    select_conversion: Callable[[MaskStatistics, set[str]], MaskConversion],
    pixel_conversion: PixelConversion | None = None,
    selected_names: Container[str] | None = None,
) -> tuple[Pairs, MaskStore]:
    """Return the result of `load_pairs`, and the masks at their own size.

    `select_conversion` is called with the masks' statistics and file extensions. With
    `selected_names`, the other images are not read.
    """
    root = _validate_directory("path", path)
    if channels not in (1, 3):
        raise ValueError(f"channels must be 1 or 3; received channels={channels!r}.")
    size = None if size is None else validate_size(size)
    pixel_range = None if options.pixel_range is None else validate_pixel_range(options.pixel_range)

    matches = match_masks(root, options.masks, options.mask_name)
    if not matches.pairs:
        raise _make_no_pairs_error(root, matches.left_out)
    masks_by_image: dict[Path, list[Path]] = defaultdict(list)
    for image_path, mask_path in matches.pairs:
        if selected_names is None or _format_relative_path(image_path, root) in selected_names:
            masks_by_image[image_path].append(mask_path)
    if not masks_by_image:
        raise FileNotFoundError(f"None of the run's images is in {root}. Pass their path as data.")
    image_paths = list(masks_by_image)
    source_sizes = _sample_sizes(image_paths)
    size = size or max(source_sizes, key=source_sizes.__getitem__, default=(1, 1))

    names = [_format_relative_path(image_path, root) for image_path in image_paths]
    roles = infer_roles(names) or [TRAIN] * len(names)
    images, pixel_conversion = decode_images(
        lambda index, size, per_source: decode_image(image_paths[index], size, per_source),
        range(len(image_paths)),
        (*size, channels),
        list(source_sizes),
        conversion=pixel_conversion,
        pixel_range=pixel_range,
        training_indices=[index for index, role in enumerate(roles) if role == TRAIN],
    )
    store = MaskStore(
        {image_paths[index]: masks_by_image[image_paths[index]] for index in images.indices},
        options.mask_orientation,
        pixel_conversion,
    )
    errors = store.errors | {image_paths[index]: error for index, error in images.errors.items()}
    left_out = _describe_errors(errors, masks_by_image)
    indices = [index for index in images.indices if image_paths[index] not in errors]
    if not indices:
        file, reason = next(iter(left_out.items()))
        raise ValueError(f"No pair under {root} can be used. For example, {file}: {reason}.")
    suffixes = {mask_path.suffix.lower() for _, mask_path in matches.pairs}
    conversion = select_conversion(store.statistics, suffixes)
    targets = store_blocks(
        (store.read_targets(image_paths[index], conversion, size) for index in indices),
        (len(indices), *size, 1),
    )

    names = [names[index] for index in indices]
    notes = [
        f"Read {len(names):,} images with masks from {root}, at {size[0]}x{size[1]}.",
        f"The masks are {matches.description}.",
    ]
    if pixel_conversion != PLAIN_8_BIT:
        notes.append(pixel_conversion.describe())
    if store.stored_masks:
        mask_count = format_count(len(store.stored_masks), "mask")
        notes.append(f"Applied the image's EXIF orientation to {mask_count}.")
    notes.append(describe_class_shares(count_class_pixels(targets), conversion.class_names))
    left_out |= matches.left_out
    pairs = Pairs(
        select_rows(images.pixels, np.isin(images.indices, indices)),
        targets,
        names,
        find_people(names, options.group_pattern),
        {_format_relative_path(file, root): reason for file, reason in left_out.items()},
        notes,
        pixel_conversion,
        conversion,
        GroupOptions(options.group_pattern, options.near_duplicates),
    )
    return pairs, store


def count_class_pixels(masks: Iterable[np.ndarray]) -> np.ndarray:
    """Return the pixel count of each uint8 value in each mask, as (masks, 256)."""
    counts = (np.bincount(*encode_runs(mask), minlength=256) for mask in masks)
    return np.fromiter(counts, np.dtype((np.int32, 256)))


def describe_class_shares(
    pixel_counts: np.ndarray, class_names: Mapping[int, str], ignored: int | None = None
) -> str:
    """Return a sentence with the percentage of pixels in each class, and the empty mask count."""
    counts = pixel_counts.sum(axis=0, dtype=np.int64)
    empty_count = np.count_nonzero(~pixel_counts[:, 1:ignored].any(axis=1))
    shares = [
        f"{'ignored' if target == ignored else f'class {target}'} ({name}) "
        f"{100 * counts[target] / counts.sum():.3g}%"
        for target, name in class_names.items()
    ]
    if len(shares) > _MAX_LISTED_CLASSES:
        shares[_MAX_LISTED_CLASSES:] = [f"{len(shares) - _MAX_LISTED_CLASSES} more classes"]
    return (
        f"Share of pixels: {'; '.join(shares)}. "
        f"Empty masks: {empty_count:,} of {len(pixel_counts):,}."
    )


def _describe_errors(
    errors: Mapping[Path, UnreadableImageError], masks_by_image: Mapping[Path, Sequence[Path]]
) -> dict[Path, str]:
    """Return a reason for each unusable file, and for the other files of its pair."""
    reasons = {}
    for image_path, error in sorted(errors.items()):
        unusable_path = Path(str(error.file))
        reasons[unusable_path] = error.reason
        for path in (image_path, *masks_by_image[image_path]):
            reasons.setdefault(path, f"it is paired with {unusable_path.name}, which is unusable")
    return reasons


def _validate_directory(name: str, path: StrPath) -> Path:
    directory = Path(path).expanduser()
    if not directory.is_dir():
        raise FileNotFoundError(f"{directory} is not a directory. Set `{name}` to an existing one.")
    return directory


def _format_relative_path(file: Path, root: Path) -> str:
    return (file.relative_to(root) if file.is_relative_to(root) else file).as_posix()


def _sample_sizes(image_paths: Sequence[Path]) -> Counter[Size]:
    sizes: Counter[Size] = Counter()
    for image_path in image_paths[:: max(1, len(image_paths) // 25)]:
        with suppress(UnreadableImageError):
            sizes[read_oriented_size(image_path)] += 1
    return sizes


def _make_no_pairs_error(root: Path, left_out: Mapping[Path, str]) -> ValueError:
    examples = {reason: file for file, reason in reversed(list(left_out.items()))}
    details = "".join(
        f"\n  {format_count(count, 'file')} such as "
        f"{_format_relative_path(examples[reason], root)!r}: {reason}"
        for reason, count in Counter(left_out.values()).items()
    )
    return ValueError(
        f"No image under {root} has a mask. Set the directory of the masks (masks=, --masks) or "
        f"their pattern, such as '{{stem}}_iris' (mask_name=, --mask-name).{details}"
    )
