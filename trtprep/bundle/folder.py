"""The output folder. Files are made aside and moved in together, and only our own are ever replaced."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from trtprep.bundle import files
from trtprep.bundle.manifest import FORMAT, Manifest
from trtprep.errors import ConversionError, InputError, listing
from trtprep.interrupts import raise_if_interrupted
from trtprep.report.html import PAGE_MARK, page
from trtprep.report.model import Report

_SCRATCH = ".trtprep-scratch"
_LOCK = ".trtprep-lock"
# A hash is remembered from this size up. A smaller file could change within one tick of its clock.
_LEAST_BYTES_REMEMBERED = 2**24
_BLOCK_BYTES = 2**20
_PAGE_HEAD_BYTES = 1024  # our pages have their mark within these


class _FileState(NamedTuple):
    """A file as it is now. Writing or replacing it gives another state."""

    path: Path
    inode: int
    size: int
    changed_at: int


def sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()


def has_hash(path: Path, digest: str | None) -> bool:
    return digest is not None and path.is_file() and sha256(path) == digest


def our_json(path: Path) -> dict[str, Any]:
    """Return the content of a manifest or report that trtprep wrote, or an empty dict for any other file."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) and {"trtprep", "format"} <= set(content) else {}


def check_files(folder: Path, manifest: Manifest, names: Collection[str]) -> None:
    """Refuse the bundle unless each of these files has the hash that the manifest lists."""
    if bad := [name for name in files.ALL if name in names and not has_hash(folder / name, manifest.files[name])]:
        raise InputError(
            f"the bundle's {listing(bad)} is missing, or is not the file that was converted and checked.",
            "Copy the whole bundle again.",
        )


@contextlib.contextmanager
def os_errors_explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        where = Path(error.filename).name if error.filename else folder
        raise ConversionError(
            f"can't write or read '{where}': {error.strerror or error}.", "Check the disk's free space and permissions."
        ) from error


class Bundle:
    """Holds the folder's lock from `open` to `close`. New files are written to `path(name)`."""

    def __init__(self, folder: Path, sources: Collection[Path]) -> None:
        self.folder = folder
        self.sources = sources  # the files that this run reads
        self.scratch = folder / _SCRATCH
        self.failure_files: list[str] = []
        self._hashes: dict[_FileState, str] = {}
        self._made_folders: list[Path] = []
        self._lock = filelock.FileLock(folder / _LOCK, blocking=False, thread_local=False)
        self._replaces: tuple[str, ...] = files.ALL

    def open(self, will_write: Collection[str], is_update: bool = False) -> None:
        """Make and lock the folder, and refuse if a file of someone else's is in the way of `will_write`.

        An update replaces only the files of a build, and keeps the model.
        """
        self._replaces = files.OF_A_BUILD if is_update else files.ALL
        try:
            self._made_folders = [folder for folder in (self.folder, *self.folder.parents) if not folder.exists()]
            self.folder.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
            self._replaceable(will_write)
            shutil.rmtree(self.scratch, ignore_errors=True)  # left by a run that was killed
            (self.scratch / "old").mkdir(parents=True)
        except filelock.Timeout:
            raise InputError(f"another run is writing to '{self.folder}'.", "Wait for it, or use another -o.") from None
        except OSError as error:
            reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            raise InputError(
                f"can't write to the folder '{self.folder}': {reason}.", "Choose another with -o."
            ) from None

    def path(self, name: str) -> Path:
        return self.scratch / name

    def new_files(self) -> list[str]:
        return [name for name in files.ALL if self.path(name).exists()]

    def write_manifest(self, manifest: Manifest) -> None:
        """Write the manifest, with the hash of each new file. A hash that it lists already is kept."""
        names = [name for name in self.new_files() if name != files.MANIFEST]
        manifest.files = {name: manifest.files.get(name) or self._hash(self.path(name)) for name in names}
        self.path(files.MANIFEST).write_text(manifest.to_json())

    def _hash(self, path: Path) -> str:
        """Return the file's SHA-256. It is cached, since a file is checked both before the work and after it."""
        status = path.stat()
        key = _FileState(path, status.st_ino, status.st_size, status.st_ctime_ns)
        if key not in self._hashes or status.st_size < _LEAST_BYTES_REMEMBERED:
            self._hashes[key] = sha256(path)
        return self._hashes[key]

    @contextlib.contextmanager
    def borrowing(self, names: Collection[str]) -> Iterator[None]:
        """Link these stored files into the scratch folder while the block runs."""
        for name in names:
            self.path(name).symlink_to((self.folder / name).absolute())
        try:
            yield
        finally:
            for name in names:
                self.path(name).unlink()

    def commit(self) -> None:
        """Put the new files in place of the old ones. If that fails, the old ones come back."""
        raise_if_interrupted()
        new = self.new_files()
        moves = [(self.folder / name, self.scratch / "old" / name) for name in reversed(self._replaceable(new))]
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

    def write_report(self, report: Report, others: Collection[str]) -> None:
        """Write it as JSON, and as a page unless someone else's has that name. `others` are the bundle's files."""
        if is_taken := self._is_taken(files.PAGE):
            report.stages[0].notice(
                f"The folder's {files.PAGE} is not trtprep's, so it is left, and no page is written."
            )
        report.files = [*others, files.REPORT] if is_taken else [*others, files.REPORT, files.PAGE]
        self.path(files.REPORT).write_text(report.to_json())
        if not is_taken:
            self.path(files.PAGE).write_bytes(page(report))

    def keep_failure(self, report: Report) -> None:
        """Store a failed run's report, beside an earlier bundle and not in it."""
        has_bundle = (self.folder / files.MANIFEST).exists()
        report.files = []
        contents = {
            files.FAILED_REPORT if has_bundle else files.REPORT: report.to_json().encode(),
            files.FAILED_PAGE if has_bundle else files.PAGE: page(report),
        }
        with contextlib.suppress(OSError):  # the failure itself matters more
            for name, content in contents.items():
                if self._is_taken(name):
                    continue
                self.path(name).write_bytes(content)
                self.path(name).replace(self.folder / name)
                self.failure_files.append(name)

    def close(self) -> None:
        if not self._lock.is_locked:
            return
        shutil.rmtree(self.scratch, ignore_errors=True)
        # Removed while it is held: afterwards, it could be another run's. Windows refuses that, and may keep the file.
        with contextlib.suppress(OSError):
            (self.folder / _LOCK).unlink()
        self._lock.release(force=True)
        for folder in self._made_folders:
            with contextlib.suppress(OSError):
                folder.rmdir()  # only if empty

    def is_someone_elses(self, name: str) -> bool:
        """Is there a file of this name that the folder's bundle does not list, or that has been edited since?"""
        hashes = our_json(self.folder / files.MANIFEST).get("files", {})
        return os.path.lexists(self.folder / name) and not self._is_ours(name, hashes, {})

    def _is_taken(self, name: str) -> bool:
        """Is there a file of this name that trtprep did not write?"""
        return os.path.lexists(self.folder / name) and not self._says_it_is_ours(name)

    def _says_it_is_ours(self, name: str) -> bool:
        """Reports and the manifest have no listed hash, and are known by a mark in their content."""
        path = self.folder / name
        if path.suffix == ".json":
            return bool(our_json(path))
        if path.suffix != ".html" or not path.is_file() or path.is_symlink():
            return False
        with path.open("rb") as file:
            return PAGE_MARK in file.read(_PAGE_HEAD_BYTES)

    def _replaceable(self, will_write: Collection[str]) -> list[str]:
        """Return our files in the folder. Refuse if someone else's is in the way. An edited run.py just stays."""
        manifest = our_json(self.folder / files.MANIFEST)
        if manifest.get("format", FORMAT) != FORMAT:
            raise InputError(f"'{self.folder}' holds a bundle from a newer trtprep.", "Upgrade, or choose another -o.")
        hashes = manifest.get("files", {})
        script_hashes = self._hashes_listed_by_script()
        # An engine, or stored inputs, beside a new model would be taken to belong to it.
        misleading = [files.ENGINE, files.CONSTANTS, files.ONNX_DATA] if files.ONNX in will_write else []
        ours, in_the_way = [], []
        for name in self._replaces:
            if not os.path.lexists(self.folder / name):
                continue
            if self._is_ours(name, hashes, script_hashes):
                ours.append(name)
            elif name in will_write or name in misleading or (name in hashes and name != files.RUNNER):
                in_the_way.append(name)
        if in_the_way:
            raise InputError(
                f"'{self.folder}' already holds {listing(in_the_way)}, which trtprep did not write as it is now, "
                "or which this run reads.",
                "Move it away, or choose another folder with -o.",
            )
        return ours

    def _hashes_listed_by_script(self) -> dict[str, str]:
        """Return the hashes of what build.sh made, by name."""
        path = self.folder / files.BUILT
        if not path.is_file():
            return {}
        lines = re.findall(r"^([0-9a-f]{64})  (\S+)$", path.read_text(errors="replace"), re.MULTILINE)
        return {name: digest for digest, name in lines}

    def _is_ours(self, name: str, hashes: dict[str, str], script_hashes: dict[str, str]) -> bool:
        """Is this file as trtprep or build.sh wrote it, and not one that this run reads?"""
        path = self.folder / name
        if not path.is_file() or path.is_symlink() or any(map(path.samefile, self.sources)):
            return False
        if listed := {each[name] for each in (hashes, script_hashes) if name in each}:
            return self._hash(path) in listed
        if name == files.BUILT:
            return bool(script_hashes)
        return self._says_it_is_ours(name)
