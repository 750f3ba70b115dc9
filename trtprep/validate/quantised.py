"""Check a full-integer model op by op.

Two right runs of such a model round a few values the other way, and each later layer spreads that. So their outputs
may be many steps apart, as those of TFLite's own kernels are. Here each op of the source is given the converted
model's own inputs, and must give its result to within the rounding of that one op.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from trtprep.graph.ir import Value
from trtprep.graph.model import Model
from trtprep.report.model import Check
from trtprep.sources.nodes import Ref
from trtprep.sources.source import Rounding
from trtprep.validate.compare import Series, Tolerance, compare
from trtprep.validate.oracle import Oracle
from trtprep.validate.reference import Reference
from trtprep.validate.runners import Results
from trtprep.validate.samples import Sample

OP_BY_OP = "quantised ops"
_MOST_BIAS = 0.6  # of the allowed steps. A kernel that truncates is off by half a step on average
_LEAST_FOR_BIAS = 32  # elements
_FLOAT_MARGIN = 0.05  # steps


class Stepwise(NamedTuple):
    oracle: Oracle  # the source, as it runs on the converted model's quantised tensors
    check: Check
    at_fault: Rounding | None = None  # the first tensor that is off


def check_op_by_op(
    model: Model,
    can_read: Callable[[Value], bool],
    read: Callable[[Sequence[Sample], Sequence[Value]], Results],
    reference: Reference,
    samples: Sequence[Sample],
    tolerance: Tolerance,
) -> Stepwise | None:
    """Return None if the model shows no quantised tensor. The user's --rtol and --atol can only allow more."""
    found = _quantised_values(model, can_read, reference)
    if not found:
        return None
    names = [str(rounding.ref) for rounding in found]
    ours = dict(zip(names, read(samples, list(found.values()))))
    with_ours = [
        Sample(sample.feeds | {name: series[position] for name, series in ours.items()}, {})
        for position, sample in enumerate(samples)
    ]
    oracle = Oracle(reference.overriding(dict.fromkeys(names, "float32")), with_ours)
    theirs = oracle.inner(names)
    worst, off, size = 0.0, 0, 0
    for name, rounding in zip(names, found):
        if fault := _fault(rounding, theirs[name], ours[name], tolerance):
            return Stepwise(oracle, Check(rounding.ref.short, "output", "failed", fault), rounding)
        steps = _steps_off(rounding, theirs[name], ours[name])
        worst = max(worst, float(np.abs(steps).max(initial=0)))
        off += int(np.count_nonzero(steps))
        size += steps.size
    # Later checks are of what follows from these tensors, so they get the values that have just passed.
    oracle.settle(ours | {str(value.source): ours[name] for name, value in zip(names, found.values())})
    detail = (
        f"given the same inputs, {len(found)} quantised tensors are within their own op's rounding: "
        f"{off / max(size, 1):.2%} of the values differ, by at most {count_steps(worst)}"
    )
    return Stepwise(oracle.ask(), Check(OP_BY_OP, "structure", "passed", detail))


def count_steps(steps: float) -> str:
    return f"{steps:.0f} {'step' if round(steps) == 1 else 'steps'}"


def _quantised_values(
    model: Model, can_read: Callable[[Value], bool], reference: Reference
) -> Mapping[Rounding, Value]:
    """Return the model's value for each of the source's quantised tensors that it holds, in running order."""
    found: dict[Rounding, Value] = {}
    for node in model.graph.members:
        for value in node.outputs:
            is_computed = value.is_float and value.source and node.op not in ("Const", "Input", "State")
            rounding = reference.rounding(Ref.parse(str(value.source))) if is_computed else None
            if rounding and can_read(value):
                found.setdefault(rounding, value)
    return found


def _steps_off(rounding: Rounding, wants: Series, gots: Series) -> np.ndarray:
    errors = np.concatenate([np.ravel(got - want) for want, got in zip(wants, gots)])
    return np.asarray(np.rint(errors / rounding.step))


def _fault(rounding: Rounding, wants: Series, gots: Series, tolerance: Tolerance) -> str | None:
    """Say how one op's result is off, if it is by more than rounding."""
    where = f"though its op, {rounding.op}, was given the same inputs"
    atol = max((rounding.allowed_steps + _FLOAT_MARGIN) * rounding.step, tolerance.atol or 0)
    check = compare("", "inner", wants, gots, Tolerance(tolerance.rtol or 0, atol, by_parts=False))
    if check.status == "failed":
        return f"{check.detail} (a step is {rounding.step:.3g}), {where}"
    steps = _steps_off(rounding, wants, gots)
    # An input that is the same everywhere, as a clipped one is, may put every element on the same tie.
    is_varied = steps.size >= _LEAST_FOR_BIAS and len(np.unique(np.ravel(wants[-1])[:4096])) > 4
    if tolerance.is_default and is_varied and abs(steps.mean()) > _MOST_BIAS * rounding.allowed_steps:
        return f"is off by {steps.mean():.2f} steps on average, which is no rounding, {where}"
    return None
