"""AddN with a constant at batch 2 and 768x960x3, which splits a TF-TRT engine, in each --addn mode."""

from show import convert_and_show, workspace  # isort: skip

import numpy as np
import tensorflow as tf

row = np.random.default_rng(0).random((1, 768, 960, 3), "float32")
with tf.Graph().as_default() as graph:
    x = tf.compat.v1.placeholder(tf.float32, [2, 768, 960, 3], "input1")
    offset = tf.constant(np.repeat(row, 2, axis=0), name="offset")
    for _ in range(5):
        x = tf.add_n([x, offset])
    tf.identity(x, "output")

folder = workspace("addn_batch")
path = tf.io.write_graph(graph, str(folder), "frozen.pb", as_text=False)
for mode in ("auto", "placeholder", "broadcast"):
    print(f"--addn {mode}")
    convert_and_show(graph.as_graph_def(), path, folder / mode, addn=mode)
