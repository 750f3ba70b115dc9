"""Lower the precision of as many nodes as the answers allow."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

from trtprep.errors import ConversionError, listing
from trtprep.graph.names import source_name
from trtprep.precision.detectors import expose_judged, nodes_before, report_detections
from trtprep.precision.half import half_inputs, in_half
from trtprep.precision.int8 import QUANTISED, in_int8
from trtprep.precision.ranges import HEAVY, out_of_range
from trtprep.precision.runs import rounding_every_result, run, tensor_types
from trtprep.precision.trial import Trial
from trtprep.report.model import Check, Stage
from trtprep.validate.reduced import compare_reduced

_MOST_TRIALS = {"fp16": 48, "int8": 16}
# FP16 is judged by its worst element, which later inputs will exceed, so the search leaves half the tolerance unused.
_SHARE_FOR_SEARCH = {"fp16": 0.5, "int8": 1}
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


class Reduced(NamedTuple):
    fp32_nodes: list[str]  # among FP16 ones
    golden_errors: dict[str, float]


def reduce_precision(
    path: Path, precision: str, trial: Trial, source_ops: Mapping[str, str], stage: Stage
) -> Reduced | None:
    """Replace the ONNX file, unless no part of it can be lowered."""
    if path.with_name(f"{path.name}.data").exists():
        raise ConversionError(f"--precision {precision} takes models of up to 2 GB.", "Use --precision fp32.")
    model, title, is_half = onnx.load(path), precision.upper(), precision == "fp16"
    count, judged = len(model.graph.output), expose_judged(model, trial)
    everything = trial.wants or run(model, trial.samples)
    wants = {name: everything[name] for name in judged if name in everything}
    trial.progress(f"measuring ranges for {title}")
    kept, candidates, convert = (
        _plan_half(model, trial) if is_half else _plan_int8(model, trial, source_ops, path.parent)
    )
    if len(model.graph.output) > count:
        needed = nodes_before(model, judged)
        kept |= {name: "it is post-processing" for name in candidates if name not in needed}
        candidates = [name for name in candidates if name in needed]
        stage.notice(f"{title} is judged on the tensors that NMS reads. What comes after those stays in FP32.")

    @functools.lru_cache(maxsize=1)  # mostly the first trial is also the result
    def attempt(names: frozenset[str]) -> tuple[Any, dict[str, list[np.ndarray]]]:
        trial.progress(f"trying {title} on {len(names)} of {len(candidates)} nodes")
        reduced = convert(names)
        return reduced, run(rounding_every_result(reduced), trial.samples)

    def checks(names: frozenset[str], share: float = 1, part: slice = slice(None)) -> list[Check]:
        gots = attempt(names)[1]
        return [
            compare_reduced(name, wants[name][part], gots[name][part], trial.tolerance, precision, share)
            for name in wants
        ]

    def passes(names: frozenset[str]) -> bool:
        return all(check.status == "passed" for check in checks(names, _SHARE_FOR_SEARCH[precision]))

    chosen = _most_that_pass(candidates, passes, _MOST_TRIALS[precision])
    kept |= {name: f"{title} there loses too much accuracy" for name in candidates if name not in chosen}
    heavy = [node.name for node in model.graph.node if node.op_type in HEAVY]
    if not kept.keys().isdisjoint(heavy) and chosen.isdisjoint(heavy):
        raise ConversionError(
            f"no convolution or matrix product of this model can run in {title} within the tolerance.",
            "Use a higher --precision, or say with --rtol and --atol what error is acceptable.",
        )
    if not chosen:
        stage.notice(f"Outside loops, this model has no layer that {title} would serve, so it stays in FP32.")
        return None
    stage.summary += f", {title}"
    stage.notice(f"{len(chosen.intersection(heavy))} of {len(heavy)} convolutions and matrix products run in {title}.")
    if any(node.op_type in ("Loop", "If") for node in model.graph.node):
        stage.notice("What is inside loops and branches stays in FP32.")
    _report(checks(chosen), kept, title, stage)
    reduced = attempt(chosen)[0]
    del reduced.graph.output[count:]
    onnx.checker.check_model(reduced, full_check=True)
    onnx.save(reduced, path)
    golden = checks(chosen, part=slice(trial.golden, trial.golden + 1))
    outputs = [each.name for each in reduced.graph.output]
    errors = {check.name: check.max_error or 0 for check in golden if check.name in outputs}
    if unjudged := {name: everything[name] for name in outputs if name in everything and name not in judged}:
        errors |= report_detections(unjudged, attempt(chosen)[1], trial, precision, stage)
    return Reduced(_with_float_results(model, kept) if is_half else [], errors)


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


def _with_float_results(model: Any, names: Collection[str]) -> list[str]:
    """A comparison or an arg-max can't be pinned to give FP32."""
    types = tensor_types(model) if names else {}
    nodes = [node for node in model.graph.node if node.name in names]
    return [node.name for node in nodes if all(types.get(each) == onnx.TensorProto.FLOAT for each in node.output)]


def _most_that_pass(names: list[str], passes: Callable[[frozenset[str]], bool], most_trials: int) -> frozenset[str]:
    """Try all at once. Where a group fails, try its halves, each on top of all that have passed."""
    chosen, groups = frozenset[str](), deque([names] if names else [])
    for _ in range(most_trials):
        if not groups:
            break
        group = groups.popleft()
        if passes(chosen.union(group)):
            chosen = chosen.union(group)
        elif len(group) > 1:
            groups += [group[len(group) // 2 :], group[: len(group) // 2]]
    return chosen


def _report(checks: list[Check], kept: Mapping[str, str], title: str, stage: Stage) -> None:
    for name, reason in kept.items():
        stage.record("keep_in_fp32", f"kept in FP32, since {reason}", [name])
    if kept:
        stage.notice(
            f"Kept in FP32, for reasons that report.json gives: {listing(dict.fromkeys(map(source_name, kept)), 4)}."
        )
    for check in checks:
        stage.notice(f"In {title}, '{check.name}' {check.detail}.")
        check.name += f" in {title}"
    stage.checks += checks
