"""The group stage of both tasks: find the samples that must be in the same split."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

import numpy as np

from keras_rwnn.data.disk_array import Pixels, iter_blocks
from keras_rwnn.data.near_duplicates import (
    CLUSTER_SCORE,
    MIN_IMAGE_SIDE,
    compute_signatures,
    find_components,
    find_matches,
)

# Values of the group pattern that are not regular expressions.
NO_PATTERN, DIRECTORIES_PATTERN = "none", "directories"

# A group above this share of a class is the appearance of that class, and not one image's copies.
_MAX_CLASS_SHARE = 0.75
_MAX_CLASS_SHARE_OF_LOOK_ALIKES = 0.25
_MAX_CLASS_SHARE_OF_CLUSTER = 0.4  # Leaves at least one cluster for each split.
_MAX_UNCHECKED_GROUP_SIZE = 4
_SCORE_LIMITS = (1, 0.5, 0.25, 0.1, 0.03, 0)
# One false match would join two entire origins, so a match between them must be much closer.
_MAX_SCORE_BETWEEN_ORIGINS = 0.1

_UBIRIS = re.compile(r"(?:^|/)c(\d+)_s\d+_i\d+[^/]*$", re.IGNORECASE)
_PERSON_PATTERNS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(?:^|/)s(\d{4})[lr]\d+[^/]*$",  # CASIA: S5000L00
        r"(?:^|/)(\d+)[_-](?:left|right|l|r)[_-]\d+[^/]*$",  # IrisEye: 3_Left_12
        r"(?<![a-z])(?:person|subject|participant|patient|user)[ _-]?(\d+)",
    )
]
_PERSON_SUBDIRECTORY = re.compile(r"/(left|right|l|r|session[^/]*)/", re.IGNORECASE)
_CLASS_DIRECTORY = re.compile(
    r"(?<![a-z])(class|category|type|kind|label|grade|stage|defect)(?![a-z])", re.IGNORECASE
)
_NON_PERSON_DIRECTORY = re.compile(
    r"(.*[ _-])?(train(ing)?|val(id|idation)?|test(ing)?|left|right|l|r|images?|imgs?)"
    r"|session.*",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class GroupOptions:
    """The `group` and `near_duplicates` arguments of `load_images` and `load_pairs`."""

    pattern: str | None = None
    near_duplicates: bool = True

    @property
    def has_regex(self) -> bool:
        """Whether `pattern` is a regular expression, and not a keyword or the default."""
        return self.pattern not in (None, NO_PATTERN, DIRECTORIES_PATTERN)


def hash_bytes(content: bytes) -> int:
    """Return a 64-bit hash that is stable across machines and releases."""
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest())


def hash_images(pixels: Pixels) -> np.ndarray:
    """Return the uint64 digest of each image. Exact duplicates have equal digests."""
    digests = (hash_bytes(image.tobytes()) for block in iter_blocks(pixels) for image in block)
    return np.fromiter(digests, np.uint64)


def group_copies(
    pixels: Pixels,
    digests: np.ndarray,
    strata: np.ndarray,
    origins: Sequence[str | None] | None = None,
) -> np.ndarray:
    """Return for each image the lowest digest among its identical and near-duplicate images.

    Args:
        pixels: The images.
        digests: The digest of each image.
        strata: The class index of each image. A group that covers most of a class is divided.
        origins: The patient, video or other origin of each image, if it is known.
    """
    if min(pixels.shape[1:3]) < MIN_IMAGE_SIDE:
        return digests
    first, second, scores = find_matches(compute_signatures(pixels))
    class_sizes = np.bincount(strata)[strata]
    clusters = find_components(len(digests), first, second)
    class_counts = _count_class_members(clusters, strata)
    # A cluster shows one scene if it has one class, and that class has several others.
    is_scene = class_counts == np.bincount(clusters)[clusters]
    is_scene &= class_counts <= _MAX_CLASS_SHARE_OF_CLUSTER * class_sizes
    scores[(scores == CLUSTER_SCORE) & is_scene[first]] = _SCORE_LIMITS[1]
    if origins is not None:
        names = np.array([origin or "" for origin in origins], object)
        is_between = (names[first] != names[second]) & (names[first] != "") & (names[second] != "")
        scores = np.where(is_between, scores / _MAX_SCORE_BETWEEN_ORIGINS, scores)
    limits = np.ones(len(digests))
    max_shares = np.full(len(digests), _MAX_CLASS_SHARE)
    is_oversized = np.ones(len(digests), bool)
    for score_limit in _SCORE_LIMITS:
        limits[is_oversized] = score_limit
        is_edge = (scores < limits[first]) | (digests[first] == digests[second])
        components = find_components(len(digests), first[is_edge], second[is_edge])
        counts = _count_class_members(components, strata)
        max_counts = np.maximum(max_shares * class_sizes, _MAX_UNCHECKED_GROUP_SIZE)
        is_oversized = np.isin(components, components[counts > max_counts])
        max_shares[is_oversized] = _MAX_CLASS_SHARE_OF_LOOK_ALIKES
    return get_lowest_digests(components, digests)


def separate_look_alikes(groups: np.ndarray, digests: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """Return `groups`, with `digests` in place of those that cover a class or mix classes.

    Copies share a class, and are only a part of it. Other groups may still share a generated split,
    but are no reason to exclude images from a predefined one.
    """
    _, indices, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    class_counts = _count_class_members(indices, strata)
    majority_counts = np.zeros_like(sizes)
    np.maximum.at(majority_counts, indices, class_counts)
    is_separated = (sizes > _MAX_UNCHECKED_GROUP_SIZE) & (
        majority_counts <= _MAX_CLASS_SHARE * sizes
    )
    is_separated[indices[class_counts == np.bincount(strata)[strata]]] = True
    return np.where(is_separated[indices], digests, groups)


def _count_class_members(groups: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """Return for each sample the number of samples with both its group and its class."""
    keys = groups.astype(np.int64) * (strata.max() + 1) + strata
    _, key_indices, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return counts[key_indices]


def get_lowest_digests(groups: np.ndarray, digests: np.ndarray) -> np.ndarray:
    """Return the lowest digest in each sample's group: an ID independent of order and names."""
    lowest = np.full(groups.max() + 1, digests.max())
    np.minimum.at(lowest, groups, digests)
    return lowest[groups]


def group_duplicates(digests: np.ndarray) -> np.ndarray:
    """Return for each sample the index of the first sample with the same digest."""
    _, first_indices, inverse = np.unique(digests, return_index=True, return_inverse=True)
    return first_indices[inverse]


def group_by_person(people: Sequence[str | None], duplicate_groups: np.ndarray) -> np.ndarray:
    """Return a group index per sample. Samples that share a person or an image share a group."""
    import networkx as nx  # Slow to import, and prediction does not need it.

    keys = [f"person {person}" if person else f"image {row}" for row, person in enumerate(people)]
    graph = nx.Graph(zip(keys, duplicate_groups.tolist(), strict=True))
    representatives: dict[str, str] = {}
    for component in nx.connected_components(graph):
        members = [node for node in component if isinstance(node, str)]
        representatives |= dict.fromkeys(members, min(members))
    return np.unique([representatives[key] for key in keys], return_inverse=True)[1]


def find_label_conflicts(labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return the groups whose samples differ in their label, an index or a multi-hot row."""
    order = np.argsort(groups)
    groups = groups[order]
    repeated = np.flatnonzero(groups[1:] == groups[:-1])
    differs = labels[order[repeated]] != labels[order[repeated + 1]]
    return np.unique(groups[repeated[differs.any(axis=tuple(range(1, labels.ndim)))]])


def find_people(names: Sequence[str], pattern: str | None = None) -> list[str | None]:
    """Return the person ID of each relative path, or None if the path has none.

    `pattern` is a regular expression whose first group, or entire match, is the ID. It is searched
    in the path, then in the file name. By default, known file name patterns are tried, then the
    directories if they look like IDs. "directories" accepts any directories, and "none" nothing.
    """
    if pattern == NO_PATTERN:
        return [None] * len(names)
    if pattern is not None and pattern != DIRECTORIES_PATTERN:
        return [_match_pattern(name, pattern) for name in names]
    directories = find_distinguishing_directories(names)
    if pattern is None and not _are_person_directories(names, directories):
        directories = [None] * len(names)
    return [
        _match_known_patterns(name) or directory
        for name, directory in zip(names, directories, strict=True)
    ]


def find_distinguishing_directories(names: Sequence[str]) -> list[str | None]:
    """Return each path's first directory that is not structural or common to all paths."""
    directories = [
        [
            part
            for part in PurePosixPath(name).parts[:-1]
            if not _NON_PERSON_DIRECTORY.fullmatch(part)
        ]
        for name in names
    ]
    common = set.intersection(*map(set, directories)) if directories else set()
    distinguishing = [
        next((part for part in parts if part not in common), None) for parts in directories
    ]
    if len(set(distinguishing)) == len(names):  # One directory per image groups nothing.
        return [None] * len(names)
    return distinguishing


def is_class_directory(directory: str) -> bool:
    """Return whether a directory's name, such as `class_3`, states that it holds a class."""
    return bool(_CLASS_DIRECTORY.search(directory))


def _are_person_directories(names: Sequence[str], directories: Sequence[str | None]) -> bool:
    """Return whether most directories are numbered, or are divided by eye or session."""
    is_person: dict[str, bool] = {}
    for name, directory in zip(names, directories, strict=True):
        if directory is not None:
            is_numbered = any(map(str.isdecimal, directory)) and not is_class_directory(directory)
            subpath = f"/{name}".partition(f"/{directory}/")[2]
            is_divided = bool(_PERSON_SUBDIRECTORY.search(f"/{subpath}"))
            is_person[directory] = is_person.get(directory, False) or is_numbered or is_divided
    return sum(is_person.values()) > len(is_person) / 2


def _match_pattern(name: str, pattern: str) -> str:
    try:
        match = re.search(pattern, name) or re.search(pattern, PurePosixPath(name).name)
    except re.error as error:
        raise ValueError(f"group='{pattern}' is not a valid pattern: {error}.") from error
    if not match or not (person := match[1 if match.re.groups else 0]):
        raise ValueError(
            f"group='{pattern}' does not match the path {name!r}. It must match every "
            r"image's path or name, as '^(\d+)_' matches '3_Left_12.png'."
        )
    return person


def _match_known_patterns(name: str) -> str | None:
    if match := _UBIRIS.search(name):
        # UBIRIS assigns two consecutive eye IDs to each person.
        first_eye = (int(match[1]) - 1) // 2 * 2 + 1
        return f"C{first_eye}+C{first_eye + 1}"
    matches = (pattern.search(name) for pattern in _PERSON_PATTERNS)
    return next((match[1] for match in matches if match), None)
