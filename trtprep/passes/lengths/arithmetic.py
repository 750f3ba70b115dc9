"""Follow the integers that lengths are computed from, as sums of unknowns with bounds.

That is how n + (100 - n) is known to be 100, and min(n, 100) to be at most 100.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from trtprep.graph.ir import Node, Size, Value
from trtprep.graph.kinds import ADD, ELEMENTWISE, MOVES_DATA, ops
from trtprep.graph.order import postorder
from trtprep.passes.lengths.limits import LimitFinder
from trtprep.passes.loops.analysis import Declined
from trtprep.tfbridge.kernels import RunError, evaluate

_MOST_ELEMENTS = 64
_MOST_SUBSTITUTED = 3  # the most terms in a sum whose unknowns are replaced by their floors and ceilings, and how often
_COMPARISONS = ops("Greater Less GreaterEqual LessEqual")
_SELECTS = ops("Select SelectV2")
_COMPUTING = ADD | _COMPARISONS | _SELECTS | ops("Sub Mul Neg Cast Minimum Maximum")


@dataclass(frozen=True, eq=False)
class Unknown:
    """An element of a tensor, of which only the bounds are known. Both bounds are inclusive, and may be infinite."""

    value: Value
    index: int  # in the flattened tensor
    low: float
    high: float
    varies: bool = True  # with the data, and not only with the inputs' shapes
    ceilings: tuple[Length, ...] = ()  # lengths that it is at most
    floors: tuple[Length, ...] = ()  # if any, it is the largest of these
    is_size: bool = False  # it is the size of the tensor's axis `index`, and not an element


@dataclass(frozen=True, eq=False)
class Length:
    """An integer of the form  constant + factor * unknown + factor * unknown + ..."""

    constant: int
    terms: tuple[tuple[Unknown, int], ...] = ()  # each unknown comes once, and no factor is 0

    @classmethod
    def of(cls, unknown: Unknown) -> Length:
        return cls(0, ((unknown, 1),))

    def __add__(self, other: Length) -> Length:
        factors = dict(self.terms)
        for unknown, factor in other.terms:
            factors[unknown] = factors.get(unknown, 0) + factor
        terms = tuple((unknown, factor) for unknown, factor in factors.items() if factor != 0)
        return Length(self.constant + other.constant, terms)

    def __mul__(self, times: int) -> Length:
        if times == 0:
            return Length(0)
        return Length(self.constant * times, tuple((unknown, factor * times) for unknown, factor in self.terms))

    def __neg__(self) -> Length:
        return self * -1

    def __sub__(self, other: Length) -> Length:
        return self + -other

    def equals(self, other: Length) -> bool:
        """Are the two known to be equal, whatever the unknowns hold?"""
        return (self - other).fixed == 0

    @property
    def key(self) -> Hashable:
        """Something that is equal for lengths that are known to be equal."""
        return self.constant, frozenset(self.terms)

    @property
    def fixed(self) -> int | None:
        """The number, if it depends on no unknown."""
        return None if self.terms else self.constant

    @property
    def low(self) -> float:
        return -(-self).high

    @property
    def high(self) -> float:
        return self._highest(_MOST_SUBSTITUTED)

    def _highest(self, substitutions: int) -> float:
        """In 100 - n - max(0, 100 - n), the floor 100 - n in place of the maximum shows that the sum is at most 0."""
        highest = self.constant + sum(factor * (each.high if factor > 0 else each.low) for each, factor in self.terms)
        if substitutions and 1 < len(self.terms) <= _MOST_SUBSTITUTED:
            for unknown, factor in self.terms:
                rest = self - Length.of(unknown) * factor
                above = [
                    (rest + other * factor)._highest(substitutions - 1) for other in unknown.ceilings if factor > 0
                ]
                by_floors = [(rest + other * factor)._highest(substitutions - 1) for other in unknown.floors]
                if factor > 0 and by_floors:  # it equals one of them, and which is not known
                    by_floors = [max(by_floors)]
                highest = min([highest, *above, *by_floors])
        return highest

    @property
    def ceiling(self) -> Length | None:
        """A length that is at least this one, and that the inputs' shapes decide."""
        total = Length(self.constant)
        for unknown, factor in self.terms:
            extreme = unknown.high if factor > 0 else unknown.low
            by_shapes = [each for each in unknown.ceilings if factor > 0 and not each.varies]
            if not unknown.varies:
                total += Length.of(unknown) * factor
            elif math.isfinite(extreme):
                total += Length(int(extreme)) * factor
            elif by_shapes:
                total += by_shapes[0] * factor
            else:
                return None
        return total

    @property
    def varies(self) -> bool:
        """Does it depend on the data?"""
        return any(unknown.varies for unknown, _ in self.terms)


def with_ceilings(lengths: Sequence[Length]) -> tuple[Length, ...]:
    """Return the `ceilings` of an unknown that is at most each of these, with one from shapes if they have any."""
    by_shapes = (each.ceiling for each in lengths if each.varies and each.high == math.inf)
    return (*lengths, *(each for each in by_shapes if each is not None))


_NewUnknown = Callable[..., Length]  # makes the element in question an unknown, given `Unknown`'s bounds


class Arithmetic:
    """Works out a `Length` for each element of a small tensor. It is given the two sets of a `Dependence`."""

    def __init__(self, by_data: Container[Value], shaped_by_data: Container[Value] = ()) -> None:
        self.by_data = by_data
        self.limits = LimitFinder(by_data, shaped_by_data)
        self.found: dict[Value, list[Length]] = {}
        self._sizes: dict[Size, Length] = {}

    def size(self, size: Size) -> Length:
        """Return the length for an open size that does not depend on the data."""
        for each in postorder([size], lambda each: () if each in self._sizes else _givers(each)):
            if each not in self._sizes:
                given = {self._sizes[giver].key: self._sizes[giver] for giver in _givers(each)}
                own = Length.of(Unknown(*each, low=0, high=math.inf, varies=False, is_size=True))
                self._sizes[each] = given.popitem()[1] if len(given) == 1 else own
        return self._sizes[size]

    def of(self, value: Value) -> list[Length]:
        """Return each element of a small tensor of integers or bools, in row-major order."""
        if not _is_small(value):
            raise Declined(f"'{value.name}' is not a short list of sizes")
        for each in postorder([value], self._needs):
            if each not in self.found:
                self.found[each] = self._compute(each)
        return self.found[value]

    def _needs(self, value: Value) -> list[Value]:
        """Return the inputs that a value's elements follow from, or nothing if they need not or can't be followed."""
        node = value.node
        if value in self.found or value.known is not None:
            return []
        if node.op in _COMPUTING:
            needed = node.inputs
        elif node.op == "Shape" and value not in self.by_data and _counts_by_one(node.inputs[0]):
            needed = node.inputs[0].node.inputs[:2]
        elif node.op == "Prod" and value.rank == 0:
            needed = node.inputs[:1]
        elif node.op in MOVES_DATA:
            needed = node.inputs[MOVES_DATA[node.op]]
        else:
            return []
        return list(needed) if all(map(_is_small, needed)) else []

    def _compute(self, value: Value) -> list[Length]:
        if value.known is not None:
            return [Length(int(each)) for each in value.known.ravel()]
        if self._needs(value):
            found: list[Length] | None
            if value.op == "Shape":
                (start,), (limit,) = (self.found[each] for each in self._needs(value))
                found = [limit - start] if (limit - start).low >= 0 else [self._open_size(value, 0)]
            elif value.op == "Prod":
                found = _product_of_all(self.found[value.node.inputs[0]])
            else:
                found = self._elementwise(value) if value.op in _COMPUTING else self._moved(value)
            if found is not None:
                return found
        elif value.op == "Shape" and (shape := value.node.inputs[0].shape):
            return [self._open_size(value, axis) if size is None else Length(size) for axis, size in enumerate(shape)]
        return [self._anything(value, index) for index in range(math.prod(value.static_shape or ()))]

    def _unknown(self, value: Value, index: int, low: float, high: float, **others: tuple[Length, ...]) -> Length:
        ceilings, floors = with_ceilings(others.get("ceilings", ())), others.get("floors", ())
        return Length.of(Unknown(value, index, low, high, value in self.by_data, ceilings, floors))

    def _open_size(self, shape: Value, axis: int) -> Length:
        if shape in self.by_data:
            return self._unknown(shape, axis, 0, math.inf)
        measured = shape.node.inputs[0]
        is_joined = measured.op == "ConcatV2" and measured.rank == 1
        parts = measured.node.inputs[:-1] if is_joined else [measured]
        sizes = (
            Length(part.static_shape[axis]) if part.static_shape else self.size(Size(part, axis)) for part in parts
        )
        return sum(sizes, Length(0))

    def _anything(self, value: Value, index: int) -> Length:
        """Return an element of which only the limits of its whole tensor are known."""
        low, high, _ = self.limits.of(value)
        if high == math.inf and (ceiling := self.highest(value)):
            return self._unknown(value, index, low, ceiling.high, ceilings=(ceiling,))
        return self._unknown(value, index, low, high)

    def highest(self, value: Value) -> Length | None:
        """Return a length of at least 0 that no element is above and that no data decides, if one is known."""
        _, high, limit = self.limits.of(value)
        if high < math.inf:
            return Length(max(int(high), 0))
        if limit is None:
            return None
        ceiling = self.size(limit) if isinstance(limit, Size) else self.of(limit)[0]
        return ceiling if ceiling.low >= 0 else None

    def _elementwise(self, value: Value) -> list[Length] | None:
        node = value.node
        if node.op == "Select" and node.inputs[0].rank not in (0, value.rank):
            return None  # its condition chooses rows, which is not how NumPy broadcasts
        if node.op in _SELECTS and value.rank == 0 and (chosen := self._chosen_by_comparison(value)):
            return [chosen]
        broadcast = []
        for each in node.inputs:
            elements = np.array(self.found[each], object).reshape(each.static_shape or ())
            broadcast.append(np.broadcast_to(elements, value.static_shape or ()).ravel())
        found = []
        for index, operands in enumerate(zip(*broadcast)):
            result = _apply(node, operands, functools.partial(self._unknown, value, index))
            found.append(self._anything(value, index) if result is None else result)
        return found

    def _chosen_by_comparison(self, value: Value) -> Length | None:
        """In where(100 > n, n, 100), n is chosen only if it is under 100. So the result is at most 100."""
        condition, if_true, if_false = value.node.inputs
        if condition.op not in _COMPARISONS or not all(each in self.found for each in condition.node.inputs):
            return None
        (left,), (right,) = (self.found[each] for each in condition.node.inputs)
        margin = _margin(condition.op, left, right)
        if margin.low > 0 or margin.high <= 0:
            return None
        (a,), (b,) = self.found[if_true], self.found[if_false]
        low_a, high_a = _bounds_given(a, margin - Length(1))
        low_b, high_b = _bounds_given(b, -margin)
        return self._unknown(value, 0, min(low_a, low_b), max(high_a, high_b))

    def _moved(self, value: Value) -> list[Length] | None:
        """Follow an op that only moves elements: number them, and run it on the numbers to see where each ends up."""
        node = value.node
        data_positions = range(len(node.inputs))[MOVES_DATA[node.op]]
        numbered = [Length(0)]  # the number 0 is what Pad adds
        arguments = []
        for position, each in enumerate(node.inputs):
            if position in data_positions:
                elements = self.found[each]
                numbers = np.arange(len(numbered), len(numbered) + len(elements), dtype="int32")
                arguments.append(numbers.reshape(each.static_shape or ()))
                numbered += elements
            elif each.known is not None:
                arguments.append(np.asarray(each.known))
            else:
                return None
        try:
            moved = evaluate(node.op, node.attrs, arguments)[value.index]
        except RunError:
            return None
        return [numbered[number] for number in moved.ravel()]


def _counts_by_one(value: Value) -> bool:
    return value.op == "Range" and bool(value.node.inputs[2].known == 1)


def _givers(size: Size) -> list[Size]:
    """Return the sizes of the op's inputs of which this one is the broadcast, if the op keeps its inputs' shape."""
    value = size.value
    inputs = value.node.inputs[:1] if value.op == "Cumsum" else value.node.inputs
    if (value.op not in ELEMENTWISE and value.op != "Cumsum") or any(each.shape is None for each in inputs):
        return []
    from_end = size.axis - (value.rank or 0)
    spanning = [each for each in inputs if each.shape and len(each.shape) >= -from_end and each.shape[from_end] != 1]
    return [Size(each, (each.rank or 0) + from_end) for each in spanning]


def counts_true_elements(node: Node) -> bool:
    """Is the node a sum, down to one number, of bools that were cast to integers?"""
    if node.op != "Sum" or node.output.rank != 0 or node.output.is_float:
        return False
    return node.inputs[0].op == "Cast" and node.inputs[0].node.inputs[0].dtype == "bool"


def _margin(comparison: str, left: Length, right: Length) -> Length:
    """Return a number that is above 0 exactly if the comparison holds."""
    difference = left - right if comparison.startswith("Greater") else right - left
    return difference + Length(1) if comparison.endswith("Equal") else difference


def _bounds_given(length: Length, not_negative: Length) -> tuple[float, float]:
    """Return the bounds of a length, given that another is at least 0."""
    return max(length.low, (length - not_negative).low), min(length.high, (length + not_negative).high)


def _is_small(value: Value) -> bool:
    shape = value.static_shape
    return value.dtype in ("int32", "int64", "bool") and shape is not None and math.prod(shape) <= _MOST_ELEMENTS


def _apply(node: Node, operands: Sequence[Length], unknown: _NewUnknown) -> Length | None:
    """Apply an op of _COMPUTING to one element of each input. Return None if nothing is known of the result."""
    match node.op, operands:
        case "Add" | "AddV2", (a, b):
            return a + b
        case "Sub", (a, b):
            return a - b
        case "Neg", (a,):
            return -a
        case "Cast", (a,) if node.output.dtype != "bool":
            return a
        case "Mul", (a, b):
            return _product(a, b)
        case "Minimum", (a, b):
            return _minimum(a, b, unknown)
        case "Maximum", (a, b):
            return _maximum(a, b, unknown)
        case "Select" | "SelectV2", (condition, a, b):
            return _select(condition, a, b, unknown)
        case "Greater" | "GreaterEqual" | "Less" | "LessEqual", (a, b):
            return _is_positive(_margin(node.op, a, b))
    return None


def _product(a: Length, b: Length) -> Length | None:
    if b.fixed is not None:
        return a * b.fixed
    if a.fixed is not None:
        return b * a.fixed
    return None


def _product_of_all(factors: Sequence[Length]) -> list[Length] | None:
    product = Length(1)
    for factor in factors:
        if (longer := _product(product, factor)) is None:
            return None
        product = longer
    return [product]


def _minimum(a: Length, b: Length, unknown: _NewUnknown) -> Length:
    if (a - b).high <= 0:
        return a
    if (a - b).low >= 0:
        return b
    return unknown(min(a.low, b.low), min(a.high, b.high), ceilings=(a, b))


def _maximum(a: Length, b: Length, unknown: _NewUnknown) -> Length:
    if (a - b).high <= 0:
        return b
    if (a - b).low >= 0:
        return a
    # What is above one of the two is above their maximum, if it is above the other too.
    above = [each.ceiling for each in (a, b)]
    ceilings = tuple(each for each in above if each and (each - a).low >= 0 and (each - b).low >= 0)
    return unknown(max(a.low, b.low), max(a.high, b.high), ceilings=ceilings, floors=(a, b))


def _select(condition: Length, a: Length, b: Length, unknown: _NewUnknown) -> Length:
    if condition.fixed is None:
        return unknown(min(a.low, b.low), max(a.high, b.high))
    return a if condition.fixed else b


def _is_positive(length: Length) -> Length | None:
    """Return 1 for true and 0 for false, if the bounds decide it."""
    if length.low > 0:
        return Length(1)
    if length.high <= 0:
        return Length(0)
    return None
