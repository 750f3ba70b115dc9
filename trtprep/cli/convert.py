"""`trtprep convert`."""

from __future__ import annotations

import argparse
import os
from typing import Any

from trtprep.cli.arguments import add_build_flags, add_command, add_tolerances
from trtprep.cli.console import stdout_console, working
from trtprep.errors import InputError, TrtprepError
from trtprep.options import ADDN_MODES, DEFAULT_BATCH, PRECISIONS, STAGES, STATE_MODES, TARGET_NAMES
from trtprep.pipeline import convert
from trtprep.report.model import Report
from trtprep.report.terminal import print_report

_SHAPES = """SHAPE is like 1x128x128x3. A dimension may be -1 or ? (open), MIN..MAX or MIN..OPT..MAX.
Exit 0: all that could be checked here passed. 1: the model can't be converted, or a check failed.
2: bad arguments or an unreadable file."""


def add_parser(commands: Any) -> None:
    summary = "freeze, rewrite, export and build a model, checking each stage"
    parser = add_command(commands, "convert", summary, run, _SHAPES)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a frozen graph, SavedModel, TF1 checkpoint or Keras file")
    add("-o", "--out-dir", metavar="DIR", required=True, help="the folder for the bundle")

    add = parser.add_argument_group("what to convert").add_argument
    add("--input", action="append", metavar="NAME[=SHAPE]", help="fix an input's shape, or cut at an inner tensor")
    add("--output", action="append", metavar="NAME", help="a signature key or a tensor; found if left out")
    add("--signature", metavar="KEY", help="default: serving_default, or the only one")
    add("--tags", metavar="A,B", help="default: serve")
    add("--set", action="append", metavar="NAME=VALUE", help="bind an input to a constant")
    add("--batch", metavar="RANGE", help=f"for every open leading dimension; default: {DEFAULT_BATCH}")
    add("--allow-code", action="store_true", help="load Keras Lambda layers, which run code from the file")

    add = parser.add_argument_group("how").add_argument
    add("--addn", metavar="|".join(ADDN_MODES), help="what AddN's batch of constants becomes; default: auto")
    add("--state", metavar="|".join(STATE_MODES), help="start from the saved state, or make it inputs and outputs")
    add("--target", metavar="NAME", help=f"the TensorRT to build for: {', '.join(TARGET_NAMES)}")
    add("--precision", metavar="|".join(PRECISIONS), help="default: fp32")
    add("--until", metavar="|".join(STAGES), help="the last stage; default: build")
    add("--skip", action="append", metavar="REWRITE", help="leave a rewrite out")

    add = parser.add_argument_group("checks and output").add_argument
    add("--data", metavar="FILE.npz", help="feeds (NAME or in/NAME) and, optionally, expected outputs (out/NAME)")
    add("--no-validate", dest="validate", action="store_false", help="don't compare answers")
    add_tolerances(add)
    add_build_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    options = {key: value for key, value in vars(arguments).items() if key not in ("run", "json", "verbose")}
    os.environ["KERAS_BACKEND"] = "tensorflow"
    try:
        with working(arguments.verbose) as progress:
            report = convert(**options, progress=progress)
    except TrtprepError as error:
        if error.report and (arguments.json or not isinstance(error, InputError)):
            _show(error.report, arguments)
        raise
    _show(report, arguments)


def _show(report: Report, arguments: argparse.Namespace) -> None:
    if arguments.json:
        print(report.to_json(), end="", flush=True)
    elif report.stages[0].status != "failed":
        print_report(report, arguments.out_dir, stdout_console())
