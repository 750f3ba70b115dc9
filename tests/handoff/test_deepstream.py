"""nvinfer.txt, read as NVIDIA documents its keys. DeepStream itself is not at hand."""

import configparser

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import trtprep

from tests.support import assert_close, batch_of, conv, spec

SIZE = (12, 16)
MEAN, STD = [123.675, 116.28, 103.53], [58.395, 57.12, 57.375]
RGB = np.random.default_rng(0).integers(0, 256, (1, 24, 64, 3), "uint8")


def keys_of(result):
    parser = configparser.ConfigParser()
    parser.read(result.folder / "nvinfer.txt")
    return parser["property"]


def as_nvinfer_feeds(keys, rgb):
    """Scale the frame, order its colours, and then give net-scale-factor * (x - offsets)."""
    channels, height, width = map(int, keys["infer-dims"].split(";"))
    assert keys["maintain-aspect-ratio"] == keys["symmetric-padding"]
    is_letterbox = keys.getboolean("maintain-aspect-ratio")
    x = tf.image.resize_with_pad(rgb, height, width) if is_letterbox else tf.image.resize(rgb, (height, width))
    x = {"0": x, "1": x[..., ::-1], "2": tf.image.rgb_to_grayscale(x)}[keys["model-color-format"]].numpy()
    offsets = [float(each) for each in keys["offsets"].split(";")]
    assert len(offsets) == channels == x.shape[3]
    x = (keys.getfloat("net-scale-factor") * (x - offsets)).astype("float32")
    return x if keys["network-input-order"] == "1" else x.transpose(0, 3, 1, 2)


CASES = {
    "one scale": ({"mean": MEAN, "std": 64}, lambda x: (tf.image.resize(x, SIZE) - MEAN) / 64, 1 / 64),
    "a scale for each channel": ({"mean": MEAN, "std": STD}, lambda x: (tf.image.resize(x, SIZE) - MEAN) / STD, 1),
    "BGR model in a letterbox": (
        {"model_bgr": True, "mean": MEAN, "fit": "letterbox", "nchw": "x"},
        lambda x: tf.image.resize_with_pad(x, *SIZE)[..., ::-1] - MEAN,
        1,
    ),
    "crop": (
        {"fit": "crop", "frame": "24x64x3", "bgr": True, "std": 255},
        lambda x: tf.image.resize(x[:, :, 16:48], SIZE) / 255,
        1,
    ),
}


@pytest.mark.parametrize("is_channels_first", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_nvinfer_and_the_engine_share_the_steps(bench, name, is_channels_first):
    flags, prepare, scale = CASES[name]
    options = flags | {"deepstream": True, "target": "jetpack4"}
    if is_channels_first:
        options.pop("nchw", None)
        result = bench.exported(lambda x: conv(tf.transpose(x, [0, 2, 3, 1])), options=options, x=batch_of(3, *SIZE))
    else:
        result = bench.exported(conv, options=options, x=batch_of(*SIZE, 3))
    keys = keys_of(result)
    assert result.report.inputs[0].dtype == "float32"
    assert keys.getfloat("net-scale-factor") == scale
    assert (keys["model-engine-file"], keys["output-tensor-meta"], keys["network-type"]) == ("model.engine", "1", "100")
    assert_close(result.run({"x": as_nvinfer_feeds(keys, RGB)}), [conv(prepare(tf.cast(RGB, "float32")))])
    assert "has not been run" in result.notices
    assert "nvinfer.txt" in result.report.files


def test_model_of_uint8_takes_nvinfers_floats(bench):
    def network(x):
        return conv(tf.cast(x, "float32"))

    options = {"deepstream": True, "target": "jetpack6", "precision": "fp16", "batch": "1..2..4"}
    result = bench.exported(network, options=options, x=batch_of(24, 64, 3, dtype="uint8"))
    keys = keys_of(result)
    assert (keys["batch-size"], keys["network-mode"]) == ("2", "2")
    assert_close(result.run({"x": as_nvinfer_feeds(keys, RGB)}), [network(RGB)], 1e-2)


@pytest.mark.parametrize(("channels", "std"), [(3, STD), (3, 64), (1, 64)])
def test_pictures_go_through_nvinfers_steps(bench, channels, std):
    (bench.folder / "pictures").mkdir()
    Image.fromarray(RGB[0]).save(bench.folder / "pictures" / "one.png")
    options = {"deepstream": True, "target": "jetpack5", "fit": "letterbox", "mean": MEAN[:channels], "std": std}
    result = bench.exported(conv, options=options | {"data": bench.folder / "pictures"}, x=batch_of(*SIZE, channels))
    keys, fed = keys_of(result), np.load(result.folder / "golden.npz")["in/x"]
    np.testing.assert_allclose(fed, as_nvinfer_feeds(keys, RGB), atol=0.51 * keys.getfloat("net-scale-factor"))


def test_output_without_a_batch_is_pointed_out(bench):
    options = {"deepstream": True, "target": "jetpack6"}
    result = bench.exported(lambda x: conv(x)[0], options=options, x=spec(1, *SIZE, 3))
    assert "may misread 'y0'" in result.notices


def test_second_input_and_crop_without_a_frame_are_refused(bench):
    options = {"deepstream": True, "target": "jetpack6"}
    with pytest.raises(trtprep.InputError, match="nvinfer feeds one input"):
        bench.exported(lambda x, gain: conv(x) * gain, options=options, x=batch_of(*SIZE, 3), gain=spec(4))
    with pytest.raises(trtprep.InputError, match="nvinfer can't crop"):
        bench.exported(conv, options=options | {"fit": "crop"}, x=batch_of(*SIZE, 3))


def test_users_own_configuration_is_kept(bench):
    path, out = bench.frozen(conv, x=batch_of(*SIZE, 3)), bench.folder / "out"
    trtprep.convert(path, out, deepstream=True, target="jetpack6")
    (out / "nvinfer.txt").write_text("# mine")
    with pytest.raises(trtprep.InputError, match=r"nvinfer\.txt"):
        trtprep.convert(path, out, deepstream=True, target="jetpack6")
    assert (out / "nvinfer.txt").read_text() == "# mine"
