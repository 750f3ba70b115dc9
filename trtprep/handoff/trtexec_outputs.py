"""Read the outputs.json that trtexec's --exportOutput writes."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trtprep.errors import InputError

# trtexec prints floats with six digits, which alone can be an error of 5e-6 of the value.
FINEST_RTOL = 1e-5
TOO_FINE = f"trtexec prints six digits, so it is compared with an rtol of {FINEST_RTOL:g}"

# trtexec writes this by hand: names are not escaped, and NaN, raw bytes and a remark of its own break the JSON.
_ENTRY = re.compile(
    rb'"name"\s*:\s*"(.*?)"\s*,\s*"dimensions"\s*:\s*"([^"]*)"\s*,\s*"values"\s*:\s*\[(.*?)\]\s*\}', re.DOTALL
)
_FINAL_SHAPE = re.compile(rb"Final shape is (.*?) reported by the output allocator\.\r?\n?")
_REMEDY = "Give the outputs.json that build.sh wrote."


class Outputs(NamedTuple):
    """What trtexec exported, by name."""

    arrays: dict[str, np.ndarray]  # int64 where the values are written as integers, and otherwise float64
    # Before 10.4, trtexec may give -1 for a length that depends on the data, and then none of the values.
    open_shapes: dict[str, list[int]]


def read_outputs(path: Path, golden_uint8: Sequence[Mapping[str, np.ndarray]]) -> list[Outputs]:
    """Return the outputs of each run in the file. build.sh joins those of several profiles, one after another.

    `golden_uint8` has, for each run, the source's values for the outputs that are uint8 in the engine.
    """
    runs: list[Outputs] = []
    try:
        content = _as_utf8(path.read_bytes())
        for raw_name, dimensions, values in _ENTRY.findall(content):
            name = raw_name.decode(errors="replace")
            if not runs or name in runs[-1].arrays or name in runs[-1].open_shapes:
                runs.append(Outputs({}, {}))
            if len(runs) > len(golden_uint8):
                raise ValueError("it has more runs than the bundle has golden samples")
            outputs, golden = runs[-1], golden_uint8[len(runs) - 1]
            if final := _FINAL_SHAPE.search(values):
                dimensions, values = final[1], values[: final.start()] + values[final.end() :]
            shape = [int(size) for size in re.findall(rb"-?\d+", dimensions)]
            if min(shape, default=0) < 0:
                outputs.open_shapes[name] = shape
            elif name in golden and _is_raw(values, math.prod(shape), golden[name]):
                outputs.arrays[name] = np.frombuffer(values[1::3], "uint8").astype("int64").reshape(shape)
            else:
                outputs.arrays[name] = _numbers(values).reshape(shape)
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise InputError(f"can't read '{path}': {reason}.", _REMEDY) from None
    if not runs or not content.rstrip().endswith(b"]"):
        raise InputError(f"'{path}' is not what trtexec exports, or it is truncated.", _REMEDY)
    return runs


def _as_utf8(content: bytes) -> bytes:
    """A file that went through Windows may be UTF-16. Any other is left as it is, since it may hold raw bytes."""
    encoding = json.detect_encoding(content)
    return content if encoding.startswith("utf-8") else content.decode(encoding, errors="replace").encode()


def _is_raw(values: bytes, count: int, golden: np.ndarray) -> bool:
    """Is each uint8 written as the character with its code, as by trtexec 8.5 to 10.15? That looks like " a, b "."""
    if len(values) != 3 * count or values[0::3] != b" " * count or values[2::3] != b"," * (count - 1) + b" ":
        return False
    if not values[1::3].isdigit():
        return True
    # "7" is 55 to those versions and 7 to later ones, and the file names no version. Take the nearer reading.
    return bool(golden.size and golden.mean() > (9 + ord("0")) / 2)


def _numbers(values: bytes) -> np.ndarray:
    words = values.decode(errors="replace").replace(",", " ").split()
    try:
        return np.array(words, "int64")  # float64 would merge large neighbours
    except (ValueError, OverflowError):
        return np.array(words, "float64")
