"""Run a bundle's build.sh, or its check.awk alone, with the few programs that a device has."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from trtprep.bundle import arrays
from trtprep.bundle.folder import sha256
from trtprep.bundle.manifest import Manifest
from trtprep.commands.verify import verify_outputs
from trtprep.engine import standalone
from trtprep.errors import InputError
from trtprep.handoff.build_script import checker
from trtprep.handoff.golden_text import write_golden_text
from trtprep.handoff.runner import write_tolerances
from trtprep.report.model import Tensor

from tests.support import TESTS

COREUTILS = ["head", "mktemp", "mv", "od", "rm", "sha256sum", "tail", "tr"]
# Each system's shell and awk. BusyBox also stands in for all of coreutils.
SYSTEMS = {"mawk": ("dash", "mawk"), "gawk": ("dash", "gawk"), "busybox": ("busybox", "busybox")}


def programs_of(system, parent):
    """Return a folder for PATH that holds this system's programs and no others."""
    folder = parent / f"bin-{system}"
    shell, awk = SYSTEMS[system]
    programs = {"sh": shell, "awk": awk} | {name: "busybox" if system == "busybox" else name for name in COREUTILS}
    if missing := {program for program in programs.values() if not shutil.which(program)}:
        pytest.skip(f"this needs {missing}")
    if not folder.exists():
        folder.mkdir()
        for name, program in programs.items():
            (folder / name).symlink_to(shutil.which(program))
    return folder


def write_program(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


STAND_IN = f'"{sys.executable}" "{TESTS}/doubles/trtexec.py" "$@"'


def build_sh(folder, version, *arguments, system="mawk", **variables):
    """Run it from elsewhere, with the stand-in for that version of trtexec."""
    write_program(folder.parent / "trtexec", f"exec {STAND_IN}")
    programs = programs_of(system, folder.parent)
    environment = {"PATH": programs, "TRTEXEC": "./trtexec", "VERSION": version, **variables}
    command = [programs / "sh", folder / "build.sh", *arguments]
    return subprocess.run(command, cwd=folder.parent, env=environment, capture_output=True, text=True)


class Golden:
    """A bundle that holds only these golden outputs, so that each checker can judge any answers with no model."""

    def __init__(self, parent, expected, precision="fp32", shapes=None, **fields):
        self.folder = Path(tempfile.mkdtemp(dir=parent))
        shapes = {name: list(array.shape) for name, array in expected.items()} | (shapes or {})
        outputs = [Tensor(name, array.dtype.name, shapes[name]) for name, array in expected.items()]
        manifest = Manifest("trt10", precision, [], outputs, {}, **fields)
        np.savez(self.folder / "golden.npz", **{f"out/{name}": array for name, array in expected.items()})
        manifest.files = {"golden.npz": sha256(self.folder / "golden.npz")}
        (self.folder / "manifest.json").write_text(manifest.to_json())
        write_golden_text(manifest, [arrays.Golden(0, {}, expected)], self.folder / "golden.txt")
        (self.folder / "check.awk").write_text(checker())
        write_tolerances(manifest, [arrays.Golden(0, {}, expected)], self.folder / "tolerances.npz")
        self.expected, self.manifest = expected, manifest

    def by_runner(self, outputs):
        """Return the worst status that run.py gives these arrays."""
        with np.load(self.folder / "tolerances.npz") as file:
            verdicts = standalone.compare(outputs, self.expected, standalone.under("0/", dict(file)))
        return worst_of(status for status, _ in verdicts.values())

    def by_awk(self, content, system, version=(10, 3)):
        """Return the worst status that check.awk gives this outputs.json, and what it printed."""
        (self.folder / "outputs.json").write_bytes(content)
        programs = programs_of(system, self.folder.parent)
        variables = ["GOLDEN=golden.txt", "OUTPUTS=outputs.json", f"VERSION={100 * version[0] + version[1]}"]
        command = [programs / "awk", *(word for each in variables for word in ("-v", each)), "-f", "check.awk"]
        environment = {"PATH": programs, "LC_ALL": "C"}
        done = subprocess.run(command, cwd=self.folder, env=environment, capture_output=True, text=True)
        statuses = [line[:11].strip().replace("not checked", "unverified") for line in done.stdout.splitlines()]
        assert (done.stderr, done.returncode) == ("", int("failed" in statuses))
        return worst_of(statuses), done.stdout

    def by_verify(self, content):
        """Return the worst status that `verify --outputs` gives it. A refusal counts as a failure."""
        (self.folder / "outputs.json").write_bytes(content)
        try:
            return worst_of(check.status for check in verify_outputs(self.folder, self.folder / "outputs.json"))
        except InputError:
            return "failed"

    def verdict(self, content, system, version=(10, 3)):
        """Return the status that both give."""
        status, printed = self.by_awk(content, system, version)
        assert status == self.by_verify(content), printed
        return status


def worst_of(statuses):
    return max(statuses, key=["passed", "unverified", "failed"].index)
