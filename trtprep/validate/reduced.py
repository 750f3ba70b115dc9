"""Measure what FP16 or INT8 costs an output, and judge it."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from trtprep.report.model import Check
from trtprep.validate.compare import Tolerance, compare

# INT8 is noise on every element, so it is judged by the root mean square, as a share of the output's own.
_MOST_INT8_NOISE = 0.1
_MOST_CHANGED = {"fp16": 0.02, "int8": 0.1}  # of an output's integers, such as class numbers


def compare_reduced(
    name: str, wants: Sequence[Any], gots: Sequence[Any], tolerance: Tolerance, precision: str, share: float = 1
) -> Check:
    """With `share` below 1, only that part of the default tolerance is allowed."""
    tolerance = dataclasses.replace(tolerance, is_half=True)
    scaled = [want + (got - want) / share if _is_like(want, got) else got for want, got in zip(wants, gots)]
    check = compare(name, "output", wants, scaled if share < 1 else gots, tolerance)
    if check.max_error is None:  # the shapes or the NaNs differ
        return check
    want, got = (np.concatenate([np.ravel(array).astype(float) for array in each]) for each in (wants, gots))
    want, error = want[np.isfinite(want)], np.abs(got[np.isfinite(want)] - want[np.isfinite(want)])
    is_default = tolerance.rtol is None and tolerance.atol is None
    if np.asarray(gots[0]).dtype.kind == "f":
        noise = float(np.linalg.norm(error) / max(float(np.linalg.norm(want)), 1e-6))
        figures = [f"is off by at most {error.max(initial=0):.2g}, and by {noise:.2%} in the root mean square"]
        passes = noise <= _MOST_INT8_NOISE * share if precision == "int8" and is_default else check.status == "passed"
        if all(np.ndim(each) == 2 and np.shape(each)[1] > 1 for each in wants):
            agrees = np.concatenate([a.argmax(1) == b.argmax(1) for a, b in zip(wants, gots)])
            figures.append(f"top-1 agrees on {agrees.sum()} of {agrees.size} rows")
    else:
        changed = np.count_nonzero(error)
        figures = [f"differs in {changed} of {error.size} values"]
        passes = check.status == "passed" or (is_default and changed <= _MOST_CHANGED[precision] * share * error.size)
    return Check(name, "output", "passed" if passes else "failed", "; ".join(figures), float(error.max(initial=0)))


def _is_like(want: np.ndarray, got: np.ndarray) -> bool:
    return got.dtype.kind == "f" and np.shape(want) == got.shape and bool(np.isfinite(want).all())
