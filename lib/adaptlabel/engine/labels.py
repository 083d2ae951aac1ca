"""The history of each case's label: adding, withdrawing and restoring revisions, and detecting conflicts."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from adaptlabel.data.scan import Mask, Scan
from adaptlabel.engine.archive_uploader import ArchiveUploader
from adaptlabel.engine.arguments import check_annotator_id, check_row_id
from adaptlabel.engine.label_files import FINAL_TAG, LabelFiles
from adaptlabel.engine.label_synchronizer import LabelSynchronizer
from adaptlabel.engine.scan_cache import Case, LoadedScan, ScanCache
from adaptlabel.io.images import write_volume_atomically
from adaptlabel.storage.archive_queue import ArchiveUpload
from adaptlabel.storage.errors import ConflictError
from adaptlabel.storage.label_store import LabelRevision, LabelView, RevisionKind
from adaptlabel.storage.stores import Stores
from adaptlabel.utils.errors import InputError, NotFoundError, ServiceUnavailableError

# The kinds whose mask exists nowhere else.
_DRAWN_KINDS = (RevisionKind.APPROVED, RevisionKind.SUBMITTED)


@dataclass(frozen=True)
class LabelDraft:
    """A revision to add.

    Attributes:
        kind: How it comes about.
        mask: The label, shape (I, J, K), or None for a withdrawal.
        annotator_id: Its author.
        base_revision_id: The revision that it builds on, with 0 for none. None stands for the last that its author
            received, and skips the check if they received no mask.
        version_id: The model version whose prediction it builds on.
        last_annotation_id: The newest annotation that it includes. None stands for all.
        reviewed_values: The classes that it covers. None stands for the served ones and those of the label in force.
    """

    kind: RevisionKind
    mask: Mask | None
    annotator_id: str
    base_revision_id: int | None
    version_id: int | None = None
    last_annotation_id: int | None = None
    reviewed_values: frozenset[int] | None = None


class LabelManager:
    """The labels of an engine. `case` is a case id, a loaded scan or an image.

    Args:
        stores: The revisions.
        scans: The scans.
        files: The label files, or None if there are none to manage.
        synchronizer: Keeps the two equal.
        uploader: Sends labels to the archive, or None if the scans come from none.
    """

    def __init__(
        self,
        stores: Stores,
        scans: ScanCache,
        files: LabelFiles | None,
        synchronizer: LabelSynchronizer,
        uploader: ArchiveUploader | None,
    ) -> None:
        self._stores = stores
        self._scans = scans
        self._files = files
        self._synchronizer = synchronizer
        self._uploader = uploader

    def list_revisions(self, case: Case) -> list[LabelRevision]:
        """Return the revisions of `case`, oldest first, also those of scans that were replaced or removed."""
        try:
            loaded_scan = self._scans.load(case)
        except (InputError, ServiceUnavailableError):
            revisions = self._stores.labels.list_revisions(case) if isinstance(case, str) else []
            if not revisions:
                raise
            return revisions
        self._synchronizer.synchronize(loaded_scan)
        revisions = self._stores.labels.list_revisions(loaded_scan.case_id)
        if loaded_scan.file_signature is None:
            return [revision for revision in revisions if revision.scan_fingerprint == loaded_scan.scan.fingerprint]
        return revisions

    def list_unreviewed_classes(self, case: Case) -> list[str]:
        """Return the served classes that the label of `case` was made without. A case without a label has none."""
        loaded_scan = self._scans.load(case)
        self._synchronizer.synchronize(loaded_scan)
        label = self._stores.labels.find_label(self._scans.get_scan_id(loaded_scan))
        return self._stores.labels.list_unreviewed_names(label.id) if label else []

    def read_revision(self, revision_id: int) -> Mask:
        """Return the mask of `revision_id` on its own scan's grid, shape (I, J, K)."""
        return self._load_revision(revision_id)[0].copy(order="K")

    def write_revision(self, revision_id: int, path: str | Path) -> None:
        """Write the mask of `revision_id` to `path`, as NIfTI or NRRD, with its own scan's geometry."""
        write_volume_atomically(Path(path), *self._load_revision(revision_id))

    def withdraw(self, case: Case, *, annotator_id: str = "", base_revision_id: int | None = None) -> LabelRevision:
        """Withdraw the label of `case` and remove its file. The revision stays, and so does a copy in an archive.

        Args:
            case: The case.
            annotator_id: Who withdraws it.
            base_revision_id: The revision that they mean. `LabelDraft` describes the default.

        Raises:
            ConflictError: If a newer revision exists.
            InputError: If the case has no label.
        """
        draft = LabelDraft(RevisionKind.WITHDRAWN, None, annotator_id, base_revision_id)
        return self.add_revision(self._scans.load(case), draft)

    def restore(
        self, case: Case, revision_id: int, *, annotator_id: str = "", base_revision_id: int | None = None
    ) -> LabelRevision:
        """Make an earlier or rejected revision the label of `case` again, as a new revision.

        Args:
            case: The case.
            revision_id: The revision to restore.
            annotator_id: Who restores it.
            base_revision_id: The revision that it replaces. `LabelDraft` describes the default.

        Raises:
            ConflictError: If a newer revision exists.
            InputError: If `revision_id` is no label of this scan.
        """
        loaded_scan = self._scans.load(case)
        revision = self._get_revision_with_mask(revision_id)
        if revision.scan_id != self._scans.get_scan_id(loaded_scan):
            raise InputError(
                f"revision_id={revision_id} labels another scan than case {loaded_scan.case_id!r} now has."
            )
        mask = self._stores.labels.load_mask(revision_id, loaded_scan.scan.shape, all_classes=True)
        reviewed_values = self._stores.labels.get_reviewed_values(revision_id)
        draft = LabelDraft(
            RevisionKind.RESTORED,
            mask,
            annotator_id,
            base_revision_id,
            revision.version_id,
            reviewed_values=reviewed_values,
        )
        return self.add_revision(loaded_scan, draft)

    def list_files(self, tag: str = FINAL_TAG) -> dict[str, Path]:
        """Return the label files with `tag` by case id, without reading them."""
        if self._files is None:
            return {}
        index = self._files.get_index(tag)
        paths = {}
        for case_id in self._scans.scan_source.list_case_ids():
            with suppress(InputError):
                if path := self._files.find(case_id, tag, index=index):
                    paths[case_id] = path
        return paths

    def get_file(self, case_id: str, tag: str = FINAL_TAG, *, annotator_id: str | None = None) -> Path | None:
        """Return the label file of `case_id` with `tag`, if any, and record that `annotator_id` has received it."""
        if self._files is None:
            return None
        if tag == FINAL_TAG:
            loaded_scan = self._scans.load(case_id)
            self._synchronizer.synchronize(loaded_scan)
            label = self._stores.labels.find_label(self._scans.get_scan_id(loaded_scan))
            if label is not None and annotator_id is not None:
                self._stores.labels.record_view(label.scan_id, annotator_id, label.id)
        return self._files.find(case_id, tag)

    def write_file(self, loaded_scan: LoadedScan, mask: Mask, tag: str) -> None:
        """Write `mask` for `loaded_scan` under a `tag` other than `final`, keeping a copy of what it replaces."""
        if self._files is None or loaded_scan.file_signature is None:
            raise InputError(f"tag={tag!r} needs a case in a studies directory or an archive.")
        self._files.write(loaded_scan.case_id, mask, loaded_scan.scan, tag, keep_existing=True)

    def list_uploads(self) -> list[ArchiveUpload]:
        """Return the labels that the archive has yet to receive."""
        return self._stores.archive_queue.list_uploads()

    def retry_uploads(self) -> None:
        """Try all queued uploads now, also those that failed permanently."""
        self._stores.archive_queue.make_all_due()
        if self._uploader is not None:
            self._uploader.send_due_uploads()

    def add_revision(
        self, loaded_scan: LoadedScan, draft: LabelDraft, before_insert: Callable[[], object] = lambda: None
    ) -> LabelRevision:
        """Put `draft` in force for `loaded_scan`, calling `before_insert` in the same transaction.

        Raises:
            ConflictError: If it would replace a label that its author has not seen. It is kept as a rejected revision.
        """
        check_annotator_id(draft.annotator_id)
        if draft.base_revision_id is not None:
            check_row_id("base_revision_id", draft.base_revision_id)
        current_scan = self._scans.reload_if_changed(loaded_scan)
        with self._stores.lock:
            scan_id = self._scans.get_scan_id(loaded_scan)
            file_error = self._synchronizer.synchronize(current_scan)
            latest = self._stores.labels.find_latest(scan_id)
            view = self._stores.labels.find_view(loaded_scan.case_id, draft.annotator_id)
            subject = f"Case {loaded_scan.case_id!r}"
            is_replaced = current_scan.scan.fingerprint != loaded_scan.scan.fingerprint
            if is_replaced or self._may_label_replaced_scan(loaded_scan, draft, view):
                cause = f"{subject} has another scan since it was opened. Load and segment it again."
                raise self._reject(scan_id, draft, cause)
            if file_error:
                cause = f"{subject} has a label file that cannot be opened, and so is not replaced. {file_error}"
                raise self._reject(scan_id, draft, f"{cause} Repair or move that file.")
            if _is_outdated(draft, latest, view):
                raise self._reject(scan_id, draft, f"{subject} {_describe_change(latest)}. Open it again.", latest)
            if draft.mask is None and not (latest and latest.has_mask):
                raise InputError(f"{subject} has no label to withdraw.")

            with self._stores.transaction():
                before_insert()
                revision = self._insert(scan_id, draft, draft.kind)
                # A withdrawal or restoration shows no mask, so a viewer may still hold the scan that was replaced.
                if view is not None and (view.scan_id == scan_id or draft.kind in _DRAWN_KINDS):
                    self._stores.labels.record_view(scan_id, draft.annotator_id, revision.id)
                self._stores.archive_queue.cancel(scan_id)
                if self._uploader is not None and revision.has_mask and loaded_scan.file_signature is not None:
                    self._stores.archive_queue.add(scan_id, revision.id)
                self._synchronizer.write_file(loaded_scan, revision)
        if self._uploader is not None:
            self._uploader.send_due_uploads()
        return revision

    def _may_label_replaced_scan(self, loaded_scan: LoadedScan, draft: LabelDraft, view: LabelView | None) -> bool:
        """A viewer sends only the case id, so its label may be of the scan that it last opened under that id."""
        if view is None or draft.base_revision_id is not None or draft.kind not in _DRAWN_KINDS:
            return False
        if loaded_scan.file_signature is None or view.scan_id == self._scans.get_scan_id(loaded_scan):
            return False
        viewed_grid = self._stores.scans.load_grid(view.scan_id)
        return viewed_grid is not None and viewed_grid.shape == loaded_scan.scan.shape

    def _reject(
        self, scan_id: int, draft: LabelDraft, message: str, latest: LabelRevision | None = None
    ) -> ConflictError:
        if draft.kind in _DRAWN_KINDS:
            rejected = self._insert(scan_id, draft, RevisionKind.REJECTED)
            message += f" Your label is kept as revision {rejected.id}, which can be restored."
        return ConflictError(message, latest)

    def _insert(self, scan_id: int, draft: LabelDraft, kind: RevisionKind) -> LabelRevision:
        mask = draft.mask
        if mask is not None and draft.kind != RevisionKind.RESTORED:
            mask = self._add_unserved_classes(scan_id, mask)
        last_annotation_id = draft.last_annotation_id
        if last_annotation_id is None:
            last_annotation_id = self._stores.annotations.get_last_id(scan_id)
        return self._stores.labels.add_revision(
            scan_id,
            kind,
            mask,
            annotator_id=draft.annotator_id,
            version_id=draft.version_id,
            last_annotation_id=last_annotation_id,
            reviewed_values=draft.reviewed_values or self._list_reviewed_values(scan_id),
        )

    def _list_reviewed_values(self, scan_id: int) -> frozenset[int]:
        label = self._stores.labels.find_label(scan_id)
        inherited_values = self._stores.labels.get_reviewed_values(label.id) if label else frozenset()
        return self._stores.class_map.served_values | inherited_values

    def _add_unserved_classes(self, scan_id: int, mask: Mask) -> Mask:
        """The author could not see the label's other classes, so they stay where `mask` is background."""
        label = self._stores.labels.find_label(scan_id)
        if label is None or self._stores.class_map.to_served == self._stores.class_map.to_model:
            return mask
        served_mask = self._stores.labels.load_mask(label.id, mask.shape)
        full_mask = self._stores.labels.load_mask(label.id, mask.shape, all_classes=True)
        return np.where((mask == 0) & (served_mask == 0), full_mask, mask)

    def _get_revision_with_mask(self, revision_id: int) -> LabelRevision:
        check_row_id("revision_id", revision_id)
        revision = self._stores.labels.find_revision(revision_id)
        if revision is None:
            raise NotFoundError(f"There is no label revision with revision_id={revision_id}.")
        if not revision.has_mask:
            raise InputError(f"revision_id={revision_id} is a withdrawal, which has no mask.")
        return revision

    def _load_revision(self, revision_id: int) -> tuple[Mask, Scan]:
        revision = self._get_revision_with_mask(revision_id)
        if self._stores.scans.load_grid(revision.scan_id) is None:
            # Format 1 did not record grids. Registering the scan does.
            self._scans.get_scan_id(self._scans.load(revision.case_id))
        grid = self._stores.scans.load_grid(revision.scan_id)
        if grid is None:
            raise InputError(f"revision_id={revision_id} labels a replaced scan whose grid was never recorded.")
        return self._stores.labels.load_mask(revision_id, grid.shape, all_classes=True), grid


def _is_outdated(draft: LabelDraft, latest: LabelRevision | None, view: LabelView | None) -> bool:
    if draft.base_revision_id is not None:
        return draft.base_revision_id != (latest.id if latest else 0)
    if view is None or latest is None or not latest.has_mask or view.scan_id != latest.scan_id:
        return False
    return latest.id > view.revision_id


def _describe_change(revision: LabelRevision | None) -> str:
    if revision is None:
        return "has no such label revision"
    author = repr(revision.annotator_id) if revision.annotator_id else "an unnamed annotator"
    change = (
        "label file was changed" if revision.kind == RevisionKind.IMPORTED else f"label was {revision.kind} by {author}"
    )
    return f"has changed: its {change} at {revision.created_at} (revision {revision.id})"
