"""Combine what the model declares about an input's shape with what the user typed."""

from __future__ import annotations

from trtprep.errors import InputError, OpenSizesError
from trtprep.graph.ir import Node, Shape, Value
from trtprep.graph.kinds import ADD, is_random, ops
from trtprep.graph.model import Model
from trtprep.graph.order import reachable
from trtprep.options.shapes import DEFAULT_BATCH, Dimensions, Range, flag_text, format_shape

_SCALAR_ARITHMETIC = ADD | ops("Identity Cast Sub Mul Squeeze LogicalNot")


def combine(
    name: str, declared: Shape, typed: Dimensions | None, batch: Range | None, is_cut: bool
) -> Dimensions | None:
    """Return each dimension's range. The user may change the batch, and at a cut anything else too."""
    if typed is None:
        if declared is None:
            return None
        typed = tuple(None if size is None else Range.of(size) for size in declared)
    if declared is None or (is_cut and len(declared) != len(typed)):
        declared = (None,) * len(typed)
    remedy = f"Give a shape that fits {format_shape(declared)}, with your own size for each -1 but the batch."
    if len(declared) != len(typed):
        raise InputError(
            f"--input {name}: {format_shape(typed)} has {len(typed)} dimensions, "
            f"but the model's input has rank {len(declared)} ({format_shape(declared)}).",
            remedy,
        )
    if not typed:
        return ()
    result: list[Range | None] = [typed[0] or batch or DEFAULT_BATCH]
    for axis, (size, given) in enumerate(zip(declared[1:], typed[1:]), start=1):
        if size is not None and given is not None and given.fixed != size and not is_cut:
            raise InputError(
                f"--input {name}: dimension {axis} is {given}, but the model fixes it at {size} "
                f"(its dimensions are {format_shape(declared)}).",
                remedy,
            )
        if given is None and size is not None:
            result.append(Range.of(size))
        else:
            result.append(given)
    return tuple(result)


def find_scalars(model: Model) -> None:
    """Make scalars of the inputs of unknown rank that are used as a training flag or a dropout rate.

    TF1 programs declare those without a shape.
    """
    for name, value in model.inputs.items():
        if value.shape is None and _is_flag_or_rate(value):
            value.shape = ()
            model.ranges[name] = ()


def _is_flag_or_rate(param: Value) -> bool:
    """Does the input, after some scalar arithmetic, decide an If or meet random numbers?"""

    def onward(value: Value) -> list[Value]:
        return [
            user.output for user in value.users if user.op in _SCALAR_ARITHMETIC and _others_are_scalars(user, value)
        ]

    for value in reachable([param], onward):
        for user in value.users:
            if user.op == "If" or any(_is_noise(other) for other in user.inputs if other is not value):
                return True
    return False


def _others_are_scalars(node: Node, value: Value) -> bool:
    return all(other is value or other.rank == 0 for other in node.inputs)


def _is_noise(value: Value) -> bool:
    while value.op in _SCALAR_ARITHMETIC:
        value = value.node.inputs[0]
    return is_random(value.op)


def require_sizes(model: Model) -> None:
    """Refuse a model unless every dimension of its inputs has a size or a range, as an engine needs."""
    causes, flags = [], []
    for name, value in model.inputs.items():
        if name not in model.ranges:
            causes.append(f"the model does not record the shape of input '{name}'")
        elif None in model.ranges[name]:
            causes.append(f"input '{name}' has open dimensions besides the batch ({format_shape(value.shape or ())})")
        else:
            continue
        flags.append(f"{name}=SHAPE")
    if causes:
        raise OpenSizesError(
            f"{', and '.join(causes)}, and TensorRT needs to know their sizes.",
            f"Give your sizes as {flag_text({'input': flags})}. A size may be a range, MIN..MAX or MIN..OPT..MAX.",
        )
