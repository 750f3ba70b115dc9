"""Inspect a bundle. This needs no TensorFlow."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from trtprep.bundle import files
from trtprep.bundle.folder import has_hash, our_json
from trtprep.bundle.manifest import Manifest, read_manifest
from trtprep.options.arguments import shell_text
from trtprep.report.model import Report, read_report

FileState = Literal["intact", "changed", "missing"]


@dataclass
class StoredBundle:
    manifest: Manifest | None  # a run that failed leaves only its report
    report: Report
    files: dict[str, FileState]
    command: str | None  # what to run next


def is_bundle(folder: Path) -> bool:
    """Does it hold a manifest or a report of trtprep's? Other tools write files of these names too."""
    return any(our_json(folder / name) for name in (files.MANIFEST, files.REPORT))


def inspect_bundle(folder: Path) -> StoredBundle:
    report = read_report(folder / files.REPORT, str(folder))
    if report.error and not (folder / files.MANIFEST).exists():
        return StoredBundle(None, report, {}, report.command)
    manifest = read_manifest(folder)
    report.inputs, report.outputs = manifest.inputs, manifest.outputs
    states = {name: _state(folder / name, digest) for name, digest in manifest.files.items()}
    verb = _next_verb(states)
    command = shell_text(["trtprep", verb, str(folder)]) if verb else None
    return StoredBundle(manifest, report, states, command)


def _state(path: Path, digest: str) -> FileState:
    if has_hash(path, digest):
        return "intact"
    return "changed" if path.exists() else "missing"


def _next_verb(states: dict[str, FileState]) -> str | None:
    """Return the subcommand that takes the bundle further, if one does."""
    is_damaged = any(state != "intact" for name, state in states.items() if name not in (files.ENGINE, *files.EDITABLE))
    if is_damaged or files.ONNX not in states:
        return None
    if states.get(files.ENGINE) != "intact":
        return "build"
    return "verify" if files.GOLDEN in states else "bench"
