"""Copies of a TFLite model, for the interpreter to run, that differ in what some ops read."""

from __future__ import annotations

import copy
from collections.abc import Collection

import numpy as np

from trtprep.graph.kinds import ops
from trtprep.sources.tflite.constants import Quantisation, quantisation_of
from trtprep.sources.tflite.flatbuffer import ABSENT, Model, Operator, Subgraph, dtype_of, ints, op_name, schema

# Given floats and quantised weights, these quantise the floats too, by the range that each call finds.
_QUANTISE_ON_THE_FLY = ops(
    """CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV FULLY_CONNECTED BATCH_MATMUL SVDF LSTM RNN UNIDIRECTIONAL_SEQUENCE_LSTM
    UNIDIRECTIONAL_SEQUENCE_RNN BIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_RNN"""
)
_MOST_STEPS = 2**30  # well within an int32, and far outside any quantised range


def with_float_weights(model: Model) -> Model:
    """Return the model with TFLite's own DEQUANTIZE before each dynamic-range layer, or itself if it has none."""
    if not any(_quantised_weights(model, graph, each) for graph in model.subgraphs for each in graph.operators):
        return model
    variant = copy.copy(model)
    variant.operatorCodes = list(model.operatorCodes)
    dequantise, densify = (_add_code(variant, name) for name in ("DEQUANTIZE", "DENSIFY"))
    variant.subgraphs = [_dequantising(model, graph, dequantise, densify) for graph in model.subgraphs]
    return variant


def without_overflow(model: Model) -> Model:
    """Return the model with a clip before each QUANTIZE of floats, which changes only results that are undefined.

    That kernel counts steps in an int32 before it clamps them. A larger count may land at the wrong end.
    """
    if not any(_steps_for_floats(model, graph, each) for graph in model.subgraphs for each in graph.operators):
        return model
    variant = copy.copy(model)
    variant.operatorCodes, variant.buffers = list(model.operatorCodes), list(model.buffers)
    minimum, maximum = (_add_code(variant, name) for name in ("MINIMUM", "MAXIMUM"))
    variant.subgraphs = [_clipping(variant, graph, minimum, maximum) for graph in model.subgraphs]
    return variant


def with_readers_fed(model: Model, position: int, tensors: Collection[int]) -> tuple[Model, dict[int, int]]:
    """Return the model with each reader of these tensors reading a new input, and the position of each such input."""
    graph = copy.copy(model.subgraphs[position])
    graph.tensors = list(graph.tensors)
    fed = {each: _add_like(graph, each) for each in tensors}
    graph.operators = [_reading(operator, fed) for operator in graph.operators]
    graph.inputs = [*ints(graph.inputs), *fed.values()]
    variant = copy.copy(model)
    variant.subgraphs = [graph if at == position else each for at, each in enumerate(model.subgraphs)]
    return variant, fed


def _quantised_weights(model: Model, graph: Subgraph, operator: Operator) -> list[int]:
    if op_name(model, operator) not in _QUANTISE_ON_THE_FLY:
        return []
    if dtype_of(graph.tensors[operator.outputs[0]]) != "float32":
        return []
    return [each for each in ints(operator.inputs) if each != ABSENT and quantisation_of(graph.tensors[each])]


def _dequantising(model: Model, original: Subgraph, dequantise: int, densify: int) -> Subgraph:
    graph = copy.copy(original)
    graph.tensors, graph.operators = list(original.tensors), []
    for operator in original.operators:
        floats = {}
        for position in _quantised_weights(model, original, operator):
            dense = position if graph.tensors[position].sparsity is None else _add_op(graph, densify, position)
            floats[position] = _add_op(graph, dequantise, dense)
            graph.tensors[-1].type, graph.tensors[-1].quantization = schema.TensorType.FLOAT32, None
        graph.operators.append(_reading(operator, floats))
    return graph


def _steps_for_floats(model: Model, graph: Subgraph, operator: Operator) -> Quantisation | None:
    """If the op is a QUANTIZE of floats, return how it quantises them."""
    if op_name(model, operator) != "QUANTIZE" or dtype_of(graph.tensors[operator.inputs[0]]) != "float32":
        return None
    return quantisation_of(graph.tensors[operator.outputs[0]])


def _clipping(model: Model, original: Subgraph, minimum: int, maximum: int) -> Subgraph:
    """Return a copy of the graph with the clips. Their limits are added to the model's buffers."""
    graph = copy.copy(original)
    graph.tensors, graph.operators = list(original.tensors), []
    for operator in original.operators:
        clipped = {}
        if steps := _steps_for_floats(model, original, operator):
            floats = int(operator.inputs[0])
            limit = min(_MOST_STEPS * float(steps.scale.max()), float(np.finfo("float32").max))
            capped = _add_op(graph, minimum, floats, _add_scalar(model, graph, limit))
            clipped[floats] = _add_op(graph, maximum, capped, _add_scalar(model, graph, -limit))
        graph.operators.append(_reading(operator, clipped))
    return graph


def _add_op(graph: Subgraph, code: int, *inputs: int) -> int:
    """Add an op whose result is like its first input, and return the position of that result."""
    operator = schema.OperatorT()
    operator.opcodeIndex, operator.inputs, operator.outputs = code, list(inputs), [_add_like(graph, inputs[0])]
    graph.operators.append(operator)
    return int(operator.outputs[0])


def _add_scalar(model: Model, graph: Subgraph, number: float) -> int:
    buffer, tensor = schema.BufferT(), schema.TensorT()
    buffer.data = np.array([number], "float32").view("uint8")
    tensor.type, tensor.shape, tensor.buffer = schema.TensorType.FLOAT32, [], len(model.buffers)
    model.buffers.append(buffer)
    graph.tensors.append(tensor)
    return len(graph.tensors) - 1


def _add_code(model: Model, name: str) -> int:
    code = schema.OperatorCodeT()
    code.builtinCode = code.deprecatedBuiltinCode = getattr(schema.BuiltinOperator, name)
    model.operatorCodes.append(code)
    return len(model.operatorCodes) - 1


def _add_like(graph: Subgraph, position: int) -> int:
    """Add a tensor of the same shape and type that holds no values, and return its position."""
    tensor = copy.copy(graph.tensors[position])
    tensor.buffer, tensor.sparsity = 0, None
    graph.tensors.append(tensor)
    return len(graph.tensors) - 1


def _reading(operator: Operator, instead: dict[int, int]) -> Operator:
    changed = copy.copy(operator)
    changed.inputs = [instead.get(each, each) for each in ints(operator.inputs)]
    return changed
