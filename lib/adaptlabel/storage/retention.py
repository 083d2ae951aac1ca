"""Which stored tensors are kept: those of the newest versions and cases, as far as they fit a size limit."""

import itertools
from dataclasses import dataclass

from adaptlabel.storage.database import Database

# The stored values of `states.kind`.
SHARED_STATE = "carried"
CASE_STATE = "own"

# A version id and a kind.
_StateKey = tuple[int, str]

_NEWEST_VERSIONS = "SELECT id FROM versions WHERE lineage = ? ORDER BY id DESC LIMIT ?"
_NEWEST_BASES = "SELECT DISTINCT before FROM versions WHERE lineage = ? ORDER BY before DESC LIMIT ?"
_NEWEST_ROUNDS = "SELECT version FROM lessons WHERE lineage = ? AND is_current ORDER BY version DESC LIMIT ?"
_CURRENT_VERSIONS = "SELECT id, before FROM versions WHERE id IN (SELECT max(id) FROM versions GROUP BY lineage)"


@dataclass(frozen=True)
class RetentionPolicy:
    """Whose tensors are kept.

    Attributes:
        version_count: The newest versions.
        case_count: The newest cases: their own state, and the version from which the work on each began.
        max_bytes: The total size of all lineages' tensors, beyond which the oldest of those are dropped too. The file
            also needs room for the next state, so the default keeps it under 1 GB with 31 million weights.
    """

    version_count: int = 8
    case_count: int = 16
    max_bytes: int = 780_000_000


def prune_states(database: Database, lineage_id: int, policy: RetentionPolicy) -> None:
    """Delete the states in `database` that `policy` does not keep. Those of `lineage_id` take precedence.

    Whatever their size, these stay: each lineage's current version, the version that an undo would return it to, and
    the newest case state of `lineage_id`.
    """
    rows = database.execute("SELECT version, kind, length(tensors) FROM states")
    sizes = {(version_id, kind): size for version_id, kind, size in rows}
    retained_keys = {(version_id, SHARED_STATE) for row in database.execute(_CURRENT_VERSIONS) for version_id in row}
    retained_keys.update(_select_keys(database, _NEWEST_ROUNDS, lineage_id, 1, CASE_STATE))
    free_bytes = policy.max_bytes - sum(sizes.get(key, 0) for key in retained_keys)

    for (candidate_lineage_id,) in database.execute("SELECT id FROM lineages ORDER BY id != ?, id DESC", lineage_id):
        for key in _list_candidates(database, candidate_lineage_id, policy):
            if key in sizes and key not in retained_keys and sizes[key] <= free_bytes:
                retained_keys.add(key)
                free_bytes -= sizes[key]
    for version_id, kind in sizes.keys() - retained_keys:
        database.execute("DELETE FROM states WHERE version = ? AND kind = ?", version_id, kind)


def _list_candidates(database: Database, lineage_id: int, policy: RetentionPolicy) -> list[_StateKey]:
    """Return the states within the counts of `policy`: the newest version, base and case state, then the second."""
    versions = _select_keys(database, _NEWEST_VERSIONS, lineage_id, policy.version_count, SHARED_STATE)
    bases = _select_keys(database, _NEWEST_BASES, lineage_id, policy.case_count, SHARED_STATE)
    case_states = _select_keys(database, _NEWEST_ROUNDS, lineage_id, policy.case_count, CASE_STATE)
    return [key for keys in itertools.zip_longest(versions, bases, case_states) for key in keys if key]


def _select_keys(database: Database, query: str, lineage_id: int, max_count: int, kind: str) -> list[_StateKey]:
    return [(version_id, kind) for (version_id,) in database.execute(query, lineage_id, max_count)]
