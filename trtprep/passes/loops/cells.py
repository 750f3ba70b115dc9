"""Recognise a loop that is a standard LSTM or GRU, from the equations of its body."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from trtprep.graph.ir import Node, Value
from trtprep.graph.kinds import ADD, is_zero
from trtprep.passes.loops.affine import Affine, affine, gate, unmasked, width_of
from trtprep.passes.loops.analysis import Counted, Declined, counted, terms_of


@dataclass
class Cell:
    """A recognised LSTM or GRU, with what is needed to write it as one ONNX node."""

    op: str  # "LSTM" or "GRU"
    states: list[int]  # positions of h, and for an LSTM c, among the carried values
    gates: list[Affine]  # in ONNX's order: i, o, f, c for an LSTM, and z, r, h for a GRU
    recurrent_bias: np.ndarray | None = None  # of a GRU that resets after its product
    sequence: Value | None = None  # what the loop reads, a step at a time
    lengths: Value | None = None  # past its length, a row keeps its state and gives zeros
    limits: list[Value] = field(default_factory=list)  # the smallest of these is the number of steps


class _State(NamedTuple):
    """A tensor that the loop carries, before and after one step."""

    position: int
    old: Value
    new: Value
    unclipped: Value | None = None  # `new` before a clip that an LSTM's memory could never reach


class _Step(NamedTuple):
    """What the loop's body computes."""

    states: list[_State]
    outputs: list[Value]  # what it writes to lists
    lengths: Value | None = None


def find_cell(node: Node) -> Cell | None:
    """Return the cell if this While runs a standard LSTM or GRU over a sequence, and outputs nothing but h."""
    try:
        loop = counted(node)
        step = _read_step(loop)
    except Declined:
        return None
    cell = _match_equations([_with_idle_clip(state, loop) for state in step.states])
    if cell is None:
        return None
    h = next(state for state in step.states if state.position == cell.states[0])
    if any(output is not h.new for output in step.outputs):
        return None
    cell.sequence = _sequence_read(cell, h, loop)
    cell.lengths = step.lengths
    cell.limits = _limits_besides_longest_row(loop, step.lengths)
    if cell.sequence is None or not cell.limits:
        return None
    # TF1 stops at the longest row. Running on past it changes only the counters, so those must be unread.
    if step.lengths is not None and any(node.outputs[position].uses for position in loop.counters):
        return None
    return cell


def _read_step(loop: Counted) -> _Step:
    """Sort what the loop carries into states and outputs, and see through any masking by sequence lengths."""
    body = loop.loop.regions["body"]
    states = []
    outputs = []
    for position in loop.others:
        if loop.loop.inputs[position].dtype == "variant":
            outputs.append(loop.item_written(position, None))
        else:
            states.append(_State(position, body.params[position], body.results[position]))
    if len(states) not in (1, 2) or any(state.old.rank != 2 or state.old.dtype != "float32" for state in states):
        raise Declined("its state is not one or two float32 matrices")
    done = _past_length_condition(states[0].new, loop)
    if done is None:
        return _Step(states, outputs)
    return _without_masking(_Step(states, outputs), done)


def _without_masking(step: _Step, done: Value) -> _Step:
    """Strip  Select(done, old, new)  from each state, and  Select(done, 0, new)  from each output."""

    def sides(value: Value) -> tuple[Value, Value]:
        if not value.op.startswith("Select") or value.node.inputs[0] is not done:
            raise Declined(f"'{value.name}' is not masked by the sequence lengths")
        _, when_done, when_running = value.node.inputs
        return when_done, when_running

    states = []
    for state in step.states:
        when_done, when_running = sides(state.new)
        if when_done is not state.old:
            raise Declined("a row does not keep its state past its length")
        states.append(_State(state.position, state.old, when_running))
    outputs = []
    for output in step.outputs:
        when_done, when_running = sides(output)
        if not is_zero(when_done):
            raise Declined("a row does not give zeros past its length")
        outputs.append(when_running)
    _, lengths = _comparison(done).inputs
    return _Step(states, outputs, lengths)


def _with_idle_clip(state: _State, loop: Counted) -> _State:
    """See through  max(min(new, limit), -limit), if the limit is far enough: an LSTM's c moves by at most 1 a step."""
    start, steps = loop.loop.inputs[state.position].known, loop.static_count
    if start is None or steps is None or state.new.op != "Maximum" or state.new.node.inputs[0].op != "Minimum":
        return state
    capped, least = state.new.node.inputs
    unclipped, most = capped.node.inputs
    if any(limit.known is None or limit.rank for limit in (least, most)):
        return state
    reach = np.abs(start).max(initial=0) + steps
    return state._replace(unclipped=unclipped) if least.known <= -reach and most.known >= reach else state


def _comparison(condition: Value) -> Node:
    """Return the node that computes a condition, looking past an ExpandDims."""
    return condition.node.inputs[0].node if condition.op == "ExpandDims" else condition.node


def _past_length_condition(value: Value, loop: Counted) -> Value | None:
    """Return the condition, if the value is a Select of rows by  step >= lengths."""
    if not value.op.startswith("Select"):
        return None
    condition = value.node.inputs[0]
    is_column = condition.rank == 2 and width_of(condition) == 1
    chooses_rows = condition.rank == 1 if value.op == "Select" else is_column
    comparison = _comparison(condition)
    if not chooses_rows or comparison.op != "GreaterEqual":
        return None
    index, lengths = comparison.inputs
    is_from_outside = lengths.node.graph is not value.node.graph
    return condition if index in loop.indices and lengths.rank == 1 and is_from_outside else None


def _sequence_read(cell: Cell, h: _State, loop: Counted) -> Value | None:
    """Return the sequence, if the gates' only input besides h is its row at the loop's counter."""
    inputs = {tensor for each in cell.gates for tensor in each.matrices} - {h.old}
    if len(inputs) != 1:
        return None
    (x,) = inputs
    if x.op not in ("TensorListGetItem", "GatherV2") or x.node.inputs[1] not in loop.indices:
        return None
    rows = x.node.inputs[0]
    if rows.node.graph is loop.loop.regions["body"]:
        return None
    if x.op == "GatherV2":  # as in a TFLite file
        return rows if rows.rank == 3 and x.node.inputs[2].known == 0 else None
    return rows.node.inputs[0] if rows.op == "TensorListFromTensor" else None


def _limits_besides_longest_row(loop: Counted, lengths: Value | None) -> list[Value]:
    def is_longest_row(value: Value) -> bool:
        """Match  max(lengths), which TF1 writes as  maximum(1, max(lengths))."""
        candidates = value.node.inputs if value.op == "Maximum" else [value]
        return any(each.op == "Max" and each.node.inputs[0] is lengths for each in candidates)

    return [term for term in terms_of("Minimum", loop.limits) if not is_longest_row(term)]


def _match_equations(states: list[_State]) -> Cell | None:
    if len(states) == 1:
        return _match_gru(states[0])
    first, second = states
    return _match_lstm(h=first, c=second) or _match_lstm(h=second, c=first)


def _match_lstm(h: _State, c: _State) -> Cell | None:
    """Match  c' = f * c + i * g  and  h' = o * tanh(c')."""
    for o, tanh_c in _factors(h.new):
        if tanh_c.op != "Tanh" or tanh_c.node.inputs[0] is not c.new:
            continue
        for f, kept, i, g in _sums_of_products(c.unclipped or c.new):
            if kept is not c.old:
                continue
            arguments = [gate(i, "Sigmoid"), gate(o, "Sigmoid"), gate(f, "Sigmoid"), gate(g, "Tanh")]
            if gates := _standard_gates(arguments, h.old):
                return Cell("LSTM", [h.position, c.position], gates)
    return None


def _match_gru(h: _State) -> Cell | None:
    """Match  h' = z * h + (1 - z) * n, where n = tanh(x @ W + (r * h) @ R) or tanh(x @ W + r * (h @ R))."""
    for z, kept, complement, n in _sums_of_products(h.new):
        if unmasked(kept) is not h.old or not _is_one_minus(complement, z):
            continue
        candidate = gate(n, "Tanh")
        if candidate is None or h.old in candidate.matrices:
            continue
        for reset in _resets(candidate, h.old):
            arguments = [gate(z, "Sigmoid"), gate(reset.r, "Sigmoid"), reset.candidate]
            if gates := _standard_gates(arguments, h.old):
                return Cell("GRU", [h.position], gates, reset.recurrent_bias)
    return None


class _Reset(NamedTuple):
    """A GRU's reset gate, and the argument of its candidate with that gate taken out:  x @ W + h @ R + b."""

    r: Value
    candidate: Affine
    recurrent_bias: np.ndarray | None


def _resets(candidate: Affine, h: Value) -> Iterator[_Reset]:
    """Yield each way to read one term of the candidate's argument as  r * (h @ R + bias)  or  (r * h) @ R."""

    def replaced(term: Value, recurrent_matrix: np.ndarray) -> Affine:
        matrices = {tensor: matrix for tensor, matrix in candidate.matrices.items() if tensor is not term}
        matrices[h] = recurrent_matrix
        return Affine(matrices, candidate.bias, [each for each in candidate.others if each is not term])

    for term in (*candidate.others, *candidate.matrices):
        for r, target in _factors(term):
            if term in candidate.matrices and unmasked(target) is h:
                yield _Reset(r, replaced(term, candidate.matrices[term]), recurrent_bias=None)
            elif term in candidate.others:
                product = affine(target)
                if product and list(product.matrices) == [h] and not product.others:
                    yield _Reset(r, replaced(term, product.matrices[h]), product.bias)


def _is_one_minus(value: Value, subtracted: Value) -> bool:
    if value.op != "Sub":
        return False
    left, right = value.node.inputs
    return right is subtracted and left.known is not None and np.array_equal(left.known, 1)


def _standard_gates(arguments: list[Affine | None], h: Value) -> list[Affine] | None:
    """Return the gates' arguments, if each is only products and a bias, and is as wide as the state."""
    gates = []
    for argument in arguments:
        if argument is None or argument.others or len(argument.bias) != width_of(h):
            return None
        gates.append(argument)
    return gates


def _factors(value: Value) -> Iterator[tuple[Value, ...]]:
    """Yield each way to read the value as  a * b."""
    if value.op == "Mul":
        yield from itertools.permutations(value.node.inputs)


def _sums_of_products(value: Value) -> Iterator[tuple[Value, ...]]:
    """Yield each way to read the value as  a * b + c * d."""
    if value.op not in ADD:
        return
    for first, second in itertools.permutations(value.node.inputs):
        for (a, b), (c, d) in itertools.product(_factors(first), _factors(second)):
            yield a, b, c, d
