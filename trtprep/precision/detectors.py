"""Any small error changes which boxes survive, so a detector's precision is judged on what its NMS reads."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from trtprep.precision.half import reads
from trtprep.precision.trial import Trial
from trtprep.report.model import Check, Stage
from trtprep.validate.detections import overlap

Series = Mapping[str, Sequence[np.ndarray]]  # for each tensor, its value on each sample


def expose_judged(model: Any, trial: Trial) -> list[str]:
    """Make the inner tensors that are judged outputs for now, and return the names of all that are judged."""
    outputs, made = [each.name for each in model.graph.output], {name for n in model.graph.node for name in n.output}
    inner = [name for name in trial.instead if name in made]
    inferred = {each.name: each for each in onnx.shape_inference.infer_shapes(model).graph.value_info} if inner else {}
    inner = [name for name in inner if name in inferred]
    model.graph.output.extend(inferred[name] for name in inner)
    return [*(name for name in outputs if not inner or name not in trial.detections), *inner]


def nodes_before(model: Any, tensors: Collection[str]) -> set[str]:
    needed, nodes = set(tensors), set()
    for node in reversed(model.graph.node):
        if not needed.isdisjoint(node.output):
            needed.update(reads(node))
            nodes.add(node.name)
    return nodes


def report_detections(wants: Series, gots: Series, trial: Trial, precision: str, stage: Stage) -> dict[str, float]:
    """Say how many detections stay the same. For each of these outputs, return the share lost on the golden sample."""
    samples = range(len(trial.samples))
    sides = [[{name: np.asarray(each[name][at]) for name in wants} for at in samples] for each in (wants, gots)]
    name, rtol = f"detections in {precision.upper()}", trial.tolerance.rtol
    if not (common := overlap(sides[0], sides[1], precision, rtol)):
        stage.checks.append(Check(name, "output", "unverified", "no sample yields a detection with a score"))
        return {}
    stage.checks.append(check := common.check(name))
    stage.notice(f"Of the {name}, {check.detail}.")
    golden = overlap([sides[0][trial.golden]], [sides[1][trial.golden]], precision, rtol)
    return dict.fromkeys(wants, golden.lost if golden else 0.0)
