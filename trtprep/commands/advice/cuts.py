"""Find places to cut a model, so that the nodes which block it are left to the host."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Iterable
from enum import Enum, auto
from typing import NamedTuple

from trtprep.graph.ir import Node, Value
from trtprep.graph.kinds import CONVOLUTION, ops
from trtprep.graph.model import Model
from trtprep.graph.order import ancestors, operands, reachable

_NOT_NUMBERS = ("string", "variant", "resource")
# The ops that do most of a network's work, and that should stay in the engine.
_HEAVY = CONVOLUTION | ops("MatMul BatchMatMul BatchMatMulV2 Einsum Conv2DBackpropInput")
# The names that TensorFlow gives to the ops which make logits time-major and logarithmic, with the blank last.
_UNNAMED_STEP_TO_DECODER = re.compile(r"(transpose|log|logsoftmax|add|cast|concat|strided_slice)(_\d+)?", re.IGNORECASE)
_MOST_ENDS_BESIDE_OUTPUTS = 2


class Cut(NamedTuple):
    starts: list[Value]  # inner tensors that become inputs
    kept: list[str]  # the model's outputs that stay
    ends: list[Value]  # inner tensors that become outputs


class _Side(Enum):
    """Whether the host runs a blocked node before the engine or after it."""

    CHEAPER = auto()  # for each node, where less of the network is lost
    AFTER = auto()
    BEFORE = auto()


class _Cost(NamedTuple):
    """How much work a part of the model is."""

    heavy_ops: int
    nodes: int


def possible_cuts(model: Model, blocked: Collection[Node]) -> list[Cut]:
    """Return the cuts that leave out the blocked nodes and keep some of the network, the likeliest first."""
    live = ancestors(model.graph.results)
    fed = reachable((value.node for value in model.graph.params), lambda node: _users(node, live))
    cuts: list[Cut] = []
    last_resorts: list[Cut] = []  # these leave the host a part of the network, and still lose outputs
    # Integers at a cut are often indices that only some values suit. Floats take any, but come later in the model.
    for starts_at_floats, side in itertools.product((False, True), _Side):
        front, back = _parts_for_host(blocked, side, live, fed)
        _grow_front(front, back, live, model, starts_at_floats)
        if any(value.node in front for value in model.graph.results):
            continue
        kept = {name: value for name, value in model.outputs.items() if value.node not in back}
        returned = {_past_identities(value) for value in kept.values()}
        handed_to_host = [value for value in _ends(back, front, fed) if _past_identities(value) not in returned]
        # The host needs the ends to compute the lost outputs. Beside a real output, many would only be clutter.
        is_clutter = bool(kept) and len(handed_to_host) > _MOST_ENDS_BESIDE_OUTPUTS
        for ends in ([],) if is_clutter else (handed_to_host, []):
            needed = _needed([*kept.values(), *ends], front)
            in_engine = {value.node for value in needed if value.node in fed and value.node not in front}
            starts = [value for value in needed if value.node in front and value.op != "Input" and _can_be_named(value)]
            cut = Cut(starts, list(kept), ends)
            if cut not in (*cuts, *last_resorts) and _is_worth_an_engine(in_engine, fed):
                is_poor = len(kept) < len(model.outputs) and _cost(front).heavy_ops > 0
                (last_resorts if is_poor else cuts).append(cut)
    return cuts + last_resorts


def _needed(results: Iterable[Value], front: Collection[Node]) -> Collection[Value]:
    """Return the tensors that the results are computed from, going back as far as the front."""
    return reachable(results, lambda value: () if value.node in front else operands(value.node))


def _is_worth_an_engine(part: Collection[Node], whole: Collection[Node]) -> bool:
    if _cost(whole).heavy_ops:
        return _cost(part).heavy_ops > 0
    return any(node.op != "Input" for node in part)


def _parts_for_host(
    blocked: Iterable[Node], side: _Side, live: Collection[Node], fed: Collection[Node]
) -> tuple[dict[Node, None], dict[Node, None]]:
    """Return the front, which the host runs before the engine, and the back, which it runs after it.

    `live` are the nodes that the outputs depend on, and `fed` are those that depend on an input.
    """
    front: dict[Node, None] = {}
    back: dict[Node, None] = {}
    for node in dict.fromkeys(map(_outermost, blocked)):
        if node in front or node in back:
            continue
        before = reachable([node], lambda each: [value.node for value in operands(each) if value.node in fed])
        after = reachable([node], lambda each: _users(each, live))
        has_text_input = any(each.op == "Input" and each.output.dtype == "string" for each in before)
        is_cheaper_before = has_text_input or _cost(before) < _cost(after)
        if node in fed and (side is _Side.BEFORE or (side is _Side.CHEAPER and is_cheaper_before)):
            front.update(before)
        else:
            back.update(after)
            back.update(dict.fromkeys(_steps_to_decoder(node)))
    return front, back


def _steps_to_decoder(decoder: Node) -> list[Node]:
    """Return the nodes that only prepare a beam search's inputs, so that the cut is at the model's own logits."""
    if decoder.op != "CTCBeamSearchDecoder":
        return []

    steps = [decoder]
    for step in steps:  # which grows
        for node in dict.fromkeys(value.node for value in step.inputs):
            if node not in steps and _prepares_logits(node) and all(user in steps for user in node.output.users):
                steps.append(node)
    # Lengths that only say how many frames there are need not be outputs.
    of_lengths = reachable(decoder.inputs[1:], lambda value: () if value.op == "Shape" else value.node.inputs)
    if not any(value.op == "Input" for value in of_lengths):
        steps += [value.node for value in of_lengths if len(value.users) == 1]
    return steps


def _prepares_logits(node: Node) -> bool:
    """Is this such a step as a decoder needs, on one tensor, and without a name of the user's?"""
    if not _UNNAMED_STEP_TO_DECODER.fullmatch(node.name.rpartition("/")[2]):
        return False
    computed = [value for value in node.inputs if value.known is None]
    if node.op == "ConcatV2":  # of slices of one tensor, which reorders the classes
        return len({value.node.inputs[0] if value.op == "StridedSlice" else value for value in computed}) == 1
    is_other_slice = node.op == "StridedSlice" and any(user.op != "ConcatV2" for user in node.output.users)
    return len(computed) == 1 and not is_other_slice


def _past_identities(value: Value) -> Value:
    while value.op == "Identity":
        value = value.node.inputs[0]
    return value


def _outermost(node: Node) -> Node:
    """Return the top-level loop or branch that a node is in, or the node itself if it is in none."""
    owners = [graph.owner for graph in node.graph.enclosing() if graph.owner]
    return owners[-1] if owners else node


def _users(node: Node, live: Collection[Node]) -> list[Node]:
    users = [_outermost(user) for value in node.outputs for user in value.users]
    return [user for user in users if user in live]


def _cost(nodes: Iterable[Node]) -> _Cost:
    inside = []
    for node in nodes:
        inside.append(node)
        for region in node.regions.values():
            inside.extend(region.walk())
    heavy = [node for node in inside if node.op in _HEAVY]
    return _Cost(len(heavy), len(inside))


def _can_be_named(value: Value) -> bool:
    """Could --input or --output cut at this tensor?"""
    return value.source is not None and value.dtype not in _NOT_NUMBERS


def _grow_front(
    front: dict[Node, None], back: Collection[Node], live: Collection[Node], model: Model, to_floats: bool
) -> None:
    """Add nodes to the front until each tensor that it hands to the engine is a good place to cut."""
    for node in model.graph.members:
        if node not in live or node in front or node in back:
            continue
        handed = [value for value in operands(node) if value.node in front and value.op != "Input"]
        can_start_here = all(_can_be_named(value) and (value.is_float or not to_floats) for value in handed)
        if handed and (_marks_a_tensor(node, model) or not can_start_here):
            front[node] = None


def _marks_a_tensor(node: Node, model: Model) -> bool:
    """People name a place to cut by passing an inner tensor through an Identity, or by stating its shape."""
    if node.op not in ("Identity", "EnsureShape") or not node.output.source:
        return False
    return len(node.inputs[0].users) == 1 and node.output not in model.graph.results


def _ends(back: Collection[Node], front: Collection[Node], fed: Collection[Node]) -> list[Value]:
    """Return the last tensors before the part that is cut off, going back past those that can't be outputs."""
    handed = [value for node in back for value in operands(node) if value.node not in back]

    def is_shape(value: Value) -> bool:
        return value.entries is not None

    def earlier(value: Value) -> list[Value]:
        return [] if is_shape(value) or _can_be_named(value) else list(operands(value.node))

    found = [value for value in reachable(handed, earlier) if _can_be_named(value) and not is_shape(value)]
    return [value for value in found if value.node in fed and value.node not in front and value.op != "Input"]
