"""What a batch reports: its result, and its table of volumes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from adaptlabel.io.scan_index import SkippedFile
from adaptlabel.utils.tables import encode_csv
from adaptlabel.workflows.case_inference import MaskSummary

VOLUME_TABLE_FILE = "volumes.csv"
# Column titles, by DICOM keyword.
DETAIL_COLUMNS = {"PatientID": "patient_id", "StudyDate": "study_date", "SeriesDescription": "series_description"}
SUMMARY_COLUMNS = ("estimated_dice", "model", "method", "version", "warning")


class OutputStatus(StrEnum):
    """What a batch did with a case."""

    WRITTEN = "written"
    # The mask was already there, made from the same scan, model and options.
    UP_TO_DATE = "up_to_date"
    # A file that no batch wrote, or that was edited since, has the mask's name.
    PROTECTED = "protected"
    FAILED = "failed"


@dataclass(frozen=True)
class CaseOutput:
    """One case of a batch.

    Attributes:
        case_id: The case.
        status: What was done.
        path: The mask's file, or None if the case has no mask.
        summary: Its volumes, quality estimate and warning, or None likewise.
        error_message: Why the case has no mask, or None.
    """

    case_id: str
    status: OutputStatus
    path: Path | None = None
    summary: MaskSummary | None = None
    error_message: str | None = None


@dataclass(frozen=True)
class BatchResult:
    """The outcome of a batch.

    Attributes:
        cases: Every case, in the order of the inputs.
        skipped_files: Input files that belong to no case, each with the reason.
        method_name: The method.
        version_id: The model version, or 0 for the source model's weights.
        volume_table_path: The CSV file, or None if a protected file has its name.
        notice: Says that the store has learned under another model configuration or class selection, or is empty.
    """

    cases: list[CaseOutput]
    skipped_files: list[SkippedFile]
    method_name: str
    version_id: int
    volume_table_path: Path | None
    notice: str

    @property
    def failures(self) -> list[CaseOutput]:
        """The cases that have no mask."""
        return [case for case in self.cases if case.path is None]

    def count_cases(self, status: OutputStatus) -> int:
        """Return the number of cases that have `status`."""
        return sum(case.status == status for case in self.cases)


def encode_volume_table(cases: Sequence[CaseOutput], details_by_case: Mapping[str, Mapping[str, str]]) -> bytes:
    """Return a CSV file with a row for each of `cases`.

    Args:
        cases: The rows. One without a mask has its error, and no volumes.
        details_by_case: DICOM attributes by case id and keyword. Without any, their columns are left out.
    """
    summaries = [case.summary for case in cases if case.summary is not None]
    class_names = list(dict.fromkeys(name for summary in summaries for name in summary.volumes_ml))
    detail_columns = DETAIL_COLUMNS if any(details_by_case.values()) else {}
    volume_columns = [f"{name} (mL)" for name in class_names]
    columns = ["case", "file", *detail_columns.values(), *volume_columns, *SUMMARY_COLUMNS, "error"]

    rows: list[Sequence[object]] = [columns]
    for case in cases:
        details = details_by_case.get(case.case_id, {})
        cells: dict[str, object] = {"case": case.case_id, "error": case.error_message}
        cells |= {column: details.get(keyword) for keyword, column in detail_columns.items()}
        if case.path is not None and case.summary is not None:
            cells |= {"file": case.path.name, **_get_summary_cells(case.summary)}
        rows.append([cells.get(column) for column in columns])
    return encode_csv(rows)


def _get_summary_cells(summary: MaskSummary) -> dict[str, object]:
    values = (summary.estimated_dice, summary.model_name, summary.method_name, summary.version_id, summary.warning)
    volume_cells = {f"{name} (mL)": volume for name, volume in summary.volumes_ml.items()}
    return {**volume_cells, **dict(zip(SUMMARY_COLUMNS, values, strict=True))}
