"""Camera frames as users describe them, and the steps that turn one into a model's input."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from trtprep.errors import InputError
from trtprep.options.shapes import Dimensions, Range, Sum, format_shape, parse_shape

FITS = ("stretch", "letterbox", "crop")
UNNAMED = ""  # the key of a --frame that names no input
_CHANNELS = (1, 3, 4)  # grey, colour, and colour with a fourth byte that is ignored
_SHAPE_HELP = "Write batch, height, width and channels, as 1x720x1280x3. A side may be a range, as 480..720..1080."


@dataclass(frozen=True)
class FrameShape:
    """A batch of frames. `batch` is None if it is left to the model."""

    batch: Range | None
    height: Range
    width: Range
    channels: int
    is_channels_first: bool = False

    @property
    def dimensions(self) -> Dimensions:
        """The sizes with the channels last."""
        return self.batch, self.height, self.width, Range.of(self.channels)

    def __str__(self) -> str:
        batch, height, width, channels = self.dimensions
        return format_shape([batch, channels, height, width] if self.is_channels_first else self.dimensions)


@dataclass(frozen=True)
class Preprocessing:
    """The steps from a frame with its channels last to what the model takes: channels, fit, then mean and std."""

    frame_channels: int
    is_frame_bgr: bool
    fit: str
    size: tuple[int, int] | None  # the model's height and width; None if it takes each frame at its own size
    channels: int
    is_bgr: bool
    mean: tuple[float, ...]  # these two have a number for each of the model's channels
    std: tuple[float, ...]
    dtype: str
    is_channels_first: bool


@dataclass(frozen=True)
class ImageInput:
    """An input that is fed from a camera. With --deepstream, nvinfer takes over the steps that it can express."""

    frame: FrameShape | None  # None if only nvinfer will know
    steps: Preprocessing
    is_channels_first: bool = False  # as the engine takes it
    is_for_nvinfer: bool = False
    # The top, left, height and width of the model's input, in the frame's pixels, if the frame has one size.
    model_box: tuple[float, ...] | None = None

    @property
    def nvinfer_fits(self) -> bool:
        return self.is_for_nvinfer and self.steps.fit != "crop"

    @property
    def nvinfer_normalises(self) -> bool:
        """nvinfer has one scale for all channels, and gives only floats."""
        return self.nvinfer_fits and len(set(self.steps.std)) == 1 and "float" in self.steps.dtype

    @property
    def steps_in_engine(self) -> Preprocessing | None:
        if not self.is_for_nvinfer:
            return self.steps
        if self.nvinfer_normalises:
            return None
        return replace(self.steps, frame_channels=self.steps.channels, is_frame_bgr=self.steps.is_bgr)


def read_frames(flag: str, given: object) -> dict[str, FrameShape]:
    """Read [NAME=]SHAPE, a list of those, a mapping from names to shapes, or one shape as a sequence."""
    if isinstance(given, Mapping):
        entries = list(given.items())
    elif isinstance(given, str):
        entries = [_name_and_shape(given)]
    elif isinstance(given, Sequence) and _is_one_shape(given):
        entries = [(UNNAMED, given)]
    elif isinstance(given, Iterable):
        entries = [_name_and_shape(str(each)) for each in given]
    else:
        raise InputError(f"{flag} {given} is not a shape.", _SHAPE_HELP)
    frames = {name: _frame_shape(flag, shape) for name, shape in entries}
    if len(frames) < len(entries) or (UNNAMED in frames and len(frames) > 1):
        raise InputError(f"{flag} is given more than once.", "Name a different input in each, as in left=1x720x1280x3.")
    return frames


def _is_one_shape(entries: Sequence[object]) -> bool:
    return any(re.fullmatch(r"[-\d.]+|None", str(each)) for each in entries)


def _name_and_shape(text: str) -> tuple[str, object]:
    name, _, shape = text.rpartition("=")
    return name.strip().strip("'\""), shape


def _frame_shape(flag: str, typed: object) -> FrameShape:
    if isinstance(typed, FrameShape):
        return typed
    shape = parse_shape(typed if isinstance(typed, Sequence) else str(typed))
    described = f"{flag} {format_shape(shape)}"
    sizes = [size for size in shape if not isinstance(size, Sum)]
    if len(sizes) < len(shape) or len(sizes) not in (3, 4):
        raise InputError(f"{described} is not the shape of a frame.", _SHAPE_HELP)
    batch, *others = sizes if len(sizes) == 4 else [None, *sizes]
    first, middle, last = others
    if first is None or middle is None or last is None or min(size.min for size in sizes if size) < 1:
        raise InputError(f"{described}: each side and the channels need a size of 1 or more.", _SHAPE_HELP)
    if last.fixed in _CHANNELS:
        return FrameShape(batch, first, middle, last.min)
    if first.fixed in _CHANNELS:
        return FrameShape(batch, middle, last, first.min, is_channels_first=True)
    raise InputError(f"{described}: a frame has 1, 3 or 4 channels.", _SHAPE_HELP)


def read_means(flag: str, given: str | float | Iterable[object]) -> tuple[float, ...]:
    """Read one number, or one for each channel. Brackets are ignored, and semicolons or spaces do for commas."""
    text = ",".join(map(str, given)) if isinstance(given, Iterable) and not isinstance(given, str) else str(given)
    remedy = f"Give one number for all channels or three, on the pixels' scale of 0 to 255, as in {flag} 127.5."
    try:
        numbers = tuple(map(float, re.split(r"\s*[,;]\s*|\s+", text.strip("[]() \t").rstrip(",;"))))
    except ValueError:
        raise InputError(f"{flag} '{text}' is not a list of numbers.", remedy) from None
    if not all(abs(number) < 1e30 for number in numbers):  # which a NaN fails too
        raise InputError(f"{flag} '{text}' holds a number that is not finite.", remedy)
    if len(numbers) not in (1, 3):
        raise InputError(f"{flag} has {len(numbers)} numbers.", f"{remedy} Write fractions with a point.")
    return numbers


def read_deviations(flag: str, given: str | float | Iterable[object]) -> tuple[float, ...]:
    numbers = read_means(flag, given)
    if any(math.isclose(number, 0, abs_tol=1e-30) for number in numbers):
        raise InputError(
            f"{flag} holds 0, and the pixels are divided by it.", f"Give 1, or drop {flag}, for no scaling."
        )
    return numbers
