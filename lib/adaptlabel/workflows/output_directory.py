"""A batch's output directory, in which only files that a batch wrote are ever replaced or deleted.

Its journal is append-only, with one JSON object a line. An entry holds the SHA-256 of the file that was written, so a
file that somebody edited afterwards no longer counts as a batch's. The entry is appended before the file is renamed
into place, so a crash never leaves a batch's file that the journal does not know.
"""

import hashlib
import json
import os
from collections import defaultdict
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from pydantic import TypeAdapter

from adaptlabel.utils.errors import InputError
from adaptlabel.utils.filesystem import compute_file_digest, replace_atomically
from adaptlabel.workflows.batch_options import NIFTI, OUTPUT_SUFFIXES
from adaptlabel.workflows.case_inference import MaskSummary

JOURNAL_FILE = ".adaptlabel-done"
LEGACY_HASH_LENGTH = 20
# Some file systems round modification times to 2 s.
MTIME_TOLERANCE_SECONDS = 2


class ProtectedFileError(InputError):
    """An output file exists, and either no batch wrote it or it was edited since."""


@dataclass(frozen=True)
class JournalEntry:
    """One written file.

    Attributes:
        file_name: Its name in the directory.
        file_digest: The SHA-256 of its content.
        input_digest: A hash of everything that determines a mask's content, or "" if that is unknown.
        summary: What was reported about a mask.
    """

    file_name: str
    file_digest: str
    input_digest: str = ""
    summary: MaskSummary | None = None


_ENTRY_ADAPTER = TypeAdapter(JournalEntry)


class OutputDirectory:
    """Reads the journal, and writes files through it. Threads and processes may write different files at once.

    Args:
        path: The directory, which is created if it is missing.
        overwrite: Whether to replace files that the journal does not know.
    """

    def __init__(self, path: Path, *, overwrite: bool = False) -> None:
        self.path = path
        self._overwrite = overwrite
        self._journal_path = path / JOURNAL_FILE
        self._entries: defaultdict[str, dict[str, JournalEntry]] = defaultdict(dict)
        path.mkdir(parents=True, exist_ok=True)
        self.reload()

    def reload(self) -> None:
        """Read the journal, with the entries that other processes have appended."""
        if not self._journal_path.exists():
            return
        lines = self._journal_path.read_text(encoding="ascii", errors="replace").splitlines()
        for line in lines:
            # A crash may have cut a line short.
            with suppress(ValueError):
                entry = _ENTRY_ADAPTER.validate_python(json.loads(line))
                self._entries[entry.file_name][entry.file_digest] = entry
        if not self._entries:
            self._import_legacy_journal(lines)

    def find_entry(self, file_name: str) -> JournalEntry | None:
        """Return the entry of the file `file_name` as it is now, or None if it is missing or not a batch's."""
        path = self.path / file_name
        if file_name not in self._entries or not path.is_file():
            return None
        return self._entries[file_name].get(compute_file_digest(path))

    def list_file_names(self) -> list[str]:
        """Return the names of all files that were ever written."""
        return sorted(self._entries)

    def check_writable(self, file_name: str) -> None:
        """Raise `ProtectedFileError` if writing `file_name` would replace a file that must be kept."""
        path = self.path / file_name
        if not self._overwrite and os.path.lexists(path) and self.find_entry(file_name) is None:
            raise ProtectedFileError(f"{path} was kept, since no batch wrote it or it was edited since.")

    def write_file(
        self, file_name: str, content: bytes, *, input_digest: str = "", summary: MaskSummary | None = None
    ) -> Path:
        """Write `content` to `file_name` atomically, record it with `input_digest` and `summary`, and return its path.

        Raises:
            ProtectedFileError: If that would replace a file that must be kept.
        """
        path = self.path / file_name
        with replace_atomically(path) as temporary_path:
            temporary_path.write_bytes(content)
            self.check_writable(file_name)
            self._append_entry(JournalEntry(file_name, hashlib.sha256(content).hexdigest(), input_digest, summary))
        return path

    def remove_file(self, file_name: str) -> None:
        """Delete `file_name` if a batch wrote it."""
        if self.find_entry(file_name) is not None:
            (self.path / file_name).unlink()

    def _append_entry(self, entry: JournalEntry) -> None:
        with self._journal_path.open("a", encoding="ascii") as journal:
            # The line break comes first, to end a line that a crash has cut short.
            journal.write(f"\n{json.dumps(asdict(entry))}")
        self._entries[entry.file_name][entry.file_digest] = entry

    def _import_legacy_journal(self, lines: list[str]) -> None:
        """Adopt the masks in a journal of version 0.1, whose lines start with a hash of the case id and a hyphen.

        That journal has no file digests, but it was written after each mask, so a newer mask has been edited.
        """
        case_id_hashes = {line.partition("-")[0] for line in lines}
        latest_mtime = self._journal_path.stat().st_mtime + MTIME_TOLERANCE_SECONDS
        suffix = OUTPUT_SUFFIXES[NIFTI]
        entries = []
        for path in self.path.glob(f"*{suffix}"):
            case_id = path.name.removesuffix(suffix)
            case_id_hash = hashlib.sha256(case_id.encode(errors="replace")).hexdigest()[:LEGACY_HASH_LENGTH]
            if case_id_hash in case_id_hashes and path.is_file() and path.stat().st_mtime <= latest_mtime:
                entries.append(JournalEntry(path.name, compute_file_digest(path)))
        for entry in entries:
            self._append_entry(entry)
