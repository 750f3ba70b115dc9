"""The report as a short table."""

from __future__ import annotations

from collections.abc import Iterator

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from trtprep.errors import listing
from trtprep.report.model import Report, Stage, Tensor
from trtprep.specs import Range, format_shape

_COLOURS = {"passed": "green", "failed": "red", "unverified": "yellow", "skipped": "dim"}


def printable(text: str) -> str:
    """Names come from the model's file, and must not steer the terminal."""
    return "".join(each if each.isprintable() or each == "\n" else repr(each)[1:-1] for each in text)


def print_report(report: Report, folder: str, console: Console) -> None:
    table = Table("stage", "status", "time", "result", "check", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for stage in report.stages:
        time = f"{stage.seconds:.1f} s" if stage.status != "skipped" else ""
        cells = [Text(printable(text)) for text in (time, stage.summary, _verdict(stage))]
        table.add_row(stage.name, Text(stage.status, _COLOURS[stage.status]), *cells)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()), end="\n\n", file=console.file)
    for line in _lines(report, folder):
        console.print(Text(printable(line)), soft_wrap=True)


def _verdict(stage: Stage) -> str:
    if stage.status in ("failed", "skipped"):
        return ""
    if stage.status == "unverified":
        return next(check.detail for check in reversed(stage.checks) if check.status == "unverified")
    outputs = [check for check in stage.checks if check.kind in ("output", "expected")]
    inner = [check.status == "passed" for check in stage.checks if check.kind == "inner"]
    verdict = f"max error {max(check.max_error or 0 for check in outputs):.2g}"
    if inner:
        count = len(inner) if all(inner) else f"{sum(inner)} of {len(inner)}"
        verdict += f", {count} inner tensor{'s' * (len(inner) > 1)}"
    return verdict


def _lines(report: Report, folder: str) -> Iterator[str]:
    for role, tensors in (("input", report.inputs), ("output", report.outputs)):
        for tensor in tensors:
            stored = ", stored in constants.npz" if tensor.stored else ""
            stored += f" for the first call, and then fed from '{tensor.next}'" if tensor.next else ""
            yield f"{role:<7} {tensor.name}: {tensor.dtype} {_shape(tensor)}{stored}"
    for stage in report.stages:
        for change in stage.changes:
            if change.changes_meaning:
                yield f"meaning {change.summary}: {listing(change.nodes, 3)}"
        yield from (f"note    {notice}" for notice in stage.notices)
    if references := [stage.reference for stage in report.stages if stage.reference]:
        yield f"against {references[-1]}"
    if report.files:
        yield f"wrote   {folder}: {', '.join(sorted(report.files))}"


def _shape(tensor: Tensor) -> str:
    if tensor.profile:
        return format_shape(map(Range, tensor.profile["min"], tensor.profile["opt"], tensor.profile["max"]))
    return "of unknown rank" if tensor.shape is None else format_shape(tensor.shape)
