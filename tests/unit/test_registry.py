import pytest
from pydantic import BaseModel

from adaptlabel.methods.registry import METHODS, get_method_entry


def list_undescribed_fields(config_type):
    names = []
    for name, field in config_type.model_fields.items():
        if isinstance(field.default, BaseModel):
            names += list_undescribed_fields(type(field.default))
        elif not field.description:
            names.append(name)
    return names


@pytest.mark.parametrize("name", METHODS)
def test_entry_names_its_class(name):
    assert METHODS[name].load_class().name == name


@pytest.mark.parametrize("name", METHODS)
def test_every_hyperparameter_has_description(name):
    assert list_undescribed_fields(METHODS[name].load_class().config_type) == []


def test_alias_finds_entry():
    assert get_method_entry("paper").name == "odes-paper"
