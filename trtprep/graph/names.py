"""Unique names for files that need them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

# The ONNX nodes that a TensorFlow node becomes are named conv, conv#1, conv#2. TensorFlow's names can't hold this sign.
COUNTER = "#"
# A PyFunc node whose token starts with this stands for an op of another format, which has no translation.
FOREIGN_OP = "TFLite's "
CUT_SHORT = "cut_short"  # the output that --max-steps adds
# TensorRT finds a plugin by the node's op alone, but ONNX wants a domain for an op that it does not define.
PLUGIN_DOMAIN = "trt.plugins"


def source_name(onnx_name: str) -> str:
    """Return the name of the TensorFlow node that an ONNX node or tensor came from."""
    return onnx_name.partition(COUNTER)[0]


class Namer:
    """Hands out names, and never the same one twice."""

    def __init__(self, taken: Iterable[str] = (), separator: str = "_") -> None:
        self._separator = separator
        self._taken = set(taken)
        self._tries: Counter[str] = Counter()

    def claim(self, wanted: str) -> str:
        """Return `wanted`, with a number after it if it is taken."""
        name = wanted
        while name in self._taken:
            self._tries[wanted] += 1
            name = f"{wanted}{self._separator}{self._tries[wanted]}"
        self._taken.add(name)
        return name
