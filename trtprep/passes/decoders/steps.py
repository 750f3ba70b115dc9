"""Find the most steps that a loop can take, from how its integers change between one step and the next."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from trtprep.graph.ir import Graph, Node, Size, Value
from trtprep.graph.kinds import ADD, RESHAPING, ops
from trtprep.graph.model import Model
from trtprep.graph.order import operands, reachable
from trtprep.options.readers import MOST_STEPS
from trtprep.passes.branches.facts import SizeFacts
from trtprep.passes.lengths.arithmetic import Arithmetic
from trtprep.passes.loops.analysis import Declined, terms_of
from trtprep.passes.loops.lists import count_of
from trtprep.passes.loops.regions import instantiate
from trtprep.tfbridge.builder import Builder

_SELECTS = ops("Select SelectV2")
_OPPOSITES = {"Less": "GreaterEqual", "LessEqual": "Greater", "Greater": "LessEqual", "GreaterEqual": "Less"}


class NoBound(Declined):
    """Nothing in the graph limits the loop's steps."""


class Growth(NamedTuple):
    """A carried tensor gains `amount` entries along `axis` at each step."""

    axis: int
    amount: int


class Offset(NamedTuple):
    """An integer of a loop's body is the carried value at `position`, plus from `least` to `most`."""

    position: int
    least: int
    most: int


class Steps(NamedTuple):
    """int32 scalars that are constant or follow from the inputs' shapes, and so may be the sizes of tensors."""

    most: Value  # at least 1
    exactly: Value | None  # None if the data may end the loop earlier


class _Test(NamedTuple):
    """The loop goes on only while `rising` is below `limit`, or at most `limit` if `may_equal`."""

    region: Graph
    rising: Value
    limit: Value
    may_equal: bool


def offset_of(value: Value, body: Graph) -> Offset | None:
    """Read  i,  i + 2,  i + int(flag)  and  cond(c, i + 1, i), where the loop carries i."""
    if value in body.params:
        return Offset(body.params.index(value), 0, 0)
    node = value.node
    if body not in node.graph.enclosing() or value.is_float:
        return None
    if node.op == "Cast":
        return offset_of(node.inputs[0], body)
    if node.op == "If":
        return _either([offset_of(region.results[value.index], body) for region in node.regions.values()])
    if node.op in _SELECTS or node.op == "Maximum":
        return _either([offset_of(each, body) for each in node.inputs[-2:]])
    if node.op in ADD or node.op == "Sub":
        a, b = node.inputs
        for base, addend in [(a, b)] if node.op == "Sub" else [(a, b), (b, a)]:
            if (added := _values_of(addend)) and (offset := offset_of(base, body)):
                added = [-each for each in added] if node.op == "Sub" else added
                return Offset(offset.position, offset.least + min(added), offset.most + max(added))
    return None


def _values_of(addend: Value) -> list[int]:
    """Return the least and the most that a scalar may hold, or nothing if that is unknown."""
    if addend.rank != 0:
        return []
    if addend.known is not None:
        return [int(addend.known)]
    return [0, 1] if addend.op == "Cast" and addend.node.inputs[0].dtype == "bool" else []


def _either(choices: list[Offset | None]) -> Offset | None:
    found = [each for each in choices if each]
    if len(found) < len(choices) or len({each.position for each in found}) > 1:
        return None
    return Offset(found[0].position, min(each.least for each in found), max(each.most for each in found))


def change_of(loop: Node, position: int) -> Offset | None:
    """Return by how much a step may change a carried scalar."""
    body = loop.regions["body"]
    offset = offset_of(body.results[position], body) if body.params[position].rank == 0 else None
    return offset if offset and offset.position == position else None


def counters_of(loop: Node) -> dict[int, int]:
    """Return what each step adds to the carried scalars that always change alike, by their positions."""
    changes = [change_of(loop, position) for position in range(len(loop.inputs))]
    return {each.position: each.least for each in changes if each and each.least == each.most}


def bound_steps(loop: Node, growths: Mapping[int, Growth], model: Model, build: Builder) -> Steps:
    """Add the bound of a loop's number of steps before it, or raise `NoBound`."""
    rates, cond = _Rates(loop, growths), loop.regions["cond"]
    bounds, is_exact = [], True
    for term in _conjunction(cond.results[0]):
        tests = [(each, 0) for each in _tests_in(term, cond, holds=True)]
        # A flag that one step sets ends the loop before the next, so that step itself counts too.
        tests += [(each, 1) for each in _tests_behind_flag(term, loop)]
        is_counted = False
        for test, last_step in tests:
            if (steps := _steps_until_failure(test, loop, rates, build)) is not None:
                steps = build.op("AddV2", build.op("Maximum", steps, 0), last_step)
                bounds.append(_as_size(steps, model, build))
                is_counted = term.op in _OPPOSITES and bounds[-1] is steps
        is_exact &= is_counted
    if not (usable := [each for each in bounds if each is not None]):
        raise NoBound("nothing in the graph bounds its number of steps")
    least = functools.reduce(lambda a, b: build.op("Minimum", a, b), usable)
    return Steps(build.op("Maximum", least, 1), least if is_exact else None)


def counter_after(loop: Node, position: int, steps: Value, build: Builder) -> Value:
    """Add what one of the loop's counters holds after so many steps."""
    first = loop.inputs[position]
    return build.op("AddV2", first, build.cast(build.op("Mul", steps, counters_of(loop)[position]), first.dtype))


def _conjunction(condition: Value) -> Iterator[Value]:
    """Yield what must all hold for the condition to hold. AutoGraph writes  a and b  as  cond(a, b, False)."""
    for term in terms_of("LogicalAnd", [condition]):
        if term.op in RESHAPING:
            yield from _conjunction(term.node.inputs[0])
        elif term.op == "If":
            then, otherwise = (term.node.regions[name].results[term.index] for name in ("then", "else"))
            if otherwise is term.node.inputs[0] or (otherwise.known is not None and not otherwise.known.any()):
                yield from _conjunction(term.node.inputs[0])
                yield from _conjunction(then)
        else:
            yield term


def _tests_in(term: Value, region: Graph, holds: bool) -> Iterator[_Test]:
    """Yield the comparisons that are true whenever the term holds, or with `holds` false whenever it does not."""
    op = term.op
    if op == "LogicalNot":
        yield from _tests_in(term.node.inputs[0], region, not holds)
    elif op == ("LogicalAnd" if holds else "LogicalOr") and term.rank == 0:
        for each in term.node.inputs:
            yield from _tests_in(each, region, holds)
    elif op in _OPPOSITES and term.rank == 0 and not term.node.inputs[0].is_float:
        op = op if holds else _OPPOSITES[op]
        a, b = term.node.inputs
        rising, limit = (a, b) if op.startswith("Less") else (b, a)
        yield _Test(region, rising, limit, op.endswith("Equal"))


def _tests_behind_flag(term: Value, loop: Node) -> Iterator[_Test]:
    """Read  while not all(done): ...; done = done | (i + 1 >= n),  as older decoders have it."""
    cond, body = loop.regions["cond"], loop.regions["body"]
    if term.op != "LogicalNot":
        return
    flag = term.node.inputs[0]
    if flag.op in ("All", "Any"):
        flag = flag.node.inputs[0]
    if flag in cond.params:
        for part in terms_of("LogicalOr", [body.results[cond.params.index(flag)]]):
            yield from _tests_in(part, body, holds=False)


class _Rates:
    """What each step adds to an integer scalar of the loop's condition or body, where that is always the same."""

    def __init__(self, loop: Node, growths: Mapping[int, Growth]) -> None:
        self.regions = list(loop.regions.values())
        self.positions = {param: position for region in self.regions for position, param in enumerate(region.params)}
        self.counters = counters_of(loop)
        self.growths = growths

    def of(self, value: Value) -> int | None:
        node, count = value.node, count_of(value)
        if isinstance(count, int) or self._is_invariant(value):
            return 0
        if value in self.positions:
            return self.counters.get(self.positions[value])
        if isinstance(count, Size) and count.value in self.positions:
            growth = self.growths.get(self.positions[count.value])
            return growth.amount if growth and growth.axis == count.axis else None
        if node.op == "Cast" and not node.inputs[0].is_float:
            return self.of(node.inputs[0])
        if node.op in ADD or node.op == "Sub":
            a, b = map(self.of, node.inputs)
            if a is not None and b is not None:
                return a - b if node.op == "Sub" else a + b
        return None

    def _is_invariant(self, value: Value) -> bool:
        def sources(each: Value) -> tuple[Value, ...]:
            is_inside = any(graph in self.regions for graph in each.node.graph.enclosing())
            return operands(each.node) if is_inside else ()

        return self.positions.keys().isdisjoint(reachable([value], sources))


def _steps_until_failure(test: _Test, loop: Node, rates: _Rates, build: Builder) -> Value | None:
    """Add the number of steps at which the test still holds, if it gets nearer to failing by the same at each."""
    rise, limit_rise = rates.of(test.rising), rates.of(test.limit)
    if rise is None or limit_rise is None or rise <= limit_rise:
        return None
    rate = rise - limit_rise
    first, limit = instantiate(test.region, loop.inputs, build, [test.rising, test.limit])
    if any(each.node.graph not in loop.graph.enclosing() for each in (first, limit)):
        return None  # it is computed inside a branch
    if limit.known is not None and abs(int(limit.known)) > MOST_STEPS:
        return None  # as the largest int32, which stands for no limit
    gap = build.op(
        "AddV2", build.op("Sub", build.cast(limit, "int32"), build.cast(first, "int32")), int(test.may_equal)
    )
    return gap if rate == 1 else build.op("FloorDiv", build.op("AddV2", gap, rate - 1), rate)


def _as_size(steps: Value, model: Model, build: Builder) -> Value | None:
    """Return the number itself if TensorRT knows it before it runs, and else the most that it can be, if any."""
    if SizeFacts(model).follows_from_sizes(steps):
        return steps
    (length,) = Arithmetic(by_data=()).of(steps)
    return None if length.high > MOST_STEPS else build.constant(math.floor(length.high), "int32")
