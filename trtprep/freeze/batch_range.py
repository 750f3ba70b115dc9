"""Make sure that the model can take the smallest and the largest shapes of its profile.

TensorRT builds an engine whose profile the graph contradicts, and it fails only when it runs.
"""

from __future__ import annotations

import dataclasses
import itertools
from typing import NamedTuple

from trtprep.errors import InputError
from trtprep.graph.model import Model
from trtprep.options.profile import CORNERS, FIXED_FOR_A_DLA, require_one_shape
from trtprep.options.shapes import DEFAULT_BATCH, format_shape
from trtprep.report.model import Stage
from trtprep.tfbridge.shapes import ShapeError, infer_at, shape_at


class _Failure(NamedTuple):
    error: ShapeError
    input_shapes: str  # at which it occurs, as a message shows them


def settle_profile(
    model: Model, stage: Stage, is_for_dla: bool = False, likely_cause: InputError | None = None
) -> None:
    """Refuse a profile that the graph contradicts. If only the default batch range is at fault, fix the batch.

    A DLA takes one shape, so it gets a fixed batch too, and any other range is refused.
    `likely_cause` is raised in place of the error about one node.
    """
    if all(value.static_shape is not None for value in model.inputs.values()):
        return
    defaulted = [name for name, sizes in model.sizes.ranges.items() if sizes is DEFAULT_BATCH]
    if failure := _first_failure(model):
        node = failure.error.node
        size = _fix_batch(model, defaulted, failure.error) if defaulted else None
        if size is None:
            raise likely_cause or InputError(
                f"at {failure.input_shapes}, node '{node.name}' ({node.op}) "
                f"can't take its inputs: {failure.error.reason}.",
                "Narrow the range with --batch or --input NAME=SHAPE.",
            )
        stage.notice(f"The batch is fixed at {size}: node '{node.name}' does not take every size.")
    elif defaulted and is_for_dla:
        model.set_sizes(model.sizes.pinned(dict.fromkeys(defaulted, 1)))
        stage.notice(FIXED_FOR_A_DLA)
    elif defaulted:
        names = [name for name, ranges in model.ranges.items() if any(size is DEFAULT_BATCH for size in ranges)]
        stage.record("default_batch", f"batch range {DEFAULT_BATCH} assumed; --batch sets it", names)
    if is_for_dla:
        require_one_shape(model.ranges, "Give it one shape with --batch N or --input NAME=SHAPE, or drop --dla.")
    infer_at(model, model.ranges, "fixed")


def _fix_batch(model: Model, names: list[str], error: ShapeError) -> int | None:
    """Give these named sizes a fixed size that the graph takes, and return it. Return None if none is found."""
    for size in _batch_candidates(error):
        pinned = model.sizes.pinned(dict.fromkeys(names, size))
        trial = dataclasses.replace(model)
        trial.set_sizes(pinned)
        if _first_failure(trial) is None:
            model.set_sizes(pinned)
            return size
    return None


def _first_failure(model: Model) -> _Failure | None:
    """Infer shapes at each corner of each profile, until a node refuses its inputs."""
    for ranges in (profile.ranges for profile in model.profiles()):
        distinct_corners = {tuple(shape_at(each, corner) for each in ranges.values()): corner for corner in CORNERS}
        for corner in distinct_corners.values():
            try:
                infer_at(model, ranges, corner)
            except ShapeError as error:
                shapes = ", ".join(f"{name}={format_shape(model.inputs[name].shape or ())}" for name in ranges)
                return _Failure(error, shapes)
    return None


def _batch_candidates(error: ShapeError) -> list[int]:
    """Guess the batch size that the model was written for, from the constants that the failing node reads.

    It is often the first number of a target shape, or the first dimension of a constant operand.
    """
    leading = [value.shape[0] for value in error.node.inputs if value.shape and value.weights]
    targets = [
        int(value.known.flat[0])
        for value in error.node.inputs[1:]
        if value.known is not None and value.known.size and value.dtype.startswith("int")
    ]
    return [size for size in dict.fromkeys([*targets, *leading, 1]) if size and size > 0]


def leads_with_batch(model: Model) -> bool:
    """Does every input and output start with the same open size?"""
    if not all(value.shape and value.shape[0] is None for value in model.graph.params):
        return False
    if not _first_sizes_agree(model):
        return False
    agreements = []
    for profile, corner in itertools.product(model.profiles(), ("min", "max")):
        infer_at(model, profile.ranges, corner)
        agreements.append(_first_sizes_agree(model))
    infer_at(model, model.ranges, "fixed")
    return all(agreements)


def _first_sizes_agree(model: Model) -> bool:
    sizes = {value.shape[0] if value.shape else None for value in (*model.graph.params, *model.graph.results)}
    return len(sizes) == 1
