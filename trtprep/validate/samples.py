"""Make inputs on which a wrong conversion shows.

Rows differ in scale and offset, so that anything which mixes rows is far off. There are two batch
sizes, negatives and zeros, and integers that are valid indices for the tables they reach.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trtprep.errors import ConversionError
from trtprep.graph.ir import Mark, Value
from trtprep.graph.model import Model
from trtprep.options.shapes import Range, format_shape
from trtprep.validate.input_uses import decides_sizes, index_count, indexes_an_open_axis, is_mask, table_keys
from trtprep.validate.sample_shapes import Shapes, sized_copy

_SEED = 20
_SECOND_BATCH = 3
_ROW_SCALES = (1.0, 0.25, 3.0, 0.6)
_MOST_ELEMENTS = 2**28
# For dimensions that have no range, which only --until freeze and rewrite allow.
_GUESSED_SIZES = (32, 128, 224)
_BITS_OF_PIXELS = 16  # also of sound and of depth maps

Feeds = dict[str, np.ndarray]


@dataclass
class Sample:
    feeds: Feeds
    expected: dict[str, np.ndarray]  # what the user says the outputs are


@dataclass
class Style:
    """Some models assert their input's range, or take a logarithm of it. Each style is tamer than the last."""

    title: str
    signed: bool
    least_integer: int
    most_integer: int


STYLES = (
    Style("signed values", signed=True, least_integer=-4, most_integer=9),
    Style("values from 0 to 1", signed=False, least_integer=0, most_integer=1),
    Style("values from 0 to 1, and integers equal to 1", signed=False, least_integer=1, most_integer=1),
)


class Generated(NamedTuple):
    style: Style
    samples: list[Sample]


def candidate_samples(model: Model) -> Iterator[Generated]:
    """Yield two samples for each profile, the most demanding first. An input's rank or type may rule them out."""
    inputs = {name: value for name, value in model.inputs.items() if name not in model.constants}
    if any(name not in model.ranges or value.dtype in ("string", "variant") for name, value in inputs.items()):
        return
    needs_guess = any(None in model.ranges[name] for name in inputs)
    for guess in _GUESSED_SIZES if needs_guess else (0,):
        # The first profile comes last, since the last sample is the golden one.
        pairs = [(turn, _shapes(each, inputs, guess, turn)) for each in model.profiles()[::-1] for turn in (0, 1)]
        for style in STYLES:
            random = np.random.default_rng(_SEED)
            feeds = [feeds_at(model, shapes, style, random, turn) for turn, shapes in pairs]
            yield Generated(style, [Sample(each, {}) for each in feeds])


def feeds_at(model: Model, shapes: Shapes, style: Style, random: np.random.Generator, turn: int = 1) -> Feeds:
    """Return random feeds of these shapes. Turns 0 and 1 differ in their rows' scales and in their switches."""
    for name, shape in shapes.items():
        if math.prod(shape) > _MOST_ELEMENTS:
            raise ConversionError(
                f"a sample for '{name}' would be {format_shape(shape)}, past the {_MOST_ELEMENTS:,} elements allowed.",
                "Use a smaller shape, or add --no-validate.",
            )
    if any(indexes_an_open_axis(model.inputs[name]) for name in shapes):
        model = sized_copy(model, shapes) or model
    feeds = {}
    for name, shape in shapes.items():
        value = model.inputs[name]
        typed = as_the_source_takes(value)
        feeds[name] = _fitted(_array(typed, shape, turn, style, random).astype(typed.dtype), value)
    return feeds


def with_wide_integers(model: Model, feeds: Feeds, most_bits: int, random: np.random.Generator) -> Feeds:
    """Return the feeds with numbers of every length up to `most_bits`, for each integer input that may hold any."""
    widened = dict(feeds)
    for name, array in feeds.items():
        typed = as_the_source_takes(model.inputs[name])
        if not _is_free_integer(typed):
            continue
        limits = np.iinfo(typed.dtype)
        # Larger numbers would only be larger floats, and drown the small ones.
        is_made_float32 = all(node.op == "Cast" and node.output.dtype == "float32" for node in typed.users)
        bits = min(most_bits, int(limits.max).bit_length(), 63, _BITS_OF_PIXELS if is_made_float32 else 63)
        numbers = random.integers(0, 2**bits, array.shape) >> random.integers(0, bits, array.shape)
        numbers = np.array(numbers * random.choice([1, 1, -1] if limits.min else [1], array.shape))
        numbers.flat[:1] = 2**bits - 1
        widened[name] = _fitted(numbers.astype(typed.dtype), model.inputs[name])
    return widened


def stretched(feeds: Mapping[str, np.ndarray], shapes: Shapes) -> Feeds:
    """Return the feeds cropped, or repeated along each axis, to these shapes."""
    resized = dict(feeds)
    for name, shape in shapes.items():
        for axis, size in enumerate(shape):
            array = resized[name]
            if array.shape[axis]:
                resized[name] = array.take(np.arange(size), axis, mode="wrap")
            else:  # an empty cache has nothing to repeat
                resized[name] = np.zeros((*array.shape[:axis], size, *array.shape[axis + 1 :]), array.dtype)
    return resized


def as_the_source_takes(value: Value) -> Value:
    """An input that --input-dtype gave a wider type still holds only values of the source's type."""
    return next((user.output for user in value.users if Mark.BOUNDS_INPUT in user.marks), value)


def _fitted(array: np.ndarray, value: Value) -> np.ndarray:
    """Return the array in the input's type, with integers that it can't hold clipped."""
    if array.dtype != value.dtype and not value.is_float:
        array = array.astype("int64").clip(np.iinfo(value.dtype).min, np.iinfo(value.dtype).max)
    return np.asarray(array, value.dtype)


def _shapes(model: Model, inputs: Iterable[str], guess: int, turn: int) -> Shapes:
    """Return the shapes of the first or the second sample. The first has the smallest."""
    named = model.open_sizes(guess)
    summed = {name for total in named.axes.values() if len(set(total.names)) > 1 for name in total.names}
    sizes = {
        name: _second_size(each, named.position_of(name), name in summed) if turn else each.min
        for name, each in named.ranges.items()
    }
    return named.shapes_at(
        sizes, {name: tuple(each.min if each else 0 for each in model.ranges[name]) for name in inputs}
    )


def _second_size(sizes: Range, position: int, is_summed: bool) -> int:
    if position == 0:
        return min(sizes.max, max(_SECOND_BATCH, sizes.min + 1))
    if sizes.opt != sizes.min:
        return sizes.opt
    # A model that takes each part of a sum at its largest may not take them all so.
    return (sizes.min + sizes.max + 1) // 2 if is_summed else sizes.max


def _array(value: Value, shape: tuple[int, ...], turn: int, style: Style, random: np.random.Generator) -> np.ndarray:
    if value.dtype == "bool":
        return np.asarray(random.random(shape) < 0.5 if shape else turn == 0)
    if shape and is_mask(value):
        mask = np.array(random.random(shape) < 0.75)
        mask[..., :1] = True  # every sequence has a token
        return mask
    if (count := index_count(value)) is not None:
        indices = np.array(random.integers(0, count, shape))
        if turn:
            indices.flat[:1] = count - 1
        return indices
    if (keys := table_keys(value)) is not None:
        return np.asarray(random.choice(keys, shape) + (random.random(shape) < 0.25))
    rows = _row_scales(shape, turn)
    if value.dtype == "uint8":
        return np.asarray(random.integers(0, 256, shape) * np.minimum(rows, 1))
    if _is_quantised(value):
        limits = np.iinfo(value.dtype)
        return np.asarray(random.integers(limits.min, limits.max + 1, shape) * np.minimum(rows, 1))
    if not value.is_float:
        least = style.least_integer if shape and value.dtype.startswith("int") else max(style.least_integer, 0)
        return np.asarray(random.integers(least, style.most_integer + 1, shape))
    if not shape:  # often a rate or a threshold
        return np.asarray(random.uniform(0.2, 0.9))
    if not style.signed:
        return np.asarray(random.uniform(0.05, 1, shape) * np.minimum(rows, 1))
    values = (random.standard_normal(shape, "float32") + 0.3) * np.float32(rows)
    return np.asarray(np.where(random.random(shape, "float32") < 0.05, 0, values))


def _is_quantised(value: Value) -> bool:
    """Is it a narrow integer that is only made a float and scaled, as a full-integer model's input is?"""

    def is_scaled(each: Value) -> bool:
        return all(node.op == "Mul" or (node.op == "Sub" and is_scaled(node.output)) for node in each.users)

    is_narrow = value.dtype in ("int8", "int16") and bool(value.users)
    return is_narrow and all(node.op == "Cast" and is_scaled(node.output) for node in value.users)


def _is_free_integer(value: Value) -> bool:
    """Is it an integer input that is no index, key, mask, size or number of steps? uint8 is always sampled whole."""
    if value.is_float or value.dtype in ("bool", "uint8") or is_mask(value) or _is_quantised(value):
        return False
    return index_count(value) is None and table_keys(value) is None and not decides_sizes(value)


def _row_scales(shape: tuple[int, ...], turn: int) -> np.ndarray:
    """Return a factor for each row, shaped to broadcast over the rest of it."""
    if not shape:
        return np.array(1.0)
    return np.resize(np.roll(_ROW_SCALES, -turn), shape[0]).reshape(-1, *[1] * (len(shape) - 1))
