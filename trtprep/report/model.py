"""The report of a run, as Python sees it and as report.json stores it."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypedDict

from trtprep.options.profile import CornerShapes
from trtprep.version import __version__

FORMAT = 1
Status = Literal["passed", "failed", "unverified", "skipped"]


@dataclass
class Change:
    """One kind of change, and the nodes that it was made to."""

    rewrite: str
    summary: str
    nodes: list[str]
    changes_meaning: bool = False


@dataclass
class Check:
    """One thing that was checked, or that could not be."""

    name: str
    kind: Literal["output", "inner", "expected", "structure"]
    status: Status
    detail: str = ""
    max_error: float | None = None


@dataclass
class Stage:
    name: str
    status: Status = "skipped"
    seconds: float = 0.0
    summary: str = ""
    nodes: int | None = None
    reference: str | None = None
    changes: list[Change] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)

    def record(self, rewrite: str, summary: str, nodes: list[str], changes_meaning: bool = False) -> None:
        """Note a change. Its nodes join those of an earlier change of the same kind."""
        for change in self.changes:
            if (change.rewrite, change.summary, change.changes_meaning) == (rewrite, summary, changes_meaning):
                change.nodes += nodes
                return
        self.changes.append(Change(rewrite, summary, list(nodes), changes_meaning))

    def settle(self, seconds: float) -> None:
        """Give a stage that did not fail its status."""
        is_open = any(check.status == "unverified" and check.kind != "inner" for check in self.checks)
        self.status = "unverified" if is_open else "passed"
        self.seconds = round(seconds, 3)

    def notice(self, text: str) -> None:
        if text not in self.notices:
            self.notices.append(text)


class Tie(TypedDict):
    """An input's dimension that is always a named size plus an offset. Other dimensions have that name too.

    An axis may have several entries, and is then the sum of all their sizes and offsets. 2*h has two entries for h.
    """

    axis: int
    size: str
    offset: int


class Frame(TypedDict):
    """How a camera's frame becomes the model's input, and so how to map the model's coordinates back."""

    fit: str
    model_size: list[int] | None  # height and width; None if the model takes each frame at its own size
    model_box: list[float] | None  # top, left, height and width of the model's input in the frame, if that has one size
    channels_first: bool  # as the engine takes it
    bgr: bool
    model_bgr: bool
    mean: list[float]
    std: list[float]
    by_nvinfer: list[str]  # which of "channels", "fit" and "normalise" are left to DeepStream


@dataclass
class Tensor:
    """An input or output. -1 in `shape` is open; `profile` then has the min, opt and max shapes.

    With several optimisation profiles, `profiles` has this input's shapes in each, and `profile` covers them all.
    """

    name: str
    dtype: str
    shape: list[int] | None
    profile: CornerShapes | None = None
    stored: bool = False  # fed from constants.npz
    next: str | None = None  # for state: the output to feed it from on the next call
    profiles: list[CornerShapes] = field(default_factory=list)  # empty if there is only one
    ties: list[Tie] = field(default_factory=list)
    frame: Frame | None = None

    @classmethod
    def of(cls, name: str, dtype: str, shape: tuple[int | None, ...] | None) -> Tensor:
        return cls(name, dtype, None if shape is None else [-1 if size is None else size for size in shape])


@dataclass
class Group:
    """Nodes that are drawn as one box: a name scope, or a run of neighbouring scopes."""

    label: str
    before: dict[str, int]  # how many nodes of each op the source has there
    after: dict[str, int] | None  # and the rewritten graph, once there is one
    reads_before: list[int]  # the positions of the groups whose results it reads
    reads_after: list[int]


@dataclass
class Layer:
    """A convolution or matrix product of a model in a lower precision."""

    name: str
    op: str
    precision: str
    sensitivity: float | None = None  # the outputs' relative error if this layer alone is in INT8
    reason: str = ""  # why it is not in the precision that was asked for


@dataclass
class Report:
    model: str
    stages: list[Stage]
    source_format: str | None = None
    inputs: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    error: dict[str, str] | None = None
    command: str | None = None  # repeats the run
    graph: list[Group] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)

    @property
    def status(self) -> Status:
        """Return the worst status of the stages that ran."""
        found = {stage.status for stage in self.stages}
        if self.error or "failed" in found:
            return "failed"
        if "unverified" in found:
            return "unverified"
        return "passed" if "passed" in found else "skipped"

    def stage(self, name: str) -> Stage:
        return next(stage for stage in self.stages if stage.name == name)

    def to_dict(self) -> dict[str, Any]:
        return {"format": FORMAT, "trtprep": __version__, "status": self.status, **dataclasses.asdict(self)}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=1, allow_nan=False) + "\n"


def read_report(path: Path, model: str) -> Report:
    """Return a stored report, less its tensors and files. If it is missing or damaged, return an empty one.

    Nothing depends on a report, so its loss is no error.
    """
    try:
        content = json.loads(path.read_bytes())
        return Report(
            content["model"],
            [_read_stage(each) for each in content["stages"]],
            content["source_format"],
            error=content["error"],
            command=content.get("command"),
            graph=[Group(**each) for each in content.get("graph", ())],
            layers=[Layer(**each) for each in content.get("layers", ())],
        )
    except (OSError, ValueError, KeyError, TypeError):
        return Report(model, [Stage("build")])


def _read_stage(content: dict[str, Any]) -> Stage:
    changes = [Change(**each) for each in content["changes"]]
    checks = [Check(**each) for each in content["checks"]]
    return dataclasses.replace(Stage(**content), changes=changes, checks=checks)
