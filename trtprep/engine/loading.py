"""Load a bundle's engine onto a GPU, and unload it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

from trtprep.bundle.manifest import Manifest
from trtprep.engine.cuda import open_gpu
from trtprep.engine.session import RunOptions, Session


def open_session(folder: Path, manifest: Manifest, options: RunOptions, device: int = 0) -> Session:
    """Return a session on the bundle's engine. End it with `close_session`, which also releases the GPU."""
    gpu = open_gpu(device)
    try:
        with gpu.current():
            return Session(folder, manifest, gpu, options)
    except BaseException:
        gpu.close()
        raise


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
