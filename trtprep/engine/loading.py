"""Load a bundle's engine onto a GPU, and unload it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

from trtprep.bundle.files import ENGINE
from trtprep.bundle.folder import has_hash
from trtprep.bundle.manifest import Manifest
from trtprep.engine.cuda import Cuda, open_gpu
from trtprep.engine.machine import CLASSIC_LIBRARY, RTX_LIBRARY
from trtprep.engine.session import RunOptions, Session
from trtprep.errors import InputError, listing
from trtprep.targets.table import RTX


def open_session(folder: Path, manifest: Manifest, options: RunOptions, device: int = 0) -> Session:
    """Return a session on the bundle's engine. End it with `close_session`, which also releases the GPU."""
    gpu = open_gpu(device)
    try:
        with gpu.current():
            session = _load(folder, manifest, gpu, options)
    except BaseException:
        gpu.close()
        raise
    wanted = {tensor.name for tensor in (*manifest.inputs, *manifest.outputs)}
    if others := sorted(wanted.symmetric_difference([*session.inputs, *session.outputs])):
        close_session(session)
        raise InputError(f"{ENGINE} is not this bundle's: they differ in {listing(others)}.", "Build it again.")
    return session


def close_session(session: Session) -> None:
    with session.gpu.current():
        session.close()
    session.gpu.close()


@contextlib.contextmanager
def loaded(folder: Path, manifest: Manifest, options: RunOptions) -> Iterator[Session]:
    """Yield a session whose GPU is current while the block runs."""
    session = open_session(folder, manifest, options)
    try:
        with session.gpu.current():
            yield session
    finally:
        close_session(session)


def _load(folder: Path, manifest: Manifest, gpu: Cuda, options: RunOptions) -> Session:
    path = folder / ENGINE
    if not path.is_file():
        raise InputError(f"'{folder}' has no {ENGINE} yet.", "Run `trtprep build`, or the bundle's build.sh.")
    if manifest.built and has_hash(path, manifest.files.get(ENGINE)):
        return Session(path, manifest.built.library, gpu, manifest.built.settings, manifest.ties, options)
    # An engine that the manifest does not describe was made by build.sh.
    library = RTX_LIBRARY if manifest.target == RTX.name else CLASSIC_LIBRARY
    return Session(path, library, gpu, manifest.settings, manifest.ties, options)
