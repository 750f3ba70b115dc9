"""What the rule for one TFLite op is given."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from trtprep.sources.tflite.constants import Quantisation, quantisation_of
from trtprep.sources.tflite.flatbuffer import ABSENT, Operator, Subgraph, ints, names_in, schema
from trtprep.sources.tflite.variables import Variables

# A tensor, an array for a constant, a `Variable`, or None for an optional input that is left out.
Operand = Any
# rule(op, *inputs) returns the op's outputs.
Rule = Callable[..., Operand | Sequence[Operand]]
Rules = dict[str, Any]  # by the names of their ops; mypy misreads a table of functions that take different inputs

_ACTIVATIONS: dict[str, Callable[[tf.Tensor], tf.Tensor]] = {
    "NONE": lambda x: x,
    "RELU": lambda x: tf.nn.relu(x),
    "RELU_N1_TO_1": lambda x: tf.maximum(tf.minimum(x, 1), -1),
    "RELU6": lambda x: tf.nn.relu6(x),
    "TANH": lambda x: tf.tanh(x),
}
_ACTIVATION_NAMES = names_in(schema.ActivationFunctionType)


class NotTranslated(Exception):
    """There is no rule for an op, or none for this form of it."""

    def __init__(self, form: str = "") -> None:
        self.detail = f" {form}" if form else ""


@dataclass(frozen=True)
class Op:
    name: str
    operator: Operator
    graph: Subgraph  # that it is in
    dtypes: list[str]  # of the outputs, with float32 for a quantised one
    call: Callable[[int, Sequence[Operand]], list[tf.Tensor]]  # translates another of the model's graphs
    variables: Variables

    @property
    def options(self) -> Any:
        """The builtin options. A file may leave out those that all have their defaults."""
        return self.operator.builtinOptions or getattr(self.operator, "builtinOptions2", None)

    def option(self, name: str, default: Any = 0) -> Any:
        return getattr(self.options, name, default)

    @property
    def custom_options(self) -> bytes:
        stored = self.operator.customOptions
        return b"" if stored is None else np.asarray(stored, "uint8").tobytes()

    @property
    def padding(self) -> str:
        return "SAME" if self.options.padding == schema.Padding.SAME else "VALID"

    def quantisations(self, positions: Iterable[int] | None) -> list[Quantisation | None]:
        """Return how each of these tensors of the op's graph is quantised."""
        return [None if at == ABSENT else quantisation_of(self.graph.tensors[at]) for at in ints(positions)]

    def activated(self, x: tf.Tensor, has_tanh: bool = False) -> tf.Tensor:
        """Apply the op's fused activation. Most of TFLite's kernels can only clamp, and pass over a tanh."""
        name = _ACTIVATION_NAMES.get(self.option("fusedActivationFunction"), "of an unknown kind")
        if name not in _ACTIVATIONS:
            raise NotTranslated(f"with the activation {name}")
        return x if name == "TANH" and not has_tanh else _ACTIVATIONS[name](x)


def origin(x: Operand) -> Operand:
    """Look past the Identity nodes that only give a tensor its name."""
    while tf.is_tensor(x) and x.op.type == "Identity":
        x = x.op.inputs[0]
    return x


def operands_of(kind: str, x: Operand) -> list[tf.Tensor]:
    """Return the inputs of the TensorFlow op that gives x, or none if that is of another kind."""
    x = origin(x)
    return list(x.op.inputs) if tf.is_tensor(x) and x.op.type == kind else []


def is_all(x: Operand, number: int) -> bool:
    """Is x a constant that holds only this number?"""
    if tf.is_tensor(x) and x.op.type == "Const":
        x = np.asarray(tf.get_static_value(x))
    return isinstance(x, np.ndarray) and bool(np.all(x == number))


def scalar(x: Operand) -> Operand:
    """TFLite takes a vector of one element wherever it takes a number."""
    return x.reshape(()) if isinstance(x, np.ndarray) else tf.reshape(x, [])


def permuted(x: Operand, order: Sequence[int]) -> Operand:
    """Transpose. Weights stay an array, so that the graph holds them in the layout that it uses."""
    return x.transpose(order) if isinstance(x, np.ndarray) else tf.transpose(x, order)


def biased(x: tf.Tensor, bias: Operand) -> tf.Tensor:
    if bias is None or (isinstance(bias, np.ndarray) and not bias.any()):
        return x
    return tf.nn.bias_add(x, bias) if len(bias.shape) == 1 and (x.shape.rank or 0) > 1 else x + bias
