import pytest

from trtprep.errors import InputError
from trtprep.options.table import OPTIONS, parse_options


@pytest.mark.parametrize("keyword", ["nchw", "output", "input", "rename", "data", "weights", "plugin"])
def test_switch_in_place_of_a_name_or_a_path_is_refused_by_its_flag(keyword):
    with pytest.raises(InputError, match=f"{OPTIONS[keyword].flag} takes (text|a path), and got bool"):
        parse_options(**{keyword: True})


@pytest.mark.parametrize("value", [True, 3, 2.5, [3], {"a": 3}, b"x", object()], ids=lambda each: type(each).__name__)
def test_value_of_any_type_is_taken_or_gets_our_own_error(value):
    refused = 0
    for keyword in OPTIONS:
        try:
            parse_options(**{keyword: value})
        except InputError:
            refused += 1
    assert refused > len(OPTIONS) // 2
