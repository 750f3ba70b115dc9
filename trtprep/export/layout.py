"""Remove the transposes that tf2onnx puts around every convolution, in one pass.

A Transpose is not emitted but remembered: its result stands for (stored tensor, order), where the
result's axis i is the stored tensor's axis order[i]. Ops that can work on the stored tensor do so,
and pass the order on. Only an op that can't gets a real Transpose.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from trtprep.export.tensors import Constant, OnnxBuilder, Tensor, subgraphs, walk

Order = tuple[int, ...]


def stored_shape(entries: Sequence[Any], order: Order) -> list[Any]:
    """Rearrange one entry for each axis, such as a shape, to follow the stored tensor's axes."""
    return [entries[order.index(axis)] for axis in range(len(order))]


def is_reshape_target(shape: Sequence[int | None]) -> bool:
    return shape.count(None) <= 1 and 0 not in shape


class Layout:
    """A rule gets a node with a pending input. It emits the node and returns True, or returns False."""

    def __init__(self, build: OnnxBuilder, rules: Mapping[str, Callable[[Any, Layout], bool]]) -> None:
        self.build = build
        self.rules = rules
        self.results: set[str] = set()  # the tensors that a graph or a branch returns
        self._pending: dict[str, tuple[Tensor, Order]] = {}
        self._emitted: ChainMap[tuple[str, Order], Tensor] = ChainMap()

    def settle(self, graph: Any) -> None:
        graphs = [graph, *(inner for node in walk(graph) for inner in subgraphs(node))]
        self.results = {tensor.name for each in graphs for tensor in each.outputs}
        self._run(graph)

    def _run(self, graph: Any) -> None:
        outside, self.build.nodes = self.build.nodes, []
        self._emitted = self._emitted.new_child()
        for node in graph.nodes:
            self.build.name = node.name
            if node.op == "Transpose" and "perm" in node.attrs:
                stored, order = self._pending.get(node.inputs[0].name, (node.inputs[0], range(len(node.attrs["perm"]))))
                self.defer(node.outputs[0], stored, [order[axis] for axis in node.attrs["perm"]])
                continue
            rule = self.rules.get(node.op)
            if not (rule and any(map(self.order_of, node.inputs)) and rule(node, self)):
                node.inputs = [self.plain(tensor) for tensor in node.inputs]
                for inner in subgraphs(node):
                    self._run(inner)
                self.build.nodes.append(node)
        graph.outputs = [self.plain(tensor) for tensor in graph.outputs]
        self._emitted = self._emitted.parents
        graph.nodes, self.build.nodes = self.build.nodes, outside

    def defer(self, tensor: Tensor, stored: Tensor, order: Sequence[int]) -> None:
        self._pending[tensor.name] = stored, tuple(order)

    def order_of(self, tensor: Tensor) -> Order:
        """Return the pending order, or () if the tensor is stored as it is meant."""
        _, order = self._pending.get(tensor.name, (tensor, ()))
        return () if order == tuple(sorted(order)) else order

    def stored(self, tensor: Tensor) -> tuple[Tensor, Order]:
        return self._pending.get(tensor.name, (tensor, ()))

    def plain(self, tensor: Tensor) -> Tensor:
        if tensor.name not in self._pending:
            return tensor
        return self.stored_as(tensor, tuple(sorted(self._pending[tensor.name][1])))

    def stored_as(self, tensor: Tensor, wanted: Order) -> Tensor:
        """Return the tensor that, with the order `wanted` pending, stands for this one."""
        stored, order = self._pending.get(tensor.name, (tensor, tuple(sorted(wanted))))
        if order == wanted:
            return stored
        step = tuple(order[wanted.index(axis)] for axis in range(len(wanted)))
        if (stored.name, step) not in self._emitted:
            shape = tensor.shape and stored_shape(tensor.shape, wanted)
            moved = [axis for axis, size in zip(step, shape or [None] * len(step)) if size != 1]
            if not isinstance(stored, Constant) and shape and moved == sorted(moved) and is_reshape_target(shape):
                result = self.build.op("Reshape", stored, [size or -1 for size in shape], shape=shape)
            else:
                result = self.build.op("Transpose", stored, perm=list(step), shape=shape)
            self._emitted[stored.name, step] = result
        return self._emitted[stored.name, step]

    def emit(self, node: Any, inputs: Sequence[Any], order: Sequence[int], **attrs: Any) -> bool:
        """Emit the node on stored tensors, with `order` pending on its outputs."""
        order = tuple(order)
        shapes = [
            stored_shape(t.shape, order) if t.shape and len(t.shape) == len(order) else None for t in node.outputs
        ]
        for tensor, stored in zip(node.outputs, self.build.node(node.op, inputs, shapes, {**node.attrs, **attrs})):
            self.defer(tensor, stored, order)
        return True
