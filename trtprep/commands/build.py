"""Build the engine of a stored bundle."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path

from trtprep.bundle import files
from trtprep.bundle.folder import Bundle, check_files, has_hash, os_errors_explained
from trtprep.bundle.manifest import Manifest, read_manifest
from trtprep.commands.steps.build import build, check_engine, check_precision, describe_build, for_this_gpu
from trtprep.engine.builder import Job
from trtprep.engine.failures import NodeError
from trtprep.engine.machine import builder_of_bundle
from trtprep.engine.narrowing import batch_axes, unvalidated_batches, with_batch
from trtprep.errors import ConversionError, InputError
from trtprep.handoff import triton
from trtprep.options.build_settings import Settings
from trtprep.options.profile import FIXED_FOR_A_DLA, Profile, require_one_shape
from trtprep.options.shapes import DEFAULT_BATCH, Range
from trtprep.report.model import Report, Stage, read_report
from trtprep.report.progress import Progress
from trtprep.targets.table import TARGETS

_ONE = Range.of(1)


def _for_a_dla(manifest: Manifest, profile: Profile) -> Profile:
    """Return a profile of one shape. As in `convert`, the default batch range becomes 1, and any other is refused."""
    if {profile.ranges[axis.input][axis.position] for axis in batch_axes(manifest)} <= {DEFAULT_BATCH, _ONE}:
        profile = with_batch(manifest, profile, _ONE)
    require_one_shape(profile.ranges, "Give it one shape with --batch N or --input NAME=SHAPE.")
    return profile


def rebuild(
    folder: Path,
    settings: Settings,
    profiles: list[Profile],
    timing_cache: Path | None,
    repository: Path | None,
    force: bool,
    progress: Progress,
) -> Report:
    """Return the bundle's report, with the new build stage. On a failure the bundle stays as it was."""
    with os_errors_explained(folder), contextlib.closing(Bundle(folder, [])) as bundle:
        manifest = read_manifest(folder)
        if files.ONNX not in manifest.files:
            raise InputError(f"'{folder}' holds no {files.ONNX}.", "Convert again without --until freeze or rewrite.")
        check_precision(settings, manifest.precision)
        asked = profiles
        if settings.dla is not None:
            profiles = [_for_a_dla(manifest, profile) for profile in asked]
        if repository:
            triton.model_folder(repository, folder)  # refuses now, and not after the build
        progress("checking the bundle")
        check_files(folder, manifest, set(manifest.files) - {files.ENGINE, *files.EDITABLE})
        bundle.open([files.ENGINE], is_update=True)
        target = TARGETS[manifest.target]
        report = read_report(folder / files.REPORT, str(folder))
        report.inputs, report.outputs = manifest.inputs, manifest.outputs
        installed = builder_of_bundle(target, settings)
        onnx, engine = folder / files.ONNX, bundle.path(files.ENGINE)
        job = for_this_gpu(Job(installed.library, onnx, engine, manifest, settings, profiles, timing_cache))
        is_intact = has_hash(folder / files.ENGINE, manifest.files.get(files.ENGINE))
        if is_intact and manifest.built == describe_build(job, installed.version) and not force:
            report.stage("build").notice("The engine is up to date, so nothing was built. --force builds it again.")
            report.files = []
        else:
            stage = Stage("build", "failed")  # until it is settled
            report.stages[-1] = stage
            if profiles != asked:
                stage.notice(FIXED_FOR_A_DLA)
            if len(profiles) < len(manifest.profiles):
                stage.notice(f"Those shapes leave {len(profiles)} of the bundle's {len(manifest.profiles)} profiles.")
            if moved := unvalidated_batches(manifest.profiles, profiles):
                stage.notice(f"The engine takes other batches, and {moved}. To check those, convert with that --batch.")
            if not installed.builds(target):
                stage.notice(
                    f"The bundle is for {target.title}. This engine is for {installed.title} on this machine only."
                )
            try:
                _build_and_store(job, bundle, report, progress)
            except NodeError:
                if manifest.unbuildable:  # it was tried all the same, since a plugin or another TensorRT may serve
                    raise _known_to_fail(manifest, installed.title) from None
                raise
        if repository:
            triton.write_model(repository, folder, folder / files.ENGINE, manifest, report.stage("build"))
    return report


def _known_to_fail(manifest: Manifest, title: str) -> ConversionError:
    cause = "\n  ".join([f"{title} can't build this {files.ONNX}, as its conversion said:", *manifest.unbuildable])
    return ConversionError(cause, "Convert the model again with that remedy, or for another --target.")


def _build_and_store(job: Job, bundle: Bundle, report: Report, progress: Progress) -> None:
    stage = report.stage("build")
    start = time.monotonic()
    build(job, stage, progress)
    bundle.path(files.MANIFEST).write_text(job.manifest.to_json())
    # The new engine is checked where it lies, beside links to the stored arrays.
    with bundle.borrowing({files.GOLDEN, files.CONSTANTS} & set(job.manifest.files)):
        check_engine(bundle.scratch, job.manifest, stage, progress)
    stage.settle(time.monotonic() - start)
    bundle.write_report(report, dict.fromkeys([files.MANIFEST, *job.manifest.files]))
    written = bundle.new_files()
    bundle.commit()
    report.files = written
