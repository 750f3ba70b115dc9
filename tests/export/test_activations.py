"""Activations that TensorFlow spells out become ONNX's own ops, and their look-alikes don't."""

import pytest
import tensorflow as tf

import trtprep

from tests.sources.tflite.support import onnx_ops, run_onnx
from tests.support import assert_close, spec, weights

relu, relu6 = tf.nn.relu, tf.nn.relu6


@pytest.mark.parametrize(
    ("function", "fused"),
    [
        (lambda x: relu(x) + weights(4) * relu(-x), {"PRelu"}),
        (lambda x: relu(x) - relu(-x) * weights(4), {"PRelu"}),
        (lambda x: relu(-x) * weights(4) - relu(x), set()),
        (lambda x: relu(x) + weights(2, 3, 4) * relu(-x), set()),  # ONNX's result can't be larger than x
        (lambda x: relu(x) + weights(4) * relu(-tf.tanh(x)), set()),
        (lambda x: relu(x) + tf.tanh(x), set()),
        (lambda x: relu6(x + 2) * (1 / 6), {"HardSigmoid"}),
        (lambda x: relu6(x + 3) * 0.1667, set()),
        (lambda x: relu6(x) * (1 / 6), set()),
        (lambda x: relu6(x + weights(4)) * (1 / 6), set()),
    ],
)
def test_fusion(function, fused, tmp_path):
    traced = tf.function(function, autograph=False).get_concrete_function(spec(3, 4))
    trtprep.convert(traced, tmp_path, until="export")
    assert {"PRelu", "HardSigmoid"} & set(onnx_ops(tmp_path / "model.onnx")) == fused
    x = 10 * weights(3, 4)
    assert_close(run_onnx(tmp_path / "model.onnx", [x]), [function(x)])
