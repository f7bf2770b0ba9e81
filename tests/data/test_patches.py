import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_rwnn.data import disk_array
from keras_rwnn.data.augmentation import PatchAugment
from keras_rwnn.data.mask_conversion import IGNORED
from keras_rwnn.data.patches import PatchSource, PatchStore
from keras_rwnn.data.ragged_array import RaggedArray

SIZES = st.lists(st.tuples(st.integers(1, 40), st.integers(1, 40)), min_size=1, max_size=4)


def create_pairs(sizes):
    """Return images whose pixels are 50 times the class of their mask."""
    rng = np.random.default_rng(0)
    masks = [rng.integers(3, size=size, dtype=np.uint8) for size in sizes]
    return [(50 * mask[..., None], mask) for mask in masks]


@pytest.mark.parametrize("memory_limit", [0, 2**20])
def test_ragged_array_returns_its_arrays_and_their_rows(monkeypatch, memory_limit):
    monkeypatch.setattr(disk_array, "IN_MEMORY_BYTES", memory_limit)
    arrays = [np.arange(24).reshape(shape) for shape in ((24,), (4, 6), (3, 2, 4))]
    stored = RaggedArray(arrays, np.int32)
    for index, expected in enumerate(arrays):
        np.testing.assert_array_equal(stored[index], expected)
        np.testing.assert_array_equal(stored.read_rows(index, 1, 4), expected[1:4])


@settings(max_examples=20)
@given(SIZES)
def test_patches_of_any_images_match_their_masks_and_ignore_the_padding(sizes):
    store = PatchStore(create_pairs(sizes), (16, 16))
    for images, masks in PatchSource(store, 4, 2).iter_epoch(np.random.default_rng(0)):
        assert images.shape == masks.shape == (4, 16, 16, 1)
        np.testing.assert_array_equal(images[masks != IGNORED], 50 * masks[masks != IGNORED])
        expected_areas = {min(height, 16) * min(width, 16) for height, width in sizes}
        assert set((masks != IGNORED).sum(axis=(1, 2, 3))) <= expected_areas


def test_grid_covers_every_pixel():
    image = np.arange(250, dtype=np.uint8).reshape(10, 25, 1)
    store = PatchStore([(image, image[..., 0] * 0)], (8, 8))
    assert set(store.read_grid(100)[0].ravel()) == set(range(250))
    assert len(store.read_grid(3)[0]) == 3


def test_rare_class_is_in_far_more_patches_than_at_uniform_positions():
    masks = np.zeros((10, 200, 200), np.uint8)
    masks[:, :50] = 1
    masks[3, 150:152, 150:152] = 2  # In 1 of 1,400 uniformly placed patches.
    store = PatchStore(((mask[..., None], mask) for mask in masks), (16, 16))
    ((_, patches),) = PatchSource(store, 400, 1).iter_epoch(np.random.default_rng(0))
    assert 0.4 < (patches == 2).any(axis=(1, 2, 3)).mean() < 0.6
    assert len({patch.argmax() for patch in patches if patch.max() == 2}) > 100


@pytest.mark.parametrize(("flip_axes", "expected_count"), [((), 1), ((1,), 2), ((0, 1), 8)])
def test_augmentation_moves_masks_with_images_along_the_given_axes(flip_axes, expected_count):
    masks = np.tile(np.arange(4, dtype=np.uint8).reshape(2, 2, 1), (200, 1, 1, 1))
    images, moved = PatchAugment(flip_axes, False)(60 + 30 * masks, masks, np.random.default_rng(0))
    np.testing.assert_array_equal(images.reshape(-1, 4).argsort(), moved.reshape(-1, 4).argsort())
    assert len(np.unique(moved, axis=0)) == expected_count
