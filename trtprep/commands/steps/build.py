"""The build stage, as `convert` and `build` share it."""

from __future__ import annotations

import dataclasses
from pathlib import Path

from trtprep.bundle.files import ENGINE, GOLDEN
from trtprep.bundle.folder import sha256
from trtprep.bundle.manifest import Built, Manifest
from trtprep.commands.verify import refuse_failed, verify_engine
from trtprep.engine import rtx_gpus
from trtprep.engine.builder import Job, build_engine
from trtprep.engine.cuda import find_gpu, gpu_name
from trtprep.engine.machine import CLASSIC_LIBRARY, RTX_LIBRARY, Installed, ask_version
from trtprep.errors import InputError
from trtprep.options.build_settings import Settings
from trtprep.report.model import Check, Stage
from trtprep.report.progress import Progress
from trtprep.targets.table import Target


def check_for_target(settings: Settings, target: Target, library: str | None) -> None:
    """Refuse settings that the target lacks. If classic TensorRT builds here, it counts the DLA cores itself."""
    if settings.dla is not None and not target.has_dla and library != CLASSIC_LIBRARY:
        raise InputError(f"--dla: {target.title} has no DLA.", "Drop --dla, or name a Xavier's or an Orin's --target.")
    if settings.compute_capabilities and target.version:
        raise InputError(f"--compute-capability is for TensorRT-RTX, not {target.title}.", "Drop it.")


def check_precision(settings: Settings, precision: str) -> None:
    if settings.dla is not None and precision == "fp32":
        raise InputError("a DLA computes in FP16 or INT8, and this is FP32.", "Convert with --precision fp16.")


def for_this_gpu(job: Job) -> Job:
    """Return the job with settings whose engine runs on this machine's GPU. Refuse a GPU that TensorRT-RTX lacks."""
    if job.library != RTX_LIBRARY or job.settings.compute_capabilities:
        return job  # classic TensorRT always builds for the GPU that it finds
    gpu = find_gpu()
    if gpu is None:
        return job
    settings = rtx_gpus.settings_for(gpu, job.settings, ask_version(RTX_LIBRARY).capabilities)
    return dataclasses.replace(job, settings=settings)


def describe_build(job: Job, version: str) -> Built:
    """Return the manifest's record of this build. While that stays the same, the engine is up to date."""
    plugins = list(map(Path, job.settings.plugins))
    if missing := [path for path in plugins if not path.is_file()]:
        raise InputError(f"--plugin: there is no file '{missing[0]}'.", "Give the path of a shared library.")
    return Built(job.library, version, gpu_name(), job.settings, job.profiles, list(map(sha256, plugins)))


def build(job: Job, stage: Stage, progress: Progress) -> None:
    """Write the engine, and note in the job's manifest what built it."""
    job = for_this_gpu(job)
    built = describe_build(job, version="")  # before the build, since it refuses a missing plugin
    progress("building the engine")
    built.version = build_engine(job, stage, lambda text: progress(f"building the engine: {text}"))
    manifest = job.manifest
    manifest.built = built
    manifest.files[ENGINE] = sha256(job.engine)
    manifest.versions["tensorrt"] = built.version
    stage.summary = f"{Installed(job.library, built.version).title}, {job.engine.stat().st_size / 1e6:.1f} MB"
    if len(job.profiles) > 1:
        stage.summary += f", {len(job.profiles)} profiles"
    for tensor in (*manifest.inputs, *manifest.outputs):
        if tensor.dtype == "float64":
            stage.notice(f"TensorRT has no float64: in the engine, '{tensor.name}' has 32 bits.")


def check_engine(folder: Path, manifest: Manifest, stage: Stage, progress: Progress) -> None:
    """Compare the engine's outputs with the golden ones, if it can run here. `folder` must be a complete bundle."""
    assert manifest.built
    gpu, named = find_gpu(), manifest.built.settings.compute_capabilities
    is_for_this_gpu = gpu is not None and (not named or gpu.capability in named)
    if not is_for_this_gpu or GOLDEN not in manifest.files:
        stage.checks.append(Check("engine", "output", "unverified", "built but not run"))
        return
    progress("running the engine")
    try:
        stage.checks += verify_engine(folder)
    except InputError as error:  # the profile was narrowed past the golden inputs
        stage.checks.append(Check("engine", "output", "unverified", f"built but not run: {error.cause.rstrip('.')}"))
        return
    stage.reference = "the source's outputs in golden.npz"
    refuse_failed(stage.checks)
