"""Find the scales that quantisation-aware training chose, so that calibration does not replace them."""

from __future__ import annotations

import numpy as np

from trtprep.graph.kinds import ops
from trtprep.parser.onnx_view import Op
from trtprep.precision.int8.thresholds import LEVELS
from trtprep.precision.wiring import Wiring

_KEEPS_LEVELS = ops("Transpose Reshape Squeeze Unsqueeze MaxPool Slice")
_KEEPS_RANGE = _KEEPS_LEVELS | ops("Identity Flatten Pad Resize Gather Split DepthToSpace SpaceToDepth")
_SCALES_INTEGERS = _KEEPS_RANGE | ops("Sub Add Mul")


def trained_step(tensor: str, wiring: Wiring) -> float | None:
    """Return the step of the model's own Q/DQ pair that the tensor's values come from, if there is one."""
    maker = _first_maker(tensor, wiring, _KEEPS_LEVELS)
    step = maker.values(1) if maker and maker.kind == "DequantizeLinear" else None
    return float(step.item()) if step is not None and step.size == 1 else None


def step_over_trained_range(tensor: str, wiring: Wiring) -> float | None:
    """Return the finest symmetric step that covers the clip which the tensor's values come from, if there is one."""
    maker, limits = _first_maker(tensor, wiring, _KEEPS_RANGE), []
    if maker and maker.kind == "Clip":
        limits = [maker.values(1), maker.values(2)]
    elif maker and maker.kind == "Max" and (before := maker.maker(0)) and before.kind == "Min":
        limits = [maker.values(1), before.values(1)]
    sizes = [abs(float(each.item())) for each in limits if each is not None and each.size == 1]
    return max(sizes) / LEVELS if len(sizes) == 2 else None


def has_trained_range(tensor: str, wiring: Wiring) -> bool:
    """Is it one of a full-integer model's quantised tensors? Generated samples span the range of an integer input."""
    if trained_step(tensor, wiring) or step_over_trained_range(tensor, wiring):
        return True
    maker = _first_maker(tensor, wiring, _SCALES_INTEGERS)
    return bool(maker and maker.kind in ("Cast", "DequantizeLinear"))


def _first_maker(tensor: str, wiring: Wiring, passed: frozenset[str]) -> Op | None:
    """Go back along first inputs to a node that is none of these ops."""
    maker = wiring.maker(tensor)
    while maker and maker.kind in passed:
        maker = maker.maker(0)
    return maker


def steps_of_levels(channels: np.ndarray, otherwise: np.ndarray) -> np.ndarray:
    """Return for each channel a step of which all its weights are whole multiples within a byte, if there is one."""
    steps, peaks = otherwise.copy(), np.abs(channels).max(1)
    open_rows = np.flatnonzero(peaks > 0)
    firsts = channels[:, :16]  # these rule out nearly every count

    def fit(part: np.ndarray, rows: np.ndarray, count: int) -> np.ndarray:
        levels = part[rows] * (count / peaks[rows, None])
        return np.asarray(rows[((np.abs(levels - levels.round()) < 1e-3) & (levels < 127.5)).all(1)])

    # The largest weight is some whole number of steps. 128 comes last, as only a negative weight can be that.
    for count in (*range(127, 0, -1), 128):
        rows = fit(channels, fit(firsts, open_rows, count), count)
        if rows.size:
            steps[rows] = peaks[rows] / count
            open_rows = np.setdiff1d(open_rows, rows)
    return steps
