"""Read an HDF5 file without following it into any other file."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np

from trtprep.bundle.arrays import without_bfloat16
from trtprep.errors import InputError, first_line

SIGNATURE = b"\x89HDF"


@contextlib.contextmanager
def open_hdf5(path: Path, shown: Path | None = None) -> Iterator[h5py.File]:
    """`shown` is the file to name in an error, if `path` was unpacked from it."""
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(h5py.File(path, "r"))
            outside = _entry_stored_elsewhere(file)
        except (OSError, RuntimeError, KeyError, ValueError) as error:
            raise damaged(shown or path, error) from None
        if outside:
            raise InputError(
                f"'{shown or path}' takes its entry '{outside}' from another file or by a link, "
                "which Keras never writes.",
                "Save the model again with Keras.",
            )
        yield file


def damaged(path: Path, reason: BaseException | str) -> InputError:
    cause = f"the Keras file '{path}' is truncated or damaged ({first_line(reason, 120)})."
    return InputError(cause, "Download or save it again.")


def text(attribute: object) -> str:
    return attribute.decode() if isinstance(attribute, bytes) else str(attribute)


def listed_names(group: h5py.Group, key: str) -> list[str]:
    """Return the names in an attribute. Keras splits a list that is too long for one into key0, key1 and so on."""
    if key in group.attrs:
        return [text(name) for name in group.attrs[key]]
    names: list[str] = []
    part = 0
    while f"{key}{part}" in group.attrs:
        names += map(text, group.attrs[f"{key}{part}"])
        part += 1
    return names


def array(dataset: h5py.Dataset) -> np.ndarray:
    return without_bfloat16(np.asarray(dataset))


def _entry_stored_elsewhere(file: h5py.File) -> str | None:
    """Return the path of the first link, or of the first dataset whose values are in another file."""
    groups, seen = [file], {file.id}
    while groups:
        group = groups.pop()
        for name in group:
            path = f"{group.name.rstrip('/')}/{name}"
            if not isinstance(group.get(name, getlink=True), h5py.HardLink):
                return path
            item = group[name]
            if isinstance(item, h5py.Dataset) and (item.external or item.is_virtual):
                return path
            if isinstance(item, h5py.Group):
                if item.id in seen:  # a second link to a group, which could make a walk endless
                    return path
                seen.add(item.id)
                groups.append(item)
    return None
