"""Divide the user's rows into those that a lower precision is calibrated on and those that it is judged on.

Data that does not vary says nothing about a model's ranges, nor about what a lower precision costs.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from trtprep.errors import ConversionError, InputError, listing
from trtprep.graph.ir import Value
from trtprep.graph.model import Model
from trtprep.report.model import Check
from trtprep.validate.data import Given
from trtprep.validate.dataset import Dataset

LEAST_ROWS = 3
LEAST_TO_HOLD_OUT = 8
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.25, 200
_REMEDY = "Give a few hundred typical inputs with --data."


class Rows(NamedTuple):
    calibration: Dataset | None  # None without --data
    judged: Dataset | None  # None without any data

    @property
    def are_apart(self) -> bool:
        return self.judged is not self.calibration


def require_rows(given: Given) -> None:
    """Refuse data with too few rows for INT8."""
    for flag, data in (("--data", given.data), ("--eval-data", given.eval_data)):
        if data and data.batching and len(data.rows) < LEAST_ROWS:
            raise InputError(
                f"{flag} has {len(data.rows)} of the {LEAST_ROWS} rows that INT8 needs at the very least.",
                f"Give a few hundred typical inputs with {flag}.",
            )


def divided(given: Given, precision: str) -> Rows:
    """FP16 learns nothing from its data but ranges with a wide margin, so it needs no rows held out."""
    data = given.data
    if given.eval_data:
        return Rows(data, given.eval_data)
    if data and precision == "int8" and len(data.rows) >= LEAST_TO_HOLD_OUT:
        count = min(int(len(data.rows) * _HELD_OUT_SHARE), _MOST_HELD_OUT)
        if parts := data.split(count):
            return Rows(calibration=parts[1], judged=parts[0])
    return Rows(data, data)


def check_rows(model: Model, rows: Rows, given: Given, precision: str) -> list[Check]:
    """Return an unverified check for each way in which the rows can't show the error. Constant data fails INT8."""
    checks = []
    if given.data:
        checks += _check_variety(model, given.data, "--data", "calibration data", refuses_constant=precision == "int8")
    if given.eval_data:
        checks += _check_variety(model, given.eval_data, "--eval-data", "evaluation data", refuses_constant=False)
    if precision == "int8" and given.data and not checks and not rows.are_apart:
        detail = (
            "--data is too small to hold a part out, so INT8 was judged on the rows that it was calibrated on; "
            f"give {LEAST_TO_HOLD_OUT} rows and two batches or more, or --eval-data"
        )
        checks.append(Check("held-out rows", "output", "unverified", detail))
    return checks


def _check_variety(model: Model, data: Dataset, flag: str, title: str, refuses_constant: bool) -> list[Check]:
    names = [name for name in model.inputs if name not in model.constants]
    constant = [name for name in names if _is_constant(data, name)]
    if constant == names and refuses_constant:
        raise ConversionError(f"the {title} is constant: it holds only one number for {listing(constant)}.", _REMEDY)
    # A mask of ones or a fixed threshold is constant by right.
    flat = [name for name in constant if model.inputs[name].is_float and model.inputs[name].rank]
    has_only_zeros = [name for name in flat if not np.any(data[0].feeds[name])]
    if constant == names or has_only_zeros:
        fault = f"holds only one number for {listing(has_only_zeros or constant)}"
    elif not any(_has_other_examples(data, name, model.inputs[name]) for name in names):
        fault = "is a single example"
    else:
        return []
    detail = f"{flag} {fault}, which shows neither the ranges of real inputs nor the error on them"
    return [Check(title, "output", "unverified", f"{detail}; give a few hundred typical inputs")]


def _is_constant(data: Dataset, name: str) -> bool:
    first = np.ravel(data[0].feeds[name])[:1]
    return all((np.ravel(sample.feeds[name]) == first).all() for sample in data)


def _lacks_a_batch_axis(value: Value) -> bool:
    """Is it a vector of a fixed length, or one picture?"""
    shape = value.shape or ()
    is_vector = len(shape) == 1 and shape[0] is not None
    is_picture = len(shape) == 3 and shape[0] not in (None, 1) and shape[2] in (1, 3)
    return is_vector or is_picture


def _has_other_examples(data: Dataset, name: str, value: Value) -> bool:
    def batches() -> Iterator[np.ndarray]:
        for sample in data:
            array = np.atleast_1d(sample.feeds[name])
            yield array[np.newaxis] if _lacks_a_batch_axis(value) else array

    first = next(batches())[:1]
    return any((array != first).any() for array in batches())
