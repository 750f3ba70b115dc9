"""TFLite_Detection_PostProcess, written in TensorFlow. SSD models end in it, in .tflite files and in frozen graphs."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

NAME = "TFLite_Detection_PostProcess"


@dataclasses.dataclass(frozen=True)
class Settings:
    """The op's options, by their own names."""

    max_detections: int
    max_classes_per_detection: int
    nms_score_threshold: float
    nms_iou_threshold: float
    num_classes: int
    y_scale: float
    x_scale: float
    h_scale: float
    w_scale: float
    use_regular_nms: bool = False
    detections_per_class: int = 100

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Settings:
        return cls(**{each.name: options[each.name] for each in dataclasses.fields(cls) if each.name in options})

    @property
    def least_score(self) -> float:
        """TFLite keeps a score that equals the threshold, and TensorFlow's NMS only those above its own."""
        below = np.nextafter(np.float32(self.nms_score_threshold), np.float32(-np.inf))
        tiny = np.finfo("float32").tiny
        return float(below if abs(below) >= tiny else -tiny)  # runtimes flush smaller numbers to 0


def post_process(encoded: tf.Tensor, scores: tf.Tensor, anchors: tf.Tensor, settings: Settings) -> list[tf.Tensor]:
    """Return the boxes, classes, scores and count for one picture. The rows past the count are zeros."""
    boxes = _decoded(tf.ensure_shape(encoded, [1, None, None])[0, :, :4], tf.convert_to_tensor(anchors), settings)
    scores = scores[0, :, -settings.num_classes :]  # without any background class
    suppress = _class_by_class if settings.use_regular_nms else _by_best_class
    *lists, count = suppress(boxes, scores, settings)
    return [*(each[None] for each in lists), tf.cast(count, "float32")[None]]


def _decoded(encoded: tf.Tensor, anchors: tf.Tensor, settings: Settings) -> tf.Tensor:
    """Anchors and encodings are a centre and a size. Return top, left, bottom and right."""
    centres = encoded[:, :2] / [settings.y_scale, settings.x_scale] * anchors[:, 2:] + anchors[:, :2]
    half_sizes = 0.5 * tf.exp(encoded[:, 2:] / [settings.h_scale, settings.w_scale]) * anchors[:, 2:]
    return tf.concat([centres - half_sizes, centres + half_sizes], 1)


def _by_best_class(boxes: tf.Tensor, scores: tf.Tensor, settings: Settings) -> list[tf.Tensor]:
    """The fast form suppresses across classes, and gives each box that it keeps a row for each of its best classes."""
    most, rows_per_box = settings.max_detections, settings.max_classes_per_detection
    kept, count = tf.raw_ops.NonMaxSuppressionV4(
        boxes=boxes,
        scores=tf.reduce_max(scores, 1),
        max_output_size=most,
        iou_threshold=settings.nms_iou_threshold,
        score_threshold=settings.least_score,
        pad_to_max_output_size=True,
    )
    ranks = min(rows_per_box, settings.num_classes)
    best_scores, classes = tf.math.top_k(tf.gather(scores, kept), ranks)
    kept_boxes = tf.tile(tf.gather(boxes, kept)[:, None], [1, ranks, 1])
    is_real = (tf.range(most) < count)[:, None, None]

    def as_rows(by_rank: tf.Tensor, width: int) -> tf.Tensor:
        padded = tf.pad(tf.where(is_real, by_rank, 0.0), [[0, 0], [0, rows_per_box - ranks], [0, 0]])
        return tf.reshape(padded, [most * rows_per_box, 4] if width == 4 else [most * rows_per_box])

    return [
        as_rows(kept_boxes, 4),
        as_rows(tf.cast(classes, "float32")[..., None], 1),
        as_rows(best_scores[..., None], 1),
        count,
    ]


def _class_by_class(boxes: tf.Tensor, scores: tf.Tensor, settings: Settings) -> list[tf.Tensor]:
    found = tf.image.combined_non_max_suppression(
        boxes[None, :, None],
        scores[None],
        min(settings.detections_per_class, settings.max_detections),
        settings.max_detections,
        settings.nms_iou_threshold,
        settings.least_score,
        clip_boxes=False,
    )
    spare = settings.max_detections * (settings.max_classes_per_detection - 1)  # which the op's outputs have, unused
    lists = [found.nmsed_boxes[0], found.nmsed_classes[0], found.nmsed_scores[0]]
    return [
        *(tf.pad(each, [[0, spare], *[[0, 0]] * (each.shape.rank - 1)]) for each in lists),
        found.valid_detections[0],
    ]
