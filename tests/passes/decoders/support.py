"""Small decoders whose number of steps depends on their input."""

import re

import numpy as np
import tensorflow as tf

from tests.support import assert_close, graph_def_of, weights

WORDS, WIDTH = 7, 8


def embed(tokens):
    return tf.gather(weights(WORDS, WIDTH) * 2, tokens)


def dense(x, seed, width=WIDTH):
    return tf.tensordot(x, weights(x.shape[-1], width, seed=seed), 1)


def pick(state):
    return tf.argmax(dense(state, 9, WORDS), -1, output_type="int32")


def is_end(token):
    return tf.equal(token % 4, 2)


def advance(state, token):
    return tf.tanh(dense(state, 1) + embed(token))


def split_heads(x):
    return tf.transpose(tf.reshape(x, [tf.shape(x)[0], -1, 2, WIDTH // 2]), [0, 2, 1, 3])


def attend(query, keys, values, bias=0.0):
    scores = tf.matmul(split_heads(query), split_heads(keys), transpose_b=True) + bias
    mixed = tf.transpose(tf.matmul(tf.nn.softmax(scores), split_heads(values)), [0, 2, 1, 3])
    return tf.reshape(mixed, [tf.shape(query)[0], -1, WIDTH])


def transformer(tokens, context):
    """Return the state at each position, from causal self-attention over all the tokens."""
    length = tf.shape(tokens)[1]
    x = embed(tokens) + tf.constant(weights(64, WIDTH))[:length] + context[:, None]
    future = 1 - tf.linalg.band_part(tf.ones([length, length]), -1, 0)
    return tf.tanh(x + attend(dense(x, 2), dense(x, 3), dense(x, 4), future * -1e9))


def padded(x, length, axis=1):
    pads = [[0, length - tf.shape(x)[at] if at == axis else 0] for at in range(x.shape.rank)]
    return tf.pad(x, pads, constant_values=-1)


def while_loop(cond, body, *carried, **options):
    """Loop with no promise about the sizes of what is carried, but for the last axis of floats."""

    def invariant(each):
        if isinstance(each, tf.TensorArray):
            return tf.TensorShape(None)
        each = tf.convert_to_tensor(each)
        kept = 1 if each.dtype.is_floating else 0
        return tf.TensorShape([None] * (each.shape.rank - kept) + list(each.shape[each.shape.rank - kept :]))

    return tf.while_loop(cond, body, carried, tuple(map(invariant, carried)), **options)


def built(bench, function, dialect="v2", options=None, **specs):
    """Convert to an engine. The outputs are named, since a loop leaves others that nothing reads."""
    outputs = [node.name for node in graph_def_of(function, **specs).node if re.fullmatch(r"y\d", node.name)]
    return bench.built(function, dialect, {"output": outputs} | (options or {}), **specs)


def assert_decodes_alike(result, function, shapes=((1, WIDTH),), count=12):
    """Compare with TensorFlow on many inputs. They must lead to several answers, or the test would show little."""
    function = tf.function(function, autograph=False)
    random, answers = np.random.default_rng(0), set()
    for shape in shapes:
        for _ in range(count):
            x = (random.standard_normal(shape) * 2).astype("float32")
            want = [np.asarray(each) for each in tf.nest.flatten(function(tf.constant(x)))]
            assert_close(result.run({"x": x})[: len(want)], want, 1e-4)
            answers.add(want[0].tobytes())
    assert len(answers) > 2
