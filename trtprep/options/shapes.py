"""Shapes, ranges and values as people type them."""

from __future__ import annotations

import json
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from numpy.typing import ArrayLike

from trtprep.errors import InputError

LARGEST_DIMENSION = 2**31 - 1
MOST_TERMS = 512  # in one sum of named sizes, where 8*h counts as 8
NAME_OF_A_SIZE = r"[A-Za-z_][A-Za-z0-9_]*"
_TERM = rf"(?:(?:([0-9]{{1,10}})\*)?({NAME_OF_A_SIZE})|([0-9]{{1,10}}))"
_OPEN = ("-1", "?", "none")
_DIMENSION = r"(?:-?\d+(?:\.\.\d+)*|\?|none)"
# What follows a comma inside a shape: another dimension, a closing bracket, or the end.
_REST_OF_SHAPE = rf"\s*(?:{_DIMENSION}\s*(?:[,x\])]|$)|[\])]|$)"
_COMMA_BETWEEN_INPUTS = re.compile(rf",(?!{_REST_OF_SHAPE}|[^\[\]()=]*[\])])", re.IGNORECASE)
_NAME_EQUALS_SHAPE = re.compile(r"([^=]*)=(.*)", re.DOTALL)
_NAME_AND_BRACKETS = re.compile(r"(.*?):?(\[.*\])")
# One number after the colon is a tensor's port, as in "image:0", and no shape.
_NAME_COLON_SHAPE = re.compile(r"(.*):(?!\d+['\"]?$)([-?\d][^:]*|none[^:]*)", re.IGNORECASE)
_SHAPE_HELP = (
    "Write a shape like 1x224x224x3. A dimension may be -1 (open), MIN..MAX or MIN..OPT..MAX. "
    "Named sizes need brackets and commas, as in [batch,past+1]."
)


class Range(NamedTuple):
    """The sizes that one dimension may take, and the size to tune the engine for."""

    min: int
    opt: int
    max: int

    @classmethod
    def of(cls, size: int) -> Range:
        return cls(size, size, size)

    @property
    def fixed(self) -> int | None:
        return self.min if self.min == self.max else None

    def __str__(self) -> str:
        return str(self.min) if self.min == self.max else f"{self.min}..{self.opt}..{self.max}"


DEFAULT_BATCH = Range(1, 1, 8)


def covering(ranges: Sequence[Range]) -> Range:
    """Return the range that holds all of these, tuned as the first is."""
    if all(each == ranges[0] for each in ranges):
        return ranges[0]
    return Range(min(each.min for each in ranges), ranges[0].opt, max(each.max for each in ranges))


class Sum(NamedTuple):
    """A dimension that is made of named sizes, such as past+1 or past+new. In 2*h, the name is there twice."""

    names: tuple[str, ...]  # sorted
    offset: int = 0

    @classmethod
    def of(cls, names: Iterable[str], offset: int = 0) -> Sum:
        return cls(tuple(sorted(names)), offset)

    def at(self, sizes: Mapping[str, int]) -> int:
        return sum(sizes[name] for name in self.names) + self.offset

    def range_in(self, ranges: Mapping[str, Range]) -> Range | None:
        """Return None if one of the names has no range."""
        if not all(name in ranges for name in self.names):
            return None
        if len(self.names) == 1 and not self.offset:
            return ranges[self.names[0]]  # the same object, since the default batch is known by its identity
        return Range(*(sum(ranges[name][corner] for name in self.names) + self.offset for corner in range(3)))

    def replacing(self, sums: Mapping[str, Sum]) -> Sum:
        parts = [sums.get(name, Sum((name,))) for name in self.names]
        return Sum.of((name for part in parts for name in part.names), self.offset + sum(part.offset for part in parts))

    def with_sizes(self, sizes: Mapping[str, int]) -> Sum:
        return self.replacing({name: Sum((), sizes[name]) for name in self.names if name in sizes})

    def __str__(self) -> str:
        terms = [name if count == 1 else f"{count}*{name}" for name, count in Counter(self.names).items()]
        return "+".join(terms) + (f"{self.offset:+}" if self.offset else "")


Dimensions = tuple[Range | None, ...]  # None is open, with no range given
TypedShape = tuple[Range | Sum | None, ...]


def format_shape(dimensions: Iterable[object]) -> str:
    """Join sizes, ranges and sums. None is open."""
    texts = ["-1" if size is None else str(size) for size in dimensions]
    has_names = any(re.search(NAME_OF_A_SIZE, text) for text in texts)
    return f"[{','.join(texts)}]" if has_names else "x".join(texts) or "scalar"


def flag_text(options: Mapping[str, Iterable[str]]) -> str:
    """Return repeatable flags in a form that is safe to paste into a shell."""
    return " ".join(f"--{name} {shlex.quote(value)}" for name, values in options.items() for value in values)


def parse_range(text: str, least: int = 1) -> Range:
    """Read N, MIN..MAX (tuned for MIN) or MIN..OPT..MAX."""
    parts = [part.strip() for part in text.split("..")]
    if len(parts) > 3 or not all(re.fullmatch(r"[0-9]{1,10}", part) for part in parts):
        raise InputError(f"'{text}' is not a size or a range.", "Write a size like 4, or a range like 1..8 or 1..4..8.")
    sizes = [int(part) for part in parts]
    if sizes != sorted(sizes) or sizes[0] < least or sizes[-1] > LARGEST_DIMENSION:
        raise InputError(
            f"'{text}' is not a usable size or range.",
            f"Sizes run from {least} to {LARGEST_DIMENSION}, smallest first.",
        )
    tuned = sizes[1] if len(sizes) == 3 else sizes[0]
    return Range(sizes[0], tuned, sizes[-1])


def parse_shape(shape: str | Sequence[object]) -> TypedShape:
    """Read 1x8x8x3, [1,8,8,3], (None, 8, 8, 3) or [batch,past+1], as text or as a sequence."""
    if not isinstance(shape, str):
        shape = format_shape(shape)
    text = shape.strip()
    if text.lower() in ("scalar", "[]", "()"):
        return ()
    inside_brackets = text.strip("[]() ").rstrip(",")
    parts = [part.strip() for part in re.split("[x,\N{MULTIPLICATION SIGN}]", inside_brackets.lower())]
    if not all(re.fullmatch(_DIMENSION, part) for part in parts):
        if text[:1] + text[-1:] not in ("[]", "()"):
            raise InputError(f"'{shape}' is not a shape.", _SHAPE_HELP)
        parts = [part.strip() for part in inside_brackets.split(",")]  # a name may hold an x
    return tuple(_parse_dimension(part, shape) for part in parts)


def _parse_dimension(text: str, shape: str) -> Range | Sum | None:
    if text.lower() in _OPEN:
        return None
    if re.fullmatch(_DIMENSION, text):
        return parse_range(text, least=0)
    compact = re.sub(r" *([-+*]) *", r"\1", text)
    terms = re.findall(rf"([-+]?){_TERM}", compact)
    counts = [(name, int(factor or 1)) for _, factor, name, _ in terms if name]
    is_sum = re.fullmatch(rf"{_TERM}(?:\+{_TERM}|-[0-9]{{1,10}})*", compact)
    if not is_sum or not counts or not all(count for _, count in counts):
        raise InputError(
            f"'{shape}' is not a shape: '{text}' is no size, range or sum of named sizes.",
            "Between the commas, write 4, 1..8, -1, or names as in past, past+1, past+new or 2*half.",
        )
    if sum(count for _, count in counts) > MOST_TERMS:
        raise InputError(f"'{text}' has too large a factor.", f"The factors of a sum may add up to {MOST_TERMS}.")
    offset = sum(int(sign + digits) for sign, _, _, digits in terms if digits)
    return Sum.of((name for name, count in counts for _ in range(count)), offset)


def parse_inputs(text: str) -> list[tuple[str, TypedShape | None]]:
    """Read NAME, NAME=SHAPE, trtexec's NAME:SHAPE or tf2onnx's NAME:0[SHAPE], alone or joined by commas."""
    return [_parse_input(part.strip()) for part in _COMMA_BETWEEN_INPUTS.split(text)]


def _parse_input(text: str) -> tuple[str, TypedShape | None]:
    found = (
        _NAME_EQUALS_SHAPE.fullmatch(text) or _NAME_AND_BRACKETS.fullmatch(text) or _NAME_COLON_SHAPE.fullmatch(text)
    )
    name = (found[1] if found else text).strip().strip("'\"")
    if not name:
        raise InputError(f"--input '{text}' names no tensor.", "Write it as NAME or NAME=1x224x224x3.")
    shape = parse_shape(found[2]) if found else None
    return name, shape


def parse_binding(text: str) -> tuple[str, ArrayLike]:
    """Read NAME=VALUE, where VALUE is true, false, a number or a list of them."""
    name, _, value = (part.strip() for part in text.partition("="))
    remedy = "Write it as NAME=VALUE, where VALUE is true, false, a number like 0.5, or a list like [1,2]."
    if not name or not value:
        raise InputError(f"--set '{text}' needs a name and a value.", remedy)
    for read in (int, float, json.loads):
        try:
            return name, read(value.lower())
        except (ValueError, RecursionError):
            continue
    raise InputError(f"--set {name}: '{value}' is not a value.", remedy)
