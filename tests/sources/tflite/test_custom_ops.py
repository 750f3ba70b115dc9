"""The detectors' post-processing, MediaPipe's ops, Flex ops, and those that are refused."""

import shlex
import struct

import numpy as np
import pytest
import tensorflow as tf
from flatbuffers import flexbuffers

from tests.sources.tflite.support import Builder, exported, interpreted, one_op, ops_in, run_onnx, table, tflite_of
from tests.support import Result, assert_close, batch_of, conv, graph_def_of, spec, weights

ANCHORS = np.random.default_rng(0).uniform([0, 0, 0.2, 0.2], [1, 1, 0.5, 0.5], (40, 4)).astype("float32")
SETTINGS = {
    "max_detections": 8,
    "max_classes_per_detection": 1,
    "nms_score_threshold": 0.5,
    "nms_iou_threshold": 0.4,
    "num_classes": 3,
    "y_scale": 10.0,
    "x_scale": 8.0,
    "h_scale": 5.0,
    "w_scale": 4.0,
}
FORMS = {
    "fast": {},
    "fast, with two classes for each box": {"max_classes_per_detection": 2},
    "fast, with no background": {"num_classes": 4},
    "regular": {"use_regular_nms": True},
    "regular, with two of each class": {"use_regular_nms": True, "detections_per_class": 2},
}


def post_process_file(settings):
    inputs = [spec(1, 40, 4), spec(1, 40, 4), ANCHORS]
    return one_op("TFLite_Detection_PostProcess", inputs, None, ["float32"] * 4, bytes(flexbuffers.Dumps(settings)))


def heads(seed, highest):
    """Return encoded boxes and scores. One score is just the threshold, which TFLite keeps."""
    random = np.random.default_rng(seed)
    scores = random.uniform(0, highest, (1, 40, 4)).astype("float32")
    scores[0, 7, 1:] = 0.5, 0.1, 0.2
    return [random.standard_normal((1, 40, 4), "float32"), scores]


def assert_detects_as_tflite(run, settings):
    content, counts = post_process_file(settings), set()
    for feeds in (heads(0, 1), heads(1, 0.51), heads(2, 0.4)):
        ((*wanted, count),), (*lists, got_count) = interpreted(content, feeds), run(feeds)
        assert got_count == count
        rows = int(count[0]) * (1 if settings.get("use_regular_nms") else settings["max_classes_per_detection"])
        assert [each.shape for each in lists] == [each.shape for each in wanted]
        assert_close([each[:, :rows] for each in lists], [each[:, :rows] for each in wanted])
        assert not any(each[:, rows:].any() for each in lists)
        counts.add(count[0])
    assert 1 in counts
    assert len(counts) == 3


@pytest.mark.parametrize("form", FORMS)
def test_detection_post_process(tmp_path, form):
    path = exported(post_process_file(SETTINGS | FORMS[form]), tmp_path, until="build")
    assert_detects_as_tflite(lambda feeds: run_onnx(path, feeds), SETTINGS | FORMS[form])


@pytest.mark.parametrize("form", ["fast", "regular"])
def test_frozen_graph_that_ends_in_it(bench, form):
    def raw_outputs(boxes, scores):
        return tf.identity(boxes, "encoded"), tf.identity(scores, "predictions"), tf.constant(ANCHORS, name="anchors")

    graph_def = graph_def_of(raw_outputs, boxes=spec(1, 40, 4), scores=spec(1, 40, 4))
    del graph_def.node[-3:]
    name = "TFLite_Detection_PostProcess"
    node = graph_def.node.add(name=name, op=name, input=["encoded", "predictions", "anchors"])
    for key, value in (SETTINGS | FORMS[form]).items():
        setattr(node.attr[key], {bool: "b", int: "i", float: "f"}[type(value)], value)
    result = bench.convert(bench.save(graph_def), "build")
    assert list(result.outputs) == [name, f"{name}:1", f"{name}:2", f"{name}:3"]
    assert result.report.stage("export").status == "unverified"
    assert_detects_as_tflite(lambda feeds: result.run(dict(zip(("boxes", "scores"), feeds))), SETTINGS | FORMS[form])


@pytest.mark.parametrize(("window", "padding", "side"), [(2, 1, 8), (4, 1, 8), (3, 2, 9)])
def test_mediapipes_transposed_convolution(tmp_path, window, padding, side):
    builder, kernel, bias = Builder(), weights(5, window, window, 3), weights(5)
    inputs = [builder.input([1, 4, 4, 3]), kernel, bias]
    options = struct.pack("3i", padding, 2, 2)
    builder.output(
        *builder.op("Convolution2DTransposeBias", inputs, [builder.tensor([1, side, side, 5])], None, options)
    )
    x = weights(1, 4, 4, 3)
    name = "SAME" if padding == 1 else "VALID"
    want = tf.nn.conv2d_transpose(x, kernel.transpose(1, 2, 0, 3), [1, side, side, 5], 2, name) + bias
    assert_close(run_onnx(exported(builder.content(), tmp_path, until="build"), [x]), [want])


def test_mediapipes_pool_and_unpool(tmp_path):
    builder = Builder()
    same, valid = (struct.pack("10i", padding, 2, 2, 2, 2, *[0] * 5) for padding in (1, 2))
    halves = [builder.tensor([1, 2, 3, 5]) for _ in range(2)]
    pooled = builder.op("MaxPoolingWithArgmax2D", [builder.input([1, 4, 6, 5])], halves, None, same)
    builder.output(*builder.op("MaxUnpooling2D", pooled, [builder.tensor([1, 4, 6, 5])], None, valid))
    path = exported(builder.content(), tmp_path, until="build")

    x = weights(1, 4, 6, 5)
    largest = tf.nn.max_pool2d(x, 2, 2, "VALID").numpy().repeat(2, 1).repeat(2, 2)
    assert_close(run_onnx(path, [x]), [np.where(x == largest, x, 0)])
    (of_ties,) = run_onnx(path, [np.ones_like(x)])
    assert of_ties[:, ::2, ::2].all()
    assert of_ties.sum() == x.size / 4


def test_flex_ops_between_builtin_ones(bench):
    def network(x):
        return conv(tf.math.atan(conv(tf.math.erf(x))), seed=1)

    content = tflite_of(network, batch_of(6, 6, 3), flex=True)
    assert {"FlexErf", "FlexAtan", "CONV_2D"} <= set(ops_in(content))
    (bench.folder / "model.tflite").write_bytes(content)
    result = bench.convert(bench.folder / "model.tflite", "build")
    assert result.report.stage("export").status == "passed"
    Result(result.folder, result.report, network, {"x": batch_of(6, 6, 3)}).assert_matches()


@pytest.mark.parametrize(("name", "custom"), [("MyDecoder", b""), ("LSH_PROJECTION", None)])
def test_other_op_is_refused_by_name_with_a_cut_that_works(tmp_path, cli, name, custom):
    builder = Builder()
    inputs = [builder.input([1, 4]), weights(3, 4), None]
    logits = builder.op(
        "FULLY_CONNECTED", inputs, [builder.tensor([1, 3], name="logits")], table("FullyConnectedOptions")
    )
    builder.output(*builder.op(name, logits, [builder.tensor([1, 2])], None, custom))
    path = tmp_path / "model.tflite"
    path.write_bytes(builder.content())
    code, _, error = cli(path, "-o", tmp_path / "out")
    assert (code, f"TFLite's {name}" in error, "PyFunc" in error) == (1, True, False), error
    flags = shlex.split(error.rpartition("converting with:")[2])
    assert flags == ["--output", "logits"]
    code, printed, _ = cli(path, "-o", tmp_path / "out", *flags)
    assert (code, "export    passed" in printed, "the TFLite interpreter" in printed) == (0, True, True)
