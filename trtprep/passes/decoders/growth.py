"""Find which carried tensors of a loop grow, and the shapes inside its body at some of its steps.

Shapes at one step come from ordinary shape inference, with the carried tensors given that step's sizes.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping

import numpy as np

from trtprep.graph.ir import Node, Value
from trtprep.graph.model import Model
from trtprep.passes.decoders.steps import Growth, counters_of
from trtprep.passes.loops.analysis import Declined
from trtprep.tfbridge.shapes import ShapeError, infer_at, infer_graph

_CORNERS = ("max", "min")


def may_grow(loop: Node) -> bool:
    """Is a size of a carried tensor open? That is cheap to see, and true of all that grow."""
    return any(param.dtype != "variant" and param.static_shape is None for param in loop.regions["body"].params)


def growths_of(loop: Node, model: Model) -> dict[int, Growth]:
    """Return how the carried tensors grow, by their positions. Decline if one changes its shape in another way."""
    if not may_grow(loop):
        return {}
    found = []
    for _ in _at_each_corner(model):
        carried = list(zip(loop.inputs, loop.regions["body"].params))
        changing = [at for at, (first, param) in enumerate(carried) if first.shape != param.shape]
        changing = [at for at in changing if loop.inputs[at].dtype != "variant"]
        if changing:
            _infer_step(loop, {}, 0)
        results = loop.regions["body"].results
        changing = [at for at in changing if results[at].shape != loop.inputs[at].shape]
        found.append({position: _first_growth(loop, position) for position in changing})
    if found[0] != found[1]:
        raise Declined("how much it grows by depends on the sizes of the inputs")
    return found[0]


def _first_growth(loop: Node, position: int) -> Growth:
    result = loop.regions["body"].results[position]
    before, after = loop.inputs[position].static_shape, result.static_shape
    if before is None or after is None or len(before) != len(after):
        raise Declined(f"the data decides the shape of '{result.name}'")
    changes = [Growth(axis, new - old) for axis, (old, new) in enumerate(zip(before, after)) if new != old]
    if len(changes) != 1 or changes[0].amount < 0:
        raise Declined(f"'{result.name}' does not just get longer along one axis")
    return changes[0]


class StepShapes:
    """The shapes of the body's tensors at its first, last and some other steps, at both ends of the profile.

    Each of these is a "probe". `steps_left` has the number of steps after each, if the loop runs to its bound.
    """

    def __init__(self, loop: Node, growths: Mapping[int, Growth], most_steps: Value, model: Model) -> None:
        body = loop.regions["body"]
        values = [*body.params, *(value for node in body.walk() for value in node.outputs)]
        self.steps_left: list[int] = []
        self._shapes: dict[Value, list[tuple[int, ...] | None]] = {value: [] for value in values}
        for _ in _at_each_corner(model):
            if most_steps.known is None:
                raise Declined("its number of steps is unknown even where all sizes are fixed")
            last = int(most_steps.known) - 1
            for step in dict.fromkeys([last, 0, min(1, last), last // 2]):
                _infer_step(loop, growths, step)
                _check_results(loop, growths)
                self.steps_left.append(last - step)
                for value, shapes in self._shapes.items():
                    shapes.append(value.static_shape)

    def shapes(self, value: Value) -> np.ndarray:
        """Return a row with the tensor's shape for each probe."""
        shapes = self._shapes[value]
        if None in shapes or len({len(each or ()) for each in shapes}) > 1:
            raise Declined(f"the data decides the shape of '{value.name}'")
        return np.array(shapes, int).reshape(len(shapes), -1)

    def shortfalls(self, value: Value) -> dict[int, tuple[int, ...]]:
        """For each axis that grows, return how much shorter it is at each probe than at the last step."""
        if value not in self._shapes or not value.uses or value.dtype == "variant" or value.static_shape is not None:
            return {}
        shapes, rows = self.shapes(value), []
        for shape, steps_left in zip(shapes, self.steps_left):
            if steps_left == 0:  # the first probe of each corner
                at_last_step = shape
            rows.append(at_last_step - shape)
        table = np.array(rows)
        if (table < 0).any():
            raise Declined(f"'{value.name}' gets shorter from step to step")
        return {axis: tuple(column.tolist()) for axis, column in enumerate(table.T) if column.any()}


def _at_each_corner(model: Model) -> Iterator[None]:
    """Give the model the shapes of each end of its profile in turn, and then its open ones again."""
    with contextlib.ExitStack() as stack:
        stack.callback(infer_at, model, model.ranges, "fixed")
        for corner in _CORNERS:
            infer_at(model, model.ranges, corner)
            yield


def _infer_step(loop: Node, growths: Mapping[int, Growth], step: int) -> None:
    body, counters = loop.regions["body"], counters_of(loop)
    for position, (initial, param) in enumerate(zip(loop.inputs, body.params)):
        if not initial.is_empty_list:  # which does not yet show the shape of its elements
            param.shape = _grown(initial, growths.get(position), step)
        if position in counters and initial.known is not None:
            param.known = np.asarray(initial.known + counters[position] * step, param.dtype)
    try:
        infer_graph(body)
    except ShapeError as error:
        raise Declined(f"at step {step + 1}, node '{error.node.name}' can't take its inputs: {error.reason}") from None
    finally:
        for param in body.params:
            param.known = None


def _grown(tensor: Value, growth: Growth | None, steps: int) -> tuple[int | None, ...] | None:
    if growth is None or tensor.static_shape is None:
        return tensor.shape
    shape = list(tensor.static_shape)
    shape[growth.axis] += growth.amount * steps
    return tuple(shape)


def _check_results(loop: Node, growths: Mapping[int, Growth]) -> None:
    body = loop.regions["body"]
    for position, (param, result) in enumerate(zip(body.params, body.results)):
        if param.dtype != "variant" and result.shape != _grown(param, growths.get(position), 1):
            raise Declined(f"'{result.name}' does not grow by the same at each step")
