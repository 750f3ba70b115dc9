"""What is known of the integers that lengths are computed from: sums of unknowns, and their bounds."""

import itertools
import math
import operator
import random

import numpy as np
import pytest

from trtprep.graph.ir import Graph
from trtprep.passes.lengths.arithmetic import Arithmetic, Length, Unknown
from trtprep.passes.loops.analysis import Declined
from trtprep.tfbridge.builder import Builder

UNBOUNDED = (-math.inf, math.inf)


class Sketch(Builder):
    """A graph under construction, and the arithmetic on it."""

    def __init__(self):
        super().__init__(Graph())
        self.by_data = set()
        self.arithmetic = Arithmetic(self.by_data)

    def input(self, shape=(), dtype="int32"):
        return self.graph.add_param("x", dtype, shape)

    def count(self, low, high, dtype="int32"):
        """Add a scalar input with known bounds."""
        value = self.input(dtype=dtype)
        self.arithmetic.found[value] = [Length.of(Unknown(value, 0, low, high))]
        return value

    def length(self, value):
        (length,) = self.arithmetic.of(value)
        return length


@pytest.fixture
def sketch():
    return Sketch()


def bounds(length):
    return length.low, length.high


def test_unknowns_cancel(sketch):
    n = sketch.length(sketch.count(0, 7))
    assert n.fixed is None
    assert (n + (Length(100) - n)).fixed == 100
    assert (n * 2 - n).equals(n)


def test_unknowns_with_the_same_bounds_are_not_equal(sketch):
    n, m = (sketch.length(sketch.count(0, 7)) for _ in range(2))
    assert not n.equals(m)
    assert bounds(n - m) == (-7, 7)


def test_a_negative_factor_swaps_the_bounds(sketch):
    n = sketch.length(sketch.count(2, math.inf))
    assert bounds(n * -3 + Length(1)) == (-math.inf, -5)


def test_zero_times_an_unbounded_length_is_zero(sketch):
    assert bounds(sketch.length(sketch.input()) * 0) == (0, 0)


def test_only_its_dtype_bounds_an_input(sketch):
    assert bounds(sketch.length(sketch.input())) == UNBOUNDED
    assert bounds(sketch.length(sketch.input(dtype="bool"))) == (0, 1)


def test_a_length_varies_if_any_unknown_in_it_depends_on_the_data(sketch):
    data, size = sketch.input(), sketch.input()
    sketch.by_data.add(data)
    total = sketch.op("AddV2", data, size)
    assert sketch.length(total).varies
    assert not sketch.length(sketch.op("Sub", total, data)).varies


def test_padding_a_clipped_count_to_100_gives_100(sketch):
    clipped = sketch.op("Minimum", sketch.op("Maximum", sketch.input(), 0), 100)
    assert bounds(sketch.length(clipped)) == (0, 100)
    missing = sketch.op("Maximum", sketch.op("Sub", 100, clipped), 0)
    assert sketch.length(sketch.op("AddV2", clipped, missing)).fixed == 100


def test_minimum_and_maximum_pick_a_side_that_always_wins(sketch):
    n = sketch.input()
    more = sketch.op("AddV2", n, 1)
    for pair in ((n, more), (more, n)):
        assert sketch.length(sketch.op("Minimum", *pair)).equals(sketch.length(n))
        assert sketch.length(sketch.op("Maximum", *pair)).equals(sketch.length(more))


@pytest.mark.parametrize(
    ("op", "against_2_3_5_6"),
    [
        ("Greater", [1, None, 0, 0]),
        ("GreaterEqual", [1, 1, None, 0]),
        ("Less", [0, 0, None, 1]),
        ("LessEqual", [0, None, 1, 1]),
    ],
)
def test_a_comparison_is_decided_where_the_bounds_allow(sketch, op, against_2_3_5_6):
    results = sketch.arithmetic.of(sketch.op(op, sketch.count(3, 5), [2, 3, 5, 6]))
    assert [each.fixed for each in results] == against_2_3_5_6


def test_a_select_spans_both_sides_unless_its_condition_is_decided(sketch):
    n = sketch.count(0, 5)
    assert bounds(sketch.length(sketch.op("SelectV2", sketch.op("Less", n, 3), n, 9))) == (0, 9)
    assert sketch.length(sketch.op("SelectV2", sketch.op("Less", n, 6), n, 9)).equals(sketch.length(n))
    assert sketch.length(sketch.op("SelectV2", sketch.op("Less", n, 0), n, 9)).fixed == 9


def test_a_select_of_rows_is_not_taken_for_one_of_columns(sketch):
    chosen = sketch.op("Select", [True, False], sketch.input((2, 2)), [[1, 2], [3, 4]])
    first_row = sketch.arithmetic.of(chosen)[:2]
    assert [each.fixed for each in first_row] == [None, None]


def test_a_product_is_followed_only_with_a_constant(sketch):
    n = sketch.count(1, 4)
    assert bounds(sketch.length(sketch.op("Mul", n, 3))) == (3, 12)
    assert bounds(sketch.length(sketch.op("Mul", -3, n))) == (-12, -3)
    assert bounds(sketch.length(sketch.op("Mul", n, n))) == UNBOUNDED


def test_a_cast_keeps_the_number_unless_it_is_to_bool(sketch):
    n = sketch.count(0, 7)
    assert sketch.length(sketch.cast(n, "int64")).equals(sketch.length(n))
    assert bounds(sketch.length(sketch.cast(n, "bool"))) == (0, 1)


def test_a_shape_has_its_fixed_sizes_and_no_negative_ones(sketch):
    shape = sketch.op("Shape", sketch.input((None, 4), "float32"))
    assert [bounds(each) for each in sketch.arithmetic.of(shape)] == [(0, math.inf), (4, 4)]


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_elements_are_followed_through_ops_that_move_them(sketch, dtype):
    pair = sketch.op("Pack", sketch.count(0, 1, dtype), sketch.count(2, 3, dtype))
    joined = sketch.op("ConcatV2", pair, np.array([9], dtype), 0)
    moved = sketch.op("Pad", sketch.op("ReverseV2", joined, [0]), [[1, 0]])
    assert [bounds(each) for each in sketch.arithmetic.of(moved)] == [(0, 0), (9, 9), (2, 3), (0, 1)]
    second = sketch.node("Unpack", [pair], {"num": 2}).outputs[1]
    assert bounds(sketch.length(second)) == (2, 3)


def test_a_gather_at_an_unknown_index_is_unknown(sketch):
    pair = sketch.op("Pack", sketch.count(0, 1), sketch.count(2, 3))
    assert bounds(sketch.length(sketch.op("GatherV2", pair, sketch.input(), 0))) == UNBOUNDED


@pytest.mark.parametrize(("shape", "dtype"), [((), "float32"), ((None,), "int32"), (None, "int32"), ((65,), "int32")])
def test_what_is_no_short_list_of_integers_is_declined(sketch, shape, dtype):
    with pytest.raises(Declined, match="'x' is not a short list of sizes"):
        sketch.arithmetic.of(sketch.input(shape, dtype))


def test_a_long_chain_needs_no_recursion(sketch):
    total = sketch.count(0, 1)
    one = sketch.constant(1, "int32")
    for _ in range(1100):
        total = sketch.op("AddV2", total, one)
    assert bounds(sketch.length(total)) == (1100, 1101)


BINARY = {"AddV2": np.add, "Sub": np.subtract, "Mul": np.multiply, "Minimum": np.minimum, "Maximum": np.maximum}
COMPARISONS = {"Greater": operator.gt, "GreaterEqual": operator.ge, "Less": operator.lt, "LessEqual": operator.le}


def random_program(sketch, rng):
    """Add random ops on three bounded inputs. Return what each value holds for every combination of the inputs."""
    ranges = [sorted(rng.sample(range(-3, 6), 2)) for _ in range(3)]
    combinations = np.array(list(itertools.product(*(range(low, high + 1) for low, high in ranges))))
    truth = {sketch.count(low, high): column for (low, high), column in zip(ranges, combinations.T)}
    for number in rng.sample(range(-3, 6), 3):
        truth[sketch.constant(number, "int32")] = np.full(len(combinations), number)
    for _ in range(12):
        a, b, c, d = rng.choices([value for value in truth if value.dtype == "int32"], k=4)
        op = rng.choice([*BINARY, *COMPARISONS, "Neg"])
        if op == "Neg":
            truth[sketch.op(op, a)] = -truth[a]
        elif op in BINARY:
            truth[sketch.op(op, a, b)] = BINARY[op](truth[a], truth[b])
        else:
            condition = sketch.op(op, a, b)
            truth[condition] = COMPARISONS[op](truth[a], truth[b])
            truth[sketch.cast(condition, "int32")] = truth[condition].astype(int)
            truth[sketch.op("SelectV2", condition, c, d)] = np.where(truth[condition], truth[c], truth[d])
    return truth


@pytest.mark.parametrize("seed", range(4))
def test_sums_and_bounds_agree_with_brute_force(seed):
    rng = random.Random(seed)
    for _ in range(50):
        sketch = Sketch()
        truth = random_program(sketch, rng)
        for value, actual in truth.items():
            length = sketch.length(value)
            claimed = length.constant + sum(factor * truth[unknown.value] for unknown, factor in length.terms)
            assert np.all(claimed == actual), value
            assert length.low <= actual.min() and actual.max() <= length.high, value
