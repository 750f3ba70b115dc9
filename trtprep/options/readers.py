"""Check one option's value, and turn it into the type that the steps use.

Each reader takes the flag's name, for its messages, and the value as a flag, a recipe or a Python caller gave it.
"""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from numpy.typing import ArrayLike

from trtprep.errors import InputError, listing
from trtprep.options.shapes import (
    NAME_OF_A_SIZE,
    Range,
    TypedShape,
    parse_binding,
    parse_inputs,
    parse_range,
    parse_shape,
)

T = TypeVar("T")
PathLike = str | os.PathLike[str]
Texts = str | Iterable[str]
Pairs = Texts | Mapping[str, object]
UserFunction = Callable[..., Any]  # a rewrite or an ONNX edit; what it returns is checked when it runs

OPSETS = range(13, 21)
MOST_STEPS = 2**20
INPUT_DTYPES = ("float32", "float16", "uint8", "int8", "int32", "int64")


def as_given(flag: str, given: T) -> T:
    return given


def one_of(choices: Collection[str]) -> Callable[[str, object], str]:
    """Return a reader that takes one of these words, in any case."""

    def read(flag: str, given: object) -> str:
        choice = str(given).lower()
        if choice not in choices:
            raise InputError(f"{flag} '{given}' is not supported.", f"Choose from {listing(choices)}.")
        return choice

    return read


def names(flag: str, given: Texts) -> tuple[str, ...]:
    """Read names that are listed or joined by commas, each once and in their order."""
    found = [name.strip() for text in _listed(flag, given) for name in text.split(",")]
    return tuple(dict.fromkeys(name for name in found if name))


def name_set(flag: str, given: Texts) -> frozenset[str]:
    return frozenset(names(flag, given))


def pass_names(flag: str, given: Texts) -> frozenset[str]:
    return frozenset(name.replace("-", "_") for name in names(flag, given))


def inputs(flag: str, given: Texts | Mapping[str, str | Sequence[object] | None]) -> dict[str, TypedShape | None]:
    if isinstance(given, Mapping):
        return {name: None if shape is None else _shape_or_range(shape) for name, shape in given.items()}
    return _once_each(flag, [entry for text in _listed(flag, given) for entry in parse_inputs(text)])


def bindings(flag: str, given: Texts | Mapping[str, ArrayLike]) -> dict[str, ArrayLike]:
    if isinstance(given, Mapping):
        return dict(given)
    return _once_each(flag, [parse_binding(text) for text in _listed(flag, given)])


def size_range(flag: str, given: int | str) -> Range:
    return parse_range(str(given))


def size_ranges(flag: str, given: Pairs) -> dict[str, Range]:
    pairs = _pairs(flag, given if isinstance(given, Iterable) else str(given), "NAME=RANGE, as in past=0..32..64")
    for name in pairs:
        if not re.fullmatch(NAME_OF_A_SIZE, name):
            raise InputError(f"{flag} '{name}' can't be the name of a size.", "Use letters, digits and underscores.")
    return {name: parse_range(text, least=0) for name, text in pairs.items()}


def profiles(flag: str, given: Pairs | Iterable[Mapping[str, object]]) -> tuple[dict[str, TypedShape], ...]:
    """Read each profile from text such as past=0,new=1..64, or from a mapping. A size has one dimension."""
    remedy = "Write it as NAME=RANGE or INPUT=SHAPE, joined by commas, as in batch=1,past=0..64."
    found = []
    for profile in given if isinstance(given, Iterable) and not isinstance(given, str | Mapping) else [given]:
        if isinstance(profile, Mapping):
            entries = [(str(name), _shape_or_range(each)) for name, each in profile.items()]
        else:
            typed = parse_inputs(str(profile)) if str(profile).strip(" ,") else []
            entries = [(name, shape) for name, shape in typed if shape is not None]
            if len(entries) < len(typed):
                raise InputError(f"{flag} '{profile}' has a name without a range.", remedy)
        if not entries:
            raise InputError(f"{flag} is empty.", remedy)
        found.append(_once_each(flag, entries))
    return tuple(found)


def _shape_or_range(value: object) -> TypedShape:
    if isinstance(value, Iterable) and not isinstance(value, str | Range):
        return parse_shape(list(value))
    return parse_shape(str(value))


def renames(flag: str, given: Pairs) -> dict[str, str]:
    return _pairs(flag, given, "OLD=NEW")


def input_dtypes(flag: str, given: Pairs) -> dict[str, str]:
    pairs = _pairs(flag, given, "NAME=TYPE, as in image=uint8")
    return {name: one_of(INPUT_DTYPES)(flag, dtype) for name, dtype in pairs.items()}


def output_lengths(flag: str, given: Pairs) -> dict[str, int]:
    lengths = {}
    for name, text in _pairs(flag, given, "NAME=100").items():
        length = parse_range(text).fixed
        if length is None:
            raise InputError(f"{flag} takes one length, not the range {text}.", "Give the largest.")
        lengths[name] = length
    return lengths


def step_count(flag: str, given: int | str) -> int:
    if not re.fullmatch(r"[0-9]{1,7}", str(given).strip()) or not 1 <= int(given) <= MOST_STEPS:
        raise InputError(f"{flag} '{given}' is not a number of steps.", f"Give a whole number from 1 to {MOST_STEPS}.")
    return int(given)


def opset(flag: str, given: int | str) -> int:
    return int(one_of([str(number) for number in OPSETS])(flag, given))


def pixel_range(flag: str, given: str) -> tuple[float, float]:
    number = r" *(-?\d+(?:\.\d+)?) *"
    found = re.fullmatch(rf"{number}\.\.{number}", str(given))
    if not found:
        raise InputError(f"{flag} '{given}' is not a range.", "Write black's value and white's, as 0..1.")
    return float(found[1]), float(found[2])


def tolerance(flag: str, given: float) -> float:
    if not (isinstance(given, int | float) and 0 <= given < math.inf):
        raise InputError(f"{flag} {given} is not a tolerance.", "Give a finite number, 0 or more, such as 1e-3.")
    return given


def seconds(flag: str, given: float) -> float:
    if not (isinstance(given, int | float) and 0 < given < math.inf):
        raise InputError(f"{flag} {given} is not a time.", "Give a number of seconds above 0.")
    return given


def path(flag: str, given: PathLike) -> Path:
    if not isinstance(given, str | os.PathLike):
        raise InputError(f"{flag} takes a path, and got {type(given).__name__}.", "Give a string or a pathlib.Path.")
    return Path(given).expanduser()


def data_path(flag: str, given: PathLike) -> Path:
    found = path(flag, given)
    if not (found.is_file() or found.is_dir()):
        remedy = "Give a file written by numpy.savez, or a folder of pictures."
        raise InputError(f"{flag}: there is no file '{found}'.", remedy)
    return found


def weights_path(flag: str, given: PathLike) -> Path:
    found = path(flag, given)
    if not (found.is_file() or Path(f"{found}.index").is_file()):
        raise InputError(f"{flag}: there is no file '{found}'.", "Give the file that model.save_weights wrote.")
    return found


def is_module_name(text: str) -> bool:
    return not text.endswith(".py") and all(part.isidentifier() for part in text.split("."))


def modules(flag: str, given: PathLike | Iterable[PathLike]) -> tuple[Path | str, ...]:
    """Read each entry as a module's name, which stays a string, or as the path of a file or of a package's folder."""
    found: list[Path | str] = []
    for entry in _one_or_many(given):
        if not isinstance(entry, str | os.PathLike):
            raise InputError(f"{flag} takes a module's name or a file's path.", 'As in "my_layers" or "my_layers.py".')
        if isinstance(entry, str) and is_module_name(entry):
            found.append(entry)
            continue
        file = path(flag, entry)
        if not (file.is_file() or (file / "__init__.py").is_file()):
            raise InputError(f"{flag}: there is no file '{file}'.", "Give a Python file, or the name of a module.")
        found.append(file.absolute())
    return tuple(found)


def file_to_update(flag: str, given: PathLike) -> Path:
    found = path(flag, given)
    if found.is_dir() or not found.parent.is_dir():
        raise InputError(f"{flag}: '{found}' can't be a file.", "Name a file in a folder that exists.")
    return found


def absolute_paths(flag: str, given: PathLike | Iterable[PathLike]) -> tuple[Path, ...]:
    return tuple(path(flag, each).absolute() for each in _one_or_many(given))


def libraries(flag: str, given: PathLike | Iterable[PathLike]) -> tuple[Path, ...]:
    paths = absolute_paths(flag, given)
    for library in paths:
        if not library.is_file():
            raise InputError(f"{flag}: there is no file '{library}'.", "Give the path of a shared library.")
    return paths


def mebibytes(flag: str, given: int | str) -> int:
    found = re.fullmatch(r"(\d{1,7}) *(?:([mg])(?:i?b)?)?", str(given).strip().lower())
    if not found or not int(found[1]):
        raise InputError(f"{flag} '{given}' is not a size.", "Give it in MiB, as 512, or as 2G.")
    return int(found[1]) * (1024 if found[2] == "g" else 1)


def core_number(flag: str, given: int | str) -> int:
    if not str(given).isdecimal():
        raise InputError(f"{flag} '{given}' is not the number of a core.", "Give 0 or 1.")
    return int(given)


def compute_capabilities(flag: str, given: str | float | Iterable[str | float]) -> tuple[str, ...]:
    """Read 8.6, 86 or sm_86 as "SM86"."""
    texts = [text for entry in _one_or_many(given) for text in str(entry).split(",")]
    capabilities = []
    for text in texts:
        found = re.fullmatch(r"(?:sm_?)?(\d+)\.?(\d)", text.strip().lower())
        if not found:
            raise InputError(f"{flag} '{text}' is not one.", "Write it as 8.6, 86 or sm_86.")
        capabilities.append(f"SM{found[1]}{found[2]}")
    return tuple(dict.fromkeys(capabilities))


def functions(keyword: str, given: UserFunction | Iterable[UserFunction]) -> tuple[UserFunction, ...]:
    listed = tuple(given) if isinstance(given, Iterable) else (given,)
    if not all(map(callable, listed)):
        raise InputError(f"{keyword} takes functions.", "Pass the function itself, not its name or its result.")
    return listed


def function(keyword: str, given: UserFunction) -> UserFunction:
    if not callable(given):
        raise InputError(f"{keyword} takes a function.", "Pass the function itself, not its name or its result.")
    return given


def function_name(function: UserFunction) -> str:
    """Return what to call a user's rewrite or edit in a report. It may be a `functools.partial` or an object."""
    wrapped = getattr(function, "func", function)
    return str(getattr(wrapped, "__name__", type(function).__name__))


def _one_or_many(given: object) -> list[Any]:
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def _listed(flag: str, given: Texts) -> list[str]:
    texts = _one_or_many(given)
    for text in texts:
        if not isinstance(text, str):
            raise InputError(f"{flag} takes text, and got {type(text).__name__}.", "Give a string, or a list of them.")
    return texts


def _pairs(flag: str, given: Pairs, form: str) -> dict[str, str]:
    """Read a mapping, or texts of the form A=B. `form` shows the user how to write one."""
    texts = [f"{key}={value}" for key, value in given.items()] if isinstance(given, Mapping) else names(flag, given)
    pairs = []
    for text in texts:
        parts = [part.strip() for part in text.split("=")]
        if len(parts) != 2 or not all(parts) or not text.isprintable():
            raise InputError(f"{flag} '{text}' is not a pair of names.", f"Write it as {form}.")
        pairs.append((parts[0], parts[1]))
    return _once_each(flag, pairs)


def _once_each(flag: str, entries: Iterable[tuple[str, T]]) -> dict[str, T]:
    result: dict[str, T] = {}
    for name, value in entries:
        if name in result:
            raise InputError(f"{flag} names '{name}' twice.", "Give it once.")
        result[name] = value
    return result
