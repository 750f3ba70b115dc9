"""Add run.py to a new bundle, with the tolerances by which it checks the golden data.

tolerances.npz has these keys for each golden sample, after the number of its profile and a slash:

    rules           JSON: how each output is judged, and which outputs make up the detections
    allowed/NAME    the error that each value may have
    parts/NAME      the number of each value's part of the tensor, where parts differ in magnitude
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

import numpy as np

from trtprep.bundle.arrays import Arrays, Golden
from trtprep.bundle.files import RUNNER, TOLERANCES
from trtprep.bundle.folder import Bundle
from trtprep.bundle.manifest import Manifest
from trtprep.handoff.golden_rules import Rule, outputs_with_rules
from trtprep.report.model import Stage
from trtprep.validate.magnitudes import finite_sizes


def add_runner(bundle: Bundle, manifest: Manifest, samples: Sequence[Golden], stage: Stage) -> None:
    if samples:
        write_tolerances(manifest, samples, bundle.path(TOLERANCES))
    if bundle.is_someone_elses(RUNNER):
        stage.notice(f"The folder's {RUNNER} is yours or was edited, so it is left. Move it away to get trtprep's.")
    else:
        bundle.path(RUNNER).write_bytes((resources.files("trtprep.engine") / "standalone.py").read_bytes())


def write_tolerances(manifest: Manifest, samples: Sequence[Golden], path: Path) -> None:
    arrays = {}
    for sample in samples:
        for key, array in _tolerances(manifest.for_sample(sample.profile), sample.expected).items():
            arrays[f"{sample.profile}/{key}"] = array
    np.savez_compressed(path, **arrays)  # type: ignore[arg-type]


def _tolerances(manifest: Manifest, expected: Arrays) -> Arrays:
    arrays, rules = {}, {}
    for tensor, want, rule in outputs_with_rules(manifest, expected):
        rules[tensor.name] = rule
        arrays[f"allowed/{tensor.name}"] = np.asarray(rule.atol + rule.rtol * finite_sizes(want), "float32")
        arrays[f"parts/{tensor.name}"] = np.broadcast_to(rule.parts, want.shape).astype("int16")
    by_value = {name: rule for name, rule in rules.items() if rule.name not in ("none", "overlap")}
    described = {
        "outputs": {name: {"name": rule.name, **rule.fields} for name, rule in by_value.items()},
        "unknown": [name for name, rule in rules.items() if rule.name == "none"],
        "detections": _detections(rules),
    }
    return arrays | {"rules": np.array(json.dumps(described))}


def _detections(rules: dict[str, Rule]) -> dict[str, object] | None:
    """Describe the outputs that follow an NMS. In FP32 the counts are judged value by value, like any output."""
    scores = next((name for name, rule in rules.items() if "images" in rule.fields), None)
    if scores is None:
        return None
    is_fp32 = rules[scores].name != "overlap"
    kinds = {name: rule.fields.get("detection") for name, rule in rules.items() if name != scores}
    return {
        "rows": [scores, *(name for name, kind in kinds.items() if kind == "rows")],
        "counts": [] if is_fp32 else [name for name, kind in kinds.items() if kind == "other"],
        "limit": rules[scores].fields["limit"],
        "is_fp32": is_fp32,
    }
