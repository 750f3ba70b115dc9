"""Merge nodes that compute the same thing."""

from __future__ import annotations

from collections.abc import Hashable

from trtprep.graph.ir import Node, Value
from trtprep.passes.definitions import rewrite
from trtprep.passes.editor import Editor
from trtprep.tfbridge.ops import is_pure


@rewrite("duplicates merged")
def merge_duplicates(node: Node, editor: Editor) -> list[Value] | None:
    """Two pure nodes with the same op, attributes and inputs  become  one. So do equal small constants."""
    key = _identity_of(node)
    if key is None:
        return None
    seen = editor.notes
    for graph in node.graph.enclosing():
        first = seen.get((graph, key))
        if first is not None and first in graph.members:
            return first.outputs
    seen[node.graph, key] = node
    return None


def _identity_of(node: Node) -> Hashable | None:
    """Return a key that is equal for nodes that compute the same thing, or None if the node must not be merged."""
    if node.op == "Const":
        weights = node.attrs["value"]
        # Large ones are merged only if they share this very object.
        return weights.identity() if weights.is_small else weights
    if is_pure(node.op):
        return node.op, tuple(sorted(node.attrs.items())), node.marks, node.inputs
    return None
