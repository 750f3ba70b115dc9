"""What is declared about one option: its names, its help, and how its value is read."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass

from trtprep.options.readers import as_given


class Group(enum.Enum):
    """What an option is about. Each command takes whole groups, and `--help` lists them together."""

    MODEL = enum.auto()
    INTERFACE = enum.auto()
    FRAMES = enum.auto()
    GRAPH = enum.auto()
    RESULT = enum.auto()
    CHECKS = enum.auto()
    ENGINE = enum.auto()
    PYTHON_ONLY = enum.auto()


@dataclass(frozen=True)
class Option:
    keyword: str  # as Python spells it
    group: Group
    metavar: str  # a switch has none
    help: str
    read: Callable[..., object] = as_given  # one of `readers`
    repeats: bool = False
    takes_table: bool = False  # may a recipe give it as a table of names and values?
    repeats_tables: bool = False  # is each use of the flag a whole table, and not one entry of it?
    takes_list: bool = False  # may a recipe give it as a list, though the flag does not repeat?
    is_path: bool = False  # a recipe's paths are relative to the recipe
    is_module: bool = False  # a module's name or a file's path; a recipe's files are relative to the recipe
    is_number: bool = False
    is_on_by_default: bool = False  # such a switch is typed as --no-NAME

    @property
    def is_switch(self) -> bool:
        return not self.metavar

    @property
    def key(self) -> str:
        """Return the keyword without the underscore that keeps it apart from one of Python's own, as in `import_`."""
        return self.keyword.removesuffix("_")

    @property
    def flag(self) -> str:
        """Return the option as users write it: a flag, or the keyword in backticks if there is no flag."""
        if self.group is Group.PYTHON_ONLY:
            return f"`{self.keyword}`"
        prefix = "--no-" if self.is_on_by_default else "--"
        return prefix + self.key.replace("_", "-")
