"""Run a TFLite model, or the part of it between some of its tensors, with TFLite's own interpreter."""

from __future__ import annotations

import contextlib
import copy
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import flatbuffers
import flatbuffers.flexbuffers
import numpy as np
import tensorflow as tf

from trtprep.graph.order import reachable
from trtprep.sources.detection_post_process import NAME as DETECTION_POST_PROCESS
from trtprep.sources.tflite.flatbuffer import Model, Operator, Subgraph, graphs_called_by, ints, op_name, schema
from trtprep.tfbridge.kernels import RunError

Tensors = dict[int, np.ndarray]  # as the interpreter holds them, by their positions in the graph
Run = Callable[[Mapping[int, np.ndarray]], Tensors]

_KERNELS = tf.lite.experimental.OpResolverType
# The optimised kernels, the plain ones that define each op, and XNNPACK's.
KERNEL_SETS = (_KERNELS.BUILTIN_WITHOUT_DEFAULT_DELEGATES, _KERNELS.BUILTIN_REF, _KERNELS.AUTO)
# Only the XNNPACK delegate has kernels for these.
_OF_MEDIAPIPE = frozenset({"Convolution2DTransposeBias", "MaxPoolingWithArgmax2D", "MaxUnpooling2D"})
_WITH_EFFECTS = ("CALL_ONCE", "ASSIGN_VARIABLE")


def operators_between(model: Model, graph: Subgraph, given: Collection[int], wanted: Collection[int]) -> list[Operator]:
    """Return the ops that compute the wanted tensors from the given ones, and the writes of variables, in order."""
    makers = {output: each for each in graph.operators for output in ints(each.outputs)}

    def needs(operator: Operator) -> list[Operator]:
        return [makers[each] for each in ints(operator.inputs) if each in makers and each not in given]

    def is_computable(operator: Operator) -> bool:
        read = {each for needed in reachable([operator], needs) for each in ints(needed.inputs)}
        return read.intersection(ints(graph.inputs)).issubset(given)

    def has_effect(operator: Operator) -> bool:
        return any(op_name(model, each) in _WITH_EFFECTS for each in inner_operators(model, operator))

    effects = [each for each in graph.operators if has_effect(each) and is_computable(each)]
    needed = reachable([*(makers[each] for each in wanted if each in makers and each not in given), *effects], needs)
    return [each for each in graph.operators if each in needed]


class Part:
    """Some ops of one graph, as a model of their own. Variables keep their values from call to call, until `reset`."""

    def __init__(
        self, model: Model, position: int, operators: Sequence[Operator], given: Sequence[int], wanted: Sequence[int]
    ) -> None:
        self.given, self.wanted = list(given), list(wanted)
        names = {op_name(model, each) for each in operators}
        self.needs_delegate = not names.isdisjoint(_OF_MEDIAPIPE)
        self._has_resources = any(
            op_name(model, inner) == "VAR_HANDLE" for each in operators for inner in inner_operators(model, each)
        )
        self._detectors = [each for each in operators if op_name(model, each) == DETECTION_POST_PROCESS]
        self._content = _packed(_with_first_graph(model, position, operators, self.given, self._with_counts()))
        self._interpreter: tf.lite.Interpreter | None = None
        self._shapes: list[tuple[int, ...]] | None = None
        self.kernels = KERNEL_SETS[0]

    def _with_counts(self) -> list[int]:
        return list(dict.fromkeys([*self.wanted, *(ints(each.outputs)[3] for each in self._detectors)]))

    def reset(self) -> None:
        if self._has_resources:  # only a new interpreter gives those their first values again
            self._interpreter = None
        elif self._interpreter:
            self._interpreter.reset_all_variables()

    def __call__(self, tensors: Mapping[int, np.ndarray]) -> Tensors:
        with _errors_as_ours():
            interpreter = self._allocated([tensors[each].shape for each in self.given])
            for position in self.given:
                interpreter.set_tensor(position, tensors[position])
            interpreter.invoke()
            results = {position: np.asarray(interpreter.get_tensor(position)) for position in self._with_counts()}
        for operator in self._detectors:
            _clear_unused_rows(operator, results)
        return results

    def _allocated(self, shapes: list[tuple[int, ...]]) -> tf.lite.Interpreter:
        if self._interpreter is None or shapes != self._shapes:
            self._interpreter = None
            kernels = _KERNELS.AUTO if self.needs_delegate else self.kernels
            interpreter = tf.lite.Interpreter(model_content=self._content, experimental_op_resolver_type=kernels)
            for position, shape in zip(self.given, shapes):
                interpreter.resize_tensor_input(position, shape)
            interpreter.allocate_tensors()
            self._interpreter, self._shapes = interpreter, shapes
        return self._interpreter


@contextlib.contextmanager
def _errors_as_ours() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # that the interpreter is moving to a package of its own
        try:
            yield
        except (RuntimeError, ValueError) as error:
            raise RunError(error) from None


def _clear_unused_rows(detector: Operator, results: Tensors) -> None:
    """The fast form of the op leaves whatever its memory held in the rows past its count."""
    *lists, count = ints(detector.outputs)
    options = flatbuffers.flexbuffers.Loads(np.asarray(detector.customOptions, "uint8").tobytes())
    rows_per_box = 1 if options.get("use_regular_nms") else options["max_classes_per_detection"]
    for rows in (results[position][0] for position in lists if position in results):
        places = np.arange(len(rows))
        rows[(places // rows_per_box >= results[count][0]) | (places % rows_per_box >= options["num_classes"])] = 0


def _with_first_graph(
    model: Model, position: int, operators: Sequence[Operator], given: list[int], wanted: list[int]
) -> Model:
    """Return a copy of the model whose first graph has only these ops, and the weights that they need."""
    graph = copy.copy(model.subgraphs[position])
    graph.operators, graph.inputs, graph.outputs = list(operators), given, wanted
    used = {*given, *wanted}
    for operator in operators:
        used.update(ints(operator.inputs), ints(operator.outputs), ints(operator.intermediates))
    # A tensor keeps its position. One that is fed must not keep a constant's values.
    graph.tensors = [copy.copy(each) if at in used else schema.TensorT() for at, each in enumerate(graph.tensors)]
    for at in given:
        graph.tensors[at].buffer = 0
    part = copy.copy(model)
    called = _called_graphs(model, operators)
    part.subgraphs = [
        graph,
        *(each if at in called else _empty_graph() for at, each in enumerate(model.subgraphs) if at),
    ]
    buffers = {tensor.buffer for each in part.subgraphs for tensor in each.tensors or ()}
    part.buffers = [each if at in buffers else schema.BufferT() for at, each in enumerate(model.buffers)]
    # The interpreter refuses a whole model for one op that it lacks, even if no graph uses that.
    codes = {operator.opcodeIndex for each in part.subgraphs for operator in each.operators or ()}
    part.operatorCodes = [
        each if at in codes else schema.OperatorCodeT() for at, each in enumerate(model.operatorCodes)
    ]
    part.signatureDefs = part.metadata = part.metadataBuffer = None
    return part


def _empty_graph() -> Subgraph:
    graph = schema.SubGraphT()
    graph.tensors, graph.operators, graph.inputs, graph.outputs = [], [], [], []
    return graph


def _called_graphs(model: Model, operators: Sequence[Operator]) -> Collection[int]:
    def called_in(position: int) -> list[int]:
        return [each for operator in model.subgraphs[position].operators for each in graphs_called_by(operator)]

    return reachable([each for operator in operators for each in graphs_called_by(operator)], called_in)


def inner_operators(model: Model, operator: Operator) -> list[Operator]:
    """Return an op, and those of all the graphs that it runs."""
    called = _called_graphs(model, [operator])
    return [operator, *(each for position in called for each in model.subgraphs[position].operators)]


def _packed(model: Model) -> bytes:
    builder = flatbuffers.Builder(sum(len(each.data) for each in model.buffers if each.data is not None) + 2**16)
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())
