"""Write build.sh, which builds and runs a bundle with trtexec alone. device/build.sh.jinja is its text."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trtprep.bundle.arrays import Golden
from trtprep.bundle.files import CHECKER, ENGINE, OUTPUTS, SCRIPT
from trtprep.bundle.manifest import Manifest
from trtprep.errors import listing
from trtprep.handoff.versions import other_targets, versions_for
from trtprep.options.profile import CORNERS, Profile
from trtprep.targets.table import RTX, TARGETS, Target

_FIRST_WITH_BINDINGS = (8, 5)  # that `trtprep build` can use


class _Piece(NamedTuple):
    """Where one input lies in inputs.bin."""

    offset: int
    size: int


class _Run(NamedTuple):
    """One run of trtexec, on one golden sample."""

    profile: int
    pieces: list[_Piece]
    flags: list[str]
    input_files: str  # the value of --loadInputs, as the shell reads it


def profiles_of_script(manifest: Manifest) -> list[Profile]:
    """Return the profiles that the target's trtexec builds."""
    return manifest.profiles if TARGETS[manifest.target].takes_several_profiles else [manifest.profile]


def one_profile_notice(manifest: Manifest) -> str | None:
    """Return what to tell the user if trtexec can't build all of the bundle's profiles."""
    count, target = len(manifest.profiles), TARGETS[manifest.target]
    if len(profiles_of_script(manifest)) == count:
        return None
    instead = "" if target.version and target.version < _FIRST_WITH_BINDINGS else " `trtprep build` builds them all."
    return (
        f"With the {target.trtexec} of {target.title}, {SCRIPT} builds only one profile, "
        f"which covers the bundle's {count} and is tuned for one shape.{instead}"
    )


def unwritable_names(manifest: Manifest) -> list[str]:
    """Return the inputs that trtexec can't be told about: it has no way to escape a comma or a quote in a name."""
    return [tensor.name for tensor in manifest.inputs if "," in tensor.name or "'" in tensor.name]


def engine_dtype(dtype: str) -> str:
    """Return the type that an input or output has in the engine. TensorRT has no float64."""
    return "float32" if dtype == "float64" else dtype


def write_inputs(manifest: Manifest, samples: Sequence[Golden], path: Path) -> None:
    """Write all the samples' feeds one after another, as the engine takes them. The script cuts them apart."""
    with path.open("wb") as file:
        for sample in samples:
            for tensor in manifest.inputs:
                file.write(sample.feeds[tensor.name].astype(engine_dtype(tensor.dtype)).tobytes())


def script(manifest: Manifest, samples: Sequence[Golden], hashes: Mapping[str, str]) -> str:
    """Return the text of build.sh. `hashes` are those of the files that it reads.

    It builds the engine, runs it on the samples if trtexec can take them, and checks it if it has check.awk.
    """
    target = TARGETS[manifest.target]
    unwritable = unwritable_names(manifest)
    can_run = bool(samples) and not unwritable
    refusal = None
    if any(name in manifest.profile.ranges for name in unwritable):  # even the build's flags would have to name it
        refusal = f"trtexec can't take the name {listing(unwritable)}. Use `trtprep build`, or rename the input."
    why_unchecked = None
    if not samples:
        why_unchecked = "the bundle has no golden inputs"
    elif unwritable:
        why_unchecked = f"trtexec can't take the name {listing(unwritable)}, so use `trtprep verify`"
    elif CHECKER not in hashes:
        why_unchecked = f"run `trtprep verify DIR --outputs {OUTPUTS}` on any machine"
    return _rendered(
        target=target,
        versions=versions_for(target) if target.version else None,
        other_targets=other_targets(target),
        refusal=refusal,
        hashes=hashes,
        build_flags=["--onnx=model.onnx", *_build_flags(manifest, target)],
        one_profile_notice=one_profile_notice(manifest),
        runs=_runs(manifest, samples, target) if can_run else [],
        profiles_not_run=sorted(set(range(len(manifest.profiles))) - {sample.profile for sample in samples}),
        why_unchecked=why_unchecked,
        results=[ENGINE, OUTPUTS] if can_run else [ENGINE],
    )


def _rendered(**values: object) -> str:
    import jinja2  # slow to load, and most commands write no script

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("trtprep.handoff", "device"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["quote"] = shlex.quote
    return environment.get_template("build.sh.jinja").render(values)


def _name(name: str) -> str:
    """In a list of shapes, trtexec's help asks for single quotes round a name with a colon."""
    return f"'{name}'" if ":" in name else name


def _shape_flags(flag: str, shapes: Mapping[str, Sequence[int]]) -> list[str]:
    entries = [f"{_name(name)}:{'x'.join(map(str, shape))}" for name, shape in shapes.items()]
    return [f"{flag}={','.join(entries)}"] if entries else []


def _device_flags(manifest: Manifest, target: Target) -> list[str]:
    """Return the flags that both building and running need."""
    settings = manifest.settings
    dla = [] if settings.dla is None else [f"--useDLACore={settings.dla}"]
    return [*dla, *(f"{target.plugin_flag}={path}" for path in settings.plugins)]


def _build_flags(manifest: Manifest, target: Target) -> list[str]:
    settings = manifest.settings
    flags = [target.build_only_flag, *_device_flags(manifest, target)]
    profiles = profiles_of_script(manifest)
    for number, profile in enumerate(profiles):
        if len(profiles) > 1:
            flags.append(f"--profile={number}")  # its shapes must follow it directly
        for corner in CORNERS:
            flags += _shape_flags(f"--{corner}Shapes", profile.shapes(corner))
    if workspace := settings.workspace or target.default_workspace:
        flags.append(target.workspace_flag.format(workspace))
    if target is RTX:
        if capabilities := ",".join(each.removeprefix("SM") for each in settings.compute_capabilities):
            flags.append(f"--computeCapabilities={capabilities}")
        return flags
    # TF32 keeps 10 bits of each factor, which would change the answers.
    flags += ["--noTF32", "--timingCacheFile=timing.cache"]
    if settings.dla is not None:
        flags.append("--allowGPUFallback")
    return flags + _precision_flags(manifest, target)


def _precision_flags(manifest: Manifest, target: Target) -> list[str]:
    if not target.has_precision_flags:
        return []
    if target.is_strongly_typed and manifest.settings.dla is None:
        return ["--stronglyTyped"]
    flags = []
    if manifest.precision == "int8":
        flags.append("--int8")
    if manifest.precision == "fp16" or manifest.is_half or manifest.allows_fp16:
        flags.append("--fp16")
    if manifest.fp32_nodes and target.pins_layers:
        pins = ",".join(f"{name}:fp32" for name in manifest.fp32_nodes)
        flags += ["--precisionConstraints=obey", f"--layerPrecisions={pins}", f"--layerOutputTypes={pins}"]
    return flags


def _runs(manifest: Manifest, samples: Sequence[Golden], target: Target) -> list[_Run]:
    runs = []
    offset = 0
    for sample in samples:
        pieces = {}
        for tensor in manifest.inputs:
            size = sample.feeds[tensor.name].size * np.dtype(engine_dtype(tensor.dtype)).itemsize
            # trtexec gives an empty input a buffer of one byte, and would refuse an empty file as too short for that.
            if size:
                pieces[tensor.name] = _Piece(offset, size)
            offset += size
        flags = _run_flags(manifest, sample, target)
        runs.append(_Run(sample.profile, list(pieces.values()), flags, _input_files(pieces)))
    return runs


def _input_files(names: Iterable[str]) -> str:
    """No name gets trtexec's quotes: 8.2 would keep them, and every version ends a bare name at the last colon."""
    quoted = [shlex.quote(f"{name}:") for name in names]
    return ",".join(f'{name}"$scratch/{number}.bin"' for number, name in enumerate(quoted))


def _run_flags(manifest: Manifest, sample: Golden, target: Target) -> list[str]:
    """Return the flags that run the engine once on the sample."""
    flags = _device_flags(manifest, target)
    if len(profiles_of_script(manifest)) > 1:
        flags.append(f"--useProfile={sample.profile}")
    flags += _shape_flags("--shapes", {name: sample.shapes[name] for name in manifest.profile.ranges})
    return [*flags, "--warmUp=0", "--duration=0", "--iterations=1"]
