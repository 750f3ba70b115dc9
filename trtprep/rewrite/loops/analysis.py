"""Prove that a loop is a map: that iteration i reads and writes only element i, and hands nothing else on."""

from __future__ import annotations

from dataclasses import dataclass

from trtprep.graph.ir import Graph, Node, Value
from trtprep.graph.kinds import ADD, has_effect
from trtprep.graph.order import operands, reachable
from trtprep.rewrite.loops.lists import count_of


class NotBatchable(Exception):
    """Says why a loop has to stay a loop."""


@dataclass
class Map:
    counters: list[int]  # positions of the carried values that run 0, 1, 2, ...
    limits: list[Value]  # the loop ends when the counters reach the least of these
    writes: dict[int, Node]  # for each carried list, the TensorListSetItem that fills it


def analyse(loop: Node) -> Map:
    body = loop.regions["body"]
    if effect := next((node for region in loop.regions.values() for node in region.members if has_effect(node)), None):
        raise NotBatchable(f"node '{effect.name}' ({effect.op}) has an effect on each iteration")
    counters = [position for position in range(len(loop.inputs)) if _is_counter(loop, position)]
    indices = [body.params[position] for position in counters]
    others = {
        position: pair for position, pair in enumerate(zip(body.params, body.results)) if position not in counters
    }
    for param, result in others.values():
        if result.op != "TensorListSetItem" or result.node.inputs[0] is not param:
            raise NotBatchable(f"it carries '{result.name}' from one iteration to the next")
    writes = {}
    for position, (param, result) in others.items():
        if result.node.inputs[1] not in indices:
            raise NotBatchable(f"node '{result.name}' does not write at the loop's counter")
        if len(param.uses) > 1 or len(result.uses) > 1 or loop.regions["cond"].params[position].uses:
            raise NotBatchable(f"it reads the list that node '{result.name}' writes")
        if loop.inputs[position].op != "TensorListReserve":
            raise NotBatchable(f"the list that node '{result.name}' writes does not start empty")
        writes[position] = result.node
    return Map(counters, _limits(loop.regions["cond"], counters), writes)


def _is_counter(loop: Node, position: int) -> bool:
    param, result = loop.regions["body"].params[position], loop.regions["body"].results[position]
    if param.rank != 0 or count_of(loop.inputs[position]) != 0 or result.op not in ADD:
        return False
    return any(
        a is param and b.rank == 0 and count_of(b) == 1 for a, b in (result.node.inputs, result.node.inputs[::-1])
    )


def _limits(cond: Graph, counters: list[int]) -> list[Value]:
    """Return each n in a condition of the form  i < n and j < m."""
    indices = [cond.params[position] for position in counters]
    limits = []
    for term in reachable(cond.results, lambda value: value.node.inputs if value.op == "LogicalAnd" else ()):
        if term.op == "LogicalAnd" or (term.known is not None and term.known.all()):
            continue
        sides = {"Less": term.node.inputs, "Greater": term.node.inputs[::-1]}.get(term.op)
        if not sides or sides[0] not in indices or sides[1].rank != 0 or not _is_invariant(sides[1], cond):
            raise NotBatchable(f"its condition '{term.name}' is not a counter running up to a fixed limit")
        limits.append(sides[1])
    if not limits:
        raise NotBatchable("no counter ends it")
    return limits


def _is_invariant(value: Value, region: Graph) -> bool:
    needed = reachable([value], lambda each: operands(each.node) if each.node.graph is region else ())
    return not any(param in needed for param in region.params)
