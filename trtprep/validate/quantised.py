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
from trtprep.graph.kinds import FAKE_QUANT, ops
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
# A Reshape is checked with the op that reads it: before a dense layer, the ONNX file may flatten in another order.
_NOT_READ = ops("Const Input State Reshape")
_MOST_BIAS = 0.6  # of the allowed steps. A kernel that truncates is off by half a step on average
_LEAST_FOR_BIAS = 32  # elements
_FLOAT_MARGIN = 0.05  # steps
_NOTHING = (
    1e-20  # a range that was calibrated on zeros has steps far below this, and TFLite's result there is arbitrary
)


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
        fault = _too_far(rounding, theirs[name], ours[name], tolerance)
        steps = _steps_off(rounding, theirs[name], ours[name])
        if not fault and tolerance.is_default and _is_biased(steps, rounding):
            steps_of_others, before = steps, _unrounded(found[rounding])
            if before and can_read(before):
                steps_of_others = steps[~_are_ties(read(samples, [before])[0], rounding)]
            if _is_biased(steps_of_others, rounding):
                fault = f"is off by {steps_of_others.mean():.2f} steps on average, which is no rounding"
        if fault:
            fault += f", though its op, {rounding.op}, was given the same inputs"
            return Stepwise(oracle, Check(rounding.ref.short, "output", "failed", fault), rounding)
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
            is_computed = value.is_float and value.source and node.op not in _NOT_READ
            rounding = reference.rounding(Ref.parse(str(value.source))) if is_computed else None
            if rounding and can_read(value):
                found.setdefault(rounding, value)
    return found


def _steps_off(rounding: Rounding, wants: Series, gots: Series) -> np.ndarray:
    errors = np.concatenate([np.ravel(got - want) for want, got in zip(wants, gots)])
    return np.asarray(np.rint(errors / max(rounding.step, _NOTHING)))


def _too_far(rounding: Rounding, wants: Series, gots: Series, tolerance: Tolerance) -> str | None:
    """Say how an element is off, if it is by more than its op's rounding."""
    atol = max((rounding.allowed_steps + _FLOAT_MARGIN) * rounding.step, tolerance.atol or _NOTHING)
    check = compare("", "inner", wants, gots, Tolerance(tolerance.rtol or 0, atol, by_parts=False))
    return f"{check.detail} (a step is {rounding.step:.3g})" if check.status == "failed" else None


def _is_biased(steps: np.ndarray, rounding: Rounding) -> bool:
    return steps.size >= _LEAST_FOR_BIAS and bool(abs(steps.mean()) > _MOST_BIAS * rounding.allowed_steps)


def _unrounded(value: Value) -> Value | None:
    while value.op == "Identity":
        value = value.node.inputs[0]
    return value.node.inputs[0] if value.op in FAKE_QUANT else None


def _are_ties(unrounded: Series, rounding: Rounding) -> np.ndarray:
    """With some pairs of scales, most results lie half way between two steps, and kernels send those either way."""
    steps = np.concatenate([np.ravel(each) for each in unrounded]) / rounding.step
    return np.asarray(np.abs(steps % 1 - 0.5) < _FLOAT_MARGIN)
