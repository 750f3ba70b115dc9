"""Read a folder of pictures as the feed of a model's one image input."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from trtprep.errors import InputError, first_line, listing
from trtprep.graph.model import Model
from trtprep.validate.columns import Column, column_of_bytes
from trtprep.validate.picture_depth import as_bytes, deep_values, white_for
from trtprep.validate.picture_files import picture_files
from trtprep.validate.picture_frames import as_fed, as_nvinfer_scales, fed_size

MOST_IMAGES = 10_000
_MODES = {1: "L", 3: "RGB"}


def read_images(
    flag: str, folder: Path, model: Model, pixels: tuple[float, float] | None, scratch: Path
) -> dict[str, Column]:
    """Return the feed, with each picture upright and stretched to the size that the engine is tuned for.

    For an engine that takes frames, the pictures become frames. They are decoded once, into a file in `scratch`.
    """
    name, sizes, is_channels_first = _image_input(flag, model)
    height, width, channels = sizes
    dtype, image = model.inputs[name].dtype, model.images.get(name)
    if pixels is None and "float" in dtype and not image:
        raise InputError(
            f"{flag}: '{name}' takes floats, and a picture does not say what black and white should be.",
            "Add --pixels 0..255, --pixels 0..1 or --pixels=-1..1, as the model was trained.",
        )
    files = picture_files(folder)
    if not 0 < len(files.paths) <= MOST_IMAGES:
        skipped = files.describe_skipped(flag)
        raise InputError(
            f"{flag}: the folder '{folder}' holds {len(files.paths):,} pictures. {skipped}".strip(),
            f"Give one with 1 to {MOST_IMAGES:,}, such as .jpg or .png files.",
        )
    whites = _whites(flag, files.paths)
    if image:
        height, width = fed_size(image, _read(flag, files.paths[0], whites)) or (height, width)

    def decoded(path: Path) -> np.ndarray:
        upright = _read(flag, path, whites)
        if image:
            picture = as_fed(upright, image, (height, width))
        else:
            picture = np.asarray(upright.convert(_MODES[channels]).resize((width, height), Image.Resampling.BILINEAR))
        picture = picture.reshape(height, width, channels)
        return picture.transpose(2, 0, 1) if is_channels_first else picture

    def scaled(feed: np.ndarray) -> np.ndarray:
        if image:
            return as_nvinfer_scales(feed, image)
        if not pixels:
            return feed
        feed = feed * np.float32((pixels[1] - pixels[0]) / 255) + np.float32(pixels[0])
        return feed if "float" in dtype else feed.round()

    batch = model.ranges[name][0]
    count = max(len(files.paths), batch.min if batch else 1)
    paths = itertools.islice(itertools.cycle(files.paths), count)  # repeats them, to fill a batch
    shape = (count, channels, height, width) if is_channels_first else (count, height, width, channels)
    return {name: column_of_bytes(map(decoded, paths), shape, scratch).converted(scaled)}


def picture_notices(flag: str, folder: Path) -> list[str]:
    """Return what the user should know of how the folder is read: what is skipped, and what is taken for white."""
    files = picture_files(folder)
    notices = [
        f"In the {dtype} pictures of {flag}, {white:,} is taken for white, going by their largest value. "
        "If that is wrong, scale them yourself and give them as an .npz file."
        for dtype, white in _whites(flag, files.paths).items()
    ]
    return [files.describe_skipped(flag), *notices] if files.skipped else notices


def _image_input(flag: str, model: Model) -> tuple[str, tuple[int, ...], bool]:
    """Return the input's name, its height, width and channels, and whether the model has the channels first."""
    name, *others = model.inputs
    sizes = tuple(size.opt if size else 0 for size in model.ranges.get(name, ()))[1:]
    if not others and name in model.images and 0 not in sizes:
        is_channels_first = model.images[name].is_channels_first
        return name, (*sizes[1:], sizes[0]) if is_channels_first else sizes, is_channels_first
    if others or len(sizes) != 3 or not {sizes[0], sizes[2]} & set(_MODES) or 0 in sizes:
        raise InputError(
            f"{flag}: a folder of pictures needs one input, a batch of images of known size with 1 or 3 channels. "
            f"This model takes {listing(model.inputs)}.",
            "Give its shape with --input, or the feeds as an .npz file.",
        )
    return (name, sizes, False) if sizes[2] in _MODES else (name, (*sizes[1:], sizes[0]), True)


def _whites(flag: str, paths: list[Path]) -> dict[str, int]:
    """Return the value that stands for white, for each dtype of more than 8 bits that these pictures have."""
    ranges: dict[str, dict[Path, tuple[float, float]]] = {}
    for path in paths:
        with _opened(flag, path) as image:
            if (values := deep_values(image)) is not None:
                ranges.setdefault(values.dtype.name, {})[path] = (float(values.min()), float(values.max()))
    return {dtype: white_for(each, is_float="float" in dtype) for dtype, each in ranges.items()}


def _read(flag: str, path: Path, whites: dict[str, int]) -> Image.Image:
    """Return the picture upright, and with 8 bits in each channel."""
    with _opened(flag, path) as image:
        ImageOps.exif_transpose(image, in_place=True)  # a copy would forget the file's format
        if (values := deep_values(image)) is not None:  # a conversion would clip them
            return Image.fromarray(as_bytes(values, whites[values.dtype.name]))
        return image.copy()


@contextlib.contextmanager
def _opened(flag: str, path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{flag}: can't read '{path}' ({first_line(error, 100)}).", "Remove or replace it.") from None
