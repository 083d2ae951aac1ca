"""Deleting a case or an annotator on request. Call these inside a transaction."""

from adaptlabel.storage.database import Database
from adaptlabel.utils.errors import NotFoundError
from adaptlabel.utils.formatting import format_list

_TABLES_BY_SCAN = (
    "label_revisions",
    "label_files",
    "label_views",
    "archive_queue",
    "served",
    "lessons",
    "pinned_masks",
)


def erase_case(database: Database, case_id: str) -> int:
    """Delete all that `database` holds on `case_id`. Return the number of annotations deleted.

    Raises:
        NotFoundError: If `case_id` is unknown.
    """
    scan_ids = "SELECT id FROM scans WHERE name = ?"
    if not database.execute(scan_ids, case_id):
        raise NotFoundError(f"The store knows no case {case_id!r}.")
    database.execute("PRAGMA secure_delete = ON")
    deleted_rows = database.execute(f"DELETE FROM answers WHERE scan IN ({scan_ids}) RETURNING id", case_id)
    for table in _TABLES_BY_SCAN:
        database.execute(f"DELETE FROM {table} WHERE scan IN ({scan_ids})", case_id)
    database.execute(f"UPDATE versions SET annotator = '' WHERE scan IN ({scan_ids})", case_id)
    database.execute(
        "DELETE FROM policies WHERE fingerprint IN (SELECT fingerprint FROM scans WHERE name = ?)", case_id
    )
    database.execute("DELETE FROM shifts WHERE name = ?", case_id)
    database.execute("DELETE FROM scans WHERE name = ?", case_id)
    return len(deleted_rows)


def erase_annotator(database: Database, annotator_id: str) -> int:
    """Delete the annotations and labels of `annotator_id` in `database`. Others' labels stay.

    Returns:
        The number of annotations deleted.

    Raises:
        NotFoundError: If `annotator_id` has neither.
    """
    query = "SELECT expert FROM answers UNION SELECT annotator FROM label_revisions WHERE annotator != ''"
    known_ids = [row[0] for row in database.execute(query)]
    if annotator_id not in known_ids:
        choices = format_list(repr(known_id) for known_id in known_ids)
        raise NotFoundError(f"The store has no annotation by {annotator_id!r}. It has annotations by: {choices}.")
    database.execute("PRAGMA secure_delete = ON")

    scan_ids = "SELECT scan FROM answers WHERE expert = ?1 UNION SELECT scan FROM label_revisions WHERE annotator = ?1"
    database.execute(f"UPDATE served SET mask = NULL, questions = NULL WHERE scan IN ({scan_ids})", annotator_id)
    for table in ("lessons", "pinned_masks"):
        database.execute(f"DELETE FROM {table} WHERE scan IN ({scan_ids})", annotator_id)
    deleted_rows = database.execute("DELETE FROM answers WHERE expert = ? RETURNING id", annotator_id)
    database.execute("DELETE FROM label_views WHERE annotator = ?", annotator_id)
    database.execute("UPDATE versions SET annotator = '' WHERE annotator = ?", annotator_id)
    # A label without an author may be anybody's.
    if annotator_id:
        _erase_labels(database, annotator_id)
    return len(deleted_rows)


def erase_weights(database: Database, rebuilt_lineage_id: int) -> None:
    """Delete all weights in `database`, since any may have learned from erased annotations.

    Lineages other than `rebuilt_lineage_id` learn the remaining annotations again when they are next used.
    """
    database.execute("DELETE FROM states")
    database.execute("DELETE FROM training_sets")
    database.execute("DELETE FROM lessons WHERE NOT is_current OR lineage != ?", rebuilt_lineage_id)
    database.execute("""
        INSERT INTO versions (lineage, cause, scan, before, unconsolidated)
        SELECT DISTINCT lineage, 'forget', 0, 0, 0 FROM versions""")


def compact(database: Database) -> None:
    """Rewrite the file of `database` without its free pages. Call it outside a transaction."""
    database.execute("VACUUM")


def _erase_labels(database: Database, annotator_id: str) -> None:
    # A withdrawal stays, or it would put the label before it back in force.
    database.execute("UPDATE label_revisions SET annotator = '' WHERE annotator = ? AND mask ISNULL", annotator_id)
    revision_ids = "SELECT id FROM label_revisions WHERE annotator = ?"
    database.execute(f"DELETE FROM archive_queue WHERE revision IN ({revision_ids})", annotator_id)
    # The label file is left alone, and now counts as one that was found.
    query = f"""
        UPDATE label_files SET revision = 0, signature = '', digest = '', is_generated = 0
        WHERE revision IN ({revision_ids})"""
    database.execute(query, annotator_id)
    database.execute("DELETE FROM label_revisions WHERE annotator = ?", annotator_id)
