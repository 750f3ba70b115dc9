"""Write golden.txt: the source's outputs, and what `verify` would allow each value, in a form that awk can read.

Each output has a header of "KEY VALUE" lines that ends with "values COUNT". A line for each value follows:

    VALUE [ATOL PART]

A value may be off by ATOL + rtol * |VALUE|. PART numbers the parts of a tensor that differ in magnitude. Those two
are written only where they change. The samples of several profiles follow one another.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from trtprep.bundle.arrays import Golden
from trtprep.bundle.manifest import Manifest
from trtprep.handoff.golden_rules import NO_LIMIT, Fields, Rule, holds_floats, outputs_with_rules, unchecked
from trtprep.handoff.trtexec_outputs import FINEST_RTOL, TOO_FINE
from trtprep.report.model import Tensor

_LINES_AT_ONCE = 2**16
# To match detections, awk holds them in memory, at some 300 bytes a value. Masks can be too large for that.
_MOST_KEPT = 2**19


def write_golden_text(manifest: Manifest, samples: Sequence[Golden], path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="\n") as file:
        for sample in samples:
            for tensor, want, rule in outputs_with_rules(manifest.for_sample(sample.profile), sample.expected):
                rule = _for_awk(tensor, want, rule)
                want = np.empty(0) if rule.name == "none" else want
                file.write(_header(tensor, want, rule, sample.profile if len(samples) > 1 else None))
                file.writelines(_value_lines(want, rule, holds_floats(tensor)))


def _for_awk(tensor: Tensor, want: np.ndarray, rule: Rule) -> Rule:
    """Fit a rule to the digits that trtexec prints, and to what awk can hold."""
    if holds_floats(tensor) and rule.name in ("each", "noise") and rule.rtol < FINEST_RTOL:
        rule.rtol = FINEST_RTOL
        rule.fields["note"] = TOO_FINE
    is_scores = "images" in rule.fields
    if rule.fields.get("detection") == "rows" and want.size > _MOST_KEPT and not is_scores:
        # It is compared only if the detections come in the source's order.
        reason = "it is too large to match in another order here, so use `trtprep verify --outputs`"
        if rule.name == "overlap":
            return unchecked(reason)
        rule.fields |= {"detection": "large", "reason": reason}
    return rule


def _header(tensor: Tensor, want: np.ndarray, rule: Rule, profile: int | None) -> str:
    """`profile` is the number of the sample's, or None if there is only one sample."""
    title = "".join(each if each.isprintable() else repr(each)[1:-1] for each in tensor.name)
    fields: Fields = {
        "name": tensor.name.replace(",", " ").replace("\n", " "),  # as device/read.awk finds it
        "title": title if profile is None else f"{title} (profile {profile})",
        "profile": "" if profile is None else profile,
        "type": "float" if holds_floats(tensor) else tensor.dtype,
        "shape": _shape_text(want.shape),
        "declared": _shape_text([-1] * want.ndim if tensor.shape is None else tensor.shape),
        "rule": rule.name,
        "rtol": rule.rtol,
        **rule.fields,
        "values": want.size,
    }
    texts = {key: value if isinstance(value, str) else min(value, NO_LIMIT) for key, value in fields.items()}
    return "".join(f"{key} {text}\n" for key, text in texts.items())


def _shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def _value_lines(want: np.ndarray, rule: Rule, is_float: bool) -> Iterator[str]:
    """Yield the lines of the values, many at a time."""
    values = want.ravel()
    atols = np.broadcast_to(np.minimum(rule.atol, NO_LIMIT), want.shape).ravel()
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
