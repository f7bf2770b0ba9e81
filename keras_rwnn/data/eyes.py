"""Synthetic eye images with exact iris masks, for examples and tests."""

import numpy as np

from keras_rwnn.data.decoding import Size
from keras_rwnn.data.grouping import GroupOptions
from keras_rwnn.data.pairs import Pairs, count_class_pixels, describe_class_shares

_FRAMES_PER_PERSON = 10


def synthetic_eyes(
    count: int = 400, size: Size = (96, 128), seed: int = 0, *, channels: int = 1
) -> Pairs:
    """Return grayscale eye images, ten per synthetic person, with masks of the visible iris.

    They are much easier to segment than photographs, so scores do not transfer to real eyes.

    Args:
        count: The number of images.
        size: The (height, width) of each image.
        seed: The random seed.
        channels: The number of identical channels.
    """
    if count < 1 or min(size) < 1:
        raise ValueError(f"count={count} and size={size} must be positive.")
    people = [index // _FRAMES_PER_PERSON for index in range(count)]
    images, masks = zip(
        *(
            _draw_eye(
                size,
                np.random.default_rng([seed, 0, person]),
                np.random.default_rng([seed, 1, index]),
            )
            for index, person in enumerate(people)
        ),
        strict=True,
    )
    targets = np.stack(masks)[..., None]
    return Pairs(
        np.stack(images)[..., None].repeat(channels, axis=-1),
        targets,
        names=[f"synthetic_{person}_{index}" for index, person in enumerate(people)],
        people=[str(person) for person in people],
        notes=[
            f"Drew {count:,} synthetic eyes at {size[0]}x{size[1]}.",
            describe_class_shares(count_class_pixels(targets), {0: "background", 1: "iris"}),
        ],
        group_options=GroupOptions(near_duplicates=False),  # The people are known exactly.
    )


def _draw_eye(
    size: Size, person_rng: np.random.Generator, frame_rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return one image and mask. `person_rng` draws the features that are constant per person."""
    y, x = np.meshgrid(*((np.arange(side) - side / 2) / min(size) for side in size), indexing="ij")
    x, y = x - frame_rng.uniform(-0.08, 0.08), y - frame_rng.uniform(-0.08, 0.08)
    y = y - frame_rng.uniform(-0.15, 0.15) * x

    arch = 1 - (x / person_rng.uniform(0.5, 0.62)) ** 2
    upper_lid = -person_rng.uniform(0.22, 0.32) * frame_rng.uniform(0.65, 1) * arch
    is_open = (y > upper_lid) & (y < person_rng.uniform(0.18, 0.26) * arch)

    iris_x, iris_y = x - frame_rng.uniform(-0.15, 0.15), y - frame_rng.uniform(-0.04, 0.04)
    distance = np.hypot(iris_x, iris_y) / person_rng.uniform(0.22, 0.28)
    in_iris, in_pupil = distance < 1, distance < frame_rng.uniform(0.25, 0.5)
    fibers = np.sin(person_rng.integers(9, 20) * np.arctan2(iris_y, iris_x) + 3 * distance)

    image = person_rng.uniform(110, 190) + 40 * frame_rng.uniform(-1, 1) * x + 25 * y
    lashes = (y < upper_lid) & (y > upper_lid - 0.07) & (arch > 0)
    image = image * (1 - lashes * (0.4 + 0.25 * np.sin(person_rng.uniform(60, 110) * x)))
    image = np.where(is_open, person_rng.uniform(170, 225) - 70 * x**2, image)
    image = np.where(
        is_open & in_iris, person_rng.uniform(60, 120) + 9 * fibers - 15 * distance, image
    )
    image = np.where(is_open & in_pupil, person_rng.uniform(8, 30), image)
    glint = (
        np.hypot(iris_x - frame_rng.uniform(-0.08, 0.08), iris_y - frame_rng.uniform(-0.05, 0.08))
        < 0.025
    )
    image = np.where(is_open & glint, 255, image) + frame_rng.normal(0, 5, size)
    return image.clip(0, 255).astype(np.uint8), (is_open & in_iris & ~in_pupil).astype(np.uint8)
