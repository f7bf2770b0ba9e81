"""Matching image files with their mask files, by path and, if that is not enough, by content."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, combinations
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from keras_rwnn.data.decoding import UnreadableImageError
from keras_rwnn.data.file_tree import is_image_name, list_files
from keras_rwnn.data.mask_decoding import is_mask_like, read_mask
from keras_rwnn.data.readers.listing import parse_role
from keras_rwnn.formatting import format_truncated_list
from keras_rwnn.validation import StrPath

_MASK_WORD = (
    "masks?|labels?|annotations?|ground[ _-]?truths?|gts?|segs?|segmentations?|segmentationclass"
)
_IMAGE_WORD = "images?|imgs?|jpegimages"
_MASK_DIRECTORY = re.compile(rf"(?<![a-z])(?:{_MASK_WORD})(?![a-z])")
_DIRECTORY_AFFIX = re.compile(rf"[ _-]?(?<![a-z])(?:{_MASK_WORD}|{_IMAGE_WORD})(?![a-z])[ _-]?")
_IMAGE_AFFIX, _MASK_AFFIX = (
    re.compile(rf"^(?:{word})(?![a-z])[ ._-]?|[ ._-](?:{word})(?![a-z])")
    for word in (_IMAGE_WORD, _MASK_WORD)
)
_DEFAULT_MASK_PATTERNS = (
    re.compile(r"operator[a-z]_(?P<stem>.+)"),
    re.compile(rf"(?P<stem>.+?)[ ._-](?:{_MASK_WORD})"),
    re.compile(rf"(?:{_MASK_WORD})(?:[ ._-]|(?=\d)|$)(?P<stem>.*)"),
    re.compile(r"(?P<stem>.*\d)_?m"),
)
# OpenEDS, Pascal VOC's layout (NIR-ISL) and IRISSEG each publish a second, auxiliary mask type.
_PREFERRED_MASK = re.compile(r"(^|/)(labels/.*\.npy$|segmentationclass/|operatora_)", re.IGNORECASE)
_SAMPLE_COUNT = 5
_NOT_SELECTED = "it is not one of the selected masks"


class MaskMatches(NamedTuple):
    """`pairs` has a row per mask, and `left_out` the reason for every other file."""

    pairs: list[tuple[Path, Path]]
    left_out: dict[Path, str]
    description: str


class _File(NamedTuple):
    path: Path
    name: PurePosixPath  # relative to the directory that was listed
    directories: tuple[str, ...]  # in lower case, without words such as "images" and "masks"


class _Variant(NamedTuple):
    """What distinguishes a mask's path from its image's."""

    directory: str
    template: str
    suffix: str


class _Candidate(NamedTuple):
    mask: _File
    variant: _Variant
    is_inferred: bool  # The names only share a prefix or a directory.


_Candidates = dict[_File, list[_Candidate]]


@dataclass(frozen=True)
class _NameRule:
    """The parsed `mask_name`, or the default patterns if `template` is None."""

    template: str | None = None
    patterns: Sequence[re.Pattern[str]] = _DEFAULT_MASK_PATTERNS
    suffix: str = ""

    @property
    def has_wildcard(self) -> bool:
        return "*" in (self.template or "")

    @property
    def identifies_masks(self) -> bool:
        """Whether a match marks a file as a mask. "{stem}" also matches every image."""
        return self.template is None or bool(self.template.replace("{stem}", "").strip("* ._-"))

    def parse_stem(self, file: _File) -> str | None:
        """Return the part of the file name that names the image, or None if it does not match."""
        if self.suffix and file.name.suffix.lower() != self.suffix:
            return None
        matches = (pattern.fullmatch(file.name.stem.lower()) for pattern in self.patterns)
        return next((match.groupdict().get("stem", "") for match in matches if match), None)


def match_masks(
    root: Path, masks: StrPath | None = None, mask_name: str | None = None
) -> MaskMatches:
    """Match the images under `root` with their masks. The options are those of `load_pairs`.

    Raises:
        ValueError: If an image has several plausible masks, or a mask several plausible images.
    """
    names = list_files(root)
    mask_root, mask_directories = _find_mask_directories(root, names, masks)
    left_out = {root / name: "it is not an image" for name in names if not _is_supported(name)}
    files = [_parse_file(root, name) for name in names if _is_supported(name)]
    located_masks = {file for file in files if mask_directories.intersection(file.name.parents)}
    if mask_root is not None:
        for name in list_files(mask_root):
            if _is_supported(name):
                located_masks.add(_parse_file(mask_root, name))
            else:
                left_out[mask_root / name] = "it is not an image"
    rule = _parse_mask_name(mask_name, [*files, *located_masks])
    images, named_masks = _classify_by_name(files, located_masks, rule)

    def select_masks(candidates: Iterable[_File]) -> list[_File]:
        return [
            file
            for file in sorted(candidates)
            if (file in located_masks or not (mask_root or mask_directories))
            and (mask_name is None or rule.parse_stem(file) is not None)
        ]

    candidates, conflicts = _assign_masks(images, select_masks(named_masks), rule)
    # A wildcard's match by prefix may be another mask of the same image, such as "x_color".
    matched_images = [
        image
        for image, (first_match, *_) in candidates.items()
        if not (
            rule.has_wildcard
            and first_match.is_inferred
            and "{stem}" in first_match.variant.template
        )
    ]
    unnamed_masks = _find_masks_by_content(images, matched_images)
    if unnamed_masks and len(unnamed_masks) < len(images):
        candidates, conflicts = _assign_masks(
            [image for image in images if image not in unnamed_masks],
            select_masks(named_masks | unnamed_masks),
            rule,
        )
    if conflicts:
        mask, (first, second, *_) = conflicts[0]
        raise ValueError(
            f"{mask.path} could be the mask of {first.path} or of {second.path}. Give the images "
            "distinct names, keep the masks in matching directories, or set the mask directory "
            "(masks=, --masks)."
        )
    prefers_adjacent = masks is not None and not mask_root and not mask_directories
    selection = _select_candidates(candidates, rule, prefers_adjacent)

    reasons = dict.fromkeys(images, "it has no mask")
    reasons |= dict.fromkeys(sorted(named_masks), _NOT_SELECTED)
    reasons |= dict.fromkeys(select_masks(named_masks), "it is the mask of no image")
    if masks is not None or mask_name is not None:
        reasons |= dict.fromkeys(unnamed_masks, _NOT_SELECTED)
    reasons |= {item.mask: _NOT_SELECTED for item in chain(*candidates.values())}
    pairs = [(image.path, item.mask.path) for image in images for item in selection.get(image, [])]
    used_paths = set(chain(*pairs))
    left_out = {file.path: reason for file, reason in reasons.items()} | left_out
    return MaskMatches(
        pairs,
        {path: reason for path, reason in left_out.items() if path not in used_paths},
        _describe_variants(item.variant for item in chain(*selection.values())),
    )


def resolve_masks_option(root: StrPath, masks: StrPath) -> str:
    """Return a value of `masks` that selects the same files from any working directory."""
    root = Path(root).expanduser()
    mask_root, directories = _find_mask_directories(root, list_files(root), masks)
    if mask_root is None and directories and _match_directories(directories, masks) == directories:
        return os.fspath(masks)
    return str(Path(masks).expanduser().resolve())


def _find_mask_directories(
    root: Path, names: Sequence[str], masks: StrPath | None
) -> tuple[Path | None, set[PurePosixPath]]:
    """Return the mask directory outside `root`, or else the relative ones inside it."""
    if masks is None:
        return None, set()
    path = Path(masks).expanduser()
    directories = {parent for name in names for parent in PurePosixPath(name).parents[:-1]}
    matches = _match_directories(directories, masks)
    if not path.is_dir():
        if not matches:
            raise FileNotFoundError(
                f"{path} is not a directory, and no directory under {root} has that name. Set "
                "`masks` to an existing one."
            )
        return None, matches
    if path.resolve() == root.resolve():
        return None, set()
    inside = {
        directory
        for directory in directories
        if directory.name in (path.name, path.resolve().name) and path.samefile(root / directory)
    }
    if matches and not inside & matches:
        raise ValueError(
            f"masks={os.fspath(masks)!r} could be {path.resolve()} or {root / min(matches)}. "
            "Set it to an absolute path."
        )
    return (None, inside | matches) if inside else (path, set())


def _match_directories(directories: set[PurePosixPath], masks: StrPath) -> set[PurePosixPath]:
    if not Path(masks).parts:
        return set()
    pattern = Path(masks).as_posix().replace("[", "[[]")
    return {directory for directory in directories if directory.match(pattern)}


def _parse_mask_name(mask_name: str | None, files: Sequence[_File]) -> _NameRule:
    if mask_name is None:
        return _NameRule()
    if mask_name.count("{stem}") > 1 or "/" in mask_name or not mask_name:
        raise ValueError(
            "mask_name must be a file name that contains {stem} at most once, such as "
            f"'{{stem}}_iris', but received {mask_name!r}. Set a mask directory with masks=."
        )
    template, suffix = mask_name.lower(), ""
    if _is_supported(template):
        template, suffix = Path(template).stem, Path(template).suffix
    pattern = re.escape(template).replace(r"\{stem\}", "(?P<stem>.+)").replace(r"\*", ".*")
    rule = _NameRule(template, [re.compile(pattern)], suffix)
    if any(rule.parse_stem(file) is not None for file in files):
        return rule
    return _NameRule(template, rule.patterns)  # The extension only selects among formats.


def _is_supported(name: str) -> bool:
    return is_image_name(name) or name.lower().endswith(".npy")


def _parse_file(root: Path, name: str) -> _File:
    directories = (_DIRECTORY_AFFIX.sub("", part) for part in name.lower().split("/")[:-1])
    return _File(root / name, PurePosixPath(name), tuple(filter(None, directories)))


def _classify_by_name(
    files: Sequence[_File], located_masks: set[_File], rule: _NameRule
) -> tuple[list[_File], set[_File]]:
    """Return the images, and the files whose path marks them as masks."""
    # A directory common to all files is not a mask directory, even if named "segmentation".
    common_directories = _find_common([file.name.parent.parts for file in files])
    format_counts = Counter(file.name.with_suffix("") for file in files)
    images, masks = [], set(located_masks)
    for file in files:
        directories = (part for part in file.name.parent.parts if part not in common_directories)
        differs_by_suffix = rule.suffix and format_counts[file.name.with_suffix("")] > 1
        if (
            file in located_masks
            or not is_image_name(file.name.name)
            or any(_MASK_DIRECTORY.search(part.lower()) for part in directories)
            or ((rule.identifies_masks or differs_by_suffix) and rule.parse_stem(file) is not None)
        ):
            masks.add(file)
        else:
            images.append(file)
    return images, masks


def _find_common(sequences: Sequence[Sequence[str]]) -> set[str]:
    return set.intersection(*map(set, sequences)) if sequences else set()


def _find_masks_by_content(images: Sequence[_File], matched_images: Iterable[_File]) -> set[_File]:
    """Return the files in each series that has no matched image and whose pixels are mask-like."""

    def get_series(file: _File) -> tuple[object, ...]:
        return file.name.parent, file.name.suffix, *re.findall(r"[a-z]+", file.name.stem, re.I)[-1:]

    image_series = set(map(get_series, matched_images))
    files_by_series = defaultdict(list)
    for file in images:
        if (series := get_series(file)) not in image_series:
            files_by_series[series].append(file)
    return {
        file for files in files_by_series.values() if _has_mask_content(files) for file in files
    }


def _has_mask_content(files: Sequence[_File]) -> bool:
    """Return whether most of a sample of `files` have the pixel statistics of masks."""
    votes = []
    for file in files[:: len(files) // _SAMPLE_COUNT + 1]:
        with suppress(UnreadableImageError):
            votes.append(is_mask_like(read_mask(file.path).levels))
        if votes == [False, False]:
            break
    return sum(votes) > len(votes) / 2


class _ImageIndex:
    """Finds the images that a mask may belong to, in time independent of their number."""

    def __init__(self, images: Sequence[_File], masks: Sequence[_File]) -> None:
        # A directory that contains all of one side and none of the other distinguishes nothing.
        self._ignored: set[str] = set()
        for first, second in ((images, masks), (masks, images)):
            common = _find_common([file.directories for file in first])
            self._ignored |= common.difference(*(file.directories for file in second))
        self._images: dict[tuple[object, ...], list[_File]] = defaultdict(list)
        for image, keys in _iter_image_keys(images):
            directories = self._get_directories(image)
            self._images["directory", directories].append(image)
            self._images["person", image.directories[-1:], keys[0]].append(image)
            for rank, key in enumerate(keys):
                self._images["key", rank, key].append(image)
                self._images["equal", rank, key, directories].append(image)
                self._images["role", rank, key, _normalize_roles(directories)].append(image)
                for shortened in _list_shortened_paths(directories):
                    self._images["shortened", rank, key, shortened].append(image)

    def find_by_key(self, mask: _File, key: str) -> list[_File]:
        """Return the images named `key` whose directories are the most similar to the mask's."""
        if match := re.fullmatch(r"(\d+)-([a-z])_(\d+)", key):
            # IIT Delhi: OperatorA_001-A_01.tiff is the mask of 001/01_L.bmp.
            for side in ("_l", "_r", "") if match[2] == "a" else ("_r", "_l", ""):
                if images := self._images.get(("person", (match[1],), match[3] + side)):
                    return images
        directories = self._get_directories(mask)
        queries = [
            ("equal", directories),
            ("role", _normalize_roles(directories)),
            *(("equal", shortened) for shortened in _list_shortened_paths(directories)),
            ("shortened", directories),
        ]
        for kind, query in queries:
            for rank in (0, 1):
                if images := self._images.get((kind, rank, key, query)):
                    return images
        if ("directory", directories) in self._images:
            return []
        images = self._images.get(("key", 0, key)) or self._images.get(("key", 1, key), [])
        return images if len(images) == 1 else []

    def find_by_directory(self, mask: _File) -> list[_File]:
        """Return the only image of the mask's directory, if the directory names the sample."""
        directories = self._get_directories(mask)
        images = self._images.get(("directory", directories), [])
        if len(images) != 1:
            return []
        stem = images[0].name.stem.lower()
        is_sample_directory = (
            not re.search(r"\d", stem)
            or not re.search(r"\d", mask.name.stem)
            or directories[-1:] == (stem,)
        )
        return images if is_sample_directory else []

    def _get_directories(self, file: _File) -> tuple[str, ...]:
        return tuple(part for part in file.directories if part not in self._ignored)


def _iter_image_keys(images: Sequence[_File]) -> Iterator[tuple[_File, list[str]]]:
    """Yield each image's stem, then the stem without a suffix common to its directory, if any."""
    keys = [_IMAGE_AFFIX.sub("", image.name.stem.lower()) for image in images]
    endings = defaultdict(set)
    for image, key in zip(images, keys, strict=True):
        endings[image.name.parent, image.name.suffix].add(re.split(r"(?=[ ._-])", key)[-1])
    for image, key in zip(images, keys, strict=True):
        shared = endings[image.name.parent, image.name.suffix]
        if len(shared) == 1 and re.match(r"[ ._-][a-z]", ending := min(shared)):
            yield image, [key, key.removesuffix(ending)]
        else:
            yield image, [key]


def _normalize_roles(directories: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(parse_role(part) or part for part in directories)


def _list_shortened_paths(directories: tuple[str, ...]) -> list[tuple[str, ...]]:
    """Return `directories` without each run of consecutive names, longest result first."""
    spans = combinations(range(len(directories) + 1), 2)
    results = dict.fromkeys(directories[:start] + directories[stop:] for start, stop in spans)
    return sorted(results, key=len, reverse=True)


def _assign_masks(
    images: Sequence[_File], masks: Sequence[_File], rule: _NameRule
) -> tuple[_Candidates, list[tuple[_File, list[_File]]]]:
    """Return the candidate masks of each image, and the masks that match several images."""
    index = _ImageIndex(images, masks)
    candidates: _Candidates = defaultdict(list)
    conflicts = []
    for mask in masks:
        matches, key, is_inferred = _find_images(index, mask, rule)
        if len(matches) > 1:
            conflicts.append((mask, matches))
        elif matches:
            variant = _get_variant(matches[0], mask, key)
            candidates[matches[0]].append(_Candidate(mask, variant, is_inferred))
    return dict(candidates), conflicts


def _find_images(index: _ImageIndex, mask: _File, rule: _NameRule) -> tuple[list[_File], str, bool]:
    """Return the images that match `mask`, the shared key, and whether the match is inferred."""
    full_stem = _IMAGE_AFFIX.sub("", mask.name.stem.lower())
    parsed_stem = rule.parse_stem(mask)
    # A wildcard may stand for the image's name, as in "*_labelIds".
    uses_full_stem = parsed_stem is None or (rule.has_wildcard and not parsed_stem)
    stem = full_stem if uses_full_stem else _IMAGE_AFFIX.sub("", parsed_stem or "")
    keys = [stem] if rule.template else [stem, full_stem, _MASK_AFFIX.sub("", full_stem)]
    for key in dict.fromkeys(keys):
        if images := index.find_by_key(mask, key):
            return images, key, False
    if rule.template is None or rule.has_wildcard:
        for separator in reversed(list(re.finditer(r"(?<=.)[ ._-]", stem))):
            if images := index.find_by_key(mask, key := stem[: separator.start()]):
                return images, key, True
    if "{stem}" in (rule.template or ""):
        return [], "", False
    return index.find_by_directory(mask), "", True


def _get_variant(image: _File, mask: _File, key: str) -> _Variant:
    directories = [part for part in mask.name.parent.parts if part not in image.name.parent.parts]
    template = mask.name.stem
    if key:
        # Compiling a regular expression for each image would take a third of the matching time.
        stems = (stem for stem in (image.name.stem.lower(), key) if stem in template.lower())
        stem = min(stems, key=template.lower().index, default=template.lower())
        start = template.lower().index(stem)
        template = f"{template[:start]}{{stem}}{template[start + len(stem) :]}"
    return _Variant("".join(directories[-1:]), template, mask.name.suffix)


def _select_candidates(
    candidates: _Candidates, rule: _NameRule, prefers_adjacent: bool
) -> _Candidates:
    """Return one mask per image, or all masks that a wildcard in `mask_name` matches."""
    if rule.has_wildcard:
        return candidates
    all_candidates = list(chain(*candidates.values()))
    has_exact_matches = not all(item.is_inferred for item in all_candidates)
    masks_by_variant = defaultdict(list)
    for item in all_candidates:
        masks_by_variant[item.variant].append(item.mask)
    contested = {item.variant for items in candidates.values() if len(items) > 1 for item in items}
    previews = {
        variant for variant in contested if not _has_mask_content(masks_by_variant[variant])
    }

    selection = {}
    for image, items in candidates.items():
        items = [item for item in items if item.variant not in previews] or items
        items = [item for item in items if _PREFERRED_MASK.search(str(item.mask.name))] or items
        if prefers_adjacent:
            items = [item for item in items if not item.variant.directory] or items
        # Among exact matches, a single loose one is an orphan with a similar name.
        is_orphan = items[0].is_inferred and len(masks_by_variant[items[0].variant]) == 1
        if len(items) > 1 or not (is_orphan and has_exact_matches):
            selection[image] = items
    if ambiguous := {image: items for image, items in selection.items() if len(items) > 1}:
        raise _make_ambiguity_error(ambiguous)
    return selection


def _make_ambiguity_error(candidates: _Candidates) -> ValueError:
    image, items = max(candidates.items(), key=lambda entry: len(entry[1]))
    variants = sorted({item.variant for item in chain(*candidates.values())})
    directories = sorted({variant.directory for variant in variants})
    if len({item.variant.directory for item in items}) > 1:
        values = [
            directory or str(image.path.parents[len(image.name.parts) - 1])
            for directory in directories
        ]
        advice = f"Set masks= (--masks) to one of {format_truncated_list(values, 10)}."
    else:
        templates = list(dict.fromkeys(variant.template for variant in variants))
        if len({item.variant.template for item in items}) == 1:
            templates = [variant.template + variant.suffix for variant in variants]
        prefix = os.path.commonprefix(templates)  # noqa: RUF071 - these are patterns, not paths
        advice = (
            f"Set mask_name= (--mask-name) to one of {format_truncated_list(templates)}, or to "
            f"{prefix + '*'!r} for the union of these masks."
        )
    names = format_truncated_list([str(item.mask.name) for item in items])
    return ValueError(f"{image.path} has more than one possible mask: {names}. {advice}")


def _describe_variants(variants: Iterable[_Variant]) -> str:
    counts = Counter(
        PurePosixPath(variant.directory, variant.template + variant.suffix) for variant in variants
    )
    return format_truncated_list([str(pattern) for pattern, _ in counts.most_common()], 3)
