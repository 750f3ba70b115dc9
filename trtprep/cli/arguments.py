"""Flags that several commands share."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from trtprep.options.option import Option
from trtprep.options.table import FLAGS

MODEL_HELP = "a frozen graph, SavedModel, TF1 checkpoint, Keras file or TFLite file"

Commands: TypeAlias = "argparse._SubParsersAction[Any]"  # what `add_subparsers` returns; it has no public name


def add_command(
    commands: Commands, name: str, summary: str, run: Callable[[argparse.Namespace], None], epilog: str | None = None
) -> argparse.ArgumentParser:
    """Add a subcommand with the flags that all of them have, and return its parser."""
    description = f"{summary[0].upper()}{summary[1:]}."
    parser: argparse.ArgumentParser = commands.add_parser(
        name, help=summary, description=description, epilog=epilog, allow_abbrev=False
    )
    parser.set_defaults(run=run)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument("-v", "--verbose", action="store_true", help="show what TensorFlow and TensorRT print")
    return parser


def add_flags(parser: argparse.ArgumentParser, title: str, options: Iterable[Option]) -> None:
    """Add a flag for each option, under one title. A flag that is not given is None."""
    add = parser.add_argument_group(title).add_argument
    for option in options:
        if option.is_switch:
            is_turned_on = not option.is_on_by_default
            add(option.flag, dest=option.keyword, help=option.help, action="store_const", const=is_turned_on)
        else:
            action = "append" if option.repeats else "store"
            kind = float if option.is_number else str
            add(option.flag, dest=option.keyword, help=option.help, action=action, metavar=option.metavar, type=kind)


def with_negative_values_joined(words: Iterable[str]) -> list[str]:
    """Write `--frame -1x720x1280x3` with an equals sign, since argparse would take its value for a flag."""
    takes_value = {option.flag for option in FLAGS.values() if not option.is_switch}
    joined: list[str] = []
    for word in words:
        if joined and joined[-1] in takes_value and re.match(r"-\.?\d", word):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def given_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the options that were typed, as the keywords of `convert`."""
    return {name: value for name, value in vars(arguments).items() if name in FLAGS and value is not None}
