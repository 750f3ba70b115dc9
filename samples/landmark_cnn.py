"""A TF1 landmark CNN that resizes uint8 images inside tf.map_fn. The loop becomes a cast and a resize."""

from show import convert_and_show, workspace  # isort: skip

import numpy as np
import tensorflow as tf

tf1 = tf.compat.v1
random = np.random.default_rng(0)


def weights(*shape):
    return random.normal(0, np.prod(shape[:-1]) ** -0.5, shape).astype("float32")


tf1.disable_control_flow_v2()
with tf.Graph().as_default() as graph:
    images = tf1.placeholder(tf.uint8, [None, None, None, 3], "image_tensor")
    x = tf.map_fn(lambda image: tf1.image.resize(image, [128, 128]), images, fn_output_signature=tf.float32)
    for channels in (16, 32, 32, 64):
        x = tf.nn.bias_add(tf.nn.conv2d(x, weights(3, 3, x.shape[-1], channels), 1, "VALID"), weights(channels))
        x = tf.nn.max_pool(tf.nn.relu(x), 2, 2, "VALID")
    tf.matmul(tf.reshape(x, [tf.shape(x)[0], -1]), weights(6 * 6 * 64, 136), name="landmarks")

folder = workspace("landmark_cnn")
path = tf.io.write_graph(graph, str(folder), "frozen.pb", as_text=False)
convert_and_show(graph.as_graph_def(), path, folder / "bundle", input="image_tensor=-1x256x256x3")
