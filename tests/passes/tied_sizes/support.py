"""A decoder step with a cache, small enough to convert in a second."""

import numpy as np
import tensorflow as tf

from tests.support import assert_close, spec, weights

STEP_INPUTS = {"ids": spec(None, None, dtype="int32"), "mask": spec(None, None), "cache": spec(2, None, None, 4)}
NAMED = ["ids=[batch,new]", "cache=[2,batch,past,4]"]
POSITIONS = 24


def step(ids, mask, cache):
    """The cache has its batch on axis 1, and the mask covers the cache and the new tokens."""
    batch, count, past = tf.shape(ids)[0], tf.shape(ids)[1], tf.shape(cache)[2]
    x = tf.gather(weights(20, 4), ids) + tf.gather(weights(POSITIONS, 4), tf.range(past, past + count))
    new = tf.reshape(tf.reshape(x, [-1, 4]) @ weights(4, 8), [batch, count, 2, 4])
    present = tf.concat([cache, tf.transpose(new, [2, 0, 1, 3])], 2)
    scores = tf.matmul(x, present[0], transpose_b=True) + (1 - mask[:, None]) * -1e4
    return tf.nn.softmax(scores) @ present[1], present


def step_feeds(batch, past, new):
    random = np.random.default_rng([batch, past, new])
    return {
        "ids": random.integers(0, 20, (batch, new), "int32"),
        "mask": np.ones((batch, past + new), "float32"),
        "cache": random.standard_normal((2, batch, past, 4), "float32"),
    }


def assert_step_matches(result, batch, past, new):
    feeds = step_feeds(batch, past, new)
    assert_close(result.run(feeds), list(step(**feeds)))


def symbols(result):
    """Return each input's and output's dimensions in the ONNX file, as text such as "batch,past+1"."""
    graph = result.onnx.graph
    dimensions = {each.name: each.type.tensor_type.shape.dim for each in (*graph.input, *graph.output)}
    return {
        name: ",".join(str(size.dim_value) if size.HasField("dim_value") else size.dim_param or "?" for size in sizes)
        for name, sizes in dimensions.items()
    }
