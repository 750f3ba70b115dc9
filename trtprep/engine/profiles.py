"""Choose which of an engine's optimisation profiles runs a set of shapes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from trtprep.errors import InputError
from trtprep.options.named_sizes import NamedSizes
from trtprep.options.profile import Profile
from trtprep.options.shapes import Range, format_shape

Shapes = Mapping[str, tuple[int, ...]]


def holds(profile: Profile, shapes: Shapes) -> bool:
    return all(_fits(shapes[name], ranges) for name, ranges in profile.ranges.items())


def choose_profile(profiles: Sequence[Profile], ties: NamedSizes, shapes: Shapes) -> int:
    """Return the number of the tightest profile that holds the shapes. Raise `InputError` if the engine can't run them.

    The tightest holds the fewest other shapes. Among equals, it is the one that was tuned for the nearest shapes.
    """
    for name, shape in shapes.items():
        _check_alone(name, shape, [profile.ranges[name] for profile in profiles])
    if broken := ties.broken_tie(shapes):
        raise InputError(f"the inputs don't fit each other: {broken}.", "Check their sizes.")
    fitting = [number for number, profile in enumerate(profiles) if holds(profile, shapes)]
    if not fitting:
        raise _no_profile_error(profiles, shapes)
    return min(fitting, key=lambda number: _looseness(profiles[number], shapes))


def _fits(shape: Sequence[int], ranges: Sequence[Range]) -> bool:
    return len(shape) == len(ranges) and all(each.min <= size <= each.max for size, each in zip(shape, ranges))


def _looseness(profile: Profile, shapes: Shapes) -> tuple[int, int]:
    axes = [pair for name, ranges in profile.ranges.items() for pair in zip(shapes[name], ranges)]
    shape_count = math.prod(each.max - each.min + 1 for _, each in axes)
    return shape_count, sum(abs(size - each.opt) for size, each in axes)


def _check_alone(name: str, shape: Sequence[int], choices: list[tuple[Range, ...]]) -> None:
    """Refuse a shape that no profile takes for this input, whatever the other inputs are."""
    if any(_fits(shape, ranges) for ranges in choices):
        return
    taken = " or ".join(dict.fromkeys(map(format_shape, choices)))
    if len(shape) == len(choices[0]) - 1:
        remedy = "Add the batch axis."
    elif len(choices) > 1:
        remedy = "Convert the model again with a --profile that holds it."
    else:
        remedy = "Build it again with --batch or --input."
    raise InputError(f"'{name}' is {format_shape(shape)}, and the engine takes {taken}.", remedy)


def _no_profile_error(profiles: Sequence[Profile], shapes: Shapes) -> InputError:
    lines = ["no one profile of the engine holds all the inputs:"]
    for number, profile in enumerate(profiles):
        misfits = [
            f"'{name}' as {format_shape(ranges)}, not {format_shape(shapes[name])}"
            for name, ranges in profile.ranges.items()
            if not _fits(shapes[name], ranges)
        ]
        lines.append(f"profile {number} takes {'; '.join(misfits)}.")
    return InputError("\n  ".join(lines), "Convert the model again with a --profile that holds them.")
