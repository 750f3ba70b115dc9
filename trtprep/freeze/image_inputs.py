"""Find the inputs that --frame and its kin are about, and refuse what does not fit them."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from trtprep.errors import IdleFlagError, InputError, listing, suggestion
from trtprep.graph.model import Model
from trtprep.options.frames import UNNAMED, FrameShape, ImageInput, Preprocessing
from trtprep.options.shapes import Dimensions, Range, format_shape
from trtprep.options.table import Options
from trtprep.report.model import Stage
from trtprep.tfbridge.shapes import infer_at

_MODEL_CHANNELS = (1, 3)
_IMAGE_DTYPES = ("float", "bfloat", "int", "uint")
_LARGEST_SHARE = 1  # a mean and a std up to this were likely meant for pixels from 0 to 1
_FEWEST_LEVELS = 160  # of a pixel's 256, that an integer input must be able to tell apart


def find_image_inputs(model: Model, options: Options, stage: Stage) -> dict[str, ImageInput]:
    """Plan the preprocessing of each input. One that takes any size gets that of its frames."""
    if not options.asks_for_preprocessing:
        return {}
    frames: Mapping[str, FrameShape | None] = options.frames or {UNNAMED: None}
    images: dict[str, ImageInput] = {}
    for typed, frame in frames.items():
        name = _named_input(typed, model, options) if typed else _only_image(model)
        if name in images:
            raise InputError(f"--frame names '{name}' twice.", "Give it once.")
        images[name] = _planned(name, frame, model, options)
        if warning := _warning_of_lost_levels(name, images[name].steps):
            stage.notice(warning)
    if options.deepstream and len(model.inputs) > 1:
        cause = f"--deepstream: nvinfer feeds one input, and this model takes {listing(model.inputs)}."
        raise InputError(cause, "Bind the others with --set, or drop --deepstream.")
    if options.mean and options.std and max(map(abs, (*options.mean, *options.std))) < _LARGEST_SHARE:
        stage.notice("--mean and --std apply to pixels from 0 to 255. If these are for 0 to 1, multiply them by 255.")
    infer_at(model, model.ranges, "fixed")
    return images


def _warning_of_lost_levels(name: str, steps: Preprocessing) -> str | None:
    """An integer input rounds and saturates. The mean and std of a model's float version then leave it few values."""
    if "int" not in steps.dtype:
        return None
    limits = np.iinfo(steps.dtype)
    given = np.clip(np.rint((np.arange(256)[:, None] - steps.mean) / steps.std), limits.min, limits.max)
    levels = min(len(np.unique(channel)) for channel in given.T)
    if levels >= _FEWEST_LEVELS:
        return None
    usual = "--mean 128 and no --std" if steps.dtype == "int8" else "neither"
    return (
        f"'{name}' takes {steps.dtype}, so only {levels} of a pixel's 256 values reach the model. --mean and --std "
        f"must give its integers, not the real numbers that they stand for. Most such models need {usual}."
    )


def _channel_axis(name: str, model: Model) -> int | None:
    """Return where an input has its 1 or 3 channels, or None if it is no batch of images."""
    ranges = model.ranges.get(name, ())
    if len(ranges) != 4 or not model.inputs[name].dtype.startswith(_IMAGE_DTYPES):
        return None
    return next((axis for axis in (3, 1) if (size := ranges[axis]) and size.fixed in _MODEL_CHANNELS), None)


def _no_image(described: str) -> InputError:
    return InputError(
        f"frames need an input that is a batch of images with 1 or 3 channels, and {described}.",
        "Give an open shape with --input NAME=1x224x224x3, or cut where the model has an image.",
    )


def _describe(name: str, model: Model) -> str:
    value = model.inputs[name]
    return f"'{name}' is {value.dtype} {'of unknown rank' if value.shape is None else format_shape(value.shape)}"


def _only_image(model: Model) -> str:
    names = [name for name in model.inputs if _channel_axis(name, model)]
    if not names:
        raise _no_image(", and ".join(_describe(name, model) for name in list(model.inputs)[:3]))
    if len(names) > 1:
        raise InputError(
            f"the inputs {listing(names)} are all images.",
            f"Name each one that takes frames, as in --frame {names[0]}=1x720x1280x3.",
        )
    return names[0]


def _named_input(typed: str, model: Model, options: Options) -> str:
    name = next((each for each in options.source_names(typed.removesuffix(":0")) if each in model.inputs), None)
    if name is None:
        remedy = suggestion(typed, model.inputs) or f"Choose from {listing(model.inputs)}."
        raise IdleFlagError(f"--frame: the model has no input '{typed}'.", remedy, "frame", [typed])
    if not _channel_axis(name, model):
        raise _no_image(_describe(name, model))
    return name


def _planned(name: str, frame: FrameShape | None, model: Model, options: Options) -> ImageInput:
    is_channels_first = _channel_axis(name, model) == 1
    batch, *others = model.ranges[name]
    channels, *sides = others if is_channels_first else [others[2], *others[:2]]
    assert channels
    if frame and sides == [None, None]:
        sides = [frame.height, frame.width]
        model.ranges[name] = (batch, channels, *sides) if is_channels_first else (batch, *sides, channels)
    size = _one_size(sides)
    if size is None and (options.deepstream or (frame and sides != [frame.height, frame.width])):
        raise InputError(
            f"frames are fitted to one size, and '{name}' is {format_shape(model.ranges[name])}.",
            f"Give it one height and width with --input {name}=SHAPE.",
        )
    if options.deepstream and options.fit == "crop" and not (frame and _one_size([frame.height, frame.width])):
        cause = "--deepstream: nvinfer can't crop, so the engine must take whole frames of one size."
        raise InputError(cause, "Give that size with --frame.")
    if options.model_bgr and channels.min == 1:
        raise InputError(f"--model-bgr: '{name}' is grey.", "Drop the flag.")
    frame_channels = frame.channels if frame else channels.min
    if options.bgr and frame_channels == 1:
        raise InputError(f"--bgr: the frames for '{name}' are grey.", "Drop the flag, or give --frame 3 channels.")
    steps = Preprocessing(
        frame_channels,
        options.bgr,
        options.fit or "stretch",
        size,
        channels.min,
        options.model_bgr,
        _for_each_channel("--mean", options.mean or (0.0,), channels.min, name),
        _for_each_channel("--std", options.std or (1.0,), channels.min, name),
        model.inputs[name].dtype,
        is_channels_first,
    )
    return ImageInput(frame, steps, is_for_nvinfer=options.deepstream)


def _one_size(sides: Dimensions | list[Range | None]) -> tuple[int, int] | None:
    height, width = (side.fixed if side else None for side in sides)
    return (height, width) if height and width else None


def _for_each_channel(flag: str, numbers: tuple[float, ...], channels: int, name: str) -> tuple[float, ...]:
    if len(numbers) > channels:
        raise InputError(f"{flag} has {len(numbers)} numbers, and '{name}' has {channels} channel.", "Give one.")
    return numbers * (channels // len(numbers))
