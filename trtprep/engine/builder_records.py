"""What trtprep and the builder's process tell each other.

The process reads a `Request` from stdin as one line of JSON, and prints each `Event` as a line on stdout. The last one
holds the `Answer`. That process does not import trtprep, so neither does this file.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from trtprep.options.profile import CornerShapes

EVENT_MARK = "@trtprep "  # sets our lines apart from what TensorRT prints


@dataclass(frozen=True)
class Request:
    """What to build. With no `onnx`, only TensorRT's version is asked for."""

    library: str  # the module to import
    onnx: str | None = None
    engine: str = ""
    profiles: list[dict[str, CornerShapes]] = field(default_factory=list)  # each has the open inputs' shapes
    precision: str = "fp32"
    allows_fp16: bool = False  # beside INT8
    fp32_nodes: list[str] = field(default_factory=list)
    timing_cache: str | None = None
    only_nodes: list[str] | None = None  # build just this part of the network, to bisect a failure
    # These four are the fields of `Settings`.
    workspace: int | None = None
    dla: int | None = None
    plugins: list[str] = field(default_factory=list)
    compute_capabilities: list[str] = field(default_factory=list)


class Event(str, enum.Enum):
    NODE = "node"  # the parser has started on this `OnnxNode`
    PARSED = "parsed"
    PROGRESS = "progress"
    ANSWER = "answer"


class Failure(str, enum.Enum):
    IMPORT = "import"  # TensorRT can't be loaded
    SETTING = "setting"  # this TensorRT or machine can't serve a setting
    PARSE = "parse"
    SHAPE_INPUT = "shape input"  # an input's values decide shapes in the network
    BUILD = "build"
    WRITE = "write"  # the engine or the timing cache can't be written
    CRASH = "crash"  # the process died; this answer is made by the parent


class OnnxNode(NamedTuple):
    name: str
    op: str


@dataclass(frozen=True)
class Message:
    """An error or warning of TensorRT's, with the ONNX node that it is about, if that is known."""

    text: str
    node: str | None = None
    op: str | None = None

    @classmethod
    def about(cls, node: OnnxNode | None, text: str) -> Message:
        return cls(text, node.name, node.op) if node else cls(text)


@dataclass
class Answer:
    version: str = ""
    capabilities: list[str] = field(default_factory=list)  # that a TensorRT-RTX can build for
    failure: Failure | None = None
    errors: list[Message] = field(default_factory=list)
    warnings: list[Message] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    nodes: list[OnnxNode] = field(default_factory=list)  # in the order in which they were parsed
    remedy: str = ""  # with Failure.SETTING, whose cause is the one error
    shape_inputs: list[str] = field(default_factory=list)  # with Failure.SHAPE_INPUT
    errno: int = 0  # with Failure.WRITE
    path: str = ""  # with Failure.WRITE

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Answer:
        return replace(
            cls(**content),
            failure=Failure(content["failure"]) if content["failure"] else None,
            errors=[Message(**each) for each in content["errors"]],
            warnings=[Message(**each) for each in content["warnings"]],
            nodes=[OnnxNode(*each) for each in content["nodes"]],
        )
