import keras
import numpy as np
import pytest
from tiny_backbone import build_backbone, generate_images

import keras_rwnn as rwnn
from keras_rwnn.data import disk_array
from keras_rwnn.models.backbones import prepare_backbone
from keras_rwnn.training import feature_cache

IMAGES, LABELS = generate_images(16)


def build_chain(length=2, loss="sparse_categorical_crossentropy", classes=2, **options):
    chain = rwnn.build_chain(
        (16, 16, 3),
        classes,
        backbone=build_backbone(),
        length=length,
        nodes=2 + length,
        filters=4,
        head_filters=4,
        seed=0,
        **options,
    )
    chain.compile(keras.optimizers.SGD(0.1), loss)
    return chain


@pytest.fixture
def backbone_inputs(monkeypatch):
    """The batches that backbones receive. Each has 8 images."""
    batches, predict_batch = [], feature_cache.predict_batch

    def record_batch(model, images):
        batches.append(images)
        return predict_batch(model, images)

    monkeypatch.setattr(feature_cache, "predict_batch", record_batch)
    monkeypatch.setattr(feature_cache, "_MAX_BATCH_SIZE", 8)
    return batches


@pytest.mark.parametrize("method", ["dcl", "dml"])
def test_the_backbone_runs_once_for_each_image_and_view(backbone_inputs, method):
    chain, validation = build_chain(), generate_images(8, seed=1)
    options = {"augment": rwnn.Augment(shift=0, rotate=0), "validation_data": validation}
    histories = chain.fit(IMAGES, LABELS, 8, epochs=2, verbose=0, method=method, **options)
    expected = np.concatenate([IMAGES, IMAGES[:, :, ::-1], validation[0]])
    np.testing.assert_array_equal(np.concatenate(backbone_inputs), expected)
    probabilities = keras.ops.convert_to_numpy(chain[1](validation[0].astype("float32")))
    loss = -np.log(probabilities[np.arange(8), validation[1]]).mean()
    assert histories[1].history["val_loss"][-1] == pytest.approx(loss, rel=1e-4)


def test_cached_features_give_the_weights_that_pixels_give(backbone_inputs):
    options = {"length": 1, "loss": "mse", "classes": 1, "classifier_activation": None}
    cached, uncached = build_chain(**options), build_chain(**options)
    models = []
    callback = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: models.append(callback.model))
    uncached.fit(IMAGES, LABELS, 8, verbose=0, augment=lambda x, y, rng: (x, y))
    assert not backbone_inputs
    cached.fit(IMAGES, LABELS, 8, verbose=0, callbacks=lambda member: [callback])
    assert backbone_inputs
    assert models == [cached[0]]
    assert cached[0].get_layer("classify_pooled").kernel.numpy().any()
    for actual, expected in zip(cached[0].get_weights(), uncached[0].get_weights(), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_large_features_are_on_disk_and_follow_edited_images(monkeypatch):
    monkeypatch.setattr(disk_array, "IN_MEMORY_BYTES", 100)
    backbone, images = prepare_backbone(build_backbone(), (16, 16, 3)).layer, IMAGES[:3].copy()
    features = feature_cache.compute_features(backbone, images)
    assert isinstance(features, disk_array.DiskArray)
    assert feature_cache.compute_features(backbone, images.copy()) is features
    images[0] = 0
    expected = keras.ops.convert_to_numpy(backbone(images.astype("float32")))
    np.testing.assert_allclose(
        feature_cache.compute_features(backbone, images), expected, atol=1e-5
    )
