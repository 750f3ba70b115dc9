"""TFLite's non-max suppression, which differs from TensorFlow's in three ways.

Its results are always padded with zeros. An overlap that equals the threshold suppresses a box. And the threshold
applies in soft suppression too.
"""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from trtprep.sources.tflite.op import Op, Operand, Rules, scalar


def _suppress(op: Op, boxes: Operand, scores: Operand, *numbers: Operand) -> list[tf.Tensor]:
    most, overlap, least_score, *rest = map(scalar, numbers)
    sigma = rest[0] if rest else np.zeros((), "float32")
    are_constant = isinstance(overlap, np.ndarray) and isinstance(sigma, np.ndarray)
    if are_constant and 0 < overlap <= 1 and sigma == 0:
        just_below = np.nextafter(overlap, np.float32(0))
        results = tf.raw_ops.NonMaxSuppressionV5(
            boxes=boxes,
            scores=scores,
            max_output_size=most,
            iou_threshold=just_below,
            score_threshold=least_score,
            soft_nms_sigma=sigma,
            pad_to_max_output_size=True,
        )
    else:
        results = _one_by_one(tf.convert_to_tensor(boxes), scores, most, overlap, least_score, sigma)
    places, kept_scores, count = results
    return [places, kept_scores, count] if rest else [places, count]


def _one_by_one(
    boxes: tf.Tensor, scores: Operand, most: Operand, overlap: Operand, least_score: Operand, sigma: Operand
) -> list[tf.Tensor]:
    """Take the best box, and remove or weaken each that it overlaps. As in TFLite, that is all that removes itself."""
    low, high = tf.minimum(boxes[:, :2], boxes[:, 2:]), tf.maximum(boxes[:, :2], boxes[:, 2:])
    areas = tf.reduce_prod(high - low, 1)
    decay = tf.math.divide_no_nan(-0.5, sigma)
    slots = tf.range(most)

    def step(at: tf.Tensor, scores: tf.Tensor, is_left: tf.Tensor, *results: tf.Tensor) -> list[tf.Tensor]:
        places, kept_scores, count = results
        best = tf.argmax(tf.where(is_left, scores, np.finfo("float32").min), output_type="int32")
        is_found = tf.gather(is_left, best)
        is_slot = tf.equal(slots, at) & is_found
        places, kept_scores = tf.where(is_slot, best, places), tf.where(is_slot, tf.gather(scores, best), kept_scores)
        sides = tf.minimum(high, tf.gather(high, best)) - tf.maximum(low, tf.gather(low, best))
        shared = tf.reduce_prod(tf.nn.relu(sides), 1)
        overlaps = tf.math.divide_no_nan(shared, areas + tf.gather(areas, best) - shared)
        scores *= tf.exp(decay * overlaps * overlaps)
        is_left &= (overlaps < overlap) & (scores > least_score)
        return [at + 1, scores, is_left, places, kept_scores, count + tf.cast(is_found, "int32")]

    scores = tf.ensure_shape(scores, areas.shape)
    start = [0, scores, scores > least_score, tf.zeros_like(slots), tf.zeros_like(slots, "float32"), 0]
    return list(tf.while_loop(lambda at, *_: at < most, step, start)[3:])


RULES: Rules = dict.fromkeys(("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5"), _suppress)
