"""What the passes for growing lists and tensors share: a carried count, a buffer's filled part, and the refusal."""

from __future__ import annotations

from trtprep.graph.ir import Mark, Node, Value
from trtprep.passes.decoders.steps import NoBound
from trtprep.passes.editor import Editor
from trtprep.passes.loops.analysis import Declined
from trtprep.passes.refusals import Unsupported
from trtprep.tfbridge.builder import Builder

_EXAMPLE_STEPS = 100  # what the advice suggests


def carry(loop: Node, initial: Value) -> Value:
    """Make a loop carry one more scalar, as its regions' last parameter, and return its last value.

    The caller adds the body's result for it.
    """
    loop.set_inputs([*loop.inputs, initial])
    for region in loop.regions.values():
        region.add_param(loop.name, initial.dtype, ())
    loop.outputs.append(Value(loop, len(loop.outputs), initial.dtype, ()))
    return loop.outputs[-1]


def filled_part(buffer: Value, axis: int, count: Value, build: Builder) -> Value:
    """Add buffer[:count] along an axis. `passes.lengths` carries that on as the buffer and its count."""
    earlier_axes = (1 << axis) - 1
    ends = build.op("Pack", *[0] * axis, build.op("Maximum", count, 0))
    part = build.op("StridedSlice", buffer, [0] * (axis + 1), ends, [1] * (axis + 1), end_mask=earlier_axes)
    part.node.marks = frozenset({Mark.FILLED_PART})
    return part


def report_buffers(loop: Node, steps: Value, pass_name: str, editor: Editor) -> None:
    editor.stage.record(pass_name, "what grows given a fixed buffer and a count", [loop.name])
    room = "as many steps as the inputs' sizes allow" if steps.known is None else f"{steps.known} steps"
    editor.stage.notice(f"What grows in the loop '{loop.name}' now has a fixed buffer, with room for {room}.")


def refuse(loop: Node, reason: Declined, editor: Editor) -> None:
    """Record why a loop that grows has no buffer. The export prints that, unless another pass takes the loop."""
    cause = f"what it carries grows at each step, and {reason}"
    if isinstance(reason, NoBound) and loop.graph.owner is None:
        remedy = "Give the most steps that it may take with --max-steps N."
        editor.refusals.not_bounded[loop] = Unsupported(cause, remedy, {"max_steps": _EXAMPLE_STEPS})
    else:
        remedy = "Carry tensors of fixed shape, or run the loop on the host."
        editor.refusals.not_bounded[loop] = Unsupported(cause, remedy)
