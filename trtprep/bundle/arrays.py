"""The arrays that a bundle stores."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import numpy as np

from trtprep.bundle.files import CONSTANTS, GOLDEN
from trtprep.bundle.folder import check_files
from trtprep.bundle.manifest import Manifest, profile_prefix, with_prefix

Arrays = dict[str, np.ndarray]


class Golden(NamedTuple):
    """Sample inputs, and the source's outputs for them."""

    profile: int  # the number of the profile that it was made for
    feeds: Arrays  # with the stored constants among them
    expected: Arrays

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: array.shape for name, array in self.feeds.items()}


def read_constants(folder: Path, manifest: Manifest) -> Arrays:
    return _read(folder, manifest, CONSTANTS)


def read_golden(folder: Path, manifest: Manifest) -> list[Golden]:
    """Return the golden sample of each profile that has one."""
    arrays = _read(folder, manifest, GOLDEN)
    constants = read_constants(folder, manifest) if arrays else {}
    samples = []
    for number in range(len(manifest.profiles)):
        prefix = profile_prefix(number)
        if expected := with_prefix(f"{prefix}out/", arrays):
            samples.append(Golden(number, constants | with_prefix(f"{prefix}in/", arrays), expected))
    return samples


def without_bfloat16(array: np.ndarray) -> np.ndarray:
    """Return bfloat16 values as float32, of which they are the upper half. NumPy and HDF5 store them as raw bytes."""
    if array.dtype.kind == "V" and array.dtype.itemsize == 2:
        return np.asarray(array.view(np.uint16).astype(np.uint32) << np.uint32(16)).view(np.float32)
    return array


def _read(folder: Path, manifest: Manifest, name: str) -> Arrays:
    if name not in manifest.files:
        return {}
    check_files(folder, manifest, [name])
    with np.load(folder / name) as file:
        return {key: without_bfloat16(array) for key, array in file.items()}
