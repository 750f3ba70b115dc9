"""`trtprep debug`."""

from __future__ import annotations

import argparse
import dataclasses
import json
from collections.abc import Iterator

from trtprep.cli.arguments import MODEL_HELP, Commands, add_command, add_flags, given_options
from trtprep.cli.console import working
from trtprep.commands.debug.diagnose import diagnose
from trtprep.commands.debug.model import Diagnosis, Fault, Mismatch, Values
from trtprep.errors import ConversionError, listing
from trtprep.options.option import Group
from trtprep.options.shapes import format_shape
from trtprep.options.table import flags_in
from trtprep.report.terminal import print_lines, print_table, status_text

_EXITS = "Exit 0: nothing was found. 1: an op yields NaN or Inf, or a stage differs. 2: bad arguments."
_VERBS = {"Input": "is fed", "Const": "holds", "State": "holds"}  # any other op "yields"


def add_parser(commands: Commands) -> None:
    summary = "find the first op that yields NaN or Inf, and the first tensor that a stage gets wrong"
    parser = add_command(commands, "debug", summary, run, _EXITS)
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    add_flags(parser, "checks", flags_in(Group.CHECKS))
    add_flags(parser, "what to run", flags_in(Group.MODEL))
    add_flags(parser, "how it is converted", flags_in(Group.INTERFACE, Group.FRAMES, Group.GRAPH))


def run(arguments: argparse.Namespace) -> None:
    with working(arguments.verbose) as progress:
        result = diagnose(arguments.model, given_options(arguments), progress)
    if arguments.json:
        print(json.dumps(dataclasses.asdict(result), indent=1), flush=True)
    else:
        print_lines([*_lines(result), ""])
        rows = [(check.name, status_text(check.status), check.detail) for check in result.checks]
        print_table(("run", "status", "check"), rows)
    if result.faults:
        remedy = "" if result.data else "Generated samples may lie outside what the model is for: try --data FILE.npz."
        raise ConversionError(f"node '{result.faults[0].node}' yields {_kind(result.faults[0])}.", remedy)
    if failed := [check for check in result.checks if check.status == "failed"]:
        raise ConversionError(f"the check of '{failed[0].name}' failed.")


def _kind(fault: Fault) -> str:
    return "NaN" if fault.result.nans else "Inf"


def _lines(result: Diagnosis) -> Iterator[str]:
    origin = f"from {result.data}" if result.data else "generated"
    if not result.faults:
        noun = "samples" if result.samples > 1 else "sample"
        yield f"No op yields NaN or Inf on {result.samples} {noun} ({origin})."
    for number, fault in enumerate(result.faults):
        when = "First" if number == 0 else "Later"
        verb = _VERBS.get(fault.op, "yields")
        yield f"{when}, node '{fault.node}' ({fault.op}) {verb} {_kind(fault)}"
        yield f"  on      sample {fault.sample} ({origin}), at {fault.position}"
        yield from (f"  in      iteration {step.iteration} of the loop '{step.loop}'" for step in fault.steps)
        yield from (f"  input   {_describe(each)}" for each in fault.inputs)
        yield f"  result  {_describe(fault.result)}"
        yield f"  reaches {listing(fault.reaches) or 'no output as NaN or Inf'}"
    if result.mismatch:
        yield _describe_mismatch(result.mismatch)


def _describe_mismatch(mismatch: Mismatch) -> str:
    if mismatch.tensor:
        where = f"'{mismatch.tensor}' ({mismatch.op}), which {mismatch.detail}"
        return f"At {mismatch.stage}, the first tensor that differs from the source is {where}."
    reason = mismatch.detail or "all that can be read agree with the source"
    return f"At {mismatch.stage}, no one tensor could be named: {reason}."


def _describe(values: Values) -> str:
    parts = [f"{values.name}: {values.dtype} {format_shape(values.shape)}"]
    if values.min is not None:
        parts.append(f"{values.min:.6g} to {values.max:.6g}")
    counts = {"zero": values.zeros, "NaN": values.nans, "Inf": values.infinities}
    parts += [f"{count:,} {word}" for word, count in counts.items() if count]
    if values.at_fault is not None:
        parts.append(f"{values.at_fault} at that place")
    return ", ".join(parts)
