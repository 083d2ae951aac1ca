"""Every case of a directory or of a list of inputs, and every file that belongs to none."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from adaptlabel.io.dicom_headers import read_header
from adaptlabel.io.dicom_index import DicomIndexer, IndexedVolume, index_volume
from adaptlabel.io.dicom_volumes import ImageFile, group_by, split_series
from adaptlabel.io.directory_listing import describe_os_error, list_directory
from adaptlabel.io.file_names import DICOM_SUFFIX, IMAGE_SUFFIXES, find_channel_files, parse_case_id
from adaptlabel.io.locations import DicomSeries, ScanLocation, list_files
from adaptlabel.io.series_filter import SeriesFilter
from adaptlabel.utils.errors import InputError, NotFoundError
from adaptlabel.utils.formatting import format_count, format_list

MAX_EXAMPLE_PATHS = 3


@dataclass(frozen=True)
class SkippedFile:
    """A file or directory that belongs to no case. `reason` completes the sentence "It is ..."."""

    path: Path
    reason: str


@dataclass(frozen=True)
class IndexedCase:
    """What file names and DICOM headers say about a case.

    Attributes:
        location: The argument for `read_scan`.
        details: DICOM attributes by keyword, empty for an image file. They must not be logged.
        error: Why the case cannot be read, as far as that is known without reading it.
        warning: Says that the case will be resampled.
        series_id: The id that the attributes of a DICOM volume give, whatever its directory is named.
    """

    location: ScanLocation
    details: dict[str, str] = field(default_factory=dict)
    error: str | None = None
    warning: str | None = None
    series_id: str | None = None


@dataclass(frozen=True)
class ScanIndex:
    """The result of indexing.

    Attributes:
        cases: The cases by id.
        skipped_files: Every file that belongs to no case, sorted by path.
        modification_times: Those of each directory and each DICOM case's first file at indexing, in nanoseconds.
    """

    cases: dict[str, IndexedCase]
    skipped_files: list[SkippedFile]
    modification_times: dict[Path, int] = field(default_factory=dict)

    def get_case(self, case_id: str) -> IndexedCase:
        """Return the case `case_id`, or raise `NotFoundError`."""
        if case_id not in self.cases:
            raise NotFoundError(f"Unknown case {case_id!r}. Choose from: {format_list(self.cases)}.")
        return self.cases[case_id]

    def locate(self, case_id: str) -> ScanLocation:
        """Return the location of the case `case_id`, or raise `InputError` with its `error`."""
        case = self.get_case(case_id)
        if case.error:
            raise InputError(case.error)
        return case.location

    def check_not_empty(self, subject: object) -> None:
        """Raise `InputError`, naming `subject` and the skipped files, if there is no case."""
        if not self.cases:
            summary = f"{subject} holds no image ({', '.join(IMAGE_SUFFIXES)} or DICOM) that is a case."
            raise InputError("\n".join([summary, *summarize_skipped_files(self.skipped_files)]))


def index_directory(
    directory: Path,
    *,
    channels: int = 1,
    series_filter: SeriesFilter | None = None,
    indexer: DicomIndexer | None = None,
) -> ScanIndex:
    """Find the image files in `directory`, and the DICOM volumes at any depth. Only DICOM headers are read.

    Args:
        directory: The studies directory. Its subdirectory `labels` is not searched.
        channels: The number of numbered files, from CASE_0000, that form one case.
        series_filter: Selects DICOM series. It changes no case id.
        indexer: That of an earlier call, which remembers headers. By default they come from the cache on disk.

    Raises:
        InputError: If `directory` is missing or unreadable.
    """
    if not directory.is_dir():
        raise InputError(f"There is no directory {directory}.")
    root = directory.resolve()
    try:
        listing = list_directory(root)
    except OSError as error:
        raise InputError(f"The directory {directory} is {describe_os_error(error)}.") from error
    dicom_index = (indexer or DicomIndexer(root)).build_index(listing.candidate_files)
    skip_reasons = listing.skip_reasons | dict(dicom_index.skip_reasons)
    named_cases = _index_image_files([directory / name for name in listing.image_names], channels)
    named_cases += _filter_volumes(dicom_index.volumes, series_filter, skip_reasons)
    candidates = group_by(named_cases, lambda named_case: named_case[0])
    # Sorted by file name, as the directory is.
    case_ids = sorted(candidates, key=lambda case_id: candidates[case_id][0][1].location.name)
    cases = {case_id: _merge_candidates(case_id, [case for _, case in candidates[case_id]]) for case_id in case_ids}
    modification_times = dict(listing.directory_times)
    for volume in dicom_index.volumes:
        first_path, _ = volume.location.frames[0]
        _, modification_times[first_path], _ = listing.candidate_files[str(first_path)]
    return ScanIndex(cases, _list_skipped_files(skip_reasons), modification_times)


def index_inputs(paths: Sequence[Path], *, channels: int = 1, series_filter: SeriesFilter | None = None) -> ScanIndex:
    """Index files and directories together. DICOM volumes whose ids clash are named after their attributes.

    Args:
        paths: Files and studies directories.
        channels: The number of numbered files, from CASE_0000, that form one case.
        series_filter: Selects DICOM series.

    Raises:
        InputError: If a path is missing, or there is no case at all.
    """
    named_cases: dict[object, tuple[str, IndexedCase]] = {}
    skipped_files: list[SkippedFile] = []
    further_channels = _find_further_channels(paths, channels)
    for path in paths:
        if not path.exists():
            raise InputError(f"There is no file or directory {path}.")
        if path in further_channels:
            continue
        if path.is_dir():
            index = index_directory(path, channels=channels, series_filter=series_filter)
        else:
            index = _index_file(path, series_filter)
        skipped_files += index.skipped_files
        for case_id, case in index.cases.items():
            # Overlapping inputs reach the same scan twice.
            identity = case.location.frames if isinstance(case.location, DicomSeries) else case.location.resolve()
            named_cases.setdefault((case_id, identity), (case_id, case))
    candidates: dict[str, list[IndexedCase]] = {}
    for clashing_cases in group_by(named_cases.values(), lambda named_case: named_case[0]).values():
        for case_id, case in clashing_cases:
            if len(clashing_cases) > 1 and case.series_id and isinstance(case.location, DicomSeries):
                case_id = case.series_id
                case = replace(case, location=replace(case.location, name=case_id))
            candidates.setdefault(case_id, []).append(case)
    cases = {case_id: _merge_candidates(case_id, candidates[case_id]) for case_id in candidates}
    index = ScanIndex(cases, list(dict.fromkeys(skipped_files)))
    index.check_not_empty(format_list(paths, max_items=MAX_EXAMPLE_PATHS))
    return index


def summarize_skipped_files(skipped_files: Iterable[SkippedFile]) -> list[str]:
    """Return one line for each reason in `skipped_files`, with the number of files and the first paths."""
    lines = []
    for reason, files in group_by(skipped_files, lambda file: file.reason).items():
        paths = format_list((file.path for file in files), max_items=MAX_EXAMPLE_PATHS)
        lines.append(f"Skipped {format_count(len(files), 'file')}, {reason}: {paths}")
    return lines


def _index_file(path: Path, series_filter: SeriesFilter | None) -> ScanIndex:
    """A file that the user names is a case even if it is no scan, so that it fails with the cause."""
    if case_id := parse_case_id(path):
        return ScanIndex({case_id: IndexedCase(path)}, [])
    case_id = path.name.removesuffix(DICOM_SUFFIX)
    try:
        header = read_header(path)
    except OSError as error:
        header = describe_os_error(error)
    if isinstance(header, str):
        return ScanIndex({case_id: IndexedCase(path, error=f"Cannot read {path.name}: it is {header}.")}, [])
    series = split_series([ImageFile(path.resolve(), header)])
    volumes = [index_volume(case_id + volume.suffix, volume) for volume in series.volumes]
    skip_reasons = dict(series.skip_reasons)
    cases = dict(_filter_volumes(volumes, series_filter, skip_reasons))
    return ScanIndex(cases, _list_skipped_files(skip_reasons))


def _find_further_channels(paths: Sequence[Path], channels: int) -> set[Path]:
    return {channel_path for path in paths for channel_path in find_channel_files(path, channels)[1:]}


def _index_image_files(paths: Sequence[Path], channels: int) -> list[tuple[str, IndexedCase]]:
    further_channels = _find_further_channels(paths, channels)
    return [(parse_case_id(path) or path.name, IndexedCase(path)) for path in paths if path not in further_channels]


def _filter_volumes(
    volumes: Iterable[IndexedVolume], series_filter: SeriesFilter | None, skip_reasons: dict[Path, str]
) -> list[tuple[str, IndexedCase]]:
    """Return the `volumes` that `series_filter` selects, and add the files of the others to `skip_reasons`."""
    named_cases = []
    for volume in volumes:
        if series_filter and (reason := series_filter.find_skip_reason(volume.series)):
            skip_reasons |= {path: reason for path, _ in volume.location.frames}
            continue
        case = IndexedCase(volume.location, volume.series.get_details(), volume.error, volume.warning, volume.series_id)
        named_cases.append((volume.location.name, case))
    return named_cases


def _merge_candidates(case_id: str, candidates: Sequence[IndexedCase]) -> IndexedCase:
    """Return the only candidate for `case_id`, or a case that fails because there are several."""
    if len(candidates) == 1:
        return candidates[0]
    first_path, second_path = (list_files(case.location)[0] for case in candidates[:2])
    first_name = first_path.name
    second_name = second_path.name if second_path.parent == first_path.parent else f"another {second_path.name}"
    return IndexedCase(first_path, error=f"{first_name} and {second_name} would both be case {case_id!r}. Rename one.")


def _list_skipped_files(skip_reasons: dict[Path, str]) -> list[SkippedFile]:
    return [SkippedFile(path, skip_reasons[path]) for path in sorted(skip_reasons, key=str)]
