"""Change a bundle's profiles as `trtprep build --batch` and `--input` ask, keeping its sizes tied.

The work is done on named sizes, where an axis without a tie has a size of its own. TensorRT needs the ties to hold at
the smallest, the tuned and the largest shapes, so each of those is worked out by itself.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from trtprep.bundle.manifest import Manifest
from trtprep.engine.ties import Axis, named_sizes, tied_axes
from trtprep.errors import InputError, listing, suggestion
from trtprep.options.profile import Profile
from trtprep.options.shapes import Dimensions, Range, format_shape
from trtprep.report.model import Tensor

_BATCH = "batch"

Sizes = dict[str, Range]  # by name


def narrowed_profiles(
    manifest: Manifest, inputs: Mapping[str, Dimensions | None], batch: Range | None
) -> list[Profile]:
    """Return the bundle's profiles with these changes. Only the batch may leave the range that was validated.

    A profile that holds none of the shapes asked for is dropped, and those that become the same are merged.
    """
    if not inputs and not batch:
        return manifest.profiles
    axes = _axes_of(manifest.inputs)
    batch_sizes = {axis.sizes[0] for axis in batch_axes(manifest.inputs)}
    if batch and not batch_sizes:
        raise _no_batch_error(manifest.inputs)
    asked = _asked_sizes(manifest.profile, axes, batch_sizes, inputs)
    if batch:
        asked = dict.fromkeys(batch_sizes, batch) | asked
    profiles = []
    for validated in manifest.profiles:
        sizes = _narrowed(_sizes_in(validated, axes), asked, batch_sizes)
        if sizes is not None and (profile := _with_sizes(validated, axes, sizes)) not in profiles:
            profiles.append(profile)
    if not profiles:
        raise InputError(
            f"--input: none of the bundle's profiles holds those shapes of {listing(inputs)}.",
            "Convert the model again with a --profile that does.",
        )
    if manifest.needs_its_batch_range and (moved := unvalidated_batches([manifest.profile], profiles)):
        raise InputError(
            f"model.onnx was written for its range of batches, since the model computes with its sizes, and {moved}.",
            "Convert the model again with that --batch.",
        )
    return profiles


def with_batch(inputs: Sequence[Tensor], profile: Profile, batch: Range) -> Profile:
    """Return the profile with another batch, on whichever axes that lies."""
    axes = _axes_of(inputs)
    changed = {axis.sizes[0]: batch for axis in batch_axes(inputs)}
    return _with_sizes(profile, axes, _sizes_in(profile, axes) | changed)


def batch_axes(inputs: Sequence[Tensor]) -> list[Axis]:
    """Return the axes that hold the batch, or none if it is fixed or can't be told.

    Those are the open first axes, and what is tied to them. If they have several names, the batch must be called so.
    """
    axes, tied = _axes_of(inputs), tied_axes(inputs)
    open_first = {tensor.name for tensor in inputs if tensor.shape and tensor.shape[0] == -1}
    leading = [axis for axis in axes if axis.position == 0 and axis.input in open_first]
    untied = [axis for axis in leading if axis not in tied]
    names = {axis.formula for axis in leading if axis in tied}
    if any(axis.formula == _BATCH for axis in tied):
        names = {_BATCH}
    if len(names) > 1:
        return []
    return [axis for axis in axes if axis in untied or axis.sizes == (axis.formula,) == tuple(names)]


def unvalidated_batches(validated: Sequence[Profile], profiles: Sequence[Profile]) -> str | None:
    """Return a clause about the first input whose batch leaves the ranges that it was converted for, if one does."""
    for profile in profiles:
        for name, ranges in profile.ranges.items():
            for position, new in enumerate(ranges):
                olds = [each.ranges[name][position] for each in validated]
                if not any(_is_inside(new, old) for old in olds):
                    spans = " and ".join(dict.fromkeys(f"{old.min} to {old.max}" for old in olds))
                    return f"'{name}' was validated only for batches of {spans}"
    return None


def _axes_of(inputs: Sequence[Tensor]) -> list[Axis]:
    """Return every axis of the inputs that have open sizes."""
    tied = {(axis.input, axis.position): axis for axis in tied_axes(inputs)}
    return [
        tied.get((tensor.name, position)) or Axis(tensor.name, position, (f"{tensor.name}[{position}]",))
        for tensor in inputs
        if tensor.profile
        for position in range(len(tensor.profile["min"]))
    ]


def _no_batch_error(inputs: Sequence[Tensor]) -> InputError:
    if leading := [tensor.name for tensor in inputs if tensor.shape and tensor.shape[0] == -1]:
        return InputError(
            f"--batch: the first axes of {listing(leading)} differ, and no size is named '{_BATCH}'.",
            "Give the shapes with --input NAME=SHAPE.",
        )
    return InputError("--batch: the bundle's batch size is fixed.", "Convert the model again with --batch.")


def _asked_sizes(
    covering: Profile, axes: list[Axis], batch_sizes: set[str], inputs: Mapping[str, Dimensions | None]
) -> Sizes:
    """Return the named sizes that --input sets. Refuse shapes that were not validated, or that break a tie."""
    if unknown := [name for name in inputs if name not in covering.ranges]:
        remedy = suggestion(unknown[0], covering.ranges) or "To change a fixed size, convert the model again."
        raise InputError(f"--input: the bundle has no input {listing(unknown)} with open sizes.", remedy)
    asked: dict[Axis, Range] = {}
    for name, shape in inputs.items():
        if shape is None:
            continue
        validated = covering.ranges[name]
        given = {axis: size for axis, size in zip((each for each in axes if each.input == name), shape) if size}
        checked = [axis for axis in given if batch_sizes.isdisjoint(axis.sizes)]
        if len(shape) != len(validated) or not all(_is_inside(given[a], validated[a.position]) for a in checked):
            raise InputError(
                f"--input: '{name}' was converted for {format_shape(validated)}, "
                f"which does not hold {format_shape(shape)}.",
                "Convert the model again with that shape.",
            )
        asked |= given
    try:
        sizes = _named_ranges(asked)
    except InputError as error:
        raise InputError(f"--input: {error.cause}", f"{error.remedy} Or leave it as -1, and it follows.") from None
    for axis in asked:
        if not all(name in sizes and sorted(sizes[name]) == list(sizes[name]) for name in axis.sizes):
            raise InputError(
                f"--input: {axis} is {axis.formula}, and {asked[axis]} does not give each of those a range.",
                "Leave it as -1, and narrow the inputs that it is the sum of.",
            )
    return sizes


def _named_ranges(known: Mapping[Axis, Range]) -> Sizes:
    least, tuned, most = (named_sizes({axis: size[corner] for axis, size in known.items()}) for corner in range(3))
    return {name: Range(least[name], tuned[name], most[name]) for name in least}


def _sizes_in(profile: Profile, axes: list[Axis]) -> Sizes:
    return _named_ranges({axis: profile.ranges[axis.input][axis.position] for axis in axes})


def _with_sizes(profile: Profile, axes: list[Axis], sizes: Sizes) -> Profile:
    corners = [{name: size[corner] for name, size in sizes.items()} for corner in range(3)]
    ranges = {name: list(each) for name, each in profile.ranges.items()}
    for axis in axes:
        if sizes.keys() >= set(axis.sizes):
            ranges[axis.input][axis.position] = Range(*map(axis.size_at, corners))
    return Profile({name: tuple(each) for name, each in ranges.items()})


def _narrowed(validated: Sizes, asked: Sizes, batch_sizes: set[str]) -> Sizes | None:
    """Return one profile's sizes, cut down to those asked for. Return None if that leaves nothing."""
    sizes = dict(validated)
    for name, new in asked.items():
        if name in batch_sizes:
            sizes[name] = new
            continue
        old = validated[name]
        least, most = max(old.min, new.min), min(old.max, new.max)
        if least > most:
            return None
        tuned = new.opt if least <= new.opt <= most else min(max(old.opt, least), most)
        sizes[name] = Range(least, tuned, most)
    return sizes


def _is_inside(inner: Range, outer: Range) -> bool:
    return outer.min <= inner.min and inner.max <= outer.max
