"""Decide which tensors are the inputs, which are bound to constants, and which are the outputs."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from trtprep.errors import ConversionError, IdleFlagError, InputError, listing, suggestion
from trtprep.freeze.cut import data_path
from trtprep.freeze.definitions import output_dtype
from trtprep.freeze.feeds import declared_shape, is_feed, is_scalar_feed
from trtprep.freeze.find_outputs import find_outputs
from trtprep.freeze.lookup import find_tensor
from trtprep.graph.ir import Shape
from trtprep.graph.order import reachable
from trtprep.options.asked_sizes import names_in
from trtprep.options.frames import Preprocessing
from trtprep.options.named_sizes import BATCH
from trtprep.options.shapes import Dimensions, format_shape
from trtprep.options.table import Options
from trtprep.report.model import Stage
from trtprep.sources.calls import Library
from trtprep.sources.nodes import Nodes, Ref, SourceNode, missing, needed_by, past_identities, read_nodes
from trtprep.sources.source import Source
from trtprep.tfbridge.ops import read_weights

USES_DEFAULT = "optional inputs bound to their defaults; --input keeps one"


class Padding(NamedTuple):
    axis: int
    length: int  # that the axis is cut or padded to


class Edge(NamedTuple):
    """An input or output as the source has it, and the order of its axes in the engine if that differs."""

    dtype: str
    shape: Shape
    order: tuple[int, ...] | None
    padding: Padding | None = None
    is_count: bool = False  # does the engine return only how much of that length is filled?
    steps: Preprocessing | None = None  # that the engine takes before it has this input


@dataclass
class Selection:
    """The tensors of the source that the model runs between. Inputs and outputs go by their names in the engine."""

    nodes: Nodes  # the source's nodes, with calls inlined
    roots: list[str]  # the calls that these nodes need are the ones inlined
    moved: dict[Ref, Ref]  # where the outputs of those calls went
    inputs: dict[str, Ref] = field(default_factory=dict)
    before_cuts: dict[str, Ref] = field(default_factory=dict)  # named inputs that only give a later cut its shape
    typed_shapes: dict[str, Dimensions | None] = field(default_factory=dict)
    typed_names: dict[str, str] = field(default_factory=dict)  # how the options spell the inputs that they name
    batched: set[str] = field(default_factory=set)  # the inputs whose leading axis takes its range from --batch
    bindings: dict[Ref, np.ndarray] = field(default_factory=dict)
    outputs: dict[str, Ref] = field(default_factory=dict)
    defaults: dict[str, np.ndarray] = field(default_factory=dict)  # of the inputs that are optional scalars
    edges: dict[str, Edge] = field(default_factory=dict)
    has_step_bound: bool = False  # has --max-steps added its output?
    dropped: list[str] = field(default_factory=list)  # the optional inputs, as typed, that have no part in the model


def select(source: Source, options: Options, stage: Stage, optional_inputs: Collection[str] = ()) -> Selection:
    """Inline the source's calls, and choose its inputs and outputs from the options and from what it declares.

    `optional_inputs` are those of `options.inputs` that are left out if no output depends on them.
    """
    nodes = read_nodes(source.graph_def)
    for name, ref in (*source.inputs.items(), *source.outputs.items()):
        if ref.node not in nodes:
            raise missing(ref.node, f"the signature's {name}")
    outputs = {} if options.outputs else _default_outputs(source, nodes, options, stage)
    if source.outputs:
        roots = [ref.node for ref in source.outputs.values()] + [Ref.parse(name).node for name in options.outputs]
    else:
        roots = list(nodes)
    moved = Library(source.graph_def).inline(nodes, roots)
    if moved:
        stage.record("inline_calls", "function calls inlined", list(dict.fromkeys(ref.node for ref in moved)))

    selection = Selection(nodes, roots, moved, outputs={name: moved.get(ref, ref) for name, ref in outputs.items()})
    for typed in options.outputs:
        name, ref = _find("--output", typed, source.layers | source.outputs, selection, options)
        selection.outputs[name] = ref
    _take_named_inputs(selection, source, options, optional_inputs, stage)
    _set_aside_inputs_before_cuts(selection, stage)
    _take_other_inputs(selection, source, keep_unused=not options.outputs, stage=stage)
    for name in [name for name in selection.outputs if name in selection.inputs]:
        # Inputs and outputs share one namespace in ONNX and TensorRT.
        selection.outputs[f"{name}_output"] = selection.outputs.pop(name)
        stage.notice(f"An input and an output are both called '{name}'. The output is now '{name}_output'.")
    return selection


def _default_outputs(source: Source, nodes: Nodes, options: Options, stage: Stage) -> dict[str, Ref]:
    """Return the outputs that the source declares, or else those that its structure suggests."""
    if source.outputs:
        return dict(source.outputs)
    cuts = [ref for ref in map(Ref.parse, options.inputs) if ref.node in nodes]
    outputs = {ref.short: ref for ref in find_outputs(nodes, cuts)}
    stage.record("find_outputs", "outputs found from the graph's structure", list(outputs))
    return outputs


def _find(flag: str, typed: str, declared: dict[str, Ref], selection: Selection, options: Options) -> tuple[str, Ref]:
    """Find a tensor by its name in the source, or else by the one that --rename or --strip-prefix will give it."""
    errors = []
    for name in options.source_names(typed):
        try:
            return find_tensor(flag, name, declared, selection.nodes, selection.moved)
        except InputError as error:
            errors.append(error)
    raise errors[0]


def _take_named_inputs(
    selection: Selection, source: Source, options: Options, optional: Collection[str], stage: Stage
) -> None:
    """Add the tensors that --input and --set name to the selection."""
    declared = source.layers | source.inputs
    taken: dict[Ref, str] = {}

    def find(flag: str, typed: str) -> tuple[str, Ref]:
        name, ref = _find(flag, typed, declared, selection, options)
        if ref in taken:
            raise InputError(f"{flag} '{typed}' names the same tensor as {taken[ref]}.", "Give it once.")
        taken[ref] = f"{flag} '{typed}'"
        return name, ref

    def find_for_profile(typed: str) -> tuple[str, Ref]:
        try:
            return find("--profile", typed)
        except InputError as error:
            sizes = dict.fromkeys([*names_in(options.typed_inputs), BATCH])
            if typed in sizes:
                cause = f"--profile: the size '{typed}' takes one range, and not a shape or -1."
                raise InputError(cause, f"Write it as {typed}=4 or {typed}=1..4..8.") from None
            error.remedy = (
                f"{suggestion(typed, sizes) or error.remedy} A profile names inputs, or the sizes {listing(sizes)}."
            )
            raise

    upstream = _upstream(selection, selection.outputs.values()) if optional else set()
    for typed, shape in options.inputs.items():
        name, ref = find("--input", typed) if typed in options.typed_inputs else find_for_profile(typed)
        if typed in optional and ref not in upstream:
            selection.dropped.append(typed)
        else:
            selection.inputs[name] = ref
            selection.typed_shapes[name] = shape
            selection.typed_names[name] = typed
    for typed, value in options.bindings.items():
        name, ref = find("--set", typed)
        selection.bindings[ref] = _bound_value(name, value, selection.nodes[ref.node], ref.port)
        stage.record("bind_inputs", f"bound to {value!s} by --set", [name])


def _upstream(selection: Selection, refs: Iterable[Ref]) -> set[Ref]:
    """Return these tensors and all that they are computed from. The nodes are not checked, as they may be cut off."""
    nodes = selection.nodes
    return set(reachable(refs, lambda ref: nodes[ref.node].inputs if ref.node in nodes else ()))


def _set_aside_inputs_before_cuts(selection: Selection, stage: Stage) -> None:
    """A named input that reaches the outputs only through a cut is no input of the model."""
    if len(selection.inputs) < 2:
        return
    named = {*selection.inputs.values(), *selection.bindings}
    on_path = set(data_path(selection.nodes, selection.outputs.values(), named))
    cut_off = _upstream(selection, on_path.intersection(selection.inputs.values())) - on_path
    for name in [name for name, ref in selection.inputs.items() if ref in cut_off]:
        selection.before_cuts[name] = selection.inputs.pop(name)
        stage.notice(f"'{name}' lies before a cut, so it is no input. Its shape only serves to work out the cut's.")


def _take_other_inputs(selection: Selection, source: Source, keep_unused: bool, stage: Stage) -> None:
    """Add the inputs that the outputs need and the user did not name. Then put all the inputs in order."""
    nodes = selection.nodes
    named = {*selection.inputs.values(), *selection.bindings}
    declared = {ref: name for name, ref in source.inputs.items()}
    path = data_path(nodes, selection.outputs.values(), named | set(declared))
    on_path = set(path)
    inner_cuts = [ref for ref in named if ref not in declared and not nodes[ref.node].op.startswith("Placeholder")]
    if idle := [name for name, ref in selection.inputs.items() if ref in inner_cuts and ref not in on_path]:
        cause = f"--input {listing(idle)}: no output depends on it."
        raise IdleFlagError(cause, "Drop it, or change --output.", "input", idle)

    found = [ref for ref in path if ref not in named and (ref in declared or is_feed(nodes[ref.node]))]
    defaults = [ref for ref in path if nodes[ref.node].op == "PlaceholderWithDefault" and ref not in {*named, *found}]
    if not found and not selection.inputs:  # then a placeholder with a default must be where the data comes in
        found = [ref for ref in defaults if not is_scalar_feed(nodes[ref.node])]
    if not found and not selection.inputs:  # an input may reach the outputs only through a variable that it writes
        needed = needed_by([ref.node for ref in selection.outputs.values()], nodes)
        found = [ref for ref in declared if ref.node in needed and ref not in named]
        on_path.update(found)
    if not found and not selection.inputs:
        raise ConversionError("the outputs depend on no input.", "Name the tensor to feed with --input NAME=SHAPE.")
    for ref in defaults:
        if ref not in found:
            _take_optional_input(selection, ref, stage)
    if keep_unused and not inner_cuts:
        # Callers feed a whole signature, so the engine takes it too.
        unused = [ref for ref in declared if ref not in named and ref not in on_path]
        found += [ref for ref in unused if output_dtype(nodes[ref.node], ref.port) != "string"]
    selection.inputs |= {declared.get(ref, ref.short): ref for ref in found}
    selection.inputs = _in_declared_order(selection.inputs, declared)


def _take_optional_input(selection: Selection, ref: Ref, stage: Stage) -> None:
    """Keep a PlaceholderWithDefault as an input if it is one number, which may be a training switch.

    Any other is left to its default.
    """
    nodes = selection.nodes
    default = nodes[past_identities(nodes[ref.node].inputs[0], nodes).node]
    weights = read_weights(default.attrs["value"].tensor) if default.op == "Const" else None
    if weights and weights.shape == () and weights.dtype != "string":
        selection.inputs[ref.short] = ref
        selection.defaults[ref.short] = weights.load()
    else:
        stage.record("bind_inputs", USES_DEFAULT, [ref.short])


def _in_declared_order(inputs: dict[str, Ref], declared: Iterable[Ref]) -> dict[str, Ref]:
    """Put the declared inputs first, in their order, and the others after them by name."""
    positions = {ref: position for position, ref in enumerate(declared)}
    names = sorted(inputs, key=lambda name: (positions.get(inputs[name], len(positions)), name))
    return {name: inputs[name] for name in names}


def _bound_value(name: str, value: object, node: SourceNode, port: int) -> np.ndarray:
    """Return the value with the tensor's dtype and, if it declares one, its shape."""
    dtype = output_dtype(node, port)
    shape = declared_shape(node, port) if node.op.startswith("Placeholder") else None
    described = f"{dtype} of shape {format_shape(shape)}" if shape else dtype
    error = InputError(
        f"--set {name}: {value} does not fit this input, which is {described}.", "Give a value that does."
    )
    try:
        typed = np.asarray(value)
        with np.errstate(all="ignore"):
            converted = typed.astype(dtype)
        is_real = typed.dtype.kind in "biuf"  # booleans, signed or unsigned integers, or floats
        if not is_real or ("float" not in dtype and not np.array_equal(typed, converted)):
            raise error
        if shape:  # an open dimension takes the value's size
            broadcast = np.broadcast_shapes(converted.shape, tuple(size or 1 for size in shape))
            full_shape = tuple(size or found for size, found in zip(shape, broadcast, strict=True))
            converted = np.broadcast_to(converted, full_shape)
    except (ValueError, TypeError, OverflowError):
        raise error from None
    return np.array(converted)
