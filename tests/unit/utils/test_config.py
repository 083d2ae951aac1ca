import pytest
from pydantic import Field

from adaptlabel.utils.config import BaseConfig
from adaptlabel.utils.errors import InputError


class ScheduleConfig(BaseConfig):
    step_count: int = Field(default=10, ge=1)
    warmup_step_count: int = 3


class ExampleConfig(BaseConfig):
    learning_rate: float = Field(default=0.1, alias="rate")
    schedule: ScheduleConfig = ScheduleConfig()


@pytest.mark.parametrize("option_name", ["rate", "learning_rate"])
def test_parse_accepts_name_or_alias(option_name):
    assert ExampleConfig.parse({option_name: "0.5"}).learning_rate == 0.5


def test_dotted_key_changes_one_nested_field():
    config = ExampleConfig.parse({"schedule.step_count": "4"})

    assert config.model_dump() == {"rate": 0.1, "schedule": {"step_count": 4, "warmup_step_count": 3}}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"rat": 1}, "Unknown option 'rat'. Choose from: rate, schedule"),
        ({"schedule.steps": 1}, "Unknown option 'schedule.steps'"),
        ({"schedule.step_count": "0"}, "'schedule.step_count' cannot be '0'"),
        ({"rate": "nan"}, "'rate' cannot be 'nan'"),
        ({"schedule": "short", "schedule.step_count": 1}, "cannot be combined with schedule='short'"),
    ],
)
def test_error_names_option(values, message):
    with pytest.raises(InputError, match=message):
        ExampleConfig.parse(values)
