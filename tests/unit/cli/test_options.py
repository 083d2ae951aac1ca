import pytest

from adaptlabel.cli.options import parse_held_out, parse_settings
from adaptlabel.cli.output import print_table
from adaptlabel.utils.errors import InputError


@pytest.mark.parametrize(("text", "expected"), [("", None), ("none", []), ("a, b,", ["a", "b"])])
def test_held_out_is_parsed(text, expected):
    assert parse_held_out(text) == expected


def test_setting_value_may_hold_equals_sign():
    assert parse_settings(["name=a=b"]) == {"name": "a=b"}


def test_malformed_setting_is_named():
    with pytest.raises(InputError, match="'rate' as NAME=VALUE"):
        parse_settings(["rate"])


def test_table_escapes_control_characters(capsys):
    print_table(["Case", "Note"], [["a\n\x1b[2J", None]])

    assert capsys.readouterr().out.splitlines()[1:] == [r"a\n\x1b[2J"]
