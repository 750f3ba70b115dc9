"""Name the ops that no stage could convert, when an earlier failure keeps the export from finding them."""

from __future__ import annotations

import re

from trtprep.export.blockers import Blocker, explain, refusal
from trtprep.export.own_ops import OWN_MAPPINGS
from trtprep.export.tf2onnx_ops import TRUSTED
from trtprep.freeze.cut import data_path
from trtprep.freeze.definitions import output_dtypes
from trtprep.freeze.retired_ops import RETIRED_OPS
from trtprep.freeze.selection import Selection
from trtprep.graph.names import FOREIGN_OP
from trtprep.graph.order import reachable
from trtprep.passes.definitions import ops_offered_to
from trtprep.passes.refusals import Unsupported, lacking_operator
from trtprep.passes.schedule import LOWERINGS, REWRITES
from trtprep.sources.nodes import ENTER, EXIT, MERGE, NEXT_ITERATION, SWITCH, SourceNode, consumers_of, past_identities
from trtprep.targets.table import Target
from trtprep.tfbridge.ops import is_pure, op_def

# The import turns these into other things.
_IMPORTED = (*SWITCH, *MERGE, *ENTER, *EXIT, *NEXT_ITERATION, "LoopCond", "IdentityN", "Rank", "PlaceholderWithDefault")
# An op whose name contains the key needs this ONNX operator, which some targets lack.
_NEEDED_OPERATORS = {"Where": "NonZero", "Unique": "Unique"}


def exported_ops() -> frozenset[str]:
    """Return the ops that a lowering or a mapping takes."""
    return TRUSTED.union(OWN_MAPPINGS, ops_offered_to(LOWERINGS)) - {"Suppress"}  # our own op, and not TensorFlow's


def other_blockers(selection: Selection, target: Target, said: str) -> list[str]:
    """Explain each op between the inputs and the outputs that has no way into an engine, unless `said` names it."""
    known = exported_ops().union(_IMPORTED, RETIRED_OPS, ops_offered_to(REWRITES))
    already_named = set(re.findall(r"\w+", said))
    blockers = []
    for node in _suspects(selection):
        op = _foreign_op(node) or node.op
        if op not in already_named and (why := _why_not(node, known, target)):
            blockers.append(Blocker(node.name, op, why))
    return explain(blockers)


def _foreign_op(node: SourceNode) -> str | None:
    """Return the TFLite op that a node stands for, if it is one that we could not translate."""
    token = node.attrs["token"].s.decode(errors="replace") if "token" in node.attrs else ""
    return re.split(r"\W", token.removeprefix(FOREIGN_OP))[0] if token.startswith(FOREIGN_OP) else None


def _suspects(selection: Selection) -> list[SourceNode]:
    """Return the nodes that the inputs feed and the outputs need."""
    cuts = set(selection.inputs.values())
    path = data_path(selection.nodes, selection.outputs.values(), cuts)
    nodes = {ref.node: selection.nodes[ref.node] for ref in path}
    inputs = [ref.node for ref in cuts if ref.node in nodes]
    consumers = consumers_of(nodes)
    fed = reachable(inputs, lambda name: consumers[name])
    suspects = [node for name, node in reversed(nodes.items()) if name in fed and name not in inputs]
    outputs = {past_identities(ref, selection.nodes).node for ref in selection.outputs.values()}
    # Further from the outputs, a Where is mostly carried as a padded tensor.
    return [node for node in suspects if node.op != "Where" or node.name in outputs]


def _why_not(node: SourceNode, known: frozenset[str], target: Target) -> Unsupported | None:
    """Return why the node's op can't go into an engine, or None if some stage may yet convert it."""
    definition = op_def(node.op)
    if definition is None:
        return Unsupported("TensorFlow does not define this op", "Rebuild the model without it.")
    for part, operator in _NEEDED_OPERATORS.items():
        if part in node.op and operator in target.lacks:
            return lacking_operator(operator, target)
    calls_function = any("func" in attr.type for attr in definition.attr)
    works_on_lists = "variant" in (output_dtypes(node) or ()) or node.op.startswith("TensorList")
    if node.op in known or not is_pure(node.op) or calls_function or works_on_lists:
        return None
    return refusal(node.op)
