"""Prove limits that hold for all of a tensor's elements, such as those of durations that were clipped and rounded."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np

from trtprep.graph.ir import Size, Value
from trtprep.graph.kinds import ADD, MOVES_DATA, ops
from trtprep.graph.order import postorder

_ROUNDING_ERROR = 2**-9  # relative, and enough for one op in float16
_FIXED_LIMITS = {"Sigmoid": (0, 1), "Softmax": (0, 1), "Tanh": (-1, 1), "Relu6": (0, 6), "Sign": (-1, 1)}
_ROUNDING = ops("Floor Ceil Round Rint")
_PICKING = ops("Max Min TensorListFromTensor TensorListGetItem")  # the result holds some of the first input's elements
_FOLLOWED = ADD | _ROUNDING | ops("Cast Minimum Maximum ClipByValue Relu Sub Mul Sum Cumsum")


class Limits(NamedTuple):
    """Every element is from `low` to `high`. None that is positive is above `ceiling`, which no data decides."""

    low: float = -math.inf
    high: float = math.inf
    ceiling: Value | Size | None = None  # an integer scalar, or an open size


class LimitFinder:
    """Works out the `Limits` of tensors, and remembers them."""

    def __init__(self, by_data: Container[Value], shaped_by_data: Container[Value]) -> None:
        self.by_data = by_data
        self.shaped_by_data = shaped_by_data
        self.found: dict[Value, Limits] = {}

    def of(self, value: Value) -> Limits:
        for each in postorder([value], lambda each: () if each in self.found else _sources(each)):
            if each not in self.found:
                self.found[each] = self._compute(each)
        return self.found[value]

    def _compute(self, value: Value) -> Limits:
        if value.known is not None and value.known.dtype.kind in "biuf":
            known = value.known.astype(float)
            return Limits(known.min(), known.max()) if known.size and not np.isnan(known).any() else Limits()
        if value.dtype == "bool":
            return Limits(0, 1)
        if value.op in _FIXED_LIMITS:
            return Limits(*_FIXED_LIMITS[value.op])
        if value.op in ("ArgMax", "ArgMin"):
            return Limits(0, _terms_along(value)[0] - 1)
        if not _sources(value):
            is_unsigned = value.dtype.startswith("uint")
            return Limits(0, np.iinfo(value.dtype).max) if is_unsigned else Limits()
        return _within_type(self._apply(value, [self.found[each] for each in _sources(value)]), value.dtype)

    def _apply(self, value: Value, inputs: Sequence[Limits]) -> Limits:
        first = inputs[0]
        match value.op:
            case "Cast":
                keeps_order = not value.is_float or "16" not in value.dtype
                return first if keeps_order else _rounded(first.low, first.high, value)
            case "Floor" | "Ceil" | "Round" | "Rint":
                return Limits(np.floor(first.low), np.ceil(first.high), first.ceiling)
            case "Relu":
                return _larger(first, Limits(0, 0))
            case "Maximum":
                return _larger(*inputs)
            case "Minimum":
                return self._smaller(first, inputs[1], value.node.inputs)
            case "ClipByValue":
                return _larger(self._smaller(first, inputs[2], value.node.inputs[::2]), inputs[1])
            case "Add" | "AddV2":
                return _rounded(first.low + inputs[1].low, first.high + inputs[1].high, value)
            case "Sub":
                return _rounded(first.low - inputs[1].high, first.high - inputs[1].low, value)
            case "Mul":
                corners = [_times(a, b) for a in first[:2] for b in inputs[1][:2]]
                return _rounded(min(corners), max(corners), value)
            case "Sum" | "Cumsum":
                return self._total(value, first)
            case "Pad":
                return _either([first, Limits(0, 0)])
            case "Max":  # of nothing, it is the lowest number
                return first if _terms_along(value)[0] < math.inf else first._replace(low=-math.inf)
            case "Min":
                return first if _terms_along(value)[0] < math.inf else Limits(first.low)
        return _either(inputs)

    def _smaller(self, a: Limits, b: Limits, values: Sequence[Value]) -> Limits:
        sizes = [
            value
            for value in values
            if value.rank == 0 and not value.is_float and value.known is None and value not in self.by_data
        ]
        return Limits(min(a.low, b.low), min(a.high, b.high), a.ceiling or b.ceiling or next(iter(sizes), None))

    def _total(self, value: Value, term: Limits) -> Limits:
        count, open_size = _terms_along(value)
        total = _rounded(min(0, _times(term.low, count)), max(0, _times(term.high, count)), value)
        if open_size and term.high <= 1 and open_size.value not in self.shaped_by_data:
            return total._replace(ceiling=open_size)
        return total


def _sources(value: Value) -> Sequence[Value]:
    """Return the inputs that the limits of a value follow from."""
    node = value.node
    if value.known is not None or value.dtype == "bool":
        return ()
    if node.op in MOVES_DATA:
        return node.inputs[MOVES_DATA[node.op]]
    if node.op in _PICKING:
        return node.inputs[:1]
    if node.op == "Fill":
        return node.inputs[1:]
    return node.inputs if node.op in _FOLLOWED else ()


def _terms_along(reduced: Value) -> tuple[float, Size | None]:
    """Return how many elements a reduction takes for each result, and that number's symbol if it is one open size."""
    data, axes = reduced.node.inputs
    if not data.shape or axes.known is None:
        return math.inf, None
    positions = [axis % len(data.shape) for axis in axes.known.ravel().tolist()]
    sizes = [data.shape[axis] for axis in positions]
    return math.prod(size or math.inf for size in sizes), Size(data, positions[0]) if sizes == [None] else None


def _times(a: float, b: float) -> float:
    return a * b if a and b else 0  # and not NaN, beside an infinity


def _rounded(low: float, high: float, result: Value) -> Limits:
    """Return the limits of a result of arithmetic, with room for its rounding."""
    error = _ROUNDING_ERROR if result.is_float else 0
    return Limits(low - _times(abs(low), error), high + _times(abs(high), error))


def _either(choices: Sequence[Limits]) -> Limits:
    ceilings = {each.ceiling for each in choices if each.high > 0}
    low, high = min(each.low for each in choices), max(each.high for each in choices)
    return Limits(low, high, ceilings.pop() if len(ceilings) == 1 else None)


def _larger(a: Limits, b: Limits) -> Limits:
    return _either([a, b])._replace(low=max(a.low, b.low))


def _within_type(limits: Limits, dtype: str) -> Limits:
    """Integers are whole, and those of a narrow type may wrap around."""
    if not dtype.startswith(("int", "uint")):
        return limits
    holds = np.iinfo(dtype)
    if holds.bits < 32 and (limits.low < holds.min or limits.high > holds.max):
        return Limits(holds.min, holds.max)
    return limits._replace(low=np.trunc(limits.low), high=np.trunc(limits.high))
