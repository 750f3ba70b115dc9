"""Matrix products in forms that TensorRT turns down."""

from __future__ import annotations

import string
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from trtprep.graph.ir import Node
from trtprep.graph.kinds import ops
from trtprep.passes.lowerings.tracing import Tensor, along, lowering, rank, sizes
from trtprep.passes.refusals import Unsupported

_MATMUL = ops("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3")


def _may_have_integers(node: Node) -> bool:
    """BatchMatMulV3 may take other types than it returns."""
    return not node.output.is_float or node.op == "BatchMatMulV3"


@lowering("integer matrix products written out", _MATMUL, when=_may_have_integers)
def multiply_integers(node: Node, a: Tensor, b: Tensor) -> Tensor:
    """MatMul of integers  becomes  a sum of products, since TensorRT multiplies only matrices of floats."""

    def prepared(x: Tensor, transpose_flag: str) -> Tensor:
        if node.attrs[transpose_flag]:
            x = tf.linalg.matrix_transpose(x)
        return tf.cast(x, node.output.dtype)

    a = prepared(a, "transpose_a" if node.op == "MatMul" else "adj_x")
    b = prepared(b, "transpose_b" if node.op == "MatMul" else "adj_y")
    if node.output.is_float:
        return tf.matmul(a, b)
    return tf.reduce_sum(a[..., None] * b[..., None, :, :], -2)


@lowering("sparse and banded products written out", ops("SparseMatMul TridiagonalMatMul"))
def expand_sparse_products(node: Node, *inputs: Tensor) -> Tensor:
    """A tridiagonal product  becomes  a sum of three elementwise products, and SparseMatMul a plain MatMul."""
    if node.op == "SparseMatMul":  # its matrices are dense, and only hold many zeros
        return tf.matmul(*inputs, node.attrs["transpose_a"], node.attrs["transpose_b"])
    return _tridiagonal_product(*inputs)


def _tridiagonal_product(above: Tensor, middle: Tensor, below: Tensor, x: Tensor) -> Tensor:
    above, middle, below = map(tf.linalg.matrix_transpose, (above, middle, below))
    batch_pads = [[0, 0]] * (rank(x) - 2)
    from_next_row = above[..., :-1, :] * x[..., 1:, :]
    from_previous_row = below[..., 1:, :] * x[..., :-1, :]
    total = middle * x + tf.pad(from_next_row, [*batch_pads, [0, 1], [0, 0]])
    return total + tf.pad(from_previous_row, [*batch_pads, [1, 0], [0, 0]])


class _Labelled(NamedTuple):
    """An operand of an einsum, and the letter of each of its axes."""

    tensor: Tensor
    letters: str


class _Equation(NamedTuple):
    """An einsum's equation in lower-case letters only."""

    terms: list[str]
    result: str
    ellipsis: str  # the letters that stand where "..." stood


def _is_plain_einsum(node: Node) -> bool:
    terms = node.attrs["equation"].replace("->", ",").split(",")
    has_plain_terms = all(set(term) <= set(string.ascii_lowercase) and len(set(term)) == len(term) for term in terms)
    return has_plain_terms and node.output.is_float


@lowering("einsums put in plain form", ("Einsum",), when=lambda node: not _is_plain_einsum(node))
def normalise_einsum(node: Node, *tensors: Tensor) -> Tensor:
    """Einsum("...ii,...J->...J")  becomes  one with distinct lower-case letters only, which every TensorRT takes.

    An einsum of integers becomes a sum of products.
    """
    equation = _in_lower_case(node.attrs["equation"], tensors)
    operands = [_take_diagonals(x, term) for x, term in zip(tensors, equation.terms)]
    distinct = _without_repeats(equation.result)
    if node.output.is_float:
        plain = ",".join(each.letters for each in operands) + "->" + distinct
        product = tf.raw_ops.Einsum(inputs=_broadcast(operands, equation.ellipsis), equation=plain)
    else:
        product = _sum_of_products(operands, distinct)
    if distinct == equation.result:
        return product
    return _put_on_diagonals(_Labelled(product, distinct), equation.result)


def _in_lower_case(equation: str, tensors: Sequence[Tensor]) -> _Equation:
    """Rename the axes from "a" on, and give a letter to each axis that an ellipsis covers."""
    inputs, result = equation.replace(" ", "").split("->")
    terms = inputs.split(",")
    ellipsis_ranks = [rank(x) - len(term.replace("...", "")) for term, x in zip(terms, tensors)]
    named = sorted(set(inputs) - set(",."))
    axis_count = len(named) + max(ellipsis_ranks)
    if axis_count > len(string.ascii_lowercase):
        raise Unsupported("it has more than 26 axes", "Split it in two.")
    new_names = str.maketrans(dict(zip(named, string.ascii_lowercase)))
    ellipsis = string.ascii_lowercase[len(named) : axis_count]

    def renamed(term: str, ellipsis_rank: int) -> str:
        return term.translate(new_names).replace("...", ellipsis[len(ellipsis) - ellipsis_rank :])

    return _Equation(list(map(renamed, terms, ellipsis_ranks)), renamed(result, len(ellipsis)), ellipsis)


def _without_repeats(letters: str) -> str:
    return "".join(dict.fromkeys(letters))


def _zero_off_diagonal(x: Tensor, first_axis: int, second_axis: int) -> Tensor:
    places = tf.range(sizes(x)[first_axis])
    is_on_diagonal = tf.equal(along(places, first_axis, rank(x)), along(places, second_axis, rank(x)))
    return tf.where(is_on_diagonal, x, tf.zeros((), x.dtype))


def _take_diagonals(x: Tensor, letters: str) -> _Labelled:
    """Remove the repeated letters of an operand, as "iij->ij" does."""
    for axis in reversed(range(len(letters))):
        first = letters.index(letters[axis])
        if first != axis:
            x = tf.reduce_sum(_zero_off_diagonal(x, first, axis), axis)
            letters = letters[:axis] + letters[axis + 1 :]
    return _Labelled(x, letters)


def _put_on_diagonals(operand: _Labelled, result: str) -> Tensor:
    """Add the axes whose letters `result` repeats, as "ij->iij" does."""
    first_uses = [letter if result.index(letter) == axis else None for axis, letter in enumerate(result)]
    x = _arranged(operand, first_uses)
    for axis, letter in enumerate(result):
        first = result.index(letter)
        if first != axis:
            x = _zero_off_diagonal(x, first, axis)
    return x


def _broadcast(operands: list[_Labelled], ellipsis: str) -> list[Tensor]:
    """Tile each axis of size 1 in the ellipsis to the other operand's size, since letters don't broadcast."""
    sizes_by_letter = [dict(zip(letters, sizes(x))) for x, letters in operands]
    results = []
    for (x, letters), other_sizes in zip(operands, reversed(sizes_by_letter)):  # there are at most two operands
        repeats = {
            letter: other_sizes[letter]
            for axis, letter in enumerate(letters)
            if letter in ellipsis and x.shape[axis] == 1 and letter in other_sizes
        }
        results.append(tf.tile(x, [repeats.get(letter, 1) for letter in letters]) if repeats else x)
    return results


def _sum_of_products(operands: list[_Labelled], result: str) -> Tensor:
    order = _without_repeats(result + "".join(each.letters for each in operands))
    factors = [_arranged(each, order) for each in operands]
    product = factors[0] * factors[1] if len(factors) > 1 else factors[0]
    return tf.reduce_sum(product, list(range(len(result), len(order))))


def _arranged(operand: _Labelled, order: Sequence[str | None]) -> Tensor:
    """Transpose the operand to `order`, with a new axis of size 1 for each entry that is not one of its letters."""
    x = operand.tensor
    axes = {letter: axis for axis, letter in enumerate(operand.letters)}
    if axes:
        x = tf.transpose(x, [axes[letter] for letter in order if letter in axes])
    if order:
        x = x[tuple(slice(None) if letter in axes else tf.newaxis for letter in order)]
    return x
