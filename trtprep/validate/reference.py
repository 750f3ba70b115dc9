"""Run the user's own model, with TensorFlow or with its format's runtime. Our graph has no part in it."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from trtprep.freeze.cut import cut, stand_in
from trtprep.freeze.feeds import is_feed
from trtprep.freeze.selection import Edge, Selection
from trtprep.freeze.tables import initialisers, is_numeric_table
from trtprep.freeze.variables import VARIABLES
from trtprep.graph.edits import Edit, Silence
from trtprep.graph.model import Model
from trtprep.graph.names import CUT_SHORT
from trtprep.sources.calls import Library
from trtprep.sources.nodes import Nodes, Ref, SourceNode, needed_by, past_identities, read_nodes
from trtprep.sources.source import Arrays, Rounding, Runtime, Source
from trtprep.tfbridge.kernels import RunError, session
from trtprep.tfbridge.ops import make_node_def
from trtprep.tfbridge.private import GraphDef, without_grappler
from trtprep.validate.data import as_dtype
from trtprep.validate.preprocessing import preprocessed
from trtprep.validate.probes import long_sums, pixels_as_floats
from trtprep.validate.step_bound import within_the_bound
from trtprep.validate.twin import edited, without_writes_to_constants

Run = Callable[[Arrays], Arrays]
# Colocation names nodes that may have been cut off, and recorded shapes may be for another batch.
_DROPPED_ATTRS = ("_class", "_output_shapes")
# No converted output depends on these, but a function that uses one would fail without its setup.
_NEEDS_SETUP = ("SummaryWriter", "HashTable", "HashTableV2", "MutableHashTableV2", "MutableDenseHashTableV2")


def _is_absent(node: SourceNode) -> bool:
    """Would the node need a feed or a setup that the reference can't give it?"""
    return (node.op in _NEEDS_SETUP and not is_numeric_table(node)) or bool(is_feed(node) and node.origin)


def _at_edge(array: np.ndarray, edge: Edge) -> np.ndarray:
    """Return an output of the source as the engine gives it, after --pad-output and --nchw."""
    if edge.padding:
        axis, length = edge.padding
        count = min(array.shape[axis], length)
        if edge.is_count:
            return np.array(count, "int32")
        pads = [(0, length - count if at == axis else 0) for at in range(array.ndim)]
        array = np.pad(array.take(range(count), axis), pads)
    return array.transpose(edge.order) if edge.order else array


def _override_of(ref: Ref) -> Ref:
    return Ref(f"{ref.node}/.overridden_{ref.port}")


def _with_overrides(nodes: Nodes, dtypes: Mapping[Ref, str]) -> Nodes:
    """Return the nodes, with each reader of these tensors reading a new placeholder."""
    if not dtypes:
        return nodes
    rewired = {
        name: dataclasses.replace(node, inputs=[_override_of(ref) if ref in dtypes else ref for ref in node.inputs])
        for name, node in nodes.items()
    }
    for ref, dtype in dtypes.items():
        proto = make_node_def("Placeholder", _override_of(ref).node, {"dtype": dtype})
        rewired[proto.name] = SourceNode(proto.name, proto.op, attrs=proto.attr)
    return rewired


class Reference:
    """The source between the chosen tensors, ready to run. Feeds and outputs have the engine's names and layout.

    `frozen` only says whether the model keeps state or has loops, where it casts pixels or takes long sums, and which
    samples pass --max-steps.
    A run with a loop may take `seconds`.
    """

    def __init__(
        self, source: Source, selection: Selection, frozen: Model, seconds: float, edits: Sequence[Edit] = ()
    ) -> None:
        self.source, self.selection, self.edits = source, selection, list(edits)
        self.graph_def = edited(source.graph_def, edits) if edits else source.graph_def
        self.keeps_state = any(node.op == "Update" and node.attrs["runs"] for node in frozen.graph.walk())
        edges = selection.edges
        self.given = {ref: (edges[name].dtype, edges[name].shape) for name, ref in selection.inputs.items()}
        self.given |= {ref: (array.dtype.name, array.shape) for ref, array in selection.bindings.items()}
        self.loops = [node.name for node in frozen.loops()]
        self.seconds = seconds if self.loops else None
        self.pixels_as_floats = {str(value.source): value.dtype for value in pixels_as_floats(frozen)}
        self.long_sums = {str(result.source): str(terms.source) for result, terms in long_sums(frozen).items()}
        self._bounded = frozen if selection.has_step_bound else None
        self.notes: dict[str, None] = {}
        self.overridden: Mapping[str, str] = {}
        self.runtime = self._own_runtime()
        self.is_quantised = bool(self.runtime and self.runtime.rounds(*self._ends))
        self.pixels_as_floats = {name: each for name, each in self.pixels_as_floats.items() if self.can_override(name)}
        self.long_sums = {name: terms for name, terms in self.long_sums.items() if self.can_override(name)}

    def can_override(self, name: str) -> bool:
        """A runtime can't be fed inside one of its ops, and our translation must never take its place."""
        return self.runtime is None or self.runtime.has(Ref.parse(name))

    def overriding(self, dtypes: Mapping[str, str]) -> Reference:
        """Return a reference in which the readers of these tensors get the feeds of their names instead.

        Each of the tensors is still computed, and that is what fetching it gives.
        """
        twin = copy.copy(self)
        twin.overridden, twin.notes = {**self.overridden, **dtypes}, {}
        return twin

    def on_other_kernels(self) -> Iterator[Reference]:
        """Yield a reference for each other way in which the source's runtime may run it."""
        for runtime in self.runtime.on_other_kernels() if self.runtime else ():
            twin = copy.copy(self)
            twin.runtime = runtime
            yield twin

    def rounding(self, ref: Ref) -> Rounding | None:
        """Return the quantised tensor whose values this node gives, if the runtime computes it."""
        rounding = self.runtime.rounding(ref) if self.runtime else None
        return None if rounding is None or rounding.ref in self.given or ref in self.given else rounding

    def step_of_output(self, name: str) -> float | None:
        """Return the step of an output that is a quantised tensor, as integers or as real numbers."""
        ref = self.selection.outputs.get(name)
        if not (ref and (rounding := self.rounding(ref))):
            return None
        return 1.0 if "int" in self.selection.edges[name].dtype else rounding.step

    @property
    def _ends(self) -> tuple[list[Ref], list[Ref]]:
        return list(self.given), list(self.selection.outputs.values())

    def _own_runtime(self) -> Runtime | None:
        """Return the source's own runtime, if it has one that can run the model between the chosen tensors."""
        runtime = self.source.runtime
        if runtime is None or self.edits:
            return None
        return None if runtime.why_not(*self._ends) else runtime

    def doubts(self) -> dict[str, str]:
        """Return why, for each part of the model for which the reference has to run our own translation."""
        if self.runtime:
            return self.runtime.doubts(*self._ends)
        if self.source.runtime:
            return {"the reference": self.source.runtime.why_not(*self._ends) or "it is our own translation, edited"}
        return {}

    def describe(self) -> str:
        bound = [
            f"{ref.short} set to {array.tolist()}" for ref, array in self.selection.bindings.items() if not array.ndim
        ]
        subject = f"the {self.source.format}"
        if count := sum(not isinstance(edit, Silence) for edit in self.edits):
            subject = (
                f"a twin of {subject} with {count} training {'node' if count == 1 else 'nodes'} edited to inference"
            )
        if any(isinstance(edit, Silence) for edit in self.edits):
            bound.append("without its asserts, which the samples fail")
        if self.runtime and self.runtime.has_float_weights:
            bound.append("with its dynamic-range weights dequantised")
        runner = self.runtime.name if self.runtime else "TensorFlow"
        return ", ".join([f"{subject}, run by {runner}", *bound, *self.notes])

    def outputs(self) -> contextlib.AbstractContextManager[Run]:
        """Open a function from feeds to outputs. It calls the user's own Python object if it can."""
        opened = self._unbounded_outputs()
        return within_the_bound(self._bounded, self.seconds, opened) if self._bounded else opened

    def _unbounded_outputs(self) -> contextlib.AbstractContextManager[Run]:
        source, selection = self.source, self.selection
        declared = {selection.moved.get(ref, ref): name for name, ref in source.outputs.items()}
        has_all_inputs = set(selection.inputs.values()) == set(source.inputs.values())
        is_whole = has_all_inputs and all(ref in declared for ref in selection.outputs.values())
        if source.call and is_whole and not (self.edits or self.keeps_state or self.overridden):
            return self._calling(declared)
        return self.tensors(None, note=True)

    @contextlib.contextmanager
    def _calling(self, declared: Mapping[Ref, str]) -> Iterator[Run]:
        """A Python call can't be stopped, so a model with loops first shows in a session that it ends."""
        with self.tensors(None) if self.loops else contextlib.nullcontext(lambda feeds: feeds) as in_session:

            def run(feeds: Arrays) -> Arrays:
                try:
                    in_session(feeds)
                except RunError as error:
                    if error.is_timeout:
                        raise
                return self._call(feeds, declared)

            yield run

    def _call(self, feeds: Arrays, declared: Mapping[Ref, str]) -> Arrays:
        assert self.source.call
        given = self._as_source(feeds)
        try:
            with without_grappler():
                results = self.source.call({name: given[ref] for name, ref in self.source.inputs.items()})
        except Exception as error:  # the model's own code may raise anything
            raise RunError(error) from None
        return self._as_engine({name: results[declared[ref]] for name, ref in self.selection.outputs.items()})

    def _as_source(self, feeds: Arrays) -> dict[Ref, np.ndarray]:
        arrays = {}
        for name, ref in self.selection.inputs.items():
            edge, array = self.selection.edges[name], feeds[name]
            if edge.order:
                array = array.transpose(np.argsort(edge.order))
            if edge.steps:
                array = preprocessed(array, edge.steps)
            arrays[ref] = array if edge.dtype == "string" else as_dtype(name, array, edge.dtype)
        return arrays

    def _as_engine(self, outputs: Arrays) -> Arrays:
        at_edges = {name: _at_edge(array, self.selection.edges[name]) for name, array in outputs.items()}
        return at_edges | {CUT_SHORT: np.array(False)} if self._bounded else at_edges

    @contextlib.contextmanager
    def tensors(self, inner: Mapping[str, Ref] | None, note: bool = False, calls: int = 1) -> Iterator[Run]:
        """Yield a function from feeds to these tensors, or else to the outputs.

        It starts from the saved variables, and makes `calls` calls.
        """
        if not (runtime := self.runtime):
            with self._in_session(inner, note, calls) as run_in_session:
                yield run_in_session
            return
        fetches = self.selection.outputs if inner is None else inner
        own = {name: ref for name, ref in fetches.items() if runtime.has(ref)}
        fed = {name: _override_of(Ref.parse(name)) for name in self.overridden}
        if fed:
            runtime = runtime.overriding({Ref.parse(name): ref for name, ref in fed.items()})
        given = [*self.given, *fed.values()]
        # A runtime can't be stopped, so a model with loops first shows in a session that it ends.
        in_session: contextlib.AbstractContextManager[Run] = contextlib.nullcontext(lambda feeds: {})
        if self.loops or len(own) < len(fetches):
            in_session = self._in_session(inner, note, calls)
        with in_session as run_translation, runtime.opened(given, list(own.values()), calls) as run_own:

            def run(feeds: Arrays) -> Arrays:
                translated = run_translation(feeds)
                overrides = {ref: feeds[name] for name, ref in fed.items()}
                results = run_own(self.selection.bindings | self._as_source(feeds) | overrides)
                found = {name: results[ref] for name, ref in own.items()}
                return self._as_engine(found) if inner is None else translated | found

            yield run

    @contextlib.contextmanager
    def _in_session(self, inner: Mapping[str, Ref] | None, note: bool, calls: int) -> Iterator[Run]:
        fetches = self.selection.outputs if inner is None else inner
        whole = read_nodes(self.graph_def)
        nodes, renamed = self._part(whole, [*fetches.values(), *map(Ref.parse, self.overridden)], note)
        # A rewrite may have merged a tensor with its identities, so the readers of them all are meant.
        roots = {name: past_identities(renamed(Ref.parse(name)), nodes) for name in self.overridden}
        nodes = _with_overrides(nodes, {root: self.overridden[name] for name, root in roots.items()})
        repaired = without_writes_to_constants(nodes)
        if note and repaired != nodes:
            self.notes["without its updates of constants"] = None
        setup = self._setup_ops(nodes, whole)
        fed = {ref: stand_in(renamed(ref)) for ref in self.given}
        needed = needed_by(setup, whole)
        graph_def = self._write(needed | repaired, fed)
        wanted = {name: str(fed.get(ref) or renamed(ref)) for name, ref in fetches.items()}
        if inner is not None:
            wanted |= {name: str(root) for name, root in roots.items() if name in inner}
        with session(graph_def, self.seconds) as opened:
            is_restored = False

            def run(feeds: Arrays) -> Arrays:
                nonlocal is_restored
                if setup and (self.keeps_state or not is_restored):
                    given = self.source.restore.feeds() if self.source.restore else {}
                    for op in setup:
                        opened.run(op, {name: each for name, each in given.items() if Ref.parse(name).node in needed})
                    is_restored = True
                arrays = self.selection.bindings | self._as_source(feeds)
                try:
                    feed = {str(fed[ref]): array for ref, array in arrays.items()}
                    feed |= {str(_override_of(root)): feeds[name] for name, root in roots.items()}
                    for _ in range(calls):
                        results = dict(opened.run(wanted, feed))
                except Exception as error:
                    raise RunError(error) from None
                return self._as_engine(results) if inner is None else results

            yield run

    def _part(self, whole: Nodes, fetches: list[Ref], note: bool) -> tuple[Nodes, Callable[[Ref], Ref]]:
        """Return the nodes to run, with calls left as they are unless a tensor inside one is needed."""
        unmoved = {new: old for old, new in self.selection.moved.items()}

        def between(nodes: Nodes, rename: Callable[[Ref], Ref]) -> Nodes:
            cuts = set(map(rename, self.given))
            return cut(nodes, [rename(ref).node for ref in fetches if ref not in self.given], cuts, _NEEDS_SETUP)

        def as_written(ref: Ref) -> Ref:
            return unmoved.get(ref, ref)

        if all(as_written(ref).node in whole for ref in (*fetches, *self.given)):
            nodes = between(whole, as_written)
            if not any(_is_absent(node) for node in nodes.values()):
                return nodes, as_written
        if note:
            self.notes["with its calls inlined to leave out the rest"] = None
        inlined = read_nodes(self.graph_def)
        Library(self.graph_def).inline(inlined, self.selection.roots)
        return between(inlined, lambda ref: ref), lambda ref: ref

    def _setup_ops(self, nodes: Nodes, whole: Nodes) -> list[str]:
        restore = self.source.restore
        variables = {name for name, node in nodes.items() if node.op in VARIABLES}
        tables = [name for name, node in nodes.items() if is_numeric_table(node)]
        fill = [op for name in tables for op in initialisers(name, whole, self.source)]
        if not restore or not variables:
            return fill
        init = [restore.init_op] if restore.init_op else []
        return [restore.op, *(init if variables & set(needed_by(init, whole)) else []), *fill]

    def _write(self, nodes: Nodes, fed: Mapping[Ref, Ref]) -> GraphDef:
        graph_def = GraphDef(versions=self.graph_def.versions)
        graph_def.library.function.extend(Library(self.graph_def).used_by(nodes.values()))
        for ref, (dtype, shape) in self.given.items():
            graph_def.node.append(make_node_def("Placeholder", fed[ref].node, {"dtype": dtype, "shape": shape}))
        placeholders = {ref.node for ref in fed.values()}
        for node in nodes.values():
            if node.name not in placeholders:
                inputs = [*(ref.short for ref in node.inputs), *(f"^{name}" for name in node.controls)]
                attrs = {key: attr for key, attr in node.attrs.items() if key not in _DROPPED_ATTRS}
                graph_def.node.add(name=node.name, op=node.op, input=inputs, attr=attrs)
        return graph_def
