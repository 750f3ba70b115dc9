"""Tell a detector whose near ties fell the other way from one that is wrong.

Where two scores all but tie, rounding decides which box comes first, and so which others survive. The outputs may then
be far from the source's although nothing is wrong. To find out, the source is run again, and each of its top-k,
threshold and NMS ops is given the converted model's own numbers to choose by. If the conversion is right, those
numbers are within the tolerance of what the source computes there, and the outputs now agree.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from trtprep.errors import ConversionError
from trtprep.export.onnx_graph import Held
from trtprep.graph.ir import Value
from trtprep.graph.model import Model
from trtprep.report.model import Check
from trtprep.sources.nodes import Ref
from trtprep.tfbridge.kernels import RunError
from trtprep.validate.compare import Tolerance, compare
from trtprep.validate.oracle import Oracle
from trtprep.validate.probes import read_by_choices
from trtprep.validate.quantised import Stepwise, check_op_by_op
from trtprep.validate.reference import Reference
from trtprep.validate.rounding import (
    MAGNIFIED,
    is_lost_in_noise,
    judge_small_values,
    settle_as_rounding,
    settle_small_values,
)
from trtprep.validate.runners import Results, run_graph, run_onnx
from trtprep.validate.samples import Sample

NEAR_TIES = "near ties"


class Replay(NamedTuple):
    oracle: Oracle  # the source, as it runs when it chooses by the converted model's numbers
    checks: list[Check]  # of those numbers; none has failed


class Ties(NamedTuple):
    """How to look inside a converted model: which of its tensors can be read, and a function that reads them."""

    model: Model
    can_read: Callable[[Value], bool]
    read: Callable[[Sequence[Sample], Sequence[Value]], Results]

    def op_by_op(self, reference: Reference, samples: Sequence[Sample], tolerance: Tolerance) -> Stepwise | None:
        """In a full-integer model, each op's rounding has near ties. Return None for any other model."""
        if not reference.is_quantised:
            return None
        return check_op_by_op(self.model, self.can_read, self.read, reference, samples, tolerance)

    def replay(self, reference: Reference, samples: Sequence[Sample], tolerance: Tolerance) -> Replay | None:
        """Return None if the model makes no such choices, or if a number that it chooses by is wrong."""

        def can_replay(value: Value) -> bool:
            return self.can_read(value) and reference.can_override(str(value.source))

        values = {str(value.source): value for value in read_by_choices(self.model, can_replay)}
        if not values or self.model.states:
            return None
        try:
            ours = dict(zip(values, self.read(samples, list(values.values()))))
            with_ours = [
                Sample(sample.feeds | {name: series[position] for name, series in ours.items()}, {})
                for position, sample in enumerate(samples)
            ]
            dtypes = {name: value.dtype for name, value in values.items()}
            oracle = Oracle(reference.overriding(dtypes), with_ours).ask()
            theirs = oracle.inner(list(values))
        except (RunError, ConversionError):
            return None
        checks = []
        for name in values:
            check = compare(Ref.parse(name).short, "inner", theirs[name], ours[name], tolerance)
            if check.status == "failed" and check.max_error is not None and tolerance.atol is None:
                nudged = oracle.nudged.inner(list(values))[name]
                settle_small_values(check, judge_small_values(theirs[name], ours[name], nudged, tolerance))
                may_be_noise = check.status == "failed" and tolerance.is_default
                if may_be_noise and is_lost_in_noise(theirs[name], ours[name], nudged, tolerance):
                    settle_as_rounding(check, MAGNIFIED)
            if check.status == "failed":
                return None
            checks.append(check)
        detail = (
            "near ties fall the other way than in the source. The numbers that are ranked are within the tolerance, "
            "and the source gives the same answers when it ranks those"
        )
        unverified = [check for check in checks if check.status == "unverified"]
        return Replay(oracle, [*unverified, Check(NEAR_TIES, "structure", "passed", detail)])


def ties_in_graph(model: Model, seconds: float) -> Ties:
    return Ties(model, lambda value: True, lambda samples, values: run_graph(model, samples, values, seconds))


def ties_in_onnx(model: Model, path: Path, counterparts: Mapping[Value, Held]) -> Ties:
    """`counterparts` says how the file holds the model's tensors. It lacks those that are padded or merged."""

    @functools.cache
    def computed() -> set[str]:
        import onnx

        return {name for node in onnx.load(path, load_external_data=False).graph.node for name in node.output}

    def can_read(value: Value) -> bool:
        return value in counterparts and counterparts[value].tensor.name in computed()

    def read(samples: Sequence[Sample], values: Sequence[Value]) -> Results:
        held = [counterparts[value] for value in values]
        results = run_onnx(path, model, samples, [each.tensor.name for each in held], has_inner=True)
        return [
            [array.transpose(each.order) if each.order else array for array in series]
            for each, series in zip(held, results)
        ]

    return Ties(model, can_read, read)
