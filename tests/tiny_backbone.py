"""A small backbone with random weights, and images of a size that counts as photos."""

import keras
import numpy as np


def build_backbone(size=None):
    """Return a trainable model with maps at strides 2 and 4, and layers that differ in training."""
    images = keras.Input((size, size, 3))
    x = keras.layers.Rescaling(1 / 255)(images)
    maps = []
    for seed in (1, 2):
        initializer = keras.initializers.HeNormal(seed)
        x = keras.layers.Conv2D(4, 3, 2, "same", kernel_initializer=initializer)(x)
        x = keras.layers.Dropout(0.5)(keras.layers.BatchNormalization()(x))
        maps.append(x)
    return keras.Model(images, maps)


def generate_images(count, size=16, class_count=2, seed=0):
    """Return noisy images in which the channel of their class is brighter, and the labels."""
    labels = np.arange(count) % class_count
    images = np.random.default_rng(seed).integers(0, 128, (count, size, size, 3), dtype="uint8")
    images[np.arange(count), :, :, labels] += 100
    return images, labels
