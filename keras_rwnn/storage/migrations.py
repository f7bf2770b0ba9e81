"""Migrations of stored documents to the current format version, applied as they are read.

A migration repeats the defaults of its own format version, because the current ones may change.
"""

from collections.abc import Callable
from typing import Any

Document = dict[str, Any]

ADDED_SETTINGS: dict[str, Any] = {
    **dict.fromkeys(("k", "p", "m", "node", "label", "group", "pixel_range")),
    "label_separator": "none",
    "source_splits": True,
    "near_duplicates": False,
    "backbone": "none",
    "fine_tune": False,
}
"""For each field added to `Settings`, the value that describes the runs stored without it."""

# Version 1 does not record which of these came from the preset.
_VERSION_1_PRESET_SETTINGS = (
    *("recipe", "nodes", "stages", "filters", "factor", "head_filters", "stem_stride", "dropout"),
    *("epochs", "interval", "batch_size", "learning_rate", "decay_every"),
    *("flip", "shift", "rotate"),
)


def migrate_document(document: Document, kind: str, version: int) -> str:
    """Migrate `document` in place from format `version`, and return its current kind."""
    for (source_kind, source_version), migrate in _MIGRATIONS.items():
        if source_kind == kind and source_version >= version:
            migrate(document)
    kind = _RENAMED_KINDS.get(kind, kind)
    if kind == "run" and document["task"] == "classify":
        for name, value in ADDED_SETTINGS.items():
            if name not in document["settings"]:
                _fill_setting(document, name, value)
    return kind


def get_version_2_stem_stride(image_side: int) -> int:
    """Return the stride that `stem_stride=None` meant up to format version 2."""
    if image_side < 32:
        return 1
    return 2 if image_side <= 128 else 4


def _fill_setting(run: Document, name: str, value: Any) -> None:
    """Store `value`, and mark it to be restored when the run resumes without that option."""
    run["settings"][name] = value
    if name not in run["left_to_preset"]:
        run["left_to_preset"].append(name)


def _migrate_run_from_1(run: Document) -> None:
    if run["settings"]["recipe"] == "tuned":
        run["settings"]["recipe"] = "cosine"
    run["left_to_preset"] = list(_VERSION_1_PRESET_SETTINGS)


def _migrate_run_from_2(run: Document) -> None:
    run["task"] = "classify"
    settings = run["settings"]
    size = [run["form"]["height"], run["form"]["width"]]
    if settings["size"] is None:
        _fill_setting(run, "size", size)
    settings["size"] = size
    if settings["family"] == "ba":
        settings["family"] = "ba_star"
    if settings["stem_stride"] is None:
        _fill_setting(run, "stem_stride", get_version_2_stem_stride(min(size)))
    if settings["head_filters"] is None:
        last_filters = round(settings["filters"] * settings["factor"] ** settings["stages"])
        _fill_setting(run, "head_filters", max(2 * last_filters, 1))


def _migrate_iris_run_from_2(run: Document) -> None:
    run["task"] = "iris"
    run["class_names"] = ["background", "iris"]


def _migrate_iris_results_from_2(results: Document) -> None:
    results.setdefault("warnings", [])


def _migrate_chain_from_1(chain: Document) -> None:
    chain["scales_loss"] = [None] * chain["length"]  # Unknown, so the active dtype policy applies.


# Keyed by kind and source version, oldest first.
_MIGRATIONS: dict[tuple[str, int], Callable[[Document], None]] = {
    ("run", 1): _migrate_run_from_1,
    ("chain", 1): _migrate_chain_from_1,
    ("run", 2): _migrate_run_from_2,
    ("iris run", 2): _migrate_iris_run_from_2,
    ("iris results", 2): _migrate_iris_results_from_2,
}
_RENAMED_KINDS = {"iris run": "run", "iris results": "set of results"}
