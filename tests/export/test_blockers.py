"""A model that can't be converted names all its blockers, and TensorRT's failures lead back to a TensorFlow node."""

import re
import shutil

import numpy as np
import onnx
import pytest
import tensorflow as tf
import tf2onnx

import trtprep
from trtprep.bundle.manifest import Manifest
from trtprep.engine import builder as build
from trtprep.engine import child
from trtprep.export import own_ops
from trtprep.report.model import Stage

from tests.support import batch_of, graph_def_of, small_cnn, spec, weights


def refusal(bench, path, **options):
    with pytest.raises(trtprep.ConversionError) as caught:
        bench.convert(path, "build", **options)
    return str(caught.value)


def three_blockers(x):
    singular = tf.linalg.svd(tf.reshape(x, [2, 2]), compute_uv=False, name="spectrum")
    return singular, tf.math.zeta(x * x + 2, 2.0, "series"), tf.where(x > 0, name="places")


def assert_names_all_three(message, where=r"no NonZero\. Keep the full length"):
    assert re.search(r"'spectrum' \(Svd\): TensorRT has no matrix decompositions\. Use tf\.linalg\.solve", message)
    assert re.search(r"'series' \(Zeta\): .* polynomial", message)
    assert re.search(rf"'places' \(Where\): .* {where}", message)


def test_every_blocker_has_its_node_reason_and_remedy(bench):
    message = refusal(bench, bench.frozen(three_blockers, x=spec(4)))
    assert message.startswith("can't export 3 nodes:")
    assert_names_all_three(message, r"can't build\. For padded outputs and their counts, add --pad-output y2=LENGTH")


def test_blockers_behind_a_host_op_are_listed_too(bench):
    message = refusal(bench, bench.frozen(lambda x: three_blockers(tf.strings.to_number(x)), x=spec(4, dtype="string")))
    assert message.count("StringToNumber (node") + message.count("(StringToNumber)") == 1
    assert_names_all_three(message)


def test_filter_that_can_be_padded_is_not_listed_behind_a_host_op(bench):
    def model(text):
        x = tf.strings.to_number(text)
        return tf.reduce_sum(tf.boolean_mask(x, x > 0))

    assert "Where" not in refusal(bench, bench.frozen(model, text=spec(4, dtype="string")))


def test_blockers_behind_undefined_ops_are_listed_too(bench):
    graph_def = graph_def_of(lambda x: three_blockers(tf.cos(tf.sin(x))), x=spec(4))
    for node in graph_def.node:
        node.op = {"Sin": "FirstCustomOp", "Cos": "SecondCustomOp"}.get(node.op, node.op)
    message = refusal(bench, bench.save(graph_def))
    assert "FirstCustomOp" in message
    assert "SecondCustomOp" in message
    assert_names_all_three(message)


def test_of_many_nodes_the_error_names_the_first_shortly_and_the_report_all(bench):
    scope = "Postprocessor/BatchMultiClassNonMaxSuppression/map/while/MultiClassNonMaxSuppression"

    def model(x):
        with tf.name_scope(scope):
            return [tf.math.zeta(x + n, 2.0) for n in range(30)], tf.math.special.dawsn(x)

    with pytest.raises(trtprep.ConversionError) as caught:
        bench.convert(bench.frozen(model, x=spec(2)), validate=False, output=[f"y{n}" for n in range(31)])
    first, second = caught.value.cause.splitlines()
    assert first.startswith("can't export nodes '.../MultiClassNonMaxSuppression/Zeta' and 29 more (Zeta): TensorRT")
    assert second == "That is the first of 31 nodes, of the ops 'Zeta', 'Dawsn'. The report lists them."
    listed = [check.name for check in caught.value.report.stage("export").checks if check.status == "failed"]
    assert len(listed) == 31
    assert all(name.startswith(scope) for name in listed)


def test_blocker_inside_a_lowering_is_named_as_the_user_wrote_it(bench):
    path = bench.frozen(lambda x, p: tf.dynamic_partition(x, p, 2, "split")[0], x=spec(5), p=spec(5, dtype="int32"))
    assert "node 'split' (DynamicPartition): the length" in refusal(bench, path, output="y0")


@pytest.mark.parametrize("validate", [True, False])
def test_output_of_unknown_rank_names_the_node_that_loses_it(bench, validate):
    def model(x):
        return tf.sin(tf.cond(tf.reduce_sum(x) > 0, lambda: x, lambda: x[0], name="either"))

    message = refusal(bench, bench.frozen(model, x=spec(2, 4)), validate=validate)
    assert re.match(r"can't export node 'either' \(\w*If\): the number of axes .* output 'y0'", message)


def test_node_that_the_onnx_checker_turns_down_is_named(bench, monkeypatch):
    monkeypatch.setitem(own_ops.OWN_MAPPINGS, "Softsign", lambda node, inputs, build: build.op("Not", *inputs))
    path = bench.frozen(lambda x: tf.nn.softsign(x, "steps"), x=spec(2, dtype="float16"))
    message = refusal(bench, path, validate=False)
    assert re.match(r"can't export node 'steps' \(ONNX Not\): .*float16.* Give it float32", message)


def test_string_input_that_nothing_reads_is_refused(bench):
    path = bench.frozen(lambda x, text: x * 2, x=spec(2), text=spec(1, dtype="string"))
    with pytest.raises(trtprep.InputError, match="input 'text' holds strings"):
        bench.convert(path, input="text")


def test_complex_output_is_refused(bench):
    assert "can't be complex" in refusal(bench, bench.frozen(lambda x: tf.signal.rfft(x), x=spec(8)))


def test_size_that_depends_on_the_data_names_its_node_and_a_cut(bench):
    def model(x):
        logits = small_cnn(x)
        return tf.pad(logits, [[0, 0], [0, tf.cast(tf.abs(logits[0, 0]), "int32", "count") + 1]])

    message = refusal(bench, bench.frozen(model, x=batch_of(4, 4, 3)))
    assert re.match(r"TensorRT would build .* at node 'count'", message)
    assert "converting with:  --output" in message


def build_failure(folder, model):
    """Return why TensorRT can't build an ONNX model, which may be given as the text of its graph."""
    if isinstance(model, str):
        model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {model}')
    for node in model.graph.node:
        node.name = node.name or node.output[0]
    path = folder / "model.onnx"
    onnx.save(model, path)
    manifest = Manifest("rtx", "fp32", [], [], {})
    job = build.Job("tensorrt_rtx", path, folder / "model.engine", manifest, manifest.settings, manifest.profiles)
    with pytest.raises(trtprep.ConversionError) as caught:
        build.build_engine(job, Stage("build"))
    return caught.value.cause


def test_crash_of_the_parser_names_the_node(tmp_path):
    """tf2onnx's CropAndResize really does crash it."""
    crop = tf.function(lambda x, boxes: tf.image.crop_and_resize(x @ weights(3, 3), boxes, [0, 0], [2, 2], name="crop"))
    model, _ = tf2onnx.convert.from_function(crop, [spec(1, 5, 5, 3), spec(2, 4)], opset=17)
    cause = build_failure(tmp_path, model)
    assert re.match(r"TensorRT crashed on node '[^']*(crop|Resize|Slice)[^']*' \(ONNX \w+\): SIGSEGV", cause)


# TensorRT parses this, and fails to build it: its TopK takes a k of at most 3840.
TOO_MANY = """g (float[1, 5000] x) => (float[1, 4000] y) <int64[1] k = {4000}> {
    a = Sin(x) b = Relu(a) "ranked#1", places = TopK(b, k) c = Cos("ranked#1") y = Tanh(c) }"""


def test_parser_error_names_the_node(tmp_path):
    text = "g (float[4] x) => (int64[1] y) { a = Relu(x) best = ArgMax(a) y = Neg(best) }"
    cause = build_failure(tmp_path, text)
    assert re.match(r"TensorRT can't parse node 'best' \(ONNX ArgMax\): .*at least 2 dimensions", cause)


def test_build_error_names_the_node(tmp_path):
    assert build_failure(tmp_path, TOO_MANY).startswith("TensorRT can't build node 'ranked' (ONNX TopK)")


def test_crash_while_building_is_traced_by_bisection(tmp_path, monkeypatch):
    """The child is the real one, but it dies where TensorRT would report the failure."""
    source = child._CHILD.read_text().replace("return replace(result, failure=Failure.BUILD)", "os.abort()")
    assert "os.abort()" in source
    (tmp_path / "child.py").write_text(source)
    for name in ("builder_records.py", "trt_api.py", "turing.py"):
        shutil.copy(child._CHILD.with_name(name), tmp_path)
    monkeypatch.setattr(child, "_CHILD", tmp_path / "child.py")
    assert build_failure(tmp_path, TOO_MANY) == "TensorRT crashed on node 'ranked' (ONNX TopK): SIGABRT."


def test_warning_that_changes_the_model_names_the_node(tmp_path):
    text = """g (float[1, 4] x) => (float[1, 4] y) <float step = {0.1}, uint8 zero = {0}> {
        a = Relu(x) codes = QuantizeLinear(a, step, zero) y = DequantizeLinear(codes, step, zero) }"""
    cause = build_failure(tmp_path, text)
    assert re.match(r"TensorRT would build .* at node 'codes' \(ONNX QuantizeLinear\): .*INT8", cause)


def test_export_alone_keeps_an_op_that_the_target_lacks(bench):
    result = bench.exported(lambda x: tf.where(x > 0), x=spec(4))
    np.testing.assert_array_equal(result.run({"x": np.array([1, -1, 0, 2], "float32")})[0], [[0], [3]])
