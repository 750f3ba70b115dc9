"""What a TFLite model keeps from one call to the next: the states of recurrent ops, and resource variables.

In the translation a variable is read once, before all else, and written once, at the end. In between its value is
a plain tensor, which a loop or a branch can carry.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from trtprep.errors import ConversionError
from trtprep.graph.weights import Weights
from trtprep.options.shapes import format_shape


class Variable:
    def __init__(self, name: str, variables: Variables) -> None:
        self.name = name
        self.written: tf.Tensor | None = None  # the latest value, once this call has written one
        self._variables = variables
        self._first_read: tf.Tensor | None = None
        self._last_write: tf.Operation | None = None

    def start_from(self, values: np.ndarray) -> None:
        self._variables.saved[self.name] = Weights.of(values)

    @property
    def has_value(self) -> bool:
        return self.written is not None or self.name in self._variables.saved

    def read(self) -> tf.Tensor:
        if self.written is not None:
            return self.written
        if self._first_read is None:
            saved = self._variables.saved[self.name]
            with self._variables.outermost.as_default():
                handle = tf.raw_ops.VarHandleOp(
                    dtype=saved.dtype, shape=saved.shape, shared_name=self.name, name=f"{self.name}/"
                )
                self._first_read = tf.raw_ops.ReadVariableOp(resource=handle, dtype=saved.dtype)
        return self._first_read

    def write(self, value: tf.Tensor | np.ndarray) -> None:
        if self._variables.is_initialising:
            self.start_from(np.asarray(tf.get_static_value(tf.convert_to_tensor(value))))
        else:
            self.written = tf.convert_to_tensor(value)

    def last_write(self) -> tf.Operation | None:
        """Return the op that keeps the value for the next call, if that reads it."""
        first, last = self._first_read, self.written
        if self._last_write is None and first is not None and last is not None:
            if not first.shape.is_compatible_with(last.shape):
                shapes = f"from {format_shape(list(first.shape))} to {format_shape(list(last.shape))}"
                cause = f"a call changes the shape of the variable '{self.name}', {shapes}."
                raise ConversionError(cause, "Convert the model to TFLite with that state as an input and an output.")
            with tf.control_dependencies([first]):
                self._last_write = tf.raw_ops.AssignVariableOp(resource=first.op.inputs[0], value=last)
        return self._last_write


class Variables:
    def __init__(self) -> None:
        self.outermost = tf.compat.v1.get_default_graph()
        self.saved: dict[str, Weights] = {}  # each one's first value, by the name of its node
        self.is_initialising = False  # while the graph that gives the first values is read
        self.all: list[Variable] = []
        self._places: dict[tuple[bytes, bytes], int] = {}

    def of_tensor(self, name: str, shape: Sequence[int]) -> Variable:
        """Return a recurrent op's state, which starts as zeros."""
        self.all.append(Variable(name, self))
        self.all[-1].start_from(np.zeros(shape, "float32"))
        return self.all[-1]

    def handle(self, container: bytes | None, name: bytes | None) -> np.ndarray:
        """Return the place in `all` of the variable that all graphs know by these names. It stands for the resource."""
        names = container or b"", name or b""
        if names not in self._places:
            self._places[names] = len(self.all)
            self.all.append(Variable(f"variable.{len(self.all)}", self))
        return np.array(self._places[names], "int32")

    def last_uses(self) -> list[tf.Operation]:
        """Return the ops that a call must run, although no output may need them."""
        return [write for each in self.all if (write := each.last_write()) is not None]
