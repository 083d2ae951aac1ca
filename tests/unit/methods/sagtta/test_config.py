"""Policies are stored under the JSON of the non-default options, so names, order and defaults are fixed."""

import pytest

from adaptlabel.methods.sagtta.config import OptttaConfig, SagttaConfig, SagttaPaperConfig

RELEASED_DEFAULTS = {
    "seed": 0,
    "schedule": "short",
    "steps": None,
    "keep": 3,
    "views": None,
    "alpha": -0.001,
    "beta": 0,
    "sureness": 0.15,
    "bn": 0,
    "marginal": 0,
    "divergence": 0.002,
    "drift": 0.08,
    "temperature": 3.2,
}
OPTTTA_DEFAULTS = {"alpha": 0, "sureness": 0, "bn": 0.1, "marginal": 0.1, "divergence": 0, "drift": 100}
PAPER_DEFAULTS = {"alpha": -0.005, "beta": -0.01, "sureness": 0, "divergence": 0, "drift": 100, "temperature": 1}


@pytest.mark.parametrize(
    ("config_type", "expected"),
    [(SagttaConfig, RELEASED_DEFAULTS), (OptttaConfig, RELEASED_DEFAULTS | OPTTTA_DEFAULTS)],
)
def test_options_start_with_released_defaults(config_type, expected):
    assert list(config_type().model_dump().items())[: len(expected)] == list(expected.items())


def test_paper_config_has_published_loss():
    assert SagttaPaperConfig().model_dump() == RELEASED_DEFAULTS | PAPER_DEFAULTS | {"curves": "off"}


def test_opttta_uses_no_curves():
    assert OptttaConfig().curve_mode == "off"


def test_policy_key_has_released_form():
    config = SagttaConfig.parse({"temperature": "1", "saliency_weight": "-0.01", "steps": "42", "keep": "3"})

    assert config.model_dump_json(exclude_defaults=True) == '{"steps":42,"beta":-0.01,"temperature":1.0}'
