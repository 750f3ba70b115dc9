"""TFLite's fused recurrent ops, over several calls."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tf_keras import layers

from trtprep import TrtprepError
from trtprep.sources.tflite.flatbuffer import schema

from tests.sources.tflite.support import (
    State,
    assert_as_interpreter,
    assert_streams,
    exported,
    one_op,
    onnx_ops,
    ops_in,
    table,
)
from tests.support import spec, weights

BATCH, WIDTH, UNITS = 2, 4, 3
TANH, RELU = schema.ActivationFunctionType.TANH, schema.ActivationFunctionType.RELU


def converted(layer, *shape):
    tf_keras.utils.set_random_seed(0)
    x = layers.Input(batch_shape=shape)
    return tf.lite.TFLiteConverter.from_keras_model(tf_keras.Model(x, layer(x))).convert()


@pytest.mark.parametrize(
    ("layer", "count"),
    [
        (lambda: layers.LSTM(UNITS, return_sequences=True, time_major=True), 1),
        (lambda: layers.Bidirectional(layers.LSTM(UNITS, return_sequences=True)), 2),  # one of them goes backwards
    ],
)
def test_short_keras_lstm_becomes_onnx_lstm(layer, count, tmp_path):
    """The converter clips the memory at 10, which ten steps from zeros can't pass."""
    content = converted(layer(), 9, 10, WIDTH)
    assert ops_in(content)["UNIDIRECTIONAL_SEQUENCE_LSTM"] == count
    ops = onnx_ops(assert_as_interpreter(content, tmp_path, [weights(9, 10, WIDTH)]))
    assert (ops["LSTM"], ops["Loop"]) == (count, 0)


def test_stateful_keras_lstm_streams(tmp_path):
    content = converted(layers.LSTM(UNITS, stateful=True), BATCH, 5, WIDTH)
    assert_streams(content, tmp_path, *sequences(BATCH, 5, WIDTH))


def sequences(*shape):
    return [3 * weights(*shape, seed=seed) for seed in range(3)]


def lstm_weights(has_input_gate=True, has_peepholes=False, projected=None, seed=0):
    """Return the 17 inputs for one direction."""

    def for_gates(count, *shape):
        arrays = [weights(*shape, seed=100 * seed + 10 * count + gate) for gate in range(count)]
        return arrays if has_input_gate else [None, *arrays[1:]]

    peepholes = for_gates(3, UNITS) if has_peepholes else [None] * 3
    projection = [weights(projected, UNITS), weights(projected)] if projected else [None] * 2
    kernels = [*for_gates(4, UNITS, WIDTH), *for_gates(4, UNITS, projected or UNITS)]
    return [*kernels, *peepholes, *for_gates(4, UNITS), *projection]


def sequence_lstm(steps, parts, batch=BATCH, **options):
    inputs = [spec(batch, steps, WIDTH), *parts, *[State(batch or 1, UNITS)] * 2]
    options = table("UnidirectionalSequenceLSTMOptions", fusedActivationFunction=TANH, **options)
    return one_op("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, options)


@pytest.mark.parametrize(("clip", "count"), [(0, 1), (12, 1), (11, 0)])
def test_clip_that_can_bind_keeps_the_loop(clip, count, tmp_path):
    parts = lstm_weights()
    parts[11:14] = [np.full(UNITS, 30, "float32")] * 3  # the memory grows by 1 at each step
    content = sequence_lstm(12, parts, cellClip=clip)
    assert onnx_ops(assert_as_interpreter(content, tmp_path, [weights(BATCH, 12, WIDTH)]))["LSTM"] == count


@pytest.mark.parametrize(("clip", "count"), [(0, 1), (10, 0)])
def test_streamed_lstm_is_one_op_only_without_a_clip(clip, count, tmp_path):
    content = sequence_lstm(9, lstm_weights(), cellClip=clip)
    assert onnx_ops(assert_streams(content, tmp_path, *sequences(BATCH, 9, WIDTH)))["LSTM"] == count


@pytest.mark.parametrize("has_input_gate", [True, False])
@pytest.mark.parametrize("is_normalised", [True, False])
@pytest.mark.parametrize(
    ("name", "kind", "shape"),
    [
        ("LSTM", "LSTMOptions", (BATCH, WIDTH)),
        ("UNIDIRECTIONAL_SEQUENCE_LSTM", "UnidirectionalSequenceLSTMOptions", (BATCH, 9, WIDTH)),
    ],
)
def test_lstm_with_peepholes_projection_and_clips(name, kind, shape, is_normalised, has_input_gate, tmp_path):
    inputs = [spec(*shape), *lstm_weights(has_input_gate, True, 5), State(BATCH, 5), State(BATCH, UNITS)]
    if is_normalised:
        inputs += [weights(UNITS, seed=gate) if gate or has_input_gate else None for gate in range(4)]
    options = table(kind, fusedActivationFunction=TANH if has_input_gate else RELU, cellClip=0.4, projClip=0.5)
    assert_streams(one_op(name, inputs, options), tmp_path, *sequences(*shape))


def simple_weights(seed=0):
    return [*(weights(UNITS, *rest, seed=seed) for rest in ([WIDTH], [UNITS], [])), State(BATCH, UNITS)]


# With merged outputs and the batch first, TFLite's LSTM kernel reads the states of later rows from the wrong place.
@pytest.mark.parametrize(("is_time_major", "is_merged"), [(True, True), (False, False)])
@pytest.mark.parametrize("kind", ["LSTM", "RNN"])
def test_bidirectional_ops(kind, is_time_major, is_merged, tmp_path):
    shape = (9, BATCH, WIDTH) if is_time_major else (BATCH, 9, WIDTH)
    if kind == "LSTM":
        others = [*lstm_weights(), *lstm_weights(seed=1), *[State(BATCH, UNITS)] * 4, *[None] * 9]
    else:
        others = [*simple_weights(), *simple_weights(1), *[None] * 3]
    options = table(
        f"BidirectionalSequence{kind}Options",
        fusedActivationFunction=TANH,
        timeMajor=is_time_major,
        mergeOutputs=is_merged,
    )
    outputs = ["float32"] * (1 if is_merged else 2)
    content = one_op(f"BIDIRECTIONAL_SEQUENCE_{kind}", [spec(*shape), *others], options, outputs)
    assert_streams(content, tmp_path, *sequences(*shape))


@pytest.mark.parametrize(
    ("name", "options", "shape"),
    [
        ("RNN", table("RNNOptions", fusedActivationFunction=RELU), (BATCH, WIDTH)),
        ("UNIDIRECTIONAL_SEQUENCE_RNN", table("SequenceRNNOptions", fusedActivationFunction=TANH), (BATCH, 9, WIDTH)),
        ("UNIDIRECTIONAL_SEQUENCE_RNN", table("SequenceRNNOptions", timeMajor=True), (3, BATCH, WIDTH)),
    ],
)
def test_simple_cells(name, options, shape, tmp_path):
    assert_streams(one_op(name, [spec(*shape), *simple_weights()], options), tmp_path, *sequences(*shape))


@pytest.mark.parametrize(("rank", "memory"), [(1, 1), (2, 3)])
def test_svdf(rank, memory, tmp_path):
    filters = rank * UNITS
    parts = [weights(filters, WIDTH), weights(filters, memory), weights(UNITS), State(BATCH, filters * memory)]
    options = table("SVDFOptions", rank=rank, fusedActivationFunction=RELU)
    assert_streams(one_op("SVDF", [spec(BATCH, WIDTH), *parts], options), tmp_path, *sequences(BATCH, WIDTH) * 2)


def test_auxiliary_input_is_refused_by_name(tmp_path):
    auxiliary = [spec(BATCH, 5, WIDTH), weights(UNITS, WIDTH), weights(UNITS, WIDTH)]
    inputs = [spec(BATCH, 5, WIDTH), *simple_weights(), *simple_weights(1), *auxiliary]
    content = one_op("BIDIRECTIONAL_SEQUENCE_RNN", inputs, table("BidirectionalSequenceRNNOptions", mergeOutputs=True))
    with pytest.raises(TrtprepError, match="BIDIRECTIONAL_SEQUENCE_RNN with an auxiliary input"):
        exported(content, tmp_path)


def test_lstm_whose_file_claims_an_open_batch(tmp_path):
    """Older converters leave the input's batch open, and make states for a batch of 1."""
    content = sequence_lstm(9, lstm_weights(), batch=None)
    assert onnx_ops(assert_as_interpreter(content, tmp_path, [weights(1, 9, WIDTH)]))["LSTM"] == 1
