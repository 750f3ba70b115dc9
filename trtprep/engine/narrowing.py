"""Change a bundle's profiles as `trtprep build --batch` and `--input` ask, keeping its sizes tied.

The work is done on named sizes, where an axis without a tie has a size of its own. TensorRT needs the ties to hold at
the smallest, the tuned and the largest shapes, so each of those is worked out by itself.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from trtprep.bundle.manifest import Manifest
from trtprep.engine.profiles import Shapes
from trtprep.errors import InputError, listing, suggestion
from trtprep.options.named_sizes import BATCH, Axis, NamedSizes
from trtprep.options.profile import Profile
from trtprep.options.shapes import Dimensions, Range, Sum, format_shape
from trtprep.report.model import Tensor

Sizes = dict[str, Range]  # by name
Sums = Mapping[Axis, Sum]


def narrowed_profiles(
    manifest: Manifest, inputs: Mapping[str, Dimensions | None], batch: Range | None
) -> list[Profile]:
    """Return the bundle's profiles with these changes. Only the batch may leave the range that was validated.

    A profile that holds none of the shapes asked for is dropped, and those that become the same are merged.
    """
    if not inputs and not batch:
        return manifest.profiles
    axes, batch_sizes = _sums_of(manifest), _batch_sizes(manifest)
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


def with_batch(manifest: Manifest, profile: Profile, batch: Range) -> Profile:
    """Return the profile with another batch, on whichever axes that lies."""
    axes = _sums_of(manifest)
    return _with_sizes(profile, axes, _sizes_in(profile, axes) | dict.fromkeys(_batch_sizes(manifest), batch))


def batch_axes(manifest: Manifest) -> list[Axis]:
    """Return the axes that hold the batch, or none if it is fixed or can't be told."""
    alone = {Sum((name,)) for name in _batch_sizes(manifest)}
    return [axis for axis, total in _sums_of(manifest).items() if total in alone]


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


def _sums_of(manifest: Manifest) -> Sums:
    """Return what each axis is the sum of, for the inputs that have open sizes."""
    tied = manifest.ties.axes
    axes = [Axis(name, position) for name, ranges in manifest.profile.ranges.items() for position in range(len(ranges))]
    return {axis: tied.get(axis, Sum((str(axis),))) for axis in axes}


def _batch_sizes(manifest: Manifest) -> set[str]:
    """Return the sizes of the open first axes. Among tied sizes, the batch is the one called so, or the only one."""
    axes, tied = _sums_of(manifest), manifest.ties.axes
    first = [Axis(each.name, 0) for each in manifest.inputs if each.profile and each.shape and each.shape[0] == -1]
    if any(BATCH in total.names for total in tied.values()):
        shared = {BATCH}
    else:
        shared = {name for axis in first if axis in tied for name in tied[axis].names}
    if len(shared) > 1 or any(Sum((name,)) not in tied.values() for name in shared):  # as where it is only in 2*half
        return set()
    return shared | {axes[axis].names[0] for axis in first if axis not in tied}


def _no_batch_error(inputs: Sequence[Tensor]) -> InputError:
    if leading := [tensor.name for tensor in inputs if tensor.shape and tensor.shape[0] == -1]:
        return InputError(
            f"--batch: the first axes of {listing(leading)} are not one size, and no size is named '{BATCH}'.",
            "Give the shapes with --input NAME=SHAPE.",
        )
    return InputError("--batch: the bundle's batch size is fixed.", "Convert the model again with --batch.")


def _asked_sizes(
    covering: Profile, axes: Sums, batch_sizes: set[str], inputs: Mapping[str, Dimensions | None]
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
        given = {Axis(name, position): size for position, size in enumerate(shape[: len(validated)]) if size}
        checked = [axis for axis in given if batch_sizes.isdisjoint(axes[axis].names)]
        is_held = all(_is_inside(given[axis], validated[axis.position]) for axis in checked)
        if len(shape) != len(validated) or not is_held:
            raise InputError(
                f"--input: '{name}' was converted for {format_shape(validated)}, "
                f"which does not hold {format_shape(shape)}.",
                "Convert the model again with that shape.",
            )
        asked |= given
    if empty := [axis for axis in asked if asked[axis].min == 0 < covering.ranges[axis.input][axis.position].min]:
        raise InputError(f"--input: {empty[0]} is the batch, which can't be 0.", "Start its range at 1.")
    _refuse_broken_ties(axes, asked)
    sizes = _named_ranges(axes, asked)
    for axis in asked:
        if not all(name in sizes and sorted(sizes[name]) == list(sizes[name]) for name in axes[axis].names):
            raise InputError(
                f"--input: {axis} is {axes[axis]}, and {asked[axis]} does not give each of those a range.",
                "Leave it as -1, and narrow the inputs that it is the sum of.",
            )
    return sizes


def _corners(known: Mapping[Axis, Range]) -> list[Shapes]:
    """Return the smallest, the tuned and the largest shapes. An axis that is not known is 0 there, and is not read."""
    ranks = {axis.input: axis.position + 1 for axis in sorted(known)}
    ranges = {name: [known.get(Axis(name, at), Range.of(0)) for at in range(rank)] for name, rank in ranks.items()}
    return [{name: tuple(size[corner] for size in each) for name, each in ranges.items()} for corner in range(3)]


def _refuse_broken_ties(axes: Sums, known: Mapping[Axis, Range]) -> None:
    named = NamedSizes({axis: axes[axis] for axis in known})
    for shapes in _corners(known):
        if broken := named.broken_tie(shapes):
            raise InputError(f"--input: {broken}.", "Leave that axis as -1, and it follows the others.")


def _named_ranges(axes: Sums, known: Mapping[Axis, Range]) -> Sizes:
    """Return the named sizes that follow from these axes."""
    least, tuned, most = map(NamedSizes({axis: axes[axis] for axis in known}).sizes_in, _corners(known))
    return {name: Range(least[name], tuned[name], most[name]) for name in least}


def _sizes_in(profile: Profile, axes: Sums) -> Sizes:
    return _named_ranges(axes, {axis: profile.ranges[axis.input][axis.position] for axis in axes})


def _with_sizes(profile: Profile, axes: Sums, sizes: Sizes) -> Profile:
    ranges = {name: list(each) for name, each in profile.ranges.items()}
    for axis, total in axes.items():
        if found := total.range_in(sizes):
            ranges[axis.input][axis.position] = found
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
