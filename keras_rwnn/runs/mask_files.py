"""Segmenting image files with a run, an export or a model, and writing a mask file for each.

Keras is imported only for a run or a Keras model, so that an ONNX or LiteRT file starts quickly.
"""

import os
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_rwnn.data.decoding import Size, UnreadableImageError
from keras_rwnn.data.file_tree import DirectoryTree, is_image_name
from keras_rwnn.data.mask_encoding import MaskEncoding
from keras_rwnn.data.readers.listing import describe_skipped, find_images
from keras_rwnn.data.readers.masks import match_masks
from keras_rwnn.data.tiled_prediction import (
    SegmentationSpec,
    Segmenter,
    Tiling,
)
from keras_rwnn.export.metadata import read_metadata
from keras_rwnn.export.runtimes import LOADERS, suppress_output
from keras_rwnn.processor import get_min_tensorflow_batch_size
from keras_rwnn.progress import ItemCount, ProgressCallback, open_progress
from keras_rwnn.storage.atomic import atomic_write
from keras_rwnn.validation import StrPath, as_path_list

if TYPE_CHECKING:
    import keras

    from keras_rwnn.runs.run import Run

_MASK_ENDING = "_mask"
_DEFAULT_MODEL_NAMES = ("spdnn", "smallest")
_PROBE_SIDE = 64


def segment_images(
    run: "StrPath | Run | keras.Model",
    paths: StrPath | Iterable[StrPath],
    out: StrPath | None = None,
    model: str | int = "spdnn",
    progress: ProgressCallback | None = None,
    *,
    scale: float | None = None,
    threshold: float | None = None,
    skip_unreadable: bool = False,
) -> list[Path]:
    """Write NAME_mask.png at each image's own size and orientation, and return the files.

    The masks of a segmentation run, or of its export, have the values or colors of its training
    masks. Others have 0 and 255, or palette indices for more than two classes. Large images are
    predicted in overlapping tiles.

    Args:
        run: A finished run or its directory, an export, or a Keras model or its `.keras` file. A
            model must map pixels from 0 to 255 to probabilities or logits for each pixel.
        paths: Images, or directories to search. Unreadable images in a directory are skipped.
        out: The output directory; by default "segmented" in `run`. No other file is overwritten.
        model: The network of a run: "spdnn", or "parent1", "parent2" and so on.
        progress: Receives each event, instead of the display on stderr.
        scale: Predict at this multiple of each image's size. By default, a run uses its working
            resolution, and other models use 1 or resize each image to their fixed input size.
        threshold: With one output channel, outputs above it are the object. By default it is 0.5,
            or 0 for logits.
        skip_unreadable: Also skip the unreadable files that `paths` names.
    """
    input_paths = [Path(path).expanduser() for path in as_path_list(paths)]
    segmenter, finished_run = _load_segmenter(run, model)
    if out is None:
        if finished_run is None:
            raise ValueError("Only a run has a default directory for masks. Set out= (--to).")
        out = finished_run.folder / "segmented"
    if scale is not None:
        segmenter.spec = replace(segmenter.spec, scale=scale, size=None)
    if threshold is not None:
        segmenter.spec = replace(segmenter.spec, threshold=threshold)
    is_iris_run = finished_run is not None and finished_run.manifest["task"] == "iris"
    with open_progress(progress) as progress:
        if finished_run is not None and finished_run.results.get("synthetic"):
            progress(
                f"{finished_run.folder} was trained on synthetic eyes, so its masks of real ones "
                "are unreliable."
            )
        return write_masks(
            segmenter,
            input_paths,
            Path(out).expanduser(),
            progress,
            skip_unreadable=skip_unreadable,
            subject="iris" if is_iris_run else "object",
        )


def load_export_segmenter(path: StrPath) -> Segmenter:
    """Return the segmenter of an export, which runs on the runtime of its format."""
    metadata = read_metadata(path)
    # Not `load_export`, which would divide the segmenter's batches again.
    with suppress_output():
        predict = suppress_output()(LOADERS[metadata["export_format"]](Path(path)))
    has_own_runtime = metadata["export_format"] in ("litert", "onnx")
    min_batch_size = 1 if has_own_runtime else get_min_tensorflow_batch_size()
    if "segmentation" in metadata:
        return Segmenter(
            predict, SegmentationSpec.from_dict(metadata["segmentation"]), min_batch_size
        )
    if len(input_shape := metadata["input_shape"]) != 3:
        raise ValueError(f"{path} takes inputs of shape {input_shape}, which are not images.")
    if "tiling" in metadata:
        tiling = Tiling.from_dict(metadata["tiling"])
    else:
        tiling = Tiling.from_input_size(*input_shape[:2])
    segmenter = Segmenter(predict, SegmentationSpec(input_shape[2], tiling), min_batch_size)
    has_logits = metadata.get("classifier_activation", "sigmoid") is None
    return _apply_model_defaults(segmenter, _predict_noise(segmenter), has_logits)


def write_masks(
    segmenter: Segmenter,
    input_paths: list[Path],
    output_directory: Path,
    progress: ProgressCallback,
    *,
    skip_unreadable: bool = False,
    subject: str = "object",
) -> list[Path]:
    """Write a mask for each image under `input_paths`, and return the files.

    `subject` names what the masks show, in the message that counts the empty ones.
    """
    spec = segmenter.spec
    if output_directory.exists() and not output_directory.is_dir():
        raise NotADirectoryError(f"{output_directory} is a file. Choose a directory for the masks.")
    mask_names = _assign_mask_names(_list_inputs(input_paths, output_directory, progress))
    required_images = set() if skip_unreadable else set(input_paths)
    pending_images: deque[Path] = deque()
    approximate_images: list[Path] = []

    def read_images() -> Iterator[tuple[np.ndarray, Size]]:
        for index, image in enumerate(mask_names):
            progress(ItemCount("Segmenting", index, len(mask_names)))
            try:
                pixels, size = spec.read_image(image)
            except UnreadableImageError as error:
                if image in required_images:
                    raise
                progress(f"Skipped: {error}")
                continue
            if not spec.tiling.is_exact and np.any(
                pixels.shape[:2] > np.array(spec.tiling.tile_size)
            ):
                approximate_images.append(image)
            pending_images.append(image)
            yield pixels, size

    written_paths, empty_images = [], []
    for mask in segmenter.segment(read_images()):
        image = pending_images.popleft()
        target = output_directory / f"{mask_names[image]}{_MASK_ENDING}{spec.encoding.suffix}"
        _write_new_file(target, spec.encoding.encode_mask(mask))
        written_paths.append(target)
        if not mask.any():
            empty_images.append(image)
    if not written_paths:
        raise ValueError(f"There is no readable image in {', '.join(map(str, input_paths))}.")
    for images, message in (
        (empty_images, f"No {subject} was found in"),
        (approximate_images, "The model may depend on pixels beyond a tile, so seams may show in"),
    ):
        if images:
            progress(
                f"{message} {len(images):,} of {len(written_paths):,} images, such as {images[0]}."
            )
    return written_paths


def _load_segmenter(source: Any, model_name: str | int) -> tuple[Segmenter, "Run | None"]:
    """Return the segmenter of `source`, and its run if it is one."""
    if isinstance(source, str | os.PathLike):
        source = Path(source).expanduser()
        if _is_export(source):
            _validate_default_model_name(model_name)
            return load_export_segmenter(source), None

    import keras

    from keras_rwnn.models.heads import infer_classifier_activation
    from keras_rwnn.models.receptive_field import create_segmenter
    from keras_rwnn.runs.run import Run
    from keras_rwnn.storage.models import load_model

    if isinstance(source, Path):
        is_model_file = source.suffix == ".keras" and not source.is_dir()
        source = load_model(source) if is_model_file else Run(source)
    if isinstance(source, Run):
        if not hasattr(source.task, "load_segmenter"):
            raise source.task.make_unsupported_error("segment_images")
        return source.task.load_segmenter(source, model_name), source
    if not isinstance(source, keras.Model):
        raise ValueError(f"run must be a run, an export or a Keras model; received {source!r}.")
    _validate_default_model_name(model_name)
    segmenter = create_segmenter(source)
    outputs = _predict_noise(segmenter)
    has_logits = infer_classifier_activation(source, outputs) is None
    return _apply_model_defaults(segmenter, outputs, has_logits), None


def _is_export(path: Path) -> bool:
    try:
        read_metadata(path)
    except (FileNotFoundError, ValueError):
        if path.suffix in (".onnx", ".tflite"):
            raise
        return False
    return True


def _validate_default_model_name(model_name: str | int) -> None:
    if model_name not in _DEFAULT_MODEL_NAMES:
        raise ValueError(
            f"model={model_name!r} selects a network of a run. Pass a run, or omit it."
        )


def _predict_noise(segmenter: Segmenter) -> np.ndarray:
    """Return the scores of one random tile, which show the model's channels and value range."""
    tiling = segmenter.spec.tiling
    side = tiling.stride * -(-_PROBE_SIDE // tiling.stride)
    size = tiling.tile_size if tiling.is_fixed else (side, side)
    pixels = np.random.default_rng(0).integers(256, size=(*size, segmenter.spec.channels))
    return segmenter.predict_scores([pixels])


def _apply_model_defaults(segmenter: Segmenter, outputs: np.ndarray, has_logits: bool) -> Segmenter:
    """Complete the spec of a model whose training is unknown."""
    tiling = segmenter.spec.tiling
    spec = replace(
        segmenter.spec,
        size=tiling.tile_size if tiling.is_fixed else None,
        encoding=MaskEncoding.from_class_count(outputs.shape[-1]),
        threshold=0 if has_logits else 0.5,
    )
    return Segmenter(segmenter.predict, spec, segmenter.min_batch_size)


def _list_inputs(
    input_paths: list[Path], output_directory: Path, progress: ProgressCallback
) -> dict[Path, Path]:
    """Return each image once, with its path relative to the argument that it was found under."""
    images: dict[Path, Path] = {}
    absolute_paths = set()
    for path in input_paths:
        if not path.exists():
            raise FileNotFoundError(
                f"{path} does not exist. Pass images, or directories of images."
            )
        if path.is_dir():
            root, names = path, _list_directory(path, output_directory, progress)
        else:
            root, names = path.parent, [path.name]
        resolved_root = root.resolve()
        for name in names:
            if resolved_root / name not in absolute_paths:
                absolute_paths.add(resolved_root / name)
                images[root / name] = Path(name)
    return images


def _list_directory(
    directory: Path, output_directory: Path, progress: ProgressCallback
) -> list[str]:
    """Return the names of the images under `directory`, without labels and earlier outputs."""
    names, notes = find_images(DirectoryTree(directory))
    try:
        masks = {mask for _, mask in match_masks(directory).pairs}
    except ValueError:  # An ambiguous pairing is irrelevant here.
        masks = set()
    output_directory = output_directory.resolve()
    image_names: list[str] = []
    mask_names: list[str] = []
    for name in names:
        path = directory / name
        is_mask = path in masks or (
            path.stem.endswith(_MASK_ENDING) and path.resolve().is_relative_to(output_directory)
        )
        (mask_names if is_mask else image_names).append(name)
    for note in (*notes, *describe_skipped(mask_names, "file", "identified as masks")):
        progress(note)
    return image_names


def _assign_mask_names(relative_paths: Mapping[Path, Path]) -> dict[Path, Path]:
    """Return a distinct relative path for each image's mask, without its ending and extension.

    Equal names from different arguments gain the directories that distinguish them. Names that
    are still equal keep their extension. Case is ignored, as it is by some file systems.
    """

    def remove_extension(path: Path) -> Path:
        return path.with_suffix("") if is_image_name(path.name) else path

    def find_collisions(names: Mapping[Path, Path]) -> list[Path]:
        counts = Counter(str(name).casefold() for name in names.values())
        return [image for image, name in names.items() if counts[str(name).casefold()] > 1]

    names = {image: remove_extension(path) for image, path in relative_paths.items()}
    absolute_paths = {image: Path(os.path.abspath(image)) for image in names}  # noqa: PTH100
    roots = {
        image: absolute_paths[image].parents[len(path.parts) - 1]
        for image, path in relative_paths.items()
    }
    if colliding_roots := {roots[image] for image in find_collisions(names)}:
        ancestor = os.path.commonpath(list(colliding_roots))
        for image, root in roots.items():
            if root in colliding_roots:
                names[image] = root.relative_to(ancestor) / names[image]
    for image in find_collisions(names):
        names[image] = names[image].with_name(image.name)
    if collisions := find_collisions(names):
        raise ValueError(
            f"The masks of {collisions[0]} and another image would have the same name, "
            f"{names[collisions[0]]}{_MASK_ENDING}, if case is ignored. Rename one of them."
        )
    return names


def _write_new_file(path: Path, content: bytes) -> None:
    if not path.exists():
        with atomic_write(path) as temporary_path:
            temporary_path.write_bytes(content)
    elif path.is_dir() or path.read_bytes() != content:
        raise FileExistsError(
            f"{path} exists with other content. Choose another directory for the masks."
        )
