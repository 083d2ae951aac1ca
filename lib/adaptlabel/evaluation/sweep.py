"""Several methods and seeds on one stream, under one report."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from adaptlabel.evaluation.config import SimulationConfig
from adaptlabel.evaluation.report import write_report
from adaptlabel.evaluation.results import CaseResult, SimulationResult
from adaptlabel.evaluation.simulation import Simulation
from adaptlabel.io.scan_sources import LabeledCase
from adaptlabel.methods.registry import get_method_entry
from adaptlabel.models.source_model import SourceModel
from adaptlabel.utils.errors import InputError
from adaptlabel.utils.formatting import format_list

REPORT_FILE = "report.html"
UNADAPTED_METHOD = "source"
UNADAPTED_DIRECTORY = "unadapted"


@dataclass(frozen=True)
class SweepResult:
    """The outcome of a sweep.

    Attributes:
        results: One for each requested method and seed, in order.
        unadapted_result: The source model on the same cases.
        report_path: The HTML report.
    """

    results: list[SimulationResult]
    unadapted_result: SimulationResult
    report_path: Path


def plan_sweep(
    base_config: SimulationConfig, methods: Sequence[str], seeds: Sequence[int], settings: Mapping[str, object]
) -> list[SimulationConfig]:
    """Return a copy of `base_config` for each of `methods` and `seeds`, with the `settings` that the method accepts.

    Raises:
        InputError: If a method is unknown, or if no method accepts one of the settings.
    """
    config_types = {entry.name: entry.load_class().config_type for entry in map(get_method_entry, methods)}
    if "seed" in settings:
        raise InputError(f"Unknown option 'seed'. Give {settings['seed']} as one of the simulation's seeds.")
    for option_name in settings:
        if not any(config_type.accepts_option(option_name) for config_type in config_types.values()):
            valid_names = {name for config_type in config_types.values() for name in config_type.get_option_names()}
            choices = format_list(sorted(valid_names - {"seed"}), max_items=50)
            raise InputError(f"Unknown option {option_name!r}. {format_list(config_types)} can take: {choices}.")
    configs = []
    for method, config_type in config_types.items():
        method_settings = {name: str(value) for name, value in settings.items() if config_type.accepts_option(name)}
        for seed in dict.fromkeys(seeds):
            configs.append(base_config.replace(method=method, seed=seed, settings=method_settings))
    return configs


def run_sweep(
    configs: Sequence[SimulationConfig],
    model: SourceModel,
    output_directory: Path,
    *,
    on_run: Callable[[SimulationConfig, bool], None] = lambda config, is_complete: None,
    on_case: Callable[[CaseResult], None] = lambda case_result: None,
) -> SweepResult:
    """Run simulations and write their report. All input is validated before the first run.

    Args:
        configs: The runs, which share their cases.
        model: The source model.
        output_directory: Receives the results. A run that it already holds is not repeated.
        on_run: Called before each run with its configuration, and whether it is already complete.
        on_case: Called after each case.
    """
    simulations = []
    for config in configs:
        subdirectory = f"{config.method}-seed{config.seed}" if len(configs) > 1 else "."
        simulations.append(Simulation(config, model, output_directory / subdirectory))
    _check_cases(configs[0], model)

    results: dict[Path, SimulationResult] = {}
    for simulation in simulations:
        stored_result = simulation.load_result()
        on_run(simulation.config, stored_result is not None)
        results[simulation.output_directory] = stored_result or simulation.run(on_case)
    requested_results = list(results.values())

    unadapted_result = next((result for result in requested_results if result.config.method == UNADAPTED_METHOD), None)
    if unadapted_result is None:
        config = configs[0].replace(method=UNADAPTED_METHOD, seed=0, settings={})
        simulation = Simulation(config, model, output_directory / UNADAPTED_DIRECTORY)
        unadapted_result = simulation.load_result() or simulation.run()
        results[simulation.output_directory] = unadapted_result
    write_report(output_directory / REPORT_FILE, results, unadapted_result, model)
    return SweepResult(requested_results, unadapted_result, output_directory / REPORT_FILE)


def _check_cases(config: SimulationConfig, model: SourceModel) -> None:
    for image_path, label_path in dict.fromkeys([*config.cases, *config.test_cases]):
        case = LabeledCase(image_path.name, image_path, label_path)
        case.read(model.labels, channels=model.channels, ignored_labels=model.ignored_labels)
