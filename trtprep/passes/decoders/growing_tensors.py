"""Rebuild a loop whose tensors grow, so that each has one shape at every step. TensorRT needs that."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from trtprep.graph.ir import Graph, Mark, Node, Value
from trtprep.graph.order import operands, tidy
from trtprep.passes.decoders.buffers import carry, filled_part, refuse, report_buffers
from trtprep.passes.decoders.growth import StepShapes, growths_of
from trtprep.passes.decoders.prefixes import Prefixes
from trtprep.passes.decoders.size_rules import SIZE_RULES
from trtprep.passes.decoders.steps import Growth, Steps, bound_steps, counter_after, counters_of
from trtprep.passes.decoders.value_rules import VALUE_RULES
from trtprep.passes.definitions import graph_pass
from trtprep.passes.editor import Editor
from trtprep.passes.loops.analysis import Declined
from trtprep.passes.loops.regions import copy_between, instantiate
from trtprep.passes.lowerings.counter_sizes import decides_a_size
from trtprep.tfbridge.builder import Builder
from trtprep.tfbridge.shapes import ShapeError, infer_graph, infer_node

_RULES = VALUE_RULES | SIZE_RULES


@graph_pass()
def bound_growing_tensors(editor: Editor) -> bool:
    """while ...: x = concat(x, f(x))  becomes  while ...: x[count] = f(x, masked from count on); count += 1.

    The buffer has room for every step, and what follows the loop reads x[:count].
    """
    changed = False
    for loop in editor.model.loops():
        try:
            growths = growths_of(loop, editor.model)
            if growths or any(Mark.FILLED_PART in node.marks for node in loop.regions["body"].walk()):
                changed = True  # even a refusal leaves nodes to remove
                _replace(loop, growths, editor)
        except Declined as reason:
            refuse(loop, reason, editor)
    return changed


@graph_pass()
def mask_counter_sizes(editor: Editor) -> bool:
    """for i in range(n): f(x[:i])  becomes  for i in range(n): f(x, masked from i on),  if it is too long to unroll."""
    changed = False
    for loop in editor.model.loops():
        counters = [loop.regions["body"].params[position] for position in counters_of(loop)]
        if decides_a_size(counters) and not editor.refusals.not_bounded.get(loop):
            try:
                _replace(loop, {}, editor)
            except Declined as reason:
                editor.stage.notice(
                    f"Sizes in the loop '{loop.name}' change from step to step, which TensorRT may not build: {reason}."
                )
            else:
                changed = True
    return changed


def _replace(loop: Node, growths: Mapping[int, Growth], editor: Editor) -> None:
    model, build = editor.model, Builder(loop.graph, loop.name)
    try:
        steps = bound_steps(loop, growths, model, build)
        draft = _with_condition_in_body(loop, build)
        results = _with_buffers(draft, growths, steps, StepShapes(draft, growths, steps.most, model), build)
        for old, new in zip(loop.outputs, results):
            old.replace_with(new)
    finally:
        tidy(model.graph)
        infer_graph(model.graph)
    report_buffers(loop, steps.most, "bound_growing_tensors", editor)


def _with_condition_in_body(loop: Node, build: Builder) -> Node:
    """Add a copy of the loop that carries its condition as a last value, so that only its body needs rules."""
    cond = loop.regions["cond"]
    copy = copy_between(loop.graph, {value: value for value in operands(loop)}, build, loop.outputs)[0].node
    body = copy.regions["body"]
    carry(copy, *instantiate(cond, loop.inputs, build, cond.results))
    body.results = [*body.results, *instantiate(cond, body.results, Builder(body, loop.name), cond.results)]
    copy.regions["cond"].results = copy.regions["cond"].params[-1:]
    return copy


def _with_buffers(
    loop: Node, growths: Mapping[int, Growth], steps: Steps, probes: StepShapes, build: Builder
) -> list[Value]:
    """Add the loop on stand-ins, and return what takes the place of the old one's outputs."""
    last_step = build.op("Sub", steps.most, 1)
    initial = [
        _with_room(value, growths[position], steps.most, build) if position in growths else value
        for position, value in enumerate(loop.inputs)
    ]
    new = build.graph.add_copy(loop, [*initial, build.constant(0, "int32")])
    cond, body = new.add_region("cond"), new.add_region("body")
    for region in (cond, body):
        for value in new.inputs:
            region.add_param(loop.name, value.dtype, value.shape).is_empty_list = value.is_empty_list
    *carried, step = body.params
    cond.results = [cond.params[-2]]

    old_body, inside = loop.regions["body"], Builder(body, loop.name)
    prefixes = Prefixes(body, old_body, probes, inside.op("Sub", last_step, step))
    for position, (old, param) in enumerate(zip(old_body.params, carried)):
        prefixes.stand_ins[old] = _less_one_step(param, growths[position], inside) if position in growths else param
    for position in counters_of(loop):
        prefixes.at_last_step[old_body.params[position]] = counter_after(loop, position, last_step, build)
    results = _copy_region(old_body, prefixes)
    for position, growth in growths.items():
        prefixes.require_prefixes(old_body.results[position], [growth.axis])
    body.results = [*results, inside.op("AddV2", step, 1)]
    infer_node(new)

    *outputs, count = new.outputs
    # The clip changes nothing, but shows the later passes the count's bounds.
    steps_taken = steps.exactly or build.op("Minimum", build.op("Maximum", count, 0), steps.most)
    for position, (axis, amount) in growths.items():
        first_size = build.op("Squeeze", build.sizes(loop.inputs[position], axis, axis + 1))
        length = build.op("AddV2", first_size, build.op("Mul", steps_taken, amount))
        outputs[position] = filled_part(outputs[position], axis, length, build)
    return outputs


def _with_room(initial: Value, growth: Growth, steps: Value, build: Builder) -> Value:
    """Add zeros for all that the steps may append."""
    at_end_of_axis = np.zeros((initial.rank or 0, 2), "int32")
    at_end_of_axis[growth.axis, 1] = growth.amount
    shape = build.op("AddV2", build.op("Shape", initial), build.op("Mul", steps, at_end_of_axis[:, 1]))
    if initial.shape and initial.shape[growth.axis] == 0:  # TensorRT can't pad an empty tensor
        return build.op("Fill", shape, build.constant(0, initial.dtype))
    return build.op("Pad", initial, build.op("Mul", steps, at_end_of_axis))


def _less_one_step(buffer: Value, growth: Growth, build: Builder) -> Value:
    """Return the buffer at the size that the last step reads, which is before that step appends."""
    axis, amount = growth
    begins, ends, strides = [0] * (axis + 1), [0] * axis + [-amount], [1] * (axis + 1)
    return build.op("StridedSlice", buffer, begins, ends, strides, end_mask=(1 << axis) - 1)


def _copy_region(region: Graph, build: Prefixes) -> list[Value]:
    """Add the stand-ins for a region's nodes, and return those of its results."""
    for node in region.nodes:
        build.name = node.name
        try:
            build.stand_ins.update(zip(node.outputs, _stand_ins(node, build)))
        except Declined as reason:
            is_passed_on = reason in build.stand_ins.values()
            named = reason if is_passed_on else Declined(f"node '{node.name}' ({node.op}) can't be padded: {reason}")
            build.stand_ins.update(dict.fromkeys(node.outputs, named))
    return [build.of(value) for value in region.results]


def _stand_ins(node: Node, build: Prefixes) -> Sequence[Value]:
    if node.op == "If":
        return _copy_branches(node, build)
    grows = any(map(build.growing, (*operands(node), *node.outputs)))
    try:
        if grows:
            if node.op not in _RULES:
                raise Declined("there is no rule for this op")
            results = _RULES[node.op](node, build)
            if node.op != "Reshape":
                _pass_on_merged_axes(node, build)
            return results
        if node.op in SIZE_RULES and node.output.static_shape is None:
            return SIZE_RULES[node.op](node, build)  # x[i : i + 1] keeps its size, but must show that
    except ShapeError as error:
        raise Declined(error.reason) from None
    if node.op in ("Reshape", "Fill", "BroadcastTo", "Tile"):
        return SIZE_RULES[node.op](node, build)
    return copy_between(node.graph, {value: build.of(value) for value in operands(node)}, build, node.outputs)


def _pass_on_merged_axes(node: Node, build: Prefixes) -> None:
    """An axis of the result is merged as the axis of an input is that has the same sizes."""
    axes = [(value, axis) for value in node.inputs for axis in build.growing(value)]
    for merged in (each for each in axes if each in build.merged):
        sizes, factors = build.probes.shapes(merged[0])[:, merged[1]], build.merged[merged]
        for value, axis in [*axes, *((output, axis) for output in node.outputs for axis in build.growing(output))]:
            if not np.array_equal(build.probes.shapes(value)[:, axis], sizes):
                continue
            if value.node is node:
                build.merged[value, axis] = factors
            elif build.merged.get((value, axis)) != factors and value.op != "Fill":
                raise Declined("its inputs have their padding in different places")


def _copy_branches(node: Node, build: Prefixes) -> list[Value]:
    outer = build.graph
    copy = outer.add_copy(node, [build.of(node.inputs[0])])
    try:
        for name, region in node.regions.items():
            for result, output in zip(region.results, node.outputs):
                if build.probes.shortfalls(result) != build.probes.shortfalls(output):
                    raise Declined("its branches give different shapes")
            build.graph = copy.add_region(name)
            build.graph.results = _copy_region(region, build)
            if any((result, axis) in build.merged for result in region.results for axis in build.growing(result)):
                raise Declined("it returns an axis into which a growing one was merged")
    except Declined:
        copy.remove()
        raise
    finally:
        build.graph = outer
    infer_node(copy)
    return copy.outputs
