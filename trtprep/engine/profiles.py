"""Say why none of an engine's optimisation profiles takes a set of shapes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from trtprep.engine import standalone
from trtprep.errors import InputError
from trtprep.options.named_sizes import NamedSizes
from trtprep.options.profile import Profile
from trtprep.options.shapes import Range, format_shape

Shapes = Mapping[str, tuple[int, ...]]


def holds(profile: Profile, shapes: Shapes) -> bool:
    return standalone.holds(profile.ranges, shapes)


def why_not_taken(profiles: Sequence[Profile], ties: NamedSizes, shapes: Shapes) -> InputError | None:
    """Return an error that names the input or the tie at fault."""
    for name, shape in shapes.items():
        choices = [profile.ranges[name] for profile in profiles]
        if not any(_fits(shape, ranges) for ranges in choices):
            return _input_error(name, shape, choices)
    if broken := ties.broken_tie(shapes):
        return InputError(f"the inputs don't fit each other: {broken}.", "Check their sizes.")
    return None if any(holds(profile, shapes) for profile in profiles) else _no_profile_error(profiles, shapes)


def _fits(shape: tuple[int, ...], ranges: Sequence[Range]) -> bool:
    return standalone.holds({"": ranges}, {"": shape})


def _input_error(name: str, shape: Sequence[int], choices: list[tuple[Range, ...]]) -> InputError:
    """Describe a shape that no profile takes for this input, whatever the other inputs are."""
    taken = " or ".join(dict.fromkeys(map(format_shape, choices)))
    if len(shape) == len(choices[0]) - 1:
        remedy = "Add the batch axis."
    elif len(choices) > 1:
        remedy = "Convert the model again with a --profile that holds it."
    else:
        remedy = "Build it again with --batch or --input."
    return InputError(f"'{name}' is {format_shape(shape)}, and the engine takes {taken}.", remedy)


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
