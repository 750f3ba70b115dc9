"""Work out what `verify` would allow each golden value, so that a device only has to subtract and compare."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from trtprep.bundle.arrays import Arrays
from trtprep.bundle.manifest import Manifest
from trtprep.report.model import Tensor
from trtprep.validate.compare import Tolerance
from trtprep.validate.detections import ALLOWED_SHARES, MOST_SWAPPED, is_whole, name_of_scores
from trtprep.validate.magnitudes import finite_sizes, peak_without_mask
from trtprep.validate.reduced import MOST_CHANGED, MOST_INT8_NOISE, pooled_part_peaks
from trtprep.validate.rounding import LEFT_BY_CANCELLING

# How many times worse than at conversion a lower precision may do on the golden sample.
SLACK = 2
NO_LIMIT = 1e300  # not every awk reads "inf"

Fields = dict[str, str | float]


@dataclass
class Rule:
    """How one output is judged. The files in device/, and run.py, read the fields."""

    name: str  # each, noise, changes, overlap or none
    rtol: float = 0
    atol: np.ndarray | float = 0
    parts: np.ndarray | int = 0
    fields: Fields = field(default_factory=dict)


def outputs_with_rules(manifest: Manifest, expected: Arrays) -> Iterator[tuple[Tensor, np.ndarray, Rule]]:
    """Yield each output with its golden values and its rule. One that is not checked has no values."""
    detections = {name: expected[name] for name in manifest.detections if name in expected}
    scores = name_of_scores(detections)
    states = {tensor.next for tensor in manifest.inputs}
    for tensor in manifest.outputs:
        if tensor.name not in expected:
            if tensor.name not in states:
                yield tensor, np.empty(0), unchecked("the golden data does not hold it")
            continue
        want = expected[tensor.name]
        if scores is not None and tensor.name in detections:
            rule = _detection_rule(tensor, detections, scores, manifest)
        else:
            rule = _rule(tensor, want, manifest)
        yield tensor, want, rule


def unchecked(reason: str) -> Rule:
    return Rule("none", fields={"reason": reason})


def holds_floats(tensor: Tensor) -> bool:
    return np.dtype(tensor.dtype).kind == "f"


def _rule(tensor: Tensor, want: np.ndarray, manifest: Manifest) -> Rule:
    tolerance = Tolerance(manifest.rtol, manifest.atol, manifest.is_half or manifest.precision != "fp32")
    if tensor.name in manifest.allowances:
        return Rule("each", manifest.rtol or 0, max(manifest.allowances[tensor.name], manifest.atol or 0))
    if manifest.precision == "fp32":
        return _fp32_rule(want, holds_floats(tensor), tolerance)
    return _reduced_rule(tensor, want, tolerance, manifest)


def _by_element(want: np.ndarray, is_float: bool, tolerance: Tolerance, scales: np.ndarray | None = None) -> Rule:
    """Return the tolerance, taken apart into its relative and its absolute term."""
    rtol = dataclasses.replace(tolerance, atol=0).allowed(np.ones(()), is_float)
    atol = dataclasses.replace(tolerance, rtol=0).allowed(want, is_float, scales)
    return Rule("each", float(rtol), atol)


def _fp32_rule(want: np.ndarray, is_float: bool, tolerance: Tolerance) -> Rule:
    rule = _by_element(want, is_float, tolerance)
    if is_float and tolerance.atol is None:  # as `judge_small_values`: an error this small is unverified, not failed
        at_peak, _ = tolerance.coarse.allowed(np.array([0, peak_without_mask(finite_sizes(want))]), is_float=True)
        rule.fields["rounding"] = float(LEFT_BY_CANCELLING * at_peak)
    return rule


def _reduced_rule(tensor: Tensor, want: np.ndarray, tolerance: Tolerance, manifest: Manifest) -> Rule:
    """Return the limits of `cost_of`, and those within which `verify` takes an error for the conversion's own."""
    is_float = holds_floats(tensor)
    (peaks,) = pooled_part_peaks([want])
    rule = _by_element(want, is_float, tolerance, peaks)
    if tolerance.is_default and not is_float:
        rule.name = "changes"
        rule.fields["most"] = MOST_CHANGED[manifest.precision]
    elif tolerance.is_default and manifest.precision == "int8":
        rule.name = "noise"
        rule.fields["most"] = MOST_INT8_NOISE
        rule.parts = np.searchsorted(np.unique(peaks), peaks)
    has_parts = is_float and len(np.unique(peaks[np.isfinite(want)])) > 1
    known_share = SLACK * max(1, manifest.golden_shares.get(tensor.name, 0))
    rule.fields["known_error"] = SLACK * manifest.golden_errors.get(tensor.name, 0)
    rule.fields["known_share"] = known_share if has_parts else NO_LIMIT
    return rule


def _detection_rule(tensor: Tensor, detections: Arrays, scores: str, manifest: Manifest) -> Rule:
    """Return the rule of an output that follows an NMS. The header of the scores also describes the whole list."""
    want, lead = detections[tensor.name], detections[scores].shape
    has_rows = want.shape[: len(lead)] == lead
    if manifest.precision == "fp32":
        rule = _rule(tensor, want, manifest)
        limit = max(1, MOST_SWAPPED * lead[-1])  # rows that may be other boxes at the end of a full list
    else:
        share = 0 if is_whole(want.astype(float)) else ALLOWED_SHARES[manifest.precision]
        peak = float(finite_sizes(want).max(initial=0))
        rule = Rule("overlap", atol=share * peak) if has_rows else Rule("overlap", rtol=share)
        lost_at_conversion = manifest.golden_errors.get(next(iter(detections)), 0)
        limit = (1 - lost_at_conversion) / SLACK  # the share of the detections that must be found again
    rule.fields["detection"] = "rows" if has_rows else "other"
    if has_rows:
        rule.fields |= {"row_axis": len(lead), "width": math.prod(want.shape[len(lead) :])}
    if tensor.name == scores:
        rule.fields |= {"images": math.prod(lead[:-1]), "rows": lead[-1], "limit": limit}
    return rule
