"""The commands, options and `result.json` keys of the release. Additions are allowed."""

import json

import pytest
import typer

from adaptlabel.cli.main import app
from adaptlabel.methods.registry import get_method_entry
from support.helpers import TINY_MODEL, TINY_STUDIES

STORE_OPTIONS = "--state --model --studies --learner"
RELEASED_OPTIONS = {
    "serve": "--studies --model --state --port --freeze --device --conf",
    "segment": "--model --out --method --state --conf --device --precision --scheduler",
    "simulate": "--model --studies --method --out --cases --test-cases --expert --skip --wrong --rounds --questions "
    "--seed --conf --device",
    "learn": "--studies --model --state --cases --held-out --partial --device",
    "train": "--studies --labels --out --cases --held-out --network --encoder --spacing --field --crop --noise "
    "--robust --steps --batch --rate --seed --device",
    "demo": "--out",
    "model check": "--scan --out --device",
    "model add": "--network --labels --out --arguments --orientation --spacing --intensity --window --sigmoid",
    "model export": f"{STORE_OPTIONS} --out",
    "state history": "--state",
    "state trace": "--state",
    "state backup": "--state --out",
    "state rollback": STORE_OPTIONS,
    "state reset": STORE_OPTIONS,
    "state rebuild": STORE_OPTIONS,
    "state forget": f"{STORE_OPTIONS} --case --expert --yes",
}
RELEASED_SETTINGS = {
    "odes": "seed=1",
    "odes-paper": "k=50 b=2 mode=pixel patch=3 decay=9 rate=0.1 continuity=0 ranking=l1 views=2 layers=1 "
    "acquisition=entropy",
    "sagtta": "schedule=published steps=50 keep=2 views=2 alpha=0 beta=1 sureness=0 divergence=0 bn=1 marginal=1 "
    "temperature=1 drift=1",
    "source": "mirror=false",
    "ripu": "source_studies=scans",
}
RELEASED_RESULT_KEYS = (
    "trial inputs device cases tests first_look late_first_look reviewed reviewed_unanswered ece test"
)
RELEASED_TRIAL_KEYS = "model cases tests method settings seed expert rounds questions skip wrong"
RELEASED_CASE_KEYS = (
    "case image truth first_look reviewed reviewed_unanswered notes rounds questions pixels pixels_by_class seconds "
    "background_seconds peak_memory_mb drawn_slice drawn_questions reliability ece"
)
RELEASED_ROUND_KEYS = "questions acts pixels seconds dice notes"
RELEASED_SCORE_KEYS = "dice_by_class hd95_by_class dice hd95"


@pytest.fixture(scope="module")
def run_simulate(run_cli, tmp_path_factory):
    def run_command(*options):
        output_directory = tmp_path_factory.mktemp("trial")
        common_options = ["--model", TINY_MODEL, "--studies", TINY_STUDIES, "--cases", "a", "--out", output_directory]
        assert run_cli("simulate", "--method", "odes-paper", *common_options, *options).error_message == ""
        return json.loads((output_directory / "result.json").read_bytes())

    return run_command


@pytest.fixture(scope="module")
def result(run_simulate):
    return run_simulate()


@pytest.mark.parametrize("command_name", RELEASED_OPTIONS)
def test_command_keeps_its_options(command_name):
    command = typer.main.get_command(app)
    for name in command_name.split():
        command = command.commands[name]
    options = {option for parameter in command.params for option in parameter.opts}

    assert set(RELEASED_OPTIONS[command_name].split()) <= options


def test_data_lists_public_sets(run_cli):
    assert "spinal-cord" in run_cli("data").stdout


def test_data_keeps_its_options(run_cli, tmp_path):
    result = run_cli("data", "chaos", "--from", tmp_path, "--out", tmp_path / "output")

    assert "chaos case" in result.error_message


@pytest.mark.parametrize("method", RELEASED_SETTINGS)
def test_method_keeps_its_settings(method):
    settings = dict(setting.split("=") for setting in RELEASED_SETTINGS[method].split())

    config = get_method_entry(method).load_class().config_type.parse(settings)

    assert config.model_dump(exclude_defaults=True).keys() >= settings.keys()


@pytest.mark.parametrize("expert", ["patches", "clicks", "errors", "slices", "volumes"])
def test_simulated_expert_is_kept(run_simulate, expert):
    assert run_simulate("--expert", expert)["cases"][0]["pixels"] > 0


@pytest.mark.parametrize(
    ("key_path", "expected_keys"),
    [
        ([], RELEASED_RESULT_KEYS),
        (["trial"], RELEASED_TRIAL_KEYS),
        (["cases", 0], RELEASED_CASE_KEYS),
        (["cases", 0, "rounds", 0], RELEASED_ROUND_KEYS),
        (["cases", 0, "first_look"], RELEASED_SCORE_KEYS),
    ],
)
def test_result_keeps_its_keys(result, key_path, expected_keys):
    entry = result
    for key in key_path:
        entry = entry[key]

    assert set(expected_keys.split()) <= entry.keys()
