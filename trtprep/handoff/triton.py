"""Write a bundle's engine into a Triton model repository."""

from __future__ import annotations

import shutil
import tempfile
from pathlib import Path

from trtprep.bundle.files import ENGINE
from trtprep.bundle.manifest import Manifest
from trtprep.engine.machine import RTX_LIBRARY
from trtprep.errors import InputError, listing
from trtprep.handoff.trtexec import engine_dtype, profiles_of_script
from trtprep.options.profile import Profile
from trtprep.options.shapes import Range
from trtprep.report.model import Stage, Tensor

_HEADER = "# Written by trtprep, which replaces this model while this line is here.\n"
_TYPES = {"float32": "FP32", "float16": "FP16"}


def model_folder(repository: Path, bundle: Path) -> Path:
    """Return where the model goes. Refuse if someone else's is there."""
    folder = repository / bundle.resolve().name
    if not folder.name.isprintable():
        raise InputError(
            f"--triton: the model gets the bundle's name, and '{folder.name}' is not printable UTF-8.",
            "Choose another with -o.",
        )
    config = folder / "config.pbtxt"
    is_ours = config.is_file() and config.read_bytes().startswith(_HEADER.encode())
    if folder.resolve() == bundle.resolve() or (folder.exists() and not is_ours) or repository.is_file():
        raise InputError(
            f"--triton: '{folder}' is in the way, and trtprep did not write it.", "Choose another repository."
        )
    return folder


def write_model(repository: Path, bundle: Path, engine: Path, manifest: Manifest, stage: Stage) -> None:
    """Write config.pbtxt and copy the engine. There is no engine yet if it is to be built on another machine."""
    folder = model_folder(repository, bundle)
    text = configuration(folder.name, manifest)  # first, since it may refuse
    plan = folder / "1" / "model.plan"
    repository.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=repository, prefix=".trtprep-") as scratch:
        config, copy = Path(scratch, "config.pbtxt"), Path(scratch, "model.plan")
        config.write_text(text, "utf-8")
        if engine.exists():
            shutil.copyfile(engine, copy)
        plan.parent.mkdir(parents=True, exist_ok=True)
        plan.unlink(missing_ok=True)  # never an old engine beside a new configuration
        config.replace(folder / config.name)
        if engine.exists():
            copy.replace(plan)
    left_to_do = "" if plan.exists() else f" Copy the built {ENGINE} to '{plan}'."
    stage.notice(f"The Triton model is in '{folder}'.{left_to_do}")
    if manifest.built and manifest.built.library == RTX_LIBRARY:
        stage.notice(
            "Triton's TensorRT backend can't load a TensorRT-RTX engine: build with the server's own TensorRT."
        )
    if stored := [tensor.name for tensor in manifest.inputs if tensor.stored]:
        stage.notice(f"Triton's clients must feed {listing(stored)} from constants.npz.")


def configuration(name: str, manifest: Manifest) -> str:
    """Return the text of config.pbtxt."""
    profiles = manifest.built.profiles if manifest.built else profiles_of_script(manifest)
    most = _most_rows(manifest, profiles)
    is_batched = most > 0
    if not is_batched:
        _refuse_scalars(manifest)
    lines = [f"name: {_quoted(name)}", 'platform: "tensorrt_plan"', f"max_batch_size: {most}"]
    for role, tensors in (("input", manifest.inputs), ("output", manifest.outputs)):
        lines += [f"{role} {{ {_fields(tensor, is_batched)} }}" for tensor in tensors]
    if len(profiles) > 1:  # without this, Triton uses only the first
        numbers = ", ".join(f'"{number}"' for number in range(len(profiles)))
        lines.append(f"instance_group {{ profile: [{numbers}] }}")
    return _HEADER + "\n".join(lines) + "\n"


def _most_rows(manifest: Manifest, profiles: list[Profile]) -> int:
    """Return max_batch_size, or 0 if Triton must not batch.

    Its scheduler joins requests along axis 0 into any batch from 1 up, whatever their other sizes are.
    """
    if not manifest.is_batched or not _is_batch_only_first(manifest):
        return 0
    most = max(_batches(profile).max for profile in profiles)
    for profile in profiles:
        reached = 0  # every batch up to this is served, with this profile's other sizes
        for batches in sorted(_batches(each) for each in profiles if _takes_rows_of(each, profile)):
            if batches.min <= reached + 1:
                reached = max(reached, batches.max)
        if reached < most:
            return 0
    return most


def _is_batch_only_first(manifest: Manifest) -> bool:
    """Are the first axes tied to nothing but each other?"""
    axes = manifest.ties.axes
    first = {total for axis, total in axes.items() if axis.position == 0}
    elsewhere = {name for axis, total in axes.items() if axis.position > 0 for name in total.names}
    return len(first) <= 1 and all(elsewhere.isdisjoint(total.names) for total in first)


def _batches(profile: Profile) -> Range:
    """Return the batch sizes that all the inputs take."""
    least = max(batch.min for batch in profile.batches)
    return Range(least, least, min(batch.max for batch in profile.batches))


def _takes_rows_of(outer: Profile, inner: Profile) -> bool:
    """Does `outer` hold all of `inner`'s sizes, leaving the batch aside?"""
    pairs = [pair for name, ranges in inner.ranges.items() for pair in zip(outer.ranges[name][1:], ranges[1:])]
    return all(wide.min <= narrow.min and narrow.max <= wide.max for wide, narrow in pairs)


def _refuse_scalars(manifest: Manifest) -> None:
    """Without batching, Triton has no way to describe a tensor that has no axis.

    Its core rejects empty `dims`, and then an empty `reshape` too (ValidateIOShape in model_config_utils.cc).
    Its TensorRT backend rejects `dims: [1]`, which is not the engine's rank (CompareDimsSupported).
    """
    if scalars := [tensor.name for tensor in (*manifest.inputs, *manifest.outputs) if not tensor.shape]:
        raise InputError(
            f"--triton: Triton can't serve an input or output that has no axis, such as {listing(scalars)}.",
            "Give it the shape [1] in the model, as tf.reshape(x, [1]) does, or drop --triton.",
        )


def _fields(tensor: Tensor, is_batched: bool) -> str:
    dtype = engine_dtype(tensor.dtype)
    sizes = tensor.shape or []
    if is_batched:  # Triton adds the batch axis itself
        sizes = sizes[1:]
    dims = f"dims: {sizes}" if sizes else "dims: [1] reshape { shape: [] }"
    return f"name: {_quoted(tensor.name)} data_type: TYPE_{_TYPES.get(dtype, dtype.upper())} {dims}"


def _quoted(text: str) -> str:
    """Return a string in protobuf's text format, with octal escapes for all but plain ASCII."""
    escaped = ""
    for byte in text.encode():
        is_plain = ord(" ") <= byte <= ord("~") and byte not in b'"\\'
        escaped += chr(byte) if is_plain else f"\\{byte:03o}"
    return f'"{escaped}"'
