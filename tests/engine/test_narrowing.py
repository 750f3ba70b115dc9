"""What `trtprep build --batch` and `--input` make of several profiles, and of tied sizes."""

import pytest

from trtprep import InputError
from trtprep.engine.narrowing import narrowed_profiles, unvalidated_batches
from trtprep.options.shapes import Range, format_shape, parse_range, parse_shape

from tests.engine import decoder
from tests.engine.decoder import PROMPT, STEP


def narrowed(manifest=None, batch=None, **inputs):
    shapes = {name: parse_shape(text) for name, text in inputs.items()}
    profiles = narrowed_profiles(manifest or decoder.manifest(), shapes, batch and parse_range(batch))
    return [" ".join(map(format_shape, profile.ranges.values())) for profile in profiles]


def test_narrowing_one_input_narrows_what_is_tied_to_it_in_each_profile():
    assert narrowed(tokens="2x1..4..6x4") == ["2x1..4..6x4 2x2x0x4 2x1..4..6", "2x1x4 2x2x1..10..31x4 2x2..11..32"]
    assert narrowed(batch="8", cache="2x-1x3..7x4") == ["8x1x4 2x8x3..3..7x4 8x4..4..8"]
    assert narrowed(tokens="1x1x4", mask="1x4..8") == ["1x1x4 2x1x3..3..7x4 1x4..4..8"]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"tokens": "2x-1x4", "mask": "3x-1"}, r"'mask' is 3.*'tokens' \(batch\) is 2"),
        (
            {"tokens": "-1x1x4", "cache": "2x-1x3..7x4", "mask": "-1x4..9"},
            r"'mask' is 9, but it is tied to be new\+past = 8",
        ),
        ({"mask": "-1x1..8"}, r"'mask' is new\+past"),
        ({"tokens": "-1x1..9x4", "mask": "-1x10..11"}, "does not give each of those a range"),
        ({"tokens": "-1x2..4x4", "cache": "2x-1x3..7x4"}, "none of the bundle's profiles holds"),
        ({"cache": "2x-1x1..99x4"}, "was converted for"),
        ({"cache": "2x0..2x-1x4"}, "the batch, which can't be 0"),
        ({"cache": "2x-1"}, "was converted for"),
    ],
)
def test_shapes_that_break_a_tie_or_were_not_validated_are_refused(inputs, message):
    with pytest.raises(InputError, match=message):
        narrowed(**inputs)


def test_profiles_that_differ_only_in_the_batch_merge_and_a_batch_between_them_is_noted():
    manifest = decoder.manifest(profiles=[STEP | {"batch": Range.of(size)} for size in (1, 4)])
    profiles = narrowed_profiles(manifest, {}, Range.of(2))
    assert len(profiles) == 1
    assert unvalidated_batches(manifest.profiles, profiles).endswith("batches of 1 to 1 and 4 to 4")
    assert unvalidated_batches(manifest.profiles, narrowed_profiles(manifest, {}, Range.of(4))) is None


def test_batch_is_not_guessed_among_first_axes_with_different_names():
    manifest = decoder.manifest(profiles=[PROMPT, STEP])
    for tensor, name in zip(manifest.inputs, ("rows", "rows", "others")):
        tensor.ties[0]["size"] = name
    with pytest.raises(InputError, match=r"first axes of 'tokens'.*'mask' are not one size"):
        narrowed(manifest, batch="2")


def test_batch_is_not_given_to_a_size_that_is_half_of_each_first_axis():
    manifest = decoder.manifest()
    for tensor in manifest.inputs:
        tensor.ties[0]["size"] = "half"
        tensor.ties.append(tensor.ties[0])
    with pytest.raises(InputError, match="no size is named 'batch'"):
        narrowed(manifest, batch="2")
