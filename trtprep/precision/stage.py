"""Lower the precision of as many nodes as the answers allow."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from trtprep.errors import ConversionError, listing
from trtprep.graph.names import source_name
from trtprep.precision.half import half_inputs, in_half
from trtprep.precision.int8 import QUANTISED, in_int8
from trtprep.precision.ranges import HEAVY, out_of_range
from trtprep.precision.runs import Feeds, rounding_every_result, run, tensor_types
from trtprep.report.model import Check, Stage
from trtprep.validate.compare import Tolerance
from trtprep.validate.reduced import compare_reduced

_MOST_TRIALS = {"fp16": 48, "int8": 16}
# The GPU rounds otherwise, and later inputs are not the samples, so the search leaves some tolerance unused.
_SHARE_FOR_SEARCH = 0.5
_TRAINED = (
    "Conv",
    "Depthwise",
    "MatMul",
    "BatchMatMul",
    "Einsum",
    "BiasAdd",
    "FusedBatchNorm",
    "Add",
    "Mul",
    "BatchToSpace",
)


@dataclass
class Trial:
    """Samples, and what each output must be on them. With no `wants`, the FP32 model decides."""

    samples: Feeds
    wants: Mapping[str, Sequence[np.ndarray]] | None
    tolerance: Tolerance
    progress: Callable[[str], None]


def reduce_precision(
    path: Path, precision: str, trial: Trial, source_ops: Mapping[str, str], stage: Stage
) -> list[str]:
    """Replace the ONNX file. Return the nodes that stay in FP32 among FP16 ones."""
    if path.with_name(f"{path.name}.data").exists():
        raise ConversionError(f"--precision {precision} takes models of up to 2 GB.", "Use --precision fp32.")
    model, title = onnx.load(path), precision.upper()
    wants = trial.wants or run(model, trial.samples)
    trial.progress(f"measuring ranges for {title}")
    kept, candidates, convert = (
        _plan_half(model, trial) if precision == "fp16" else _plan_int8(model, trial, source_ops, path.parent)
    )

    def checks(reduced: Any, share: float) -> list[Check]:
        gots = run(rounding_every_result(reduced), trial.samples)
        return [compare_reduced(name, wants[name], gots[name], trial.tolerance, precision, share) for name in wants]

    def passes(names: Collection[str]) -> bool:
        trial.progress(f"trying {title} on {len(names)} of {len(candidates)} nodes")
        return all(check.status == "passed" for check in checks(convert(names), _SHARE_FOR_SEARCH))

    chosen = _most_that_pass(candidates, passes, _MOST_TRIALS[precision])
    kept |= {name: f"{title} there loses too much accuracy" for name in candidates if name not in chosen}
    reduced = convert(chosen)
    onnx.checker.check_model(reduced, full_check=True)
    _report(checks(reduced, 1), model, chosen, kept, title, stage)
    onnx.save(reduced, path)
    return list(kept) if precision == "fp16" else []


_Plan = tuple[dict[str, str], list[str], Callable[[Collection[str]], Any]]


def _plan_half(model: Any, trial: Trial) -> _Plan:
    types = tensor_types(model)
    able = [node.name for node in model.graph.node if half_inputs(node, model, types)]
    reasons = out_of_range(model, types, trial.samples)
    kept = {name: reasons[name] for name in able if name in reasons}
    return kept, [name for name in able if name not in kept], lambda names: in_half(model, types, names)


def _plan_int8(model: Any, trial: Trial, source_ops: Mapping[str, str], scratch: Path) -> _Plan:
    """The matrices of a Fourier transform or a resize are exact, so they are left alone."""
    products = [node.name for node in model.graph.node if node.op_type in QUANTISED]
    layers = [name for name in products if source_ops.get(source_name(name), "MatMul").startswith(_TRAINED)]
    return {}, layers, lambda names: in_int8(model, names, trial.samples, scratch)


def _most_that_pass(names: list[str], passes: Callable[[Collection[str]], bool], most_trials: int) -> dict[str, None]:
    """Try all at once. Where a group fails, try its halves, each on top of all that have passed."""
    chosen: dict[str, None] = {}
    groups = deque([names] if names else [])
    for _ in range(most_trials):
        if not groups:
            break
        group = groups.popleft()
        if passes(tried := chosen | dict.fromkeys(group)):
            chosen = tried
        elif len(group) > 1:
            groups += [group[len(group) // 2 :], group[: len(group) // 2]]
    return chosen


def _report(
    checks: list[Check], model: Any, chosen: Collection[str], kept: Mapping[str, str], title: str, stage: Stage
) -> None:
    for name, reason in kept.items():
        stage.record("keep_in_fp32", f"kept in FP32, since {reason}", [name])
    if failed := next((check for check in checks if check.status == "failed"), None):
        raise ConversionError(f"in {title}, '{failed.name}' {failed.detail}.", "Use --precision fp32, or give --atol.")
    heavy = [node.name for node in model.graph.node if node.op_type in HEAVY]
    count = sum(name in chosen for name in heavy)
    if not count and (heavy or not chosen):
        raise ConversionError(
            f"no convolution or matrix product of this model can run in {title} within the tolerance.",
            "Use a higher --precision, or say with --rtol and --atol what error is acceptable.",
        )
    stage.summary += f", {title}"
    stage.notice(f"{count} of {len(heavy)} convolutions and matrix products run in {title}.")
    if kept:
        names = listing(dict.fromkeys(map(source_name, kept)), 4)
        stage.notice(f"{len(kept)} nodes stay in FP32: {names}. The report says why.")
    if any(node.op_type in ("Loop", "If") for node in model.graph.node):
        stage.notice("What is inside loops and branches stays in FP32.")
    for check in checks:
        stage.notice(f"In {title}, '{check.name}' {check.detail}.")
        check.name += f" in {title}"
    stage.checks += checks
