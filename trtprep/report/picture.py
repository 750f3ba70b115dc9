"""Place the groups of a graph's picture: one row each, the same before and after, so that the two line up."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from trtprep.report.model import Group

BOX_WIDTH, BOX_HEIGHT, MARGIN = 440, 42, 70
_ROW = 58
_LABEL_LETTERS, _OPS_LETTERS = 48, 64


class Box(NamedTuple):
    y: int
    label: str
    ops: str
    size: int
    tooltip: str
    kind: str  # same, changed, control (it holds control flow) or gone


class Panel(NamedTuple):
    title: str
    boxes: list[Box]
    edges: list[str]  # SVG paths


_CONTROL_FLOW = {"While", "StatelessWhile", "If", "StatelessIf", "Case", "Enter", "Switch", "Merge"}


def panels(groups: Sequence[Group]) -> list[Panel]:
    sides = [("Source", [(group.before, group.reads_before) for group in groups])]
    if all(group.after is not None for group in groups):
        sides.append(("Rewritten", [(group.after or {}, group.reads_after) for group in groups]))
    return [
        Panel(
            f"{title}: {sum(sum(ops.values()) for ops, _ in rows):,} nodes",
            [_box(row, group, ops) for row, (group, (ops, _)) in enumerate(zip(groups, rows))],
            [_edge(start, end) for end, (_, reads) in enumerate(rows) for start in reads],
        )
        for title, rows in sides
    ]


def height(groups: Sequence[Group]) -> int:
    return _ROW * len(groups)


def _box(row: int, group: Group, ops: Mapping[str, int]) -> Box:
    listed = ", ".join(f"{count:,} {op}" if count > 1 else op for op, count in ops.items())
    is_changed = group.after is not None and group.after != group.before
    kind = "gone" if not ops else "control" if _CONTROL_FLOW & set(ops) else "changed" if is_changed else "same"
    label = (
        group.label
        if len(group.label) <= _LABEL_LETTERS
        else f"{group.label[:13]}~{group.label[14 - _LABEL_LETTERS :]}"
    )
    short = listed if len(listed) <= _OPS_LETTERS else f"{listed[: _OPS_LETTERS - 1]}…"
    return Box(row * _ROW + 2, label, short or "removed", sum(ops.values()), f"{group.label}\n{listed}", kind)


def _edge(start: int, end: int) -> str:
    """Go straight down to the next row, and round the left side to any other."""
    if end == start + 1:
        return f"M{MARGIN + BOX_WIDTH // 2} {start * _ROW + 2 + BOX_HEIGHT}V{end * _ROW + 2}"
    out, leaves, arrives = max(MARGIN - 18 - 9 * abs(end - start), -16), start * _ROW + 30, end * _ROW + 16
    return f"M{MARGIN} {leaves}C{out} {leaves} {out} {arrives} {MARGIN} {arrives}"
