"""The steps from a frame to the model's input, by TensorFlow's own image ops. The engine must match these."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from trtprep.options.frames import Preprocessing
from trtprep.tfbridge.kernels import RunError, on_cpu


def preprocessed(frames: np.ndarray, steps: Preprocessing) -> np.ndarray:
    """Return what the model gets for a batch of frames whose channels are last."""
    with on_cpu():
        try:
            x = _fitted(_with_models_channels(tf.cast(frames, "float32"), steps), steps)
        except tf.errors.InvalidArgumentError as error:  # a letterbox of a frame that is very narrow
            raise RunError(error) from None
        x = (x - steps.mean) / steps.std
        x = tf.saturate_cast(tf.round(x), steps.dtype) if "int" in steps.dtype else tf.cast(x, steps.dtype)
        return np.asarray(tf.transpose(x, [0, 3, 1, 2]) if steps.is_channels_first else x)


def _with_models_channels(x: tf.Tensor, steps: Preprocessing) -> tf.Tensor:
    if steps.frame_channels == 1:
        return x if steps.channels == 1 else tf.image.grayscale_to_rgb(x)
    rgb = tf.reverse(x[..., :3], [3]) if steps.is_frame_bgr else x[..., :3]
    if steps.channels == 1:
        return tf.image.rgb_to_grayscale(rgb)
    return tf.reverse(rgb, [3]) if steps.is_bgr else rgb


def _fitted(x: tf.Tensor, steps: Preprocessing) -> tf.Tensor:
    if steps.size is None:
        return x
    height, width = steps.size
    if steps.fit == "letterbox":
        return tf.image.resize_with_pad(x, height, width)
    if steps.fit == "crop":
        _, frame_height, frame_width, _ = x.shape
        crop_height = min(frame_height, max(1, frame_width * height // width))
        crop_width = min(frame_width, max(1, frame_height * width // height))
        x = tf.image.resize_with_crop_or_pad(x, crop_height, crop_width)
    return tf.image.resize(x, steps.size)
