"""Deciding which of a batch's masks are current, and writing the others."""

import hashlib
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from adaptlabel import __version__
from adaptlabel.engine.engine import AdaptationEngine
from adaptlabel.io.locations import DicomSeries, ScanLocation, list_files
from adaptlabel.utils.errors import AdaptLabelError
from adaptlabel.utils.filesystem import compute_file_digest
from adaptlabel.workflows.batch_options import OUTPUT_SUFFIXES
from adaptlabel.workflows.batch_results import VOLUME_TABLE_FILE, CaseOutput, OutputStatus, encode_volume_table
from adaptlabel.workflows.case_inference import EncodedMask, MaskEncoder
from adaptlabel.workflows.output_directory import OutputDirectory, ProtectedFileError


class BatchWriter:
    """The outputs of one batch. Whatever a case raises becomes its `CaseOutput`.

    A mask is current if its scan's content, the model, the method, its options and what was learned are all the same.
    Paths and modification times play no part.

    Args:
        engine: Gives the scans, the method and the model version.
        directory: Receives the files.
        output_format: A key of `OUTPUT_SUFFIXES`.
    """

    def __init__(self, engine: AdaptationEngine, directory: OutputDirectory, output_format: str) -> None:
        model = engine.model
        self.encoder = MaskEncoder(output_format, dict(model.labels), model.name, engine.method.name, engine.version_id)
        self._engine = engine
        self._directory = directory
        self._suffix = OUTPUT_SUFFIXES[output_format]
        self._annotation_signatures = engine.get_case_signatures()
        self._input_digests: dict[str, str] = {}
        self._shared_inputs = [
            __version__,
            model.configuration_fingerprint,
            str(model.device),
            engine.method.name,
            engine.method.config.model_dump_json(),
            engine.version_id,
            hashlib.sha256(engine.export_shared_state()).hexdigest(),
        ]

    def check_case(self, case_id: str) -> CaseOutput | None:
        """Return the output of case `case_id` if it needs no segmentation, or else None."""
        file_name = self._get_file_name(case_id)
        try:
            input_digest = self._compute_input_digest(case_id)
            entry = self._directory.find_entry(file_name)
            if entry is not None and entry.input_digest == input_digest:
                return CaseOutput(case_id, OutputStatus.UP_TO_DATE, self._directory.path / file_name, entry.summary)
            self._directory.check_writable(file_name)
        except Exception as error:
            return self.record_failure(case_id, error)
        self._input_digests[case_id] = input_digest
        return None

    def write_case(self, case_id: str, get_mask: Callable[[], EncodedMask]) -> CaseOutput:
        """Write the mask that `get_mask` returns for case `case_id`, which `check_case` has seen."""
        try:
            mask = get_mask()
            path = self._directory.write_file(
                self._get_file_name(case_id),
                mask.content,
                input_digest=self._input_digests[case_id],
                summary=mask.summary,
            )
        except Exception as error:
            return self.record_failure(case_id, error)
        return CaseOutput(case_id, OutputStatus.WRITTEN, path, mask.summary)

    def record_failure(self, case_id: str, error: Exception) -> CaseOutput:
        """Report `error` for case `case_id`, and delete the stale mask that an earlier batch wrote for it."""
        if isinstance(error, ProtectedFileError):
            return CaseOutput(case_id, OutputStatus.PROTECTED, error_message=str(error))
        message = str(error) if isinstance(error, AdaptLabelError) else f"{type(error).__name__}: {error}"
        try:
            self._directory.remove_file(self._get_file_name(case_id))
        except OSError as removal_error:
            message = f"{message} Its earlier mask could not be deleted: {removal_error}"
        return CaseOutput(case_id, OutputStatus.FAILED, error_message=message)

    def write_volume_table(self, cases: Sequence[CaseOutput]) -> Path | None:
        """Write the table of `cases` and of other batches' masks, and return its path, or None if that is protected."""
        self._directory.reload()
        batch_file_names = {self._get_file_name(case.case_id) for case in cases}
        rows = list(cases)
        for file_name in self._directory.list_file_names():
            entry = None if file_name in batch_file_names else self._directory.find_entry(file_name)
            if entry is not None and entry.summary is not None:
                path = self._directory.path / file_name
                rows.append(CaseOutput(entry.summary.case_id, OutputStatus.UP_TO_DATE, path, entry.summary))
        details_by_case = {case.case_id: self._engine.scan_source.get_details(case.case_id) for case in cases}
        with suppress(ProtectedFileError):
            return self._directory.write_file(VOLUME_TABLE_FILE, encode_volume_table(rows, details_by_case))
        return None

    def _get_file_name(self, case_id: str) -> str:
        return f"{case_id}{self._suffix}"

    def _compute_input_digest(self, case_id: str) -> str:
        scan_content = _describe_content(self._engine.scan_source.locate(case_id))
        inputs = [self._shared_inputs, scan_content, self._annotation_signatures.get(case_id)]
        return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()


def _describe_content(location: ScanLocation) -> Sequence[object]:
    """Return values that identify the scan at `location` by the bytes of its files."""
    digests = {path: compute_file_digest(path) for path in list_files(location)}
    if isinstance(location, DicomSeries):
        return [(digests[path], frame_index) for path, frame_index in location.frames]
    return list(digests.values())
