"""Give the model the names, layouts and types that the user asked for at its inputs and outputs."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

import numpy as np

from trtprep.errors import IdleFlagError, InputError, listing, suggestion
from trtprep.freeze.selection import Edge, Padding, Selection
from trtprep.freeze.varying_axes import varying_axis
from trtprep.graph.ir import Mark, Value
from trtprep.graph.model import Model
from trtprep.graph.order import tidy
from trtprep.options.table import Options
from trtprep.report.model import Stage
from trtprep.tfbridge.builder import Builder
from trtprep.tfbridge.shapes import infer_graph


def adapt_interface(model: Model, selection: Selection, options: Options, stage: Stage) -> None:
    """Change the model, and note in `selection.edges` how its tensors now relate to the source's."""
    stripped = _strip_prefix(model, options.strip_prefix, stage)
    names = _new_names([*model.inputs, *model.outputs], options.renames, stripped, stage)
    input_names = {name: names[name] for name in model.inputs}
    output_names = {name: names[name] for name in model.outputs}

    nchw = {_find("--nchw", typed, names) for typed in options.nchw}
    dtypes = {_find("--input-dtype", typed, input_names): dtype for typed, dtype in options.input_dtypes.items()}
    for name, value in (model.inputs | model.outputs).items():
        order = _channels_first(name, value) if name in nchw else None
        selection.edges[names[name]] = Edge(value.dtype, value.shape, order)
        if order:
            stage.record("channels_first", "channels put first, as --nchw asks", [names[name]])

    for name, param in model.inputs.items():
        param.node.name = names[name]
        order = selection.edges[names[name]].order
        build = Builder(model.graph, f"{param.name}/as_source")
        _adapt_input(param, dtypes.get(name, param.dtype), order, build, stage)
        if order:
            model.ranges[name] = tuple(model.ranges[name][axis] for axis in order)
    model.ranges = {names[name]: sizes for name, sizes in model.ranges.items()}
    selection.inputs = {names[name]: ref for name, ref in selection.inputs.items()}

    lengths = {_find("--pad-output", typed, output_names): length for typed, length in options.padded_outputs.items()}
    model.output_names = [names[name] for name in model.output_names]
    selection.outputs = {names[name]: ref for name, ref in selection.outputs.items()}
    for name, length in lengths.items():
        _pad_output(model, selection, names[name], length, stage)
    _transpose_outputs(model, selection)

    if nchw or dtypes or lengths:
        tidy(model.graph)
        infer_graph(model.graph)


def _transpose_outputs(model: Model, selection: Selection) -> None:
    results = []
    for name, value in model.outputs.items():
        if order := selection.edges[name].order:
            value = Builder(model.graph, f"{name}/nchw").op("Transpose", value, order)
        results.append(value)
    model.graph.results = results


def _adapt_input(param: Value, dtype: str, order: tuple[int, ...] | None, build: Builder, stage: Stage) -> None:
    """Give the input this dtype and axis order, and convert it back for the nodes that read it."""
    uses = list(param.uses)
    source_dtype = param.dtype
    value = param
    if order and param.shape:
        param.shape = tuple(param.shape[axis] for axis in order)
    if dtype != source_dtype:
        if source_dtype in ("string", "bool") or "complex" in source_dtype:
            raise InputError(f"--input-dtype: '{param.name}' is {source_dtype}, not a real number.", "Drop the flag.")
        param.dtype = dtype
        value = build.op("Cast", value, DstT=source_dtype)
        stage.record("input_dtype", f"taken as {dtype}, and cast to {source_dtype}", [param.name])
        narrows_to_integers = "int" in source_dtype and not np.can_cast(dtype, source_dtype)
        if narrows_to_integers:
            value.node.marks |= {Mark.BOUNDS_INPUT}
            if dtype == "float32":  # then a later cast back to float32 cancels this one
                value.node.marks |= {Mark.EXACT_CAST}
            stage.notice(f"The source takes '{param.name}' as {source_dtype}, so feed only values of that type.")
    if order:
        value = build.op("Transpose", value, np.argsort(order).tolist())
    for node, position in uses:
        node.set_input(position, value)


def _pad_output(model: Model, selection: Selection, name: str, length: int, stage: Stage) -> None:
    """Cut or pad an output's varying axis to `length`, and add the output NAME_count for how much is filled."""
    value = model.outputs[name]
    count_name = f"{name}_count"
    if value.shape is None or None not in value.shape:
        raise InputError(f"--pad-output: '{name}' has no axis of varying length.", "Drop the flag.")
    if count_name in selection.edges:
        raise InputError(f"--pad-output: the name '{count_name}' is taken.", "Free it with --rename.")
    axis = varying_axis(model, name)
    rank = len(value.shape)

    build = Builder(model.graph, f"{name}/padded")
    count = build.op("Minimum", build.op("Squeeze", build.sizes(value, axis, axis + 1)), length)
    sizes = build.op("Pack", *(count if each == axis else -1 for each in range(rank)))
    cut = build.op("Slice", value, [0] * rank, sizes)
    at_end_of_axis = np.zeros((rank, 2), "int32")
    at_end_of_axis[axis, 1] = 1
    paddings = build.op("Mul", build.op("Sub", length, count), at_end_of_axis)
    padded = build.op("Pad", cut, paddings)

    outputs = model.outputs | {name: padded, count_name: count}
    model.graph.results = list(outputs.values())
    model.output_names.append(count_name)
    edge = selection.edges[name]._replace(padding=Padding(axis, length))
    selection.edges[name] = edge
    selection.edges[count_name] = edge._replace(order=None, is_count=True)
    selection.outputs[count_name] = selection.outputs[name]
    stage.record("pad_output", f"cut or padded with zeros to {length}, with a count beside it", [name])


def _channels_first(name: str, value: Value) -> tuple[int, ...]:
    """Return the order of axes that moves the last one to just after the batch."""
    if value.rank is None or value.rank < 3:
        found = "an unknown number of" if value.rank is None else value.rank
        raise InputError(
            f"--nchw: '{name}' has {found} axes, and needs a batch, a position and channels.",
            "Name an image, and give an input's shape with --input if the model lacks it.",
        )
    return (0, value.rank - 1, *range(1, value.rank - 1))


def _strip_prefix(model: Model, prefix: str | None, stage: Stage) -> dict[str, str]:
    """Rename the inner nodes. Return what each name in the model becomes."""
    if not prefix:
        return {}
    nodes = list(model.graph.walk())
    names = list(dict.fromkeys([*model.inputs, *model.outputs, *(node.name for node in nodes)]))
    if any(name.startswith(f"{prefix}/") for name in names):
        prefix += "/"
    changed = [name for name in names if name.startswith(prefix) and name != prefix]
    if not changed:
        scopes = dict.fromkeys(name.partition("/")[0] + "/" for name in names if "/" in name)
        remedy = f"The names start with {listing(scopes)}." if scopes else "Drop --strip-prefix."
        raise IdleFlagError(f"--strip-prefix: no name starts with '{prefix}'.", remedy, "strip_prefix")
    stripped = {name: name for name in names} | {name: name.removeprefix(prefix) for name in changed}
    _refuse_collisions("--strip-prefix", stripped, "Use --rename for the inputs and outputs instead.")
    for node in nodes:
        node.name = stripped[node.name]
    stage.record("strip_prefix", f"'{prefix}' taken off their names", changed)
    return stripped


def _new_names(
    old: Iterable[str], renames: Mapping[str, str], stripped: Mapping[str, str], stage: Stage
) -> dict[str, str]:
    """Map each input's and output's name to what it is called after --strip-prefix and --rename."""
    names = {name: stripped.get(name, name) for name in old}
    asked = {_find("--rename", typed, names): new for typed, new in renames.items()}
    if len(asked) < len(renames):
        raise InputError("--rename names one tensor twice.", "Give it once.")
    _refuse_collisions("--rename", names | asked, "Give each input and output a name of its own.")
    for name, new in asked.items():
        stage.record("rename", f"renamed to '{new}'", [name])
    return names | asked


def _refuse_collisions(flag: str, names: Mapping[str, str], remedy: str) -> None:
    owners: dict[str, str] = {}
    for old, new in names.items():
        if owners.setdefault(new, old) != old:
            raise InputError(f"{flag}: '{owners[new]}' and '{old}' would both be called '{new}'.", remedy)


def _find(flag: str, typed: str, names: Mapping[str, str]) -> str:
    """Return the source's name of the tensor that goes by this name, before or after renaming."""
    known: Collection[str] = dict.fromkeys([*names, *names.values()])
    by_name = {new: old for old, new in names.items()} | {old: old for old in names}
    found = by_name.get(typed) or by_name.get(typed.removesuffix(":0"))
    if found is None:
        role = {"--input-dtype": "input", "--pad-output": "output"}.get(flag, "input or output")
        remedy = suggestion(typed, known) or f"Choose from {listing(names)}."
        keyword = flag.removeprefix("--").replace("-", "_")
        raise IdleFlagError(f"{flag}: the model has no {role} '{typed}'.", remedy, keyword, [typed])
    return found
