import keras
import numpy as np
import pytest
from safetensors.numpy import save_file
from tiny_backbone import build_backbone, generate_images

import keras_rwnn as rwnn
from keras_rwnn.models import mobilenet
from keras_rwnn.models.backbones import attach_head, detach_head, find_shared_backbone

SHAPE = (16, 16, 3)
OPTIONS = {"length": 2, "nodes": 4, "filters": 4, "head_filters": 4, "seed": 0}


def compute_outputs(model, x):
    return keras.tree.map_structure(keras.ops.convert_to_numpy, model(x.astype("float32")))


@pytest.fixture(scope="module")
def chain():
    return rwnn.build_chain(SHAPE, 2, backbone=build_backbone(), **OPTIONS)


def test_members_share_one_frozen_copy_of_the_backbone():
    backbone = build_backbone()
    first, second = rwnn.build_chain(SHAPE, 2, backbone=backbone, **OPTIONS)
    shared = first.get_layer("backbone")
    assert shared is second.get_layer("backbone")
    assert not shared.trainable_weights
    assert len(backbone.trainable_weights) == 8
    images, _ = generate_images(2)
    first_map, last_map = compute_outputs(backbone, images)
    expected = [first_map.reshape(2, -1), first_map.mean((1, 2)), last_map.mean((1, 2))]
    actual = keras.ops.convert_to_numpy(shared(images.astype("float32"), training=True))
    np.testing.assert_allclose(actual, np.concatenate(expected, axis=1), atol=1e-5)


def test_the_layers_after_the_backbone_are_in_training_mode():
    member = rwnn.build_chain(SHAPE, 2, backbone=build_backbone(), **OPTIONS)[0]
    member(generate_images(2)[0].astype("float32"), training=True)
    assert member.get_layer("pooled_norm").moving_mean.numpy().any()


def test_the_default_head_is_one_small_stage():
    chain = rwnn.build_chain(SHAPE, 2, backbone=build_backbone(), seed=0)
    assert [list(map(len, rwnn.wiring(member))) for member in chain] == [[4], [5], [6]]
    assert chain[-1].count_params() < 100_000


def test_a_head_attached_to_its_backbone_is_the_member(chain):
    images, _ = generate_images(2)
    member = attach_head(find_shared_backbone(chain), detach_head(chain[0]))
    np.testing.assert_array_equal(
        compute_outputs(member, images), compute_outputs(chain[0], images)
    )


def test_an_ensemble_of_loaded_members_has_one_backbone(chain, tmp_path):
    chain.save(tmp_path / "chain")
    ensemble = rwnn.build_ensemble(rwnn.load_chain(tmp_path / "chain"), "sum")
    backbone_size = chain[0].get_layer("backbone").count_params()
    assert ensemble.count_params() == sum(m.count_params() for m in chain) - backbone_size
    images, _ = generate_images(2)
    expected = np.mean([compute_outputs(member, images) for member in chain], axis=0)
    for model in (ensemble, rwnn.freeze(ensemble)):
        np.testing.assert_allclose(compute_outputs(model, images), expected, atol=1e-5)


def test_members_on_different_backbones_share_none(chain):
    backbone = build_backbone()
    backbone.set_weights([weight * 2 for weight in backbone.get_weights()])
    other = rwnn.build_chain(SHAPE, 2, backbone=backbone, **OPTIONS)
    assert find_shared_backbone([chain[0], other[0]]) is None


def test_backbones_that_differ_only_in_preprocessing_are_not_shared():
    backbone = build_backbone()
    normalizations = [keras.layers.Normalization(mean=mean, variance=1) for mean in (0, 100)]
    members = [
        rwnn.build_chain(SHAPE, 2, backbone=backbone, preprocessing=layer, **OPTIONS)[0]
        for layer in normalizations
    ]
    assert find_shared_backbone(members) is None


def test_grayscale_images_are_repeated_in_three_channels(chain):
    gray = generate_images(2)[0][..., :1]
    member = rwnn.build_chain((16, 16, 1), 2, backbone=build_backbone(), **OPTIONS)[0]
    expected = compute_outputs(chain[0], gray.repeat(3, axis=-1))
    np.testing.assert_allclose(compute_outputs(member, gray), expected, atol=1e-6)


def test_fine_tuning_trains_each_members_own_last_kernels(chain):
    first, second = rwnn.build_chain(SHAPE, 2, backbone=build_backbone(), fine_tune=True, **OPTIONS)
    blocks = first.get_layer("last_blocks")
    assert [weight.name for weight in blocks.trainable_weights] == ["kernel", "bias"]
    assert blocks.weights[0] is not second.get_layer("last_blocks").weights[0]
    expected = chain[0].get_layer("backbone").weights[6].numpy()
    np.testing.assert_array_equal(blocks.weights[0].numpy(), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backbone": "resnet"}, "received 'resnet'"),
        ({"backbone": lambda: build_backbone(32)}, r"takes images of shape \(32, 32, 3\)"),
        (
            {"backbone": lambda: keras.Sequential([keras.Input(SHAPE), keras.layers.Flatten()])},
            "include_top=False",
        ),
        (
            {
                "backbone": lambda: keras.Sequential([keras.Input(SHAPE), keras.layers.ReLU()]),
                "fine_tune": True,
            },
            "intermediate map",
        ),
        ({"backbone": build_backbone, "stem_stride": 2}, "Omit stem_stride=2"),
        ({"fine_tune": True}, "needs a backbone"),
    ],
)
def test_unusable_backbones_are_rejected(options, message):
    options = {name: value() if callable(value) else value for name, value in options.items()}
    with pytest.raises(ValueError, match=message):
        rwnn.build_chain(SHAPE, 2, **OPTIONS, **options)


def test_offline_the_error_names_the_file_and_the_alternative(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(mobilenet, "_REVISION", "0" * 40)  # In no cache.
    with pytest.raises(ConnectionError, match=r"model\.safetensors.*--backbone none"):
        rwnn.load_backbone("mobilenet_v3")


def test_other_weights_are_rejected(tmp_path):
    save_file({"weight": np.zeros(1, "float32")}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="SHA-256"):
        rwnn.load_backbone(tmp_path / "model.safetensors")


@pytest.mark.parametrize("key", ["conv", "conv_dw"])
def test_a_folded_convolution_pads_and_normalizes_as_pytorch_does(key):
    rng = np.random.default_rng(0)
    kernel = rng.normal(size=(2, 2 if key == "conv" else 1, 3, 3)).astype("float32")
    scale, offset, mean, variance = rng.uniform(0.5, 2, (4, 2)).astype("float32")
    names = ("bn.weight", "bn.bias", "bn.running_mean", "bn.running_var", f"{key}.weight")
    weights = dict(zip(names, (scale, offset, mean, variance, kernel), strict=True))
    inputs = keras.Input((4, 4, 2))
    outputs = mobilenet._FoldingBuilder(weights).apply_conv(inputs, key, "bn", None, stride=2)
    x = rng.normal(size=(4, 4, 2))
    padded = np.pad(x, [(1, 1), (1, 1), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (0, 1))[::2, ::2]
    if key == "conv":
        convolved = np.einsum("hwiyx,oiyx->hwo", windows, kernel)
    else:
        convolved = np.einsum("hwiyx,iyx->hwi", windows, kernel[:, 0])
    expected = (convolved - mean) / np.sqrt(variance + 1e-5) * scale + offset
    actual = compute_outputs(keras.Model(inputs, outputs), x[None])[0]
    np.testing.assert_allclose(actual, expected, atol=1e-5)
