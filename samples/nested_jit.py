"""A function that calls a jit_compile=True function. The call is inlined, so the output shapes are known."""

from show import convert_and_show, workspace  # isort: skip

import tensorflow as tf

scale = tf.Variable([2.0, 3.0])


@tf.function(jit_compile=True)
def inner(x, y):
    return x * scale + y, tf.square(x)


@tf.function(input_signature=[tf.TensorSpec([None, 2], name="x"), tf.TensorSpec([None, 2], name="y")])
def outer(x, y):
    result, squared = inner(x, y)
    return {"result": tf.tanh(result), "squared": squared}


function = outer.get_concrete_function()
convert_and_show(function.graph.as_graph_def(), function, workspace("nested_jit"))
