"""A decoder that stops before it appends the end mark. Its tensor then grows at every step but the last."""

from __future__ import annotations

from trtprep.graph.ir import Graph, Node, Value
from trtprep.graph.kinds import MOVES_DATA, ops
from trtprep.graph.order import reachable
from trtprep.passes.decoders.buffers import carry, filled_part
from trtprep.passes.definitions import rewrite
from trtprep.passes.editor import Editor
from trtprep.passes.loops.regions import instantiate
from trtprep.tfbridge.builder import Builder

# These run even on the step that appends nothing, so they must not fail for any values.
_SAFE = (MOVES_DATA.keys() | {"Cast"}) - ops("Gather GatherV2 GatherNd")


@rewrite("appends that the last step skips made for every step", ("While",))
def append_at_every_step(node: Node, editor: Editor) -> list[Value] | None:
    """while ...: if end: break; x = concat(x, y)  becomes  while ...: x = concat(x, y); if end: break,  and x[:-1]."""
    body, changed = node.regions["body"], False
    for position, (param, result) in enumerate(zip(body.params, body.results)):
        if result.op != "If" or result.node.graph is not body or len(result.uses) > 1:
            continue
        branch = result.node
        for skips_if, skipping, appending in ((True, "then", "else"), (False, "else", "then")):
            region = branch.regions[appending]
            longer = region.results[result.index]
            is_skipped = branch.regions[skipping].results[result.index] is param
            if is_skipped and _is_safe_append(longer, region) and _ends_if(node, branch.inputs[0], skips_if):
                _always_append(node, position, region, skips_if)
                changed = True
    return node.outputs if changed else None


def _is_safe_append(longer: Value, region: Graph) -> bool:
    if longer.op != "ConcatV2" or longer.rank is None or longer.node.inputs[-1].known is None:
        return False
    inside = reachable([longer], lambda value: value.node.inputs if value.node.graph is region else ())
    return all(value.op in _SAFE for value in inside if value.node.graph is region)


def _ends_if(loop: Node, predicate: Value, holds: bool) -> bool:
    """Is the loop's next condition sure to fail, after a step on which the predicate has this value?"""
    known = {predicate: holds}
    while source := _source_of(predicate):
        predicate, holds = source[0], holds == source[1]
        known[predicate] = holds
    cond = loop.regions["cond"]
    carried = {param: _truth(result, known) for param, result in zip(cond.params, loop.regions["body"].results)}
    return _truth(cond.results[0], {param: truth for param, truth in carried.items() if truth is not None}) is False


def _source_of(flag: Value) -> tuple[Value, bool] | None:
    """Return the flag that this one only repeats (True) or negates (False)."""
    if flag.op == "LogicalNot":
        return flag.node.inputs[0], False
    if flag.op == "If":
        then, otherwise = (_truth(flag.node.regions[name].results[flag.index], {}) for name in ("then", "else"))
        if then is not None and otherwise is not None and then != otherwise:
            return flag.node.inputs[0], then
    return None


def _truth(flag: Value, known: dict[Value, bool]) -> bool | None:
    """Return a flag's value given those of some others, or None if they don't tell."""
    if flag in known or flag.dtype != "bool":
        return known.get(flag)
    if flag.known is not None and flag.known.size == 1:
        return bool(flag.known.item())
    if flag.op == "If":
        choice = _truth(flag.node.inputs[0], known)
        then, otherwise = (_truth(flag.node.regions[name].results[flag.index], known) for name in ("then", "else"))
        if choice is None:
            return then if then == otherwise else None
        return then if choice else otherwise
    if flag.op == "LogicalNot":
        truth = _truth(flag.node.inputs[0], known)
        return None if truth is None else not truth
    if flag.op in ("LogicalAnd", "LogicalOr"):
        deciding = flag.op == "LogicalOr"
        return deciding if any(_truth(each, known) is deciding for each in flag.node.inputs) else None
    return None


def _always_append(loop: Node, position: int, appending: Graph, skips_if: bool) -> None:
    """Carry the longer tensor, and beside it the length that the source's tensor has."""
    body = loop.regions["body"]
    inside, outside = Builder(body, loop.name), Builder(loop.graph, loop.name)
    result, output = body.results[position], loop.outputs[position]
    (longer,) = instantiate(appending, [], inside, [appending.results[result.index]])
    axis = int(longer.node.inputs[-1].known or 0) % (longer.rank or 1)

    def length_of(tensor: Value, build: Builder) -> Value:
        return build.op("Squeeze", build.sizes(tensor, axis, axis + 1))

    before, after = length_of(body.params[position], inside), length_of(longer, inside)
    if_true, if_false = (before, after) if skips_if else (after, before)
    predicate = inside.op("Reshape", result.node.inputs[0], inside.constant([], "int32"))
    length = carry(loop, length_of(loop.inputs[position], outside))
    body.results = [*body.results, inside.op("SelectV2", predicate, if_true, if_false)]
    body.sink.set_input(position, longer)

    uses = list(output.uses)
    kept = filled_part(output, axis, length, outside)
    kept.source, kept.stands_for = output.source, output.stands_for
    output.source, output.stands_for = None, ()
    for user, slot in uses:
        user.set_input(slot, kept)
