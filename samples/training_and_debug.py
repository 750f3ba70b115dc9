"""A function left in training mode, with a print, an assert, a numeric check and a counter."""

from show import convert_and_show, workspace  # isort: skip

import keras
import tensorflow as tf

layers = keras.layers
keras.utils.set_random_seed(0)
features = [layers.Conv2D(8, 3), layers.BatchNormalization(), layers.ReLU(), layers.Dropout(0.3)]
network = keras.Sequential([keras.Input((16, 16, 3)), *features, layers.GlobalAveragePooling2D(), layers.Dense(5)])
calls = tf.Variable(0)


@tf.function(input_signature=[tf.TensorSpec([None, 16, 16, 3], name="image")])
def serve(image):
    calls.assign_add(1)
    tf.debugging.assert_less(image, 100.0)
    tf.print("(the source model's own print) batch of", tf.shape(image)[0])
    return {"logits": tf.debugging.check_numerics(network(image, training=True), "logits")}


function = serve.get_concrete_function()
convert_and_show(function.graph.as_graph_def(), function, workspace("training_and_debug"))
