"""What one method has learned with one model configuration: versions, training rounds and training sets."""

import json
import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from adaptlabel.data.scan import Mask
from adaptlabel.methods.base import AdaptationResult, TensorDict
from adaptlabel.storage.database import Database
from adaptlabel.storage.retention import CASE_STATE, SHARED_STATE, RetentionPolicy, prune_states
from adaptlabel.storage.scan_store import ScanRecord
from adaptlabel.storage.serialization import pack_mask, pack_state, unpack_mask, unpack_verified_state
from adaptlabel.utils.errors import NotFoundError
from adaptlabel.utils.formatting import format_list

_PRUNE_TRAINING_SETS = f"""
    DELETE FROM training_sets WHERE version NOT IN (SELECT version FROM states WHERE kind = '{SHARED_STATE}')
        OR lesson NOT IN (SELECT version FROM lessons)"""
_PRUNE_ROUNDS = "DELETE FROM lessons WHERE NOT is_current AND version NOT IN (SELECT lesson FROM training_sets)"


@dataclass(frozen=True)
class ModelVersion:
    """The shared state at one time. Version 0 is the source model.

    Attributes:
        id: Unique in the store, and increasing.
        scan_id: The scan that was being annotated, or 0.
        base_version_id: The version from which the work on that scan began.
        unconsolidated_count: Cases that replay has yet to include.
        shared_state: The method's tensors.
    """

    id: int = 0
    scan_id: int = 0
    base_version_id: int = 0
    unconsolidated_count: int = 0
    shared_state: TensorDict = field(default_factory=dict)


@dataclass(frozen=True)
class TrainingRound:
    """Version `version_id` learned the annotations of `scan` up to `last_annotation_id`."""

    scan: ScanRecord
    version_id: int
    last_annotation_id: int


@dataclass(frozen=True)
class PinnedMask:
    """The predicted mask under a scan's corrections, which `version_id` made from annotations up to the given id."""

    mask: Mask
    version_id: int
    last_annotation_id: int


@dataclass(frozen=True)
class VersionSummary:
    """One entry of the version history.

    `case_id` is the case that was being annotated. `annotator_id` and `method_status`, which is what the method
    reported, are empty unless a training round made the version.
    """

    id: int
    method_name: str
    created_at: str
    cause: str
    case_id: str
    annotator_id: str
    is_restorable: bool
    method_status: Mapping[str, Any]


class VersionStore:
    """The tables `versions`, `states`, `lessons`, `training_sets` and `pinned_masks`, for one lineage.

    Args:
        database: The store.
        method_name: The lineage's method.
        configuration: The fingerprint of the lineage's model configuration.
        device: Where loaded tensors go.

    Attributes:
        retention: Whose tensors are kept.
        lineage_id: The lineage's row id.
    """

    def __init__(self, database: Database, method_name: str, configuration: str, device: torch.device) -> None:
        self.retention = RetentionPolicy()
        self._database = database
        self._device = device
        self._method_name = method_name
        self._cached_version: ModelVersion | None = None
        database.rollback_callbacks.append(self._clear_cache)
        lineage_query = "SELECT id FROM lineages WHERE learner = ? AND configuration = ?"
        self.lineage_id = database.fetch_value(lineage_query, method_name, configuration)
        if self.lineage_id is None:
            insertion = "INSERT INTO lineages (learner, configuration) VALUES (?, ?) RETURNING id"
            self.lineage_id = database.fetch_value(insertion, method_name, configuration)

    def get_current_id(self) -> int:
        """Return the id of the version that serves."""
        return self._database.fetch_value("SELECT max(id) FROM versions WHERE lineage = ?", self.lineage_id) or 0

    def get_current(self) -> ModelVersion:
        """Return the version that serves."""
        with self._database.lock:
            current_id = self.get_current_id()
            if self._cached_version is None or self._cached_version.id != current_id:
                self._cached_version = self._load(current_id)
            return self._cached_version

    def get_base(self, scan_id: int) -> ModelVersion:
        """Return the version from which the present work on `scan_id` began."""
        with self._database.lock:
            current = self.get_current()
            return self._load(current.base_version_id) if current.scan_id == scan_id else current

    def has_other_configurations(self) -> bool:
        """Return whether the method has learned under another model configuration."""
        query = "SELECT 1 FROM versions JOIN lineages ON lineages.id = lineage WHERE learner = ? AND lineage != ?"
        return bool(self._database.execute(f"{query} LIMIT 1", self._method_name, self.lineage_id))

    def list_summaries(self, max_count: int | None) -> list[VersionSummary]:
        """Return the lineage's newest `max_count` versions, newest first."""
        return list_versions(self._database, max_count, lineage_id=self.lineage_id)

    def add_initial_state(self, shared_state: TensorDict) -> None:
        """Add a version with `shared_state`, which another store has learned."""
        self._add_version("import", ModelVersion(shared_state=shared_state), training_set_source_id=0)

    def add_round(
        self,
        scan_id: int,
        last_annotation_id: int,
        result: AdaptationResult,
        mask: Mask,
        *,
        base: ModelVersion,
        needs_consolidation: bool,
        method_status: Mapping[str, Any],
    ) -> int:
        """Add the version that a training round made, and return its id.

        Args:
            scan_id: The scan that was learned.
            last_annotation_id: The newest annotation that was learned.
            result: The method's new state.
            mask: The scan's predicted mask after the round.
            base: The version from which the work on the scan began.
            needs_consolidation: Whether the method has yet to replay the scan.
            method_status: What the method reports on its new state, as JSON.
        """
        unconsolidated_count = base.unconsolidated_count + needs_consolidation
        version = ModelVersion(0, scan_id, base.id, unconsolidated_count, result.shared_state)
        with self._database.transaction():
            version_id = self._add_version("answers", version, self.get_current_id())
            update = """
                UPDATE versions SET status = ?, annotator = coalesce((SELECT expert FROM answers WHERE id = ?), '')
                WHERE id = ?"""
            self._database.execute(update, json.dumps(method_status), last_annotation_id, version_id)
            # The case state then reuses the freed pages, and the file grows by one state less.
            prune_states(self._database, self.lineage_id, self.retention)
            self._add_state(version_id, CASE_STATE, result.case_state)
            self._retire_round(scan_id)
            insertion = "INSERT INTO lessons VALUES (?, ?, ?, ?, 1, ?)"
            self._database.execute(insertion, version_id, self.lineage_id, scan_id, last_annotation_id, pack_mask(mask))
            deletion = """
                DELETE FROM training_sets
                WHERE version = ? AND lesson IN (SELECT version FROM lessons WHERE lineage = ? AND scan = ?)"""
            self._database.execute(deletion, version_id, self.lineage_id, scan_id)
            self._database.execute("INSERT INTO training_sets VALUES (?1, ?1)", version_id)
            self._prune()
        return version_id

    def add_consolidated(self, version: ModelVersion) -> None:
        """Add `version`, which replay made, with the current training set."""
        with self._database.transaction():
            self._add_version("consolidation", version, self.get_current_id())
            self._prune()

    def roll_back(self, version_id: int) -> None:
        """Add a version with the state and the training set of `version_id`, so that a rollback can be reverted.

        Raises:
            NotFoundError: If `version_id` is unknown or its tensors were pruned.
        """
        query = "SELECT id FROM versions JOIN states ON id = version WHERE lineage = ? AND kind = ? ORDER BY id"
        with self._database.transaction():
            restorable_ids = [0, *(row[0] for row in self._database.execute(query, self.lineage_id, SHARED_STATE))]
            if version_id not in restorable_ids:
                choices = format_list(restorable_ids, max_items=40)
                raise NotFoundError(f"Version {version_id!r} is unknown or pruned. Choose from: {choices}.")
            version = ModelVersion(shared_state=self._load(version_id).shared_state)
            self._add_version(f"rollback to {version_id}", version, version_id)
            self._prune()

    def start_rebuild(self, scan_ids: Collection[int]) -> None:
        """Add a version with the source model's state, and mark `scan_ids` as not learned."""
        with self._database.transaction():
            self._add_version("rebuild", ModelVersion(), training_set_source_id=0)
            for scan_id in scan_ids:
                self._retire_round(scan_id)
                self.unpin_mask(scan_id)
            self._prune()

    def unlearn(self, scan_id: int, annotation_id: int, *, revert_shared_state: bool) -> None:
        """Drop the rounds and masks that any lineage derived from `annotation_id` of `scan_id`.

        With `revert_shared_state`, later cases also lose what the scan gave them, if no other was learned since.
        """
        with self._database.transaction():
            was_learned = annotation_id <= self.get_last_learned_id(scan_id)
            for table in ("lessons", "pinned_masks"):
                self._database.execute(f"DELETE FROM {table} WHERE scan = ? AND through >= ?", scan_id, annotation_id)
            if was_learned and revert_shared_state and self.get_current().scan_id == scan_id:
                base = self.get_base(scan_id)
                self._add_version("undo", replace(base, scan_id=0, base_version_id=0), base.id)
            self._prune()

    def find_round(self, scan_id: int) -> TrainingRound | None:
        """Return the current round of `scan_id`, if it was learned."""
        rounds = self._select_rounds("lineage = ? AND scan = ? AND is_current", self.lineage_id, scan_id)
        return rounds[0] if rounds else None

    def get_last_learned_id(self, scan_id: int) -> int:
        """Return the id of the newest annotation of `scan_id` that was learned, or 0."""
        training_round = self.find_round(scan_id)
        return training_round.last_annotation_id if training_round else 0

    def list_training_set(self, version_id: int) -> list[TrainingRound]:
        """Return the rounds that `version_id` replays, oldest first."""
        return self._select_rounds("version IN (SELECT lesson FROM training_sets WHERE version = ?)", version_id)

    def list_pending_scans(self) -> list[ScanRecord]:
        """Return the scans with annotations that are stored but not learned, by the age of their newest."""
        query = """
            SELECT id, name, fingerprint FROM scans
            JOIN (SELECT scan, max(id) AS last_id FROM answers WHERE undone = 0 GROUP BY scan) AS newest
                ON newest.scan = id
            LEFT JOIN lessons ON lessons.scan = id AND lineage = ? AND is_current
            WHERE last_id > coalesce(through, 0) ORDER BY last_id"""
        return [ScanRecord(*row) for row in self._database.execute(query, self.lineage_id)]

    def load_case_state(self, training_round: TrainingRound) -> TensorDict | None:
        """Return the case state that `training_round` made, or None if it was pruned."""
        return self._load_state(training_round.version_id, CASE_STATE)

    def load_round_mask(self, training_round: TrainingRound, shape: tuple[int, ...]) -> Mask | None:
        """Return the predicted mask of `shape` after `training_round`, or None if the round was dropped since."""
        version_id = training_round.version_id
        blob = self._database.fetch_value("SELECT mask FROM lessons WHERE version = ?", version_id)
        return None if blob is None else unpack_mask(blob, shape, f"the mask of version {version_id}")

    def pin_mask(self, scan_id: int, pinned_mask: PinnedMask) -> None:
        """Keep `pinned_mask` as the predicted mask of `scan_id`."""
        fields = pinned_mask.version_id, pinned_mask.last_annotation_id, pack_mask(pinned_mask.mask)
        self._database.execute("REPLACE INTO pinned_masks VALUES (?, ?, ?, ?, ?)", self.lineage_id, scan_id, *fields)

    def unpin_mask(self, scan_id: int) -> None:
        """Let the predicted mask of `scan_id` follow the model again."""
        self._database.execute("DELETE FROM pinned_masks WHERE lineage = ? AND scan = ?", self.lineage_id, scan_id)

    def find_pinned_mask(self, scan_id: int, shape: tuple[int, ...]) -> PinnedMask | None:
        """Return the pinned mask of `scan_id`, whose scan has `shape`, if it has one."""
        query = "SELECT mask, version, through FROM pinned_masks WHERE lineage = ? AND scan = ?"
        rows = self._database.execute(query, self.lineage_id, scan_id)
        if not rows:
            return None
        blob, version_id, last_annotation_id = rows[0]
        mask = unpack_mask(blob, shape, f"the pinned mask of scan {scan_id}")
        return PinnedMask(mask, version_id, last_annotation_id)

    def _add_version(self, cause: str, version: ModelVersion, training_set_source_id: int) -> int:
        insertion = """
            INSERT INTO versions (lineage, cause, scan, before, unconsolidated) VALUES (?, ?, ?, ?, ?) RETURNING id"""
        fields = version.scan_id, version.base_version_id, version.unconsolidated_count
        with self._database.transaction():
            version_id = self._database.fetch_value(insertion, self.lineage_id, cause, *fields)
            self._add_state(version_id, SHARED_STATE, version.shared_state)
            copy = "INSERT INTO training_sets SELECT ?, lesson FROM training_sets WHERE version = ?"
            self._database.execute(copy, version_id, training_set_source_id)
            self._cached_version = replace(version, id=version_id)
        return version_id

    def _add_state(self, version_id: int, kind: str, state: TensorDict) -> None:
        blob = pack_state(state)
        self._database.execute("INSERT INTO states VALUES (?, ?, ?, ?)", version_id, kind, zlib.crc32(blob), blob)

    def _retire_round(self, scan_id: int) -> None:
        query = "UPDATE lessons SET is_current = 0 WHERE lineage = ? AND scan = ? AND is_current"
        self._database.execute(query, self.lineage_id, scan_id)

    def _prune(self) -> None:
        prune_states(self._database, self.lineage_id, self.retention)
        self._database.execute(_PRUNE_TRAINING_SETS)
        self._database.execute(_PRUNE_ROUNDS)

    def _select_rounds(self, condition: str, *parameters: object) -> list[TrainingRound]:
        query = f"""
            SELECT scan, name, fingerprint, version, through
            FROM lessons JOIN scans ON scans.id = scan WHERE {condition} ORDER BY version"""
        return [
            TrainingRound(ScanRecord(scan_id, case_id, fingerprint), version_id, last_id)
            for scan_id, case_id, fingerprint, version_id, last_id in self._database.execute(query, *parameters)
        ]

    def _load(self, version_id: int) -> ModelVersion:
        rows = self._database.execute("SELECT scan, before, unconsolidated FROM versions WHERE id = ?", version_id)
        if not rows:
            return ModelVersion()
        scan_id, base_version_id, unconsolidated_count = rows[0]
        shared_state = self._load_state(version_id, SHARED_STATE) or {}
        return ModelVersion(version_id, scan_id, base_version_id, unconsolidated_count, shared_state)

    def _load_state(self, version_id: int, kind: str) -> TensorDict | None:
        query = "SELECT tensors, checksum FROM states WHERE version = ? AND kind = ?"
        rows = self._database.execute(query, version_id, kind)
        if not rows:
            return None
        blob, checksum = rows[0]
        return unpack_verified_state(blob, checksum, f"the weights of version {version_id}", self._device)

    def _clear_cache(self) -> None:
        self._cached_version = None


def list_versions(database: Database, max_count: int | None, *, lineage_id: int | None = None) -> list[VersionSummary]:
    """Return the newest `max_count` versions in `database`, newest first. `lineage_id` selects one lineage."""
    query = f"""
        SELECT versions.id, learner, made, cause, coalesce(name, ''), annotator,
            EXISTS (SELECT 1 FROM states WHERE version = versions.id AND kind = '{SHARED_STATE}'), status
        FROM versions JOIN lineages ON lineages.id = lineage LEFT JOIN scans ON scans.id = scan
        WHERE ?1 ISNULL OR lineage = ?1 ORDER BY versions.id DESC LIMIT coalesce(?2, -1)"""
    rows = database.execute(query, lineage_id, max_count)
    return [
        VersionSummary(
            version_id, method_name, created_at, cause, case_id, annotator_id, bool(has_state), json.loads(status)
        )
        for version_id, method_name, created_at, cause, case_id, annotator_id, has_state, status in rows
    ]
