"""The scans that the store refers to. It holds their identity and grid, and no voxels."""

import json
from dataclasses import dataclass

import numpy as np

from adaptlabel.data.scan import Scan
from adaptlabel.storage.database import Database


@dataclass(frozen=True)
class ScanRecord:
    """A scan's row id, its case id, and the hash of its content."""

    scan_id: int
    case_id: str
    fingerprint: str


@dataclass(frozen=True)
class CaseRecord:
    """What the store knows of the scan that a case id last referred to.

    Attributes:
        scan_id: The scan's row id.
        file_signature: The signature of its file when it was last read.
        annotation_count: The number of its annotations that are not undone.
        last_annotation_id: The newest of those, or 0.
    """

    scan_id: int
    file_signature: str
    annotation_count: int
    last_annotation_id: int


class ScanStore:
    """The table `scans`."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def register(self, case_id: str, scan: Scan) -> int:
        """Return the row id of `scan` under `case_id`, adding the row if it is new."""
        query = "SELECT id FROM scans WHERE name = ? AND fingerprint = ? AND grid NOTNULL"
        scan_id = self._database.fetch_value(query, case_id, scan.fingerprint)
        if scan_id is not None:
            return scan_id
        grid = json.dumps({"shape": scan.shape, "affine": scan.affine.tolist()})
        query = """
            INSERT INTO scans (name, fingerprint, grid) VALUES (?, ?, ?)
            ON CONFLICT DO UPDATE SET grid = excluded.grid RETURNING id"""
        return self._database.fetch_value(query, case_id, scan.fingerprint, grid)

    def mark_current(self, case_id: str, scan_id: int, file_signature: str) -> None:
        """Record that `case_id` refers to `scan_id`, whose file has `file_signature`."""
        if self._database.fetch_value("SELECT signature FROM scans WHERE id = ?", scan_id) != file_signature:
            query = "UPDATE scans SET signature = CASE id WHEN ? THEN ? END WHERE name = ?"
            self._database.execute(query, scan_id, file_signature, case_id)

    def rename(self, old_case_id: str, new_case_id: str, fingerprint: str) -> None:
        """Move the scan with `fingerprint` from `old_case_id` to `new_case_id`, unless it is already there."""
        query = "UPDATE OR IGNORE scans SET name = ? WHERE name = ? AND fingerprint = ?"
        self._database.execute(query, new_case_id, old_case_id, fingerprint)

    def load_grid(self, scan_id: int) -> Scan | None:
        """Return a blank scan on the grid of `scan_id`, or None if it has not been read since format 1."""
        raw_grid = self._database.fetch_value("SELECT grid FROM scans WHERE id = ?", scan_id)
        if raw_grid is None:
            return None
        grid = json.loads(raw_grid)
        return Scan(np.broadcast_to(np.uint8(0), grid["shape"]), np.array(grid["affine"]))

    def list_cases(self, case_id: str | None = None) -> dict[str, CaseRecord]:
        """Return, by case id, the cases that have annotations, labels or a label file. `case_id` selects one."""
        query = """
            SELECT name, id, signature,
                (SELECT count(*) FROM answers WHERE scan = scans.id AND undone = 0),
                (SELECT coalesce(max(id), 0) FROM answers WHERE scan = scans.id AND undone = 0)
            FROM scans WHERE signature NOTNULL AND (?1 ISNULL OR name = ?1) AND EXISTS (
                SELECT 1 FROM scans AS namesake WHERE namesake.name = scans.name AND (
                    EXISTS (SELECT 1 FROM answers WHERE scan = namesake.id)
                    OR EXISTS (SELECT 1 FROM label_revisions WHERE scan = namesake.id)
                    OR EXISTS (SELECT 1 FROM label_files WHERE scan = namesake.id)))"""
        return {name: CaseRecord(*fields) for name, *fields in self._database.execute(query, case_id)}

    def list_change_signatures(self) -> dict[str, str]:
        """Return, by case id, a string that changes with the case's annotations and labels, if it has any."""
        query = """
            SELECT name, group_concat(event) FROM (
                SELECT scan, 'a' || id AS event FROM answers WHERE undone = 0
                UNION ALL SELECT scan, 'r' || id FROM label_revisions WHERE kind != 'rejected'
                ORDER BY event
            ) JOIN scans ON scans.id = scan GROUP BY name"""
        return dict(self._database.execute(query))
