"""Detections are sorted by score, so rounding may reorder those whose scores all but tie. Match those as sets."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from trtprep.report.model import Check
from trtprep.validate.compare import Tolerance

ORDER = "order of detections"
_MOST_SWAPPED = 0.05  # of a list, and at least one
Arrays = Mapping[str, np.ndarray]


def in_reference_order(
    wants: Sequence[Arrays], gots: Sequence[Arrays], tolerance: Tolerance
) -> tuple[list[Arrays], list[Check]]:
    """Return each sample's outputs with their tied rows where the reference has them, and a check if any moved."""
    results, moved, swapped = [], 0, 0
    for want, got in zip(wants, gots):
        results.append(got := {name: np.array(array) for name, array in got.items()})
        if (scores := _scores(want)) is None or any(want[name].shape != got[name].shape for name in want):
            continue
        lead = want[scores].shape
        names = [name for name in want if want[name].shape[: len(lead)] == lead and want[name].size]
        allowed = {name: tolerance.allowed(want[name], want[name].dtype.kind == "f") for name in names}
        for image in np.ndindex(lead[:-1]):
            tables = ({name: each[name][image] for name in names} for each in (want, got, allowed))
            counts = _match(scores, *tables)
            moved, swapped = moved + counts[0], swapped + counts[1]
    detail = f"{moved} detections came in another order, among scores that tie, and were matched as sets"
    checks = [Check(ORDER, "structure", "passed", detail)] * bool(moved)
    detail = (
        f"{swapped} detections tie with the last place of a full list and are other boxes, so they are not compared"
    )
    return list(results), checks + [Check(ORDER, "structure", "unverified", detail)] * bool(swapped)


def _scores(outputs: Arrays) -> str | None:
    """Classes and counts are whole numbers, and boxes have one more axis."""
    found = [
        name for name, each in outputs.items() if each.dtype.kind == "f" and each.ndim in (1, 2) and (each % 1).any()
    ]
    return min(found, key=lambda name: (outputs[name].ndim, (np.diff(outputs[name]) > 0).sum()), default=None)


def _match(scores: str, want: Arrays, got: Arrays, allowed: Arrays) -> tuple[int, int]:
    """Rearrange `got` in place, if that accounts for every row. Return how many rows moved and were swapped."""

    def agree(wanted: int, found: int, names: Sequence[str] = tuple(want)) -> bool:
        errors = (np.abs(np.subtract(want[name][wanted], got[name][found], dtype=float)) for name in names)
        return all((error <= allowed[name][wanted]).all() for name, error in zip(names, errors))

    def tie(a: int, b: int) -> bool:
        return bool(abs(want[scores][a] - want[scores][b]) <= allowed[scores][a])

    count = len(want[scores])
    off = [row for row in range(count) if not agree(row, row)]
    spare, sources = dict.fromkeys(off), {}
    for row in off:
        if (found := next((other for other in spare if tie(row, other) and agree(row, other)), None)) is not None:
            sources[row] = found
            del spare[found]
    # At the end of a full list, a box may lose its place to one that the reference does not show.
    lost = [row for row in off if row not in sources]
    is_at_the_end = all(tie(a, count - 1) and agree(a, b, [scores]) for a, b in zip(lost, spare))
    if lost and not (is_at_the_end and want[scores][-1] > 0 and len(lost) <= max(1, _MOST_SWAPPED * count)):
        return 0, 0
    for name, table in got.items():
        table[list(sources)] = table[list(sources.values())]
        table[lost] = want[name][lost]
    return len(sources), len(lost)
