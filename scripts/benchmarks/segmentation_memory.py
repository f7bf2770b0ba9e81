"""Measure the memory of segmenting a 6,000 x 4,000 photograph with the default merged U-Net.

    python scripts/benchmarks/segmentation_memory.py

It also compares tiled with untiled prediction on a smaller image. The weights are random, which
affects neither memory nor time. The exit status is 1 if a limit is exceeded.
"""

import argparse
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from fresh_process import Options, get_peak_memory, run_in_fresh_process
from measurement import CHECKS_HEADER, CheckResult, format_markdown_row
from PIL import Image

_LARGE_SIZE, _COMPARED_SIZE = (4000, 6000), (1056, 1088)
_MAX_BYTES = 2 * 10**9
_MAX_DIFFERENT_FRACTION = 1e-5  # Scores within rounding error of the threshold.
_MODEL_NAME, _IMAGE_NAME = "model.keras", "large.jpg"


def generate_image(size: tuple[int, int]) -> Image.Image:
    """Return smooth color noise of `size`."""
    height, width = size
    noise = np.random.default_rng(0).integers(256, size=(height // 8, width // 8, 3), dtype="uint8")
    return Image.fromarray(noise).resize((width, height), Image.Resampling.BICUBIC)


def write_inputs(options: Options, directory: Path, classes: int) -> None:
    import keras

    import keras_rwnn as rwnn

    keras.utils.set_random_seed(0)
    scaling = keras.layers.Rescaling(1 / 128, -1)
    parents = rwnn.build_unet_parents((None, None, 3), classes=classes, preprocessing=scaling)
    rwnn.merge_models(parents, rebuild="all", output_kernel=1).save(directory / _MODEL_NAME)
    generate_image(_LARGE_SIZE).save(directory / _IMAGE_NAME)


def check_memory(options: Options, directory: Path) -> CheckResult:
    from keras_rwnn.runs.mask_files import segment_images

    start_time = time.process_time()
    (path,) = segment_images(directory / _MODEL_NAME, directory / _IMAGE_NAME, directory)
    seconds, peak_bytes = time.process_time() - start_time, get_peak_memory()
    with Image.open(path) as mask:
        is_valid = mask.size == _LARGE_SIZE[::-1] and peak_bytes < _MAX_BYTES
    measured = f"{peak_bytes / 1e9:.2f} GB, in {seconds:.0f} s of processor time"
    return CheckResult(measured, f"under {_MAX_BYTES / 1e9:g} GB", is_valid, [])


def check_agreement(options: Options, directory: Path) -> CheckResult:
    from keras_rwnn.models.receptive_field import create_segmenter, measure_tiling
    from keras_rwnn.storage.models import load_model

    model, image = load_model(directory / _MODEL_NAME), np.asarray(generate_image(_COMPARED_SIZE))
    scores = create_segmenter(model).predict_scores([image])[0]  # One call on the entire image.
    threshold = float(np.median(scores))  # Half of the pixels are in each class.
    expected = scores[..., 0] > threshold if scores.shape[-1] == 1 else scores.argmax(-1)
    tiling = measure_tiling(model)

    def count_differences(margin: int) -> int:
        segmenter = create_segmenter(
            model, tiling=replace(tiling, margin=margin), threshold=threshold
        )
        (mask,) = segmenter.segment([(image, _COMPARED_SIZE)])
        return int(np.count_nonzero(mask != expected))

    difference_count, limit = count_differences(tiling.margin), _MAX_DIFFERENT_FRACTION
    measured = (
        f"{difference_count:,} of {expected.size:,}, with tiles of up to {tiling.tile_size[0]} and "
        f"a margin of {tiling.margin}; {count_differences(0):,} without a margin"
    )
    return CheckResult(
        measured, f"at most {limit:.3%}", difference_count <= limit * expected.size, []
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--classes", type=int, default=1, help="the model's output channels")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:

        def run_step(function_name: str, *step_arguments: int) -> CheckResult:
            qualified_name = f"segmentation_memory.{function_name}"
            return run_in_fresh_process(qualified_name, Options(), Path(name), *step_arguments)

        run_step("write_inputs", arguments.classes)
        memory, agreement = run_step("check_memory"), run_step("check_agreement")
    print(CHECKS_HEADER)
    print(format_markdown_row(memory.format_cells("Peak memory for 6,000 x 4,000 pixels")))
    print(format_markdown_row(agreement.format_cells("Pixels that differ from untiled prediction")))
    return 0 if memory.passed and agreement.passed else 1


if __name__ == "__main__":
    sys.exit(main())
