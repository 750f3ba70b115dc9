"""Turn a picture of --data into what the camera, or DeepStream behind it, would feed the engine."""

from __future__ import annotations

import dataclasses

import numpy as np
from PIL import Image, ImageOps

from trtprep.options.frames import ImageInput
from trtprep.validate.preprocessing import preprocessed


def fed_size(image: ImageInput, first: Image.Image) -> tuple[int, int] | None:
    """Return the first picture's height and width, if the engine takes frames of that size."""
    frame = image.frame
    if frame is None or image.nvinfer_fits:
        return None
    sides = ((first.height, frame.height), (first.width, frame.width))
    return (first.height, first.width) if all(taken.min <= side <= taken.max for side, taken in sides) else None


def as_fed(picture: Image.Image, image: ImageInput, size: tuple[int, int]) -> np.ndarray:
    """Return the uint8 pixels, with the channels last, for an engine whose input has this height and width."""
    steps = image.steps
    if image.frame:
        height, width = (image.frame.height.opt, image.frame.width.opt) if image.nvinfer_fits else size
        # A camera does not squeeze its scene, so a picture of another aspect loses its edges.
        picture = ImageOps.fit(picture.convert("RGB"), (width, height), Image.Resampling.BILINEAR)
    elif not image.is_for_nvinfer:
        picture = picture.convert("RGB").resize(size[::-1], Image.Resampling.BILINEAR)
    if not image.is_for_nvinfer:
        return _with_channels(picture, steps.frame_channels, steps.is_frame_bgr)
    by_nvinfer = dataclasses.replace(
        steps,
        frame_channels=3,
        is_frame_bgr=False,
        size=steps.size if image.nvinfer_fits else None,
        mean=(0,),
        std=(1,),
        dtype="uint8",
        is_channels_first=False,
    )
    return np.asarray(preprocessed(np.asarray(picture.convert("RGB"))[None], by_nvinfer)[0])


def _with_channels(picture: Image.Image, channels: int, is_bgr: bool) -> np.ndarray:
    if channels == 1:
        return np.asarray(picture.convert("L"))
    order = [2, 1, 0, 3] if is_bgr else [0, 1, 2, 3]
    return np.asarray(picture.convert("RGBA"))[..., order[:channels]]


def as_nvinfer_scales(pixels: np.ndarray, image: ImageInput) -> np.ndarray:
    """Take off the mean and divide by the std, where nvinfer does so and not the engine."""
    if not image.nvinfer_normalises:
        return pixels
    mean = np.reshape(image.steps.mean, (-1, 1, 1) if image.is_channels_first else -1)
    return np.asarray((pixels - mean) / image.steps.std[0], "float32")
