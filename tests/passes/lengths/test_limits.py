"""The limits that are proved for a tensor's elements must hold for any data."""

import math

import numpy as np
import pytest

from trtprep.graph.ir import Graph, Size
from trtprep.passes.lengths.limits import LimitFinder
from trtprep.tfbridge.builder import Builder


@pytest.fixture
def build():
    return Builder(Graph())


def limits_of(value):
    return LimitFinder(set(value.node.graph.params), ()).of(value)


def test_clipped_durations_bound_their_sum(build):
    x = build.graph.add_param("x", "float32", (6,))
    durations = build.cast(build.op("Round", build.op("ClipByValue", x, 0.6, 3.6)), "int32")
    assert limits_of(build.op("Sum", durations, 0))[:2] == (0, 24)


def test_float_arithmetic_gets_room_for_its_rounding(build):
    x = build.graph.add_param("x", "float32", (6,))
    largest = np.ceil(np.float32(0.3) * np.float32(50))
    assert largest == 16
    scaled = build.op("Mul", build.op("Mul", build.op("Sigmoid", x), 0.3), 50.0)
    assert limits_of(build.op("Ceil", scaled)).high >= largest


def test_a_narrow_integer_may_wrap_around(build):
    x = build.graph.add_param("x", "int32", (6,))
    assert limits_of(build.cast(build.op("Minimum", x, 5), "uint8"))[:2] == (0, 255)


def test_a_count_along_an_open_axis_is_at_most_its_size(build):
    marks = build.cast(build.graph.add_param("x", "bool", (2, None)), "int32")
    assert limits_of(build.op("Sum", marks, 1)) == (0, math.inf, Size(marks, 1))
    assert limits_of(build.op("Sum", build.op("Mul", marks, 2), 1)).ceiling is None
