"""Creating a store, and upgrading one of an earlier format."""

import sqlite3
import zlib
from pathlib import Path

FORMAT = 3
# Format 1 does not record the model's configuration. The first engine to open the store claims these rows.
UNKNOWN_CONFIGURATION = ""

# The default method computes another mask from the same case state than it did in earlier formats. Each case therefore
# keeps the mask that its annotator last saw, until its next answer.
_PIN_ROUND_MASKS = """
    INSERT OR IGNORE INTO pinned_masks
    SELECT lineage, scan, version, through, mask FROM lessons JOIN lineages ON lineages.id = lineage
    WHERE is_current AND learner = 'odes';
"""

_FORMAT_1_TABLES = ("model", "scans", "answers", "versions", "lessons", "states", "served", "policies", "shifts")
_COPY_FORMAT_1 = f"""
    INSERT INTO model (name, fingerprint, folder, studies) SELECT * FROM old_model;

    INSERT INTO scans (id, name, fingerprint) SELECT id, name, fingerprint FROM old_scans;
    UPDATE scans SET signature = 'unknown' WHERE id IN (SELECT max(id) FROM scans GROUP BY name);

    INSERT INTO answers (id, scan, expert, given, undone, ends_round, absent, points, labels)
    SELECT id, scan, expert, given, undone, ends_round, absent, points, labels FROM old_answers;

    INSERT INTO label_revisions (scan, kind, annotator, last_answer, mask)
    SELECT id, 'approved', '', final_through, final FROM old_scans WHERE final NOTNULL ORDER BY id;
    INSERT INTO label_files (name, scan, revision)
    SELECT name, scan, max(label_revisions.id) FROM label_revisions JOIN scans ON scans.id = scan GROUP BY name;

    INSERT INTO lineages (learner, configuration) SELECT DISTINCT learner, '{UNKNOWN_CONFIGURATION}' FROM old_versions;
    INSERT INTO versions (id, lineage, made, cause, scan, before, unconsolidated)
    SELECT old_versions.id, lineages.id, made, cause, scan, before, unconsolidated
    FROM old_versions JOIN lineages USING (learner);
    INSERT INTO lessons (version, lineage, scan, through, is_current, mask)
    SELECT version, lineages.id, scan, through, 1, mask FROM old_lessons JOIN lineages USING (learner);
    INSERT INTO states SELECT version, kind, crc32(tensors), tensors FROM old_states;

    INSERT INTO served (id, scan, method, version, digest, at, mask_digest, last_answer, questions, mask)
    SELECT id, scan, method, version, digest, at, digest,
        (SELECT coalesce(max(id), 0) FROM answers WHERE answers.scan = old_served.scan AND given <= at), questions, mask
    FROM old_served;

    INSERT INTO policies
    SELECT '{UNKNOWN_CONFIGURATION}', method, fingerprint, crc32(tensors), tensors FROM old_policies;
    INSERT INTO shifts
    SELECT name, '{UNKNOWN_CONFIGURATION}', stamp, score, slices FROM old_shifts WHERE score NOTNULL;
    {_PIN_ROUND_MASKS}
"""

# Format 2 records only the classes that were last served, which stand for those of all its rows. A store that came from
# format 1 and was not opened since has no classes yet.
_LAST_SERVED_CLASSES = """(
    SELECT nullif(json_group_array(classes.value), '[]') FROM classes, model
    WHERE selected_classes = 'null' OR classes.name IN (SELECT value FROM json_each(selected_classes)))"""
_ALTER_FORMAT_2 = f"""
    ALTER TABLE model ADD COLUMN added_classes TEXT NOT NULL DEFAULT '[]';
    ALTER TABLE answers ADD COLUMN reviewed_classes TEXT;
    ALTER TABLE label_revisions ADD COLUMN reviewed_classes TEXT;
    UPDATE answers SET reviewed_classes = {_LAST_SERVED_CLASSES};
    UPDATE label_revisions SET reviewed_classes = {_LAST_SERVED_CLASSES} WHERE kind != 'imported';
    {_PIN_ROUND_MASKS}
"""


def create_schema(connection: sqlite3.Connection) -> None:
    """Create the tables in the empty database of `connection`."""
    # Large pages suit weights.
    connection.executescript(f"PRAGMA page_size = 32768; BEGIN; {_read_schema()} PRAGMA user_version = {FORMAT}; END;")


def migrate_format_1(connection: sqlite3.Connection) -> None:
    """Upgrade the database of `connection` in one transaction, so that an interruption leaves format 1 intact."""
    connection.create_function("crc32", 1, zlib.crc32)
    rename_tables = "".join(f"ALTER TABLE {table} RENAME TO old_{table};" for table in _FORMAT_1_TABLES)
    with connection:
        connection.executescript(
            f"BEGIN IMMEDIATE; DROP INDEX answers_by_scan; {rename_tables} {_read_schema()} {_COPY_FORMAT_1}"
        )
        _derive_training_sets(connection)
        for table in _FORMAT_1_TABLES:
            connection.execute(f"DROP TABLE old_{table}")
        connection.execute(f"PRAGMA user_version = {FORMAT}")


def migrate_format_2(connection: sqlite3.Connection) -> None:
    """Upgrade the database of `connection` in one transaction, so that an interruption leaves format 2 intact."""
    with connection:
        connection.executescript(f"BEGIN IMMEDIATE; {_ALTER_FORMAT_2} PRAGMA user_version = {FORMAT};")


def _read_schema() -> str:
    return Path(__file__).with_name("schema.sql").read_text(encoding="utf-8")


def _derive_training_sets(connection: sqlite3.Connection) -> None:
    """Replay the version history. Format 1 keeps only a scan's last round, so earlier versions cannot include it."""
    restorable_ids = {row[0] for row in connection.execute("SELECT version FROM states WHERE kind = 'carried'")}
    round_ids = {row[0] for row in connection.execute("SELECT version FROM lessons")}
    training_sets: dict[int, frozenset[int]] = {0: frozenset()}
    previous_ids: dict[int, int] = {}
    history = connection.execute("SELECT id, lineage, cause FROM versions ORDER BY id").fetchall()
    for version_id, lineage_id, cause in history:
        if cause in ("rebuild", "forget"):
            parent_id = 0
        elif cause.startswith("rollback to "):
            parent_id = int(cause.removeprefix("rollback to "))
        else:
            parent_id = previous_ids.get(lineage_id, 0)
        training_sets[version_id] = training_sets[parent_id] | ({version_id} & round_ids)
        previous_ids[lineage_id] = version_id
    rows = [(version_id, round_id) for version_id in restorable_ids for round_id in training_sets[version_id]]
    connection.executemany("INSERT INTO training_sets VALUES (?, ?)", rows)
