"""TFLite's ops of one step, against the interpreter. The sweep's rows reach most, and hand-built files the rest."""

import functools
import re

import numpy as np
import pytest
import tensorflow as tf

from trtprep import TrtprepError
from trtprep.sources.tflite.flatbuffer import schema
from trtprep.sources.tflite.ops import arithmetic, control, layers, recurrent, resize, shapes, suppression

from tests.sources.tflite.support import (
    Builder,
    assert_as_interpreter,
    converter_of,
    exported,
    one_op,
    onnx_ops,
    ops_in,
    table,
    tflite_of,
)
from tests.support import TESTS, spec, weights
from tests.sweep.judge import with_trtprep
from tests.sweep.table import CASES
from tests.sweep.tflite import judge_file

IMAGE, VOLUME, ROWS = spec(2, 7, 9, 4), spec(1, 4, 5, 6, 2), spec(3, 4)
SAME, VALID = schema.Padding.SAME, schema.Padding.VALID


def int32(*numbers):
    return np.array(numbers, "int32")


def assert_op(folder, name, inputs, options=None, outputs=("float32",), **flags):
    """Compare a hand-built op with the interpreter, and return its ONNX ops."""
    fed = [each for each in inputs if isinstance(each, tf.TensorSpec)]
    arrays = [(8 * weights(*each.shape, seed=at)).astype(each.dtype.name) for at, each in enumerate(fed)]
    return onnx_ops(assert_as_interpreter(one_op(name, inputs, options, outputs), folder, arrays, **flags))


def window(kind, **fields):
    return functools.partial(table, kind, **{"strideH": 2, "strideW": 1, **fields})


def pool(padding):
    return window("Pool2DOptions", filterHeight=3, filterWidth=2, padding=padding)


# The inputs of each op that can have a fused activation, and what makes its options.
FUSED = {
    "ADD": ([ROWS, ROWS], functools.partial(table, "AddOptions")),
    "SUB": ([ROWS, weights(4)], functools.partial(table, "SubOptions")),
    "MUL": ([weights(3, 1), ROWS], functools.partial(table, "MulOptions")),
    "DIV": ([ROWS, ROWS], functools.partial(table, "DivOptions")),
    "FULLY_CONNECTED": ([IMAGE, weights(5, 12), None], functools.partial(table, "FullyConnectedOptions")),
    "CONV_2D": ([IMAGE, weights(6, 3, 2, 2), weights(6)], window("Conv2DOptions", dilationHFactor=2)),
    "DEPTHWISE_CONV_2D": ([IMAGE, weights(1, 3, 2, 8), weights(8)], window("DepthwiseConv2DOptions")),
    "TRANSPOSE_CONV": ([int32(2, 13, 9, 3), weights(3, 3, 2, 4), IMAGE, weights(3)], window("TransposeConvOptions")),
    "CONV_3D": ([VOLUME, weights(2, 3, 2, 2, 3), weights(3)], window("Conv3DOptions", strideD=2)),
    "CONV_3D_TRANSPOSE": (
        [int32(1, 8, 10, 6, 3), weights(2, 3, 2, 3, 2), VOLUME, weights(3)],
        window("Conv3DOptions", strideD=2),
    ),
    "AVERAGE_POOL_2D": ([IMAGE], pool(SAME)),
    "MAX_POOL_2D": ([IMAGE], pool(VALID)),
    "L2_POOL_2D": ([IMAGE], pool(SAME)),
}


@pytest.mark.parametrize(
    ("name", "activation"),
    [*((name, "RELU_N1_TO_1") for name in FUSED), *(("CONV_2D", each) for each in ("RELU", "RELU6", "TANH"))],
)
def test_fused_activations(name, activation, tmp_path):
    inputs, options = FUSED[name]
    fused = getattr(schema.ActivationFunctionType, activation)
    assert_op(tmp_path, name, inputs, options(fusedActivationFunction=fused))


SINGLES = {
    "L2_NORMALIZATION": ([IMAGE], table("L2NormOptions")),
    "SOFTMAX": ([ROWS], table("SoftmaxOptions", beta=0.3)),
    "RELU_0_TO_1": ([ROWS],),
    "RELU_N1_TO_1": ([ROWS],),
    "FAKE_QUANT": ([ROWS], table("FakeQuantOptions", min=-2.0, max=3.0, numBits=4)),
    "EMBEDDING_LOOKUP": ([int32(2, 0, 2), ROWS],),
    "DYNAMIC_UPDATE_SLICE": ([ROWS, spec(2, 1), spec(2, dtype="int32")],),
    "RESHAPE": ([ROWS], table("ReshapeOptions", newShape=[2, -1])),
    "ZEROS_LIKE": ([ROWS],),
    "SQUEEZE": ([spec(1, 3, 1)], table("SqueezeOptions")),
    "EXPAND_DIMS": ([ROWS, int32(-1)],),
    "MEAN": ([IMAGE, int32(1, -3, 2)], table("ReducerOptions")),
    "DIV": ([spec(3, 4, dtype="int32"), int32(2, -2, 3, -3)], table("DivOptions"), ["int32"]),
    "STRIDED_SLICE": ([ROWS, int32(1, 1), int32(1, 2), int32(1, 1)], table("StridedSliceOptions", offset=True)),
    "MATRIX_DIAG": ([ROWS],),
    "MATRIX_SET_DIAG": ([ROWS, spec(3)],),
    "ATAN2": ([ROWS, ROWS],),
    **dict.fromkeys(("COS", "HARD_SWISH", "SIGN", "TANH"), ([ROWS],)),
    "BITCAST": ([spec(3, dtype="int8")], None, ["uint8"]),
    "CUMSUM": ([ROWS, np.array(1, "int32")], table("CumsumOptions", exclusive=True, reverse=True)),
    "REDUCE_ANY": ([spec(3, 4, dtype="bool"), int32(1)], table("ReducerOptions", keepDims=True), ["bool"]),
    "RESIZE_NEAREST_NEIGHBOR": ([IMAGE, int32(10, 4)], table("ResizeNearestNeighborOptions", alignCorners=True)),
    "SPLIT": ([int32(-1), ROWS], table("SplitOptions", numSplits=2), ["float32"] * 2),
    "SPLIT_V": ([ROWS, int32(-1, 1), int32(0)], table("SplitVOptions", numSplits=2), ["float32"] * 2),
    "PRELU": ([ROWS, ROWS],),
    "ARG_MAX": ([ROWS, np.array([-1], "int32")], table("ArgMaxOptions", outputType=schema.TensorType.INT64), ["int64"]),
    "BATCH_MATMUL": ([spec(2, 4, dtype="int8"), spec(4, 3, dtype="int8")], table("BatchMatMulOptions"), ["int32"]),
    "TOPK_V2": ([ROWS, np.array(2, "int16")], None, ["float32", "int32"]),
}


@pytest.mark.parametrize("name", SINGLES)
def test_hand_built_op(name, tmp_path):
    assert_op(tmp_path, name, *SINGLES[name])


@pytest.mark.parametrize(
    ("name", "inputs", "options", "ops"),
    [
        ("PRELU", [IMAGE, weights(1, 1, 4)], None, ["PRelu"]),
        ("PRELU", [ROWS, weights(4)], None, ["PRelu"]),
        ("HARD_SWISH", [IMAGE], None, ["HardSigmoid", "Mul"]),
        ("RELU6", [IMAGE], None, ["Clip"]),
        ("GELU", [IMAGE], table("GeluOptions"), ["Gelu"]),
        ("GELU", [IMAGE], table("GeluOptions", approximate=True), ["Gelu"]),
        (
            "DEPTHWISE_CONV_2D",
            [IMAGE, weights(1, 3, 3, 4), weights(4)],
            window("DepthwiseConv2DOptions", dilationHFactor=2, dilationWFactor=3)(),
            ["Conv", "Transpose"],
        ),
    ],
)
def test_few_onnx_ops(name, inputs, options, ops, tmp_path):
    assert sorted(assert_op(tmp_path, name, inputs, options, until="build")) == ops


TESTED_APART = """COMPLEX_ABS DENSIFY GELU NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 RANK RELU6 SEGMENT_SUM UNIQUE
    WHERE"""
RARE_TYPES = re.compile(r"(float16|float64|int8|int16)\[")  # for which the converter has few builtin ops
# The sweep's last case of each of these ops, in a usual type, goes through TFLite's converter.
SWEPT = """AddN ArgMin BitwiseXor Bucketize Cast Ceil DepthToSpace Elu FakeQuantWithMinMaxArgs Floor IsNan LRN
    LeakyRelu LogSoftmax MatrixBandPart Min MirrorPad OneHot PadV2 ReverseSequence RightShift SpaceToDepth
    SparseToDense TanhGrad UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentProd UnsortedSegmentSum
    image.adjust_gamma image.flip_up_down image.per_image_standardization image.resize
    image.resize_with_crop_or_pad math.is_strictly_increasing math.logical_xor math.reduce_logsumexp nn.pool
    nn.silu nn.weighted_cross_entropy_with_logits signal.dct tf.custom_gradient
    tf.experimental.numpy.take_along_axis tf.gather_nd"""


def test_every_rule_agrees_with_the_interpreter(tmp_path):
    """The recurrent ops, the loops and the custom ops have test files of their own."""
    last_cases = {case.op: case for case in CASES if not case.refused and not RARE_TYPES.search(str(case))}
    convert = functools.partial(with_trtprep, until="export")
    verdicts = {name: judge_file(last_cases[name], convert, tmp_path / f"{name}_.tflite") for name in SWEPT.split()}
    assert {name: verdict for name, verdict in verdicts.items() if verdict.word not in ("correct", "invalid")} == {}
    reached = {*FUSED, *SINGLES, *TESTED_APART.split(), *(op for verdict in verdicts.values() for op in verdict.ops)}
    if not tf.__version__.startswith("2.15."):  # whose converter writes other ops
        unreached = {*arithmetic.RULES, *shapes.RULES, *layers.RULES, *suppression.RULES} - reached
        assert not unreached, f"nothing reaches {sorted(unreached)}"


def test_rank_and_unique_and_sorted_segments(tmp_path):
    model = Builder()
    x = model.input([6], "int32")
    _, places = model.op(
        "UNIQUE",
        [x],
        [model.tensor([None], "int32"), model.tensor([6], "int32")],
        table("UniqueOptions", idxOutType=schema.TensorType.INT32),
    )
    (rank,) = model.op("RANK", [x], [model.tensor([], "int32")])
    (sums,) = model.op("SEGMENT_SUM", [places, int32(0, 0, 1, 1, 2, 3)], [model.tensor([4], "int32")])
    model.output(*model.op("ADD", [sums, rank], [model.tensor([4], "int32")], table("AddOptions")))
    assert_as_interpreter(model.content(), tmp_path, [int32(5, 3, 5, 9, 3, 1)])


def test_sparse_weights(tmp_path):
    kernel = weights(8, 4) * np.eye(8, 4, dtype="float32")
    converter = converter_of(lambda x: x @ kernel, spec(3, 8))
    converter.optimizations = [tf.lite.Optimize.EXPERIMENTAL_SPARSITY]
    content = converter.convert()
    assert "DENSIFY" in ops_in(content)
    assert_as_interpreter(content, tmp_path, [weights(3, 8)])


def test_spectrum_and_mask(tmp_path):
    def function(x):
        magnitudes = tf.abs(tf.signal.rfft(x))
        return tf.reduce_sum(tf.gather_nd(magnitudes, tf.where(magnitudes > 1)))

    content = tflite_of(function, spec(3, 8))
    assert {"COMPLEX_ABS", "WHERE"} <= set(ops_in(content))
    assert_as_interpreter(content, tmp_path, [weights(3, 8)], target="trt10")


def test_floor_division_of_floats_is_exact(tmp_path):
    content = one_op("FLOOR_DIV", [spec(5), np.array(0.1, "float32")])
    assert_as_interpreter(content, tmp_path, [np.array([1, -1, 0.5, 0.25, 0], "float32")])


def test_softplus_stays_finite(tmp_path):
    content = tflite_of(lambda x: tf.nn.softplus(x), spec(5))
    assert set(ops_in(content)) == {"EXP", "ADD", "LOG"}
    assert_as_interpreter(content, tmp_path, [np.array([-200, -1, 2, 80, 200], "float32")])


@pytest.mark.parametrize(("overlap", "sigma"), [(0.5, None), (0, None), (0.5, 0), (0.6, 0.5), (1, 0.5)])
def test_suppression_takes_an_overlap_at_the_threshold(overlap, sigma, tmp_path):
    boxes = np.array([[0, 0, 2, 2], [0, 0, 2, 1], [2, 2, 0, 0.2], [1, 1, 3, 3], [5, 5, 6, 6], [7, 7, 8, 8]], "float32")
    scores = np.array([0.9, 0.8, 0.7, 0.6, 0.3, 0.05], "float32")
    inputs = [spec(6, 4), spec(6), np.array(7, "int32"), np.array(overlap, "float32"), np.array(0.1, "float32")]
    if sigma is None:
        content = one_op("NON_MAX_SUPPRESSION_V4", inputs, outputs=["int32"] * 2)
    else:
        content = one_op(
            "NON_MAX_SUPPRESSION_V5", [*inputs, np.array(sigma, "float32")], None, ["int32", "float32", "int32"]
        )
    assert_as_interpreter(content, tmp_path, [boxes, scores], until="build")


def test_form_without_a_rule_is_refused_by_name(tmp_path):
    options = table("ResizeNearestNeighborOptions", alignCorners=True, halfPixelCenters=True)
    with pytest.raises(TrtprepError, match="RESIZE_NEAREST_NEIGHBOR with both aligned corners"):
        exported(one_op("RESIZE_NEAREST_NEIGHBOR", [IMAGE, int32(3, 3)], options), tmp_path)


def test_page_lists_every_builtin_op():
    _, _, rest = (TESTS.parent / "docs" / "tflite-ops.md").read_text().partition("## Supported ops")
    listed = re.findall(r"`(\w+)`", rest.partition("Fused activations")[0])
    modules = arithmetic, control, layers, recurrent, resize, shapes, suppression
    assert sorted(listed) == sorted(name for module in modules for name in module.RULES)


def test_tensor_named_like_a_node_of_another_op(tmp_path):
    model = Builder()
    rows = model.op("RESHAPE", [model.input([3, 4]), int32(2, 6)], [model.tensor([2, 6], name="dot/Reshape")])
    model.output(*model.op("RESHAPE", [*rows, int32(12)], [model.tensor([12], name="dot")]))
    assert_as_interpreter(model.content(), tmp_path, [weights(3, 4)])


def test_activation_with_a_scale_for_each_channel(tmp_path):
    model = Builder()
    steps = table("QuantizationParameters", scale=[0.1, 0.02, 0.003, 1], zeroPoint=[0, 5, -9, 0], quantizedDimension=1)
    integers = model.op("QUANTIZE", [model.input([3, 4])], [model.tensor([3, 4], "int8", quantization=steps)])
    model.output(*model.op("DEQUANTIZE", integers, [model.tensor([3, 4])]))
    assert_as_interpreter(model.content(), tmp_path, [weights(3, 4)])
