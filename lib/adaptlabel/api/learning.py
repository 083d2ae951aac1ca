"""Learning from existing labels."""

from collections.abc import Sequence

from adaptlabel.api.arguments import PathInput, Settings, convert_to_list, convert_to_path, create_series_filter
from adaptlabel.api.models import ModelInput, resolve_method
from adaptlabel.engine.factory import create_engine
from adaptlabel.methods.registry import DEFAULT_METHOD
from adaptlabel.utils.errors import InputError
from adaptlabel.workflows.import_labels import LearningResult, check_labeled_cases, import_labels
from adaptlabel.workflows.train import split_cases


def learn_from_labels(
    model: ModelInput,
    studies: PathInput,
    state_directory: PathInput,
    *,
    cases: Sequence[str] | None = None,
    held_out: Sequence[str] | None = None,
    partial: bool = False,
    settings: Settings | None = None,
    modality: str | None = None,
    series_description: str | None = None,
) -> LearningResult:
    """Adapt the default method to full or partial labels, and score held-out cases before and after.

    Every scan and label is checked before anything is stored. Label files are only read.

    Args:
        model: A name, a directory, or the result of `load_model`.
        studies: A directory of scans, some with a label in `labels/final`.
        state_directory: Receives what is learned. It may already hold a store.
        cases: Ids of the cases to use, in order. None selects all that have a label.
        held_out: Ids of the cases to score and never learn. None selects every fifth.
        partial: Whether a slice without foreground is unlabeled, rather than background.
        settings: The method's options, by name.
        modality: Only DICOM series of these comma-separated modalities.
        series_description: Only DICOM series whose description matches this case-insensitive regular expression.

    Raises:
        InputError: If an argument, a scan or a label is invalid.
        AdaptationError: If training fails. The labels that were read so far remain stored.
    """
    studies_path = convert_to_path("studies", studies)
    state_path = convert_to_path("state_directory", state_directory)
    series_filter = create_series_filter(modality, series_description)
    case_ids = [] if cases is None else convert_to_list(cases)
    if cases is not None and not case_ids:
        raise InputError(f"cases must name at least one case, got {cases!r}.")
    held_out_ids = None if held_out is None else convert_to_list(held_out)
    method = resolve_method(DEFAULT_METHOD, model, settings)

    training_cases, held_out_cases = split_cases(
        studies_path,
        case_ids,
        held_out_ids,
        channels=method.model.channels,
        series_filter=series_filter,
        skip_unlabeled=True,
    )
    check_labeled_cases(training_cases, held_out_cases, method.model)

    engine = create_engine(method, str(studies_path), state_path, manage_label_files=False, series_filter=series_filter)
    with engine:
        return import_labels(engine, training_cases, held_out_cases, partial=partial)
