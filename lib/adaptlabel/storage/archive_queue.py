"""The labels that an archive has yet to receive."""

from dataclasses import dataclass

from adaptlabel.storage.database import Database


@dataclass(frozen=True)
class ArchiveUpload:
    """A queued label.

    Attributes:
        case_id: The case.
        revision_id: The label revision to send.
        attempt_count: Failed attempts so far.
        error_message: The cause of the last failure.
        due_at: The Unix time of the next attempt, or None after a permanent error.
    """

    case_id: str
    revision_id: int
    attempt_count: int
    error_message: str
    due_at: float | None


class ArchiveQueue:
    """The table `archive_queue`. A scan has at most one entry, for its newest label."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, scan_id: int, revision_id: int) -> None:
        """Queue `revision_id`, in place of any earlier revision of `scan_id`."""
        self._database.execute("REPLACE INTO archive_queue (scan, revision) VALUES (?, ?)", scan_id, revision_id)

    def cancel(self, scan_id: int) -> None:
        """Remove the entry of `scan_id`."""
        self._database.execute("DELETE FROM archive_queue WHERE scan = ?", scan_id)

    def record_success(self, revision_id: int) -> None:
        """Remove the entry of `revision_id`."""
        self._database.execute("DELETE FROM archive_queue WHERE revision = ?", revision_id)

    def record_failure(self, revision_id: int, error_message: str, due_at: float | None) -> None:
        """Count a failed attempt on `revision_id`, with its `error_message` and the next attempt's `due_at`."""
        query = "UPDATE archive_queue SET attempt_count = attempt_count + 1, error = ?, due_at = ? WHERE revision = ?"
        self._database.execute(query, error_message, due_at, revision_id)

    def make_all_due(self) -> None:
        """Make every entry due now, also those with a permanent error."""
        self._database.execute("UPDATE archive_queue SET due_at = 0")

    def list_uploads(self) -> list[ArchiveUpload]:
        """Return the entries, oldest first."""
        query = """
            SELECT name, revision, attempt_count, error, due_at
            FROM archive_queue JOIN scans ON scans.id = scan ORDER BY revision"""
        return [ArchiveUpload(*row) for row in self._database.execute(query)]
