"""Every annotation, with its author and time. An undone one is marked, and only `forget` deletes any."""

from dataclasses import dataclass

import numpy as np

from adaptlabel.data.annotations import Annotations
from adaptlabel.storage.class_map import ClassMap
from adaptlabel.storage.database import Database
from adaptlabel.storage.scan_store import ScanRecord
from adaptlabel.storage.serialization import pack_mask, pack_points, unpack_mask, unpack_points

MAX_ANNOTATION_ID = 1 << 62


@dataclass(frozen=True)
class AnnotationRecord:
    """One stored request.

    Attributes:
        annotations: The points and absent classes that the annotator gave.
        region: The further voxels that its corrections were extended to.
        is_correction: Whether it holds no answer, so that training on it must leave the case's mask unchanged.
        unreviewed_values: The served classes that its author was not served. Its background may lie in them, so pass
            it through `resolve_background` before use.
    """

    id: int
    annotator_id: str
    created_at: str
    is_undone: bool
    is_correction: bool
    annotations: Annotations
    region: Annotations
    unreviewed_values: frozenset[int]

    @property
    def voxels(self) -> Annotations:
        """All that the request sets in a mask."""
        return Annotations.concatenate([self.region, self.annotations])


@dataclass(frozen=True)
class RoundBoundary:
    """The last annotation of a training round, and whether that round is the scan's last."""

    scan: ScanRecord
    last_annotation_id: int
    is_last_round: bool


class AnnotationStore:
    """The table `answers`. Label values go in and come out as the model's."""

    def __init__(self, database: Database, class_map: ClassMap) -> None:
        self._database = database
        self._class_map = class_map

    def add(
        self,
        scan_id: int,
        annotations: Annotations,
        annotator_id: str,
        *,
        region: Annotations,
        is_correction: bool,
        unreviewed_values: frozenset[int] = frozenset(),
    ) -> int:
        """Store a request of `annotator_id` on `scan_id` and return its id. `AnnotationRecord` describes the rest."""
        absent = bytes(sorted(annotations.absent)).translate(self._class_map.to_stored)
        query = """
            INSERT INTO answers
                (scan, expert, is_correction, reviewed_classes, absent, points, labels, region_points, region_labels)
            VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?) RETURNING id"""
        reviewed_classes = self._class_map.encode_classes(self._class_map.served_values - unreviewed_values)
        blobs = (absent, *self._pack(annotations), *self._pack(region))
        return self._database.fetch_value(query, scan_id, annotator_id, is_correction, reviewed_classes, *blobs)

    def undo(self, scan_id: int, annotation_id: int) -> bool:
        """Mark `annotation_id` of `scan_id` as undone. Return False if it is unknown or already undone."""
        query = "UPDATE answers SET undone = 1 WHERE id = ? AND scan = ? AND undone = 0 RETURNING id"
        return bool(self._database.execute(query, annotation_id, scan_id))

    def convert_corrections_to_answers(self, scan_id: int) -> None:
        """Let training on the corrections of `scan_id` change its whole mask."""
        self._database.execute("UPDATE answers SET is_correction = 0 WHERE scan = ? AND is_correction", scan_id)

    def list_records(self, scan_id: int, *, include_undone: bool = False) -> list[AnnotationRecord]:
        """Return the requests on `scan_id`, oldest first, and with `include_undone` also the undone ones."""
        query = """
            SELECT id, expert, given, undone, is_correction, absent,
                points, labels, region_points, region_labels, reviewed_classes
            FROM answers WHERE scan = ? AND undone <= ? ORDER BY id"""
        records = []
        for row in self._database.execute(query, scan_id, include_undone):
            annotation_id, annotator_id, created_at, is_undone, is_correction, absent = row[:6]
            points, labels, region_points, region_labels, reviewed_classes = row[6:]
            annotations = self._unpack(annotation_id, points, labels, absent)
            region = self._unpack(annotation_id, region_points, region_labels) if region_points else Annotations()
            flags = bool(is_undone), bool(is_correction)
            unreviewed_values = self._class_map.served_values - self._class_map.decode_classes(reviewed_classes)
            records.append(
                AnnotationRecord(
                    annotation_id, annotator_id, created_at, *flags, annotations, region, unreviewed_values
                )
            )
        return records

    def get_last_id(self, scan_id: int, annotator_id: str | None = None) -> int:
        """Return the id of the newest annotation in effect on `scan_id`, or 0. `annotator_id` limits the authors."""
        query = "SELECT max(id) FROM answers WHERE scan = ?1 AND undone = 0 AND (?2 ISNULL OR expert = ?2)"
        return self._database.fetch_value(query, scan_id, annotator_id) or 0

    def count_answers(self, scan_id: int, *, after_id: int, last_id: int = MAX_ANNOTATION_ID) -> int:
        """Count the answers, as opposed to corrections, of `scan_id` with an id in (`after_id`, `last_id`]."""
        query = """
            SELECT count(*) FROM answers WHERE scan = ? AND undone = 0 AND NOT is_correction AND id > ? AND id <= ?"""
        return self._database.fetch_value(query, scan_id, after_id, last_id)

    def mark_round_end(self, annotation_id: int) -> None:
        """Record that training took place after `annotation_id`, so that a rebuild repeats the same rounds."""
        self._database.execute("UPDATE answers SET ends_round = 1 WHERE id = ? AND NOT ends_round", annotation_id)

    def list_round_boundaries(self) -> list[RoundBoundary]:
        """Return all training rounds in order. Annotations that were never learned form a scan's last round."""
        query = """
            SELECT scan, name, fingerprint, answers.id,
                answers.id = max(answers.id) OVER (PARTITION BY scan), ends_round
            FROM answers JOIN scans ON scans.id = scan WHERE NOT undone ORDER BY answers.id"""
        return [
            RoundBoundary(ScanRecord(scan_id, case_id, fingerprint), annotation_id, bool(is_last))
            for scan_id, case_id, fingerprint, annotation_id, is_last, ends_round in self._database.execute(query)
            if is_last or ends_round
        ]

    def _pack(self, annotations: Annotations) -> tuple[bytes, bytes]:
        return pack_points(annotations.points), pack_mask(annotations.labels, self._class_map.to_stored)

    def _unpack(self, annotation_id: int, points_blob: bytes, labels_blob: bytes, absent: bytes = b"") -> Annotations:
        subject = f"annotation {annotation_id}"
        points = unpack_points(points_blob, subject)
        stored_values = unpack_mask(labels_blob, (-1,), subject)
        model_values = np.frombuffer(self._class_map.to_model, np.uint8)[stored_values]
        served_values = np.frombuffer(self._class_map.to_served, np.uint8)[stored_values]
        absent_values = frozenset(absent.translate(self._class_map.to_served)) - {0}
        # A class that the model lacks may be one that it has under another name, so it does not count as background.
        is_known = (model_values > 0) | (stored_values == 0)
        return Annotations(points, served_values, absent_values)[is_known]


def merge_points(records: list[AnnotationRecord], last_id: int = MAX_ANNOTATION_ID) -> Annotations:
    """Return the points in effect, for training, given `records` up to the id `last_id`."""
    return Annotations.concatenate(record.annotations for record in records if record.id <= last_id).keep_latest()


def merge_voxels(records: list[AnnotationRecord], after_id: int = 0) -> Annotations:
    """Return the voxels to set in a mask, corrected regions included, given `records` after the id `after_id`."""
    return Annotations.concatenate(record.voxels for record in records if record.id > after_id).keep_latest()
