"""--frame and its kin. The wanted answers come from TensorFlow's and Keras's own image functions."""

import json

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from PIL import Image

import trtprep

from tests.support import assert_close, batch_of, conv, spec, weights

SIZE = (12, 16)
IMAGES = batch_of(*SIZE, 3)
MEAN, STD = [123.675, 116.28, 103.53], [58.395, 57.12, 57.375]
FITS = {
    "stretch": lambda x: tf.image.resize(x, SIZE),
    "letterbox": lambda x: tf.image.resize_with_pad(x, *SIZE),
    "crop": lambda x: tf_keras.preprocessing.image.smart_resize(x, SIZE),
}


def frames_of(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, "uint8")


def floats(frames):
    return tf.cast(frames, "float32")


def assert_answers(result, frames, want, tolerance=2e-5):
    (name,) = result.inputs
    assert_close(result.run({name: frames.astype(result.report.inputs[0].dtype)}), [want], tolerance)


@pytest.mark.parametrize("fit", FITS)
@pytest.mark.parametrize("sides", [(30, 71), (53, 20), (7, 9)])
def test_fixed_frame(bench, fit, sides):
    options = {"frame": (None, *sides, 3), "fit": fit, "bgr": True, "mean": MEAN, "std": STD}
    result = bench.built(conv, options=options, x=IMAGES)
    assert [(each.dtype, each.shape) for each in result.report.inputs] == [("uint8", [-1, *sides, 3])]
    frames = frames_of(2, *sides, 3)
    assert_answers(result, frames, conv((FITS[fit](floats(frames[..., ::-1])) - MEAN) / STD))


@pytest.mark.parametrize("fit", FITS)
@pytest.mark.parametrize("target", ["rtx", "jetpack4", "jetpack5", "trt8", "jetpack6", "jetpack7", "trt11"])
def test_range_of_frames_on_every_target(bench, fit, target):
    options = {"frame": "1x20..48..300x20..64..400x3", "fit": fit, "mean": 127.5, "std": 127.5, "target": target}
    result = bench.built(conv, options=options, x=IMAGES)
    assert result.outputs == {"y0": [1, *SIZE, 4]}
    for sides in [(20, 200), (300, 27), (48, 64), (77, 131)]:
        frames = frames_of(1, *sides, 3)
        assert_answers(result, frames, conv(FITS[fit](floats(frames)) / 127.5 - 1), 1e-4)


def zero_padded(x):
    return conv(tf.pad(x, [[0, 0], [3, 3], [3, 3], [0, 0]]), padding="VALID")


@pytest.mark.parametrize(
    ("network", "left"),
    [
        (lambda x: conv(x, padding="VALID"), []),
        (lambda x: conv(x, size=4, stride=4), []),  # SAME, but no window passes the edge
        (conv, ["Sub"]),
        (zero_padded, ["Sub"]),
    ],
)
def test_what_can_be_folded_goes_into_the_convolution(bench, network, left):
    result = bench.exported(network, options={"bgr": True, "mean": MEAN, "std": STD}, x=IMAGES)
    assert [op for op in result.ops if op != "Transpose"] == ["Cast", *left, "Conv"]
    frames = frames_of(2, *SIZE, 3)
    assert_answers(result, frames, network((floats(frames[..., ::-1]) - MEAN) / STD))


@pytest.mark.parametrize(
    ("mode", "flags"),
    [
        ("tf", {"mean": 127.5, "std": 127.5}),
        ("torch", {"mean": "123.675,116.28,103.53", "std": "58.395,57.12,57.375"}),
        ("caffe", {"model_bgr": True, "mean": "103.939,116.779,123.68"}),
    ],
)
@pytest.mark.parametrize("is_bgr", [False, True])
def test_flags_that_the_docs_give_for_keras(bench, mode, flags, is_bgr):
    result = bench.exported(conv, options=flags | {"bgr": is_bgr}, x=IMAGES)
    rgb = frames_of(1, *SIZE, 3)
    want = conv(tf_keras.applications.imagenet_utils.preprocess_input(floats(rgb), mode=mode))
    assert_answers(result, rgb[..., ::-1] if is_bgr else rgb, want)


@pytest.mark.parametrize(
    ("frame_channels", "channels", "convert"),
    [
        (1, 1, lambda x: x),
        (1, 3, tf.image.grayscale_to_rgb),
        (3, 1, lambda x: tf.image.rgb_to_grayscale(x[..., ::-1])),
        (4, 1, lambda x: tf.image.rgb_to_grayscale(x[..., 2::-1])),
        (4, 3, lambda x: x[..., 2::-1]),
    ],
)
def test_channels(bench, frame_channels, channels, convert):
    options = {"frame": (20, 30, frame_channels), "bgr": frame_channels > 1, "mean": MEAN[:channels], "std": 50}
    result = bench.built(conv, options=options, x=batch_of(*SIZE, channels))
    frames = frames_of(2, 20, 30, frame_channels)
    assert_answers(result, frames, conv((tf.image.resize(convert(floats(frames)), SIZE) - MEAN[:channels]) / 50))


@pytest.mark.parametrize("planes", [{}, {"nchw": "x"}, {"frame": "-1x3x20x30"}])
@pytest.mark.parametrize("is_model_channels_first", [False, True])
def test_channels_first(bench, planes, is_model_channels_first):
    def network(x):
        return conv(tf.transpose(x, [0, 2, 3, 1]) if is_model_channels_first else x, padding="VALID")

    options = {"frame": "20x30x3", "fit": "letterbox", "mean": MEAN, "std": STD} | planes
    result = bench.built(network, options=options, x=batch_of(3, *SIZE) if is_model_channels_first else IMAGES)
    assert result.changed_by("fold_preprocessing")
    assert "Div" not in result.ops
    frames = frames_of(2, 20, 30, 3)
    want = conv((FITS["letterbox"](floats(frames)) - MEAN) / STD, padding="VALID")
    assert_answers(result, frames.transpose(0, 3, 1, 2) if planes else frames, want)


def test_model_that_takes_uint8_gets_rounded_pixels(bench):
    result = bench.built(lambda x: conv(floats(x)), options={"frame": "2x24x64x3"}, x=batch_of(*SIZE, 3, dtype="uint8"))
    frames = frames_of(2, 24, 64, 3)
    assert_answers(result, frames, conv(tf.round(tf.image.resize(frames, SIZE))))


@pytest.mark.parametrize(
    ("dtype", "options", "levels"),
    [
        ("uint8", {"mean": 127.5, "std": 127.5}, 2),
        ("int8", {}, 128),
        ("int8", {"mean": 128}, None),
        ("uint8", {}, None),
    ],
)
def test_integer_input_that_gets_few_of_the_pixel_values_is_warned_of(bench, dtype, options, levels):
    image = spec(1, 4, 4, 3, dtype=dtype)
    result = bench.exported(lambda x: conv(tf.cast(x, "float32")), options={"frame": "1x8x8x3", **options}, x=image)
    assert f"only {levels} of a pixel's 256 values" in result.notices if levels else "256 values" not in result.notices


def test_model_of_any_size_takes_the_frame_as_it_is(bench):
    options = {"frame": "1x8..20x30x3", "bgr": True}
    result = bench.built(lambda x: conv(floats(x)), options=options, x=spec(None, None, None, 3, dtype="uint8"))
    frames = frames_of(1, 17, 30, 3)
    assert_answers(result, frames, conv(floats(frames[..., ::-1])))


def test_one_of_two_images_by_its_new_name(bench):
    options = {"frame": "camera=20x30x3", "rename": "left=camera"}
    result = bench.exported(lambda left, right: conv(left) - conv(right), options=options, left=IMAGES, right=IMAGES)
    assert result.inputs == {"camera": [-1, 20, 30, 3], "right": [-1, *SIZE, 3]}


@pytest.mark.parametrize("fit", FITS)
@pytest.mark.parametrize("sides", [(60, 200), (150, 90)])
def test_manifest_maps_a_spot_back_to_the_frame(bench, fit, sides):
    result = bench.exported(lambda x: x[..., 0], options={"frame": (1, *sides, 3), "fit": fit}, x=IMAGES)
    centre = np.multiply(sides, [0.45, 0.55])
    rows, columns = np.indices(sides) + 0.5
    spot = 255 * np.exp(-((rows - centre[0]) ** 2 + (columns - centre[1]) ** 2) / 150)
    (seen,) = result.run({"x": np.repeat(spot[None, ..., None], 3, 3).astype("uint8")})
    share = ((np.indices(SIZE) + 0.5) * seen[0]).sum((1, 2)) / seen.sum() / SIZE
    top, left, height, width = json.loads((result.folder / "manifest.json").read_text())["inputs"][0]["frame"][
        "model_box"
    ]
    np.testing.assert_allclose([top + share[0] * height, left + share[1] * width], centre, atol=0.5)


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_pictures_are_fed_as_the_camera_would(bench, precision):
    def network(x):
        return tf.reduce_mean(conv(tf.nn.relu(conv(x, 8)), 8), [1, 2]) @ weights(8, 3)

    pictures = bench.folder / "pictures"
    pictures.mkdir()
    for number in range(12):
        Image.fromarray(frames_of(4, 6, 3, seed=number)).resize((60, 40)).save(pictures / f"{number:02}.png")
    options = {"frame": "1x20..80x20..80x3", "fit": "letterbox", "bgr": True, "mean": MEAN, "std": STD}
    result = bench.built(network, options=options | {"data": pictures, "precision": precision}, x=IMAGES)
    assert precision.upper() in result.report.stage("export").summary
    golden, rgb = np.load(result.folder / "golden.npz"), np.asarray(Image.open(pictures / "00.png"))[None]
    np.testing.assert_array_equal(golden["in/x"], rgb[..., ::-1])
    assert_close(golden["out/y0"], network((FITS["letterbox"](floats(rgb)) - MEAN) / STD))


def test_wrong_preprocessing_fails_the_check(bench, monkeypatch):
    monkeypatch.setattr("trtprep.freeze.preprocessing._GREY_FROM_RGB", np.full(3, 1 / 3, "float32"))
    with pytest.raises(trtprep.ConversionError, match="other answers"):
        bench.exported(conv, options={"frame": "20x30x3"}, x=batch_of(*SIZE, 1))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--mean 1,2", "--mean has 2 numbers"),
        ("--mean 123,675,116,28,103,53", "Write fractions with a point"),
        ("--mean one", "not a list of numbers"),
        ("--std 1,0,1", "--std holds 0"),
        ("--std nan", "not finite"),
        ("--fit crop", "Give their shape with --frame"),
        ("--frame 1280x720", "not the shape of a frame"),
        ("--frame 1x720x1280x5", "1, 3 or 4 channels"),
        ("--frame -1x-1x-1x3", "need a size"),
        ("--frame 1x8x8x3 --frame 1x9x9x3", "more than once"),
        ("--frame 1x8x8x3 --pixels 0..1 --data .", "Drop --pixels"),
        ("--deepstream", "--target jetpack6"),
    ],
)
def test_bad_flags_are_refused_before_the_model_is_read(cli, tmp_path, flags, message):
    (tmp_path / "model.pb").write_text("never parsed")
    code, _, error = cli(tmp_path / "model.pb", "-o", tmp_path / "out", *flags.split())
    assert (code, message in error) == (2, True), error


@pytest.mark.parametrize(
    ("specs", "options", "message"),
    [
        ({"x": batch_of(10, 8)}, {}, "batch of images.*'x' is float32 -1x10x8"),
        ({"x": batch_of(8, 8, 5)}, {"frame": "x=20x30x3"}, "batch of images"),
        ({"a": IMAGES, "b": IMAGES}, {}, "'a', 'b' are all images.*--frame a="),
        ({"image": IMAGES}, {"frame": "imag=20x30x3"}, "no input 'imag'.*image"),
        ({"x": batch_of(8, 8, 1)}, {"mean": MEAN}, "--mean has 3 numbers, and 'x' has 1 channel"),
        ({"x": IMAGES}, {"frame": "20x30x1", "bgr": True}, "are grey"),
        ({"x": spec(1, *SIZE, 3)}, {"frame": "4x20x30x3"}, "a batch of 4, and 'x' one of 1"),
        ({"x": batch_of(None, None, 3)}, {"input": "x=1x8..16x8x3"}, "fitted to one size"),
        ({"x": IMAGES}, {"frame": "1x2x900x3", "fit": "letterbox"}, "so narrow"),
    ],
)
def test_frames_that_do_not_fit_the_model_are_refused(bench, specs, options, message):
    with pytest.raises(trtprep.InputError, match=f"(?s){message}"):
        bench.exported(lambda *inputs: tf.add_n(inputs) * 2, options={"frame": "20x30x3"} | options, **specs)
