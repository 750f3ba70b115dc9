"""What a TFLite model keeps from one call to the next: the states of recurrent ops, and resource variables."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from trtprep.graph.weights import Weights


class Variable:
    """A variable in TensorFlow's graph. Its reads and writes keep the order in which they are asked for."""

    def __init__(self, name: str, variables: Variables) -> None:
        self.name = name
        self._variables = variables
        self._handle: tf.Tensor | None = None
        self.last_use: tf.Operation | None = None

    def start_from(self, values: np.ndarray) -> None:
        self._variables.saved[self.name] = Weights.of(values)
        with self._variables.outermost.as_default():
            self._handle = tf.raw_ops.VarHandleOp(
                dtype=values.dtype, shape=values.shape, shared_name=self.name, name=f"{self.name}/"
            )

    def read(self) -> tf.Tensor:
        saved = self._variables.saved.get(self.name)
        if saved is None:
            raise ValueError(f"the variable '{self.name}' has no first value")
        with tf.control_dependencies([self.last_use] if self.last_use else []):
            value = tf.raw_ops.ReadVariableOp(resource=self._handle, dtype=saved.dtype)
        self.last_use = value.op
        return tf.ensure_shape(value, saved.shape)

    def write(self, value: tf.Tensor | np.ndarray) -> None:
        if self._variables.is_initialising:
            self.start_from(np.asarray(tf.get_static_value(tf.convert_to_tensor(value))))
            return
        if self._handle is None:
            self.start_from(np.zeros(value.shape, tf.as_dtype(value.dtype).as_numpy_dtype))
        with tf.control_dependencies([self.last_use] if self.last_use else []):
            self.last_use = tf.raw_ops.AssignVariableOp(resource=self._handle, value=value)


class Variables:
    def __init__(self) -> None:
        self.outermost = tf.compat.v1.get_default_graph()
        self.saved: dict[str, Weights] = {}  # each one's first value, by the name of its node
        self.is_initialising = False  # while the graph that gives the first values is read
        self._by_name: dict[object, Variable] = {}

    def of_tensor(self, name: str, shape: Sequence[int]) -> Variable:
        """Return a recurrent op's state, which starts as zeros."""
        variable = self._by_name[name] = Variable(name, self)
        variable.start_from(np.zeros(shape, "float32"))
        return variable

    def shared(self, container: bytes | None, name: bytes | None) -> Variable:
        """Return the resource variable that all graphs know by these names."""
        if (container, name) not in self._by_name:
            self._by_name[container, name] = Variable(f"variable.{len(self._by_name)}", self)
        return self._by_name[container, name]

    def last_uses(self) -> list[tf.Operation]:
        """Return the ops that a call must run, although no output may need them."""
        return [each.last_use for each in self._by_name.values() if each.last_use]
