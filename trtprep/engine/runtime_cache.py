"""Keep the kernels that TensorRT-RTX compiles when it loads an engine, so that the next load need not.

The file lies beside the engine. It starts with a hash of the engine and of the rest of the file, so a cache that is
damaged, or another engine's, never reaches TensorRT. TensorRT itself turns down one from another GPU or driver.
A cache only saves time: whatever goes wrong with it, the engine loads.
"""

from __future__ import annotations

import contextlib
import hashlib
import logging
import uuid
from pathlib import Path

from trtprep.engine.trt_api import TrtObject

FILE_NAME = "trtprep-runtime.cache"
_HASH_BYTES = hashlib.sha256().digest_size
_log = logging.getLogger(__name__)


class RuntimeCache:
    """The cache of one runtime configuration. It must outlive the contexts that are made from that."""

    def __init__(self, folder: Path, engine: bytes, config: TrtObject) -> None:
        self._path = folder / FILE_NAME
        self._engine_hash = hashlib.sha256(engine).digest()
        self._stored = b""  # the hash that the file starts with, if the file is of use
        self._cache = config.create_runtime_cache()
        if self._cache is None:
            return
        self._load()
        config.set_runtime_cache(self._cache)

    def save(self) -> None:
        """Write the file if there are new kernels. Another process sees the whole old file or the whole new one."""
        serialised = self._cache.serialize() if self._cache is not None else None
        if serialised is None:
            return
        kernels = bytes(serialised)
        digest = self._hash(kernels)
        if digest == self._stored:
            return
        aside = self._path.with_name(f".{FILE_NAME}.{uuid.uuid4().hex}")
        try:
            aside.write_bytes(digest + kernels)
            aside.replace(self._path)
            self._stored = digest
        except OSError as error:
            _log.info("The runtime cache is not kept, so the next load compiles its kernels again: %s", error)
        finally:
            with contextlib.suppress(OSError):
                aside.unlink()

    def _load(self) -> None:
        try:
            content = self._path.read_bytes()
        except OSError:
            return
        digest, kernels = content[:_HASH_BYTES], content[_HASH_BYTES:]
        if digest == self._hash(kernels) and self._cache.deserialize(kernels):
            self._stored = digest
        else:
            _log.info("'%s' is damaged, or is for another engine, GPU or driver. It is made again.", self._path)

    def _hash(self, kernels: bytes) -> bytes:
        return hashlib.sha256(self._engine_hash + kernels).digest()
