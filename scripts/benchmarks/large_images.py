"""Inference on photographs: the pretrained backbone's features, and tiled segmentation."""

from collections.abc import Callable

import numpy as np
import pytorch
import torch
from fresh_process import Options, SkippedError
from measurement import (
    COMPILED,
    EAGER,
    RWNN,
    SpeedResult,
    compare_speed,
    create_timer,
    validate_outputs,
)
from photo_peers import create_model, normalize_images
from stock_keras import build_stock_model
from workloads import build_unet_workload, calibrate_batch_norm, generate_images

from keras_rwnn.distribution import predict_batch
from keras_rwnn.models.backbones import prepare_backbone
from keras_rwnn.models.receptive_field import create_segmenter

_PHOTO_SHAPE, _PHOTO_BATCH_SIZE, _FEATURE_CALLS = (224, 224, 3), 8, 10
_MAX_DIFFERENT_FRACTION = 1e-5  # Scores within rounding error of the threshold.


def benchmark_features(options: Options) -> SpeedResult:
    """Time the default backbone on one batch of `compute_features`, against timm's network."""
    _require_float32(options)
    pytorch.configure_torch()
    model = prepare_backbone("mobilenet_v3", _PHOTO_SHAPE).layer.model
    x, network = generate_images(_PHOTO_BATCH_SIZE, _PHOTO_SHAPE), create_model(0).eval()

    def create_peer(forward: Callable[..., torch.Tensor]) -> Callable[[], np.ndarray]:
        return torch.inference_mode()(
            lambda: forward(normalize_images(torch.from_numpy(x))).cpu().numpy()
        )

    implementations = {
        RWNN: lambda: predict_batch(model, x)[:, -network.head_hidden_size :],
        EAGER: create_peer(network),
        COMPILED: create_peer(torch.compile(network, dynamic=False, options={"freezing": True})),
    }
    outputs = {name: predict() for name, predict in implementations.items()}
    agreement = validate_outputs(outputs.pop(RWNN), outputs)
    timers = {
        name: create_timer(predict, call_count=_FEATURE_CALLS)
        for name, predict in implementations.items()
    }
    workload = f"224x224, batch {len(x)}"
    return compare_speed(workload, timers, options.rounds, agreement, is_warmed_up=True)


def benchmark_segmentation(options: Options, height: int, width: int) -> SpeedResult:
    """Time the mask of one image from the merged U-Nets. PyTorch takes the image untiled."""
    _require_float32(options)
    pytorch.configure_torch()
    calibrated_model, model = (build_unet_workload((side, side, 3)).model for side in (128, None))
    calibrate_batch_norm(calibrated_model)
    model.set_weights(calibrated_model.get_weights())
    image = generate_images(1, (height, width, 3)).astype("uint8")
    segmenter, stock_model = create_segmenter(model), build_stock_model(model)

    def create_peer(compiled: bool) -> Callable[[], np.ndarray]:
        predict = pytorch.create_predictor(stock_model, image, 1, compiled)
        return lambda: predict()[0, :, :, 0] > 0.5

    implementations = {
        RWNN: lambda: next(iter(segmenter.segment([(image[0], (height, width))]))),
        EAGER: create_peer(False),
        COMPILED: create_peer(True),
    }
    expected, *masks = (predict() for predict in implementations.values())
    fraction = max(float(np.mean(mask != expected)) for mask in masks)
    if expected.min() == expected.max():
        raise ValueError("The mask has only one class, so it cannot show a difference.")
    if fraction > _MAX_DIFFERENT_FRACTION:
        raise ValueError(f"The masks differ in {fraction:.2%} of their pixels.")
    timers = {name: create_timer(predict) for name, predict in implementations.items()}
    note = f"{fraction:.4%} of the pixels differ; {np.mean(expected):.0%} are foreground."
    return compare_speed(f"{width}x{height}", timers, options.rounds, note, is_warmed_up=True)


def _require_float32(options: Options) -> None:
    if options.precision != "float32":
        raise SkippedError("runs in float32")
