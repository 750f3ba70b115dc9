import random

import numpy as np
import pytest
import tensorflow as tf

import trtprep

from support import batch_of, conv, graph_def_of, spec, weights

LOOP_OPS = {"While", "StatelessWhile", "Enter", "Merge", "Switch", "Loop", "Scan", "If"}


def mapped(body, dtype=tf.float32):
    return lambda *tensors: tf.map_fn(body, tensors if len(tensors) > 1 else tensors[0], fn_output_signature=dtype)


def test_resize_loop_becomes_a_cast_and_a_resize(bench, dialect):
    result = bench.rewritten(
        mapped(lambda image: tf.image.resize(image, [8, 8])), dialect, images=batch_of(None, None, 3, dtype="uint8")
    )
    assert result.ops == ["Cast", "ResizeBilinear"]
    assert result.outputs == {"y0": [-1, 8, 8, 3]}
    assert len(result.changed_by("batch_map_loops")) == 1
    result.assert_matches()


BODIES = {
    "standardise": tf.image.per_image_standardization,
    "resize and standardise": lambda x: tf.image.per_image_standardization(tf.image.resize(x, [5, 7])),
    "nearest": lambda x: tf.image.resize(x, [9, 5], "nearest"),
    "bicubic": lambda x: tf.image.resize(x, [9, 5], "bicubic"),
    "area": lambda x: tf.image.resize(x, [4, 3], "area"),
    "antialias": lambda x: tf.image.resize(x, [3, 4], antialias=True),
    "min-max scale": lambda x: (x - tf.reduce_min(x)) / (tf.reduce_max(x) - tf.reduce_min(x)),
    "by channel": lambda x: (x - tf.reduce_mean(x, [0, 1])) * [1.0, 2.0, 3.0],
    "example of lower rank than a constant": lambda x: tf.reduce_sum(x, [0, 1]) * weights(2, 4, 3),
    "flatten": lambda x: tf.reshape(x, [-1]),
    "transpose and tile": lambda x: tf.tile(tf.transpose(x, [2, 0, 1]), [2, 1, 1]),
    "slices": lambda x: x[1:, ::-2, tf.newaxis, ..., 0],
    "crop and pad": lambda x: tf.pad(tf.slice(x, [1, 2, 0], [3, -1, 2]), [[1, 0], [0, 2], [0, 0]]),
    "squeeze all": lambda x: tf.squeeze(x[:1]),
    "stack with a constant": lambda x: tf.stack([x, tf.ones([6, 8, 3])], 1),
    "split and concat": lambda x: tf.concat(tf.split(x, 3, -1)[::-1] + tf.unstack(x[..., None], axis=2), 0),
    "select": lambda x: tf.where(x > 0, x, tf.clip_by_value(x, -1, -0.5)),
    "softmax": lambda x: tf.nn.softmax(x) + tf.nn.softmax(x, 0),
    "argmax": lambda x: tf.cast(tf.argmax(x, 1), tf.float32),
    "matmul": lambda x: tf.matmul(x[0], weights(5, 3), transpose_b=True),
    "conv": lambda x: tf.nn.max_pool(conv(x[None]), 2, 2, "SAME")[0],
    "conv over frames": lambda x: conv(tf.stack([x, x * x])),
    "constant result": lambda x: tf.constant([1.0, 2.0]),
    "add_n": lambda x: tf.add_n([x, tf.ones([6, 8, 3]), x]),
    "nested": mapped(lambda row: row - tf.reduce_mean(row)),
    "asserts": lambda x: (tf.debugging.assert_less(x, 1e9), tf.debugging.check_numerics(x, "x") * 2)[1],
}


@pytest.mark.parametrize("name", BODIES)
def test_body_is_batched_and_builds(bench, dialect, name):
    function, specs = mapped(BODIES[name]), {"x": batch_of(6, 8, 3)}
    until = "build" if dialect == "v2" else "export"
    result = bench.convert(bench.frozen(function, dialect, **specs), until, function, specs, output="y0")
    assert not LOOP_OPS & set(result.ops)
    assert result.outputs["y0"][0] == -1
    result.assert_matches(batch_sizes=(1, 2, 6))


def test_shape_arithmetic_in_the_body_sees_one_example(bench, dialect):
    def halve(image):
        return tf.image.resize(image, tf.shape(image)[:2] // 2) / tf.cast(tf.size(image), tf.float32)

    result = bench.built(mapped(halve), dialect, {"input": "x=-1x8..16x8..16x3"}, x=batch_of(None, None, 3))
    assert not LOOP_OPS & set(result.ops)
    result.assert_matches()


def test_several_inputs_and_outputs_and_a_captured_value(bench, dialect):
    def model(x, gain):
        total = tf.reduce_sum(x, 0)
        return mapped(lambda pair: (pair[0] * pair[1] + total, tf.reduce_max(pair[0])), (tf.float32,) * 2)(x, gain)

    result = bench.built(model, dialect, x=batch_of(5), gain=batch_of())
    assert not LOOP_OPS & set(result.ops)
    result.assert_matches()


def test_uint8_round_trip_in_the_body_builds(bench, dialect):
    def body(image):
        return tf.cast(tf.cast(tf.image.flip_left_right(image), tf.float32) * 0.75, tf.uint8)

    result = bench.built(
        lambda x: tf.cast(mapped(body, tf.uint8)(x), tf.float32), dialect, x=batch_of(4, 6, 3, dtype="uint8")
    )
    result.assert_matches()


def test_fixed_batch(bench, dialect):
    result = bench.rewritten(mapped(tf.square), dialect, x=spec(100, 2))
    assert result.ops == ["Square"]
    result.assert_matches()


def test_names_and_node_order_do_not_matter(bench):
    function = mapped(lambda image: tf.image.per_image_standardization(tf.image.resize(image, [8, 8])))
    specs = {"x": batch_of(None, None, 3, dtype="uint8")}
    graph_def = graph_def_of(function, "v1", **specs)
    expected = bench.convert(bench.save(graph_def), "rewrite").ops
    nodes = list(graph_def.node)
    random.Random(1).shuffle(nodes)
    names = {node.name: node.name if node.name in ("x", "y0") else f"n{i}" for i, node in enumerate(nodes)}
    for node in nodes:
        node.name = names[node.name]
        node.attr.pop("_class", None)
        for position, text in enumerate(node.input):
            name = text.lstrip("^").partition(":")[0]
            node.input[position] = text.replace(name, names[name])
        if node.op == "Merge":
            node.input.reverse()
    shuffled = tf.compat.v1.GraphDef(node=nodes, versions=graph_def.versions)
    result = bench.convert(bench.save(shuffled), "rewrite", function, specs)
    assert result.ops == expected
    result.assert_matches()


def counted_loop(x, start=0, step=1, place=lambda i: i, count=lambda n: n):
    n = tf.shape(x)[0]
    rows = tf.TensorArray(tf.float32, n).unstack(x)

    def body(i, written):
        return i + step, written.write(place(i), rows.read(i) * 2)

    empty = tf.TensorArray(tf.float32, n, element_shape=x.shape[1:])
    return tf.while_loop(lambda i, _: i < count(n), body, [start, empty], name="map/while")[1].stack()


def test_hand_written_map_is_batched(bench, dialect):
    result = bench.rewritten(counted_loop, dialect, x=batch_of(3))
    assert result.ops == ["Mul"]
    result.assert_matches()


NOT_MAPS = {
    "scan": (lambda x: tf.scan(lambda total, row: total * 0.5 + row, x, name="map"), "carries"),
    "starts at 1": (lambda x: counted_loop(x, start=1), "carries"),
    "steps by 2": (lambda x: counted_loop(x, step=2), "carries"),
    "writes backwards": (lambda x: counted_loop(x, place=lambda i: tf.shape(x)[0] - 1 - i), "counter"),
    "stops early": (lambda x: counted_loop(x, count=lambda n: n - 1), "whole list"),
    "op with no rule": (mapped(lambda row: tf.linalg.diag(row)), "MatrixDiagV3"),
}


@pytest.mark.parametrize("name", NOT_MAPS)
def test_other_loops_keep_their_meaning_and_say_why(bench, dialect, name):
    function, reason = NOT_MAPS[name]
    result = bench.rewritten(function, dialect, {"output": "y0"}, x=batch_of(3))
    assert "While" in result.ops
    assert reason in result.notices
    feeds = {"x": np.arange(12, dtype="float32").reshape(4, 3)}
    np.testing.assert_allclose(result.run(feeds)[0], tf.function(function, autograph=False)(feeds["x"]), rtol=1e-6)


def test_export_names_the_op_that_blocked_batching(bench):
    with pytest.raises(trtprep.ConversionError, match="MatrixDiagV3"):
        bench.exported(mapped(lambda row: tf.linalg.diag(row)), x=batch_of(3))


STEPS = [
    lambda x, r: x * weights(*x.shape[r.randrange(3) :]),
    lambda x, r: x - tf.reduce_mean(x, r.sample([0, 1, -1], r.randint(1, 3)), keepdims=True),
    lambda x, r: x + tf.reduce_max(x),
    lambda x, r: tf.transpose(x, r.sample(range(3), 3)),
    lambda x, r: tf.reverse(x, [r.randrange(-3, 3)]),
    lambda x, r: tf.concat([x, tf.tanh(x)], r.randrange(-3, 3)),
    lambda x, r: tf.image.resize(x, [r.randint(2, 7), r.randint(2, 7)], r.choice(["bilinear", "nearest", "area"])),
    lambda x, r: tf.pad(x, [[r.randint(0, 1), r.randint(0, 2)] for _ in range(3)]),
    lambda x, r: x[:: r.choice([1, 2, -1]), ..., :2],
    lambda x, r: tf.reshape(x, [x.shape[2], -1, x.shape[0]]),
    lambda x, r: tf.expand_dims(tf.reduce_sum(x, r.randrange(-3, 3)), r.randrange(-3, 3)),
    lambda x, r: conv(x[None], r.randint(1, 4), stride=r.randint(1, 2))[0],
]


@pytest.mark.parametrize("seed", range(12))
def test_random_bodies_match_map_fn(bench, dialect, seed):
    def body(x):
        choices = random.Random(seed)
        for _ in range(6):
            x = choices.choice(STEPS)(x, choices)
        return x

    result = bench.exported(mapped(body), dialect, x=batch_of(4, 5, 3))
    assert not LOOP_OPS & set(result.ops)
    result.assert_matches(batch_sizes=(1, 3, 4))
