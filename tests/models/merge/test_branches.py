"""Merging with rebuild="all": parents with joins, nested models and `keras.ops` calls."""

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers, ops

from keras_rwnn import export_model, load_export
from keras_rwnn.analysis.plots.graphs import plot_contraction
from keras_rwnn.models.cost import count_multiply_adds
from keras_rwnn.models.merge.architectures import build_unet, build_unet_parents, iris_parents
from keras_rwnn.models.merge.plan import MergePlan, merge_models

IMAGES = np.random.default_rng(0).normal(size=(2, 8, 8, 2)).astype("float32")


def apply_conv(x, width=None, kernel=3, **kwargs):
    return layers.Conv2D(width or x.shape[-1], kernel, padding="same", **kwargs)(x)


def apply_residual(x):
    y = layers.ELU()(layers.BatchNormalization()(apply_conv(x, 5, use_bias=False)))
    return layers.ELU()(layers.Add()([x, apply_conv(y, x.shape[-1])]))


def apply_preactivation_residual(x):
    y = ops.silu(layers.GroupNormalization(1)(x))
    return x + 0.1 * apply_conv(layers.SpatialDropout2D(0.1)(y), dilation_rate=2)


def apply_inverted_residual(x):
    y = layers.DepthwiseConv2D(3, padding="same", depth_multiplier=2)(apply_conv(x, 6, 1))
    return layers.SeparableConv2D(x.shape[-1], 3, padding="same")(y) - x


def apply_inception(x):
    pooled = layers.AveragePooling2D(3, 1, "same")(x)
    branches = [apply_conv(x, 3, 1), apply_conv(apply_conv(x, 2, 1), 4), apply_conv(pooled, 2, 1)]
    return layers.Concatenate()(branches)


def apply_inception_residual(x):
    return ops.concatenate([apply_conv(x, 1), apply_conv(x, x.shape[-1] - 1, 5)], axis=-1) + x


def apply_squeeze_excitation(x):
    y = layers.Dense(2, "tanh")(layers.GlobalAveragePooling2D()(x))
    y = layers.Reshape((1, 1, x.shape[-1]))(layers.Dense(x.shape[-1], "sigmoid")(y))
    return layers.Multiply()([x, y])


def apply_functional_attention(x):
    scales = ops.sigmoid(layers.Dense(x.shape[-1])(ops.mean(x, axis=(1, 2))))
    x = x * ops.reshape(scales, (-1, 1, 1, x.shape[-1]))
    maps = [ops.mean(x, axis=-1, keepdims=True), ops.max(x, axis=-1, keepdims=True)]
    return x * apply_conv(layers.Concatenate()(maps), 1, activation="sigmoid")


def apply_u_shape(x):
    y = layers.UpSampling2D()(apply_conv(layers.MaxPooling2D()(x), 6))
    return apply_conv(layers.Concatenate()([x, y]), 4)


def apply_strided_u_shape(x):
    y = layers.Conv2D(6, 3, strides=2)(layers.ZeroPadding2D()(x))
    y = layers.Cropping2D(((0, 1), (0, 1)))(layers.Conv2DTranspose(x.shape[-1], 3, strides=2)(y))
    return layers.Average()([x, y])


def apply_nested_model(x):
    inputs = keras.Input((None, None, x.shape[-1]))
    first = keras.Sequential([layers.Conv2D(4, 1, name="conv"), layers.LayerNormalization()])(
        inputs
    )
    encoder = keras.Model(inputs, [first, apply_conv(first, name="conv")])
    return layers.Maximum()(encoder(x))


BLOCKS = [
    *(apply_residual, apply_preactivation_residual, apply_inverted_residual),
    *(apply_inception, apply_inception_residual),
    *(apply_squeeze_excitation, apply_functional_attention),
    *(apply_u_shape, apply_strided_u_shape, apply_nested_model),
]


def build_parent(blocks, width=4, kernel=3, classes=1, size=8):
    inputs = keras.Input((size, size, 2))
    x = apply_conv(inputs / 2, width, kernel)
    for apply_block in blocks:
        x = apply_block(x)
    activation = "sigmoid" if classes == 1 else "softmax"
    return keras.Model(inputs, apply_conv(x, classes, 1, activation=activation))


architectures = st.tuples(
    st.lists(st.sampled_from(BLOCKS), min_size=1, max_size=3),
    st.integers(3, 9),
    st.sampled_from([3, 5]),
)
merge_arguments = {
    "architectures": st.lists(architectures, min_size=2, max_size=3),
    "classes": st.sampled_from([1, 3]),
    "size": st.sampled_from([8, None]),
    "budget": st.integers(5_000, 30_000),
}


def get_weights_without_gradient(model):
    import tensorflow as tf

    with tf.GradientTape() as tape:
        loss = ops.sum(ops.square(model(IMAGES, training=True)))
    gradients = tape.gradient(loss, model.trainable_weights)
    pairs = zip(model.trainable_weights, gradients, strict=True)
    return [weight.path for weight, gradient in pairs if gradient is None or not np.any(gradient)]


def assert_merge_is_trainable_within_budget(parents, budget):
    plan = MergePlan(parents, budget, rebuild="all")
    merged = plan.build()
    assert merged.count_params() == plan.parameters == pytest.approx(budget, rel=0.05)
    assert merged.output_shape == parents[0].output_shape
    assert get_weights_without_gradient(merged) == []
    return merged


def assert_reload_and_export_preserve_outputs(merged, directory, export_format, filename):
    expected = merged(IMAGES)
    merged.save(directory / "merged.keras")
    loaded = keras.saving.load_model(directory / "merged.keras")
    np.testing.assert_allclose(loaded(IMAGES), expected, atol=1e-6)
    export_model(merged, directory / filename, export_format, images=IMAGES)
    np.testing.assert_allclose(load_export(directory / filename)(IMAGES), expected, atol=1e-4)


@pytest.mark.tensorflow
@settings(max_examples=4)
@given(**merge_arguments)
def test_random_parents_merge_within_budget_with_a_gradient_for_every_weight(
    architectures, classes, size, budget
):
    parents = [build_parent(*architecture, classes, size) for architecture in architectures]
    assert_merge_is_trainable_within_budget(parents, budget)


@pytest.mark.tensorflow
def test_merge_of_every_block_type_trains_saves_and_exports(tmp_path):
    parents = [build_parent(BLOCKS[start::2], classes=3, size=None) for start in (0, 1)]
    merged = assert_merge_is_trainable_within_budget(parents, 10_000)
    assert_reload_and_export_preserve_outputs(merged, tmp_path, "savedmodel", "export")


def test_equal_parents_merge_to_the_function_of_one():
    parent = build_parent(BLOCKS)
    rng = np.random.default_rng(0)
    merged = merge_models([parent, parent], None, rebuild="all", output_kernel=1)
    # Weights depend only on their name and shape, so no mapping between the layers is needed.
    values = {}
    for weight in (*parent.weights, *merged.weights):
        if not weight.path.startswith("output_merge"):
            key = (weight.name, tuple(weight.shape))
            offset = weight.name in ("gamma", "moving_variance")
            weight.assign(values.setdefault(key, offset + rng.normal(0, 0.2, weight.shape)))
    expected = np.asarray(parent(IMAGES))
    assert expected.std() > 1e-3
    np.testing.assert_allclose(merged(IMAGES), expected, atol=1e-5)
    # The additions are a second output layer on 4 channels, and the output merge.
    assert merged.count_params() == parent.count_params() + (4 + 1) + (2 + 1)


def test_similar_residual_networks_share_nodes_and_have_the_size_of_one():
    parents = [build_parent([apply_residual] * count, width) for count, width in ((2, 8), (3, 6))]
    plan = MergePlan(parents, rebuild="all")
    mean_size = np.mean([parent.count_params() for parent in parents])
    assert plan.build().count_params() == pytest.approx(mean_size, rel=0.05)
    assert "(Add,7) of parents 1, 2, resolution 1/1" in plan.summary()


def test_paper_parents_contract_equally_for_both_rebuild_values():
    parents = iris_parents((8, 8, 1), 6_000)
    stacks, everything = (MergePlan(parents, rebuild=value) for value in ("stacks", "all"))
    assert len(everything.contracted) == 17 + 2
    assert set(everything.contracted.edges) == set(stacks.contracted.edges)


def test_residual_output_keeps_the_input_channels():
    def build_denoiser(kernel):
        inputs = keras.Input(IMAGES.shape[1:])
        return keras.Model(inputs, inputs - apply_conv(apply_conv(inputs, 4, kernel), 2))

    merged = merge_models([build_denoiser(3), build_denoiser(5)], 3_000, rebuild="all")
    assert merged.count_params() == pytest.approx(3_000, rel=0.05)
    assert merged.output_shape[1:] == IMAGES.shape[1:]


def apply_resizing_pyramid(x):
    coarse = layers.Rescaling(0.5)(apply_conv(layers.Resizing(2, 2)(x)))
    padded = ops.pad(apply_conv(x[:, 1:-1, 1:-1]), ((0, 0), (1, 1), (1, 1), (0, 0)))
    x = ops.image.resize(coarse, (8, 8)) / (1 + ops.square(padded))
    return layers.Multiply()([x, layers.GlobalMaxPooling2D()(x)])


def apply_unpadded_u_shape(x):
    y = layers.Conv2D(4, 3)(layers.MaxPooling2D()(x))
    return layers.Concatenate()([layers.Cropping2D(2)(x), layers.UpSampling2D()(y)])


@pytest.mark.parametrize(
    ("apply_block", "size"), [(apply_resizing_pyramid, 8), (apply_unpadded_u_shape, None)]
)
def test_resized_and_cropped_branches_are_rebuilt(apply_block, size):
    parents = [build_parent([apply_block], kernel=kernel, size=size) for kernel in (3, 5)]
    merged = merge_models(parents, 4_000, rebuild="all")
    assert merged.count_params() == pytest.approx(4_000, rel=0.05)
    assert merged(IMAGES).shape == parents[0](IMAGES).shape


def test_preprocessing_inside_a_nested_model_keeps_its_statistics():
    normalization = layers.Normalization()
    normalization.adapt(IMAGES + 5)
    inputs = keras.Input(IMAGES.shape[1:])
    encoder = keras.Sequential([normalization, layers.Conv2D(4, 1)])
    parent = keras.Model(inputs, apply_conv(apply_residual(encoder(inputs)), 1))
    preprocessing = merge_models([parent, parent], rebuild="all").get_layer(
        "parents1_2_preprocessing"
    )
    np.testing.assert_allclose(preprocessing(IMAGES), normalization(IMAGES), atol=1e-6)


def apply_tied_conv(x):
    conv = layers.Conv2D(x.shape[-1], 1)
    return conv(conv(x))


@pytest.mark.parametrize(
    ("apply_block", "reason"),
    [
        (apply_tied_conv, "weights are tied"),
        (lambda x: apply_conv(x, trainable=False), "is frozen"),
        (lambda x: apply_conv(x, groups=2), r"Conv2D\) cannot be rebuilt"),
        (lambda x: x[..., :2], r"\(GetItem\) cannot be rebuilt"),
        (lambda x: x * np.arange(4, dtype="float32"), r"\(Multiply\) cannot be rebuilt"),
        (lambda x: layers.Concatenate(axis=1)([x, x]), r"\(Concatenate\) cannot be rebuilt"),
    ],
)
def test_unsupported_parent_is_copied_with_a_warning(apply_block, reason):
    parent = build_parent([apply_block])
    with pytest.warns(UserWarning, match=f"Parent [12] is copied whole.*{reason}"):
        merged = merge_models([parent, parent], rebuild="all")
    assert [len(layer.weights) for layer in merged.layers[1:3]] == [len(parent.weights)] * 2


def test_unknown_rebuild_value_is_rejected():
    with pytest.raises(
        ValueError, match="rebuild must be 'stacks' or 'all'; received rebuild=True"
    ):
        merge_models([], rebuild=True)


@pytest.fixture(scope="module")
def unet_parents():
    return build_unet_parents((None, None, 3), 60_000, classes=4)


@pytest.fixture(scope="module")
def unet_plan(unet_parents):
    return MergePlan(unet_parents, 60_000, rebuild="all", output_kernel=1)


def test_unet_parents_have_equal_size_and_different_depth_and_kernel(unet_parents):
    for parent, pool_count, kernel_size in zip(unet_parents, (2, 3, 4), (7, 5, 3), strict=True):
        assert parent.count_params() == pytest.approx(60_000, rel=0.05)
        assert sum(isinstance(layer, layers.MaxPooling2D) for layer in parent.layers) == pool_count
        assert max(getattr(layer, "kernel_size", ()) for layer in parent.layers)[0] == kernel_size
        assert parent.layers[-1].activation is keras.activations.softmax


def test_merged_unets_cost_at_most_a_fifth_more_than_a_plain_unet(unet_plan):
    merged, plain = unet_plan.build(), build_unet((None, None, 3), 60_000, classes=4)
    for model in (merged, plain):
        assert model.count_params() == pytest.approx(60_000, rel=0.05)
    shape = (32, 48, 3)
    assert count_multiply_adds(merged, shape) <= 1.2 * count_multiply_adds(plain, shape)
    for _, node in unet_plan.contracted.nodes(data=True):
        if "label" in node and not node["is_output"]:
            assert (node["width"] or 8) % 8 == 0
            assert node["resolution"] < 1 / 2 or len(node["members"]) == 3


def test_unet_plot_has_no_overlapping_labels(unet_plan):
    figure = plot_contraction(unet_plan.parallel, unet_plan.contracted)
    figure.draw_without_rendering()
    for axes, graph in zip(figure.axes, (unet_plan.parallel, unet_plan.contracted), strict=True):
        boxes = [text.get_bbox_patch().get_window_extent() for text in axes.texts]
        assert [box.count_overlaps(boxes) for box in boxes] == [1] * len(graph)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_shape": (48, 40, 1)}, r"multiples of 16.*\(48, 40, 1\)"),
        ({"input_shape": (16, 16, 1), "parameters": 50}, "parameters=50 is too few"),
    ],
)
def test_invalid_unet_arguments_are_rejected(arguments, message):
    with pytest.raises(ValueError, match=message):
        build_unet_parents(**arguments)
