"""Shape inference, one node at a time: TensorFlow's shape functions for ops, and ours for regions."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from trtprep.errors import ConversionError, first_line
from trtprep.graph.ir import Graph, Node, Shape, Value
from trtprep.graph.model import Model
from trtprep.options.shapes import Dimensions
from trtprep.tfbridge import contents, lists
from trtprep.tfbridge.ops import Attribute, all_attrs, make_node_def

# How TensorFlow refuses a node. The last two are for a node with too few or too many inputs.
_REFUSALS = (ValueError, TypeError, tf.errors.OpError, IndexError, AssertionError)
# TensorFlow's message quotes the whole node before it gives the input shapes.
_QUOTED_NODE = r" for '\{\{node.*?' with input shapes:"


class Operand(NamedTuple):
    """A tensor as a shape function sees it."""

    dtype: str
    shape: Shape = None
    entries: tuple[float | None, ...] | None = None  # its elements, where they are known


class ShapeError(ConversionError):
    """A node's inputs don't fit it."""

    def __init__(self, node: Node, reason: str) -> None:
        super().__init__(
            f"node '{node.name}' ({node.op}) can't take its inputs: {reason}.",
            "Check that each input has the shape that the model was made for; --input NAME=SHAPE sets it.",
        )
        self.node = node
        self.reason = reason


def infer_graph(graph: Graph) -> None:
    for node in graph.members:
        infer_node(node)


def infer_at(model: Model, ranges: Mapping[str, Dimensions], corner: str) -> None:
    """Infer for the inputs' "min", "opt" or "max" shapes. With "fixed", dimensions that have a range are open."""
    for name, dimensions in ranges.items():
        model.inputs[name].shape = shape_at(dimensions, corner)
    infer_graph(model.graph)


def shape_at(dimensions: Dimensions, corner: str) -> tuple[int | None, ...]:
    """Return the "min", "opt", "max" or "fixed" size of each dimension. One that has no range stays open."""
    return tuple(None if size is None else getattr(size, corner) for size in dimensions)


def infer_node(node: Node) -> None:
    """Set the dtype, shape and known contents of the node's outputs from its inputs."""
    if node.op in ("Const", "State"):
        node.set_types([(node.attrs["value"].dtype, node.attrs["value"].shape)])
    elif node.op == "If":
        _infer_if(node)
    elif node.op == "While":
        _infer_while(node)
    elif node.op == "Onnx":
        for region in node.regions.values():
            infer_graph(region)
        node.set_types(node.attrs["types"])
    elif node.op == "Suppress":
        _infer_suppress(node)
    elif node.op == "Plugin":
        _infer_plugin(node)
    elif node.op == "Identity":
        node.set_types([(node.inputs[0].dtype, node.inputs[0].shape)])
        node.output.is_empty_list = node.inputs[0].is_empty_list
    elif node.op != "Update":  # which has no outputs
        node.set_types(_ask_tensorflow(node))
        lists.refine(node)
        if node.op.startswith("LookupTableFind") and node.inputs[2].rank == 0:
            # A scalar default means one value for each key. TensorFlow would learn that from the table's handle.
            node.output.shape = node.inputs[1].shape
    contents.propagate(node)


def _infer_suppress(node: Node) -> None:
    """Non-max suppression returns the indices of the boxes that it keeps, their scores, and their count."""
    scores = node.inputs[1]
    batch = (scores.shape or ())[:-1]
    kept = (*batch, node.attrs["most"])
    node.set_types([("int32", kept), ("float32", kept), ("int32", batch)])


def _infer_plugin(node: Node) -> None:
    """A plugin's outputs are like those of the graph that it stands for."""
    stand_in = node.attrs["stand_in"]
    for param, value in zip(node.attrs["reads"], node.inputs):
        param.shape = value.shape
    infer_graph(stand_in)
    node.set_types([(value.dtype, value.shape) for value in stand_in.results])


def _infer_if(node: Node) -> None:
    for region in node.regions.values():
        infer_graph(region)
    then = node.regions["then"].results
    otherwise = node.regions["else"].results
    predicate = node.inputs[0].known
    if predicate is not None and predicate.size == 1:  # only the branch that is taken counts
        if predicate.item():
            otherwise = then
        else:
            then = otherwise
    node.set_types([(a.dtype, lists.either_shape(a, b)) for a, b in zip(then, otherwise)])
    for output, a, b in zip(node.outputs, then, otherwise):
        output.known = a.known if a is b else None


def _infer_while(node: Node) -> None:
    """Start from the initial shapes, and widen them until they hold for every iteration."""
    body, cond = node.regions["body"], node.regions["cond"]
    for param, initial in zip(body.params, node.inputs):
        param.shape, param.is_empty_list = initial.shape, initial.is_empty_list
    changed = True
    while changed:
        infer_graph(body)
        changed = False
        for param, result in zip(body.params, body.results):
            shape = lists.either_shape(param, result)
            stays_empty = param.is_empty_list and result.is_empty_list
            if shape != param.shape or stays_empty != param.is_empty_list:
                param.shape = shape
                param.is_empty_list = stays_empty
                changed = True
    for param, carried in zip(cond.params, body.params):
        param.shape = carried.shape
    infer_graph(cond)
    node.set_types([(param.dtype, param.shape) for param in body.params])


def _ask_tensorflow(node: Node) -> tuple[tuple[str, Shape], ...]:
    """Return the dtype and shape of each output, as the op's own shape function gives them."""
    attrs = tuple(node.attrs.items())
    try:
        return _shape_function(node.op, attrs, tuple(operand_of(value, node.op) for value in node.inputs))
    except _REFUSALS as error:
        reason = re.sub(_QUOTED_NODE, ", with input shapes", first_line(error, most=5000))
    # A branch may be written for shapes that never reach it, so ask again with the types alone.
    if node.branches():
        try:
            return _shape_function(node.op, attrs, tuple(Operand(value.dtype) for value in node.inputs))
        except _REFUSALS:
            pass
    raise ShapeError(node, first_line(reason))


def output_shapes(node: Node, operands: Sequence[Operand]) -> list[Shape] | None:
    """Return the shapes that the node's outputs would have for other inputs, or None if it refuses those."""
    try:
        return [shape for _, shape in _shape_function(node.op, tuple(node.attrs.items()), tuple(operands))]
    except _REFUSALS:
        return None


def operand_of(value: Value, op: str) -> Operand:
    if value.dtype in ("variant", "resource"):
        return Operand(value.dtype, shape=())
    # Range is the one op whose shape depends on the values of floats.
    if value.known is not None and (value.dtype.startswith("int") or op == "Range"):
        return Operand(value.dtype, value.shape, tuple(value.known.ravel().tolist()))
    if value.entries is not None and value.rank == 1:
        numbers = tuple(entry if isinstance(entry, int) else None for entry in value.entries)
        return Operand(value.dtype, value.shape, numbers)
    return Operand(value.dtype, value.shape)


@functools.lru_cache(maxsize=20_000)
def _shape_function(
    op: str, attrs: tuple[tuple[str, Attribute], ...], operands: tuple[Operand, ...]
) -> tuple[tuple[str, Shape], ...]:
    with tf.Graph().as_default() as graph:
        inputs = [_stand_in(operand) for operand in operands]
        node_def = make_node_def(op, "asked", all_attrs(op, dict(attrs), [operand.dtype for operand in operands]))
        operation = tf.Operation.from_node_def(node_def, graph, inputs)
    return tuple(
        (output.dtype.base_dtype.name, None if output.shape.rank is None else tuple(output.shape.as_list()))
        for output in operation.outputs
    )


def _stand_in(operand: Operand) -> tf.Tensor:
    """Add a tensor to the default graph that tells a shape function all that is known of the operand."""
    dtype, shape, entries = operand
    if entries is None:
        return tf.raw_ops.Placeholder(dtype=dtype, shape=shape)
    if None not in entries:
        return tf.constant(entries, dtype, shape)
    # Shape functions look through a Pack for the entries that are constant.
    scalars = [Operand(dtype, (), None if entry is None else (entry,)) for entry in entries]
    return tf.raw_ops.Pack(values=[_stand_in(scalar) for scalar in scalars])
