import errno
import json
import re
import zipfile
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import keras
import networkx as nx
import numpy as np
import pytest
import tiny
from keras import layers
from scipy.special import expit, softmax
from tiny_backbone import build_backbone, generate_images

from keras_rwnn import build_chain, freeze
from keras_rwnn.export import metadata as export_metadata
from keras_rwnn.export import quantization
from keras_rwnn.export.api import export_model
from keras_rwnn.export.formats import FORMATS
from keras_rwnn.export.metadata import read_metadata
from keras_rwnn.export.runtimes import load_export
from keras_rwnn.export.scoring import select_scorer
from keras_rwnn.layers.ensemble import RULES, Combine
from keras_rwnn.models.ensemble import build_ensemble
from keras_rwnn.models.merge.plan import merge_models
from keras_rwnn.models.randomly_wired import build_rwnn

FILE_NAMES = {"keras": "m.keras", "savedmodel": "m", "litert": "m.tflite", "onnx": "m.onnx"}
CLASS_NAMES = ["<script>", "crème, brûlée", "猫"]
IMAGES = np.random.default_rng(0).integers(0, 256, (20, 8, 8, 3), "uint8")


def build_member(shape=(8, 8, 3)):
    normalization = layers.Normalization()
    normalization.adapt(IMAGES)
    graph = nx.DiGraph([(0, 1), (0, 2), (1, 3), (2, 3)])
    model = build_rwnn(
        graph, shape, 3, filters=4, head_filters=8, preprocessing=normalization, seed=0
    )
    model.get_layer("stage1_node1_sum").edge_weights.assign([0.0])
    model.get_layer("stage1_node1_norm").beta.assign(np.ones(12))
    classify = model.get_layer("classify")
    classify.kernel.assign(classify.kernel * 20)
    return model


def build_linear_model(kernel, bias=None, activation="softmax"):
    kernel = np.array(kernel, "float32")
    dense = layers.Dense(kernel.shape[1], activation)
    model = keras.Sequential([keras.Input(kernel.shape[:1]), dense])
    dense.set_weights([kernel, np.zeros(kernel.shape[1]) if bias is None else np.array(bias)])
    return model


def export_linear_model(path, format="keras", **options):
    return export_model(
        build_linear_model(np.eye(3)), path, format, **{"images": np.eye(3), **options}
    )


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    directory, model = tmp_path_factory.mktemp("exports"), build_member()
    expected = model.predict(IMAGES, verbose=0)
    np.savez(directory / "check.npz", images=IMAGES.astype("float32"), expected=expected)
    options = {
        "class_names": CLASS_NAMES,
        "resize_rule": "Stretch it.",
        "labels": expected.argmax(-1),
    }
    return directory, {
        format: export_model(model, directory / name, format, images=IMAGES, **options)
        for format, name in FILE_NAMES.items()
    }


STANDALONE_SCRIPT = """
import sys
sys.modules["keras_rwnn"] = None
import json, pathlib, zipfile
import numpy as np
from onnxruntime import InferenceSession
from ai_edge_litert.interpreter import Interpreter
import keras, tensorflow as tf

images, expected = np.load("check.npz").values()
for path, line in json.loads(sys.argv[1]).items():
    loading, _, running = line.rpartition("; ")
    exec(loading)
    for x in (images[:1], images):
        np.testing.assert_allclose(eval(running), expected[: len(x)], atol=1e-4)

texts = [zipfile.ZipFile(f).read("assets/keras_rwnn.json") for f in ("m.keras", "m.tflite")]
texts.append(pathlib.Path("m/assets.extra/keras_rwnn.json").read_text())
texts.append(InferenceSession("m.onnx").get_modelmeta().custom_metadata_map["keras_rwnn"])
pathlib.Path("metadata.json").write_text(json.dumps([json.loads(text) for text in texts]))
"""


@pytest.mark.tensorflow
def test_every_format_runs_and_has_metadata_without_this_package(exported, monkeypatch):
    directory, _ = exported
    monkeypatch.chdir(directory)
    page = (Path(__file__).parents[2] / "docs" / "export.md").read_text("utf-8")
    lines = dict(re.findall(r"^\| `(\w+)` \|.* backend.*\| `(.*)` \|$", page, re.M))
    documented = {name: lines[format] for format, name in FILE_NAMES.items()}
    tiny.run_python("-c", STANDALONE_SCRIPT, json.dumps(documented))
    for metadata in json.loads((directory / "metadata.json").read_text()):
        assert metadata["class_names"] == CLASS_NAMES
        assert metadata["resize_rule"] == "Stretch it."
        assert metadata["input_shape"] == [8, 8, 3]


@pytest.mark.tensorflow
@pytest.mark.parametrize("format", FILE_NAMES)
def test_result_describes_the_file(exported, format):
    directory, result = exported[0], exported[1][format]
    files = [result.path] if result.path.is_file() else result.path.rglob("*.*")
    assert result.size == sum(len(file.read_bytes()) for file in files if file.is_file())
    assert (result.images, result.agreement, result.accuracy) == (20, 1, 1)
    assert 0 < result.latency < 10
    images, expected = np.load(directory / "check.npz").values()
    difference = np.abs(load_export(result.path)(images) - expected).max()
    assert result.difference == pytest.approx(difference, abs=1e-6)
    assert read_metadata(result.path)["class_names"] == CLASS_NAMES
    assert f"Wrote {result.path} ({format}, float32)" in str(result)


@pytest.mark.tensorflow
def test_int8_export_is_silent_accurate_and_size_independent(tmp_path, capfd):
    from ai_edge_litert.interpreter import Interpreter

    model, path = build_member((None, None, 3)), tmp_path / "m.tflite"
    capfd.readouterr()
    export_model(model, path, "litert", images=IMAGES, int8=True)
    assert read_metadata(path)["int8_activations"]
    assert capfd.readouterr() == ("", "")
    tensors = Interpreter(str(path)).get_tensor_details()
    kernels = [t for t in tensors if tuple(t["shape"]) == (12, 3, 3, 12)]
    assert kernels and all(kernel["dtype"] == np.int8 for kernel in kernels)
    for images in (IMAGES, IMAGES[:3, :6]):
        np.testing.assert_allclose(load_export(path)(images), model(images), atol=0.05)


@pytest.mark.tensorflow
def test_int8_preserves_small_probabilities_for_product_rule(tmp_path):
    # Each member's second choice has a probability of e**-8, and wins the product.
    members = [build_linear_model([[8, 0, -12]]), build_linear_model([[-12, 0, 8]])]
    inputs, path = np.linspace(0.8, 1, 9)[:, None], tmp_path / "m.tflite"
    result = export_model(build_ensemble(members), path, "litert", images=inputs, int8=True)
    assert result.agreement == 1
    expected = keras.ops.softmax(inputs * [-4, 0, -4])
    np.testing.assert_allclose(load_export(path)(inputs), expected, atol=0.01)


@pytest.mark.tensorflow
@pytest.mark.parametrize("format", ["litert", "onnx"])
@pytest.mark.parametrize("rule", ["vote", "stack"])
def test_ensemble_rules_convert(tmp_path, rule, format):
    rng = np.random.default_rng(0)
    ensemble = build_ensemble([build_linear_model(rng.normal(size=(5, 3))) for _ in range(4)], rule)
    inputs = rng.normal(size=(50, 5)).astype("float32")
    path = export_model(ensemble, tmp_path / FILE_NAMES[format], format, images=inputs[:5]).path
    np.testing.assert_allclose(load_export(path)(inputs), ensemble(inputs), atol=1e-4)


@pytest.mark.tensorflow
@pytest.mark.parametrize("format", ["litert", "onnx"])
def test_large_image_normalization_keeps_precision(tmp_path, format):
    normalization = layers.GroupNormalization(1)
    model = keras.Sequential([keras.Input((240, 320, 1)), normalization])
    normalization.set_weights([np.array([0.5]), np.array([0.25])])
    image = np.random.default_rng(0).normal(150, 30, (1, 240, 320, 1)).round()
    path = export_model(model, tmp_path / FILE_NAMES[format], format, images=image).path
    expected = (image - image.mean()) / np.sqrt(image.var() + 1e-3) * 0.5 + 0.25
    np.testing.assert_allclose(load_export(path)(image), expected, atol=5e-6)


def build_model_with_uneven_channels():
    """Return a classifier whose irrelevant hidden channel is 1,000 times larger than the other."""
    hidden, classify = layers.Dense(2, "relu"), layers.Dense(2, "softmax")
    model = keras.Sequential([keras.Input((2,)), hidden, classify])
    hidden.set_weights([np.diag([1000.0, 1.0]), np.zeros(2)])
    classify.set_weights([np.array([[0, 0], [0, 8.0]]), np.array([4.0, 0])])
    return model


@pytest.mark.tensorflow
def test_int8_keeps_float_activations_if_one_range_cannot_hold_all_channels(tmp_path):
    calibration, inputs = np.random.default_rng(0).random((2, 40, 2))
    model, path = build_model_with_uneven_channels(), tmp_path / "m.tflite"
    result = export_model(model, path, "litert", images=inputs, calibration=calibration, int8=True)
    expected = 1 / (1 + np.exp(4 - 8 * inputs[:, 1]))
    np.testing.assert_allclose(load_export(path)(inputs)[:, 1], expected, atol=1e-4)
    assert "100% of the weights" in str(result)
    assert read_metadata(path)["int8_activations"] is False


@pytest.mark.tensorflow
def test_int8_keeps_a_small_sensitive_kernel_in_float_and_quarters_the_size(tmp_path):
    # The first input is 1,000 times smaller, so int8 would round the second one's weight to zero.
    rng = np.random.default_rng(0)
    stack = [layers.Dense(2), layers.ReLU(), layers.Dense(64, "relu"), layers.Dense(512, "relu")]
    model = keras.Sequential([keras.Input((2,)), *stack, layers.Dense(256)])
    stack[0].kernel.assign([[1000.0, 1000.0], [1.0, 2.0]])
    inputs, path = rng.random((40, 2)) * [1e-3, 1], tmp_path / "m.tflite"
    result = export_model(model, path, "litert", images=inputs, int8=True)
    expected = np.asarray(model(inputs))
    assert np.std(load_export(path)(inputs) - expected) < 0.02 * np.std(expected)
    assert result.size < 0.3 * 4 * model.count_params()


def test_relative_error_compares_the_margins_of_the_top_two_classes():
    expected, actual = np.array([[[0.0, 3, -9], [5, 0, 1]], [[1, 4.3, -2], [5.4, 0, 1]]])
    error = 0.5 / 5  # The margins are 3 and 4, and change by 0.3 and 0.4.
    scorer = select_scorer("softmax", (2, 3), None, None)
    probabilities = [softmax(logits, axis=-1) for logits in (actual, expected)]
    assert scorer.compute_relative_error(*probabilities) == pytest.approx(error, rel=1e-3)
    scorer = select_scorer("sigmoid", (2, 1), None, None)
    probabilities = expit([[[3.3], [-4.4]], [[3], [-4]]])
    assert scorer.compute_relative_error(*probabilities) == pytest.approx(error, rel=1e-3)
    scorer = select_scorer(None, (2, 1), None, None)
    values = np.array([[[90.0], [112]], [[90], [110]]])
    assert scorer.compute_relative_error(*values) == pytest.approx(2 / 200**0.5, rel=1e-3)


def assert_export_matches(model, directory, format, *batches):
    path = export_model(model, directory / FILE_NAMES[format], format, images=batches[0]).path
    for images in batches:
        np.testing.assert_allclose(load_export(path)(images), model(images), atol=1e-4)


@pytest.mark.tensorflow
@pytest.mark.parametrize("format", ["litert", "onnx"])
def test_common_activations_and_layers_convert(tmp_path, format):
    activations = (
        *("celu", "elu", "exponential", "gelu", "glu", "hard_shrink", "hard_sigmoid", "hard_silu"),
        *("hard_tanh", "leaky_relu", "log_sigmoid", "log_softmax", "mish", "relu6", "selu", "silu"),
        *("soft_shrink", "softplus", "softsign", "squareplus", "tanh", "tanh_shrink"),
    )
    branches = [
        *map(layers.Activation, activations),
        layers.Conv2D(4, 3, padding="same", groups=2),
        layers.DepthwiseConv2D(3, padding="same"),
        layers.LayerNormalization(),
        layers.PReLU(),
        layers.RMSNormalization(),
        layers.UnitNormalization(),
    ]
    inputs = keras.Input((6, 6, 4))
    outputs = [layer(inputs) for layer in branches]
    outputs.append(keras.ops.gelu(inputs + 1))
    model = keras.Model(inputs, layers.Concatenate()(outputs))
    images = np.random.default_rng(0).normal(size=(2, 6, 6, 4)).astype("float32")
    assert_export_matches(model, tmp_path, format, images)


@pytest.mark.tensorflow
@pytest.mark.parametrize("format", ["litert", "onnx"])
def test_resampling_layers_convert_with_dynamic_image_size(tmp_path, format):
    x = inputs = keras.Input((None, None, 3))
    for layer in (
        layers.MaxPooling2D(),
        layers.UpSampling2D((2, 3)),
        layers.UpSampling2D(interpolation="bilinear"),
        layers.AveragePooling2D(3, 2, "same"),
        layers.Conv2DTranspose(4, 3, 2, "same"),
        layers.ZeroPadding2D(),
        layers.Cropping2D(1),
        layers.GroupNormalization(2),
    ):
        x = layers.Conv2D(4, 3, padding="same")(layer(x))
    images = (IMAGES[:2] / 255).astype("float32")
    assert_export_matches(keras.Model(inputs, x), tmp_path, format, images, images[:1, :6, :4])


@pytest.fixture(scope="module")
def backbone_ensemble():
    """An ensemble with a temperature, images, and the outputs computed from its members'."""
    options = {"length": 1, "nodes": 4, "filters": 4, "head_filters": 4, "seed": 0}
    chain = build_chain((16, 16, 3), 2, backbone=build_backbone(), **options)
    images = generate_images(4)[0].astype("float32")
    expected = softmax(np.log([member(images) for member in chain]).sum(0) / 3, axis=-1)
    return build_ensemble(chain, temperature=3), images, expected


@pytest.mark.tensorflow
@pytest.mark.parametrize("format", ["litert", "onnx"])
def test_ensemble_exports_its_temperature_and_one_backbone(backbone_ensemble, tmp_path, format):
    ensemble, images, expected = backbone_ensemble
    path = export_model(ensemble, tmp_path / FILE_NAMES[format], format, images=images).path
    np.testing.assert_allclose(load_export(path)(images), expected, atol=1e-5)
    kernel_shapes = [tuple(weight.shape) for weight in freeze(ensemble).weights]
    assert kernel_shapes.count((3, 3, 3, 4)) == 1


@pytest.fixture(scope="module")
def merged_unet():
    def build_parent(kernel_size, upsampling):
        images = keras.Input((None, None, 3))
        skip = layers.Conv2D(4, kernel_size, padding="same", activation="relu")(images)
        x = layers.MaxPooling2D()(skip)
        x = layers.Add()([x, layers.Conv2D(4, kernel_size, padding="same")(x)])
        x = layers.Concatenate()([skip, upsampling(x)])
        return keras.Model(images, layers.Conv2D(3, 1, activation="softmax")(x))

    keras.utils.set_random_seed(0)
    parents = [
        build_parent(3, layers.UpSampling2D()),
        build_parent(5, layers.Conv2DTranspose(4, 2, 2)),
    ]
    return merge_models(parents, rebuild="all")


@pytest.mark.tensorflow
@pytest.mark.parametrize("scheme", [*FILE_NAMES, "int8", "int8 weights"])
def test_merged_unet_exports_for_any_image_size(merged_unet, tmp_path, monkeypatch, scheme):
    int8 = scheme not in FILE_NAMES
    format = "litert" if int8 else scheme
    monkeypatch.setattr(quantization, "_MAX_ACTIVATION_ERROR", 1 if scheme == "int8" else 0)
    images = (IMAGES / 255).astype("float32")
    path = tmp_path / FILE_NAMES[format]
    result = export_model(merged_unet, path, format, images=images, int8=int8)
    predict, metadata = load_export(path), read_metadata(path)
    is_same_class = predict(images).argmax(-1) == np.argmax(merged_unet(images), -1)
    assert result.agreement == pytest.approx(is_same_class.mean())
    assert "on each pixel of 20 images" in str(result)
    assert metadata["tiling"]["stride"] == 2
    assert metadata.get("int8_activations", False) == (scheme == "int8")
    crops = images[:2, :6, :4]
    np.testing.assert_allclose(predict(crops), merged_unet(crops), atol=0.02 if int8 else 1e-4)


@pytest.mark.parametrize(
    "format", ["keras", *(pytest.param(f, marks=pytest.mark.tensorflow) for f in [*FILE_NAMES][1:])]
)
def test_write_failure_raises_os_error(tmp_path, format):
    resource = pytest.importorskip("resource")
    model, images = build_linear_model(np.random.default_rng(0).random((1000, 1000))), np.eye(1000)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**21, limits[1]))
    try:
        with pytest.raises(OSError) as error_info:
            export_model(model, tmp_path / FILE_NAMES[format], format, images=images[:1])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert error_info.value.errno == errno.EFBIG
    assert not any(tmp_path.iterdir())


def test_half_precision_source_is_exported_in_float32(tmp_path):
    dense = layers.Dense(3, "softmax", dtype="mixed_bfloat16")
    model, inputs = keras.Sequential([keras.Input((3,)), dense]), np.eye(3) / 3
    dense.kernel.assign(np.eye(3) * 3)
    result = export_model(model, tmp_path / "m.keras", "keras", images=inputs)
    assert "half precision" in str(result)
    expected = np.exp(np.eye(3)) / (np.e + 2)
    np.testing.assert_allclose(load_export(result.path)(inputs), expected, atol=1e-6)


def test_failed_export_preserves_previous_export(tmp_path, monkeypatch):
    path = export_linear_model(tmp_path / "m.keras").path
    previous_content = path.read_bytes()

    def write_different_model(model, temporary_path):
        build_linear_model(np.eye(3) * 1.01).save(temporary_path)

    def raise_converter_error(model, temporary_path):
        raise RuntimeError("no such operator " + "and a long dump " * 1000)

    for write, message in (
        (write_different_model, "differs from its source"),
        (raise_converter_error, "no such operator"),
    ):
        monkeypatch.setitem(FORMATS, "keras", replace(FORMATS["keras"], write=write))
        with pytest.raises(ValueError, match=message) as error_info:
            export_linear_model(path)
        assert len(str(error_info.value)) < 600
        assert list(tmp_path.iterdir()) == [path]
        assert path.read_bytes() == previous_content


@pytest.mark.parametrize(
    "format", ["keras", pytest.param("savedmodel", marks=pytest.mark.tensorflow)]
)
def test_previous_export_is_replaced(tmp_path, format):
    path = tmp_path / "new directory" / FILE_NAMES[format]
    export_linear_model(path, format)
    export_linear_model(path, format, class_names=CLASS_NAMES)
    assert read_metadata(path)["class_names"] == CLASS_NAMES
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    "format", ["keras", *(pytest.param(f, marks=pytest.mark.tensorflow) for f in [*FILE_NAMES][1:])]
)
def test_unrelated_files_are_not_replaced(tmp_path, format):
    file, directory = tmp_path / FILE_NAMES[format], tmp_path / "other" / FILE_NAMES[format]
    file.write_text("user data")
    directory.mkdir(parents=True)
    (directory / "notes.txt").write_text("user data")
    for path in (file, directory):
        with pytest.raises(FileExistsError, match="not an earlier export"):
            export_linear_model(path, format)
    assert file.read_text() == (directory / "notes.txt").read_text() == "user data"


def test_trained_model_file_is_not_replaced(tmp_path):
    build_linear_model(np.eye(3)).save(path := tmp_path / "member-1.keras")
    with pytest.raises(FileExistsError):
        export_linear_model(path)
    assert "assets/keras_rwnn.json" not in zipfile.ZipFile(path).namelist()


@pytest.mark.tensorflow
def test_saved_model_with_extra_files_is_not_replaced(tmp_path):
    export_linear_model(tmp_path, "savedmodel")
    (tmp_path / "notes.txt").write_text("user data")
    with pytest.raises(FileExistsError, match=r"notes\.txt"):
        export_linear_model(tmp_path, "savedmodel")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("m.pt", {"format": "torch"}, "keras, savedmodel, litert, onnx"),
        ("m.h5", {}, r"a path like .*m\.keras"),
        ("m.onnx", {"format": "savedmodel"}, "is a directory"),
        ("m.keras", {"int8": True}, "litert format only"),
        ("m.keras", {"images": np.ones(3)}, r"shape \(None, 3\).*shape \(3,\)"),
        ("m.keras", {"images": np.ones((0, 3))}, "at least one image"),
        ("m.keras", {"images": np.full((1, 3), np.nan)}, "finite"),
        ("m.keras", {"class_names": ["a", "b"]}, "3 classes; received 2"),
        ("m.keras", {"metadata": {"int8": True}}, "key 'int8', which export_model sets"),
        ("m.keras", {"metadata": {"owner": object()}}, "JSON-serializable"),
        ("m.keras", {"labels": np.eye(3)}, "class indices"),
    ],
)
def test_invalid_arguments_write_nothing(tmp_path, name, options, message):
    with pytest.raises(ValueError, match=message):
        export_linear_model(tmp_path / name, **options)
    assert not any(tmp_path.iterdir())


def test_diverged_model_is_rejected(tmp_path):
    with pytest.raises(ValueError, match="NaN"):
        export_model(
            build_linear_model([[np.nan, 1]]), tmp_path / "m.keras", "keras", images=[[1.0]]
        )


@pytest.mark.tensorflow
def test_model_above_format_size_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setitem(FORMATS, "onnx", replace(FORMATS["onnx"], max_bytes=40))
    with pytest.raises(ValueError, match="Export one member"):
        export_linear_model(tmp_path / "m.onnx", "onnx")


@pytest.mark.tensorflow
@pytest.mark.parametrize("format", ["litert", "onnx"])
def test_missing_extra_is_named(tmp_path, monkeypatch, format):
    monkeypatch.setattr(export_metadata, "find_spec", lambda name: None)
    with pytest.raises(ValueError, match=rf"pip install.*\[{format}\]"):
        export_linear_model(tmp_path / FILE_NAMES[format], format)


@pytest.mark.skipif(find_spec("tensorflow") is not None, reason="TensorFlow is installed")
def test_keras_format_needs_no_tensorflow(tmp_path):
    model = build_member()
    assert export_model(model, tmp_path / "m.keras", "keras", images=IMAGES).difference < 1e-4
    with pytest.raises(ValueError, match=r"pip install tensorflow.*KERAS_BACKEND=tensorflow"):
        export_model(model, tmp_path / "m.onnx", "onnx", images=IMAGES)


@pytest.mark.parametrize(
    ("activation", "output_count", "options", "accuracy", "error"),
    [
        ("sigmoid", 2, {"labels": [[1, 1], [0, 1]]}, 0.75, None),
        ("sigmoid", 2, {"labels": [1, 1]}, 0.5, None),
        ("sigmoid", 1, {"labels": [1, 0], "class_names": ["ill"]}, 1, None),
        (None, 2, {"labels": [1, 0]}, 1, None),
        (None, 1, {"labels": [1, 0], "class_names": ["well", "ill"]}, 1, None),
        (None, 1, {"labels": [1.25, -1]}, None, 0.5),
        (None, 2, {"labels": [[0.25, 2], [-1, -4]]}, None, 0.5),
    ],
)
def test_scores_and_metadata_suit_the_head(
    tmp_path, activation, output_count, options, accuracy, error
):
    model = build_linear_model(np.eye(2)[:, :output_count], activation=activation)
    result = export_model(
        model, tmp_path / "m.keras", "keras", images=[[0.25, 2], [-1, -2]], **options
    )
    assert (result.agreement, result.accuracy, result.mean_absolute_error) == (1, accuracy, error)
    assert ("accuracy" in str(result).partition("\n")[2]) == (accuracy is not None)
    assert read_metadata(result.path)["classifier_activation"] == activation


@pytest.mark.tensorflow
@pytest.mark.parametrize("format", ["litert", "onnx"])
def test_separable_nodes_and_sigmoid_rules_convert(tmp_path, format):
    options = {"filters": 4, "head_filters": 4, "classifier_activation": "sigmoid", "seed": 0}
    member = build_rwnn(nx.DiGraph([(0, 1)]), (8, 8, 3), 2, node="separable", **options)
    images = keras.Input((8, 8, 3))
    probabilities = [member(images), keras.ops.sigmoid(images[:, 0, 0, :2])]
    outputs = [Combine(rule, "sigmoid")(probabilities) for rule in RULES]
    model = keras.Model(images, layers.Concatenate()(outputs))
    assert_export_matches(model, tmp_path, format, IMAGES.astype("float32") / 64 - 2)


@pytest.mark.tensorflow
def test_attention_over_feature_maps_and_center_crop_convert_to_onnx(tmp_path):
    images = keras.Input((8, 8, 3))
    x = layers.CenterCrop(4, 4)(images)
    x = layers.MultiHeadAttention(2, 4)(x, x)
    tokens = layers.Reshape((16, 3))(x)
    model = keras.Model(images, layers.MultiHeadAttention(2, 4)(tokens, tokens))
    assert_export_matches(model, tmp_path, "onnx", IMAGES.astype("float32") / 255)
