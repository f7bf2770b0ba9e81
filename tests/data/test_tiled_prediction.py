import json
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage

from keras_rwnn.data import tiled_prediction
from keras_rwnn.data.decoding import UnreadableImageError
from keras_rwnn.data.mask_encoding import MaskEncoding
from keras_rwnn.data.pixel_conversion import PixelConversion
from keras_rwnn.data.tiled_prediction import SegmentationSpec, Segmenter, Tiling


def create_network(stride=1, radius=1, channels=1):
    """Return a function that pools, convolves with zero padding and upsamples, and its margin."""
    kernels = np.random.default_rng(0).normal(size=(channels, 1, 2 * radius + 1, 2 * radius + 1))

    def predict(images):
        count, height, width, _ = images.shape
        blocks = images.reshape(count, height // stride, stride, width // stride, stride)
        pooled = blocks.mean(axis=(2, 4)) / 128 - 1
        planes = [ndimage.correlate(pooled, kernel, mode="constant") for kernel in kernels]
        return np.stack(planes, -1).repeat(stride, 1).repeat(stride, 2)

    return predict, (radius + 1) * stride - 1


def create_image(height, width, seed=0):
    return np.random.default_rng(seed).integers(256, size=(height, width, 1), dtype=np.uint8)


def segment_image(predict, tiling, image, mask_size=None):
    segmenter = Segmenter(predict, SegmentationSpec(1, tiling))
    (mask,) = segmenter.segment([(image, mask_size or image.shape[:2])])
    return mask


def record_shapes(predict, shapes):
    return lambda images: shapes.append(images.shape) or predict(images)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    stride=st.sampled_from([1, 2, 3, 4]),
    radius=st.integers(0, 2),
    channels=st.sampled_from([1, 3]),
    block_counts=st.tuples(st.integers(1, 50), st.integers(1, 50)),
    mask_size=st.none() | st.tuples(st.integers(30, 250), st.integers(30, 250)),
    tile_size=st.tuples(st.integers(50, 80), st.integers(50, 80)),
)
def test_tiles_agree_with_one_call_on_the_entire_image(
    stride, radius, channels, block_counts, mask_size, tile_size
):
    predict, margin = create_network(stride, radius, channels)
    image = create_image(*(stride * count for count in block_counts))
    mask_size = mask_size or image.shape[:2]
    planes = np.moveaxis(predict(image[None].astype(np.float32))[0], -1, 0)
    scores = [
        np.array(Image.fromarray(plane).resize(mask_size[::-1], Image.Resampling.BILINEAR))
        for plane in planes
    ]
    scores = np.stack([np.full(mask_size, 0.5), *scores] if channels == 1 else scores)
    second_score, best_score = np.sort(scores, axis=0)[-2:]
    is_decided = best_score - second_score > 1e-3
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiled_prediction, "_MAX_STRIP_PIXELS", 1000)
        mask = segment_image(predict, Tiling(stride, margin, tile_size), image, mask_size)
    np.testing.assert_array_equal(mask[is_decided], scores.argmax(0)[is_decided])


@pytest.mark.parametrize("size", [(1, 1), (7, 131), (97, 203)])
def test_sizes_that_the_stride_does_not_divide_do_not_depend_on_the_tile_size(size):
    predict, margin = create_network(stride=4)
    image = create_image(*size)
    tiled, untiled = (
        segment_image(predict, Tiling(4, margin, (side, side)), image) for side in (40, 1000)
    )
    assert tiled.shape == size
    np.testing.assert_array_equal(tiled, untiled)


@pytest.mark.parametrize("size", [(5, 9), (24, 32), (90, 20), (100, 140)])
def test_a_model_of_fixed_size_receives_only_that_size(size):
    predict, margin = create_network(stride=2)
    image, shapes = create_image(*size), []
    mask = segment_image(record_shapes(predict, shapes), Tiling(2, margin, (24, 32), True), image)
    assert {shape[1:] for shape in shapes} == {(24, 32, 1)}
    padded = np.pad(
        image, [(0, max(24 - size[0], 0)), (0, max(32 - size[1], 0)), (0, 0)], "symmetric"
    )
    expected = predict(padded[None].astype(np.float32))[0, : size[0], : size[1], 0] > 0.5
    np.testing.assert_array_equal(mask, expected)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    size=st.tuples(st.integers(1, 40), st.integers(1, 40)),
    mask_size=st.tuples(st.integers(1, 60), st.integers(1, 60)),
    tiling=st.builds(Tiling, st.integers(1, 4), st.integers(0, 9), st.just((9, 14)), st.booleans()),
)
def test_every_mask_pixel_is_written_even_if_the_margin_exceeds_the_tile(size, mask_size, tiling):
    def predict(images):
        return np.broadcast_to(np.arange(8), (*images.shape[:3], 8))

    mask = segment_image(predict, tiling, create_image(*size), mask_size)
    np.testing.assert_array_equal(mask, np.full(mask_size, 7))


def test_small_images_are_batched_lazily_and_returned_in_order():
    images, shapes = [create_image(8, 8, seed) for seed in range(70)], []
    spec = SegmentationSpec(1, Tiling(1, 0, (256, 256)), threshold=127)
    items = iter([(image, (8, 8)) for image in images])
    masks = Segmenter(record_shapes(lambda x: x, shapes), spec).segment(items)
    first_mask = next(masks)
    assert shapes == [(32, 8, 8, 1)]
    np.testing.assert_array_equal([first_mask, *masks], np.array(images)[..., 0] > 127)
    assert {shape[0] for shape in shapes} == {32, 1}


def test_no_batch_is_smaller_than_min_batch_size():
    images, shapes = [create_image(8, 8), create_image(16, 48)], []
    spec = SegmentationSpec(1, Tiling(1, 0, (16, 16)), threshold=127)
    segmenter = Segmenter(record_shapes(lambda x: x, shapes), spec, min_batch_size=2)
    masks = segmenter.segment((image, image.shape[:2]) for image in images)
    for image, mask in zip(images, masks, strict=True):
        np.testing.assert_array_equal(mask, image[..., 0] > 127)
    assert [shape[0] for shape in shapes] == [2, 2, 2]


@pytest.mark.parametrize(("stride", "max_shape_count"), [(1, 36), (8, 25)])
def test_images_of_many_sizes_share_few_shapes(stride, max_shape_count):
    sizes = np.random.default_rng(0).integers(64, 200, (200, 2)).tolist()
    images, shapes = [create_image(height | 1, width | 1) for height, width in sizes], []
    spec = SegmentationSpec(1, Tiling(stride, 4, (256, 256)), threshold=127)
    masks = Segmenter(record_shapes(lambda x: x, shapes), spec).segment(
        (image, image.shape[:2]) for image in images
    )
    for image, mask in zip(images, masks, strict=True):
        np.testing.assert_array_equal(mask, image[..., 0] > 127)
    assert len({shape[1:] for shape in shapes}) <= max_shape_count


def test_scores_of_the_entire_image_are_never_in_memory():
    class_count, image = 40, create_image(400, 400)
    tracemalloc.start()
    try:
        mask = segment_image(
            lambda x: x.repeat(class_count, -1), Tiling(1, 2, (64, 64)), image, (800, 800)
        )
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < mask.nbytes + 4 * class_count * image.size / 5


@pytest.mark.parametrize(
    ("predict", "message"),
    [
        (lambda x: x[:, 1:], r"gave outputs of shape \(1, 7, 8, 1\)"),
        (lambda x: x.mean(axis=(1, 2)), r"gave outputs of shape \(1, 1\)"),
        (lambda x: x.repeat(257, -1), "1 to 256 scores"),
        (lambda x: x * np.nan, "NaN"),
    ],
)
def test_outputs_that_are_not_pixel_scores_are_rejected(predict, message):
    with pytest.raises(ValueError, match=message):
        segment_image(predict, Tiling(1, 0, (8, 8)), create_image(8, 8))


def test_a_spec_survives_json_and_states_its_scale_and_stride():
    spec = SegmentationSpec(
        3,
        Tiling(16, 90, (512, 512)),
        scale=0.25,
        conversion=PixelConversion(integer_range=(0, 4095)),
        encoding=MaskEncoding((0, 4, 9), uses_palette=True),
    )
    assert SegmentationSpec.from_dict(json.loads(json.dumps(spec.to_dict()))) == spec
    assert all(text in spec.resize_rule for text in ("by 0.25", "multiple of 16", "4095", "RGB"))


def test_images_are_read_at_the_working_size_within_the_pixel_limit(tmp_path):
    Image.new("L", (60, 40)).save(path := tmp_path / "a.png")
    tiling = Tiling(1, 0, (8, 8))
    pixels, size = SegmentationSpec(3, tiling, scale=0.25).read_image(path)
    assert (pixels.shape, size) == ((10, 15, 3), (40, 60))
    with pytest.raises(UnreadableImageError, match="reduce scale"):
        SegmentationSpec(3, tiling, scale=1000).read_image(path)
