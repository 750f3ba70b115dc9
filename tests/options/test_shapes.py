import contextlib
import random

import pytest

from trtprep import InputError
from trtprep.options.arguments import as_arguments
from trtprep.options.shapes import Range, format_shape, parse_binding, parse_inputs, parse_shape
from trtprep.options.table import parse_options

IMAGE = tuple(map(Range.of, (1, 8, 8, 3)))
OPEN = (None, *IMAGE[1:])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x", [("x", None)]),
        ("a/b:1", [("a/b:1", None)]),
        ("x=1x8x8x3", [("x", IMAGE)]),
        (" x = 1 X 8 X 8 X 3 ", [("x", IMAGE)]),
        ("x=1,8,8,3", [("x", IMAGE)]),
        ("x=(None, 8, 8, 3)", [("x", OPEN)]),
        ("x=?x8x8x3", [("x", OPEN)]),
        ("x:1=-1x8x8x3", [("x:1", OPEN)]),
        ("x:1x8x8x3", [("x", IMAGE)]),
        ("x:0:-1x8x8x3", [("x:0", OPEN)]),
        ("'x:0':1x8x8x3", [("x:0", IMAGE)]),
        ("x:0[1,8,8,3]", [("x:0", IMAGE)]),
        ("x:0[-1, 8, 8, 3],y:0[1,8,8,3]", [("x:0", OPEN), ("y:0", IMAGE)]),
        ("x:1x8x8x3,x2:1x8x8x3", [("x", IMAGE), ("x2", IMAGE)]),
        ("x=1..4x2..3..9", [("x", (Range(1, 1, 4), Range(2, 3, 9)))]),
        ("x=4", [("x", (Range.of(4),))]),
        ("x=(4,)", [("x", (Range.of(4),))]),
        ("x=scalar", [("x", ())]),
    ],
)
def test_inputs_as_people_type_them(text, expected):
    assert parse_inputs(text) == expected


@pytest.mark.parametrize(
    "text", ["x=", "=1x2", "x=1x", "x=3..2x3", "x=-2x3", "x=8..4", "x=1..2..3..4", "x=1.5", "x=Nx3"]
)
def test_bad_shapes_are_refused(text):
    with pytest.raises(InputError):
        parse_inputs(text)


@pytest.mark.parametrize(
    ("text", "value"), [("a=False", False), ("a = 1", 1), ("a=.5", 0.5), ("a=1e-3", 0.001), ("a=[1, 2]", [1, 2])]
)
def test_bindings(text, value):
    assert parse_binding(text) == ("a", value)


def test_any_shape_reads_back_as_it_is_printed():
    choices = random.Random(0)
    for _ in range(300):
        ranges = [Range(*sorted(choices.choices(range(1, 5), k=3))) for _ in range(choices.randint(0, 5))]
        shape = tuple(choices.choice([None, each]) for each in ranges)
        assert parse_shape(format_shape(shape)) == shape


def test_any_text_gives_a_name_or_a_clean_refusal():
    choices = random.Random(0)
    for _ in range(5000):
        text = "".join(choices.choices([*"ax019=:,[]()?-. '²", "..", "None"], k=choices.randint(0, 10)))
        with contextlib.suppress(InputError):
            assert all(name for name, _ in parse_inputs(text))
        with contextlib.suppress(InputError):
            assert parse_binding(text)[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": "x"}, "Did you mean 'input'"),
        ({"input": ["x=1", "x=2"]}, "twice"),
        ({"until": "engine"}, "Choose from 'freeze'"),
        ({"rtol": float("nan")}, "not a tolerance"),
        ({"batch": "8..1"}, "smallest first"),
        ({"data": "absent.npz"}, "no file"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        parse_options(**options)


def test_any_binding_gives_a_value_or_a_clean_refusal():
    chance, pieces = random.Random(1), [*"=[],.-e 019x", "true", "nan", "null", '"', "{", "\u0663", "\0"]
    for _ in range(5000):
        text = "a=" + "".join(chance.choices(pieces, k=chance.randrange(7)))
        with contextlib.suppress(InputError):
            assert parse_binding(text)[0] == "a"


def test_any_options_read_back_from_their_flags():
    chance = random.Random(2)
    for _ in range(300):
        value = chance.choice([True, False, chance.randint(-9, 9), chance.uniform(-1e9, 1e9), [[1, 2], [3, -4]]])
        shape = [chance.choice([None, 3, "2..5"]) for _ in range(chance.randrange(4))]
        given = {"set": {"a/b:1": value}, "input": {"x": shape}}
        _, typed_input, _, typed_set = as_arguments(given)
        assert parse_options(input=typed_input, set=typed_set) == parse_options(**given)
