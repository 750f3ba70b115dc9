"""Refuse what can't run in an engine: strings, Python and tables."""

from __future__ import annotations

from trtprep.errors import CUT_IT_OFF, IdleFlagError, InputError, OpError, listing
from trtprep.freeze.lookup import shortest_name
from trtprep.graph.ir import Node, Value
from trtprep.graph.model import Model
from trtprep.graph.names import FOREIGN_OP
from trtprep.graph.order import reachable
from trtprep.sources.nodes import Nodes, Ref

# These can't even be kept in a frozen graph, since what they need is not in the graph.
_NOT_STORABLE = ("LookupTable", "PyFunc", "EagerPyFunc")
# These only pass strings on, so naming them in a message would not help.
_MOVING = ("TensorList", "Identity", "Const", "Reshape", "Squeeze", "ExpandDims", "Shape", "Size", "StridedSlice")


def refuse_handles(model: Model) -> None:
    for name, value in (*model.inputs.items(), *model.outputs.items()):
        if value.dtype in ("variant", "resource"):
            raise InputError(f"'{name}' is a handle to a list or a resource, not a tensor.", "Choose another tensor.")


def refuse_host_ops(model: Model, for_engine: bool) -> None:
    """Refuse ops that a frozen graph can't hold and, `for_engine`, also those that work on strings."""
    live = reachable((value.node for value in model.graph.results), _producers)
    blocked = [node for node in live if _is_host_op(node, for_engine)]
    if blocked:
        error = OpError(_explain(model, blocked), CUT_IT_OFF)
        error.nodes = [node.name for node in blocked]
        raise error
    if for_engine and (unread := [name for name, value in model.inputs.items() if value.dtype == "string"]):
        cause = f"input {listing(unread)} holds strings, which an engine can't take, and no output depends on it."
        raise IdleFlagError(cause, "Leave it out of --input.", "input", unread)


def _producers(node: Node) -> list[Node]:
    inputs = node.inputs[:1] if node.op == "Print" else node.inputs  # a Print's other inputs are only printed
    return [value.node for value in (*inputs, *node.region_results)]


def _is_host_op(node: Node, for_engine: bool) -> bool:
    if node.op.startswith(_NOT_STORABLE):
        return True
    if not for_engine or node.op in ("Const", "Print"):
        return False
    return any(value.dtype == "string" for value in (*node.inputs, *node.outputs))


def _explain(model: Model, blocked: list[Node]) -> str:
    """Name the string inputs and outputs, and one node for each blocked op. `blocked` starts at the outputs."""
    causes = []
    for role, tensors in (("input", model.inputs), ("output", model.outputs)):
        if names := [name for name, value in tensors.items() if value.dtype == "string"]:
            causes.append(f"{role} {listing(names)} holds strings")
    worth_naming = [node for node in blocked if node.inputs and not node.regions and not node.op.startswith(_MOVING)]
    earliest = {_op_title(node): node for node in worth_naming}
    if earliest:
        examples = [f"{title} (node '{node.name}')" for title, node in reversed(earliest.items())]
        causes.append(f"{' and '.join(examples)} can't run in an engine")
    if not causes:
        return "the model works on strings."
    return f"{', and '.join(causes)}."


def _op_title(node: Node) -> str:
    token = str(node.attrs.get("token", ""))
    return token if token.startswith(FOREIGN_OP) else node.op


def typed_name(value: Value, nodes: Nodes) -> str:
    """Return what a user would type after --input or --output to name this tensor."""
    return shortest_name(Ref.parse(str(value.source)), nodes)
