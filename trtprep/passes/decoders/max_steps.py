"""--max-steps: end each loop that grows after so many steps, and add an output that says whether one was cut short."""

from __future__ import annotations

import functools

from trtprep.errors import IdleFlagError, InputError
from trtprep.graph.ir import Node, Value
from trtprep.graph.model import Model
from trtprep.graph.names import CUT_SHORT
from trtprep.graph.order import tidy
from trtprep.options.table import Options
from trtprep.passes.branches.facts import SizeFacts
from trtprep.passes.decoders.buffers import carry
from trtprep.passes.decoders.growing_lists import appends
from trtprep.passes.editor import Editor
from trtprep.passes.loops.analysis import Declined, counted
from trtprep.passes.loops.regions import instantiate
from trtprep.passes.rewrites.debug_ops import remove_debug_ops
from trtprep.passes.rewrites.identities import remove_identities
from trtprep.passes.walk import apply_rewrite
from trtprep.report.model import Stage
from trtprep.tfbridge.builder import Builder
from trtprep.tfbridge.shapes import infer_at, infer_graph


def limit_steps(model: Model, options: Options, stage: Stage) -> None:
    """Put the bound into the loops' own conditions, where the later passes find it like any other."""
    assert options.max_steps
    loops = _growing_loops(model, options)
    if not loops:
        raise IdleFlagError(
            "--max-steps: the model has no loop that grows for a number of steps that the data decides.",
            "Drop the flag.",
            "max_steps",
        )
    if CUT_SHORT in (*model.inputs, *model.outputs):
        raise InputError(f"--max-steps: the name '{CUT_SHORT}' is taken.", "Free it with --rename.")
    build = Builder(model.graph, CUT_SHORT)
    flags = [_limit(loop, options.max_steps, build) for loop in loops]
    model.graph.results = [*model.graph.results, functools.reduce(lambda a, b: build.op("LogicalOr", a, b), flags)]
    model.output_names.append(CUT_SHORT)
    tidy(model.graph)
    infer_graph(model.graph)
    names = [loop.name for loop in loops]
    stage.record("max_steps", f"ended after {options.max_steps} steps at the most", names)
    stage.notice(
        f"The engine stops after {options.max_steps} steps. Its output '{CUT_SHORT}' is true if the source would go on."
    )


def _growing_loops(model: Model, options: Options) -> list[Node]:
    """Return the outermost loops that grow, less those whose number of steps the inputs' shapes decide."""
    plain = model.copy()
    editor = Editor(plain, options, Stage("freeze"))
    for step in (remove_identities, remove_debug_ops):
        apply_rewrite(step, editor)
    facts = SizeFacts(plain)
    loops = [loop for loop in plain.loops() if loop.graph is plain.graph and not _is_counted_by_sizes(loop, facts)]
    infer_at(plain, plain.ranges, "max")
    return [loop.copied_from for loop in loops if loop.copied_from and _grows(loop)]


def _is_counted_by_sizes(loop: Node, facts: SizeFacts) -> bool:
    try:
        return all(map(facts.follows_from_sizes, counted(loop).limits))
    except Declined:
        return False


def _grows(loop: Node) -> bool:
    body = loop.regions["body"]
    tensors = [(first, param) for first, param in zip(loop.inputs, body.params) if first.dtype != "variant"]
    return any(map(appends, body.walk())) or any(first.shape != param.shape for first, param in tensors)


def _limit(loop: Node, most: int, build: Builder) -> Value:
    """Bound one loop. Return whether its own condition still holds when it has ended."""
    cond, body = loop.regions["cond"], loop.regions["body"]
    (goes_on,) = instantiate(cond, loop.outputs, build, cond.results)
    carry(loop, build.constant(0, "int32"))
    body.results = [*body.results, Builder(body, loop.name).op("AddV2", body.params[-1], 1)]
    test = Builder(cond, loop.name)
    cond.results = [test.op("LogicalAnd", test.op("Less", cond.params[-1], most), *cond.results)]
    return build.op("Reshape", goes_on, build.constant([], "int32"))
