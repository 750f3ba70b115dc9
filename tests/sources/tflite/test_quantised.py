"""Quantised TFLite files keep their answers, and their checks catch what is more than rounding."""

import dataclasses
import json

import numpy as np
import onnx
import pytest
import tensorflow as tf
import tf_keras

import trtprep
from trtprep.bundle.manifest import read_manifest
from trtprep.commands.debug.diagnose import diagnose
from trtprep.commands.verify import _compared
from trtprep.handoff.golden_rules import outputs_with_rules
from trtprep.report.progress import no_progress
from trtprep.sources.tflite import loader, op, translate
from trtprep.sources.tflite.ops import layers
from trtprep.validate import validator

from tests.sources.tflite.quantised_models import SHAPE, pictures, quantised, quantised_network, weights
from tests.sources.tflite.support import Builder, converter_of, exported, interpreted, onnx_ops, run_onnx, table


def integers(dtype, shape=SHAPE):
    limits = np.iinfo(dtype)
    return np.random.default_rng(0).integers(limits.min, limits.max + 1, shape).astype(dtype)


def stages_of(path):
    return json.loads((path.parent / "report.json").read_text())["stages"]


def notices_of(path):
    return " ".join(notice for stage in stages_of(path) for notice in stage["notices"])


def ranged(scale, zero_point):
    return {"quantization": table("QuantizationParameters", scale=[scale], zeroPoint=[zero_point])}


@pytest.mark.parametrize(("edges", "bits"), [("int8", 8), ("uint8", 8), (None, 8), (None, 16)])
def test_full_integer_model_keeps_its_types_and_answers(tmp_path, edges, bits):
    content = quantised_network(edges, bits)
    path = exported(content, tmp_path)
    x = integers(edges) if edges else pictures(1)[0]
    ((want,),), (got,) = interpreted(content, [x]), run_onnx(path, [x])
    assert got.dtype == want.dtype == (edges or "float32")
    np.testing.assert_allclose(got.astype(float), want, atol=2 if edges else 0.02 * np.abs(want).max())
    for stage in stages_of(path)[:3]:
        assert stage["status"] == "passed"
        assert "quantised ops" in [check["name"] for check in stage["checks"]]
    assert "its other kernels" in notices_of(path)


@pytest.mark.parametrize("zero_point", [0, 150])
def test_layer_rounds_twice_as_tflite_does(tmp_path, zero_point):
    model, random = Builder(), np.random.default_rng(0)
    x = model.input([1, 16, 16, 2], "uint8", **ranged(0.02, 128))
    kernel = model.constant(random.integers(126, 131, (8, 1, 1, 2)).astype("uint8"), **ranged(0.13, 128))
    bias = model.constant(np.full(8, 200, "int32"), **ranged(0.02 * 0.13, 0))
    result = model.tensor([1, 16, 16, 8], "uint8", **ranged(0.0071, zero_point))
    options = table("Conv2DOptions", strideW=1, strideH=1)
    model.graph.outputs = model.op("CONV_2D", [x, kernel, bias], [result], options)
    assert_exact(model.content(), integers("uint8", (1, 16, 16, 2)), tmp_path)


def test_difference_that_always_ties_is_exact(tmp_path):
    model = Builder()
    x = model.input([1, 512], "int8", **ranged(2 / 255, -128))
    one = model.constant(np.array([127], "int8"), **ranged(1 / 255, -128))
    result = model.tensor([1, 512], "int8", **ranged(2 / 255, -1))
    model.graph.outputs = model.op("SUB", [x, one], [result], table("SubOptions"))
    assert_exact(model.content(), integers("int8", (1, 512)), tmp_path)


@pytest.mark.parametrize(("dtype", "zero_point"), [("int8", -128), ("int8", 9), ("uint8", 100)])
def test_ties_of_a_small_average_pool_are_exact(tmp_path, dtype, zero_point):
    model = Builder()
    x = model.input([1, 32, 32, 4], dtype, **ranged(0.037, zero_point))
    result = model.tensor([1, 16, 16, 4], dtype, **ranged(0.037, zero_point))
    options = table("Pool2DOptions", strideW=2, strideH=2, filterWidth=2, filterHeight=2)
    model.graph.outputs = model.op("AVERAGE_POOL_2D", [x], [result], options)
    assert_exact(model.content(), integers(dtype, (1, 32, 32, 4)), tmp_path)


def test_input_at_a_quantised_tensor_is_rounded_as_that_is(tmp_path):
    model = Builder()
    tensors = [model.input([1, 64], "int8", **ranged(0.1, 0))]
    for name, scale in (("inner", 0.01), ("result", 0.02)):
        tensors.append(model.tensor([1, 64], "int8", name=name, **ranged(scale, 0)))
        model.op("ADD", [tensors[-2]] * 2, tensors[-1:], table("AddOptions"))
    model.graph.outputs = tensors[-1:]
    x = np.resize(np.float32([0.104, -0.507, 9]), (1, 64))
    (got,) = run_onnx(exported(model.content(), tmp_path, input="inner"), [x])
    assert got[0, :3].tolist() == [10, -51, 127]


def assert_exact(content, x, folder):
    np.testing.assert_array_equal(run_onnx(exported(content, folder), [x])[0], interpreted(content, [x])[0][0])


def wrong_scale(monkeypatch):
    real = translate.constant_of

    def scaled(model, tensor):
        values = real(model, tensor)
        return values * np.float32(1.03) if values is not None and values.shape == (16, 3, 3, 16) else values

    monkeypatch.setattr(translate, "constant_of", scaled)


def wrong_zero_point(monkeypatch):
    real = loader.dequantised
    monkeypatch.setattr(loader, "dequantised", lambda x, at: real(x, at._replace(zero_point=at.zero_point + 2)))


def wrong_padding(monkeypatch):
    real = layers.RULES["CONV_2D"]

    def shifted(op, x, *others):
        return real(op, tf.pad(x, [[0, 0], [1, 0], [0, 0], [0, 0]])[:, :-1], *others)

    monkeypatch.setattr(translate, "rule_for", instead_of("CONV_2D", shifted))


def wrong_activation(monkeypatch):
    monkeypatch.setitem(op._ACTIVATIONS, "RELU", lambda x: tf.nn.leaky_relu(x, -0.1))


def one_step_too_high(monkeypatch):
    real = translate.rounded
    monkeypatch.setattr(translate, "rounded", lambda x, at: real(x + 0.9 * float(at.scale), at))


def instead_of(name, rule):
    real = translate.rule_for
    return lambda asked: rule if asked == name else real(asked)


@pytest.mark.parametrize("plant", [wrong_scale, wrong_zero_point, wrong_padding, wrong_activation, one_step_too_high])
def test_fault_in_the_translation_is_caught(tmp_path, monkeypatch, plant):
    content = quantised_network("int8")
    plant(monkeypatch)
    with pytest.raises(trtprep.ConversionError, match=r"frozen graph gives other answers.*was given the same inputs"):
        exported(content, tmp_path)


def test_wrong_zero_point_of_an_output_is_caught(tmp_path, monkeypatch):
    real = loader.quantised
    monkeypatch.setattr(loader, "quantised", lambda x, at: real(x, at._replace(zero_point=at.zero_point - 1)))
    with pytest.raises(trtprep.ConversionError, match="is off by"):
        exported(quantised_network("int8"), tmp_path)


def test_fault_in_the_onnx_file_is_caught(tmp_path, monkeypatch):
    real = validator.Validator.check_onnx

    def with_other_weights(self, model, path, *others):
        proto = onnx.load(path)
        kernel = next(each for each in proto.graph.initializer if list(each.dims) == [16, 16, 3, 3])
        kernel.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(kernel) * 1.03, kernel.name))
        onnx.save(proto, path)
        real(self, model, path, *others)

    monkeypatch.setattr(validator.Validator, "check_onnx", with_other_weights)
    with pytest.raises(trtprep.ConversionError, match=r"ONNX model gives other answers.*its op, CONV_2D"):
        exported(quantised_network("int8"), tmp_path)


@pytest.mark.parametrize("bits", [8, None])
def test_debug_names_the_first_op_that_is_off(tmp_path, monkeypatch, bits):
    (tmp_path / "model.tflite").write_bytes(quantised_network(None, bits))
    monkeypatch.setattr(translate, "rule_for", instead_of("ADD", lambda op, a, b: a + b * 1.1))
    mismatch = diagnose(str(tmp_path / "model.tflite"), {}, no_progress).mismatch
    assert (mismatch.stage, mismatch.op) == ("freeze", "ADD")


def test_near_ties_never_excuse_a_wrong_translation(tmp_path, monkeypatch):
    """A replay of the top-k that ran our own translation would find that it agrees with itself."""
    content = quantised(lambda x: tf.math.top_k(tf.sin(tf.reshape(x, [1, -1])), 3).values, bits=None)
    monkeypatch.setattr(translate, "rule_for", instead_of("SIN", lambda op, x: tf.sin(x) * 0.9))
    with pytest.raises(trtprep.ConversionError, match="gives other answers"):
        exported(content, tmp_path)


def test_dynamic_range_model_is_checked_closely_in_floats(tmp_path, monkeypatch):
    content = quantised_network(bits=None)
    path = exported(content, tmp_path)
    assert "TFLite also rounds each layer's input. That changes" in notices_of(path)
    assert max(check["max_error"] or 0 for check in stages_of(path)[2]["checks"]) < 1e-3
    assert not read_manifest(path.parent).allowances
    wrong_scale(monkeypatch)
    (tmp_path / "again").mkdir()
    with pytest.raises(trtprep.ConversionError, match="gives other answers"):
        exported(content, tmp_path / "again")


@pytest.mark.parametrize("bits", [8, None])
def test_expected_outputs_may_be_those_of_the_file_as_it_is(tmp_path, bits):
    content, x = quantised_network(None, bits), pictures(1)[0]
    ((want,),) = interpreted(content, [x])
    np.savez(tmp_path / "right.npz", **{"in/x": x, "out/output_0": want})
    np.savez(tmp_path / "wrong.npz", **{"in/x": x, "out/output_0": want * 1.5})
    path = exported(content, tmp_path, data=tmp_path / "right.npz", until="freeze")
    assert [each["status"] for each in stages_of(path)[0]["checks"] if each["kind"] == "expected"] == ["passed"]
    with pytest.raises(trtprep.ConversionError, match="not this model's"):
        exported(content, tmp_path, data=tmp_path / "wrong.npz", until="freeze")


def test_bundle_allows_an_engine_the_measured_rounding_and_no_more(tmp_path):
    folder = exported(quantised_network("int8"), tmp_path).parent
    manifest = read_manifest(folder).for_sample(0)
    want = np.load(folder / "golden.npz")["out/output_0"]
    ((_, _, rule),) = outputs_with_rules(manifest, {"output_0": want})
    assert (rule.name, rule.rtol) == ("each", 0)
    assert 2 <= rule.atol <= 9

    def status(steps, manifest=manifest):
        (check,) = _compared({"output_0": want.astype(int) + steps}, {"output_0": want}, manifest, None, None)
        return check.status

    assert [status(2), status(10)] == ["passed", "failed"]
    assert status(1, dataclasses.replace(manifest, precision="fp32", allowances={})) == "failed"


@pytest.mark.parametrize("target", ["rtx", "jetpack4", "jetpack5", "jetpack6"])
def test_int8_uses_the_trained_ranges_and_integers_without_data(tmp_path, target):
    content = quantised_network("int8")
    until = "build" if target == "rtx" else "export"
    path = exported(content, tmp_path, precision="int8", target=target, until=until)
    assert "3 of 3 convolutions and matrix products run in INT8" in notices_of(path)
    assert (path.parent / "model.engine").exists() == (target == "rtx")
    assert "Floor" not in onnx_ops(path)
    x = integers("int8")
    (got,) = run_onnx(path, [x.astype(read_manifest(path.parent).inputs[0].dtype)])
    np.testing.assert_allclose(got.astype(int), interpreted(content, [x])[0][0], atol=6)
    if target == "rtx":
        arrays = map(onnx.numpy_helper.to_array, onnx.load(path).graph.initializer)
        (kernel,) = [each for each in arrays if each.shape == (16, 16, 3, 3)]
        assert kernel.dtype == "int8"
        assert kernel.transpose(0, 2, 3, 1).tobytes() in content


def test_int8_without_data_leaves_out_a_layer_that_has_no_range(tmp_path):
    model = Builder()
    x, rounded, real = model.input([4, 16]), model.tensor([4, 16], "int8", **ranged(0.05, 3)), model.tensor([4, 16])
    model.op("QUANTIZE", [x], [rounded])
    model.op("DEQUANTIZE", [rounded], [real])
    for _ in range(2):
        result = model.tensor([4, 16])
        (real,) = model.op("FULLY_CONNECTED", [real, weights(16, 16), None], [result], table("FullyConnectedOptions"))
    model.graph.outputs = [real]
    path = exported(model.content(), tmp_path, precision="int8")
    assert "1 of 2 convolutions and matrix products run in INT8" in notices_of(path)
    assert "no --data to measure one on" in (path.parent / "report.json").read_text()


def test_int8_of_a_dynamic_range_model_still_needs_data(tmp_path):
    table_of_words = weights(200, 16)
    content = quantised(lambda x: tf.gather(table_of_words, tf.cast(tf.abs(x), "int32")) @ weights(16, 80), bits=None)
    with pytest.raises(trtprep.InputError, match="needs real inputs to calibrate"):
        exported(content, tmp_path, precision="int8")


def test_fp16_leaves_out_the_inner_rounding(tmp_path):
    content = quantised_network("int8")
    path = exported(content, tmp_path, precision="fp16")
    assert "3 of 3 convolutions and matrix products run in FP16" in notices_of(path)
    assert "Floor" not in onnx_ops(path)
    x = integers("int8")
    np.testing.assert_allclose(run_onnx(path, [x])[0].astype(int), interpreted(content, [x])[0][0], atol=4)


def test_value_that_overflows_tflites_quantise_saturates(tmp_path):
    """As in a full-integer BERT, whose mask of int32 is cast, and quantised to a range of 0 to 1."""
    model = Builder()
    mask = model.input([1, 64], "int32")
    (moved,) = model.op("RESHAPE", [mask, model.constant(np.array([1, 64], "int32"))], [model.tensor([1, 64], "int32")])
    (floats,) = model.op("CAST", [moved], [model.tensor([1, 64], "float32")])
    model.graph.outputs = model.op("QUANTIZE", [floats], [model.tensor([1, 64], "int8", **ranged(1 / 255, -128))])
    path = exported(model.content(), tmp_path)
    assert [stage["status"] for stage in stages_of(path)[:3]] == ["passed"] * 3
    (got,) = run_onnx(path, [np.resize(np.array([0, 1, 2**31 - 1, -(2**31)], "int32"), (1, 64))])
    assert got[0, :4].tolist() == [-128, 127, 127, -128]


@pytest.mark.parametrize("option", [None, "alignCorners", "halfPixelCenters"])
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
@pytest.mark.parametrize("size", [(130, 47), (3, 1), (20, 28)])
def test_bilinear_resize_reads_where_tflites_integer_kernel_does(tmp_path, size, dtype, option):
    model, steps = Builder(), ranged(0.1, 0)
    x = model.input([1, 10, 7, 2], dtype, **steps)
    result = model.tensor([1, *size, 2], dtype, **steps)
    options = table("ResizeBilinearOptions", **({option: True} if option else {}))
    model.graph.outputs = model.op("RESIZE_BILINEAR", [x, model.constant(np.array(size, "int32"))], [result], options)
    path, given = exported(model.content(), tmp_path), integers(dtype, (1, 10, 7, 2))
    fed = given.astype("int32") if dtype == "int16" else given  # which TensorRT can't bind
    ((want,),), (got,) = interpreted(model.content(), [given]), run_onnx(path, [fed])
    np.testing.assert_allclose(got.astype(int), want, atol=1)
    if size == (20, 28) and option != "alignCorners":  # whole multiples have exact positions
        assert "Resize" in onnx_ops(path)


@pytest.mark.parametrize("loudness", [1, 8])
def test_integer_lstms_saturate_and_copy_their_integers_as_tflite_does(tmp_path, loudness):
    """The concatenation gives one direction's result another range than its state has."""
    tf_keras.utils.set_random_seed(0)
    x = tf_keras.Input((12, 6), batch_size=1)
    both_ways = tf_keras.layers.Bidirectional(tf_keras.layers.LSTM(8, return_sequences=True))
    converter = tf.lite.TFLiteConverter.from_keras_model(tf_keras.Model(x, both_ways(x)))
    sequences = np.random.default_rng(0).standard_normal((9, 1, 12, 6)).astype("float32")
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([each] for each in sequences[1:])
    converter.inference_output_type = tf.int8
    content, given = converter.convert(), np.abs(sequences[0]) * loudness
    ((want,),), (got,) = interpreted(content, [given]), run_onnx(exported(content, tmp_path), [given])
    np.testing.assert_allclose(got.astype(int), want, atol=3)


@pytest.mark.parametrize("channels", [1, 8])
def test_layer_with_a_faint_bias_runs_in_int8_on_tensorrt_8(tmp_path, channels):
    """The bias of 0 is raised a little, for TFLite's two roundings, and is then below FP16's smallest number."""
    content = quantised(lambda x: tf.nn.conv2d(x / 100, weights(3, 3, 3, channels), 1, "SAME"))
    path = exported(content, tmp_path, precision="int8", target="jetpack5")
    assert "1 of 1 convolutions" in notices_of(path)


@pytest.mark.parametrize("name", ["SELECT_V2", "MAXIMUM", "MINIMUM"])
def test_op_that_picks_integers_does_not_rescale_them(tmp_path, name):
    model = Builder()
    x = model.input([1, 64], "int8", **ranged(0.1, 5))
    others = model.constant(integers("int8", (1, 64))[:, ::-1].copy(), **ranged(0.01, -20))
    conditions = [model.constant(np.arange(64).reshape(1, 64) % 3 == 0)] if name == "SELECT_V2" else []
    result = model.tensor([1, 64], "int8", **ranged(0.07, 0))
    model.graph.outputs = model.op(name, [*conditions, x, others], [result])
    assert_exact(model.content(), integers("int8", (1, 64)), tmp_path)


def test_integer_resize_of_pictures_of_any_size(tmp_path):
    converter = converter_of(lambda x: tf.image.resize(x, (90, 70)), tf.TensorSpec((1, None, None, 3), name="x"))
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([each] for each in pictures(4))
    converter.inference_output_type = tf.int8
    content, given = converter.convert(), pictures(1)[0][:, :11, :7]
    path = exported(content, tmp_path, input="x=1x4..12..20x4..12..20x3")
    np.testing.assert_allclose(run_onnx(path, [given])[0].astype(int), interpreted(content, [given])[0][0], atol=1)


@pytest.mark.parametrize("name", ["GREATER", "EQUAL", "LESS_EQUAL"])
@pytest.mark.parametrize("scales", [(0.0215, 0.0012), (0.0007, 0.0031), (0.37, 0.0093)])
def test_close_bytes_compare_as_equal(tmp_path, name, scales):
    model, all_bytes = Builder(), np.arange(-128, 128, dtype="int8")
    x = model.input([1, 256], "int8", **ranged(scales[0], 5))
    limits = model.constant(all_bytes[:, None], **ranged(scales[1], -20))
    model.graph.outputs = model.op(name, [x, limits], [model.tensor([256, 256], "bool")])
    assert_exact(model.content(), all_bytes[None], tmp_path)
