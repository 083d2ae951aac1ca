"""Sending queued labels to the archive that holds the scans."""

import time
from datetime import datetime
from typing import TYPE_CHECKING

from adaptlabel.engine.background_worker import BackgroundWorker
from adaptlabel.engine.scan_cache import ScanCache
from adaptlabel.storage.archive_queue import ArchiveUpload
from adaptlabel.storage.label_store import RevisionKind
from adaptlabel.storage.stores import Stores
from adaptlabel.utils.errors import AdaptLabelError, InputError

if TYPE_CHECKING:
    from adaptlabel.io.dicomweb import DicomWebSource

FIRST_RETRY_DELAY_SECONDS = 5
MAX_RETRY_DELAY_SECONDS = 600
# A client that approves a case usually finds the label in the archive at once, and never waits longer than this.
FIRST_ATTEMPT_TIMEOUT_SECONDS = 5


class ArchiveUploader:
    """Sends the queue in `stores` to `archive`, as results of the model named `model_name`."""

    def __init__(self, archive: "DicomWebSource", model_name: str, stores: Stores, scans: ScanCache) -> None:
        self._archive = archive
        self._model_name = model_name
        self._stores = stores
        self._scans = scans
        self._worker = BackgroundWorker(poll_interval=FIRST_RETRY_DELAY_SECONDS)

    def start(self) -> None:
        """Retry in the background from now on."""
        self._worker.start(self._send_next)

    def stop(self) -> None:
        """End the background thread."""
        self._worker.stop()

    def send_due_uploads(self) -> None:
        """Try each upload that is due. A failure is recorded in the queue, not raised."""
        if self._worker.is_started:
            self._worker.wake()
            self._worker.wait_until_idle(FIRST_ATTEMPT_TIMEOUT_SECONDS)
        else:
            for upload in self._list_due_uploads():
                self._attempt(upload)

    def _list_due_uploads(self) -> list[ArchiveUpload]:
        uploads = self._stores.archive_queue.list_uploads()
        return [upload for upload in uploads if upload.due_at is not None and upload.due_at <= time.time()]

    def _send_next(self) -> bool:
        uploads = self._list_due_uploads()
        if uploads:
            self._attempt(uploads[0])
        return bool(uploads)

    def _attempt(self, upload: ArchiveUpload) -> None:
        queue = self._stores.archive_queue
        try:
            self._send(upload)
        except InputError as error:
            queue.record_failure(upload.revision_id, str(error), due_at=None)
        except Exception as error:
            # The label is already stored, so even an unexpected error must neither fail the approval nor block others.
            message = str(error) if isinstance(error, AdaptLabelError) else f"{type(error).__name__}: {error}"
            delay = min(FIRST_RETRY_DELAY_SECONDS * 2**upload.attempt_count, MAX_RETRY_DELAY_SECONDS)
            queue.record_failure(upload.revision_id, message, due_at=time.time() + delay)
        else:
            queue.record_success(upload.revision_id)

    def _send(self, upload: ArchiveUpload) -> None:
        from adaptlabel.io.dicom_output import ResultProvenance  # A studies directory needs no DICOM code tables.

        revisions = self._stores.labels.list_revisions(upload.case_id)
        labels = [entry for entry in revisions if entry.has_mask and entry.kind != RevisionKind.REJECTED]
        label_index = [label.id for label in labels].index(upload.revision_id)
        label = labels[label_index]
        scan = self._scans.load(upload.case_id).scan
        if scan.fingerprint != label.scan_fingerprint:
            raise InputError("The series has changed in the archive since its label was approved.")
        provenance = ResultProvenance(
            self._model_name,
            model_version=label.version_id or 0,
            revision=label_index + 1,
            approved=True,
            created_at=datetime.fromisoformat(label.created_at),
        )
        mask = self._stores.labels.load_mask(label.id, scan.shape, all_classes=True)
        self._archive.store_label(upload.case_id, mask, scan, self._stores.class_map.labels, provenance)
