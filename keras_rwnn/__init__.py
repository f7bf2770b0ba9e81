"""Train, combine and ship neural networks made from graphs.

Each public name is imported on first use, so that ONNX and LiteRT exports run without Keras.
"""

# ruff: noqa: F401

from typing import TYPE_CHECKING, Any

from keras_rwnn.registration import register_keras_classes

if TYPE_CHECKING:
    from keras_rwnn.analysis.keras_metrics import F1, MCC
    from keras_rwnn.analysis.plots.graphs import plot_contraction, plot_wiring
    from keras_rwnn.analysis.plots.predictions import (
        plot_calibration,
        plot_confusion,
        plot_mistakes,
    )
    from keras_rwnn.analysis.plots.segmentation import plot_masks
    from keras_rwnn.analysis.plots.training import plot_accuracy_against_size, plot_learning_curves
    from keras_rwnn.analysis.segmentation_metrics import segmentation_scores
    from keras_rwnn.data.augmentation import Augment, LowQuality
    from keras_rwnn.data.batching import batches
    from keras_rwnn.data.eyes import synthetic_eyes
    from keras_rwnn.data.loading import load_images
    from keras_rwnn.data.pairs import load_pairs
    from keras_rwnn.data.pixel_conversion import PixelConversion
    from keras_rwnn.export.api import export_model
    from keras_rwnn.export.freezing import freeze
    from keras_rwnn.export.metadata import read_metadata
    from keras_rwnn.export.runtimes import load_export
    from keras_rwnn.graphs.generators import random_dag
    from keras_rwnn.graphs.pruning import prune_chain
    from keras_rwnn.layers.dropout import Dropout
    from keras_rwnn.layers.normalization import BatchNormalization
    from keras_rwnn.layers.tiled.conv import TiledConv2D
    from keras_rwnn.models.backbones import load_backbone
    from keras_rwnn.models.cost import count_multiply_adds
    from keras_rwnn.models.ensemble import build_ensemble
    from keras_rwnn.models.merge.architectures import build_unet_parents, iris_parents
    from keras_rwnn.models.merge.plan import MergePlan, merge_models
    from keras_rwnn.models.randomly_wired import build_rwnn, wiring
    from keras_rwnn.models.randwire import build_randwire
    from keras_rwnn.models.teachers import build_teacher
    from keras_rwnn.runs.experiments.reproduce import reproduce
    from keras_rwnn.runs.inference import evaluate_run, predict_run
    from keras_rwnn.runs.iris import run_iris
    from keras_rwnn.runs.mask_files import segment_images
    from keras_rwnn.runs.run import Run, estimate_run, export_run, train_run, write_report
    from keras_rwnn.training import callbacks, methods
    from keras_rwnn.training.chain import Chain, load_chain
    from keras_rwnn.training.chain_builder import build_chain
    from keras_rwnn.training.optimizers import ConvMuon
    from keras_rwnn.training.transfer import transfer_weights

__version__ = "0.5.2"

_MODULE_BY_NAME = {
    "plot_contraction": "analysis.plots.graphs",
    "plot_wiring": "analysis.plots.graphs",
    "plot_calibration": "analysis.plots.predictions",
    "plot_confusion": "analysis.plots.predictions",
    "plot_mistakes": "analysis.plots.predictions",
    "plot_masks": "analysis.plots.segmentation",
    "plot_accuracy_against_size": "analysis.plots.training",
    "plot_learning_curves": "analysis.plots.training",
    "F1": "analysis.keras_metrics",
    "MCC": "analysis.keras_metrics",
    "segmentation_scores": "analysis.segmentation_metrics",
    "Augment": "data.augmentation",
    "LowQuality": "data.augmentation",
    "batches": "data.batching",
    "synthetic_eyes": "data.eyes",
    "load_images": "data.loading",
    "load_pairs": "data.pairs",
    "PixelConversion": "data.pixel_conversion",
    "export_model": "export.api",
    "load_export": "export.runtimes",
    "freeze": "export.freezing",
    "read_metadata": "export.metadata",
    "random_dag": "graphs.generators",
    "prune_chain": "graphs.pruning",
    "Dropout": "layers.dropout",
    "BatchNormalization": "layers.normalization",
    "TiledConv2D": "layers.tiled.conv",
    "load_backbone": "models.backbones",
    "count_multiply_adds": "models.cost",
    "build_ensemble": "models.ensemble",
    "build_unet_parents": "models.merge.architectures",
    "iris_parents": "models.merge.architectures",
    "MergePlan": "models.merge.plan",
    "merge_models": "models.merge.plan",
    "build_rwnn": "models.randomly_wired",
    "wiring": "models.randomly_wired",
    "build_randwire": "models.randwire",
    "build_teacher": "models.teachers",
    "reproduce": "runs.experiments.reproduce",
    "evaluate_run": "runs.inference",
    "predict_run": "runs.inference",
    "run_iris": "runs.iris",
    "segment_images": "runs.mask_files",
    "Run": "runs.run",
    "estimate_run": "runs.run",
    "export_run": "runs.run",
    "train_run": "runs.run",
    "write_report": "runs.run",
    "callbacks": "training",
    "methods": "training",
    "Chain": "training.chain",
    "load_chain": "training.chain",
    "build_chain": "training.chain_builder",
    "ConvMuon": "training.optimizers",
    "transfer_weights": "training.transfer",
}
__all__ = sorted(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # `fromlist` also imports a name that is a submodule.
    module = __import__(f"{__name__}.{_MODULE_BY_NAME[name]}", fromlist=[name])
    value = globals()[name] = getattr(module, name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


register_keras_classes()
