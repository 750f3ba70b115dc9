"""Put together what --input, --size, --batch and --profile say of each optimisation profile."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from trtprep.errors import InputError, listing, suggestion
from trtprep.options.named_sizes import BATCH
from trtprep.options.shapes import (
    DEFAULT_BATCH,
    LARGEST_DIMENSION,
    Dimensions,
    Range,
    Sum,
    TypedShape,
    covering,
    format_shape,
)

TypedProfile = Mapping[str, TypedShape]  # by the name of a size, which has one dimension, or of an input


class AskedProfile(NamedTuple):
    sizes: dict[str, Range]  # by name, the batch among them
    shapes: dict[str, Dimensions]  # by an input's name as it was typed; None for a dimension that is named or open


def names_in(inputs: Mapping[str, TypedShape | None]) -> list[str]:
    """Return the names of sizes that these shapes use."""
    sums = [size for shape in inputs.values() for size in shape or () if isinstance(size, Sum)]
    return list(dict.fromkeys(name for total in sums for name in total.names))


def asked_profiles(
    inputs: Mapping[str, TypedShape | None],
    sizes: Mapping[str, Range],
    batch: Range | None,
    profiles: Sequence[TypedProfile],
) -> list[AskedProfile]:
    """Return at least one profile. What a --profile leaves out is as the other flags say."""
    names = [*names_in(inputs), BATCH]
    for name in sizes:
        if name not in names:
            remedy = suggestion(name, names) or f"Use it in a shape, as in --input 'mask=[batch,{name}+1]'."
            raise InputError(f"--size: no shape in --input has a size called '{name}'.", remedy)
    if batch and BATCH in sizes:
        raise InputError("--batch and --size batch both give the batch's range.", "Drop one of them.")
    shared = AskedProfile(
        {**sizes, **({BATCH: batch} if batch else {})},
        {name: _ranges_only(shape) for name, shape in inputs.items() if shape is not None},
    )
    asked = [_overlaid(shared, profile, names) for profile in profiles] or [shared]
    if any(BATCH in each.sizes and each.sizes[BATCH].min < 1 for each in asked):
        raise InputError("the batch can't be 0.", "Start its range at 1.")
    return asked


def covering_shapes(
    inputs: Mapping[str, TypedShape | None], profiles: Sequence[AskedProfile]
) -> dict[str, Dimensions | None]:
    """Return the ranges that cover all profiles, for each input that a flag names. None is not known from flags."""
    covered: dict[str, Dimensions | None] = dict.fromkeys(inputs)
    for name in dict.fromkeys(name for profile in profiles for name in profile.shapes):
        ranks = {len(profile.shapes[name]) for profile in profiles if name in profile.shapes}
        if len(ranks) > 1:
            raise InputError(f"--profile: the shapes of '{name}' differ in rank.", "Give each the same dimensions.")
        typed = inputs.get(name) or (None,) * ranks.pop()
        covered[name] = tuple(_covering_size(name, position, size, profiles) for position, size in enumerate(typed))
    return covered


def _covering_size(
    name: str, position: int, typed: Range | Sum | None, profiles: Sequence[AskedProfile]
) -> Range | None:
    found = []
    for profile in profiles:
        given = profile.shapes[name][position] if name in profile.shapes else None
        if given is None and isinstance(typed, Sum):
            given = typed.range_in(profile.sizes)
        elif given is None and position == 0 and any(name in each.shapes and each.shapes[name][0] for each in profiles):
            given = profile.sizes.get(BATCH, DEFAULT_BATCH)
        if given is None:
            return None
        if given.min < 0:
            raise InputError(f"--input {name}: {typed} would be as small as {given.min}.", "Start its range higher.")
        if given.max > LARGEST_DIMENSION:
            raise InputError(f"--input {name}: {typed} would reach {given.max}.", f"Sizes end at {LARGEST_DIMENSION}.")
        found.append(given)
    return covering(found)


def _ranges_only(shape: TypedShape) -> Dimensions:
    return tuple(size if isinstance(size, Range) else None for size in shape)


def _overlaid(shared: AskedProfile, profile: TypedProfile, names: Sequence[str]) -> AskedProfile:
    sizes, shapes = dict(shared.sizes), dict(shared.shapes)
    for key, shape in profile.items():
        if named := [str(size) for size in shape if isinstance(size, Sum)]:
            raise InputError(
                f"--profile {key}: {listing(named)} is a name, and a profile gives ranges.",
                "Name the sizes in --input, and give their ranges here, as in --profile past=0,new=1..64.",
            )
        given = _ranges_only(shape)
        if key in names and len(given) == 1 and given[0]:
            sizes[key] = given[0]
            continue
        below = shapes.get(key, (None,) * len(given))
        if len(below) != len(given):
            raise InputError(
                f"--profile {key}: {format_shape(given)} has {len(given)} dimensions, and --input gives {len(below)}.",
                "Give each the same dimensions. -1 keeps what --input says.",
            )
        shapes[key] = tuple(new or old for new, old in zip(given, below))
    return AskedProfile(sizes, shapes)
