"""Named sizes and profiles as flags, recipes and keywords give them."""

import itertools

import pytest

from trtprep.errors import InputError
from trtprep.options.arguments import as_arguments
from trtprep.options.recipe import read_recipe
from trtprep.options.shapes import Range, Sum, format_shape, parse_inputs, parse_shape
from trtprep.options.table import parse_options

MASK = "mask=[batch,past+1]"


@pytest.mark.parametrize(
    ("text", "size", "written"),
    [
        ("max_len", Sum(("max_len",)), "max_len"),
        ("x", Sum(("x",)), "x"),
        ("T", Sum(("T",)), "T"),
        ("1 + past", Sum(("past",), 1), "past+1"),
        ("past+new-1", Sum(("new", "past"), -1), "new+past-1"),
        ("2*h+3", Sum(("h", "h"), 3), "2*h+3"),
    ],
)
def test_named_dimensions(text, size, written):
    shape = parse_shape(f"[0..4, {text}, None]")
    assert shape == (Range(0, 0, 4), size, None) == parse_shape(["0..4", text, None])
    assert format_shape(shape) == f"[0..0..4,{written},-1]"


def test_commas_in_brackets_do_not_end_an_input():
    assert [name for name, _ in parse_inputs("a=[n,m,3],b:0[n,2],c=1,2,d")] == ["a", "b:0", "c", "d"]


@pytest.mark.parametrize(
    "shape",
    ["batchxpast", "[past+]", "[a-b]", "[a*b]", "[0*a]", "[9999*a]", "[a b]", "[a,,b]", "[a,b", "[1+2]", "[a..b]"],
)
def test_bad_named_shapes(shape):
    with pytest.raises(InputError):
        parse_shape(shape)


def test_ranges_cover_all_profiles():
    options = parse_options(input=MASK, size="past=4", profile=["batch=1", "batch=8..32,past=0..9"])
    assert options.inputs == {"mask": (Range(1, 1, 32), Range(1, 5, 10))}
    assert options.batch == Range(1, 1, 32)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": "pats=1..4"}, "no shape in --input has a size called 'pats'.\nDid you mean 'past'"),
        ({"size": 3}, "NAME=RANGE"),
        ({"profile": 1}, "a name without a range"),
        ({"input": "x=[n+2147483647]", "size": "n=1"}, "would reach 2147483648"),
        ({"size": "past"}, "NAME=RANGE"),
        ({"size": "past+1=4"}, "can't be the name of a size"),
        ({"size": "batch=4", "batch": 2}, "both give the batch's range"),
        ({"profile": "batch=0..4"}, "the batch can't be 0"),
        ({"profile": "past"}, "a name without a range"),
        ({"profile": [{}]}, "is empty"),
        ({"profile": "past=1,past=2"}, "names 'past' twice"),
        ({"profile": "mask=[1,n]"}, "a profile gives ranges"),
        ({"profile": "mask=1x2x3"}, "has 3 dimensions, and --input gives 2"),
        ({"profile": ["batch=1", "batch=2"], "dla": 0}, "a DLA takes one shape"),
        ({"input": "x=[n-2]", "size": "n=1..4"}, "as small as -1"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(InputError, match=message):
        parse_options(**{"input": MASK} | options)


@pytest.mark.parametrize(
    "profiles",
    [
        'profile = ["past=0,x=1x3", "past=1..8,batch=2"]',
        'profile = [{past = 0, x = [1, 3]}, "past=1..8, batch=2"]',
        '[[profile]]\npast = 0\nx = "1x3"\n[[profile]]\npast = "1..8"\nbatch = 2',
    ],
)
def test_profiles_in_a_recipe_and_as_flags(tmp_path, profiles):
    path = tmp_path / "recipe.toml"
    path.write_text(f'model = "m.pb"\nout_dir = "out"\ninput.mask = ["batch", "past+1"]\n{profiles}')
    (job,) = read_recipe(path, {})
    words = as_arguments(job.options)
    assert words[:2] == ["--input", MASK]
    typed = [text for flag, text in itertools.pairwise(words) if flag == "--profile"]
    expected = (
        {"past": (Range.of(0),), "x": (Range.of(1), Range.of(3))},
        {"past": (Range(1, 1, 8),), "batch": (Range.of(2),)},
    )
    assert parse_options(**job.options).profiles == parse_options(input=MASK, profile=typed).profiles == expected
