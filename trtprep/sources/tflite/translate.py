"""Write a TFLite graph in TensorFlow's ops. Each tensor becomes an Identity node that has the tensor's name."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from trtprep.errors import first_line
from trtprep.graph.names import FOREIGN_OP, Namer
from trtprep.sources.limits import MOST_NESTING, MOST_NODES, too_deep, too_many_nodes
from trtprep.sources.tflite.constants import constant_of, quantisation_of
from trtprep.sources.tflite.flatbuffer import (
    ABSENT,
    Damaged,
    Model,
    Operator,
    Subgraph,
    Tensor,
    dtype_of,
    ints,
    op_name,
    shape_of,
    text,
)
from trtprep.sources.tflite.kernel_rounding import as_the_kernel_reads, with_ties_tipped
from trtprep.sources.tflite.op import NotTranslated, Op, Operand
from trtprep.sources.tflite.ops import KEEP_THEIR_VALUES, rule_for
from trtprep.sources.tflite.quantised import rounded
from trtprep.sources.tflite.variables import Variables

# What a rule raises when an op's inputs or options are not what the op needs.
_MISFITS = (ValueError, TypeError, IndexError, AttributeError, ZeroDivisionError, tf.errors.OpError)


class Translator:
    """Adds the ops of a model's graphs to TensorFlow's default graph."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.variables = Variables()
        self.namer = Namer()
        self._depth = 0
        self._op_count = 0

    def node_name(self, name: str) -> str:
        """Return a name that TensorFlow allows and that no other node has. Fused ops have a list of names."""
        allowed = re.sub(r"[^A-Za-z0-9_.\-/]", "_", name.partition(";")[0]).strip("/")
        claimed = self.namer.claim(allowed if re.match("[A-Za-z0-9.]", allowed) else f"tensor{allowed}")
        graph = tf.compat.v1.get_default_graph()
        with graph.name_scope(None):  # a rule's own nodes, such as a/Reshape, may be named like a tensor
            return str(graph.unique_name(claimed))

    def graph(self, position: int, inputs: Sequence[Operand]) -> dict[int, Operand]:
        """Translate one of the model's graphs. Return what each of its tensors has become, by position."""
        if not 0 <= position < len(self.model.subgraphs):
            raise Damaged(f"it refers to graph {position}, and has {len(self.model.subgraphs)}")
        graph = self.model.subgraphs[position]
        if self._depth >= MOST_NESTING:
            raise too_deep(text(graph.name))
        self._op_count += len(graph.operators)
        if self._op_count > MOST_NODES:
            raise too_many_nodes()
        values: dict[int, Operand] = dict(zip(ints(graph.inputs), inputs, strict=True))
        self._depth += 1
        try:
            for operator in graph.operators:
                self._add_operator(operator, graph, values)
        finally:
            self._depth -= 1
        for output in ints(graph.outputs):
            values[output] = tf.convert_to_tensor(self._value(output, graph, values))
        return values

    def call(self, position: int, inputs: Sequence[Operand]) -> list[tf.Tensor]:
        """Translate a graph that an op refers to, and return its outputs."""
        values = self.graph(position, inputs)
        return [values[output] for output in ints(self.model.subgraphs[position].outputs)]

    def _value(self, position: int, graph: Subgraph, values: dict[int, Operand]) -> Operand:
        if position == ABSENT:
            return None
        if position not in values:
            tensor = graph.tensors[position]
            constant = constant_of(self.model, tensor)
            if tensor.isVariable:
                values[position] = self.variables.of_tensor(self.node_name(text(tensor.name)), ints(tensor.shape))
            elif constant is not None:
                values[position] = constant
            elif 0 in ints(tensor.shape):
                values[position] = np.zeros(ints(tensor.shape), _carried_dtype(tensor))
            else:
                raise Damaged(f"nothing gives the tensor '{text(tensor.name)}' a value")
        return values[position]

    def _add_operator(self, operator: Operator, graph: Subgraph, values: dict[int, Operand]) -> None:
        read, written = ints(operator.inputs), ints(operator.outputs)
        inputs = [self._value(position, graph, values) for position in read]
        outputs = [graph.tensors[position] for position in written]
        name = op_name(self.model, operator)
        op = Op(name, operator, graph, [_carried_dtype(each) for each in outputs], self.call, self.variables)
        node_names = [self.node_name(text(each.name)) for each in outputs]
        with tf.name_scope(f"{node_names[0]}/" if outputs else self.node_name(name)):
            try:
                results = tf.nest.flatten(rule_for(name)(op, *as_the_kernel_reads(op, inputs)))
            except NotTranslated as reason:
                results = _stand_ins(f"{name}{reason.detail}", inputs, outputs)
            except _MISFITS as error:
                where = f"the op {name}" + (f" that gives '{text(outputs[0].name)}'" if outputs else "")
                raise Damaged(f"{where} does not fit its inputs ({first_line(error, 200)})") from None
            if len(results) != len(outputs):
                raise Damaged(f"an op {name} has {len(outputs)} outputs")
            keeps_values = name in KEEP_THEIR_VALUES and _are_quantised_alike(graph, [*read[:1], *written])
            for position, tensor, result, node_name in zip(written, outputs, results, node_names):
                if (quantisation := quantisation_of(tensor)) and not keeps_values:
                    result = rounded(with_ties_tipped(op, result), quantisation)
                is_constant = isinstance(result, np.ndarray) or not tf.is_tensor(result)
                values[position] = result if is_constant else tf.identity(result, f"{node_name}/")


def _carried_dtype(tensor: Tensor) -> str:
    return "float32" if quantisation_of(tensor) else dtype_of(tensor)


def _are_quantised_alike(graph: Subgraph, positions: Sequence[int]) -> bool:
    found = [quantisation_of(graph.tensors[position]) for position in positions]
    return len({each and (each.scale.tobytes(), each.zero_point.tobytes(), each.dtype) for each in found}) == 1


def _stand_ins(title: str, inputs: Sequence[Operand], outputs: Sequence[Tensor]) -> list[tf.Tensor]:
    """Add a node that can't run, with the op's name and its outputs' shapes. It is refused, unless it is cut off."""
    read = [each for each in inputs if tf.is_tensor(each)]
    dtypes = [_carried_dtype(each) for each in outputs]
    results = tf.raw_ops.PyFuncStateless(input=read, token=f"{FOREIGN_OP}{title}", Tout=dtypes, name="op")
    return [tf.ensure_shape(result, shape_of(tensor)) for result, tensor in zip(results, outputs)]
