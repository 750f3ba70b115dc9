"""Nodes, values that know their users, and graphs that nest.

Ops are TensorFlow's, and these of our own:

    Input   a parameter of its graph           Return  uses a graph's results
    Const   attrs["value"] holds `Weights`     State   a variable that the model writes, at its saved value
    Update  (state, old, new): one write       If      (predicate), with regions "then" and "else"
    While   (initial values), with regions "cond" and "body", whose parameters are the carried values
    Plugin  a TensorRT plugin. attrs["stand_in"] is a graph of what it replaced, whose attrs["reads"] are its inputs
    Suppress  in the export only: any non-max suppression, as passes/lowerings/nms.py defines it
    Onnx    in the export only: the ONNX op attrs["op"], with its outputs' attrs["types"]

A region uses values of the graphs around it directly, and every Const lives in the outermost graph.
There are no control edges: nodes with an effect stay until a rewrite removes them.
"""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from trtprep.graph.weights import Weights

Shape = tuple[int | None, ...] | None  # None is an unknown rank
Attrs = dict[str, Any]  # what type an attribute has depends on the op


class Origin(NamedTuple):
    """Where a node is written in the user's file."""

    function: str | None
    node: str


class Mark(enum.Enum):
    """A fact about a node that its op and attributes don't show. Copies of the node keep it."""

    EXACT_CAST = enum.auto()  # this Cast changes no value, so a later one may read from before it
    BOUNDS_INPUT = enum.auto()  # this Cast follows an input, which may hold only values of the Cast's type
    PREPROCESSING = enum.auto()  # this op reorders, shifts or scales the channels of a frame
    REAL_PAIR = enum.auto()  # this Complex only holds together the two real tensors that stand for a complex one
    FILLED_PART = enum.auto()  # this slice takes what a loop has written so far from a buffer with room for all steps
    TRIM = enum.auto()  # this Slice cuts an output down to the shape of the branch that the data chose


class Size(NamedTuple):
    """The size of one open dimension of a tensor."""

    value: Value
    axis: int


class Value:
    """One output of a node. A tensor list has dtype "variant" and the shape it would have if stacked."""

    def __init__(self, node: Node, index: int, dtype: str, shape: Shape) -> None:
        self.node = node
        self.index = index
        self.dtype = dtype
        self.shape = shape
        self.uses: dict[tuple[Node, int], None] = {}  # an ordered set of (user, position among its inputs)
        # What shape inference found out: a small tensor's values, or some entries of a shape vector.
        self.known: np.ndarray | None = None
        self.entries: tuple[int | Size | None, ...] | None = None
        self.is_empty_list = False
        # The tensor of the user's file that this must equal, and whether a rewrite made that claim.
        self.source: str | None = None
        self.is_replacement = False
        # In the copy that the export lowers: the values of the graph before it that this one stands for.
        self.stands_for: tuple[Value, ...] = ()

    @property
    def op(self) -> str:
        return self.node.op

    @property
    def name(self) -> str:
        return f"{self.node.name}:{self.index}" if self.index else self.node.name

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    @property
    def static_shape(self) -> tuple[int, ...] | None:
        """The shape if every size is known, or else None."""
        if self.shape is None or None in self.shape:
            return None
        return cast("tuple[int, ...]", self.shape)

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    @property
    def users(self) -> list[Node]:
        return list(dict.fromkeys(node for node, _ in self.uses))

    @property
    def weights(self) -> Weights | None:
        return self.node.attrs["value"] if self.op == "Const" else None

    def replace_with(self, new: Value) -> None:
        """Make every user read `new`, which must hold the same numbers."""
        if new is self:
            return
        for node, position in list(self.uses):
            node.set_input(position, new)
        new.stands_for += self.stands_for
        if self.source:
            new.source = self.source
            new.is_replacement = True

    def __repr__(self) -> str:
        return f"<{self.op} {self.name} {self.dtype} {self.shape}>"


class Node:
    """One op with its inputs, attributes and outputs. An If or a While also owns graphs, which are its regions."""

    def __init__(
        self, graph: Graph, op: str, name: str, inputs: Iterable[Value] = (), attrs: Attrs | None = None
    ) -> None:
        self.graph = graph
        self.op = op
        self.name = name  # for people; only written files need unique names
        self.attrs = attrs or {}
        self.inputs: tuple[Value, ...] = ()
        self.outputs: list[Value] = []
        self.regions: dict[str, Graph] = {}
        self.origin: Origin | None = None
        self.marks: frozenset[Mark] = frozenset()
        self.copied_from: Node | None = None
        self.set_inputs(inputs)

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def region_results(self) -> list[Value]:
        return [value for region in self.regions.values() for value in region.results]

    def branches(self) -> list[tuple[Node, bool]]:
        """Return each If around this node, innermost first, and whether the node is on its true side."""
        branches = []
        for graph in self.graph.enclosing():
            owner = graph.owner
            if owner and owner.op == "If":
                branches.append((owner, graph is owner.regions["then"]))
        return branches

    def set_inputs(self, inputs: Iterable[Value]) -> None:
        for position, value in enumerate(self.inputs):
            del value.uses[self, position]
        self.inputs = tuple(inputs)
        for position, value in enumerate(self.inputs):
            value.uses[self, position] = None

    def set_input(self, position: int, value: Value) -> None:
        del self.inputs[position].uses[self, position]
        self.inputs = (*self.inputs[:position], value, *self.inputs[position + 1 :])
        value.uses[self, position] = None

    def set_types(self, types: Sequence[tuple[str, Shape]]) -> None:
        """Give the outputs their dtypes and shapes, making the outputs on first use."""
        if not self.outputs:
            self.outputs = [Value(self, index, dtype, shape) for index, (dtype, shape) in enumerate(types)]
        for value, (dtype, shape) in zip(self.outputs, types, strict=True):
            value.dtype, value.shape = dtype, shape
            value.known = None
            value.entries = None
            value.is_empty_list = False

    def keep_outputs(self, positions: Sequence[int]) -> None:
        """Drop all other outputs, and renumber these from 0."""
        self.outputs = [self.outputs[position] for position in positions]
        for index, value in enumerate(self.outputs):
            value.index = index

    def add_region(self, name: str) -> Graph:
        self.regions[name] = Graph(owner=self)
        return self.regions[name]

    def remove(self) -> None:
        """Take the node out of its graph, and release every value that it or its regions use."""
        self.set_inputs(())
        for region in self.regions.values():
            region.results = ()
            for node in region.nodes:
                node.remove()
        self.graph.members.pop(self, None)

    def __repr__(self) -> str:
        return f"<{self.op} {self.name}>"


class Graph:
    """Nodes in an order that can run, which `order.tidy` restores after edits."""

    def __init__(self, owner: Node | None = None) -> None:
        self.owner = owner
        self.members: dict[Node, None] = {}  # an ordered set, without the parameters and the sink
        self.params: list[Value] = []
        self.sink = Node(self, "Return", "return")  # its inputs are the results

    @property
    def nodes(self) -> list[Node]:
        return list(self.members)

    @property
    def results(self) -> tuple[Value, ...]:
        return self.sink.inputs

    @results.setter
    def results(self, values: Iterable[Value]) -> None:
        self.sink.set_inputs(values)

    def enclosing(self) -> Iterator[Graph]:
        """Yield this graph, then each one around it."""
        graph: Graph | None = self
        while graph:
            yield graph
            graph = graph.owner.graph if graph.owner else None

    def add(self, op: str, name: str, inputs: Iterable[Value] = (), attrs: Attrs | None = None) -> Node:
        node = Node(self, op, name, inputs, attrs)
        self.members[node] = None
        return node

    def add_copy(self, node: Node, inputs: Iterable[Value]) -> Node:
        """Add a node with the op, name, attributes and marks of another, but as yet no regions or outputs."""
        copy = self.add(node.op, node.name, inputs, dict(node.attrs))
        copy.marks = node.marks
        copy.copied_from = node
        return copy

    def add_param(self, name: str, dtype: str, shape: Shape) -> Value:
        node = Node(self, "Input", name)
        node.set_types([(dtype, shape)])
        self.params.append(node.output)
        return node.output

    def adopt(self, node: Node) -> None:
        """Move a node here from the graph that it is in."""
        del node.graph.members[node]
        node.graph = self
        self.members[node] = None

    def walk(self) -> Iterator[Node]:
        """Yield every node, with a region's nodes before the node that owns it."""
        for node in self.nodes:
            if node.regions:
                for region in node.regions.values():
                    yield from region.walk()
            yield node
