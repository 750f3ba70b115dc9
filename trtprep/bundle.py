"""The output folder. Files are made aside and moved in together, and only our own are ever replaced."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

from trtprep.errors import InputError, listing

FORMAT = 1
MANIFEST, REPORT, FAILED_REPORT = "manifest.json", "report.json", "report.failed.json"
GRAPH, ONNX, ONNX_DATA, ENGINE = "model.pb", "model.onnx", "model.onnx.data", "model.engine"
GOLDEN, CONSTANTS = "golden.npz", "constants.npz"
# Files move in in this order and out in the reverse. So even if the process is killed half way,
# the manifest covers every file that is there, and an engine only ever lies beside its own model.
_FILES = (MANIFEST, GRAPH, ONNX_DATA, ONNX, CONSTANTS, GOLDEN, REPORT, FAILED_REPORT, ENGINE)
_SCRATCH = ".trtprep-scratch"


def sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


class Bundle:
    """Holds the folder's lock from `open` to `close`. New files are written to `path(name)`."""

    def __init__(self, folder: Path, sources: Collection[Path]) -> None:
        self.folder = folder
        self.sources = sources  # the files that this run reads
        self._scratch = folder / _SCRATCH
        self._made: list[Path] = []
        self._lock: int | None = None

    def open(self, will_write: Collection[str]) -> None:
        try:
            self._made = [folder for folder in (self.folder, *self.folder.parents) if not folder.exists()]
            self.folder.mkdir(parents=True, exist_ok=True)
            lock = os.open(self.folder, os.O_RDONLY)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(lock)
                raise InputError(
                    f"another run is writing to '{self.folder}'.", "Wait for it, or use another -o."
                ) from None
            self._lock = lock
            self._replaceable(will_write)
            shutil.rmtree(self._scratch, ignore_errors=True)  # left by a run that was killed
            (self._scratch / "old").mkdir(parents=True)
        except OSError as error:
            reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            raise InputError(
                f"can't write to the folder '{self.folder}': {reason}.", "Choose another with -o."
            ) from None

    def path(self, name: str) -> Path:
        return self._scratch / name

    def new_files(self) -> list[str]:
        return [name for name in _FILES if self.path(name).exists()]

    def write_manifest(self, description: dict[str, Any]) -> None:
        hashes = {name: sha256(self.path(name)) for name in self.new_files()}
        self.path(MANIFEST).write_text(json.dumps({"format": FORMAT, **description, "files": hashes}, indent=1) + "\n")

    def commit(self) -> None:
        """Put the new files in place of the old ones. If that fails, the old ones come back."""
        new = self.new_files()
        moves = [(self.folder / name, self._scratch / "old" / name) for name in reversed(self._replaceable(new))]
        moves += [(self.path(name), self.folder / name) for name in new]
        started = 0
        try:
            for start, end in moves:
                started += 1
                start.rename(end)
        except BaseException:
            for start, end in reversed(moves[:started]):
                if end.exists() and not start.exists():
                    end.rename(start)
            raise

    def keep_failure(self, report: str) -> Path | None:
        """Store a failed run's report, beside an earlier bundle and not in it. Return where."""
        name = FAILED_REPORT if (self.folder / MANIFEST).exists() else REPORT
        if os.path.lexists(self.folder / name) and not self._our_json(name):
            return None
        try:
            self.path(name).write_text(report)
            return self.path(name).replace(self.folder / name)
        except OSError:
            return None  # the failure itself matters more

    def close(self) -> None:
        if self._lock is None:
            return
        shutil.rmtree(self._scratch, ignore_errors=True)
        for folder in self._made:
            with contextlib.suppress(OSError):
                folder.rmdir()  # only if empty
        os.close(self._lock)
        self._lock = None

    def _our_json(self, name: str) -> dict[str, Any]:
        try:
            content = json.loads((self.folder / name).read_bytes())
        except (OSError, ValueError):
            return {}
        return content if isinstance(content, dict) and {"trtprep", "format"} <= set(content) else {}

    def _replaceable(self, will_write: Collection[str]) -> list[str]:
        """Return our files in the folder. Refuse if someone else's is in the way."""
        manifest = self._our_json(MANIFEST)
        if manifest.get("format", FORMAT) != FORMAT:
            raise InputError(f"'{self.folder}' holds a bundle from a newer trtprep.", "Upgrade, or choose another -o.")
        hashes = manifest.get("files", {})
        # An engine, or stored inputs, beside a new model would be taken to belong to it.
        misleading = [ENGINE, CONSTANTS, ONNX_DATA] if ONNX in will_write else []
        ours, in_the_way = [], []
        for name in _FILES:
            path = self.folder / name
            if not os.path.lexists(path):
                continue
            is_plain = path.is_file() and not path.is_symlink() and not any(map(path.samefile, self.sources))
            if is_plain and (
                self._our_json(name) if name.endswith(".json") else name in hashes and sha256(path) == hashes[name]
            ):
                ours.append(name)
            elif name in will_write or name in misleading or name in hashes:
                in_the_way.append(name)
        if in_the_way:
            raise InputError(
                f"'{self.folder}' already holds {listing(in_the_way)}, which trtprep did not write as it is now, "
                "or which this run reads.",
                "Move it away, or choose another folder with -o.",
            )
        return ours
