"""TFLite's loops, branches, calls and resource variables."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from trtprep.errors import ConversionError
from trtprep.sources.tflite.lists import is_blank, new_list, stacked, write_between
from trtprep.sources.tflite.op import NotTranslated, Op, Operand, Rules
from trtprep.sources.tflite.variables import Variable

Tensors = dict[int, tf.Tensor]  # by their places among an op's inputs, or among the variables


class _TranslateAgain(Exception):
    """A graph changes more than was assumed when its translation began."""


def _call_apart(
    op: Op, graph: int, inputs: Sequence[Operand], values: Mapping[int, tf.Tensor]
) -> tuple[list[tf.Tensor], Tensors]:
    """Translate a graph in which some variables have these values, and leave all variables as they were.

    Return its outputs, and the last values of those variables and of any others that it writes.
    """
    variables = op.variables.all
    before = {place: each.written for place, each in enumerate(variables)}
    try:
        for place, value in values.items():
            variables[place].written = value
        outputs = op.call(graph, inputs)
        after = {place: each.written for place, each in enumerate(variables) if each.written is not before.get(place)}
    finally:
        for place, each in enumerate(variables):
            each.written = before.get(place)
    if any(each.has_value for each in variables[len(before) :]):
        raise NotTranslated("with a recurrent op inside")
    if not all(variables[place].has_value for place in after):
        raise NotTranslated("that writes a variable which has no first value")
    return outputs, after


def _is_unchanged(operand: Operand, result: tf.Tensor) -> bool:
    if isinstance(operand, np.ndarray):
        return result.op.type == "Const" and np.array_equal(tf.get_static_value(result), operand)
    return result is operand


class _Loop:
    """Finds what a WHILE carries, and in which shapes, by translating its body until that shows nothing new.

    The op lists weights and resources among what it carries, and the shapes that files state for it are often wrong.
    """

    def __init__(self, op: Op, inputs: Sequence[Operand]) -> None:
        self.op, self.inputs = op, inputs
        # A counter or a blank list is never taken for a constant, not even on trial.
        self.shapes = {
            place: tf.TensorShape(each.shape)
            for place, each in enumerate(inputs)
            if op.dtypes[place] != "resource" and (is_blank(each) or (isinstance(each, np.ndarray) and each.size == 1))
        }
        self.lists: set[int] = set()  # the places of the tensors that are carried as lists of their rows
        self.variable_shapes: dict[int, tf.TensorShape] = {}

    def outputs(self) -> list[Operand]:
        variables = self.op.variables.all
        while True:
            tensors = {
                place: (new_list if place in self.lists else tf.convert_to_tensor)(self.inputs[place])
                for place in self.shapes
            }
            values = {place: variables[place].read() for place in self.variable_shapes}
            shapes = [dict(self.shapes), dict(self.variable_shapes)]
            with contextlib.suppress(_TranslateAgain):
                tensors, values = tf.while_loop(self._goes_on, self._step, [tensors, values], shapes)
                for place, value in values.items():
                    variables[place].write(value)
                return self._operands(tensors)

    def _operands(self, tensors: Tensors) -> list[Operand]:
        """Return all that the op carries, as its graphs take it."""
        return [
            stacked(tensors[place], each) if place in self.lists else tensors.get(place, each)
            for place, each in enumerate(self.inputs)
        ]

    def _goes_on(self, tensors: Tensors, values: Tensors) -> tf.Tensor:
        outputs, after = _call_apart(self.op, self.op.options.condSubgraphIndex, self._operands(tensors), values)
        if any(value is not values.get(place) for place, value in after.items()):
            raise NotTranslated("whose condition writes a variable")
        return tf.reshape(outputs[0], [])

    def _step(self, tensors: Tensors, values: Tensors) -> list[Tensors]:
        operands = self._operands(tensors)
        outputs, after = _call_apart(self.op, self.op.options.bodySubgraphIndex, operands, values)
        changed = {
            place: result
            for place, (operand, result) in enumerate(zip(operands, outputs, strict=True))
            if place in tensors or not _is_unchanged(operand, result)
        }
        writes = {
            place: write
            for place in tensors
            if is_blank(self.inputs[place]) and (write := write_between(operands[place], outputs[place]))
        }
        shapes = {
            place: tf.TensorShape([]) if place in writes else _covering(operands[place].shape, result)
            for place, result in changed.items()
        }
        variable_shapes = {
            place: _covering(self.variable_shapes.get(place, self.op.variables.all[place].read().shape), after[place])
            for place in after
        }
        if (shapes, set(writes), variable_shapes) != (self.shapes, self.lists, self.variable_shapes):
            self.shapes, self.lists, self.variable_shapes = shapes, set(writes), variable_shapes
            raise _TranslateAgain
        for place, (index, item) in writes.items():
            changed[place] = tf.raw_ops.TensorListSetItem(input_handle=tensors[place], index=index, item=item)
        return [changed, after]


def _covering(shape: Sequence[int | None], tensor: tf.Tensor) -> tf.TensorShape:
    return tf.TensorShape(shape).most_specific_compatible_shape(tensor.shape)


def _branch(op: Op, condition: Operand, *inputs: Operand) -> list[tf.Tensor]:
    """Both branches also give each variable that either of them writes."""
    variables = op.variables.all
    values: Tensors = {}
    written: set[int] = set()

    def side(option: str) -> tuple[list[tf.Tensor], Tensors]:
        outputs, after = _call_apart(op, op.option(option), inputs, {})
        if not written.issuperset(after):
            written.update(after)
            raise _TranslateAgain
        return outputs, values | after

    while True:
        values = {place: variables[place].read() for place in sorted(written)}
        with contextlib.suppress(_TranslateAgain):
            outputs, values = tf.cond(
                tf.reshape(condition, []), lambda: side("thenSubgraphIndex"), lambda: side("elseSubgraphIndex")
            )
            for place, value in values.items():
                variables[place].write(value)
            return tf.nest.flatten(outputs)


def _initialise(op: Op) -> list[tf.Tensor]:
    """The graph that runs once gives the variables their first values."""
    op.variables.is_initialising = True
    try:
        op.call(op.option("initSubgraphIndex"), [])
    finally:
        op.variables.is_initialising = False
    return []


def _variable(op: Op, handle: Operand) -> Variable:
    place = tf.get_static_value(handle)
    if place is None:
        raise NotTranslated("of a variable that is chosen at run time")
    return op.variables.all[int(place)]


def _read(op: Op, handle: Operand) -> tf.Tensor:
    variable = _variable(op, handle)
    if not variable.has_value:
        raise NotTranslated("of a variable that has no first value")
    return variable.read()


def _assign(op: Op, handle: Operand, value: Operand) -> list[tf.Tensor]:
    try:
        variable = _variable(op, handle)
    except NotTranslated as reason:  # with no output, nothing could stand for the op and be refused later
        raise ConversionError(f"the model has an {op.name}{reason.detail}.", "Keep that state outside it.") from None
    variable.write(value)
    return []


RULES: Rules = {
    "WHILE": lambda op, *inputs: _Loop(op, inputs).outputs(),
    "IF": _branch,
    "CALL_ONCE": _initialise,
    "ASSIGN_VARIABLE": _assign,
    "READ_VARIABLE": _read,
    "VAR_HANDLE": lambda op: op.variables.handle(op.options.container, op.options.sharedName),
    "STABLEHLO_COMPOSITE": lambda op, *inputs: op.call(op.options.decompositionSubgraphIndex, inputs),
}
