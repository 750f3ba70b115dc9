"""FP16 and INT8 live in the graph. ONNX's reference evaluator, which computes in true FP16, is the judge."""

import json

import numpy as np
import onnx
import onnx.reference
import pytest
import tensorflow as tf

import trtprep
from trtprep.precision.runs import rounding_every_result
from trtprep.precision.store import Store

from tests.support import assert_close, batch_of, conv, data_for, small_cnn, weights

IMAGES = batch_of(8, 8, 3)


def classifier(x):
    return tf.nn.softmax(small_cnn(tf.nn.relu(conv(x / 8, 3)) + x / 8))


def with_data(bench, precision, function, x=IMAGES, feeds=None, **options):
    """Build at this precision, with eight rows as --data unless `feeds` are given."""
    np.savez(bench.folder / "data.npz", x=data_for(x, 8) if feeds is None else feeds)
    return bench.built(function, options={"precision": precision, "data": bench.folder / "data.npz", **options}, x=x)


def half_ops(result):
    """Return the ops that compute in FP16."""
    graph = onnx.shape_inference.infer_shapes(result.onnx).graph
    halves = {each.name for each in graph.value_info if each.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16}
    return [node.op_type for node in graph.node if node.output[0] in halves and node.op_type != "Cast"]


def assert_holds_in_true_fp16(result, feeds):
    got = onnx.reference.ReferenceEvaluator(result.onnx).run(None, {"x": feeds})
    assert_close(got, result.function(tf.constant(feeds)), 2e-2)


def test_cnn_is_all_fp16_between_fp32_edges(bench):
    result = with_data(bench, "fp16", classifier)
    assert result.counts["Cast"] == 2
    assert {"Conv", "MatMul", "Softmax"} <= set(half_ops(result))
    assert [tensor.dtype for tensor in (*result.report.inputs, *result.report.outputs)] == ["float32"] * 2
    assert "top-1 agrees on 8 of 8 rows" in result.notices
    assert_holds_in_true_fp16(result, data_for(IMAGES, 3))


def test_our_evaluator_overflows_and_rounds_as_true_fp16_does(tmp_path):
    model = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["": 17]> g (float[3] x) => (float[3] y) {
        h = Cast<to=10>(x) big = Mul(h, h) more = Add(big, h) less = Sub(more, big) y = Cast<to=1>(less) }"""
    )
    feeds = {"x": np.array([300, 100.3, 1.7], "float32")}
    with np.errstate(all="ignore"):
        (want,) = onnx.reference.ReferenceEvaluator(model).run(None, feeds)
    np.testing.assert_array_equal(Store(tmp_path).session(rounding_every_result(model))(feeds)["y"], want)
    assert np.isnan(want[0])
    assert want[1] != np.float16(100.3)


# Each of these has a node called "square" that FP16 would spoil.
def overflowing(x):
    y = x @ weights(6, 6) * 300
    return y * tf.math.rsqrt(tf.reduce_sum(tf.square(y, "square"), 1, keepdims=True))


def masked(x):
    return tf.nn.softmax(x @ weights(6, 6) + tf.multiply(tf.cast(x > 1e3, "float32"), -1e12, "square"))


def with_tiny_epsilon(x):
    y = tf.nn.relu(x) @ weights(6, 6)
    return y * tf.math.rsqrt(tf.add(tf.reduce_sum(y * y, 1, keepdims=True), 1e-12, "square"))


def cancelling(x):
    return tf.abs(tf.add(tf.tanh(x @ weights(6, 6)), 3000, "square")) - 3000


def indexing(x):
    places = tf.cast(tf.multiply(tf.minimum(tf.abs(x), 1), 4001, "square"), "int32")
    return tf.gather(np.arange(4002, dtype="float32") % 2, places) + x @ weights(6, 6)


# Rows unlike any sample, which need the node that stays in FP32: all zeros, and one with a masked entry.
UNSEEN_ROWS = {with_tiny_epsilon: [[0, 0, 0, 0, 0, 0]], masked: [[2e3, 0, 0, 0, 0, 0]]}


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (overflowing, "overflow"),
        (masked, "overflow"),
        (with_tiny_epsilon, "too small"),
        (cancelling, "accuracy"),
        (indexing, "whole"),
    ],
)
def test_what_fp16_would_spoil_stays_in_fp32_and_is_reported(bench, function, reason):
    feeds = np.abs(data_for(batch_of(6), 8)) / 4
    result = with_data(bench, "fp16", function, batch_of(6), feeds)
    changes = [change for change in result.report.stage("export").changes if change.rewrite == "keep_in_fp32"]
    assert any(reason in change.summary and "square" in change.nodes for change in changes)
    assert "MatMul" in half_ops(result) or "Gemm" in half_ops(result)
    assert_holds_in_true_fp16(result, np.array([*feeds, *UNSEEN_ROWS.get(function, [])], "float32"))


def test_model_that_nothing_can_be_lowered_in_is_refused(bench):
    with pytest.raises(trtprep.ConversionError, match="no convolution or matrix product of this model can run in FP16"):
        with_data(bench, "fp16", lambda x: x @ (weights(6, 6) * 1e6), batch_of(6))


def test_fp16_without_data_says_so_and_leaves_loops_alone(bench):
    def model(x):
        y = x @ weights(6, 6)
        return tf.while_loop(lambda z: tf.reduce_sum(tf.abs(z)) < 500, lambda z: [z * 2 + y], [y])[0] / 500

    result = bench.built(model, options={"precision": "fp16", "validate": False}, x=batch_of(6))
    assert "generated samples" in result.notices
    assert "inside loops and branches stays in FP32" in result.notices
    assert result.report.stage("export").status == "unverified"
    result.assert_matches(tolerance=1e-2)


@pytest.mark.parametrize("has_other_layer", [True, False])
def test_fp16_makes_no_second_copy_of_a_table_that_a_loop_reads(bench, has_other_layer):
    def model(x):
        table = tf.constant(weights(2048, 2048) / 64)
        first = (x @ weights(2048, 8) @ weights(8, 2048) / 128 if has_other_layer else x) @ table
        return tf.while_loop(lambda i, z: i < tf.shape(x)[0], lambda i, z: (i + 1, tf.tanh(z @ table)), (0, first))[1]

    result = bench.exported(model, options={"precision": "fp16", "batch": "1..2"}, x=batch_of(2048))
    copies = [each for each in result.onnx.graph.initializer if list(each.dims) == [2048, 2048]]
    assert len(copies) == (1 if has_other_layer else 2)
    assert any(each.data_type == each.FLOAT16 for each in result.onnx.graph.initializer)


def test_jetpack_4_says_that_it_cannot_pin_nodes(bench):
    result = with_data(bench, "fp16", overflowing, batch_of(6), target="jetpack4")
    assert result.report.stage("export").status == "unverified"


def steps_of(result):
    """Return the step of each quantised tensor, after checking that all are symmetric."""
    stored = {each.name: onnx.numpy_helper.to_array(each) for each in result.onnx.graph.initializer}
    nodes = [node for node in result.onnx.graph.node if node.op_type == "DequantizeLinear"]
    assert all(stored[node.input[2]].dtype == "int8" and not stored[node.input[2]].any() for node in nodes)
    return [stored[node.input[1]].astype(float) for node in nodes]


@pytest.mark.parametrize("target", ["rtx", "jetpack4"])
def test_int8_is_symmetric_per_channel_and_reports_its_cost(bench, target):
    result = with_data(bench, "int8", classifier, target=target)
    assert sorted(step.size for step in steps_of(result)) == [1, 1, 1, 1, 1, 3, 4, 5]
    assert "3 of 3 convolutions and matrix products run in INT8" in result.notices
    assert "top-1 agrees on" in result.notices
    assert (result.folder / "model.engine").exists() == (target == "rtx")
    result.assert_matches(batch_sizes=[8], tolerance=0.05)


def test_int8_without_data_is_refused(bench):
    with pytest.raises(trtprep.InputError, match="needs real inputs to calibrate"):
        bench.built(classifier, options={"precision": "int8"}, x=IMAGES)


def test_int8_leaves_out_a_layer_that_it_would_ruin_and_exact_matrices(bench):
    def model(x):
        spectrum = tf.abs(tf.signal.rfft(x))
        spread = tf.matmul(spectrum * [1e4, 1, 1, 1, 1], weights(5, 5) * [[0], [1], [1], [1], [1]], name="sensitive")
        return tf.tanh(spread / 30) @ weights(5, 3)

    result = with_data(bench, "int8", model, batch_of(8))
    assert result.changed_by("keep_out_of_int8") == ["sensitive"]
    assert len(steps_of(result)) == 2


def test_trained_ranges_are_kept_where_they_are_symmetric(bench):
    def model(x):
        fake = tf.quantization.fake_quant_with_min_max_vars
        kernel = fake(weights(3, 3, 3, 4), -2.54, 2.54, narrow_range=True)
        features = tf.nn.conv2d(fake(x, -12.7, 12.7, narrow_range=True), kernel, 1, "SAME")
        return tf.reduce_mean(conv(fake(features, 0.0, 60.0)), [1, 2])

    result = with_data(bench, "int8", model, feeds=data_for(IMAGES, 8).clip(-9, 9))
    steps = steps_of(result)
    assert not any(np.allclose(step, 9 / 127) for step in steps)  # what calibration alone would choose
    assert any(np.allclose(step, 0.1, rtol=1e-3) for step in steps if step.size == 1)
    per_channel = [step / 0.02 for step in steps if step.size == 4]
    assert any(np.allclose(1 / each, (1 / each).round(), rtol=2e-3) for each in per_channel)
    assert "Floor" not in result.ops


def test_model_with_nothing_to_quantise_stays_fp32_and_gets_no_int8_flag(bench):
    result = with_data(bench, "int8", tf.sin, target="trt8")
    assert "stays in FP32" in result.notices
    assert "--int8" not in (result.folder / "build.sh").read_text()


def test_int8_keeps_a_loop_after_what_it_reads(bench):
    def model(x):
        y = tf.tanh(tf.tanh(x @ weights(6, 6)) @ weights(6, 6, seed=1))
        return tf.while_loop(lambda i, z: i < tf.shape(x)[0], lambda i, z: (i + 1, z / 2 + y), (0, x))[1]

    with_data(bench, "int8", model, batch_of(6)).assert_matches(batch_sizes=[8], tolerance=0.1)


def test_only_nodes_that_give_floats_are_pinned(bench):
    def model(x):
        return tf.where(tf.greater(x * 1e5, 3, "test"), x @ weights(6, 6), 0)

    result = with_data(bench, "fp16", model, batch_of(6))
    pinned = json.loads((result.folder / "manifest.json").read_text())["fp32_nodes"]
    assert set(result.changed_by("keep_in_fp32")) - set(pinned) == {"test"}


def test_only_the_largest_errors_of_many_tensors_are_printed(bench):
    def model(x):
        return [tf.matmul(x, weights(4, 3, seed=number) * 2**number) for number in range(8)]

    result = bench.exported(model, options={"precision": "fp16"}, x=batch_of(4))
    printed = [name for name in result.outputs if f"In FP16, '{name}'" in result.notices]
    assert printed == ["y2", "y3", "y4", "y5", "y6", "y7"]
    assert '"y0 in FP16"' in (result.folder / "report.json").read_text()
