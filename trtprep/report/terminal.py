"""The report as a short table."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from trtprep.errors import listing, with_short_names
from trtprep.options.profile import ranges_between
from trtprep.options.shapes import Sum, format_shape
from trtprep.report.model import Report, Stage, Tensor

_WIDTH_IN_A_LOG = 160
_COLOURS = {"passed": "green", "failed": "red", "unverified": "yellow", "skipped": "dim"}


def printable(text: str) -> str:
    """Escape control characters. Names come from the model's file, and must not steer the terminal."""
    return "".join(each if each.isprintable() or each == "\n" else repr(each)[1:-1] for each in text)


def status_text(status: str) -> Text:
    return Text(status, _COLOURS[status])


def print_table(titles: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> None:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = _WIDTH_IN_A_LOG
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for title in titles:
        table.add_column(title, overflow="fold")
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else Text(printable(cell)) for cell in row))
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()), flush=True)


def print_lines(lines: Iterable[str]) -> None:
    print(printable("\n".join(lines)), flush=True)


def print_report(report: Report, folder: str) -> None:
    rows = []
    for stage in report.stages:
        time = "" if stage.status == "skipped" else f"{stage.seconds:.1f} s"
        rows.append((stage.name, status_text(stage.status), time, stage.summary, verdict(stage)))
    print_table(("stage", "status", "time", "result", "check"), rows)
    print_lines(["", *_lines(report, folder)])


def describe_tensor(tensor: Tensor) -> str:
    text = f"{tensor.name}: {tensor.dtype} {_shape(tensor)}"
    if tensor.ties:
        text += f", tied as {_tied_shape(tensor)}"
    if (frame := tensor.frame) and (size := frame["model_size"]) and tensor.shape:
        sides = tensor.shape[2:] if frame["channels_first"] else tensor.shape[1:3]
        text += f", fitted to {format_shape(size)} ({frame['fit']})" if sides != size else ""
    if tensor.stored:
        text += ", stored in constants.npz"
    if tensor.next:
        text += f" for the first call, and then fed from '{tensor.next}'"
    return text


def describe_profiles(report: Report) -> list[str]:
    """Return a line for each of several profiles, with the inputs whose ranges are not the same in all."""
    varying = [tensor for tensor in report.inputs if any(each != tensor.profiles[0] for each in tensor.profiles)]
    shapes = [[f"{each.name}={format_shape(ranges_between(one))}" for one in each.profiles] for each in varying]
    return [f"{number}: {', '.join(texts)}" for number, texts in enumerate(zip(*shapes))]


def verdict(stage: Stage) -> str:
    """Sum up a stage's checks: the largest error if it passed, or else what left it unverified."""
    if stage.status in ("failed", "skipped"):
        return ""
    if stage.status == "unverified":
        return next(check.detail for check in reversed(stage.checks) if check.status == "unverified")
    outputs = [check for check in stage.checks if check.kind in ("output", "expected")]
    text = f"max error {max(check.max_error or 0 for check in outputs):.2g}"
    if inner := [check for check in stage.checks if check.kind == "inner"]:
        passed = [check for check in inner if check.status == "passed"]
        count = len(inner) if len(passed) == len(inner) else f"{len(passed)} of {len(inner)}"
        noun = "tensors" if len(inner) > 1 else "tensor"
        text += f", {count} inner {noun}"
    return text


def _lines(report: Report, folder: str) -> Iterator[str]:
    for role, tensors in (("input", report.inputs), ("output", report.outputs)):
        yield from (f"{role:<7} {describe_tensor(tensor)}" for tensor in tensors)
    yield from (f"profile {text}" for text in describe_profiles(report))
    for stage in report.stages:
        for change in stage.changes:
            if change.changes_meaning:
                yield f"meaning {change.summary}: {listing(change.nodes, 3)}"
        yield from (f"note    {with_short_names(notice)}" for notice in stage.notices)
    if references := [stage.reference for stage in report.stages if stage.reference]:
        yield f"against {references[-1]}"
    if report.files:
        yield f"wrote   {folder}: {', '.join(sorted(report.files))}"


def _tied_shape(tensor: Tensor) -> str:
    sizes: list[object] = list(tensor.shape or ())
    for axis in {tie["axis"] for tie in tensor.ties}:
        ties = [tie for tie in tensor.ties if tie["axis"] == axis]
        sizes[axis] = Sum.of((tie["size"] for tie in ties), sum(tie["offset"] for tie in ties))
    return format_shape(sizes)


def _shape(tensor: Tensor) -> str:
    if tensor.profile:
        return format_shape(ranges_between(tensor.profile))
    return "of unknown rank" if tensor.shape is None else format_shape(tensor.shape)
