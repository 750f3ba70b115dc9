"""Keep only the branch that a constant condition takes."""

from __future__ import annotations

import dataclasses

from trtprep.graph.ir import Node, Value
from trtprep.options.named_sizes import NamedSizes
from trtprep.passes.branches.facts import SizeFacts
from trtprep.passes.definitions import rewrite
from trtprep.passes.editor import Editor


@rewrite("branches that are never taken removed", ("If", "Select", "SelectV2"))
def remove_dead_branches(node: Node, editor: Editor) -> list[Value] | None:
    """If(false){a}{b}  becomes  b. So does Select(false, a, b), where b already has the result's shape."""
    condition = node.inputs[0].known
    if condition is None or condition.size != 1:
        return None
    is_true = bool(condition.item())
    if node.op == "If":
        return _inline_branch(node, is_true)
    return _selected_operand(node, is_true, editor)


def _inline_branch(node: Node, is_true: bool) -> list[Value]:
    branch = node.regions["then" if is_true else "else"]
    for inner in branch.nodes:
        node.graph.adopt(inner)
    return list(branch.results)


def _selected_operand(node: Node, is_true: bool, editor: Editor) -> list[Value] | None:
    _, if_true, if_false = node.inputs
    chosen, other = (if_true, if_false) if is_true else (if_false, if_true)
    if chosen.rank != node.output.rank or (node.op == "SelectV2" and _may_broadcast(chosen, other, editor)):
        return None
    return [chosen]


def _may_broadcast(chosen: Value, other: Value, editor: Editor) -> bool:
    """Could `other` stretch an axis of `chosen`? An open size may be 1 where the other's is not."""
    if chosen.shape is None or other.shape is None:
        return other.rank != 0
    pairs = zip(reversed(chosen.shape), reversed(other.shape))
    may_stretch = any(own in (None, 1) and others != 1 for own, others in pairs)
    # This very broadcast may be all that ties two inputs' sizes, and it also takes a 1 for either.
    untied = dataclasses.replace(editor.model, sizes=NamedSizes())
    return may_stretch and not SizeFacts(untied).have_same_shape(chosen, other)
