"""Keeping `labels/final` and the label revisions equal.

A file is written inside the transaction that adds its revision. After a crash between the two, the file looks like an
edit from outside and is imported, so no label is ever lost and there is no pending state to recover.
"""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from adaptlabel.data.scan import Mask
from adaptlabel.engine.label_files import LabelFiles, compute_label_digest, compute_label_signature
from adaptlabel.engine.scan_cache import LoadedScan, ScanCache
from adaptlabel.io.images import read_scan
from adaptlabel.io.labels import UNLABELED, read_label
from adaptlabel.storage.label_store import LabelFileRecord, LabelRevision, RevisionKind
from adaptlabel.storage.stores import Stores
from adaptlabel.utils.errors import InputError


class LabelSynchronizer:
    """Mirrors the labels in `stores` to `files`, and imports what changes there. Without `files` it touches none."""

    def __init__(self, stores: Stores, scans: ScanCache, files: LabelFiles | None) -> None:
        self._stores = stores
        self._scans = scans
        self._files = files
        self._labels = dict(stores.class_map.labels)

    def synchronize(self, loaded_scan: LoadedScan) -> str:
        """Bring the label of the case of `loaded_scan` up to date with its scan and its label file.

        Returns:
            Why the label file cannot be imported, or an empty string.
        """
        if loaded_scan.file_signature is None:
            return ""
        loaded_scan = self._scans.reload_if_changed(loaded_scan)
        case_id = loaded_scan.case_id
        with self._stores.lock:
            scan_id = self._scans.get_scan_id(loaded_scan)
            error_message = ""
            if self._files is not None:
                try:
                    path = self._files.find(case_id)
                except InputError as error:
                    error_message = str(error)
                else:
                    error_message = self._synchronize_file(loaded_scan, scan_id, path)
            self._stores.scans.mark_current(case_id, scan_id, loaded_scan.file_signature or "")
        return error_message

    def is_up_to_date(self, path: Path | None, record: LabelFileRecord | None) -> bool:
        """Return whether the label file at `path` is as `record` describes it, and holds the label in force.

        Both are None for a case without a label file.
        """
        if path is None or record is None:
            return path is None and record is None
        is_unchanged = record.signature == compute_label_signature(path) and record.label_values == self._labels
        return is_unchanged and not self._is_superseded(record)

    def write_file(self, loaded_scan: LoadedScan, revision: LabelRevision) -> None:
        """Make the label file of `loaded_scan` hold `revision`. Call it in the transaction that adds the revision."""
        if self._files is None or loaded_scan.file_signature is None:
            return
        case_id = loaded_scan.case_id
        record = self._find_record(case_id)
        # A revision holds the voxels of a file from outside, but not its header, such as segment colors.
        keep_existing = record is None or not record.is_generated
        if revision.has_mask:
            mask = self._stores.labels.load_mask(revision.id, loaded_scan.scan.shape, all_classes=True)
            path = self._files.write(case_id, mask, loaded_scan.scan, keep_existing=keep_existing)
            new_record = self._describe_file(path, revision.scan_id, revision.id)
            self._stores.labels.save_file_record(case_id, replace(new_record, is_generated=True))
        else:
            if existing_path := self._files.find(case_id):
                self._files.remove(existing_path, keep_copy=keep_existing)
            self._stores.labels.delete_file_record(case_id)

    def _synchronize_file(self, loaded_scan: LoadedScan, scan_id: int, path: Path | None) -> str:
        assert self._files is not None
        case_id = loaded_scan.case_id
        record = self._find_record(case_id)
        if record is not None and record.scan_id == scan_id and self.is_up_to_date(path, record):
            return record.error_message

        with self._stores.transaction():
            if path is not None and record is not None and self._belongs_to_replaced_scan(path, record, scan_id):
                self._files.remove(path, keep_copy=True)
            elif path is not None:
                return self._update_from_file(loaded_scan, scan_id, path, record)
            elif record is not None and self._stores.labels.find_label(record.scan_id):
                self._stores.labels.add_revision(record.scan_id, RevisionKind.WITHDRAWN, None)
                self._stores.archive_queue.cancel(record.scan_id)
            self._stores.labels.delete_file_record(case_id)
            # The label of a scan that came back, or that was approved as an upload, has no file yet.
            if label := self._stores.labels.find_label(scan_id):
                self.write_file(loaded_scan, label)
        return ""

    def _belongs_to_replaced_scan(self, path: Path, record: LabelFileRecord, scan_id: int) -> bool:
        if record.scan_id == scan_id or not record.revision_id:
            return False
        if record.digest:
            return record.digest == compute_label_digest(path)
        # Format 1 did not record its files.
        stored_voxels = self._stores.labels.load_mask(record.revision_id, (-1,), all_classes=True)
        with suppress(InputError):
            return np.array_equal(read_scan(path).voxels.ravel("F"), stored_voxels)
        return False

    def _update_from_file(
        self, loaded_scan: LoadedScan, scan_id: int, path: Path, record: LabelFileRecord | None
    ) -> str:
        # The file is described before it is read, so that an edit during the import is noticed next time.
        new_record = self._describe_file(path, scan_id, 0)
        latest = self._stores.labels.find_latest(scan_id)
        if record and latest and record.revision_id and record.digest == new_record.digest:
            if self._needs_rewriting(record, latest):
                self.write_file(loaded_scan, latest)
                return ""
            new_record = replace(new_record, revision_id=latest.id, is_generated=record.is_generated)
        else:
            try:
                mask = read_label(path, loaded_scan.scan, self._labels, allow_unlabeled=True)
                mask = mask * (mask != UNLABELED)
                new_record = replace(new_record, revision_id=self._import_mask(scan_id, mask).id)
            except InputError as error:
                new_record = replace(new_record, error_message=str(error))
        self._stores.labels.save_file_record(loaded_scan.case_id, new_record)
        return new_record.error_message

    def _import_mask(self, scan_id: int, mask: Mask) -> LabelRevision:
        label = self._stores.labels.find_label(scan_id)
        if label and np.array_equal(mask, self._stores.labels.load_mask(label.id, mask.shape, all_classes=True)):
            return label
        self._stores.archive_queue.cancel(scan_id)
        last_annotation_id = self._stores.annotations.get_last_id(scan_id)
        return self._stores.labels.add_revision(
            scan_id,
            RevisionKind.IMPORTED,
            mask,
            last_annotation_id=last_annotation_id,
            reviewed_values=self._stores.source_values,
        )

    def _is_superseded(self, record: LabelFileRecord) -> bool:
        """An engine that manages no label files may have added a revision."""
        latest = self._stores.labels.find_latest(record.scan_id) if record.revision_id else None
        return latest is not None and latest.id != record.revision_id

    def _needs_rewriting(self, record: LabelFileRecord, latest: LabelRevision) -> bool:
        """Return whether the unchanged file of `record` no longer represents `latest`."""
        if not latest.has_mask or (record.is_generated and self._has_outdated_values(record)):
            return True
        if latest.id == record.revision_id:
            return False
        file_voxels = self._stores.labels.load_mask(record.revision_id, (-1,), all_classes=True)
        return not np.array_equal(file_voxels, self._stores.labels.load_mask(latest.id, (-1,), all_classes=True))

    def _has_outdated_values(self, record: LabelFileRecord) -> bool:
        """A file with a class that the model no longer has is left as it is."""
        has_all_classes = record.label_values.keys() <= self._labels.keys()
        return has_all_classes and any(self._labels[name] != value for name, value in record.label_values.items())

    def _describe_file(self, path: Path, scan_id: int, revision_id: int) -> LabelFileRecord:
        signature = compute_label_signature(path)
        return LabelFileRecord(scan_id, revision_id, signature, compute_label_digest(path), self._labels)

    def _find_record(self, case_id: str) -> LabelFileRecord | None:
        return self._stores.labels.list_file_records(case_id).get(case_id)
