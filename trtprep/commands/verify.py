"""Compare an engine's outputs for the golden inputs with the source's."""

from __future__ import annotations

import dataclasses
from pathlib import Path

import numpy as np

from trtprep.bundle.arrays import Arrays, Golden, read_golden
from trtprep.bundle.manifest import Manifest, read_manifest
from trtprep.engine.loading import loaded
from trtprep.engine.profiles import holds
from trtprep.engine.session import RunOptions, Session
from trtprep.errors import ConversionError, InputError, listing
from trtprep.handoff.golden_rules import SLACK
from trtprep.handoff.trtexec_outputs import FINEST_RTOL, TOO_FINE, Outputs, read_outputs
from trtprep.options.profile import Profile
from trtprep.options.shapes import format_shape
from trtprep.report.model import Check, Tensor
from trtprep.validate.compare import Tolerance, compare, proves_nothing
from trtprep.validate.detections import in_reference_order, overlap
from trtprep.validate.reduced import compare_reduced, cost_of
from trtprep.validate.rounding import judge_small_values, settle_small_values

_NOT_EXPORTED = "its length depends on the data, and this trtexec does not export such values"
_NOT_IN_FULL = "it belongs to detections that this trtexec does not export in full"


def verify_engine(folder: Path, rtol: float | None = None, atol: float | None = None) -> list[Check]:
    """Run each profile of the bundle's engine on the golden samples that it holds. Return a check for each output."""
    manifest = read_manifest(folder)
    samples = _golden(folder, manifest)
    checks = []
    with loaded(folder, manifest, RunOptions()) as session:
        fitting = [_samples_for(profile, samples, manifest) for profile in session.profiles]
        if not any(fitting):  # this raises the error that names the input
            session.prepare(samples[0].feeds, stored={})
        has_several = len(session.profiles) > 1 or len(samples) > 1
        for number, its_samples in enumerate(fitting):
            if not its_samples:
                checks.append(Check(f"profile {number}", "output", "unverified", "it holds no golden sample"))
            for sample in its_samples:
                outputs = _run(session, sample.feeds, number)
                found = _compared(outputs, sample.expected, manifest.for_sample(sample.profile), rtol, atol)
                checks += _titled(found, sample.profile, number) if has_several else found
    return checks


def verify_outputs(folder: Path, path: Path, rtol: float | None = None, atol: float | None = None) -> list[Check]:
    """Return a check for each output that build.sh saved in `path`, for each golden sample."""
    manifest = read_manifest(folder)
    samples = _golden(folder, manifest)
    uint8_names = {tensor.name for tensor in manifest.outputs if tensor.dtype == "uint8"}
    golden_uint8 = [{name: each.expected[name] for name in uint8_names & each.expected.keys()} for each in samples]
    runs = read_outputs(path, golden_uint8)
    checks = []
    for sample, found in zip(samples, runs):
        exported = found.arrays.keys() | found.open_shapes.keys()
        if lacking := [name for name in sample.expected if name not in exported]:
            raise InputError(f"'{path}' has no output {listing(lacking)}.", "Give the outputs.json of this bundle.")
        its_checks = _compared_exported(found, sample.expected, manifest.for_sample(sample.profile), rtol, atol)
        checks += _titled(its_checks, sample.profile, sample.profile) if len(samples) > 1 else its_checks
    for sample in samples[len(runs) :]:
        checks.append(Check(f"profile {sample.profile}", "output", "unverified", "the file has no outputs for it"))
    return checks


def _run(session: Session, feeds: Arrays, profile: int) -> Arrays:
    try:
        session.prepare(feeds, stored={}, profile=profile)
        session.upload()
        session.launch()
        session.download()
    finally:
        session.finish()
    return {name: buffer.array.copy() for name, buffer in session.outputs.items()}


def _titled(checks: list[Check], sample: int, profile: int) -> list[Check]:
    """Add to each check's name which profile ran, and whose sample if that is another's."""
    where = f"profile {profile}" if sample == profile else f"sample {sample} in profile {profile}"
    return [dataclasses.replace(check, name=f"{check.name} ({where})") for check in checks]


def _compared_exported(
    found: Outputs, expected: Arrays, manifest: Manifest, rtol: float | None, atol: float | None
) -> list[Check]:
    """Compare the outputs of one run of trtexec, which prints few digits and may leave values out."""
    tensors = {tensor.name: tensor for tensor in manifest.outputs}
    left_out = {
        name: _check_open_shape(tensors[name], expected[name], found.open_shapes[name])
        for name in expected
        if name in found.open_shapes
    }
    if left_out.keys() & manifest.detections:  # rows can't be matched while a part of them is unknown
        for name in manifest.detections:
            left_out.setdefault(name, Check(name, "output", "unverified", _NOT_IN_FULL))
    expected = {name: array for name, array in expected.items() if name not in left_out}
    manifest = dataclasses.replace(manifest, outputs=[each for each in manifest.outputs if each.name not in left_out])

    floats = [name for name in expected if np.dtype(tensors[name].dtype).kind == "f"]
    outputs = {name: found.arrays[name].astype("float64" if name in floats else "int64") for name in expected}
    checks = _compared(outputs, expected, manifest, rtol, atol)
    asked = manifest.rtol if rtol is None else rtol
    if asked is not None and asked < FINEST_RTOL:
        coarser = dataclasses.replace(manifest, rtol=FINEST_RTOL)
        coarser_rtol = None if rtol is None else FINEST_RTOL
        _excuse_printing(checks, _compared(outputs, expected, coarser, coarser_rtol, atol), floats)
    return checks + list(left_out.values())


def _check_open_shape(tensor: Tensor, want: np.ndarray, shape: list[int]) -> Check:
    """Judge an output for which trtexec gave a shape with -1 and no values. Only its other sizes can be compared."""
    declared = tensor.shape or [-1] * want.ndim
    fits = len(shape) == want.ndim and all(size in pair for size, pair in zip(shape, zip(want.shape, declared)))
    if fits:
        return Check(tensor.name, "output", "unverified", _NOT_EXPORTED)
    detail = f"has shape {format_shape(shape)}, where the reference has {format_shape(want.shape)}"
    return Check(tensor.name, "output", "failed", detail)


def _excuse_printing(checks: list[Check], coarser_checks: list[Check], floats: list[str]) -> None:
    """Make unverified the floats that fail only by a tolerance which is finer than trtexec's digits."""
    close = {check.name for check in coarser_checks if check.status != "failed"}
    for check in checks:
        if check.status == "failed" and check.name in close and check.name in floats:
            check.status = "unverified"
            check.detail = f"it {check.detail}; {TOO_FINE}"


def refuse_failed(checks: list[Check]) -> None:
    if failed := [check for check in checks if check.status == "failed"]:
        also = f" So do {listing(check.name for check in failed[1:])}." if len(failed) > 1 else ""
        raise ConversionError(
            f"the engine gives other answers than the source: '{failed[0].name}' {failed[0].detail}.{also}",
            "Try --precision fp32 if it has less. If that error is acceptable, say so with --rtol and --atol.",
        )


def _golden(folder: Path, manifest: Manifest) -> list[Golden]:
    samples = read_golden(folder, manifest)
    if not samples:
        raise ConversionError(
            "the bundle has no golden data to check against.",
            "Convert again without --no-validate, or with expected outputs in --data.",
        )
    return samples


def _samples_for(profile: Profile, samples: list[Golden], manifest: Manifest) -> list[Golden]:
    """Return the samples that the profile holds. If its batch was moved past them all, their rows are made to fit.

    In a lower precision the first is made to fit in any case: it may be the only one that is like the calibration data.
    """
    held = [sample for sample in samples if holds(profile, sample.shapes)]
    if not manifest.is_batched:
        return held
    if not held:
        to_fit = samples
    elif manifest.precision != "fp32" and held[0] is not samples[0]:
        to_fit = samples[:1]
    else:
        return held
    fitted = [_with_rows_that_fit(sample, profile) for sample in to_fit]
    return held + [sample for sample in fitted if holds(profile, sample.shapes)]


def _with_rows_that_fit(sample: Golden, profile: Profile) -> Golden:
    """Return the sample with its batch cut or repeated to the nearest size that the profile takes."""
    name, ranges = next(iter(profile.ranges.items()))
    count = len(sample.feeds[name])
    if not count:
        return sample
    rows = np.arange(np.clip(count, ranges[0].min, ranges[0].max)) % count
    feeds, expected = ({name: array[rows] for name, array in each.items()} for each in (sample.feeds, sample.expected))
    return Golden(sample.profile, feeds, expected)


def _compared(
    outputs: Arrays, expected: Arrays, manifest: Manifest, rtol: float | None, atol: float | None
) -> list[Check]:
    """`rtol` and `atol` are the user's, and take the place of the manifest's."""
    tolerance = Tolerance(
        manifest.rtol if rtol is None else rtol, manifest.atol if atol is None else atol, manifest.is_half
    )
    # Detections with tied scores may come in another order.
    detections = [name for name in manifest.detections if name in expected]
    wanted_detections = [{name: expected[name] for name in detections}]
    found_detections = [{name: outputs[name] for name in detections}]
    (reordered,), checks = in_reference_order(wanted_detections, found_detections, tolerance)
    outputs = outputs | dict(reordered)

    by_element = list(expected)
    if manifest.precision != "fp32":
        # In a lower precision other boxes may survive, so the detections are compared as a set.
        common = overlap(wanted_detections, found_detections, manifest.precision, rtol)
        if common is not None:
            share_at_conversion = 1 - manifest.golden_errors.get(detections[0], 0)
            checks = [common.check("detections", least=max(share_at_conversion / SLACK, 1 / common.total))]
            checks += [
                Check(name, "output", "failed", "is NaN or infinite, and the reference is finite")
                for name in detections
                if np.isfinite(expected[name]).all() and not np.isfinite(outputs[name]).all()
            ]
            by_element = [name for name in expected if name not in detections]

    is_users_tolerance = rtol is not None or atol is not None
    for name in by_element:
        checks.append(_compare_output(name, expected[name], outputs[name], manifest, tolerance, is_users_tolerance))

    states = {tensor.next for tensor in manifest.inputs}
    unknown = [tensor.name for tensor in manifest.outputs if tensor.name not in expected and tensor.name not in states]
    return checks + [Check(name, "output", "unverified", "the golden data does not hold it") for name in unknown]


def _compare_output(
    name: str, want: np.ndarray, got: np.ndarray, manifest: Manifest, tolerance: Tolerance, is_users_tolerance: bool
) -> Check:
    if name in manifest.allowances and not is_users_tolerance:
        allowed = Tolerance(manifest.rtol or 0, max(manifest.allowances[name], manifest.atol or 0))
        check = compare(name, "output", [want], [got], allowed)
    elif manifest.precision == "fp32":
        check = compare(name, "output", [want], [got], tolerance)
        if check.status == "failed" and tolerance.atol is None:
            settle_small_values(check, judge_small_values([want], [got], None, tolerance))
    else:
        check = compare_reduced(name, [want], [got], tolerance, manifest.precision)
        is_comparable = check.max_error is not None
        if is_comparable and not is_users_tolerance and _is_as_at_conversion(name, want, got, manifest, tolerance):
            check.status = "passed"
    if check.status == "passed" and not np.isfinite(want.astype(float)).any():
        check.status = "unverified"
        check.detail = f"it {proves_nothing([want], tolerance)}"
    return check


def _is_as_at_conversion(
    name: str, want: np.ndarray, got: np.ndarray, manifest: Manifest, tolerance: Tolerance
) -> bool:
    """The tolerance held over all samples together, and the golden one may be among the worse."""
    cost = cost_of([want], [got], tolerance, manifest.precision)
    if cost.max_error > SLACK * manifest.golden_errors.get(name, 0):
        return False
    # The largest error is that of the largest values, and says nothing about a part with small ones.
    return cost.part_count == 1 or cost.share_used <= SLACK * max(1, manifest.golden_shares.get(name, 0))
