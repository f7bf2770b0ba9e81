from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers
from PIL import ExifTags, Image

from keras_rwnn.data.decoding import UnreadableImageError
from keras_rwnn.data.pairs import load_pairs
from keras_rwnn.data.tiled_prediction import SegmentationSpec, Segmenter, Tiling
from keras_rwnn.export.api import export_model
from keras_rwnn.runs.mask_files import segment_images, write_masks

PIXELS = np.random.default_rng(0).integers(256, size=(20, 30), dtype=np.uint8)
EXPECTED_MASK = (PIXELS > 127) * 255


def write_image(path, pixels=PIXELS, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, "PNG", **options)
    return path


def read_pixels(path):
    with Image.open(path) as image:
        return np.asarray(image)


def write_bright_masks(input_paths, output_directory, is_exact=True, **options):
    """Return the relative paths of the masks of bright pixels, and the messages."""
    spec = SegmentationSpec(1, Tiling(1, 0, (16, 16), is_exact=is_exact), threshold=127)
    events = []
    segmenter = Segmenter(lambda images: images, spec)
    paths = write_masks(segmenter, input_paths, output_directory, events.append, **options)
    messages = "\n".join(event for event in events if isinstance(event, str))
    return [path.relative_to(output_directory).as_posix() for path in paths], messages


def build_model(*last_layers, size=(None, None)):
    """Return a model whose logit is positive for bright pixels."""
    return keras.Sequential([keras.Input((*size, 1)), layers.Rescaling(0.1, -12.75), *last_layers])


def test_a_mask_has_the_displayed_orientation_and_reads_back_as_a_label(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    write_image(tmp_path / "a.png", exif=exif)
    assert write_bright_masks([tmp_path], tmp_path)[0] == ["a_mask.png"]
    np.testing.assert_array_equal(read_pixels(tmp_path / "a_mask.png"), np.rot90(EXPECTED_MASK, -1))
    pairs = load_pairs(tmp_path)
    np.testing.assert_array_equal(pairs.masks, pairs.images > 127)


def test_images_are_found_by_content_and_every_other_file_is_reported(tmp_path):
    for name in ("scan.001", "scan.002", "a.png", "a_mask.png", ".hidden/b.png"):
        write_image(tmp_path / "in" / name)
    (tmp_path / "in/movie.avi").write_bytes(b"RIFF")
    (tmp_path / "in/broken.png").touch()
    names, messages = write_bright_masks([tmp_path / "in"], tmp_path / "out")
    assert names == ["a_mask.png", "scan.001_mask.png", "scan.002_mask.png"]
    assert all(name in messages for name in ("movie.avi", "broken.png", "a_mask.png", ".hidden"))


@pytest.mark.parametrize(
    ("files", "arguments", "expected_names"),
    [
        (["x/a.png", "x/a.tif", "x/b.png"], ["x"], ["a.png", "a.tif", "b"]),
        (["x/a.png", "x/b.png", "y/A.png"], ["x", "y"], ["x/a", "x/b", "y/A"]),
        (["x/1/a.png", "y/1/a.png"], ["x/1/a.png", "y/1/a.png"], ["x/1/a", "y/1/a"]),
        (["x/a.png"], ["x", "x/../x/a.png"], ["a"]),
    ],
)
def test_each_image_gets_its_own_mask(tmp_path, monkeypatch, files, arguments, expected_names):
    monkeypatch.chdir(tmp_path)
    for shift, name in enumerate(files):
        write_image(Path(name), np.roll(PIXELS, shift))
    names, _ = write_bright_masks(list(map(Path, arguments)), Path("out"))
    assert names == [f"{name}_mask.png" for name in expected_names]
    for shift, name in enumerate(names):
        np.testing.assert_array_equal(read_pixels(Path("out", name)), np.roll(EXPECTED_MASK, shift))


def test_a_repeated_call_skips_its_outputs_and_keeps_a_changed_file(tmp_path):
    write_image(tmp_path / "a.png")
    for _ in range(2):
        assert write_bright_masks([tmp_path], tmp_path / "out")[0] == ["a_mask.png"]
    (tmp_path / "out/a_mask.png").write_bytes(b"edited")
    with pytest.raises(FileExistsError, match=r"a_mask\.png exists"):
        write_bright_masks([tmp_path], tmp_path / "out")
    assert (tmp_path / "out/a_mask.png").read_bytes() == b"edited"


def test_an_input_with_the_name_of_an_output_is_not_overwritten(tmp_path):
    inputs = [write_image(tmp_path / name) for name in ("a.png", "a_mask.png")]
    with pytest.raises(FileExistsError):
        write_bright_masks(inputs, tmp_path)
    np.testing.assert_array_equal(read_pixels(inputs[1]), PIXELS)


def test_a_named_unreadable_file_is_skipped_only_on_request(tmp_path):
    inputs = [tmp_path / "broken.png", write_image(tmp_path / "a.png")]
    inputs[0].touch()
    with pytest.raises(UnreadableImageError):
        write_bright_masks(inputs, tmp_path / "out")
    assert write_bright_masks(inputs, tmp_path / "out", skip_unreadable=True)[0] == ["a_mask.png"]
    with pytest.raises(ValueError, match="no readable image"):
        write_bright_masks(inputs[:1], tmp_path / "out", skip_unreadable=True)


def test_empty_masks_and_approximate_tiles_are_counted(tmp_path):
    inputs = [write_image(tmp_path / "a.png"), write_image(tmp_path / "b.png", PIXELS[:9, :9] * 0)]
    _, messages = write_bright_masks(inputs, tmp_path / "out", is_exact=False)
    assert f"No object was found in 1 of 2 images, such as {inputs[1]}." in messages
    assert f"seams may show in 1 of 2 images, such as {inputs[0]}." in messages


@pytest.mark.parametrize("activation", ["sigmoid", "linear"])
def test_a_keras_model_may_return_probabilities_or_logits(tmp_path, activation):
    model = build_model(layers.Activation(activation))
    (path,) = segment_images(model, write_image(tmp_path / "a.png"), tmp_path / "out")
    np.testing.assert_array_equal(read_pixels(path), EXPECTED_MASK)


def test_a_subclassed_model_is_accepted_once_it_is_built(tmp_path):
    class BrightnessModel(keras.Model):
        def __init__(self):
            super().__init__()
            self.scaling = layers.Rescaling(0.1, -12.75)

        def call(self, images):
            return self.scaling(images)

    model, image = BrightnessModel(), write_image(tmp_path / "a.png")
    with pytest.raises(ValueError, match="must be built"):
        segment_images(model, image, tmp_path / "out")
    model(np.zeros((1, 4, 4, 1), np.float32))
    (path,) = segment_images(model, image, tmp_path / "out")
    np.testing.assert_array_equal(read_pixels(path), EXPECTED_MASK)


def test_a_model_file_with_several_classes_writes_their_indices(tmp_path):
    model = build_model(layers.Dense(3, "softmax"))
    model.layers[-1].set_weights([np.array([[-1, 0, 1]]), np.array([0, 5, 0])])
    model.save(tmp_path / "model.keras")
    (path,) = segment_images(tmp_path / "model.keras", write_image(tmp_path / "a.png"), tmp_path)
    np.testing.assert_array_equal(read_pixels(path), np.digitize(PIXELS, [77.5, 177.5]))


@pytest.mark.tensorflow
def test_an_export_of_fixed_size_resizes_images_unless_scale_is_set(tmp_path):
    export = tmp_path / "model.onnx"
    model = build_model(layers.Activation("sigmoid"), size=(10, 15))
    export_model(model, export, "onnx", images=PIXELS.reshape(4, 10, 15, 1))
    image = write_image(tmp_path / "a.png")
    (tiled,) = segment_images(export, image, tmp_path / "tiled", scale=1)
    np.testing.assert_array_equal(read_pixels(tiled), EXPECTED_MASK)
    (resized,) = segment_images(export, image, tmp_path / "resized")
    small = Image.fromarray(PIXELS).resize((15, 10), Image.Resampling.BILINEAR)
    scores = keras.ops.convert_to_numpy(model(np.float32(small)[None, ..., None]))[0, ..., 0]
    expected = np.array(Image.fromarray(scores).resize((30, 20), Image.Resampling.BILINEAR)) > 0.5
    np.testing.assert_array_equal(read_pixels(resized), expected * 255)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"out": None}, "Set out="),
        ({"model": "parent1"}, "model='parent1'"),
        ({"scale": 0}, "scale=0"),
    ],
)
def test_invalid_options_are_rejected_before_anything_is_written(tmp_path, options, message):
    image = write_image(tmp_path / "a.png")
    with pytest.raises(ValueError, match=message):
        segment_images(build_model(), image, **{"out": tmp_path / "out", **options})
    assert list(tmp_path.iterdir()) == [image]
