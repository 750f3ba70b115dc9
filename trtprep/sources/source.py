"""The user's model as TensorFlow wrote it, whatever file it came in."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from trtprep.graph.weights import Weights
from trtprep.sources.nodes import Ref
from trtprep.tfbridge.private import GraphDef

Arrays = dict[str, np.ndarray]
RunTensors = Callable[[Mapping[Ref, np.ndarray]], dict[Ref, np.ndarray]]


class Rounding(NamedTuple):
    """A tensor of the user's file that holds whole numbers of steps."""

    ref: Ref
    step: float
    zero_point: int
    dtype: str  # of its integers
    op: str  # that gives it, as the file names it
    allowed_steps: int  # by which right kernels for that op may differ


class Runtime(Protocol):
    """The program that a format is made for, if that is not TensorFlow. The source's graph is then our translation."""

    name: str
    has_float_weights: bool  # does it compute in floats where the file has dynamic-range weights?

    def has(self, ref: Ref) -> bool:
        """Is this node's result a tensor of the user's file, and not a step inside one of its ops?"""

    def opened(self, given: Sequence[Ref], wanted: Sequence[Ref], calls: int) -> AbstractContextManager[RunTensors]:
        """Open a function from the given tensors to the wanted ones. It starts afresh, and makes `calls` calls."""

    def why_not(self, given: Sequence[Ref], wanted: Sequence[Ref]) -> str | None:
        """Return why it can't run the model between these tensors, or None if it can."""

    def doubts(self, given: Sequence[Ref], wanted: Sequence[Ref]) -> dict[str, str]:
        """Return why, for each op between these tensors that it can't run without our translation."""

    def op_giving(self, ref: Ref) -> str | None:
        """Return the file's name for the op that gives this tensor."""

    def rounding(self, ref: Ref) -> Rounding | None:
        """Return the quantised tensor whose values this node gives, if there is one."""

    def rounds(self, given: Sequence[Ref], wanted: Sequence[Ref]) -> bool:
        """Is a quantised tensor computed between these?"""

    def overriding(self, feeds: Mapping[Ref, Ref]) -> Runtime:
        """Return a runtime in which the readers of each key read its value instead, a new tensor that must be given."""

    def on_other_kernels(self) -> list[Runtime]:
        """Return a runtime for each other way in which the program may run the file as it is."""


@dataclass
class Restore:
    """How TensorFlow itself fills the variables: run `op` with these feeds."""

    op: str
    feeds: Callable[[], Mapping[str, str | bytes | np.ndarray]]
    init_op: str | None = None  # a SavedModel runs this after loading


@dataclass
class Source:
    format: str  # as messages and the report name it
    graph_def: GraphDef
    inputs: dict[str, Ref] = field(default_factory=dict)  # what a signature or a Keras model declares
    outputs: dict[str, Ref] = field(default_factory=dict)
    layers: dict[str, Ref] = field(
        default_factory=dict
    )  # outputs of the Keras layers that the user named, or TFLite tensors
    variable: Callable[[str], Weights | None] = lambda name: None  # a variable node's saved value
    restore: Restore | None = None
    call: Callable[[Arrays], Arrays] | None = None  # runs the Python object that the graph was traced from
    tags: list[str] = field(default_factory=list)
    signature: str | None = None
    notices: list[str] = field(default_factory=list)
    runtime: Runtime | None = None

    @property
    def is_full_integer(self) -> bool:
        """Does the file compute quantised tensors, each with the range that it was trained or calibrated for?"""
        return bool(self.runtime and self.runtime.rounds(list(self.inputs.values()), list(self.outputs.values())))
