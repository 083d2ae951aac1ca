"""Opening an `AdaptationEngine`."""

from adaptlabel.api.arguments import (
    PathInput,
    Settings,
    convert_to_optional_path,
    convert_to_path,
    create_series_filter,
)
from adaptlabel.api.models import ModelInput, load_model, resolve_method
from adaptlabel.engine.arguments import check_seconds
from adaptlabel.engine.engine import AdaptationEngine
from adaptlabel.engine.factory import create_engine, is_dicomweb_url
from adaptlabel.io.series_filter import SeriesFilter
from adaptlabel.methods.registry import DEFAULT_METHOD
from adaptlabel.models.source_model import SourceModel
from adaptlabel.storage.reader import StateReader


def open_engine(
    model: ModelInput,
    studies: PathInput | None = None,
    state_directory: PathInput | None = None,
    *,
    method: str = DEFAULT_METHOD,
    settings: Settings | None = None,
    frozen: bool = False,
    manage_label_files: bool = True,
    max_wait_seconds: float = 60,
    modality: str | None = None,
    series_description: str | None = None,
) -> AdaptationEngine:
    """Open the object that segments cases, learns from their annotations, and stores their labels.

    Use it as a context manager, or call its `close`. It locks `state_directory` while it is open.

    Args:
        model: A name, a directory, or the result of `load_model`.
        studies: A directory of scans, or a DICOMweb address. Without it, pass the scans themselves to the engine.
        state_directory: Keeps annotations, labels and weights, and is created if it is missing. Without it, they
            last until the engine is closed.
        method: The method's name.
        settings: The method's options, by name.
        frozen: Whether to store and show annotations without learning from them.
        manage_label_files: Whether a case opens with its label in `labels/final`, and an approval is written there.
        max_wait_seconds: A round that is expected to take this long runs in the background, and `annotate_case`
            returns with the answers applied locally. With `math.inf`, all training runs inside the calls.
        modality: Only DICOM series of these comma-separated modalities.
        series_description: Only DICOM series whose description matches this case-insensitive regular expression.

    Raises:
        InputError: If an argument is invalid, or if `state_directory` is in use, belongs to other weights, or holds
            other files.
        DamagedStoreError: If the store in `state_directory` is damaged.
    """
    check_seconds("max_wait_seconds", max_wait_seconds)
    studies_address = _convert_studies(studies)
    state_path = convert_to_optional_path("state_directory", state_directory)
    series_filter = create_series_filter(modality, series_description)
    engine = create_engine(
        resolve_method(method, model, settings),
        studies_address,
        state_path,
        frozen=frozen,
        manage_label_files=manage_label_files,
        series_filter=series_filter,
    )
    engine.max_wait_seconds = max_wait_seconds
    return engine


def reopen_engine(
    state_directory: PathInput,
    *,
    model: ModelInput | None = None,
    studies: PathInput | None = None,
    method: str | None = None,
    settings: Settings | None = None,
) -> AdaptationEngine:
    """Open an existing store with the model, classes, studies, series filter and method that it last used.

    Args:
        state_directory: The store.
        model: Replaces the stored model directory, if that has moved.
        studies: Replaces the stored studies, if they have moved.
        method: Replaces the method that made the newest version.
        settings: The method's options, by name. The store does not keep them.

    Raises:
        InputError: If `state_directory` is no store or is in use, or if the model or the studies are not found.
        DamagedStoreError: If the store is damaged.
    """
    state_path = convert_to_path("state_directory", state_directory)
    with StateReader(state_path) as reader:
        metadata = reader.metadata
        stored_method = reader.get_last_method_name() or DEFAULT_METHOD
    if not isinstance(model, SourceModel):
        model = load_model(
            model or metadata.model_directory, classes=metadata.selected_classes, added_classes=metadata.added_classes
        )
    return create_engine(
        resolve_method(method or stored_method, model, settings),
        _convert_studies(studies or metadata.studies or None),
        state_path,
        series_filter=SeriesFilter.parse(metadata.series_filter),
    )


def _convert_studies(studies: PathInput | None) -> str | None:
    if studies is None or (isinstance(studies, str) and is_dicomweb_url(studies)):
        return studies
    return str(convert_to_path("studies", studies))
