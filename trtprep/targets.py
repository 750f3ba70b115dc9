"""The TensorRT versions that a model can be converted for, one row of data each."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    name: str
    title: str
    opset: int


RTX = Target("rtx", "TensorRT-RTX", opset=17)
TARGETS = {"auto": RTX, "rtx": RTX}
