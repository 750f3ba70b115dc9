"""Read a .tflite file into the objects of TensorFlow's schema, and refuse one that is damaged or too large."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterable, Sized
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from trtprep.errors import InputError, first_line
from trtprep.graph.kinds import ops
from trtprep.graph.order import CycleError, postorder
from trtprep.options.shapes import format_shape
from trtprep.sources.limits import MOST_NODES, MOST_UNSTORED_BYTES, check_size, too_many_nodes, too_much_unstored
from trtprep.tfbridge.private import tflite_schema

schema = tflite_schema()
# The schema's generated classes have no annotations.
Model: TypeAlias = Any
Subgraph: TypeAlias = Any
Tensor: TypeAlias = Any
Operator: TypeAlias = Any

ABSENT = -1  # an optional input that is left out
_SMALLEST_TABLE = 8  # bytes: its place in a list, and its own offset
_MOST_RANK = 16
_FLOAT_BYTES = 4
# What reading raises if an offset or a length points outside the file.
_DAMAGE = (struct.error, IndexError, ValueError, TypeError, OverflowError, AssertionError)
_READ_AS_THEY_ARE = ops(
    """float16 float32 float64 bfloat16 int8 int16 int32 int64 uint8 uint16 uint32 uint64 bool complex64 complex128
    string resource variant"""
)
_DTYPES = {name.upper(): name for name in _READ_AS_THEY_ARE} | {"INT4": "int8"}  # once it is unpacked


class Damaged(Exception):
    """What is wrong with the file, as a clause."""


def names_in(enum: type) -> dict[int, str]:
    """Return the name of each value of one of the schema's enums."""
    return {number: name for name, number in vars(enum).items() if isinstance(number, int)}


TYPE_NAMES = names_in(schema.TensorType)
_OP_NAMES = names_in(schema.BuiltinOperator)


def damaged(path: Path, reason: object) -> InputError:
    return InputError(f"'{path}' is a damaged or truncated TFLite file: {reason}.", "Download or convert it again.")


def read_model(path: Path) -> Model:
    """Return the model. Its buffers are views of the file's bytes."""
    content = path.read_bytes()
    try:
        root = schema.Model.GetRootAs(content, 0)
        _check_counts(root, len(content))
        model = schema.ModelT.InitFromObj(root)
        _attach_outside_buffers(model, content)
        _check_model(model)
    except Damaged as reason:
        raise damaged(path, reason) from None
    except _DAMAGE as error:
        raise damaged(path, f"a part of it lies outside the file ({first_line(error, 80)})") from None
    return model


def ints(vector: Iterable[int] | None) -> list[int]:
    """Return one of the schema's vectors, which are None where they are empty."""
    return [] if vector is None else [int(each) for each in vector]


def text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")


def op_name(model: Model, operator: Operator) -> str:
    """Return the name of a builtin op, such as CONV_2D, or of a custom one."""
    code = model.operatorCodes[operator.opcodeIndex]
    number = max(code.builtinCode, code.deprecatedBuiltinCode)  # old files have only the second
    name = _OP_NAMES.get(number, f"builtin op {number}")
    return text(code.customCode) if name == "CUSTOM" else name


def graphs_called_by(operator: Operator) -> list[int]:
    """Return the positions of the graphs that a loop, a branch or a call runs."""
    options = operator.builtinOptions or getattr(operator, "builtinOptions2", None)
    return [position for name, position in vars(options).items() if name.endswith("SubgraphIndex")] if options else []


def dtype_of(tensor: Tensor) -> str:
    name = TYPE_NAMES.get(tensor.type, f"number {tensor.type}")
    if name not in _DTYPES:
        cause = f"the tensor '{text(tensor.name)}' has the type {name}, which trtprep can't read."
        raise InputError(cause, "Convert the model to TFLite again, in floats or in 8 bits.")
    return _DTYPES[name]


def shape_of(tensor: Tensor) -> list[int | None]:
    """Return the shape, with None for each size that its signature leaves open."""
    return [None if size < 0 else size for size in ints(tensor.shapeSignature) or ints(tensor.shape)]


def stored_bytes(model: Model, tensor: Tensor) -> np.ndarray | None:
    data = model.buffers[tensor.buffer].data if tensor.buffer else None
    return data if data is not None and len(data) else None


def _check_counts(root: Any, file_size: int) -> None:
    """A few bytes can declare a list of millions. Count before anything is unpacked."""
    most = file_size // _SMALLEST_TABLE
    count = root.SubgraphsLength() + root.BuffersLength() + root.OperatorCodesLength() + root.SignatureDefsLength()
    for position in range(root.SubgraphsLength()):
        if count > most:
            break
        count += root.Subgraphs(position).TensorsLength() + root.Subgraphs(position).OperatorsLength()
    if count > most:
        raise Damaged(f"it declares {count:,} parts in {file_size:,} bytes")
    if count > MOST_NODES:
        raise too_many_nodes()


def _attach_outside_buffers(model: Model, content: bytes) -> None:
    """A file of over 2 GB keeps its weights after the flatbuffer, at the offsets that it states."""
    for buffer in model.buffers or ():
        if getattr(buffer, "offset", 0) > 1:  # 1 only marks a buffer as unused
            buffer.data = np.frombuffer(content, "uint8", buffer.size, buffer.offset)
            buffer.offset = buffer.size = 0


def _check_model(model: Model) -> None:
    if not model.subgraphs:
        raise Damaged("it has no graph")
    model.buffers, model.operatorCodes = model.buffers or [None], model.operatorCodes or []
    unstored = 0
    read_buffers: set[int] = set()
    for graph in model.subgraphs:
        graph.tensors, graph.operators = graph.tensors or [], graph.operators or []
        _check_positions([*ints(graph.inputs), *ints(graph.outputs)], graph.tensors, "tensor")
        for operator in graph.operators:
            read = [each for each in ints(operator.inputs) if each != ABSENT]
            _check_positions([*read, *ints(operator.outputs)], graph.tensors, "tensor")
            _check_positions([operator.opcodeIndex], model.operatorCodes, "op")
            _check_parts(model, operator)
        for tensor in graph.tensors:
            _check_tensor(model, tensor)
            is_a_copy = tensor.buffer in read_buffers and stored_bytes(model, tensor) is not None
            if is_a_copy or tensor.sparsity is not None or tensor.isVariable:
                unstored += _FLOAT_BYTES * math.prod(map(abs, ints(tensor.shape)))
            read_buffers.add(tensor.buffer)
            if unstored > MOST_UNSTORED_BYTES:
                raise too_much_unstored(text(tensor.name), unstored)
    _check_calls(model)
    for signature in model.signatureDefs or ():
        _check_positions([signature.subgraphIndex], model.subgraphs, "graph")
        named = [each.tensorIndex for each in (*(signature.inputs or ()), *(signature.outputs or ()))]
        _check_positions(named, model.subgraphs[signature.subgraphIndex].tensors, "tensor")


def _check_positions(positions: Iterable[int], among: Sized, what: str) -> None:
    for position in positions:
        if not 0 <= position < len(among):
            raise Damaged(f"it refers to {what} {position}, and has {len(among)}")


def _check_parts(model: Model, operator: Operator) -> None:
    """A split states how many parts it makes, and memory would be taken for each."""
    outputs = len(ints(operator.outputs))
    parts = getattr(operator.builtinOptions, "numSplits", getattr(operator.builtinOptions, "num", outputs))
    if parts != outputs:
        raise Damaged(f"an op {op_name(model, operator)} makes {parts:,} parts, and has {outputs} outputs")


def _check_calls(model: Model) -> None:
    """A graph is written out for each op that runs it, so a few that run each other twice make millions of ops."""
    called = [[at for each in graph.operators for at in graphs_called_by(each)] for graph in model.subgraphs]
    for positions in called:
        _check_positions(positions, called, "graph")
    counts: dict[int, int] = {}
    try:
        for position in postorder(range(len(called)), called.__getitem__):
            counts[position] = len(model.subgraphs[position].operators) + sum(counts[at] for at in called[position])
            if counts[position] > MOST_NODES:
                raise too_many_nodes()
    except CycleError as error:
        raise Damaged(f"its graph {error.member} runs itself") from None


def _check_tensor(model: Model, tensor: Tensor) -> None:
    name = text(tensor.name)
    _check_positions([tensor.buffer], model.buffers, "buffer")
    if any(each is not None and len(each) > _MOST_RANK for each in (tensor.shape, tensor.shapeSignature)):
        raise Damaged(f"the tensor '{name}' has over {_MOST_RANK} axes")
    shape = ints(tensor.shape)
    if min(shape, default=0) < -1:
        raise Damaged(f"the tensor '{name}' has the shape {format_shape(shape)}")
    check_size(name, map(abs, shape))
    check_size(name, shape_of(tensor))
