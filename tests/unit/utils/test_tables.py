import pytest

from adaptlabel.utils.tables import encode_csv


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@A1", " \t=1"])
def test_formula_becomes_text(text):
    assert encode_csv([[text]]).decode("utf-8-sig") == f"'{text}\r\n"


def test_negative_number_stays_number():
    assert encode_csv([[-1.5, None, "é"]]) == "\ufeff-1.5,,é\r\n".encode()
