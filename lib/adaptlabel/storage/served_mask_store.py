"""The masks that went to clients: which version made each, and what a later approval or Submit refers to."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from adaptlabel.data.query_patch import QueryPatch
from adaptlabel.data.scan import Mask
from adaptlabel.storage.class_map import ClassMap
from adaptlabel.storage.database import Database
from adaptlabel.storage.serialization import compute_mask_digest, pack_mask, unpack_mask

MAX_RETAINED_MASKS = 2000
MAX_COMPARED_MASKS = 12
# The `method` of a row that holds the prediction under a served mask, and was not itself sent.
PREDICTION_METHOD = ""


@dataclass(frozen=True)
class ServedMask:
    """A mask that a client received.

    Attributes:
        mask: The mask without frames, shape (I, J, K).
        framed_patches: The query patches that were framed on it.
        version_id: The model version that made it.
        last_annotation_id: The newest annotation that it includes.
    """

    mask: Mask
    framed_patches: Sequence[QueryPatch] = ()
    version_id: int | None = None
    last_annotation_id: int = 0


@dataclass(frozen=True)
class ServedMaskRecord:
    """When a mask was first served, and which method and version made it."""

    case_id: str
    method_name: str
    version_id: int
    served_at: str


class ServedMaskStore:
    """The table `served`. Masks go in and out with the model's values."""

    def __init__(self, database: Database, class_map: ClassMap) -> None:
        self._database = database
        self._class_map = class_map

    def add(self, scan_id: int, method_name: str, served_mask: ServedMask, response_mask: Mask | None) -> str:
        """Record that `method_name` served `served_mask` for `scan_id`, and return the digest of its mask.

        `response_mask` is what was sent, if frames made that differ from the mask.
        """
        mask_digest = compute_mask_digest(served_mask.mask)
        response_digest = mask_digest if response_mask is None else compute_mask_digest(response_mask)
        key = scan_id, method_name, served_mask.version_id or 0, response_digest
        query = """
            SELECT 1 FROM served
            WHERE (scan, method, version, digest) = (?, ?, ?, ?) AND last_answer = ? AND mask NOTNULL"""
        if self._database.execute(query, *key, served_mask.last_annotation_id):
            return mask_digest

        self._insert(key, mask_digest, served_mask)
        return mask_digest

    def save_prediction(self, scan_id: int, prediction: ServedMask) -> None:
        """Keep the `prediction` of `scan_id`, without annotations applied, with the query patches handed out on it."""
        key = scan_id, PREDICTION_METHOD, prediction.version_id or 0, ""
        update = """
            UPDATE served SET questions = ?
            WHERE (scan, method, version, digest) = (?, ?, ?, ?) AND last_answer = ? AND mask NOTNULL RETURNING id"""
        patches = _pack_patches(prediction.framed_patches)
        if not self._database.execute(update, patches, *key, prediction.last_annotation_id):
            self._insert(key, "", prediction)

    def find_prediction(self, scan_id: int, shape: tuple[int, ...]) -> ServedMask | None:
        """Return the newest saved prediction of `scan_id`, of `shape`, that has learned no undone annotation."""
        query = """
            SELECT id, mask, questions, version, last_answer FROM served
            WHERE scan = ?1 AND method = ?2 AND mask NOTNULL
                AND NOT EXISTS (SELECT 1 FROM answers WHERE answers.scan = ?1 AND undone AND answers.id <= last_answer)
            ORDER BY id DESC LIMIT 1"""
        rows = self._database.execute(query, scan_id, PREDICTION_METHOD)
        return self._unpack(rows[0], shape) if rows else None

    def find_last_version_id(self, scan_id: int) -> int | None:
        """Return the model version of the newest mask that was served for `scan_id`, if any was."""
        query = "SELECT version FROM served WHERE scan = ? AND method != ? ORDER BY id DESC LIMIT 1"
        return self._database.fetch_value(query, scan_id, PREDICTION_METHOD)

    def list_recent(self, scan_id: int, shape: tuple[int, ...], mask_digest: str | None = None) -> list[ServedMask]:
        """Return the newest masks of `scan_id`, whose scan has `shape`, newest first. `mask_digest` selects one."""
        query = """
            SELECT id, mask, questions, version, last_answer FROM served
            WHERE scan = ?1 AND method != ?2 AND mask NOTNULL AND (?3 ISNULL OR mask_digest = ?3)
            ORDER BY id DESC LIMIT ?4"""
        max_count = MAX_COMPARED_MASKS if mask_digest is None else 1
        rows = self._database.execute(query, scan_id, PREDICTION_METHOD, mask_digest, max_count)
        return [self._unpack(row, shape) for row in rows]

    def _insert(self, key: tuple[int, str, int, str], mask_digest: str, served_mask: ServedMask) -> None:
        blob = pack_mask(served_mask.mask, self._class_map.to_stored)
        insertion = """
            REPLACE INTO served (scan, method, version, digest, mask_digest, last_answer, questions, mask)
            VALUES (?, ?, ?, ?, ?, ?, ?, ?) RETURNING id"""
        pruning = """
            UPDATE served INDEXED BY served_with_mask SET mask = NULL, questions = NULL
            WHERE id <= ? AND mask NOTNULL"""
        with self._database.transaction():
            fields = mask_digest, served_mask.last_annotation_id, _pack_patches(served_mask.framed_patches), blob
            row_id = self._database.fetch_value(insertion, *key, *fields)
            self._database.execute(pruning, row_id - MAX_RETAINED_MASKS)

    def _unpack(self, row: tuple, shape: tuple[int, ...]) -> ServedMask:
        row_id, blob, raw_patches, version_id, last_annotation_id = row
        mask = unpack_mask(blob, shape, f"served mask {row_id}", self._class_map.to_served)
        patches = [QueryPatch.from_json(fields) for fields in json.loads(raw_patches)]
        return ServedMask(mask, patches, version_id, last_annotation_id)


def _pack_patches(patches: Sequence[QueryPatch]) -> str:
    return json.dumps([patch.to_json() for patch in patches])


def trace_mask(database: Database, mask: Mask) -> list[ServedMaskRecord]:
    """Return each occasion in `database` on which exactly `mask` was served."""
    query = "SELECT name, method, version, at FROM served JOIN scans ON scans.id = scan WHERE digest = ?"
    return [ServedMaskRecord(*row) for row in database.execute(query, compute_mask_digest(mask))]
