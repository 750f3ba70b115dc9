"""Remove the transposes that tf2onnx puts around every convolution, in one pass.

A Transpose is not emitted but remembered: its result stands for (stored tensor, order), where the
result's axis i is the stored tensor's axis order[i]. Ops that can work on the stored tensor do so,
and pass the order on. Only an op that can't gets a real Transpose.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import onnx_graphsurgeon as gs

from trtprep.export.tensors import Constant, NodeInput, OnnxBuilder, Sizes, Tensor, all_graphs, subgraphs

T = TypeVar("T")
Order = tuple[int, ...]
# A rule gets a node with an input whose order is pending. It emits the node and returns True, or returns False.
LayoutRule = Callable[[gs.Node, "Layout"], bool]


def stored_shape(entries: Sequence[T], order: Order) -> list[T]:
    """Rearrange one entry for each axis, such as a shape, to follow the stored tensor's axes."""
    return [entries[order.index(axis)] for axis in range(len(order))]


def is_reshape_target(shape: Sizes) -> bool:
    """Can a Reshape take this shape as a constant? It allows one -1, and reads 0 as "keep the old size"."""
    return shape.count(None) <= 1 and 0 not in shape


def reshape_target(shape: Sizes) -> list[int]:
    return [-1 if size is None else size for size in shape]


def _identity(rank: int) -> Order:
    return tuple(range(rank))


class Layout:
    """Rebuilds a graph node by node, and keeps track of the transposes that are pending."""

    def __init__(self, build: OnnxBuilder, rules: Mapping[str, LayoutRule]) -> None:
        self.build = build
        self.rules = rules
        self.results: set[str] = set()  # the tensors that a graph or a branch returns
        self.shuffled: set[str] = set()  # the tensors whose elements are stored in an order that no transpose describes
        self._pending: dict[str, tuple[Tensor, Order]] = {}  # by a tensor's name: what is stored, and the order
        # The transposes that have been emitted. A subgraph may use those of the graphs around it.
        self._emitted: ChainMap[tuple[str, Order], Tensor] = ChainMap()

    def settle(self, graph: gs.Graph) -> None:
        """Run the pass on the graph and its subgraphs, in place."""
        self.results = {tensor.name for each in all_graphs(graph) for tensor in each.outputs}
        self._rebuild(graph)

    def _rebuild(self, graph: gs.Graph) -> None:
        outer_nodes = self.build.nodes
        self.build.nodes = []
        self._emitted = self._emitted.new_child()
        for node in graph.nodes:
            self.build.name = node.name
            if node.op == "Transpose" and "perm" in node.attrs:
                self._defer_transpose(node)
            elif not self._apply_rule(node):
                self._keep(node)
        graph.outputs = [self.plain(tensor) for tensor in graph.outputs]
        graph.nodes = self.build.nodes
        self._emitted = self._emitted.parents
        self.build.nodes = outer_nodes

    def _defer_transpose(self, node: gs.Node) -> None:
        data, perm = node.inputs[0], node.attrs["perm"]
        stored, order = self._pending.get(data.name, (data, _identity(len(perm))))
        self.defer(node.outputs[0], stored, [order[axis] for axis in perm])

    def _apply_rule(self, node: gs.Node) -> bool:
        """Return whether a rule has emitted the node on stored tensors."""
        if node.op not in self.rules or not any(self.order_of(tensor) for tensor in node.inputs):
            return False
        return self.rules[node.op](node, self)

    def _keep(self, node: gs.Node) -> None:
        """Emit the node as it is, after any transposes that its inputs need."""
        node.inputs = [self.plain(tensor) for tensor in node.inputs]
        for inner in subgraphs(node):
            self._rebuild(inner)
        self.build.nodes.append(node)

    def defer(self, tensor: Tensor, stored: Tensor, order: Sequence[int]) -> None:
        """Note that `tensor` is `stored`, transposed by `order`."""
        self._pending[tensor.name] = stored, tuple(order)

    def stored(self, tensor: Tensor) -> tuple[Tensor, Order]:
        """Return what was deferred for the tensor, or else the tensor itself and ()."""
        return self._pending.get(tensor.name, (tensor, ()))

    def order_of(self, tensor: Tensor) -> Order:
        """Return the pending order, or () if the tensor is stored as it is meant."""
        _, order = self.stored(tensor)
        return () if order == _identity(len(order)) else order

    def plain(self, tensor: Tensor) -> Tensor:
        """Return the tensor with no order pending, which may emit a Transpose."""
        if tensor.name not in self._pending:
            return tensor
        _, order = self._pending[tensor.name]
        return self.stored_as(tensor, _identity(len(order)))

    def stored_as(self, tensor: Tensor, wanted: Order) -> Tensor:
        """Return the tensor that, with the order `wanted` pending, stands for this one."""
        stored, order = self._pending.get(tensor.name, (tensor, _identity(len(wanted))))
        if order == wanted:
            return stored
        perm = tuple(stored_shape(order, wanted))
        if (stored.name, perm) not in self._emitted:
            shape = tensor.shape and stored_shape(tensor.shape, wanted)
            self._emitted[stored.name, perm] = self._transpose(stored, perm, shape)
        return self._emitted[stored.name, perm]

    def _transpose(self, tensor: Tensor, perm: Order, new_shape: Sizes | None) -> Tensor:
        """Emit a Transpose, or a Reshape if only axes of size 1 move."""
        if new_shape and is_reshape_target(new_shape) and not isinstance(tensor, Constant):
            longer_axes = [axis for axis, size in zip(perm, new_shape) if size != 1]
            if longer_axes == sorted(longer_axes):
                return self.build.op("Reshape", tensor, reshape_target(new_shape), shape=new_shape)
        return self.build.op("Transpose", tensor, perm=list(perm), shape=new_shape)

    def emit(self, node: gs.Node, inputs: Sequence[NodeInput], order: Sequence[int], **attrs: object) -> bool:
        """Emit the node on stored tensors, with `order` pending on its outputs. Return True, for the rule to return."""
        order = tuple(order)
        shapes = [
            stored_shape(output.shape, order) if output.shape and len(output.shape) == len(order) else None
            for output in node.outputs
        ]
        results = self.build.node(node.op, inputs, shapes, {**node.attrs, **attrs})
        for output, stored in zip(node.outputs, results):
            self.defer(output, stored, order)
        return True
