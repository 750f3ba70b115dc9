"""Parse the command line, and turn errors into messages and exit codes."""

from __future__ import annotations

import argparse
import atexit
import gc
import io
import os
import sys
import textwrap
import traceback
from collections.abc import Sequence
from typing import NoReturn

from trtprep.cli import bench, build, convert, debug, inspect, verify
from trtprep.cli.arguments import with_negative_values_joined
from trtprep.cli.memory_limit import wait_for_child_if_limited
from trtprep.errors import InputError, TrtprepError, first_line
from trtprep.interrupts import interrupts_remembered
from trtprep.report.terminal import printable
from trtprep.version import __version__

_INTERRUPTED = 130  # the exit code that shells give for Ctrl-C
_OBJECTS_BETWEEN_COLLECTIONS = 1_000_000


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}.", f"See `{self.prog} --help`.")


def command() -> int:
    """The entry point of the `trtprep` program. Unlike `main`, it may change how the process runs."""
    # TensorFlow's modules and a graph are a million objects that all stay. Looking through them for garbage,
    # again and again and once more at exit, would take a third of a short run.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    try:
        exit_code = wait_for_child_if_limited()
    except TrtprepError as error:
        _print_error(error.cause, error.remedy)
        return error.exit_code
    return main() if exit_code is None else exit_code


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="trtprep", description="Turn a TensorFlow model into a validated TensorRT engine.")
    parser.add_argument("--version", action="version", version=f"trtprep {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (inspect, convert, debug, build, verify, bench):
        module.add_parser(commands)
    verbose = False
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names come from the model, whatever the locale
    os.environ["KERAS_BACKEND"] = "tensorflow"
    try:
        with interrupts_remembered():
            arguments = parser.parse_args(with_negative_values_joined(sys.argv[1:] if argv is None else argv))
            verbose = arguments.verbose
            arguments.run(arguments)
    except KeyboardInterrupt:
        _print_error("interrupted.", "Nothing was left half written.")
        return _INTERRUPTED
    except TrtprepError as error:
        if verbose and error.__cause__:
            traceback.print_exception(error.__cause__)
        _print_error(error.cause, error.remedy)
        return error.exit_code
    except MemoryError:
        _print_error("out of memory.", "Use smaller shapes or less --data, or add --no-validate.")
        return 1
    except Exception as error:
        if verbose:
            traceback.print_exc()
        cause = f"trtprep hit a bug, or a file damaged in a way that it does not know: {type(error).__name__}"
        _print_error(f"{cause}: {first_line(error)}.", "Run again with -v for the details, and please report them.")
        return 1
    return 0


def _print_error(cause: str, remedy: str) -> None:
    text = textwrap.indent(printable(f"{cause}\n{remedy}".strip()), " " * len("error: "))
    print(f"error: {text.lstrip()}", file=sys.stderr)
