"""Opening the engine of a studies directory or a DICOMweb archive."""

from contextlib import suppress
from pathlib import Path

from adaptlabel.engine.engine import AdaptationEngine
from adaptlabel.io.scan_sources import DirectorySource
from adaptlabel.io.series_filter import SeriesFilter
from adaptlabel.methods.base import Predictor
from adaptlabel.storage.database import prepare_state_directory
from adaptlabel.storage.reader import LABEL_DIRECTORY
from adaptlabel.utils.errors import InputError, ServiceUnavailableError

__all__ = ["CACHE_DIRECTORY", "create_engine", "is_dicomweb_url", "prepare_state_directory"]

CACHE_DIRECTORY = "cache"


def is_dicomweb_url(studies: str) -> bool:
    """Return whether `studies` names an archive rather than a directory."""
    return studies.startswith(("http://", "https://"))


def create_engine(
    method: Predictor,
    studies: str | None,
    state_directory: Path | None,
    *,
    frozen: bool = False,
    manage_label_files: bool = True,
    series_filter: SeriesFilter | None = None,
) -> AdaptationEngine:
    """Open an engine.

    Args:
        method: The method, with its source model.
        studies: A directory, the URL of a DICOMweb archive, or None for scans that the caller passes in.
        state_directory: Where everything is stored. With None, nothing is.
        frozen: Whether annotations are stored and shown, but not learned.
        manage_label_files: Whether `labels/final` is imported and written. Code that scores predictions against
            those files must pass False.
        series_filter: Which DICOM series are cases.

    Raises:
        InputError: If `studies` or `state_directory` is unusable.
        DamagedStoreError: If the store is not readable.
    """
    if studies is None:
        return AdaptationEngine(method, None, state_directory, frozen=frozen)
    filter_options = series_filter.model_dump(mode="json", exclude_defaults=True) if series_filter else {}
    if not is_dicomweb_url(studies):
        directory = Path(studies).resolve()
        return AdaptationEngine(
            method,
            DirectorySource(directory, channels=method.model.channels, series_filter=series_filter),
            state_directory,
            frozen=frozen,
            studies=str(directory),
            series_filter=filter_options,
            label_directory=directory / LABEL_DIRECTORY if manage_label_files else None,
        )

    from adaptlabel.io.dicomweb import DicomWebSource  # A directory needs no DICOMweb client.

    if state_directory is None:
        raise InputError("An archive needs a state_directory for its labels and its cache, got None.")
    prepare_state_directory(state_directory)
    archive = DicomWebSource(studies, state_directory / CACHE_DIRECTORY / "series", series_filter=series_filter)
    # Stored labels stay available while the archive is down. Whatever needs a scan reports the outage.
    with suppress(ServiceUnavailableError):
        archive.refresh()
    return AdaptationEngine(
        method,
        archive,
        state_directory,
        frozen=frozen,
        studies=studies,
        series_filter=filter_options,
        label_directory=state_directory / LABEL_DIRECTORY if manage_label_files else None,
        archive=archive if manage_label_files else None,
    )
