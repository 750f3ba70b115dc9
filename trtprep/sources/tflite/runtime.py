"""A TFLite model as the reference: its tensors by their nodes in our translation, computed by TFLite's interpreter."""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from trtprep.sources.nodes import Ref
from trtprep.sources.source import Rounding, RunTensors, Runtime
from trtprep.sources.tflite.constants import Quantisation, quantisation_of
from trtprep.sources.tflite.flatbuffer import Model, Operator, Subgraph, ints, op_name, text
from trtprep.sources.tflite.interpreter import KERNEL_SETS, Part, Tensors, inner_operators, operators_between
from trtprep.sources.tflite.ops import KEEP_THEIR_VALUES
from trtprep.sources.tflite.ops.custom import FLEX
from trtprep.sources.tflite.quantised import allowed_steps
from trtprep.sources.tflite.variants import with_float_weights, with_readers_fed, without_overflow
from trtprep.tfbridge.kernels import RunError, session
from trtprep.tfbridge.private import GraphDef

# A float model may look up rows of a quantised table with these.
_ONLY_MOVE = KEEP_THEIR_VALUES | {"EMBEDDING_LOOKUP"}


class Held(NamedTuple):
    """One of the model's tensors, as a node of the translation gives it."""

    position: int
    quantisation: Quantisation | None  # if the node gives the real numbers that the tensor's integers stand for

    def as_stored(self, array: np.ndarray) -> np.ndarray:
        return self.quantisation.integers(array) if self.quantisation else array

    def as_translated(self, array: np.ndarray) -> np.ndarray:
        return self.quantisation.real(array) if self.quantisation else array


class Interpreted:
    """Flex ops are TensorFlow's own, so it runs those, and the interpreter runs the stretches between them."""

    name = "the TFLite interpreter"

    def __init__(self, model: Model, position: int, held: Mapping[Ref, Held], graph_def: GraphDef) -> None:
        """`held` lists a quantised tensor's real numbers after its integers, if it has both."""
        self._with_own_weights, self._position = without_overflow(model), position
        self._model = with_float_weights(self._with_own_weights)
        self.has_float_weights = self._model is not self._with_own_weights
        self._kernels, self._graph_def = KERNEL_SETS[0], graph_def
        self._refs = {each.position: ref for ref, each in held.items()}
        self._makers = {
            at: op_name(model, each) for each in model.subgraphs[position].operators for at in ints(each.outputs)
        }
        self._copied = {Ref(node.name): Ref.parse(node.input[0]) for node in graph_def.node if node.op == "Identity"}
        self._overridden: dict[int, int] = {}  # the position of each tensor that is fed in another's place, by that one
        # Once the Identity that bears a tensor's name is removed, the node before it stands for the tensor.
        self.held = dict(held)
        constants = {node.name for node in graph_def.node if node.op == "Const"}
        for ref, original in self._copied.items():
            if ref in held and original.node not in constants:
                self.held.setdefault(original, held[ref])

    @property
    def _graph(self) -> Subgraph:
        return self._model.subgraphs[self._position]

    def has(self, ref: Ref) -> bool:
        return ref in self.held

    def op_giving(self, ref: Ref) -> str | None:
        return self._makers.get(self.held[ref].position) if ref in self.held else None

    def rounding(self, ref: Ref) -> Rounding | None:
        while ref in self.held:
            position = self.held[ref].position
            if quantisation := self._rounded_by_an_op(position):
                op = self._makers[position]
                step, zero_point = float(quantisation.scale.max()), int(quantisation.zero_point.max())
                dtype = quantisation.dtype
                return Rounding(self._refs[position], step, zero_point, dtype, op, allowed_steps(op, dtype))
            if ref not in self._copied:
                break
            ref = self._copied[ref]  # a DEQUANTIZE only copies, here
        return None

    def rounds(self, given: Sequence[Ref], wanted: Sequence[Ref]) -> bool:
        made = (at for each in self._operators(given, wanted) for at in ints(each.outputs))
        return any(self._rounded_by_an_op(at) and self._makers[at] not in _ONLY_MOVE for at in made)

    def _rounded_by_an_op(self, position: int) -> Quantisation | None:
        is_computed = position in self._makers and position in self._refs
        return quantisation_of(self._graph.tensors[position]) if is_computed else None

    def overriding(self, feeds: Mapping[Ref, Ref]) -> Interpreted:
        twin = copy.copy(self)
        positions = dict.fromkeys(self.held[ref].position for ref in feeds)
        twin._model, fed = with_readers_fed(self._model, self._position, positions)
        twin._overridden = fed
        # Copies of a tensor, such as an output, are among its readers.
        moved = {ref: each._replace(position=fed.get(each.position, each.position)) for ref, each in self.held.items()}
        twin.held = moved | {ref: self.held[ref] for ref in feeds} | {new: moved[ref] for ref, new in feeds.items()}
        return twin

    def on_other_kernels(self) -> list[Runtime]:
        twins: list[Runtime] = []
        for kernels in KERNEL_SETS if self.has_float_weights else KERNEL_SETS[1:]:
            twin = copy.copy(self)
            twin._model, twin._kernels = self._with_own_weights, kernels
            twins.append(twin)
        return twins

    def why_not(self, given: Sequence[Ref], wanted: Sequence[Ref]) -> str | None:
        if not all(map(self.has, (*given, *wanted))):
            return f"the cut lies inside an op, so {self.name} can't run the model from there"
        operators = self._operators(given, wanted)
        names = {op_name(self._model, inner) for each in operators for inner in inner_operators(self._model, each)}
        if "VAR_HANDLE" in names and any(map(self._needs_tensorflow, operators)):
            return f"{self.name} lacks the Flex ops here, and can't share its variables with TensorFlow"
        return None

    def doubts(self, given: Sequence[Ref], wanted: Sequence[Ref]) -> dict[str, str]:
        operators = self._operators(given, wanted)
        return {
            text(self._graph.tensors[each.outputs[0]].name): (
                "the interpreter here lacks the Flex ops inside it, so the reference runs trtprep's own form of it"
            )
            for each in operators
            if self._needs_tensorflow(each) and not op_name(self._model, each).startswith(FLEX)
        }

    @contextlib.contextmanager
    def opened(self, given: Sequence[Ref], wanted: Sequence[Ref], calls: int) -> Iterator[RunTensors]:
        operators = self._operators(given, wanted)
        known = {self.held[ref].position for ref in given}
        with contextlib.ExitStack() as stack:
            parts: list[Part] = []
            stretches: list[Callable[[Mapping[int, np.ndarray]], Tensors]] = []
            for needs_tensorflow, group in itertools.groupby(operators, self._needs_tensorflow):
                stretch = list(group)
                reads, gives = self._edges_of(stretch, operators, known, wanted)
                if needs_tensorflow:
                    stretches.append(self._in_tensorflow(gives, stack))
                else:
                    parts.append(Part(self._model, self._position, self._with_constants(stretch, known), reads, gives))
                    parts[-1].kernels = self._kernels
                    stretches.append(parts[-1])
                known.update(gives)

            def run(feeds: Mapping[Ref, np.ndarray]) -> dict[Ref, np.ndarray]:
                for part in parts:
                    part.reset()
                tensors = {self.held[ref].position: self.held[ref].as_stored(feeds[ref]) for ref in given}
                for _, run_stretch in itertools.product(range(calls), stretches):
                    tensors |= run_stretch(tensors)
                return {ref: self.held[ref].as_translated(tensors[self.held[ref].position]) for ref in wanted}

            yield run

    def _operators(self, given: Sequence[Ref], wanted: Sequence[Ref]) -> list[Operator]:
        starts, ends = ({self.held[ref].position for ref in refs} for refs in (given, wanted))
        return operators_between(self._model, self._graph, starts, ends)

    def _needs_tensorflow(self, operator: Operator) -> bool:
        return any(op_name(self._model, each).startswith(FLEX) for each in inner_operators(self._model, operator))

    def _edges_of(
        self, stretch: list[Operator], operators: list[Operator], known: set[int], wanted: Sequence[Ref]
    ) -> tuple[list[int], list[int]]:
        """Return the tensors that a stretch is fed, and those that it must give. Constants are neither."""
        inside = set(stretch)
        needed = {each for operator in operators if operator not in inside for each in ints(operator.inputs)}
        needed.update(self.held[ref].position for ref in wanted)
        read = dict.fromkeys(each for operator in stretch for each in ints(operator.inputs))
        made = [each for operator in stretch for each in ints(operator.outputs)]
        return [each for each in read if each in known], [
            each for each in made if each in needed and each in self._refs
        ]

    def _with_constants(self, stretch: list[Operator], known: set[int]) -> list[Operator]:
        """Add the ops of earlier stretches that only unpack weights which this one reads."""
        read = {each for operator in stretch for each in ints(operator.inputs)}
        needed = {*stretch, *operators_between(self._model, self._graph, known, read)}
        return [each for each in self._graph.operators if each in needed]

    def _in_tensorflow(
        self, gives: list[int], stack: contextlib.ExitStack
    ) -> Callable[[Mapping[int, np.ndarray]], Tensors]:
        opened = stack.enter_context(session(GraphDef.FromString(self._graph_def.SerializeToString())))
        refs = self._refs

        def run(tensors: Mapping[int, np.ndarray]) -> Tensors:
            feeds = {
                str(ref): self.held[ref].as_translated(tensors[read])
                for at, ref in refs.items()
                if (read := self._overridden.get(at, at)) in tensors and at not in gives
            }
            try:
                results = opened.run({at: str(refs[at]) for at in gives}, feeds)
            except Exception as error:  # TensorFlow's exceptions share no base class
                raise RunError(error) from None
            return {at: self.held[refs[at]].as_stored(np.asarray(each)) for at, each in results.items()}

        return run
