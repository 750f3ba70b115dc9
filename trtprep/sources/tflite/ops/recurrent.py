"""TFLite's fused recurrent ops. Each keeps its state in variables, which start as zeros."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from trtprep.sources.tflite.constants import Quantisation
from trtprep.sources.tflite.flatbuffer import ints
from trtprep.sources.tflite.op import NotTranslated, Op, Operand, Rules, biased, permuted
from trtprep.sources.tflite.quantised import copied, saturated
from trtprep.sources.tflite.variables import Variable

States = Sequence[tf.Tensor]  # the first is the output
Cell = Callable[[tf.Tensor, States], States]
_LSTM_WEIGHTS = 17  # inputs of the op for one direction, without layer normalisation
_NORM_EPSILON = 1e-8
_INTERMEDIATES = 5  # of an integer LSTM: one for each gate, and its output before any projection


class _Gate(NamedTuple):
    from_input: Operand
    from_output: Operand
    from_cell: Operand  # the peephole
    bias: Operand
    norm_scale: Operand


class _Ranges(NamedTuple):
    """How an integer LSTM holds its values. Each saturates at the ends of its range."""

    unprojected: Quantisation
    output_state: Quantisation
    memory: Quantisation
    result: Quantisation


def _integer_ranges(op: Op) -> _Ranges | None:
    intermediates = ints(op.operator.intermediates)
    if len(intermediates) != _INTERMEDIATES:
        return None
    states = ints(op.operator.inputs)[1 + _LSTM_WEIGHTS :][:2]
    found = [each for each in op.quantisations([intermediates[-1], *states, op.operator.outputs[0]]) if each]
    return _Ranges(*found) if len(found) == len(_Ranges._fields) else None


def _lstm_cell(
    op: Op, weights: Sequence[Operand], norm_scales: Sequence[Operand] = (), ranges: _Ranges | None = None
) -> Cell:
    """The gates are input, forget, cell and output. An input gate that is left out is 1 less the forget gate."""
    peepholes = [*weights[8:10], None, weights[10]]
    gates = list(map(_Gate, weights[:4], weights[4:8], peepholes, weights[11:15], norm_scales or [None] * 4))
    projection, projection_bias = weights[15:]
    present = [gate for gate in gates if gate.from_input is not None]
    is_normalised = gates[1].norm_scale is not None

    def joined(parts: list[Operand]) -> Operand:
        are_constant = all(isinstance(each, np.ndarray) for each in parts)
        return np.concatenate(parts).T if are_constant else tf.transpose(tf.concat(parts, 0))

    kernel, recurrent_kernel = joined([g.from_input for g in present]), joined([g.from_output for g in present])
    bias = None if is_normalised else joined([gate.bias for gate in present])

    def finished(total: tf.Tensor, gate: _Gate, memory: tf.Tensor) -> tf.Tensor:
        if gate.from_cell is not None:
            total += memory * gate.from_cell
        if not is_normalised:
            return total
        mean, variance = tf.nn.moments(total, [1], keepdims=True)
        return (total - mean) * tf.math.rsqrt(variance + _NORM_EPSILON) * gate.norm_scale + gate.bias

    def cell(x: tf.Tensor, states: States) -> States:
        output, memory = states
        totals = tf.split(biased(tf.matmul(x, kernel) + tf.matmul(output, recurrent_kernel), bias), len(present), 1)
        forget = tf.sigmoid(finished(totals[-3], gates[1], memory))
        admit = tf.sigmoid(finished(totals[0], gates[0], memory)) if len(present) == 4 else 1 - forget
        memory = forget * memory + admit * _activated(op, finished(totals[-2], gates[2], memory))
        memory = _clipped(memory, op.options.cellClip)
        if ranges:
            memory = saturated(memory, ranges.memory)
        output = tf.sigmoid(finished(totals[-1], gates[3], memory)) * _activated(op, memory)
        if ranges:
            output = saturated(output, ranges.unprojected)
        if projection is None:
            return copied(output, ranges.unprojected, ranges.output_state) if ranges else output, memory
        output = biased(tf.matmul(output, permuted(projection, [1, 0])), projection_bias)
        output = _clipped(output, op.options.projClip)
        return saturated(output, ranges.output_state) if ranges else output, memory

    return cell


def _activated(op: Op, x: tf.Tensor) -> tf.Tensor:
    return op.activated(x, has_tanh=True)


def _clipped(x: tf.Tensor, limit: float) -> tf.Tensor:
    return tf.maximum(tf.minimum(x, limit), -limit) if limit > 0 else x


def _simple_cell(op: Op, kernel: Operand, recurrent_kernel: Operand, bias: Operand) -> Cell:
    kernel, recurrent_kernel = permuted(kernel, [1, 0]), permuted(recurrent_kernel, [1, 0])

    def cell(x: tf.Tensor, states: States) -> States:
        return [_activated(op, biased(tf.matmul(x, kernel) + tf.matmul(states[0], recurrent_kernel), bias))]

    return cell


def _one_step(cell: Cell, x: tf.Tensor, variables: Sequence[Variable]) -> tf.Tensor:
    states = cell(x, [each.read() for each in variables])
    for variable, state in zip(variables, states):
        variable.write(state)
    return states[0]


def _over_time(
    cell: Cell, x: tf.Tensor, variables: Sequence[Variable], is_time_major: bool, is_backwards: bool = False
) -> tf.Tensor:
    """Run the cell on each step of a sequence, and return its outputs in the sequence's layout."""
    steps = x if is_time_major else tf.transpose(x, [1, 0, 2])
    first = [each.read() for each in variables]
    steps = tf.ensure_shape(steps, [None, first[0].shape[0], None])  # the states fix a batch that a file leaves open
    if is_backwards:
        steps = tf.reverse(steps, [0])
    count = tf.shape(steps)[0]
    inputs = tf.TensorArray(steps.dtype, count, element_shape=steps.shape[1:]).unstack(steps)

    def step(at: tf.Tensor, states: States, outputs: tf.TensorArray) -> tuple[tf.Tensor, States, tf.TensorArray]:
        states = [tf.ensure_shape(new, old.shape) for new, old in zip(cell(inputs.read(at), states), states)]
        return at + 1, states, outputs.write(at, states[0])

    start = 0, first, tf.TensorArray(steps.dtype, count, element_shape=first[0].shape)
    _, last, outputs = tf.while_loop(lambda at, *_: at < count, step, start)
    for variable, state in zip(variables, last):
        variable.write(state)
    result = tf.ensure_shape(outputs.stack(), [steps.shape[0], *first[0].shape])
    if is_backwards:
        result = tf.reverse(result, [0])
    return result if is_time_major else tf.transpose(result, [1, 0, 2])


def _lstm(op: Op, x: Operand, *others: Operand) -> tf.Tensor:
    if op.option("kernelType") or op.option("diagonalRecurrentTensors"):
        raise NotTranslated("in its basic or diagonal form")
    states, norm_scales = others[_LSTM_WEIGHTS : _LSTM_WEIGHTS + 2], others[_LSTM_WEIGHTS + 2 :]
    ranges = _integer_ranges(op)
    cell = _lstm_cell(op, others[:_LSTM_WEIGHTS], norm_scales, ranges)
    if len(x.shape) == 2:
        result = _one_step(cell, x, states)
    else:
        result = _over_time(cell, x, states, op.option("timeMajor", True))
    return copied(result, ranges.output_state, ranges.result) if ranges else result


def _both_ways(op: Op, x: Operand, cells: Sequence[Cell], states: Sequence[Sequence[Variable]]) -> list[tf.Tensor]:
    results = [
        _over_time(cell, x, variables, op.options.timeMajor, is_backwards)
        for cell, variables, is_backwards in zip(cells, states, (False, True))
    ]
    return [tf.concat(results, 2)] if op.options.mergeOutputs else results


def _bidirectional_lstm(op: Op, x: Operand, *others: Operand) -> list[tf.Tensor]:
    forwards, backwards, rest = (
        others[:_LSTM_WEIGHTS],
        others[_LSTM_WEIGHTS : 2 * _LSTM_WEIGHTS],
        others[2 * _LSTM_WEIGHTS :],
    )
    _refuse_second_input(rest[4:])
    return _both_ways(op, x, [_lstm_cell(op, each) for each in (forwards, backwards)], [rest[:2], rest[2:4]])


def _bidirectional_simple(op: Op, x: Operand, *others: Operand) -> list[tf.Tensor]:
    _refuse_second_input(others[8:])
    return _both_ways(
        op, x, [_simple_cell(op, *others[:3]), _simple_cell(op, *others[4:7])], [others[3:4], others[7:8]]
    )


def _refuse_second_input(auxiliary: Sequence[Operand]) -> None:
    if any(each is not None and 0 not in each.shape for each in auxiliary):
        raise NotTranslated("with an auxiliary input")


def _simple(
    op: Op, x: Operand, kernel: Operand, recurrent_kernel: Operand, bias: Operand, state: Variable
) -> tf.Tensor:
    cell = _simple_cell(op, kernel, recurrent_kernel, bias)
    return _one_step(cell, x, [state]) if op.name == "RNN" else _over_time(cell, x, [state], op.options.timeMajor)


def _svdf(op: Op, x: Operand, features: Operand, over_time: Operand, bias: Operand, state: Variable) -> tf.Tensor:
    """Each filter remembers its last few answers, and weighs those. A unit is the sum of `rank` filters."""
    filters, length = over_time.shape
    remembered = tf.reshape(state.read(), [-1, filters, length])
    remembered = tf.concat([remembered[..., 1:], tf.matmul(x, permuted(features, [1, 0]))[..., None]], 2)
    state.write(tf.reshape(remembered, [-1, filters * length]))
    by_unit = tf.reshape(remembered * over_time, [-1, filters // op.options.rank, op.options.rank * length])
    return _activated(op, biased(tf.reduce_sum(by_unit, 2), bias))


RULES: Rules = {
    **dict.fromkeys(("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM"), _lstm),
    **dict.fromkeys(("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN"), _simple),
    "BIDIRECTIONAL_SEQUENCE_LSTM": _bidirectional_lstm,
    "BIDIRECTIONAL_SEQUENCE_RNN": _bidirectional_simple,
    "SVDF": _svdf,
}
