"""Nodes through which data enters a graph: placeholders, and the ends of input pipelines."""

from __future__ import annotations

from typing import Any

from trtprep.freeze.nodes import SourceNode
from trtprep.graph.ir import Shape
from trtprep.tfbridge.ops import dtype_name, op_def, read_shape

PLACEHOLDERS = ("Placeholder", "PlaceholderV2")
_PIPELINES = ("IteratorGetNext", "IteratorGetNextSync")
# Up to this GraphDef version, an empty shape also stood for an unknown one.
_LAST_VERSION_WITHOUT_SCALARS = 21


def is_feed(node: SourceNode) -> bool:
    return node.op in PLACEHOLDERS or node.op in _PIPELINES or node.op.startswith("QueueDequeue")


def is_scalar_feed(node: SourceNode) -> bool:
    return node.op.startswith("Placeholder") and (declared_shape(node, 0) == () or output_dtype(node, 0) == "bool")


def declared_shape(node: SourceNode, port: int) -> Shape:
    if node.op in _PIPELINES:
        return read_shape(node.attrs["output_shapes"].list.shape[port])
    return read_shape(node.attrs["shape"].shape) if "shape" in node.attrs else None


def is_ambiguous_scalar(node: SourceNode, graph_def: Any) -> bool:
    is_old = graph_def.versions.producer <= _LAST_VERSION_WITHOUT_SCALARS
    return is_old and node.op in PLACEHOLDERS and declared_shape(node, 0) == ()


def output_dtypes(node: SourceNode) -> list[str] | None:
    """Return the dtype of each output, or None if TensorFlow does not know the op."""
    if (definition := op_def(node.op)) is None:
        return None
    attrs = {attr.name: attr.default_value for attr in definition.attr} | dict(node.attrs)
    enums = []
    for argument in definition.output_arg:
        if argument.type_list_attr:
            enums += attrs[argument.type_list_attr].list.type
        else:
            count = attrs[argument.number_attr].i if argument.number_attr else 1
            enums += [attrs[argument.type_attr].type if argument.type_attr else argument.type] * count
    return [dtype_name(enum) if enum else "float32" for enum in enums]


def output_dtype(node: SourceNode, port: int) -> str:
    if dtypes := output_dtypes(node):
        return dtypes[port]
    return dtype_name(node.attrs["T"].type) if "T" in node.attrs and node.attrs["T"].type else "float32"
