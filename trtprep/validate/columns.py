"""The arrays of --data, which may be too large to hold. A large one stays in a file, and is read a batch at a time."""

from __future__ import annotations

import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

MOST_HELD_BYTES = 2**24

Index = np.ndarray | tuple[slice | np.ndarray, ...]  # a tuple is for rows that lie along a later axis


@dataclass(frozen=True)
class Column:
    """One input's or output's values for all rows."""

    shape: tuple[int, ...]
    read: Callable[[Index | None], np.ndarray]  # returns the rows at these positions, or everything for None

    @classmethod
    def of(cls, array: np.ndarray) -> Column:
        return cls(array.shape, lambda rows: array if rows is None else array[rows])

    @classmethod
    def in_file(cls, path: Path) -> Column:
        def read(rows: Index | None) -> np.ndarray:
            mapped = np.load(path, mmap_mode="r")  # anew each time, or the pages that were read would stay in memory
            return np.array(mapped if rows is None else mapped[rows])

        return cls(np.load(path, mmap_mode="r").shape, read)

    def rows(self, positions: np.ndarray | None, axis: int) -> np.ndarray:
        """Read these positions along an axis, or everything for None."""
        return self.read((*[slice(None)] * axis, positions) if axis and positions is not None else positions)

    def converted(self, convert: Callable[[np.ndarray], np.ndarray]) -> Column:
        """Return a column that passes whatever is read through a function, which must keep its shape."""
        return replace(self, read=lambda rows: convert(self.read(rows)))


def columns_in_archive(path: Path, scratch: Path) -> dict[str, Column]:
    """Open each array of an .npz file. Large ones are unpacked into the folder `scratch`."""
    columns = {}
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            key = member.filename.removesuffix(".npy")
            with archive.open(member) as packed:
                if member.file_size <= MOST_HELD_BYTES:
                    columns[key] = Column.of(np.lib.format.read_array(packed))
                    continue
                with tempfile.NamedTemporaryFile(dir=scratch, suffix=".npy", delete=False) as unpacked:
                    shutil.copyfileobj(packed, unpacked)
            columns[key] = Column.in_file(Path(unpacked.name))
    return columns


def column_of_bytes(rows: Iterable[np.ndarray], shape: tuple[int, ...], scratch: Path) -> Column:
    """Write rows of uint8, which together have this shape, into a file in the folder `scratch`."""
    with tempfile.NamedTemporaryFile(dir=scratch, suffix=".npy", delete=False) as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": shape})
        for row in rows:
            file.write(row.tobytes())
    return Column.in_file(Path(file.name))
