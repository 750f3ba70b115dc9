"""Choose the inner tensors to compare, besides the outputs."""

from __future__ import annotations

import math

from trtprep.graph.ir import Node, Value
from trtprep.graph.kinds import FAKE_QUANT, QUANTISE_AND_BACK, RESHAPING, ops
from trtprep.graph.model import Model
from trtprep.graph.order import ancestors, reachable

# These can map a large error to a small one, or to none.
_SQUASHING = ops("Softmax Sigmoid Tanh ArgMax ArgMin TopKV2 Greater GreaterEqual Less LessEqual Round Sign")
_PASSING = RESHAPING | ops("Identity Cast Transpose")
_ROUNDING = ops("Floor Ceil Round Rint") | FAKE_QUANT | QUANTISE_AND_BACK
_MOST_ELEMENTS = 16_000_000  # of replaced tensors, for each row of a sample


def hidden_tensors(model: Model) -> dict[str, Value]:
    """Map each output that ends in a softmax or its like to the tensor before that."""
    found = {}
    for name, value in model.outputs.items():
        while value.op in _PASSING or value.op in _SQUASHING:
            is_squashed, value = value.op in _SQUASHING, value.node.inputs[0]
            if is_squashed and _is_comparable(value):
                found[name] = value
    return found


def plugin_inputs(model: Model) -> list[Value]:
    """A check feeds in what a plugin returns, so an error before the plugin shows only in what it reads."""
    return [v for node in model.plugins() for v in node.inputs if v.source and v.op not in ("Const", "Input", "Plugin")]


def replaced_tensors(model: Model) -> tuple[list[Value], int]:
    """Return the tensors that rewrites put in place of others, evenly thinned if they are large, and their number."""
    values = [
        v for node in model.graph.members for v in node.outputs if v.is_replacement and v.uses and _is_comparable(v)
    ]
    total = sum(math.prod(size or 1 for size in value.shape or ()) for value in values)
    step = max(1, math.ceil(total / _MOST_ELEMENTS))
    return values[::-step][::-1], len(values)


def depends_on_data(value: Value) -> bool:
    """A constant, or a tensor's shape, is rightly the same on every sample."""

    def producers(each: Value) -> list[Value]:
        is_blind = each.op in ("Shape", "Size", "Rank", "ZerosLike", "OnesLike")
        return [] if is_blind else [*each.node.inputs, *each.node.region_results]

    return any(each.op == "Input" for each in reachable([value], producers))


def follows_rounding(value: Value) -> bool:
    """Is the value computed from data that was rounded to whole numbers?"""

    def rounds(node: Node) -> bool:
        is_truncated = node.op == "Cast" and "int" in node.output.dtype and not node.attrs.get("is_exact")
        return (is_truncated or node.op in _ROUNDING) and node.inputs[0].is_float and depends_on_data(node.inputs[0])

    return any(map(rounds, ancestors([value])))


def _is_comparable(value: Value) -> bool:
    is_small_constant = value.weights is not None and value.weights.is_small
    return value.is_float and value.source is not None and (value.op not in ("Const", "State") or is_small_constant)
