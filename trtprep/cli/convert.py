"""`trtprep convert`."""

from __future__ import annotations

import argparse
from pathlib import Path

from trtprep.cli.arguments import MODEL_HELP, Commands, add_command, add_flags, given_options
from trtprep.cli.console import working
from trtprep.cli.recipe import recipe_jobs, run_all
from trtprep.commands.convert import convert
from trtprep.errors import InputError, TrtprepError
from trtprep.options.option import Group
from trtprep.options.table import flags_in
from trtprep.report.model import Report
from trtprep.report.terminal import print_report

_EPILOG = """SHAPE is like 1x128x128x3. A dimension may be -1 or ? (open), MIN..MAX or MIN..OPT..MAX.
Exit 0: all that could be checked here passed. 1: the model can't be converted, or a check failed.
2: bad arguments or an unreadable file."""


def add_parser(commands: Commands) -> None:
    summary = "freeze, rewrite, export and build a model, checking each stage"
    parser = add_command(commands, "convert", summary, run, _EPILOG)
    parser.usage = "%(prog)s MODEL -o DIR [flags]\n       %(prog)s --recipe FILE.toml [flags]"
    parser.add_argument("model", metavar="MODEL", nargs="?", help=MODEL_HELP)
    parser.add_argument("-o", "--out-dir", metavar="DIR", help="the folder for the bundle")
    parser.add_argument("--recipe", metavar="FILE.toml", type=Path, help="take the models and flags from this file")
    add_flags(parser, "what to convert", flags_in(Group.MODEL))
    add_flags(parser, "inputs and outputs", flags_in(Group.INTERFACE))
    add_flags(parser, "camera frames", flags_in(Group.FRAMES))
    add_flags(parser, "how", flags_in(Group.GRAPH, Group.RESULT))
    add_flags(parser, "checks", flags_in(Group.CHECKS))
    add_flags(parser, "the engine", flags_in(Group.ENGINE))


def run(arguments: argparse.Namespace) -> None:
    if arguments.recipe:
        run_all(recipe_jobs(arguments), arguments)
        return
    required = {"MODEL": arguments.model, "-o/--out-dir": arguments.out_dir}
    if lacking := [name for name, value in required.items() if value is None]:
        cause = f"the following arguments are required: {', '.join(lacking)}."
        raise InputError(cause, "See `trtprep convert --help`.")
    try:
        with working(arguments.verbose) as progress:
            report = convert(arguments.model, arguments.out_dir, progress=progress, **given_options(arguments))
    except TrtprepError as error:
        if error.report and (arguments.json or not isinstance(error, InputError)):
            _show(error.report, arguments)
        raise
    _show(report, arguments)


def _show(report: Report, arguments: argparse.Namespace) -> None:
    if arguments.json:
        print(report.to_json(), end="", flush=True)
    elif report.stages[0].status != "failed":
        print_report(report, arguments.out_dir)
