"""TFLite's loops, branches, calls and resource variables."""

from __future__ import annotations

import contextlib

import tensorflow as tf

from trtprep.sources.tflite.op import NotTranslated, Op, Operand, Rule
from trtprep.sources.tflite.variables import Variable


def _loop(op: Op, *inputs: Operand) -> list[tf.Tensor]:
    """The shapes that files state for a loop's tensors are often wrong, so the tightest that hold are searched for."""
    if any(isinstance(each, Variable) for each in inputs):
        raise NotTranslated("that carries a variable")
    start = [tf.convert_to_tensor(each) for each in inputs]

    def goes_on(*carried: tf.Tensor) -> tf.Tensor:
        return tf.reshape(op.call(op.options.condSubgraphIndex, carried)[0], [])

    def step(*carried: tf.Tensor) -> list[tf.Tensor]:
        results = op.call(op.options.bodySubgraphIndex, carried)
        wider = [shape.most_specific_compatible_shape(each.shape) for shape, each in zip(shapes, results, strict=True)]
        if wider != shapes:
            shapes[:] = wider
            raise _ShapesWidened
        return results

    shapes = [each.shape for each in start]
    while True:
        with contextlib.suppress(_ShapesWidened):
            return list(tf.nest.flatten(tf.while_loop(goes_on, step, start, list(shapes))))


class _ShapesWidened(Exception):
    """The body has to be translated again, for the shapes that it was found to give."""


def _branch(op: Op, condition: Operand, *inputs: Operand) -> list[tf.Tensor]:
    return tf.nest.flatten(
        tf.cond(
            tf.reshape(condition, []),
            lambda: op.call(op.option("thenSubgraphIndex"), inputs),
            lambda: op.call(op.option("elseSubgraphIndex"), inputs),
        )
    )


def _initialise(op: Op) -> list[tf.Tensor]:
    """The graph that runs once gives the variables their first values."""
    op.variables.is_initialising = True
    op.call(op.option("initSubgraphIndex"), [])
    op.variables.is_initialising = False
    return []


def _assign(op: Op, variable: Variable, value: Operand) -> list[tf.Tensor]:
    variable.write(value)
    return []


RULES: dict[str, Rule] = {
    "WHILE": _loop,
    "IF": _branch,
    "CALL_ONCE": _initialise,
    "ASSIGN_VARIABLE": _assign,
    "READ_VARIABLE": lambda op, variable: variable.read(),
    "VAR_HANDLE": lambda op: op.variables.shared(op.options.container, op.options.sharedName),
    "STABLEHLO_COMPOSITE": lambda op, *inputs: op.call(op.options.decompositionSubgraphIndex, inputs),
}
