"""Read a recipe: a TOML file that holds the options of one conversion, or of several."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import tomli

from trtprep.errors import InputError, first_line, listing, suggestion
from trtprep.options.option import Group, Option
from trtprep.options.readers import is_module_name
from trtprep.options.table import FLAGS, TARGET_NAMES, Keywords

_MOST_BYTES = 1_000_000
_MOST_LETTERS_SHOWN = 60  # of a bad value
_START_EACH_MODEL = "Start each model with the line [[models]]."
_KEYS = FLAGS | {
    "model": Option("model", Group.MODEL, "PATH", "the model to convert", is_path=True),
    "out_dir": Option("out_dir", Group.RESULT, "DIR", "the folder for the bundle", is_path=True),
    "name": Option("name", Group.RESULT, "NAME", "the model's folder, and its row in the table"),
}


class Job(NamedTuple):
    """One conversion: one model, for one target."""

    name: str
    model: str
    out_dir: str
    options: dict[str, object]  # the keywords of `convert`


def read_recipe(path: Path, overrides: Keywords) -> list[Job]:
    """Return a job for each model and target. `overrides` are options and `out_dir`, from the command line."""
    content = _parse(path)
    entries = content.pop("models", [{}])
    if not entries or not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise InputError(f"{path}: 'models' is not a list of tables.", _START_EACH_MODEL)
    shared = _options(content, path, str(path))
    jobs: list[Job] = []
    for number, entry in enumerate(entries, start=1):
        where = f"{path}, model {number}" if entry else str(path)
        own = _options(entry, path, where)
        has_own_folder = len(entries) == 1 or ("out_dir" in own and "out_dir" not in overrides)
        jobs += _jobs(shared | own | dict(overrides), has_own_folder, where)
    _refuse_shared_folders(jobs, path)
    return jobs


def _refuse_shared_folders(jobs: list[Job], path: Path) -> None:
    taken = set()
    for job in jobs:
        folder = Path(job.out_dir).resolve()
        if folder in taken:
            raise InputError(
                f"{path}: two conversions would write to '{job.out_dir}'.", "Give each a `name` or an `out_dir`."
            )
        taken.add(folder)


def _parse(path: Path) -> dict[str, object]:
    try:
        with path.expanduser().open("rb") as file:
            raw = file.read(_MOST_BYTES + 1)
        if len(raw) > _MOST_BYTES:
            raise InputError(f"'{path}' is over 1 MB, too large for a recipe.", "Give the TOML file, not the model.")
        return tomli.loads(raw.decode("utf-8-sig"))
    except OSError as error:
        raise InputError(f"can't read the recipe '{path}': {error.strerror}.", "Check the path.") from None
    except UnicodeDecodeError:
        raise InputError(f"the recipe '{path}' is not UTF-8 text, as TOML must be.", "Save it as UTF-8.") from None
    except (tomli.TOMLDecodeError, RecursionError) as error:
        raise InputError(
            f"the recipe '{path}' is not TOML: {first_line(error)}.",
            'Write each line as key = "text", with straight quotes, and paths with / in them.',
        ) from None


def _options(table: Mapping[str, object], path: Path, where: str) -> dict[str, object]:
    """Check one table's keys and values, and return them by keyword. Paths are relative to the recipe at `path`."""
    options: dict[str, object] = {}
    for typed, value in table.items():
        key = typed.replace("-", "_")
        if key == "no_validate" and isinstance(value, bool):
            key, value = "validate", not value
        if f"{key}_" in _KEYS:  # `import`, which Python has to spell `import_`
            key = f"{key}_"
        if key not in _KEYS:
            remedy = suggestion(key.lower(), [*_KEYS, "models"]) or f"The keys are {listing(_KEYS, len(_KEYS))}."
            raise InputError(f"{where}: there is no key '{typed}'.", remedy)
        if key in options:
            raise InputError(f"{where}: '{key}' is given twice.", "Give it once.")
        option = _KEYS[key]
        if not _fits(option, value):
            # [model] or [[model]] is a slip for [[models]].
            remedy = _START_EACH_MODEL if key == "model" and type(value) is not int else _how_to_write(option)
            raise InputError(f"{where}: '{typed}' can't be {first_line(repr(value), _MOST_LETTERS_SHOWN)}.", remedy)
        if option.is_path:
            paths = [str(path.parent / Path(str(each)).expanduser()) for each in _listed(value)]
            value = paths if option.repeats else paths[0]
        if option.is_module:
            value = [_module_beside(path, str(each)) for each in _listed(value)]
        options[key] = value
    return options


def _module_beside(recipe: Path, entry: str) -> str:
    """Return the path of the file or package that `entry` means beside the recipe, or else the module's name."""
    if not is_module_name(entry):
        return str((recipe.parent / Path(entry).expanduser()).absolute())
    stem = recipe.parent.joinpath(*entry.split("."))
    for file in (stem / "__init__.py", stem.with_suffix(".py")):
        if file.is_file():
            return str(file.absolute())
    return entry


def _listed(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def _fits(option: Option, value: object) -> bool:
    """Is this a kind of TOML value that the option takes? Its meaning is checked when the conversion starts."""
    if option.is_switch:
        return isinstance(value, bool)
    if option.repeats_tables and isinstance(value, list):
        return all(not isinstance(each, list) and _fits(option, each) for each in value)
    if isinstance(value, dict):  # a name with a dot and no quotes makes a table inside the table
        return option.takes_table and not any(isinstance(each, dict) for each in value.values())
    items = _listed(value) if option.repeats or option.takes_list else [value]
    kinds = (str,) if option.is_path or option.is_module else (str, int, float)
    return all(type(each) in kinds and each != "" and "\0" not in str(each) for each in items)


def _how_to_write(option: Option) -> str:
    if option.is_switch:
        return "Write true or false, without quotes."
    text = f'Write it as {option.key} = "{option.metavar}"'
    text += ", or as a list of those." if option.repeats else "."
    if option.takes_table:
        text += ' A name in a table needs quotes if it holds "." or "/".'
    return text


def _jobs(options: dict[str, object], has_own_folder: bool, where: str) -> Iterator[Job]:
    """Yield one model's job for each of its targets. Models or targets that share `out_dir` get subfolders."""
    for key, example in (("model", "frozen.pb"), ("out_dir", "out")):
        if key not in options:
            raise InputError(f"{where}: there is no '{key}'.", f'Add a line such as {key} = "{example}".')
    model = str(options.pop("model"))
    out_dir = Path(str(options.pop("out_dir")))
    name = str(options.pop("name", Path(model).resolve().stem))
    if "/" in name or name in ("", ".", ".."):
        raise InputError(f"{where}: the name '{name}' can't be a folder's.", "Give a `name` without a slash.")
    targets = [str(each).lower() for each in _listed(options.get("target") or "auto")]
    if unknown := [each for each in targets if each not in TARGET_NAMES]:
        remedy = suggestion(unknown[0], TARGET_NAMES) or f"Choose from {listing(TARGET_NAMES, len(TARGET_NAMES))}."
        raise InputError(f"{where}: there is no target '{unknown[0]}'.", remedy)
    model_folder = out_dir if has_own_folder else out_dir / name
    for target in targets:
        folder = model_folder / target if len(targets) > 1 else model_folder
        yield Job(name, model, str(folder), options | {"target": target})
