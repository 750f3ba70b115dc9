"""A TFLite model as the reference: its tensors by their nodes in our translation, computed by TFLite's interpreter."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from trtprep.sources.nodes import Ref
from trtprep.sources.source import RunTensors
from trtprep.sources.tflite.constants import Quantisation
from trtprep.sources.tflite.flatbuffer import Model, Operator, ints, op_name, text
from trtprep.sources.tflite.interpreter import Part, Tensors, inner_operators, operators_between
from trtprep.sources.tflite.ops.custom import FLEX
from trtprep.tfbridge.kernels import RunError, session
from trtprep.tfbridge.private import GraphDef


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
        self._model, self._position, self._graph = model, position, model.subgraphs[position]
        self.held, self._graph_def = held, graph_def
        self._refs = {each.position: ref for ref, each in held.items()}

    def has(self, ref: Ref) -> bool:
        return ref in self.held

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
                str(refs[at]): self.held[refs[at]].as_translated(each)
                for at, each in tensors.items()
                if at not in gives
            }
            try:
                results = opened.run({at: str(refs[at]) for at in gives}, feeds)
            except Exception as error:  # TensorFlow's exceptions share no base class
                raise RunError(error) from None
            return {at: self.held[refs[at]].as_stored(np.asarray(each)) for at, each in results.items()}

        return run
