"""Give each open axis of the inputs its named sizes and its ranges, from the user's flags and from the graph."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from trtprep.errors import InputError, listing, suggestion
from trtprep.freeze.feeds import declared_shape
from trtprep.freeze.selection import Selection
from trtprep.graph.model import Model
from trtprep.options.asked_sizes import AskedProfile
from trtprep.options.named_sizes import BATCH, Axis, NamedSizes
from trtprep.options.shapes import DEFAULT_BATCH, Range, Sum
from trtprep.options.table import Options
from trtprep.passes.tied_sizes.claims import Claim, Claims
from trtprep.passes.tied_sizes.tracker import tie_sizes
from trtprep.report.model import Stage
from trtprep.tfbridge.shapes import ShapeError, infer_graph


def settle_sizes(model: Model, selection: Selection, options: Options, stage: Stage) -> InputError | None:
    """Set the model's `sizes` and `ranges`.

    Return the first disagreement that the model may get round, by broadcasting a 1 or in a branch. It is the likely
    cause if the model then turns its shapes down.
    """
    named = _named_axes(model, selection, options)
    typed = {name for total in named.values() for name in total.names}
    opened = _opened_axes(model, selection)
    axes = {axis: named.get(axis) or Sum((axis.own_name,)) for axis in _axes(model) if axis in {*named, *opened}}
    profiles = [list(_claims(model, selection, axes, named, asked)) for asked in options.asked_profiles]
    batches = [axis for axis in axes if axis.position == 0 and len(model.ranges[axis.input]) > 1]
    claims = Claims(axes, profiles, typed, batches)
    if len({axis.input for axis in axes}) > 1 and (copy := _with_open_axes(model, axes)):
        tie_sizes(copy, claims)

    ranges = claims.ranges()
    _require_ranges(claims.axes, ranges, typed)
    sizes = NamedSizes(claims.axes, tuple(ranges))
    model.set_sizes(_with_batch_named(sizes, typed))
    _refuse_other_fixed_sizes(model, selection, options)
    _refuse_idle_profiles(model, options)
    _refuse_no_data(model)
    for axis, given in claims.widened().items():
        stage.notice(
            f"The range of {axis} is widened from {given} to {model.ranges[axis.input][axis.position]}: "
            "it is a sum of other sizes, and TensorRT needs their ranges to add up. "
            f"If {given.max} is the model's limit, the caller must keep to it."
        )
    return claims.doubts[0] if claims.doubts else None


def describe_ties(model: Model, stage: Stage) -> None:
    by_sum: dict[Sum, list[Axis]] = {}
    for axis, total in model.sizes.tied.items():
        by_sum.setdefault(total, []).append(axis)
    for total, axes in by_sum.items():
        stage.record("tied_sizes", f"tied: their size is {total}", [f"{name}[{position}]" for name, position in axes])


def _axes(model: Model) -> list[Axis]:
    return [Axis(name, position) for name, ranges in model.ranges.items() for position in range(len(ranges))]


def _named_axes(model: Model, selection: Selection, options: Options) -> dict[Axis, Sum]:
    named = {}
    for name in model.ranges:
        for position, size in enumerate(options.typed_inputs.get(selection.typed_names.get(name, "")) or ()):
            if isinstance(size, Sum):
                named[Axis(name, position)] = size
    return named


def _opened_axes(model: Model, selection: Selection) -> set[Axis]:
    """Return the open axes. If one has no range, add those that a flag fixed, since it may follow from them."""
    opened = {axis for axis in _axes(model) if (model.inputs[axis.input].shape or ())[axis.position] is None}
    if any(None in ranges for ranges in model.ranges.values()):
        for name, ranges in model.ranges.items():
            declared = _declared(name, selection, len(ranges))
            opened |= {Axis(name, position) for position, size in enumerate(declared) if size is None}
    return opened


def _declared(name: str, selection: Selection, rank: int) -> tuple[int | None, ...]:
    """Return the shape that the source gives a placeholder, or no sizes for a cut."""
    ref = selection.inputs[name]
    node = selection.nodes[ref.node]
    shape = declared_shape(node, ref.port) if node.op.startswith("Placeholder") else None
    return shape if shape is not None and len(shape) == rank else ()


def _claims(
    model: Model, selection: Selection, axes: Mapping[Axis, Sum], named: Mapping[Axis, Sum], asked: AskedProfile
) -> Iterator[Claim]:
    """Yield the ranges that the flags give in one profile."""
    names = {name for total in named.values() for name in total.names}
    sizes = {BATCH: DEFAULT_BATCH} | asked.sizes
    yield from (Claim(name, sizes[name]) for name in sizes if name in names)
    for axis in axes:
        shape = asked.shapes.get(selection.typed_names.get(axis.input, ""))
        found = model.ranges[axis.input][axis.position]  # which the source or a cut may have given
        if shape and (given := shape[axis.position]):
            yield Claim(axis, given)
        elif axis in named:
            is_declared = axis.position and any(_declared(axis.input, selection, len(shape or ()))[axis.position :][:1])
            if found and is_declared:
                yield Claim(axis, found)
        elif axis.position == 0 and axis.input in selection.batched:
            yield Claim(axis, sizes[BATCH])
        elif found:
            yield Claim(axis, found)


def _with_open_axes(model: Model, axes: Mapping[Axis, Sum]) -> Model | None:
    """Return a copy in which these axes are open, or None if a node can't take that."""
    copy = model.copy()
    for name, value in copy.inputs.items():
        sizes = enumerate(value.shape or ())
        value.shape = value.shape and tuple(None if Axis(name, position) in axes else size for position, size in sizes)
    try:
        infer_graph(copy.graph)
    except ShapeError:
        return None
    return copy


def _require_ranges(axes: Mapping[Axis, Sum], profiles: list[dict[str, Range]], typed: set[str]) -> None:
    """Refuse a size that the user named, or gave a range in one profile, and that lacks a range somewhere."""
    for axis, total in axes.items():
        for name in total.names:
            lacking = [number for number, ranges in enumerate(profiles) if name not in ranges]
            if lacking and len(lacking) < len(profiles):
                subject = f"the size '{name}'" if name in typed else str(axis)
                raise InputError(
                    f"--profile: {subject} has no range in profile {lacking[0]}, counting from 0.",
                    "Give it one in each profile, or one for all of them with --size or --input.",
                )
            if lacking and name in typed:
                others = sorted({*typed, BATCH} - {name})
                remedy = f"{suggestion(name, others)} Give its range, as in --size {name}=1..64."
                raise InputError(f"--input {axis.input}: the size '{name}' has no range.", remedy.strip())
        if any((reached := total.range_in(ranges)) and reached.min < 0 for ranges in profiles):
            raise InputError(f"{axis} is {total}, which would be below 0.", "Start the ranges higher.")


def _with_batch_named(sizes: NamedSizes, typed: set[str]) -> NamedSizes:
    """If the inputs have one leading size between them, and the user has not named it, call it the batch."""
    batch = sizes.without_fixed().batch
    if batch is None or batch != Sum(batch.names[:1]) or typed & {BATCH, *batch.names}:
        return sizes
    return sizes.renamed({batch.names[0]: BATCH})


def _refuse_other_fixed_sizes(model: Model, selection: Selection, options: Options) -> None:
    """A size that only some profiles give has not yet been compared with what the model fixes."""
    for asked, profile in zip(options.asked_profiles, model.profiles()):
        for name, ranges in profile.ranges.items():
            for position, given in enumerate(asked.shapes.get(selection.typed_names.get(name, ""), ())):
                if given and (found := ranges[position]) and not found.min <= given.min <= given.max <= found.max:
                    raise InputError(
                        f"--profile: {Axis(name, position)} is given as {given}, but it is fixed at {found}.",
                        "Give that input a shape in every profile, or -1 for that axis.",
                    )


def _refuse_no_data(model: Model) -> None:
    for profile in model.profiles():
        empty = [name for name, ranges in profile.ranges.items() if Range.of(0) in ranges]
        if empty and len(empty) == len(model.inputs):
            raise InputError(
                f"a size of 0 leaves {listing(empty)} always empty, and the model has no other input.",
                "Write -1 for an open size, or a range such as 0..8.",
            )


def _refuse_idle_profiles(model: Model, options: Options) -> None:
    shapes = [each.ranges for each in model.profiles()]
    for number, ranges in enumerate(shapes):
        if (first := shapes.index(ranges)) < number:
            keys = dict.fromkeys(key for position in (first, number) for key in options.profiles[position])
            raise InputError(
                f"--profile: profiles {first} and {number}, counting from 0, give the inputs the same shapes.",
                f"Drop one of them, or check that the model leaves {listing(keys)} open.",
            )
