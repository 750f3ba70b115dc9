"""Add build.sh and run.py to a new bundle, with the files by which they run and check the engine."""

from __future__ import annotations

from importlib import resources

from trtprep.bundle.arrays import read_golden
from trtprep.bundle.files import CHECKER, GOLDEN_TEXT, INPUTS, ONNX, ONNX_DATA, SCRIPT
from trtprep.bundle.folder import Bundle
from trtprep.bundle.manifest import Manifest
from trtprep.errors import listing
from trtprep.handoff import trtexec
from trtprep.handoff.golden_text import write_golden_text
from trtprep.handoff.runner import add_runner
from trtprep.report.model import Stage
from trtprep.targets.table import RTX

_READ_BY_SCRIPT = (ONNX, ONNX_DATA, INPUTS, GOLDEN_TEXT, CHECKER)
_CHECKER_PARTS = ("compare.awk", "read.awk", "detections.awk")


def add_script(bundle: Bundle, manifest: Manifest, stage: Stage) -> None:
    samples = read_golden(bundle.scratch, manifest)
    add_runner(bundle, manifest, samples, stage)
    if samples:
        trtexec.write_inputs(manifest, samples, bundle.path(INPUTS))
    if manifest.target != RTX.name:  # whose script leaves the work to `trtprep build`
        if notice := trtexec.one_profile_notice(manifest):
            stage.notice(notice)
        if names := trtexec.unwritable_names(manifest):
            stage.notice(f"trtexec can't take the name {listing(names)}, so use `trtprep build`.")
        elif samples:
            write_golden_text(manifest, samples, bundle.path(GOLDEN_TEXT))
            bundle.path(CHECKER).write_text(checker(), "utf-8", newline="\n")
    bundle.write_manifest(manifest)  # the script holds those files' hashes
    hashes = {name: digest for name, digest in manifest.files.items() if name in _READ_BY_SCRIPT}
    # The device's shell can't read Windows's line endings.
    bundle.path(SCRIPT).write_text(trtexec.script(manifest, samples, hashes), "utf-8", newline="\n")
    bundle.path(SCRIPT).chmod(0o755)
    bundle.write_manifest(manifest)


def checker() -> str:
    """Return the text of check.awk, which compares trtexec's outputs with golden.txt."""
    folder = resources.files("trtprep.handoff") / "device"
    return "\n".join((folder / name).read_text("utf-8") for name in _CHECKER_PARTS)
