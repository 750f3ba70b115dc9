"""Run the frozen graph one op at a time to find NaN and Inf, and check that this gives the source's answers."""

from __future__ import annotations

import numpy as np

from trtprep.commands.debug.faults import FaultFinder
from trtprep.commands.debug.model import Diagnosis
from trtprep.commands.steps.run import Run
from trtprep.errors import ConversionError, InputError
from trtprep.freeze.frozen import Frozen
from trtprep.options.table import Options
from trtprep.passes.rewrites.randomness import random_nodes
from trtprep.report.model import Check
from trtprep.validate.compare import Tolerance, compare
from trtprep.validate.data import read_given
from trtprep.validate.oracle import Oracle
from trtprep.validate.reference import Reference
from trtprep.validate.samples import Sample, candidate_samples

_CHECK = "op by op"


def find_faults(frozen: Frozen, run: Run, result: Diagnosis) -> None:
    """Add the faults to `result`, and a check that running op by op gives the source's outputs."""
    samples = _samples(frozen, run)
    finder = FaultFinder(frozen.model, run.options.timeout)
    outputs = []
    try:
        for number, sample in enumerate(samples):
            run.progress(f"running op by op: sample {number + 1}/{len(samples)}")
            result.samples += 1
            outputs.append(finder.run(number, sample))
    except ConversionError as error:  # often on an index that was made from a NaN
        result.checks.append(Check(_CHECK, "output", "failed", error.cause.rstrip(".")))
    else:
        result.checks.append(_compare_with_source(frozen, samples, outputs, run.options))
    result.faults = finder.faults


def _samples(frozen: Frozen, run: Run) -> list[Sample]:
    if data := read_given(frozen, run.options, run.folder).data:
        return list(data)
    for _, generated in candidate_samples(frozen.model):
        return generated  # the first candidate will do
    raise InputError("samples can't be made for this model's inputs.", "Give some with --data FILE.npz.")


def _compare_with_source(
    frozen: Frozen, samples: list[Sample], outputs: list[list[np.ndarray]], options: Options
) -> Check:
    """Return the check of the worst output. `outputs` has every output for each sample."""
    model = frozen.model
    try:
        oracle = Oracle(Reference(frozen.source, frozen.selection, model, options.timeout), samples).ask()
        reason = "the source is random" if random_nodes(model) else oracle.reason
        if oracle.reference and oracle.reference.is_quantised:
            reason = "whole runs of a full-integer model differ by rounding; each stage compares its ops singly"
    except ConversionError as error:
        reason = error.cause.rstrip(".")
    if reason:
        return Check(_CHECK, "output", "unverified", reason)
    tolerance = Tolerance(options.rtol, options.atol, model.is_half())
    checks = [
        compare(_CHECK, "output", oracle.output(name), got, tolerance)
        for name, got in zip(model.outputs, zip(*outputs))
    ]
    worst = max(checks, key=lambda check: (check.status == "failed", check.max_error or 0))
    worst.detail = worst.detail or f"the same outputs as the source run whole, max error {worst.max_error:.2g}"
    return worst
