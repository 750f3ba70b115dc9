"""Refuse, before any long work, a model that would grow past all reason once it is expanded."""

from __future__ import annotations

import math
from collections.abc import Iterable

import tensorflow as tf

from trtprep.errors import ConversionError
from trtprep.graph.ir import Graph
from trtprep.options.shapes import format_shape
from trtprep.tfbridge.ops import dtype_name
from trtprep.tfbridge.private import TensorProto

MOST_NODES = 2_000_000
MOST_NESTING = 24  # protobuf reads an ONNX file to a depth of about 30
MOST_ELEMENTS = 2**31  # in one tensor
MOST_UNSTORED_BYTES = 2**31  # that constants declare beyond what the file stores
_SMALL = 2**16  # a constant of up to this many elements is not counted
_MOST_PACKING = 4  # a constant that is stored in full may take this many times more bytes in memory than in the file
_POINTER_BYTES = 8  # for each element of a type with no size of its own, such as a string


def too_many_nodes() -> ConversionError:
    return ConversionError(f"with its calls inlined, the model has over {MOST_NODES:,} nodes.", "Split it.")


def too_deep(name: str) -> ConversionError:
    return ConversionError(
        f"loops and branches are nested over {MOST_NESTING} deep at node '{name}'.",
        "Replace a long chain of conditions by tf.switch_case or tf.where.",
    )


def too_much_unstored(name: str, byte_count: int) -> ConversionError:
    return ConversionError(
        f"with the constant '{name}', the file declares {byte_count / 1e9:,.1f} GB that it does not store, "
        f"past the limit of {MOST_UNSTORED_BYTES / 1e9:.1f} GB.",
        "If the file is sound, write that constant as tf.fill.",
    )


def check_size(name: str, shape: Iterable[int | None]) -> None:
    shape = tuple(shape)
    if math.prod(size for size in shape if size is not None) > MOST_ELEMENTS:
        raise ConversionError(
            f"'{name}' is {format_shape(shape)}, past the {MOST_ELEMENTS:,} elements that a tensor may have.",
            "Use smaller sizes, or cut it off with --input or --output.",
        )


def check_tensor_sizes(graph: Graph) -> None:
    computed = [value for node in graph.walk() for value in node.outputs]
    for value in (*graph.params, *computed):
        check_size(value.name, value.shape or ())


def check_constants(tensors: Iterable[tuple[str, TensorProto]]) -> None:
    """Refuse constants that would fill the memory although their file is small.

    A TensorProto may declare any shape and store one number, which is then repeated.
    """
    total = 0
    for name, tensor in tensors:
        count = math.prod(dim.size for dim in tensor.tensor_shape.dim)
        if count > _SMALL and tensor.dtype:
            element_bytes = tf.as_dtype(dtype_name(tensor.dtype)).size or _POINTER_BYTES
            total += max(0, count * element_bytes - _MOST_PACKING * tensor.ByteSize())
        if total > MOST_UNSTORED_BYTES:
            raise too_much_unstored(name, total)
