import numpy as np
import pytest
from PIL import Image

from keras_rwnn.data.mask_conversion import MaskStatistics, encode_runs, infer_mask_conversion
from keras_rwnn.data.mask_decoding import read_mask
from keras_rwnn.data.mask_encoding import MaskEncoding, create_palette

STRIPES = np.arange(3, dtype=np.uint8).repeat(8)[:, None].repeat(24, axis=1)
COLORS = np.uint8([[0, 0, 0], [0, 200, 0], [255, 0, 40]])


def infer_conversion(path, mask_class):
    statistics = MaskStatistics()
    statistics.add(read_mask(path))
    return infer_mask_conversion(statistics, mask_class, {path.suffix})


def convert_mask(conversion, path):
    mask = read_mask(path)
    pixels = mask.indices if conversion.uses_indices and mask.indices is not None else mask.levels
    return conversion.apply_to_runs(*encode_runs(pixels), pixels.shape)


@pytest.mark.parametrize(
    ("values", "mask_class"),
    [
        (np.uint8([0, 1, 1]), None),
        (np.uint8([0, 255, 255]), None),
        (np.uint8([0, 128, 255]), "all"),
        (np.uint16([0, 1000, 40000]), "all"),
        (np.int32([-1, 5, 70000]), "all"),
        (COLORS, "all"),
        (COLORS[[0, 2, 2]], None),
        (np.uint8([[0, 0, 0, 0], [0, 0, 0, 255], [255, 0, 0, 255]]), "all"),
    ],
)
def test_written_masks_have_the_values_of_the_training_masks(tmp_path, values, mask_class):
    source = tmp_path / ("source.tif" if values.dtype == np.int32 else "source.png")
    Image.fromarray(values[STRIPES]).save(source)
    conversion = infer_conversion(source, mask_class)
    _, classes = np.unique(convert_mask(conversion, source), return_inverse=True)
    encoding = MaskEncoding.from_conversion(conversion)
    (output := tmp_path / f"output{encoding.suffix}").write_bytes(encoding.encode_mask(classes))
    with Image.open(output) as image:
        np.testing.assert_array_equal(image, values[STRIPES])


@pytest.mark.parametrize(
    ("values", "mask_class", "expected_values"),
    [
        (np.uint8([0, 1, 2]), 2, [0, 2]),
        (np.uint8([0, 1, 2]), 0, [0, 1]),
        (np.uint8([0, 1, 2]), "any", [0, 255]),
        (COLORS, "any", [0, 255]),
        (np.uint8([7, 7, 7]), None, [0, 7]),
    ],
)
def test_one_class_of_many_reads_back_as_that_class(tmp_path, values, mask_class, expected_values):
    Image.fromarray(values[STRIPES]).save(path := tmp_path / "mask.png")
    conversion = infer_conversion(path, mask_class)
    predicted = np.uint8(STRIPES.T > 0)
    path.write_bytes(MaskEncoding.from_conversion(conversion).encode_mask(predicted))
    assert np.unique(read_mask(path).levels).tolist() == expected_values
    if 0 in values:
        np.testing.assert_array_equal(convert_mask(conversion, path), predicted)


def test_class_indices_are_written_with_the_pascal_voc_palette(tmp_path):
    (path := tmp_path / "a.png").write_bytes(MaskEncoding.from_class_count(3).encode_mask(STRIPES))
    conversion = infer_conversion(path, "all")
    np.testing.assert_array_equal(convert_mask(conversion, path), STRIPES)
    assert MaskEncoding.from_conversion(conversion, [0, 2]) == MaskEncoding((0, 2), True)
    assert create_palette()[[1, 15, 255]].tolist() == [
        [128, 0, 0],
        [192, 128, 128],
        [224, 224, 192],
    ]


def test_a_class_without_a_value_is_rejected():
    with pytest.raises(ValueError, match="predicts class 2"):
        MaskEncoding().encode_mask(STRIPES)
