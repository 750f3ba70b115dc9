"""Write a pack: a few bundles that between them hold each form in which trtprep writes an ONNX op for a target.

Cases of the operator sweep are converted one by one, to see which forms each leads to. A small set that holds all
those forms is then converted several to a bundle, and checked against TensorFlow as any conversion is.
"""

from __future__ import annotations

import json
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import trtprep
from hardware import run
from hardware.forms import forms_in, op_of
from hardware.jobs import Job, convert, job_of_cases, job_of_decoder, job_of_model
from hardware.models import MODELS
from trtprep.bundle import files
from trtprep.errors import first_line
from trtprep.targets.table import TARGETS

from tests.sweep.rows import Case
from tests.sweep.table import CASES

_CASES_PER_BUNDLE = 8  # more would mean fewer builds, and more ops in doubt when one fails
_DECODER = "two_profiles"
_MOST_BYTES = 20 * 10**6
_CASES_PER_PROGRESS_LINE = 100


class Sighting(NamedTuple):
    """What one case becomes when it is converted alone."""

    forms: frozenset[str]
    is_half: bool  # it computes in 16 bits, which loosens the tolerance of its whole bundle


@dataclass
class Pack:
    target: str
    folder: Path
    bundles: dict[str, dict[str, object]] = field(default_factory=dict)
    forms: set[str] = field(default_factory=set)
    left_out: dict[str, str] = field(default_factory=dict)  # each with the reason

    def add(self, name: str, job: Job, precision: str, only_if_new: bool = False) -> str | None:
        """Convert the job into a bundle of the pack. If trtprep refuses, return its reason."""
        with tempfile.TemporaryDirectory() as scratch:
            bundle = Path(scratch, name)
            try:
                manifest = convert(job, bundle, self.target, precision)
            except trtprep.TrtprepError as error:
                return first_line(error.cause)
            if manifest.precision != precision:
                return f"no layer of it runs in {precision}"
            if files.GOLDEN not in manifest.files:
                return "it has no golden data"
            forms = forms_in(bundle / files.ONNX)
            if only_if_new and forms <= self.forms:
                return None
            shutil.copytree(bundle, self.folder / name)
        self.forms |= forms
        self.bundles[name] = {"ops": sorted(set(map(op_of, forms))), "forms": sorted(forms), "cases": job.outputs}
        _say(f"packed {name}")
        return None

    def add_cases(self, cases: Sequence[Case], precision: str) -> None:
        """Pack the cases together, or else in halves. In FP16, only if that gives a form which the pack lacks."""
        name = f"ops_{len(self.bundles):02}_{precision}"
        reason = self.add(name, job_of_cases(cases), precision, only_if_new=precision != "fp32")
        if reason and len(cases) > 1:
            self.add_cases(cases[: len(cases) // 2], precision)
            self.add_cases(cases[len(cases) // 2 :], precision)
        elif reason and precision == "fp32":
            self.left_out[str(cases[0])] = reason


def write_pack(target: str, folder: Path, only: str, every_case: bool) -> int:
    """Return the exit code."""
    start = time.monotonic()
    try:
        pattern = re.compile(only)
    except re.error as error:
        return _refuse(f"--only: {error}.")
    if target not in TARGETS:
        return _refuse(f"--target '{target}' is not one of {', '.join(TARGETS)}.")
    if folder.exists():
        return _refuse(f"'{folder}' exists. Give a new folder.")
    models = {name: (job_of_model(model), model.precisions) for name, model in MODELS.items() if pattern.search(name)}
    if pattern.search(_DECODER):
        models[_DECODER] = job_of_decoder(), ("fp32", "fp16")
    cases = [case for case in CASES if not case.refused and pattern.search(case.op)]

    pack = Pack(target, folder)
    for name, (job, precisions) in models.items():
        for precision in precisions:
            if reason := pack.add(f"{name}_{precision}", job, precision):
                pack.left_out[f"{name}_{precision}"] = reason
    sightings = _survey(cases if every_case else _first_and_last_of_each_op(cases), target)
    _add_ops(pack, sightings)
    if not pack.bundles:
        return _refuse(f"nothing that matches '{only}' converts for {target}.")

    missing = sorted({form for each in sightings.values() for form in each.forms} - pack.forms)
    contents = {
        "target": target,
        "title": TARGETS[target].title,
        "trtprep": trtprep.__version__,
        "bundles": pack.bundles,
        "left_out": pack.left_out,
        "forms_left_out": missing,
    }
    (folder / run.CONTENTS).write_text(json.dumps(contents, indent=1) + "\n", "utf-8")
    shutil.copy(run.__file__, folder)
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    _print_coverage(pack, missing)
    print(f"{len(pack.bundles)} bundles, {size / 1e6:.1f} MB, in {time.monotonic() - start:.0f} s.")
    if size >= _MOST_BYTES:
        return _refuse(f"the pack is over {_MOST_BYTES / 1e6:.0f} MB. Pack a part of it with --only.")
    print(f"Copy '{folder}' to the machine with {TARGETS[target].title}, and there run:  python3 {folder.name}/run.py")
    return 0


def _refuse(message: str) -> int:
    _say(f"error: {message}")
    return 2


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _first_and_last_of_each_op(cases: Sequence[Case]) -> list[Case]:
    """An op's first case is its most ordinary one, and its last has the last of each choice."""
    first = {case.op: case for case in reversed(cases)}
    last = {case.op: case for case in cases}
    return [case for case in cases if case in (first[case.op], last[case.op])]


def _survey(cases: Sequence[Case], target: str) -> dict[Case, Sighting]:
    """Convert each case alone, without comparing answers. One that the target refuses leads to no form."""
    sightings = {}
    for number, case in enumerate(cases):
        if number % _CASES_PER_PROGRESS_LINE == 0:
            _say(f"looking at case {number + 1} of {len(cases)}")
        with tempfile.TemporaryDirectory() as scratch:
            try:
                manifest = convert(job_of_cases([case]), Path(scratch), target, validate=False)
            except trtprep.TrtprepError:
                continue
            sightings[case] = Sighting(forms_in(Path(scratch, files.ONNX)), manifest.is_half)
    return sightings


def _add_ops(pack: Pack, sightings: Mapping[Case, Sighting]) -> None:
    """Pack cases until each form is in the pack, or all the cases that lead to it have been tried."""
    untried = dict(sightings)
    while chosen := _covering(untried, pack.forms):
        full = [case for case in chosen if not untried[case].is_half]
        half = [case for case in chosen if untried[case].is_half]
        for group in _groups(full):
            pack.add_cases(group, "fp32")
            pack.add_cases(group, "fp16")
        for group in _groups(half):
            pack.add_cases(group, "fp32")
        untried = {case: each for case, each in untried.items() if case not in chosen}


def _covering(sightings: Mapping[Case, Sighting], packed: Iterable[str]) -> list[Case]:
    """Return a few cases that hold all the forms that are not packed yet, in the sweep's order."""
    lacking = {form for each in sightings.values() for form in each.forms}.difference(packed)
    chosen = set()
    while lacking:
        best = max(sightings, key=lambda case: len(sightings[case].forms & lacking))
        chosen.add(best)
        lacking -= sightings[best].forms
    return [case for case in sightings if case in chosen]


def _groups(cases: list[Case]) -> list[list[Case]]:
    return [cases[start : start + _CASES_PER_BUNDLE] for start in range(0, len(cases), _CASES_PER_BUNDLE)]


def _print_coverage(pack: Pack, missing: Sequence[str]) -> None:
    ops = sorted(set(map(op_of, pack.forms)))
    print(f"The pack holds {len(ops)} ONNX ops, in {len(pack.forms)} forms: {' '.join(ops)}")
    for name, reason in pack.left_out.items():
        print(f"left out: {name}: {reason}")
    for form in missing:
        print(f"written, and not in the pack: {form}")
