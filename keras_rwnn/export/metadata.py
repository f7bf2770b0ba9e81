"""The metadata embedded in an export, which also identifies it as safe to replace."""

import base64
import hashlib
import json
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from keras_rwnn.storage.documents import FORMAT_VERSION
from keras_rwnn.validation import StrPath

_DOCUMENT_FORMAT = "keras-rwnn export"
_ONNX_KEY = "keras_rwnn"
# Each format's loader ignores these locations.
_ARCHIVE_METADATA_PATH = "assets/keras_rwnn.json"
_SAVED_MODEL_METADATA_PATH = "assets.extra/keras_rwnn.json"
_SAVED_MODEL_PREFIXES = (
    _SAVED_MODEL_METADATA_PATH,
    "saved_model.pb",
    "fingerprint.pb",
    "variables/variables.",
)


def attach_metadata(path: Path, metadata: Mapping[str, Any]) -> None:
    """Store `metadata` as JSON inside the export at `path`."""
    text = json.dumps(
        {"format": _DOCUMENT_FORMAT, "format_version": FORMAT_VERSION, **metadata}, indent=1
    )
    if path.is_dir():
        (path / _SAVED_MODEL_METADATA_PATH).parent.mkdir()
        (path / _SAVED_MODEL_METADATA_PATH).write_text(text, encoding="ascii")
    elif path.suffix == ".onnx":
        import onnx

        # Protocol buffers merge when concatenated, so the weights need not be rewritten.
        entry = onnx.StringStringEntryProto(key=_ONNX_KEY, value=text)
        with path.open("ab") as file:
            file.write(onnx.ModelProto(metadata_props=[entry]).SerializeToString())
    else:
        # A .keras file is a zip archive, and LiteRT stores associated files in an appended one.
        with zipfile.ZipFile(path, "a") as archive:
            archive.writestr(zipfile.ZipInfo(_ARCHIVE_METADATA_PATH), text)


def read_metadata(path: StrPath) -> dict[str, Any]:
    """Return the metadata of an export without running it.

    Args:
        path: The output of `export_model` or `export_run`, in any format.

    Returns:
        Its `class_names`, `resize_rule`, `input_shape`, `export_format`, `int8` and, unless
        release 0.3.0 or earlier wrote it, `classifier_activation`. The export guide lists the
        further entries that `predict_run` and `evaluate_run` use.
    """
    path = Path(path)
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    if path.suffix == ".onnx":
        validate_installed("onnx", ["onnx"])
    try:
        metadata = json.loads(_read_metadata_text(path))
    except (FileNotFoundError, KeyError, ValueError, zipfile.BadZipFile):
        metadata = None
    if not isinstance(metadata, dict) or metadata.get("format") != _DOCUMENT_FORMAT:
        raise ValueError(f"{path} is not a keras-rwnn export.")
    return metadata


def fingerprint_split(seen_digests: np.ndarray, test_digests: np.ndarray) -> dict[str, str]:
    """Return the metadata with which `find_seen_images` recognizes a run's data set.

    A digest for each image would let anyone who has the export check whether a given image was
    trained on. This has one hash of all images instead, and a bit for each in the order of their
    digests, which identifies nothing without the complete data set.
    """
    all_digests = np.union1d(seen_digests, test_digests)
    seen_bits = np.packbits(np.isin(all_digests, seen_digests)).tobytes()
    return {
        "all_images": _hash_digests(all_digests),
        "seen_images": _hash_digests(np.unique(seen_digests)),
        "seen_bits": base64.b64encode(zlib.compress(seen_bits)).decode("ascii"),
    }


def find_seen_images(metadata: Mapping[str, Any], digests: np.ndarray) -> np.ndarray | None:
    """Return whether the exported model was trained or validated on each image of `digests`.

    Returns None unless they are all images of its run, or all but the test images.
    """
    fingerprint = metadata.get("split", {})
    unique_digests, rows = np.unique(digests, return_inverse=True)
    set_hash = _hash_digests(unique_digests)
    if set_hash == fingerprint.get("seen_images"):
        return np.ones(len(digests), bool)
    if set_hash != fingerprint.get("all_images"):
        return None
    compressed_bits = base64.b64decode(fingerprint["seen_bits"])
    seen_bits = zlib.decompressobj().decompress(compressed_bits, len(unique_digests))
    is_seen = np.unpackbits(np.frombuffer(seen_bits, np.uint8), count=len(unique_digests))
    return is_seen[rows].astype(bool)


def validate_installed(format: str, modules: Iterable[str]) -> None:
    """Raise ValueError if any of `modules`, which the extra `format` installs, is missing."""
    if missing_modules := [module for module in modules if find_spec(module) is None]:
        raise ValueError(
            f"The {format} format needs {' and '.join(missing_modules)}. In your clone, run "
            f'pip install ".[{format}]"'
        )


def validate_replaceable(path: Path, is_directory: bool) -> None:
    """Raise FileExistsError unless `path` is absent, an empty directory or only an export."""
    if not path.exists() or (is_directory and path.is_dir() and not any(path.iterdir())):
        return
    try:
        read_metadata(path)
    except ValueError:
        raise FileExistsError(
            f"{path} exists and is not an earlier export. Choose another path."
        ) from None
    for file in path.rglob("*"):
        name = file.relative_to(path).as_posix()
        if not (
            file.is_dir() or name.startswith(_SAVED_MODEL_PREFIXES) or file.name == ".DS_Store"
        ):
            raise FileExistsError(
                f"{path} contains {name}, which is not part of an export. Move it, or choose "
                "another path."
            )


def _hash_digests(sorted_digests: np.ndarray) -> str:
    return hashlib.sha256(sorted_digests.astype("<u8").tobytes()).hexdigest()


def _read_metadata_text(path: Path) -> str | bytes:
    if path.is_dir():
        return (path / _SAVED_MODEL_METADATA_PATH).read_bytes()
    if path.suffix == ".onnx":
        import onnx
        from google.protobuf.message import DecodeError

        try:
            entries = onnx.load(path, load_external_data=False).metadata_props
        except DecodeError:
            return ""
        return {entry.key: entry.value for entry in entries}[_ONNX_KEY]
    with zipfile.ZipFile(path) as archive:
        return archive.read(_ARCHIVE_METADATA_PATH)
