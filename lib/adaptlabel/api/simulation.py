"""Measuring what a method gains, with a simulated annotator."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeAlias

from adaptlabel.api.arguments import (
    PathInput,
    Settings,
    check_settings,
    convert_to_list,
    convert_to_optional_path,
    convert_to_path,
    create_series_filter,
)
from adaptlabel.api.models import ModelInput, resolve_model
from adaptlabel.evaluation.config import CasePaths, SimulationConfig
from adaptlabel.evaluation.results import CaseResult
from adaptlabel.evaluation.sweep import SweepResult, plan_sweep, run_sweep
from adaptlabel.io.scan_sources import find_labeled_cases
from adaptlabel.io.series_filter import SeriesFilter
from adaptlabel.methods.registry import DEFAULT_METHOD
from adaptlabel.utils.errors import InputError
from adaptlabel.utils.resources import BUNDLED_MODELS_DIRECTORY

# A case id in the studies, or the paths of an image and of its ground truth.
CaseInput: TypeAlias = str | tuple[PathInput, PathInput]


def simulate(
    model: ModelInput,
    studies: PathInput | None,
    output_directory: PathInput,
    *,
    methods: str | Sequence[str] = DEFAULT_METHOD,
    seeds: int | Sequence[int] = 0,
    cases: Sequence[CaseInput] | None = None,
    test_cases: Sequence[CaseInput] = (),
    annotator: str | None = None,
    round_count: int | None = None,
    query_count: int | None = None,
    skip_fraction: float = 0,
    error_fraction: float = 0,
    settings: Settings | None = None,
    modality: str | None = None,
    series_description: str | None = None,
    on_run: Callable[[SimulationConfig, bool], None] = lambda config, is_complete: None,
    on_case: Callable[[CaseResult], None] = lambda case_result: None,
) -> SweepResult:
    """Stream labeled scans through each method, with an annotator that is simulated from the ground truth.

    Args:
        model: A name, a directory, or the result of `load_model`.
        studies: A directory of scans with their ground truth in `labels/final`, or None if all cases are paths.
        output_directory: Receives the results and `report.html`. A run that it already holds is not repeated.
        methods: One or several methods' names.
        seeds: One or several seeds. Each method runs once with each.
        cases: The stream, in order: case ids, or (image, label) pairs of paths. None selects all in `studies`.
        test_cases: Cases that are only scored, at the end. They are left out of the stream.
        annotator: The simulated annotator's strategy. None selects each method's own.
        round_count: Annotation rounds per case. None selects each method's own.
        query_count: Queries per round. None selects the server's default.
        skip_fraction: The fraction of queries that the annotator skips.
        error_fraction: The fraction of annotations that are wrong.
        settings: Options by name, each for the methods that have it.
        modality: Only DICOM series of these comma-separated modalities.
        series_description: Only DICOM series whose description matches this case-insensitive regular expression.
        on_run: Called before each run with its configuration, and whether it is already complete.
        on_case: Called with each case's result.

    Raises:
        InputError: If an argument, a scan or a label is invalid. All are checked before the first run.
    """
    studies_path = convert_to_optional_path("studies", studies)
    output_path = convert_to_path("output_directory", output_directory)
    series_filter = create_series_filter(modality, series_description)
    method_names = [str(name) for name in convert_to_list(methods)]
    seed_list = convert_to_list(seeds)
    if not method_names or not seed_list:
        raise InputError(f"methods and seeds must not be empty, got methods={methods!r:.60}, seeds={seeds!r:.60}.")
    source_model = resolve_model(model)

    test_paths = _find_cases(convert_to_list(test_cases), studies_path, source_model.channels, series_filter)
    stream_cases = None if cases is None else convert_to_list(cases)
    stream_paths = _find_cases(stream_cases, studies_path, source_model.channels, series_filter)
    is_bundled = source_model.directory.parent == BUNDLED_MODELS_DIRECTORY
    options = {
        "model": source_model.name if is_bundled else str(source_model.directory),
        "method": method_names[0],
        "cases": [paths for paths in stream_paths if paths not in test_paths],
        "test_cases": test_paths,
        "annotator": annotator,
        "round_count": round_count,
        "query_count": query_count,
        "skip_fraction": skip_fraction,
        "error_fraction": error_fraction,
    }
    base_config = SimulationConfig.parse({name: value for name, value in options.items() if value is not None})
    configs = plan_sweep(base_config, method_names, seed_list, check_settings(settings))
    return run_sweep(configs, source_model, output_path, on_run=on_run, on_case=on_case)


def _find_cases(
    cases: Sequence[CaseInput] | None, studies: Path | None, channels: int, series_filter: SeriesFilter | None
) -> list[CasePaths]:
    """Return the image and label of each of `cases`, or of every case in `studies` for None."""
    case_ids = [case for case in cases or () if isinstance(case, str)]
    paths_by_id: dict[str, CasePaths] = {}
    if cases is None or case_ids:
        if studies is None:
            raise InputError(f"studies is None, so cases must be (image, label) pairs of paths, got {cases!r:.60}.")
        for case in find_labeled_cases(studies.resolve(), case_ids, channels=channels, series_filter=series_filter):
            paths_by_id[case.id] = (case.image_path, case.label_path)
    if cases is None:
        return list(paths_by_id.values())
    return [paths_by_id[case] if isinstance(case, str) else _convert_to_path_pair(case) for case in cases]


def _convert_to_path_pair(case: tuple[PathInput, PathInput]) -> CasePaths:
    if not isinstance(case, tuple | list) or len(case) != 2:
        raise InputError(f"Each of cases must be a case id or an (image, label) pair of paths, got {case!r:.60}.")
    image_path, label_path = case
    return convert_to_path("cases", image_path).resolve(), convert_to_path("cases", label_path).resolve()
