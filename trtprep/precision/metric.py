"""The user's own score for a lower precision: `metric(reference, outputs)`, where higher is better."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from trtprep.errors import InputError, first_line
from trtprep.options.readers import UserFunction, function_name
from trtprep.options.table import DEFAULT_METRIC_DROP, Options
from trtprep.precision.rows import divided
from trtprep.report.model import Check
from trtprep.validate.dataset import Dataset
from trtprep.validate.validator import Validator

Batches = Sequence[Mapping[str, np.ndarray]]  # the outputs by name, for each batch of the judged rows
_HOW = "It takes two dicts of outputs by name, the FP32 model's and the lowered one's, and returns one number."


@dataclass(frozen=True)
class Metric:
    function: UserFunction
    most_drop: float
    rows: Dataset

    @classmethod
    def of(cls, options: Options, rows: Dataset | None) -> Metric | None:
        if not (options.metric and rows):
            return None
        return cls(options.metric, DEFAULT_METRIC_DROP if options.metric_drop is None else options.metric_drop, rows)

    def check(self, wants: Batches, gots: Batches) -> Check:
        """Return a check that the score falls by no more than is allowed."""
        name = function_name(self.function)
        before, after = self.score(wants, wants), self.score(wants, gots)
        if not math.isfinite(before):
            raise InputError(f"the metric {name} gives {before} for the FP32 model itself.", _HOW)
        detail = f"is {after:.4g}, against {before:.4g} in FP32, and may fall by {self.most_drop:g}"
        return Check(f"metric {name}", "output", "passed" if after >= before - self.most_drop else "failed", detail)

    def score(self, wants: Batches, gots: Batches) -> float:
        reference, outputs = (
            {name: self.rows.joined([batch[name] for batch in batches], name) for name in batches[0]}
            for batches in (wants, gots)
        )
        try:
            return float(self.function(reference, outputs))
        except Exception as error:  # the user's code may raise anything
            cause = f"the metric {function_name(self.function)} failed: {type(error).__name__}: {first_line(error)}."
            raise InputError(cause, _HOW) from error


def try_metric(validator: Validator) -> None:
    """Call the metric once, on a few answers repeated to the number of judged rows, so that its faults show early."""
    options, oracle = validator.options, validator.oracle
    metric = Metric.of(options, divided(validator.given, options.precision).judged)
    if not (metric and oracle.answers):
        return
    if batching := metric.rows.batching:
        first = min(batching.inputs)
        count = np.shape(oracle.samples[0].feeds[first])[batching.axes.get(first, 0)]
        batches = [
            {
                name: _repeated(array, batching.axes.get(name, 0), count, size)
                for name, array in oracle.answers[0].items()
            }
            for size in metric.rows.batch_sizes()
        ]
    else:
        batches = oracle.answers[:1]
    metric.score(batches, batches)


def _repeated(output: np.ndarray, axis: int, count: int, size: int) -> np.ndarray:
    """Return `size` rows of an output that has `count`. One that has no such rows stays as it is."""
    return output.take(np.arange(size) % count, axis) if np.shape(output)[axis : axis + 1] == (count,) else output
