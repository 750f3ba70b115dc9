"""The rule for each TFLite op, by its name. A rule writes the op in TensorFlow."""

from __future__ import annotations

from typing import NoReturn

from trtprep.graph.kinds import ops
from trtprep.sources.tflite.op import NotTranslated, Op, Operand, Rule
from trtprep.sources.tflite.ops import arithmetic, control, custom, layers, recurrent, resize, shapes, suppression

_MODULES = (arithmetic, shapes, layers, resize, suppression, recurrent, control, custom)
_RULES = {name: rule for module in _MODULES for name, rule in module.RULES.items()}
# Each element of their results is one of their first input's, and so needs no rounding if both are quantised alike.
KEEP_THEIR_VALUES = ops(
    """RESHAPE SQUEEZE EXPAND_DIMS TRANSPOSE SLICE STRIDED_SLICE GATHER GATHER_ND PAD MIRROR_PAD TILE UNPACK REVERSE_V2
    MAX_POOL_2D RESIZE_NEAREST_NEIGHBOR DEPTH_TO_SPACE SPACE_TO_DEPTH SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND"""
)


def rule_for(name: str) -> Rule:
    return custom.flex if name.startswith(custom.FLEX) else _RULES.get(name, _no_rule)


def _no_rule(op: Op, *inputs: Operand) -> NoReturn:
    raise NotTranslated
