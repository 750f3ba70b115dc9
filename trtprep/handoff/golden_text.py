"""Write golden.txt: the source's outputs, and what `verify` would allow each value, in a form that awk can read.

The tolerances are worked out here, by the code that `verify` uses, so the device only has to add and compare.
Each output has a header of "KEY VALUE" lines that ends with "values COUNT". A line for each value follows:

    VALUE [ATOL PART]

A value may be off by ATOL + rtol * |VALUE|. PART numbers the parts of a tensor that differ in magnitude. Those two
are written only where they change. The samples of several profiles follow one another.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from trtprep.bundle.arrays import Arrays, Golden
from trtprep.bundle.manifest import Manifest
from trtprep.handoff.trtexec_outputs import FINEST_RTOL, TOO_FINE
from trtprep.report.model import Tensor
from trtprep.validate.compare import Tolerance
from trtprep.validate.detections import ALLOWED_SHARES, MOST_SWAPPED, is_whole, name_of_scores
from trtprep.validate.magnitudes import finite_sizes, peak_without_mask
from trtprep.validate.reduced import MOST_CHANGED, MOST_INT8_NOISE, pooled_part_peaks
from trtprep.validate.rounding import LEFT_BY_CANCELLING

# How many times worse than at conversion a lower precision may do on the golden sample.
SLACK = 2
_NO_LIMIT = 1e300  # not every awk reads "inf"
_LINES_AT_ONCE = 2**16
# To match detections, awk holds them in memory, at some 300 bytes a value. Masks can be too large for that.
_MOST_KEPT = 2**19

Fields = dict[str, str | float]


@dataclass
class _Rule:
    """How one output is judged. The files in device/ read the fields."""

    name: str  # each, noise, changes, overlap or none
    rtol: float = 0
    atol: np.ndarray | float = 0
    parts: np.ndarray | int = 0
    fields: Fields = field(default_factory=dict)


def write_golden_text(manifest: Manifest, samples: Sequence[Golden], path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="\n") as file:
        for sample in samples:
            for tensor, want, rule in _outputs_with_rules(manifest.for_sample(sample.profile), sample.expected):
                file.write(_header(tensor, want, rule, sample.profile if len(samples) > 1 else None))
                file.writelines(_value_lines(want, rule, _is_float(tensor)))


def _outputs_with_rules(manifest: Manifest, expected: Arrays) -> Iterator[tuple[Tensor, np.ndarray, _Rule]]:
    """Yield each output with its golden values and its rule. One that is not checked has no values."""
    detections = {name: expected[name] for name in manifest.detections if name in expected}
    scores = name_of_scores(detections)
    states = {tensor.next for tensor in manifest.inputs}
    for tensor in manifest.outputs:
        if tensor.name not in expected:
            if tensor.name not in states:
                yield tensor, np.empty(0), _unchecked("the golden data does not hold it")
            continue
        want = expected[tensor.name]
        if scores is not None and tensor.name in detections:
            rule = _detection_rule(tensor, detections, scores, manifest)
        else:
            rule = _rule(tensor, want, manifest)
        yield tensor, np.empty(0) if rule.name == "none" else want, rule


def _unchecked(reason: str) -> _Rule:
    return _Rule("none", fields={"reason": reason})


def _is_float(tensor: Tensor) -> bool:
    return np.dtype(tensor.dtype).kind == "f"


def _rule(tensor: Tensor, want: np.ndarray, manifest: Manifest) -> _Rule:
    tolerance = Tolerance(manifest.rtol, manifest.atol, manifest.is_half or manifest.precision != "fp32")
    if manifest.precision == "fp32":
        rule = _fp32_rule(want, _is_float(tensor), tolerance)
    else:
        rule = _reduced_rule(tensor, want, tolerance, manifest)
    if _is_float(tensor) and rule.rtol < FINEST_RTOL:
        rule.rtol = FINEST_RTOL
        rule.fields["note"] = TOO_FINE
    return rule


def _by_element(want: np.ndarray, is_float: bool, tolerance: Tolerance, scales: np.ndarray | None = None) -> _Rule:
    """Return the tolerance, taken apart into its relative and its absolute term."""
    rtol = dataclasses.replace(tolerance, atol=0).allowed(np.ones(()), is_float)
    atol = dataclasses.replace(tolerance, rtol=0).allowed(want, is_float, scales)
    return _Rule("each", float(rtol), atol)


def _fp32_rule(want: np.ndarray, is_float: bool, tolerance: Tolerance) -> _Rule:
    rule = _by_element(want, is_float, tolerance)
    if is_float and tolerance.atol is None:  # as `judge_small_values`: an error this small is unverified, not failed
        at_peak, _ = tolerance.coarse.allowed(np.array([0, peak_without_mask(finite_sizes(want))]), is_float=True)
        rule.fields["rounding"] = float(LEFT_BY_CANCELLING * at_peak)
    return rule


def _reduced_rule(tensor: Tensor, want: np.ndarray, tolerance: Tolerance, manifest: Manifest) -> _Rule:
    """Return the limits of `cost_of`, and those within which `verify` takes an error for the conversion's own."""
    is_float = _is_float(tensor)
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
    rule.fields["known_share"] = known_share if has_parts else _NO_LIMIT
    return rule


def _detection_rule(tensor: Tensor, detections: Arrays, scores: str, manifest: Manifest) -> _Rule:
    """Return the rule of an output that follows an NMS. The header of the scores also describes the whole list."""
    want, lead = detections[tensor.name], detections[scores].shape
    has_rows = want.shape[: len(lead)] == lead
    if has_rows and want.size > _MOST_KEPT and tensor.name != scores:
        return _large_detection_rule(tensor, want, manifest)
    if manifest.precision == "fp32":
        rule = _rule(tensor, want, manifest)
        limit = max(1, MOST_SWAPPED * lead[-1])  # rows that may be other boxes at the end of a full list
    else:
        share = 0 if is_whole(want.astype(float)) else ALLOWED_SHARES[manifest.precision]
        peak = float(finite_sizes(want).max(initial=0))
        rule = _Rule("overlap", atol=share * peak) if has_rows else _Rule("overlap", rtol=share)
        lost_at_conversion = manifest.golden_errors.get(next(iter(detections)), 0)
        limit = (1 - lost_at_conversion) / SLACK  # the share of the detections that must be found again
    rule.fields["detection"] = "rows" if has_rows else "other"
    if has_rows:
        rule.fields |= {"row_axis": len(lead), "width": math.prod(want.shape[len(lead) :])}
    if tensor.name == scores:
        rule.fields |= {"images": math.prod(lead[:-1]), "rows": lead[-1], "limit": limit}
    return rule


def _large_detection_rule(tensor: Tensor, want: np.ndarray, manifest: Manifest) -> _Rule:
    """An output that awk can't hold is compared only if the detections come in the source's order."""
    reason = "it is too large to match in another order here, so use `trtprep verify --outputs`"
    if manifest.precision != "fp32":
        return _unchecked(reason)
    rule = _rule(tensor, want, manifest)
    rule.fields |= {"detection": "large", "reason": reason}
    return rule


def _header(tensor: Tensor, want: np.ndarray, rule: _Rule, profile: int | None) -> str:
    """`profile` is the number of the sample's, or None if there is only one sample."""
    title = "".join(each if each.isprintable() else repr(each)[1:-1] for each in tensor.name)
    fields: Fields = {
        "name": tensor.name.replace(",", " ").replace("\n", " "),  # as device/read.awk finds it
        "title": title if profile is None else f"{title} (profile {profile})",
        "profile": "" if profile is None else profile,
        "type": "float" if _is_float(tensor) else tensor.dtype,
        "shape": _shape_text(want.shape),
        "declared": _shape_text([-1] * want.ndim if tensor.shape is None else tensor.shape),
        "rule": rule.name,
        "rtol": rule.rtol,
        **rule.fields,
        "values": want.size,
    }
    texts = {key: value if isinstance(value, str) else min(value, _NO_LIMIT) for key, value in fields.items()}
    return "".join(f"{key} {text}\n" for key, text in texts.items())


def _shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def _value_lines(want: np.ndarray, rule: _Rule, is_float: bool) -> Iterator[str]:
    """Yield the lines of the values, many at a time."""
    values = want.ravel()
    atols = np.broadcast_to(np.minimum(rule.atol, _NO_LIMIT), want.shape).ravel()
    parts = np.broadcast_to(rule.parts, want.shape).ravel()
    is_new = np.ones(want.size, bool)
    is_new[1:] = (atols[1:] != atols[:-1]) | (parts[1:] != parts[:-1])
    for start in range(0, want.size, _LINES_AT_ONCE):
        block = slice(start, start + _LINES_AT_ONCE)
        if is_float:
            lines = [f"{value:.8g}" for value in values[block].astype(float).tolist()]
        else:
            lines = list(map(str, values[block].astype("int64").tolist()))
        new = np.flatnonzero(is_new[block])
        for at, atol, part in zip(new.tolist(), atols[block][new].tolist(), parts[block][new].tolist()):
            lines[at] += f" {atol:.6g} {part}"
        yield "\n".join(lines) + "\n"
