"""The models of a classification run on disk. A backbone is stored once, in the ensemble."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import keras

from keras_rwnn.models.backbones import attach_head, detach_head, find_backbone
from keras_rwnn.storage.models import load_model, save_model
from keras_rwnn.training.chain_files import get_member_path

ENSEMBLE_NAME = "ensemble.keras"


def save_models(directory: Path, members: Sequence[keras.Model], ensemble: keras.Model) -> None:
    """Write `ensemble`, and each member or, on a backbone, each member's head."""
    for number, member in enumerate(members, start=1):
        if find_backbone(ensemble):
            save_model(detach_head(member), _get_head_path(directory, number))
        else:
            save_model(member, get_member_path(directory, number))
    save_model(ensemble, directory / ENSEMBLE_NAME)


def load_ensemble(directory: Path) -> keras.Model:
    """Load the product rule of all members."""
    return _load_run_model(directory / ENSEMBLE_NAME)


def load_members(directory: Path, numbers: Iterable[int]) -> list[keras.Model]:
    """Load the members with these one-based `numbers`, as models that take pixels."""
    models = [load_trained_part(directory, number) for number in numbers]
    if not _get_head_path(directory, 1).exists():
        return models
    backbone = load_ensemble(directory).layers[1]
    return [attach_head(backbone, head) for head in models]


def load_trained_part(directory: Path, number: int) -> keras.Model:
    """Load a member without its backbone, if it has one."""
    head_path = _get_head_path(directory, number)
    return _load_run_model(head_path if head_path.exists() else get_member_path(directory, number))


def _get_head_path(directory: Path, number: int) -> Path:
    return directory / f"head-{number}.keras"


def _load_run_model(path: Path) -> keras.Model:
    try:
        return load_model(path)
    except TypeError as error:
        raise ValueError(
            f"{path} has custom layers that are not registered in this process. In Python, import "
            "the module that defines them, then call evaluate_run, predict_run or export_run."
        ) from error
