"""Grouping DICOM files into cases, and naming those.

A series that is the only one in the studies directory itself, or in a directory directly below it, is named after that
directory. Any other series is named after its attributes, so its id survives moving and renaming the files. Ids appear
in logs and file names, so none is built from patient details.
"""

import hashlib
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from adaptlabel.io.dicom_headers import SCREEN_CAPTURE, SeriesHeader
from adaptlabel.io.dicom_volumes import (
    ImageFile,
    SplitSeries,
    Volume,
    collect_positions,
    group_by,
    list_frames,
    split_series,
)

MAX_DESCRIPTION_LENGTH = 32
DIGEST_LENGTH = 10

_SeriesKey = tuple[str, str, str]


@dataclass(frozen=True)
class DicomCases:
    """The volumes with their case ids, and the reason for each file that contributes to none."""

    volumes: list[tuple[str, Volume]] = field(default_factory=list)
    skip_reasons: dict[Path, str] = field(default_factory=dict)

    def add_series(self, name: str, series: SplitSeries) -> None:
        """Add the volumes of `series`, with case ids that start with `name`."""
        self.volumes.extend((name + volume.suffix, volume) for volume in series.volumes)
        self.skip_reasons.update(series.skip_reasons)


@dataclass(frozen=True, eq=False)
class _SeriesPart:
    """The files of one series that lie in one directory."""

    directory: Path
    files: list[ImageFile]

    @property
    def key(self) -> _SeriesKey:
        return _get_series_key(self.files[0])


def group_dicom_cases(root: Path, files_by_directory: Mapping[Path, Sequence[ImageFile]]) -> DicomCases:
    """Group the files below the studies directory `root`, given as `files_by_directory`, into named volumes."""
    cases = DicomCases()
    parts = []
    for directory, files in files_by_directory.items():
        series_files = group_by(files, lambda file: file.header.series.series_uid or file.header.series.series_number)
        parts += [_SeriesPart(directory, part_files) for part_files in series_files.values()]
    parts = _remove_screen_captures(parts, cases)
    top_level_parts = [part for part in parts if root in (part.directory, part.directory.parent)]
    fragments = _find_fragments(parts) if top_level_parts else set()
    split_parts = {part: split_series(part.files) for part in top_level_parts}
    usable_parts = [part for part in top_level_parts if split_parts[part].volumes]
    series_counts = Counter(part.directory for part in usable_parts)
    named_parts = {part for part in usable_parts if series_counts[part.directory] == 1} - fragments
    for part in usable_parts:
        if part in named_parts:
            cases.add_series(part.directory.name, split_parts[part])
    unnamed_parts = [part for part in parts if part not in named_parts]
    for series_parts in group_by(unnamed_parts, lambda part: part.key).values():
        files = [file for part in series_parts for file in part.files]
        series = split_parts.get(series_parts[0]) if len(series_parts) == 1 else None
        cases.add_series(name_series(files[0]), series or split_series(files))
    return cases


def name_series(file: ImageFile) -> str:
    """Return the id of the series of `file`: modality, number, description and a digest of its identifiers."""
    series = file.header.series
    digest = hashlib.sha256(repr(_get_series_key(file)).encode()).hexdigest()[:DIGEST_LENGTH]
    words = [_make_slug(text) for text in (series.modality, series.series_number, series.description)]
    return "_".join([*filter(None, words), digest])


def _make_slug(text: str) -> str:
    return re.sub(r"[\W_]+", "-", text)[:MAX_DESCRIPTION_LENGTH].strip("-")


def _get_series_key(file: ImageFile) -> _SeriesKey:
    series: SeriesHeader = file.header.series
    series_uid = series.series_uid or f"{file.path.parent} {series.series_number}"
    return series.patient_id, series.study_uid, series_uid


def _remove_screen_captures(parts: list[_SeriesPart], cases: DicomCases) -> list[_SeriesPart]:
    """Skip secondary captures without a position if their study has other images. Alone, they may be radiographs."""

    def is_screen_capture(part: _SeriesPart) -> bool:
        return all(file.header.is_secondary_capture and not file.header.frames[0].position for file in part.files)

    scanned_studies = {part.files[0].header.series.study_uid for part in parts if not is_screen_capture(part)}
    remaining_parts = []
    for part in parts:
        if is_screen_capture(part) and part.files[0].header.series.study_uid in scanned_studies:
            cases.skip_reasons.update({file.path: SCREEN_CAPTURE for file in part.files})
        else:
            remaining_parts.append(part)
    return remaining_parts


def _find_fragments(parts: list[_SeriesPart]) -> set[_SeriesPart]:
    """Return the parts whose series continues in another directory.

    A part with all positions of its series is whole, as one echo is. So is a part that repeats the instance numbers of
    another, as a copy does, or another patient's series after an anonymizer has reused the UIDs.
    """
    fragments = set()
    for series_parts in group_by(parts, lambda part: part.key).values():
        if len(series_parts) == 1:
            continue
        positions = {
            part: collect_positions(frame for file in part.files for frame in list_frames(file))
            for part in series_parts
        }
        position_count = len(set().union(*positions.values()))
        instances = {
            part: {file.header.instance_number or file.header.instance_uid for file in part.files}
            for part in series_parts
        }
        instance_counts = Counter(instance for part in series_parts for instance in instances[part])
        for part in series_parts:
            repeats_instances = any(instance_counts[instance] > 1 for instance in instances[part])
            if len(positions[part]) < position_count and not repeats_instances:
                fragments.add(part)
    return fragments
