"""The TensorRT versions that a model can be converted for, one row of data each."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    name: str
    title: str
    opset: int
    lacks: frozenset[str]  # ONNX operators that an export could hold, and that it can't build
    edge_types: frozenset[str]  # the narrow and wide types that an input or output may keep


RTX = Target(
    "rtx",
    "TensorRT-RTX",
    17,
    frozenset({"NonZero", "NonMaxSuppression", "Unique", "Compress"}),
    frozenset({"uint8", "int8", "float64"}),
)
TARGETS = {"auto": RTX, "rtx": RTX}
