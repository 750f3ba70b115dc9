"""Run a bundle's engine on NumPy arrays, or on arrays that are on the GPU."""

from __future__ import annotations

import os
import threading
import warnings
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trtprep.bundle.arrays import read_constants
from trtprep.bundle.manifest import read_manifest
from trtprep.engine.loading import close_session, open_session
from trtprep.engine.session import RunOptions
from trtprep.errors import InputError, listing, suggestion


class Engine:
    """The engine in a bundle, loaded onto a GPU.

    with trtprep.Engine("out") as engine:
        outputs = engine(image=batch)

    A feed is anything that NumPy reads, or a GPU array with `__cuda_array_interface__`. The outputs are GPU arrays if
    any feed is one, and otherwise NumPy arrays. `gpu_outputs` set to True or False decides that for every call.

    An engine with several profiles runs each call in the tightest one that holds the feeds.

    With `cuda_graph`, calls that repeat the shapes of the call before replay a CUDA graph. An engine that can't have
    one runs as usual, and a RuntimeWarning says why.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        device: int = 0,
        *,
        gpu_outputs: bool | None = None,
        cuda_graph: bool = False,
    ) -> None:
        path = Path(folder).expanduser()
        manifest = read_manifest(path)
        self.inputs = [tensor for tensor in manifest.inputs if not tensor.stored]
        self.outputs = manifest.outputs
        # For each state input, the output that feeds it on the next call.
        self._states = {tensor.name: tensor.next for tensor in manifest.inputs if tensor.next}
        self._saved = read_constants(path, manifest)
        self._stored: dict[str, object] = dict(self._saved)  # with the state as it is now, which stays on the GPU
        self._gpu_outputs = gpu_outputs
        self._has_warned = False
        self._lock = threading.Lock()
        self._session = open_session(path, manifest, RunOptions(cuda_graph=cuda_graph), device)
        self._release = weakref.finalize(self, close_session, self._session)
        self._warn_if_no_graph()

    def __call__(self, feeds: Mapping[str, object] | None = None, /, **named: object) -> dict[str, Any]:
        """Return the outputs by name. Stored constants are fed, and state is carried on to the next call."""
        given = {**(feeds or {}), **named}
        session = self._session
        if unknown := [name for name in given if name not in session.inputs]:
            remedy = suggestion(str(unknown[0]), session.inputs) or f"Its inputs are {listing(session.inputs)}."
            raise InputError(f"the engine has no input {listing(unknown)}.", remedy)
        if lacking := [tensor.name for tensor in self.inputs if tensor.name not in given]:
            raise InputError(f"there is no feed for {listing(lacking)}.", "Pass each input by its name.")
        with self._lock:
            if not self._release.alive:
                raise InputError("the engine is closed.", "Open it again with trtprep.Engine(DIR).")
            with session.gpu.current():
                outputs = self._run(given)
        self._warn_if_no_graph()
        return outputs

    def reset(self) -> None:
        """Go back to the saved state."""
        with self._lock:
            self._stored = dict(self._saved)

    def close(self) -> None:
        """Free the GPU's memory, except that of outputs which are still in use."""
        with self._lock:
            self._stored = {}
            self._release()

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _run(self, given: Mapping[str, object]) -> dict[str, Any]:
        session = self._session
        try:
            session.prepare(given, self._stored)
            stays_on_gpu = session.has_gpu_feeds if self._gpu_outputs is None else self._gpu_outputs
            session.upload()
            session.launch()
            if stays_on_gpu:
                gpu_outputs = session.copy_outputs()
            else:
                session.download()
            # Copies of our own, since the user may write into the outputs.
            state = {name: session.pool.copy_of(session.outputs[output]) for name, output in self._states.items()}
        finally:  # after a failure too, or a queued copy could read a feed that the user has freed
            session.finish()
        self._stored |= state
        if stays_on_gpu:
            return gpu_outputs
        return {name: buffer.array.copy() for name, buffer in session.outputs.items()}

    def _warn_if_no_graph(self) -> None:
        reason = self._session.launcher.why_no_graph
        if reason and not self._has_warned:
            self._has_warned = True
            warnings.warn(f"the engine runs without a CUDA graph: {reason}.", RuntimeWarning, stacklevel=3)
