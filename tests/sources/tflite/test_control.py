"""TFLite's loops, branches, calls and resource variables."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from trtprep import TrtprepError
from trtprep.sources.tflite.flatbuffer import schema

from tests.sources.tflite.support import (
    Builder,
    assert_as_interpreter,
    assert_streams,
    exported,
    onnx_ops,
    ops_in,
    run_onnx,
    table,
    tflite_of,
)
from tests.support import assert_close, spec, weights

X = weights(2, 4)
COUNT = spec(dtype="int32")


def test_nested_loops_with_a_branch_inside(tmp_path):
    def function(x, count):
        def inner(j, y):
            return j + 1, tf.cond(j % 2 == 0, lambda: tf.tanh(y @ weights(4, 4)), lambda: y + x)

        def outer(i, y):
            return i + 1, tf.while_loop(lambda j, _: j <= i, inner, [0, y])[1]

        return tf.while_loop(lambda i, _: i < count, outer, [0, x])[1]

    content = tflite_of(function, spec(2, 4), COUNT)
    assert (ops_in(content)["WHILE"], ops_in(content)["IF"]) == (2, 1)
    assert_as_interpreter(content, tmp_path, *({"x": X, "count": np.int32(count)} for count in (0, 1, 4)))


def test_tensor_that_grows_in_a_loop(tmp_path):
    def function(x):
        def step(i, rows):
            return i + 1, tf.concat([rows, tf.tanh(rows[-1:] @ weights(4, 4))], 0)

        return tf.while_loop(lambda i, _: i < 11, step, [0, x], [tf.TensorShape([]), tf.TensorShape([None, 4])])[1]

    assert_as_interpreter(tflite_of(function, spec(2, 4)), tmp_path, {"x": X})


def test_branch_on_the_data(tmp_path):
    def function(x):
        return tf.cond(tf.reduce_sum(x) > 0, lambda: (x @ weights(4, 4), x), lambda: (tf.exp(x), tf.ones_like(x)))

    content = tflite_of(function, spec(2, 4))
    assert "IF" in ops_in(content)
    assert_as_interpreter(content, tmp_path, {"x": X}, {"x": -X})


@pytest.mark.parametrize("kind", ["GRU", "LSTM"])
def test_loop_over_flex_lists_becomes_one_op(kind, tmp_path):
    tf_keras.utils.set_random_seed(0)
    layer = getattr(tf_keras.layers, kind)(3, return_sequences=True)
    layer.build((None, None, 4))
    content = tflite_of(lambda x: layer(x), spec(None, None, 4), flex=True, owner=layer)
    assert "FlexTensorListReserve" in ops_in(content)
    path = exported(content, tmp_path, input="x=1..3x1..12x4")
    assert (onnx_ops(path)[kind], onnx_ops(path)["Loop"]) == (1, 0)
    for x in weights(3, 12, 4), weights(1, 2, 4):
        assert_close(run_onnx(path, [x]), [layer(x)])


@pytest.mark.parametrize(("steps", "gives_all"), [(12, True), (12, False), (None, True)])
def test_loop_whose_lists_are_written_out_becomes_one_gru(steps, gives_all, tmp_path):
    tf_keras.utils.set_random_seed(0)
    layer = tf_keras.layers.GRU(3, return_sequences=gives_all)
    layer.build((2, steps, 4))
    content = tflite_of(lambda x: layer(x), spec(2, steps, 4), owner=layer)
    assert "WHILE" in ops_in(content)
    path = assert_as_interpreter(content, tmp_path, [weights(2, 12, 4)], input=[] if steps else "x=2x1..12x4")
    assert (onnx_ops(path)["GRU"], onnx_ops(path)["Loop"]) == (1, 0)


def test_list_that_is_filled_backwards_and_in_part(tmp_path):
    def function(x, count):
        def step(i, y, rows):
            return i + 1, tf.tanh(y + x), rows.write(11 - i, y)

        start = [0, x, tf.TensorArray("float32", 12, element_shape=[2, 4])]
        return tf.while_loop(lambda i, *_: i < count, step, start)[2].stack()

    samples = ({"x": X, "count": np.int32(count)} for count in (0, 5, 12))
    assert_as_interpreter(tflite_of(function, spec(2, 4), COUNT), tmp_path, *samples)


def ring_buffer(state, x):
    rows = tf.concat([state, x], 0)
    state.assign(rows[2:])
    return tf.reduce_sum(rows * weights(4, 4), 0)


def written_twice(state, x):
    state.assign_add(x)
    first = tf.tanh(state)
    state.assign(state * 0.5)
    return first + state


def written_in_a_branch(state, x):
    y = tf.cond(tf.reduce_sum(x) > 0, lambda: state.assign_add(x) * 2, lambda: x - state)
    return y + state


def written_in_a_loop(state, x):
    def step(i, y):
        state.assign(tf.tanh(state + y))
        return i + 1, y * state

    return tf.while_loop(lambda i, _: i < 10, step, [0, x])[1] + state


def written_in_a_branch_in_a_loop(state, x):
    def step(i, y):
        return i + 1, tf.cond(i % 3 == 0, lambda: y - state, lambda: y + state.assign(tf.tanh(state + x)))

    return tf.while_loop(lambda i, _: (i < 10) & (tf.reduce_sum(state) < 100), step, [0, x])[1]


def written_in_a_loop_that_gives_nothing(state, x):
    before = x * state
    tf.while_loop(lambda i: i < 10, lambda i: (state.assign(tf.tanh(state + x)), [i + 1])[1], [0])
    return before


@pytest.mark.parametrize(
    "function",
    [
        ring_buffer,
        written_twice,
        written_in_a_branch,
        written_in_a_loop,
        written_in_a_branch_in_a_loop,
        written_in_a_loop_that_gives_nothing,
    ],
)
def test_variables_stream(function, tmp_path):
    state = tf.Variable(weights(2, 4, seed=1))
    content = tflite_of(lambda x: function(state, x), spec(2, 4), owner=state)
    assert {"CALL_ONCE", "VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE"} <= set(ops_in(content))
    assert_streams(content, tmp_path, X, -X, 2 * X, -X)


def test_variable_around_a_flex_op_is_right_and_unverified(tmp_path):
    first = weights(2, 4, seed=1)
    state = tf.Variable(first)
    content = tflite_of(lambda x: state.assign(tf.math.erf(state + x)) * 2, spec(2, 4), owner=state, flex=True)
    path = exported(content, tmp_path, state="io")
    after = tf.math.erf(first + X)
    assert_close(run_onnx(path, [X, first]), [2 * after, after])
    assert "can't share its variables" in (path.parent / "report.json").read_text()


def test_variable_starts_from_its_first_value_without_state_io(tmp_path):
    state = tf.Variable(weights(2, 4, seed=1))
    assert_as_interpreter(tflite_of(lambda x: ring_buffer(state, x), spec(2, 4), owner=state), tmp_path, {"x": X})


def test_variable_that_changes_its_shape_is_refused(tmp_path):
    state = tf.Variable(X, shape=[None, 4])
    content = tflite_of(lambda x: state.assign(tf.concat([state, x], 0)) * 2, spec(2, 4), owner=state)
    with pytest.raises(TrtprepError, match="changes the shape of the variable"):
        exported(content, tmp_path)


@pytest.mark.skipif(not hasattr(schema, "StableHLOCompositeOptionsT"), reason="this TensorFlow has no composites")
def test_composite_is_its_decomposition(tmp_path):
    model = Builder()
    options = table("StableHLOCompositeOptions", name="scaled", decompositionSubgraphIndex=1, compositeAttributes=[0])
    model.output(*model.op("STABLEHLO_COMPOSITE", [model.input([2, 4]), weights(4)], [model.tensor([2, 4])], options))
    model.new_graph()
    model.output(*model.op("MUL", [model.input([2, 4]), model.input([4])], [model.tensor([2, 4])], table("MulOptions")))
    assert_as_interpreter(model.content(), tmp_path, [X])
