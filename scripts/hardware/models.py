"""Small whole models, for what single ops don't show: loops, branches, NMS, varying lengths, FP16 and INT8."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf
import tf_keras

from tests.sweep.rows import weights

Outputs = dict[str, tf.Tensor]
_MOST_BOXES = 6


class Model(NamedTuple):
    """A function of one batch, which is called `x`."""

    function: Callable[[tf.Tensor], Outputs]
    row_shape: tuple[int, ...]
    precisions: tuple[str, ...] = ("fp32",)
    dtype: str = "float32"


def _conv(x: tf.Tensor, channels: int, size: int, stride: int = 1) -> tf.Tensor:
    kernel = weights(size, size, x.shape[-1], channels) / (size * x.shape[-1] ** 0.5)
    return tf.nn.bias_add(tf.nn.conv2d(x, kernel * 3, stride, "SAME"), weights(channels))


def mobile_net(x: tf.Tensor) -> Outputs:
    """ReLU6 and a padding value, which TensorRT 8.2 misreads if they are written in FP16."""
    x = tf.nn.relu6(_conv(x, 16, 3, stride=2))
    padded = tf.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]], constant_values=0.75)
    x = tf.nn.relu6(tf.nn.depthwise_conv2d(padded, weights(3, 3, 16, 1), [1] * 4, "VALID"))
    features = _conv(x, 8, 1)
    return {"features": features, "logits": tf.reduce_mean(features, [1, 2]) @ weights(8, 5)}


def res_net(x: tf.Tensor) -> Outputs:
    """A plain shortcut, a projected one and a pool, whose INT8 layers TensorRT fuses."""
    x = tf.nn.max_pool2d(tf.nn.relu(_conv(x, 16, 3)), 2, 2, "VALID")
    x = tf.nn.relu(x + _conv(x, 16, 3))
    x = tf.nn.relu(_conv(x, 32, 1, stride=2) + _conv(x, 32, 3, stride=2))
    return {"logits": tf.reduce_mean(x, [1, 2]) @ weights(32, 5)}


def _keras_model(make_layers: Callable[[], dict[str, tf_keras.layers.Layer]]) -> Callable[[tf.Tensor], Outputs]:
    """Return a function that gives each layer's result for the same input. The layers are made on the first call."""
    layers: dict[str, tf_keras.layers.Layer] = {}

    def function(x: tf.Tensor) -> Outputs:
        if not layers:
            with tf.init_scope():
                tf_keras.utils.set_random_seed(0)
                layers.update(make_layers())
        return {name: layer(x) for name, layer in layers.items()}

    return function


def _recurrent_layers() -> dict[str, tf_keras.layers.Layer]:
    return {
        "lstm": tf_keras.layers.LSTM(6, return_sequences=True),
        "gru": tf_keras.layers.GRU(6),
        "both_ways": tf_keras.layers.Bidirectional(tf_keras.layers.LSTM(4)),
    }


def attention(x: tf.Tensor) -> Outputs:
    mean, variance = tf.nn.moments(x, [-1], keepdims=True)
    x = (x - mean) * tf.math.rsqrt(variance + 1e-5) * weights(16) + 0.1
    scores = tf.nn.softmax(tf.matmul(x @ weights(16, 8), x[..., :8], transpose_b=True) / 8)
    return {"attended": tf.nn.gelu((scores @ x) @ weights(16, 16))}


def scan(x: tf.Tensor) -> Outputs:
    """The state is damped, or 40 steps would magnify rounding past any tolerance."""
    steps = tf.transpose(x, [1, 0, 2])
    states = tf.scan(lambda state, step: tf.sin(state @ weights(4, 4) / 8) + step, steps)
    return {"states": tf.transpose(states, [1, 0, 2])}


def loop_on_data(x: tf.Tensor) -> Outputs:
    """The data decides how often the loop runs."""
    count, value = tf.while_loop(
        lambda count, value: tf.reduce_max(tf.abs(value)) < 40,
        lambda count, value: (count + 1, value * 1.7 + 0.3),
        (0, x),
        maximum_iterations=30,
    )
    return {"count": count, "value": value}


def branches(x: tf.Tensor) -> Outputs:
    """The branches cost enough to stay ONNX Ifs. One condition holds and the other does not, so both kinds run."""
    is_large = tf.reduce_sum(x) > 0

    def choose(condition: tf.Tensor) -> tf.Tensor:
        return tf.cond(condition, lambda: tf.nn.relu(_conv(x, 16, 3)), lambda: tf.tanh(_conv(x, 16, 1)))

    return {"one": tf.reduce_mean(choose(is_large), 1), "other": tf.reduce_mean(choose(~is_large), 1)}


def decoder_step(tokens: tf.Tensor, cache: tf.Tensor, mask: tf.Tensor) -> Outputs:
    """Attention over a cache that has its batch on axis 1, and is empty for a prompt."""
    present = tf.concat([cache, tf.stack([tokens @ weights(8, 8), tf.tanh(tokens)])], 2)
    scores = tf.matmul(tokens, present[0], transpose_b=True) / 8 + mask[:, None]
    return {"attended": tf.nn.softmax(scores) @ present[1], "present": present}


def _boxes_and_scores(images: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Return a box and two classes' scores for each cell of a 4x4 grid."""
    cells = tf.reshape(_conv(tf.cast(images, "float32") / 128 - 1, 6, 4, stride=4), [-1, 16, 6])
    centres = ((np.indices((4, 4)).reshape(2, -1).T + 0.5) / 4).astype("float32") + 0.05 * cells[..., :2]
    half_sizes = 0.25 * tf.exp(0.2 * cells[..., 2:4])
    return tf.concat([centres - half_sizes, centres + half_sizes], -1), tf.sigmoid(cells[..., 4:])


def combined_nms(images: tf.Tensor) -> Outputs:
    boxes, scores = _boxes_and_scores(images)
    found = tf.image.combined_non_max_suppression(boxes[:, :, None], scores, 4, _MOST_BOXES, 0.3, 0.2)
    return dict(zip(("boxes", "scores", "classes", "count"), found))


def nms_per_image(images: tf.Tensor) -> Outputs:
    def suppress(boxes: tf.Tensor, scores: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        is_confident = scores > 0.3
        boxes, scores = tf.boolean_mask(boxes, is_confident), tf.boolean_mask(scores, is_confident)
        kept = tf.image.non_max_suppression(boxes, scores, _MOST_BOXES, 0.3)
        return tf.pad(tf.gather(boxes, kept), [[0, _MOST_BOXES - tf.size(kept)], [0, 0]]), tf.size(kept)

    boxes, scores = _boxes_and_scores(images)
    found = tf.map_fn(lambda one: suppress(*one), (boxes, scores[..., 0]), fn_output_signature=(tf.float32, tf.int32))
    return dict(zip(("boxes", "count"), found))


def nms_of_any_length(images: tf.Tensor) -> Outputs:
    boxes, scores = _boxes_and_scores(images)
    return {"kept": tf.image.non_max_suppression(boxes[0], scores[0, :, 0], 16, 0.3)}


def mask_of_any_length(x: tf.Tensor) -> Outputs:
    return {"positive": tf.boolean_mask(x, x > 0)}


_PICTURE = (16, 16, 3)
_TO_FP16 = ("fp32", "fp16")
_TO_INT8 = ("fp32", "fp16", "int8")
MODELS = {
    "mobile_net": Model(mobile_net, _PICTURE, _TO_INT8),
    "res_net": Model(res_net, _PICTURE, _TO_INT8),
    "attention": Model(attention, (6, 16), _TO_INT8),
    "recurrent": Model(_keras_model(_recurrent_layers), (5, 4), _TO_FP16),
    "scan": Model(scan, (40, 4)),
    "loop_on_data": Model(loop_on_data, (4,)),
    "branches": Model(branches, (16, 16, 16)),
    "combined_nms": Model(combined_nms, _PICTURE, _TO_FP16, "uint8"),
    "nms_per_image": Model(nms_per_image, _PICTURE, dtype="uint8"),
    # A target without lengths that depend on the data refuses these two, and the pack says so.
    "nms_of_any_length": Model(nms_of_any_length, _PICTURE, dtype="uint8"),
    "mask_of_any_length": Model(mask_of_any_length, (5,)),
}
