"""Registration of this package's Keras classes, deferred until Keras is imported.

`keras.saving.load_model` must find them after `import keras_rwnn`, in either import order.
Importing Keras with the package would add seconds to each prediction from an ONNX or LiteRT file.
"""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

# The modules that call `register_keras_serializable`.
MODULE_NAMES = (
    "keras_rwnn.analysis.keras_metrics",
    "keras_rwnn.layers.backbone",
    "keras_rwnn.layers.dropout",
    "keras_rwnn.layers.ensemble",
    "keras_rwnn.layers.normalization",
    "keras_rwnn.layers.regularizers",
    "keras_rwnn.layers.tiled.conv",
    "keras_rwnn.layers.weighted_sum",
    "keras_rwnn.training.optimizers",
)


def register_keras_classes() -> None:
    """Import `MODULE_NAMES` now if Keras is imported, and otherwise as soon as it is."""
    if "keras" in sys.modules:
        for name in MODULE_NAMES:
            import_module(name)
    else:
        sys.meta_path.insert(0, _KerasImportHook())


class _KerasImportHook:
    """A meta path finder that calls `register_keras_classes` after Keras's import, and uninstalls.

    If a module of this package imports Keras, the call waits for that module too, because
    `MODULE_NAMES` may import from it.
    """

    def __init__(self) -> None:
        self._active_import_count = 0

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "keras" and not name.startswith("keras_rwnn."):
            return None
        if spec := PathFinder.find_spec(name, path, target):
            self._wrap_loader(spec.loader)
        return spec

    def _wrap_loader(self, loader: Any) -> None:
        execute_module = loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            self._active_import_count += 1
            try:
                execute_module(module)
            finally:
                self._active_import_count -= 1
            if not self._active_import_count and "keras" in sys.modules and self in sys.meta_path:
                sys.meta_path.remove(self)
                register_keras_classes()

        loader.exec_module = execute_and_register
