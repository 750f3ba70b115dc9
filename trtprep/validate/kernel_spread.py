"""Measure how far a quantised model's outputs move from one of its runtime's sets of kernels to another.

The conversion is not judged by that: see quantised.py. But outputs that were made elsewhere, by an engine or for
--data, can only be compared whole, and these distances say what they may be off by.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence

import numpy as np

from trtprep.errors import ConversionError, listing
from trtprep.graph.model import Model
from trtprep.sources.source import Arrays
from trtprep.validate.compare import Series
from trtprep.validate.detections import overlap
from trtprep.validate.oracle import Oracle
from trtprep.validate.probes import detection_outputs
from trtprep.validate.quantised import count_steps

_FACTOR = 3  # a few runs show less than the most that another may be off by
_LEAST_STEPS = 2.05
_LEAST_SHARE = 2 / 255  # of the largest value, for floats that are computed from quantised tensors
_WIDE = 0.25  # of an output's range
_MOST_NOTED = 4  # outputs


def measure_spread(oracle: Oracle, model: Model) -> KernelSpread | None:
    """Return None unless the source is a quantised model with a runtime of its own."""
    reference = oracle.reference
    if not (reference and reference.runtime and oracle.answers):
        return None
    return KernelSpread(oracle, model) if reference.is_quantised or reference.runtime.has_float_weights else None


class KernelSpread:
    """The reference's answers beside those of the other kernels, and those of the converted model once it has run."""

    def __init__(self, oracle: Oracle, model: Model) -> None:
        assert oracle.reference
        assert oracle.answers
        self._reference, self.answers = oracle.reference, list(oracle.answers)
        self.samples, self._detections = list(oracle.samples), detection_outputs(model)
        self._plain = [name for name in self.answers[0] if name not in self._detections]
        self._others: list[Sequence[Arrays]] = []
        self._ours: list[Sequence[Arrays]] = []
        for other in self._reference.on_other_kernels():
            with contextlib.suppress(ConversionError):  # not every set has every op
                if answers := Oracle(other, oracle.samples).ask().answers:
                    self._others.append(answers)

    def add(self, outputs: Mapping[str, Series]) -> None:
        """Add the outputs of a stage that has passed its checks."""
        self._ours.append([dict(zip(outputs, arrays)) for arrays in zip(*outputs.values())])

    def allowances(self) -> dict[str, float]:
        """Return what each element of an output may be off by. Detections, class numbers and the like have none."""
        found = {}
        for name in self._plain:
            wants, step = [np.asarray(each[name]) for each in self.answers], self._reference.step_of_output(name)
            if step or wants[0].dtype.kind == "f":
                peak = max(float(np.abs(each[np.isfinite(each)].astype(float)).max(initial=0)) for each in wants)
                least = _LEAST_STEPS * step if step else _LEAST_SHARE * peak
                found[name] = max(_FACTOR * self._distance(name, [*self._others, *self._ours]), least)
        return found

    def lost_detections(self) -> dict[str, float]:
        """Return, for each output that follows an NMS, the largest share of detections that a run has lost."""
        return dict.fromkeys(self._detections, self._lost([*self._others, *self._ours]))

    def describe(self) -> str:
        return (
            "Each quantised op was checked on its own, to within its rounding. Later layers spread such rounding, "
            f"so {self.distances()}."
        )

    def warning(self) -> str | None:
        """Name the outputs whose allowance is so wide that an engine could be wrong within it."""
        wide = []
        for name, allowed in self.allowances().items():
            values = np.concatenate([np.ravel(each[name]) for each in self.answers], dtype=float)
            if values.size and allowed > _WIDE * np.ptp(values) > 0:
                wide.append(name)
        if not wide:
            return None
        return (
            f"An engine may be off by over {_WIDE:.0%} of the range of {listing(wide, 3)} and pass `verify`, "
            "so try it on your own inputs too."
        )

    def distances(self) -> str:
        """Say how far the last stage is from the reference when each runs whole, beside the other kernels."""
        ours, parts = self._ours[-1:], []
        for name in self._plain[:_MOST_NOTED]:
            step = self._reference.step_of_output(name)
            if step or np.asarray(self.answers[0][name]).dtype.kind == "f":
                distances = (self._distance(name, runs) for runs in (ours, self._others))
                own, others = (count_steps(each / step) if step else f"{each:.2g}" for each in distances)
                parts.append(f"'{name}' is off by up to {own} (its other kernels: {others})")
            else:
                own, others = (f"{self._changed(name, runs):.1%}" for runs in (ours, self._others))
                parts.append(f"{own} of '{name}' differs (its other kernels: {others})")
        if self._detections:
            parts.append(
                f"{self._lost(ours):.0%} of the detections differ (its other kernels: {self._lost(self._others):.0%})"
            )
        return f"beside a whole run of the interpreter, {'; '.join(parts)}"

    def describe_float_weights(self) -> str:
        """Say how far the reference, which computes in floats, is from the file as it is."""
        parts = [f"'{name}' by up to {self._distance(name, self._others):.2g}" for name in self._plain[:_MOST_NOTED]]
        if self._detections:
            parts.append(f"{self._lost(self._others):.0%} of the detections")
        measured = f"That changes {', '.join(parts)}." if self._others else "The file as it is did not run here."
        return (
            "This model has dynamic-range weights. The engine computes with them in floats, and is checked against "
            f"the interpreter doing the same. On the file as it is, TFLite also rounds each layer's input. {measured}"
        )

    def _errors(self, name: str, runs: Sequence[Sequence[Arrays]]) -> list[np.ndarray]:
        pairs = [(want[name], got[name]) for run in runs for want, got in zip(self.answers, run)]
        return [np.abs(np.subtract(a, b, dtype=float)).ravel() for a, b in pairs if np.shape(a) == np.shape(b)]

    def _distance(self, name: str, runs: Sequence[Sequence[Arrays]]) -> float:
        return max((float(each[np.isfinite(each)].max(initial=0)) for each in self._errors(name, runs)), default=0)

    def _changed(self, name: str, runs: Sequence[Sequence[Arrays]]) -> float:
        return max((float(np.mean(each > 0)) for each in self._errors(name, runs) if each.size), default=0)

    def _lost(self, runs: Sequence[Sequence[Arrays]]) -> float:
        def lists(answers: Sequence[Arrays]) -> list[Arrays]:
            return [{name: np.asarray(each[name]) for name in self._detections} for each in answers]

        found = (overlap(lists(self.answers), lists(run), "int8", None) for run in runs)
        return max((each.lost for each in found if each), default=0)
