import numpy as np
import pytest

from keras_rwnn.data.mask_geometry import find_flip_axes, select_resolution, select_sample_rows
from keras_rwnn.data.pairs import count_class_pixels


def draw_disks(size, radius, centers):
    rows, columns = np.indices(size)
    disks = [np.hypot(rows - row, columns - column) < radius for row, column in centers]
    return np.any(disks, axis=0).astype(np.uint8)


def test_one_large_object_gets_a_small_size_with_the_aspect_ratio_of_the_images():
    masks = [draw_disks((300 * k, 400 * k), 90 * k, [(150 * k, 180 * k)]) for k in (1, 2)]
    assert select_resolution(masks, 16) == ((48, 80), None)
    assert select_resolution(masks, 16, allows_fixed_size=False).scale < 0.3


def test_a_thin_class_keeps_the_full_resolution_beside_a_large_one():
    mask = draw_disks((300, 400), 90, [(150, 180)])
    mask[np.arange(300), np.arange(300) // 3] = 2
    assert select_resolution([mask], 16) == (None, 1)


def test_many_objects_get_a_scale_that_leaves_them_several_pixels():
    centers = [(row, column) for row in range(60, 800, 130) for column in range(60, 800, 130)]
    size, scale = select_resolution([draw_disks((800, 800), 40, centers)], 16)
    assert size is None
    assert 5 < 40 * scale < 15


@pytest.mark.parametrize(
    ("centers", "expected"),
    [
        ([(10, 10), (50, 50), (10, 50), (50, 10)], (0, 1)),
        ([(10, 10), (12, 50), (14, 30)], (1,)),
        ([(10, 12), (50, 14), (30, 10)], (0,)),
    ],
)
def test_no_flip_moves_a_class_away_from_its_side(centers, expected):
    assert find_flip_axes([draw_disks((60, 60), 6, [center]) for center in centers]) == expected


def test_sample_has_every_class_and_no_empty_mask():
    masks = np.zeros((1000, 2, 2), np.uint8)
    masks[::2, 0, 0], masks[777, 0, 0] = 1, 2
    sample = masks[select_sample_rows(count_class_pixels(masks))]
    assert len(sample) <= 64
    assert set(sample[:, 0, 0]) == {1, 2}
