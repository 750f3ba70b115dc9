"""Freeze a source: cut it, structure its control flow, and import it with its variables bound."""

from __future__ import annotations

import numpy as np

from trtprep.errors import TrtprepError
from trtprep.freeze.cut import cut, data_path, stand_in
from trtprep.freeze.definitions import output_dtype
from trtprep.freeze.feeds import declared_shape, is_ambiguous_scalar, is_feed
from trtprep.freeze.frames import structure
from trtprep.freeze.host_ops import refuse_handles
from trtprep.freeze.importer import Importer
from trtprep.freeze.input_shapes import combine, find_scalars
from trtprep.freeze.selection import Selection
from trtprep.freeze.variables import VARIABLES, detached_updates
from trtprep.graph.ir import Graph, Value
from trtprep.graph.model import Model
from trtprep.graph.order import tidy
from trtprep.options.profile import CORNERS, Corner
from trtprep.options.shapes import DEFAULT_BATCH, Dimensions, Range
from trtprep.options.table import Options
from trtprep.report.model import Stage
from trtprep.sources.calls import Library
from trtprep.sources.limits import check_constants, check_tensor_sizes
from trtprep.sources.nodes import Nodes, Ref
from trtprep.sources.source import Source
from trtprep.tfbridge.builder import Builder
from trtprep.tfbridge.shapes import infer_graph, shape_at


def to_model(source: Source, selection: Selection, options: Options, stage: Stage) -> Model:
    model = Model(Graph(), list(selection.outputs), {})
    given = {}
    for name, ref in selection.inputs.items():
        ranges = _input_ranges(name, source, selection, options, stage)
        if ranges is not None:
            model.ranges[name] = ranges
        shape = None if ranges is None else shape_at(ranges, "fixed")
        given[ref] = model.graph.add_param(name, output_dtype(selection.nodes[ref.node], ref.port), shape)
    for ref, array in selection.bindings.items():
        given[ref] = Builder(model.graph).constant(array, name=ref.node)

    model.graph.results = _import(source, selection, given, list(selection.outputs.values()), model.graph, stage)
    tidy(model.graph)
    refuse_handles(model)
    find_scalars(model)
    infer_graph(model.graph)
    check_tensor_sizes(model.graph)
    return model


def bind_input(model: Model, selection: Selection, name: str, array: np.ndarray) -> None:
    """Make an input a constant, in the model and for the reference."""
    param = model.inputs[name]
    param.replace_with(Builder(model.graph).constant(array, name=name))
    model.graph.params.remove(param)
    del model.ranges[name]
    selection.bindings[selection.inputs.pop(name)] = array
    tidy(model.graph)
    infer_graph(model.graph)


def _input_ranges(name: str, source: Source, selection: Selection, options: Options, stage: Stage) -> Dimensions | None:
    """Return the range of each dimension of an input, or None if not even its rank is known."""
    ref = selection.inputs[name]
    node = selection.nodes[ref.node]
    typed = selection.typed_shapes.get(name)
    is_cut = not node.op.startswith("Placeholder")
    if is_cut:
        inferred = _ranges_at_cut(source, selection, ref)
        declared = None if inferred is None else shape_at(inferred, "fixed")
        typed = _filled_in(typed, inferred)
    else:
        declared = declared_shape(node, ref.port)
    if name in selection.defaults:
        declared = ()
    elif is_ambiguous_scalar(node, source.graph_def):
        if typed is not None:
            declared = None
        elif output_dtype(node, 0) != "bool":
            stage.notice(f"This old graph records no shape for '{name}', so it is taken to be a scalar.")
    ranges = combine(name, declared, typed, options.batch, is_cut)
    if ranges and (typed or declared or (None,))[0] is None:
        selection.batched.add(name)
    return ranges


def _import(
    source: Source, selection: Selection, given: dict[Ref, Value], outputs: list[Ref], graph: Graph, stage: Stage
) -> list[Value]:
    """Add to `graph` the part of the source that computes `outputs` from the `given` tensors."""
    results = [stand_in(ref) if ref in given else ref for ref in outputs]
    roots = [ref.node for ref in results]
    nodes = cut(selection.nodes, roots, given)
    if detached := detached_updates(selection.nodes, nodes):
        nodes = cut(selection.nodes, [*roots, *detached], given)
    importer = Importer(source, detached)
    _check_constant_sizes(nodes, importer.library)
    for ref, value in given.items():
        importer.bind(stand_in(ref), value)
        nodes.pop(stand_in(ref).node, None)
    structured = structure(nodes, results)
    if variables := [node.name for node in nodes.values() if node.op in VARIABLES]:
        stage.record("freeze", "variables bound to their saved values", variables)
    if labels := [node.label for node in structured.values() if node.label]:
        stage.record("freeze", "TF1 loops and conds turned into regions", labels)
    return importer.run(structured, results, graph)


def _check_constant_sizes(nodes: Nodes, library: Library) -> None:
    in_functions = [node for function in library.used_by(nodes.values()) for node in function.node_def]
    constants = [(node.name, node.attrs) for node in nodes.values() if node.op == "Const"]
    constants += [(node.name, node.attr) for node in in_functions if node.op == "Const"]
    check_constants((name, attrs["value"].tensor) for name, attrs in constants)


def _filled_in(typed: Dimensions | None, inferred: Dimensions | None) -> Dimensions | None:
    """Return a cut's typed shape with its open sizes taken from the inferred one. A typed open batch stays open."""
    if typed is None:
        return inferred
    if inferred is None or len(inferred) != len(typed):
        return typed
    return (*typed[:1], *(given or found for given, found in zip(typed[1:], inferred[1:])))


def _ranges_at_cut(source: Source, selection: Selection, ref: Ref) -> Dimensions | None:
    """Infer an inner tensor's sizes from the part that is about to be cut off, and the shapes typed for its inputs."""
    typed: dict[Ref, Dimensions] = {}
    for name, start in (selection.inputs | selection.before_cuts).items():
        dimensions = selection.typed_shapes.get(name)
        if start != ref and dimensions is not None:
            typed[start] = dimensions
    starts = [
        each
        for each in data_path(selection.nodes, [ref], {*typed, *selection.bindings})
        if each in typed or each in selection.bindings or is_feed(selection.nodes[each.node])
    ]
    has_ranges = any(size and size.fixed is None for start in starts for size in typed.get(start, ()))
    corners = CORNERS if has_ranges else CORNERS[:1]  # without ranges, all corners are the same
    shapes = []
    for corner in corners:
        graph = Graph()
        given = {start: _start(graph, selection, start, typed.get(start), corner) for start in starts}
        try:
            (value,) = _import(source, selection, given, [ref], graph, Stage("freeze"))
        except TrtprepError:
            return None  # what can't be converted is often the very reason for the cut
        if value.shape is None:
            return None
        shapes.append(value.shape)
    if len({len(shape) for shape in shapes}) > 1:
        return None
    return tuple(_range_through(sizes) for sizes in zip(*shapes))


def _start(graph: Graph, selection: Selection, ref: Ref, typed: Dimensions | None, corner: Corner) -> Value:
    """Add an input of the part before a cut, with its typed sizes at one corner of their ranges."""
    if ref in selection.bindings:
        return Builder(graph).constant(selection.bindings[ref], name=ref.node)
    node = selection.nodes[ref.node]
    shape = declared_shape(node, ref.port) if is_feed(node) or node.op.startswith("Placeholder") else None
    if typed is not None:
        name = next(name for name, each in (selection.inputs | selection.before_cuts).items() if each == ref)
        ranges = combine(name, shape or None, typed, None, is_cut=False) or ()
        # An open batch that was typed as -1 gets its range at the cut, like any other.
        shape = shape_at(tuple(None if size is DEFAULT_BATCH else size for size in ranges), corner)
    return graph.add_param(ref.short, output_dtype(node, ref.port), shape)


def _range_through(sizes: tuple[int | None, ...]) -> Range | None:
    """Return the range of one dimension from its size at each corner, or at the only one."""
    known = [size for size in sizes if size is not None]
    if len(known) < len(sizes):
        return None
    return Range(min(known), known[len(known) // 2], max(known))
