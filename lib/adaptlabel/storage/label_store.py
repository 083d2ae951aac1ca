"""Label revisions, which are immutable, and what is known of the label files that mirror them."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from adaptlabel.data.scan import Mask
from adaptlabel.storage.class_map import ClassMap
from adaptlabel.storage.database import Database
from adaptlabel.storage.serialization import pack_mask, unpack_mask


class RevisionKind(StrEnum):
    """How a revision came about. A rejected one lost a conflict: it is kept, and is never in force."""

    APPROVED = "approved"
    SUBMITTED = "submitted"
    IMPORTED = "imported"
    RESTORED = "restored"
    WITHDRAWN = "withdrawn"
    REJECTED = "rejected"


@dataclass(frozen=True)
class LabelRevision:
    """One entry in the history of a scan's label.

    Attributes:
        id: Unique in the store, and increasing.
        case_id: The case.
        kind: How it came about.
        annotator_id: Its author. It is empty for a change to the label file, and for a label of state format 1.
        created_at: The UTC time in ISO 8601.
        version_id: The model version whose prediction it builds on, if any.
        scan_fingerprint: The content hash of the scan that it labels.
        last_annotation_id: The newest annotation that it includes or supersedes.
        scan_id: The store's row id of the scan.
    """

    id: int
    case_id: str
    kind: RevisionKind
    annotator_id: str
    created_at: str
    version_id: int | None
    scan_fingerprint: str
    last_annotation_id: int
    scan_id: int

    @property
    def has_mask(self) -> bool:
        """Whether it is a label, as opposed to a withdrawal."""
        return self.kind != RevisionKind.WITHDRAWN


@dataclass(frozen=True)
class LabelFileRecord:
    """A case's label file as it was last seen.

    Attributes:
        scan_id: The scan that it belongs to.
        revision_id: The revision that it holds, or 0.
        signature: Its name, size and times.
        digest: The SHA-256 of its bytes. It is empty if the file has not been read since format 1.
        label_values: The model's labels at that time.
        is_generated: Whether this store wrote it.
        error_message: Why it could not be imported.
    """

    scan_id: int
    revision_id: int
    signature: str
    digest: str
    label_values: Mapping[str, int]
    is_generated: bool = False
    error_message: str = ""


@dataclass(frozen=True)
class LabelView:
    """The scan that an annotator last opened under a case id, and its newest revision that they received, or 0."""

    scan_id: int
    revision_id: int


class LabelStore:
    """The tables `label_revisions`, `label_files` and `label_views`. Masks go in and out with the model's values."""

    def __init__(self, database: Database, class_map: ClassMap) -> None:
        self._database = database
        self._class_map = class_map

    def add_revision(
        self,
        scan_id: int,
        kind: RevisionKind,
        mask: Mask | None,
        *,
        annotator_id: str = "",
        version_id: int | None = None,
        last_annotation_id: int = 0,
        reviewed_values: Collection[int] = (),
    ) -> LabelRevision:
        """Append `mask` to the history of `scan_id`.

        `reviewed_values` are the classes that it covers, also where it has no voxel of them. `LabelRevision` describes
        the other parameters.
        """
        blob = None if mask is None else pack_mask(mask, self._class_map.to_stored)
        query = """
            INSERT INTO label_revisions (scan, kind, annotator, version, last_answer, mask, reviewed_classes)
            VALUES (?, ?, ?, ?, ?, ?, ?) RETURNING id"""
        reviewed_classes = self._class_map.encode_classes(reviewed_values)
        parameters = scan_id, kind.value, annotator_id, version_id, last_annotation_id, blob, reviewed_classes
        revision_id = self._database.fetch_value(query, *parameters)
        return _select_revisions(self._database, "label_revisions.id = ?", revision_id)[0]

    def find_revision(self, revision_id: int) -> LabelRevision | None:
        """Return the revision with `revision_id`, if there is one."""
        return next(iter(_select_revisions(self._database, "label_revisions.id = ?", revision_id)), None)

    def find_latest(self, scan_id: int) -> LabelRevision | None:
        """Return the revision in force on `scan_id`, which may be a withdrawal."""
        condition = "label_revisions.id = (SELECT max(id) FROM label_revisions WHERE scan = ? AND kind != 'rejected')"
        return next(iter(_select_revisions(self._database, condition, scan_id)), None)

    def find_label(self, scan_id: int) -> LabelRevision | None:
        """Return the label of `scan_id`, or None if it has none or it was withdrawn."""
        revision = self.find_latest(scan_id)
        return revision if revision and revision.has_mask else None

    def list_revisions(self, case_id: str) -> list[LabelRevision]:
        """Return the revisions of all scans that had `case_id`, oldest first."""
        return list_label_revisions(self._database, case_id)

    def load_mask(self, revision_id: int, shape: tuple[int, ...], *, all_classes: bool = False) -> Mask:
        """Return the read-only mask of `revision_id`, of `shape`, with the served classes or with `all_classes`."""
        translation = self._class_map.to_model if all_classes else self._class_map.to_served
        blob = self._database.fetch_value("SELECT mask FROM label_revisions WHERE id = ?", revision_id)
        return unpack_mask(blob, shape, f"label revision {revision_id}", translation)

    def get_reviewed_values(self, revision_id: int) -> frozenset[int]:
        """Return the `reviewed_values` with which `revision_id` was added."""
        query = "SELECT reviewed_classes FROM label_revisions WHERE id = ?"
        return self._class_map.decode_classes(self._database.fetch_value(query, revision_id))

    def list_unreviewed_names(self, revision_id: int) -> list[str]:
        """Return the served classes that `revision_id`, which has a mask, says nothing about."""
        values = self._class_map.served_values - self.get_reviewed_values(revision_id)
        if values:
            values -= frozenset(np.unique(self.load_mask(revision_id, (-1,))).tolist())
        return [name for name, value in self._class_map.labels.items() if value in values]

    def list_file_records(self, case_id: str | None = None) -> dict[str, LabelFileRecord]:
        """Return the label files by case id. `case_id` selects one."""
        query = """
            SELECT name, scan, revision, signature, digest, label_values, is_generated, error
            FROM label_files WHERE ?1 ISNULL OR name = ?1"""
        return {
            name: LabelFileRecord(scan_id, revision_id, signature, digest, json.loads(values), bool(generated), error)
            for name, scan_id, revision_id, signature, digest, values, generated, error in self._database.execute(
                query, case_id
            )
        }

    def save_file_record(self, case_id: str, record: LabelFileRecord) -> None:
        """Store `record` as the state of the label file of `case_id`."""
        self._database.execute(
            "REPLACE INTO label_files VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            case_id,
            record.scan_id,
            record.revision_id,
            record.signature,
            record.digest,
            json.dumps(dict(record.label_values)),
            record.is_generated,
            record.error_message,
        )

    def delete_file_record(self, case_id: str) -> None:
        """Record that `case_id` has no label file."""
        self._database.execute("DELETE FROM label_files WHERE name = ?", case_id)

    def find_view(self, case_id: str, annotator_id: str) -> LabelView | None:
        """Return what `annotator_id` last received of `case_id`, or None if they received no mask."""
        query = "SELECT scan, revision FROM label_views WHERE name = ? AND annotator = ?"
        rows = self._database.execute(query, case_id, annotator_id)
        return LabelView(*rows[0]) if rows else None

    def record_view(self, scan_id: int, annotator_id: str, revision_id: int) -> None:
        """Record that `annotator_id` received `revision_id` of `scan_id`, or with 0 a mask that is no label."""
        query = """
            INSERT INTO label_views VALUES ((SELECT name FROM scans WHERE id = ?1), ?2, ?1, ?3)
            ON CONFLICT DO UPDATE SET scan = ?1, revision = ?3 WHERE scan != ?1 OR revision < ?3"""
        self._database.execute(query, scan_id, annotator_id, revision_id)


def list_label_revisions(database: Database, case_id: str | None) -> list[LabelRevision]:
    """Return the revisions in `database` of `case_id`, or with None of all cases, oldest first."""
    return _select_revisions(database, "?1 ISNULL OR name = ?1", case_id)


def _select_revisions(database: Database, condition: str, parameter: object) -> list[LabelRevision]:
    query = f"""
        SELECT label_revisions.id, name, kind, annotator, created_at, version, fingerprint, last_answer, scan
        FROM label_revisions JOIN scans ON scans.id = scan WHERE {condition} ORDER BY label_revisions.id"""
    return [
        LabelRevision(revision_id, case_id, RevisionKind(kind), *fields)
        for revision_id, case_id, kind, *fields in database.execute(query, parameter)
    ]
