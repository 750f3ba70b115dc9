"""Lower the ops on sparse and ragged tensors, greedy CTC decoding and tf.repeat, the cheapest way first.

1. The ops that read such a tensor are written in terms of a few, such as segment sums and scatters.
2. Where the entries were picked from a dense tensor, those few work on the dense tensor and a mask instead.
3. The ops that still make or move entries become Where, Range and gathers, which `passes.lengths` can pad.
"""

from __future__ import annotations

import functools

from trtprep.graph.ir import Graph, Node, Value
from trtprep.graph.model import Model
from trtprep.passes.definitions import rewrite
from trtprep.passes.editor import Editor
from trtprep.passes.lengths.dependence import Dependence
from trtprep.passes.lowerings.partitions import STITCH, select_instead_of_stitch
from trtprep.passes.lowerings.tracing import trace
from trtprep.passes.sparse import ctc, ragged, repeats, sparse_ops
from trtprep.passes.sparse.masked_results import MASKED_OPS, by_mask

_FIRST = {"CTCGreedyDecoder": ctc.decode_greedily, **sparse_ops.READERS, **ragged.FORMULAS}
_LAST = sparse_ops.MOVERS


@rewrite("sparse and ragged ops written out", {*_FIRST, *MASKED_OPS, *_LAST, *STITCH, "Sub", "GatherV2", "Reshape"})
def expand_sparse_ops(node: Node, editor: Editor) -> list[Value] | None:
    """segment_sum(table[ids[mask]], rows)  becomes  sum(where(mask, table[ids], 0), 1).

    Greedy CTC decoding, tf.repeat and the other sparse and ragged ops become ops whose lengths can be padded.
    """
    if node.op in _FIRST:
        return _by_formula(node, editor)
    if _joins_shards(node, editor.once(_dependence)):
        joined = select_instead_of_stitch.function(node, editor)
        return [joined] if isinstance(joined, Value) else None
    if node.op == "Sub":
        lengths = ragged.lengths_behind(node)
        return [editor.cast(lengths, node.output.dtype)] if lengths else None
    if results := by_mask(node, editor.graph, editor.once(_dependence)):
        return results
    repeat = repeats.match(node) or repeats.match_along_axis(node)
    if repeat and all(map(repeats.match_along_axis, node.output.users)):
        return None  # the reshape after it is replaced instead
    if not (repeat or node.op in _LAST) or editor.once(_has_cheaper_work):
        return None
    return repeats.by_search(node, repeat, editor, editor.once(_dependence)) if repeat else _by_formula(node, editor)


def _by_formula(node: Node, editor: Editor) -> list[Value] | None:
    results = trace(node, editor, functools.partial((_FIRST | _LAST)[node.op], node), node.inputs)
    return results and [editor.cast(new, old.dtype) for old, new in zip(node.outputs, results)]


def _joins_shards(node: Node, dependence: Dependence) -> bool:
    """Is this the end of a lookup of a varying number of ids in a table that is split into shards?"""
    split = node.inputs[0].node if node.op in STITCH else None
    return split is not None and split.op == "DynamicPartition" and split.inputs[1] in dependence.shaped_by_data


def _dependence(model: Model) -> Dependence:
    return Dependence(model.graph)


def _has_cheaper_work(model: Model) -> bool:
    """Is there a node for step 1 or 2? Step 3 waits for those, since it would hide where their entries come from."""
    dependence, scratch = Dependence(model.graph), Graph()
    found = any(
        node.op in _FIRST
        or _joins_shards(node, dependence)
        or ragged.lengths_behind(node)
        or by_mask(node, scratch, dependence)
        for node in model.graph.walk()
    )
    for node in scratch.nodes:
        node.remove()
    return found
