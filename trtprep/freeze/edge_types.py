"""Refuse inputs and outputs that an engine can't have. For strings, give the cut that leaves them out."""

from __future__ import annotations

import shlex

from trtprep.errors import ConversionError, InputError, listing
from trtprep.freeze.input_shapes import example_flag
from trtprep.freeze.lookup import shortest_name
from trtprep.freeze.nodes import Nodes, Ref
from trtprep.graph.ir import Value
from trtprep.graph.model import Model
from trtprep.graph.order import ancestors, operands, reachable


def refuse_lists(model: Model) -> None:
    for name, value in (*model.inputs.items(), *model.outputs.items()):
        if value.dtype in ("variant", "resource"):
            raise InputError(f"'{name}' is a handle to a list or a resource, not a tensor.", "Choose another tensor.")


def refuse_strings(model: Model, nodes: Nodes) -> None:
    if names := [name for name, value in model.inputs.items() if value.dtype == "string"]:
        flags = [example_flag(shortest_name(Ref.parse(v.source), nodes), v.shape) for v in _decoded(model) if v.source]
        raise ConversionError(
            f"input {listing(names)} holds strings, and TensorRT has no string type.",
            f"Decode on the host, and start after the decoder:  {' '.join(flags) or '--input NAME=SHAPE'}",
        )
    if names := [name for name, value in model.outputs.items() if value.dtype == "string"]:
        flags = [f"--output {shlex.quote(name)}" for name in model.outputs if name not in names]
        raise ConversionError(
            f"output {listing(names)} holds strings, and TensorRT has no string type.",
            f"Keep only numeric outputs:  {' '.join(flags) or '--output NAME'}",
        )


def _decoded(model: Model) -> list[Value]:
    """Return the first numeric tensors after the last op that handles strings."""
    live = ancestors(model.graph.results)
    tainted = {value.node for value in model.inputs.values() if value.dtype == "string"}
    host = dict.fromkeys(tainted)
    for node in model.graph.members:
        if node in live and (sources := [value for value in operands(node) if value.node in tainted]):
            tainted.add(node)
            # A list that was filled on the host has to be stacked there too.
            if any(value.dtype in ("string", "variant") and value.node in host for value in sources):
                host[node] = None
    on_host = reachable(host, lambda node: [value.node for value in operands(node) if value.node in tainted])
    found: dict[Value, None] = {}
    for node in (*model.graph.members, model.graph.sink):
        if node not in on_host and (node in live or node.op == "Return"):
            found |= dict.fromkeys(value for value in operands(node) if value.node in on_host)
    return [_best_named(value) for value in found]


def _best_named(value: Value) -> Value:
    """People mark a tensor by passing it through an Identity."""
    while len(value.users) == 1 and value.users[0].op == "Identity" and value.users[0].output.source:
        value = value.users[0].output
    return value
