"""Reading a store without its model. It takes no lock, so it works while a server runs."""

import shutil
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from adaptlabel.data.scan import Mask
from adaptlabel.storage.database import DATABASE_FILE, Database
from adaptlabel.storage.errors import DamagedStoreError
from adaptlabel.storage.integrity import find_problems
from adaptlabel.storage.label_store import LabelRevision, list_label_revisions
from adaptlabel.storage.migration import FORMAT
from adaptlabel.storage.served_mask_store import ServedMaskRecord, trace_mask
from adaptlabel.storage.version_store import VersionSummary, list_versions
from adaptlabel.utils.filesystem import check_empty_directory, replace_atomically

# Label files lie here when the scans come from an archive.
LABEL_DIRECTORY = "labels"


@dataclass(frozen=True)
class Contribution:
    """One annotator's annotations that are in effect."""

    annotator_id: str
    annotation_count: int
    case_count: int
    last_created_at: str


class StateReader:
    """A context manager that reads the store in `state_directory`, and never changes or upgrades it.

    Attributes:
        metadata: The model that the store belongs to.

    Raises:
        InputError: If there is no store, or it has a newer format.
        DamagedStoreError: If the database file is not readable.
    """

    def __init__(self, state_directory: str | Path) -> None:
        self._state_directory = state_directory = Path(state_directory).expanduser()
        with ExitStack() as resources:
            self._stored_database = resources.enter_context(closing(Database.open_for_reading(state_directory)))
            self.metadata = self._stored_database.read_metadata()
            self._resources = resources.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the database."""
        self._resources.close()

    def list_versions(self, max_count: int | None = None) -> list[VersionSummary]:
        """Return the newest `max_count` versions of all methods, newest first."""
        return list_versions(self._database, max_count)

    def get_last_method_name(self) -> str | None:
        """Return the method that made the newest version, if there is one."""
        return next((version.method_name for version in self.list_versions(1)), None)

    def list_contributions(self) -> list[Contribution]:
        """Return what each annotator has given."""
        query = (
            "SELECT expert, count(*), count(DISTINCT scan), max(given) FROM answers WHERE NOT undone GROUP BY expert"
        )
        return [Contribution(*row) for row in self._database.execute(query)]

    def list_label_revisions(self, case_id: str | None = None) -> list[LabelRevision]:
        """Return the label revisions of `case_id`, or of all cases, oldest first."""
        return list_label_revisions(self._database, case_id)

    def trace_mask(self, mask: Mask) -> list[ServedMaskRecord]:
        """Return each occasion on which exactly `mask` was served."""
        return trace_mask(self._database, mask)

    def check(self) -> list[str]:
        """Verify every page and checksum, and return one message for each damaged part."""
        return find_problems(self._database)

    def back_up(self, output_directory: str | Path) -> None:
        """Write a verified copy of the store to `output_directory`, which is then itself a state directory.

        Raises:
            InputError: If `output_directory` is not empty.
            DamagedStoreError: If the store is damaged. Nothing is written.
        """
        output_directory = Path(output_directory).expanduser()
        check_empty_directory(output_directory)
        label_directory = self._state_directory / LABEL_DIRECTORY
        # The database file appears last, so a directory that has it is complete.
        with ExitStack() as cleanup:
            if not output_directory.exists():
                output_directory.mkdir(mode=0o700, parents=True)
                cleanup.callback(output_directory.rmdir)
            cleanup.callback(shutil.rmtree, output_directory / LABEL_DIRECTORY, ignore_errors=True)
            with replace_atomically(output_directory / DATABASE_FILE) as temporary_path:
                with closing(self._stored_database.copy_to(temporary_path)) as copy:
                    problems = find_problems(copy) if copy.read_format() == FORMAT else self.check()
                if problems:
                    raise DamagedStoreError("\n".join(["No backup was written.", *problems]))
                if label_directory.is_dir():
                    shutil.copytree(label_directory, output_directory / LABEL_DIRECTORY)
            cleanup.pop_all()

    @cached_property
    def _database(self) -> Database:
        """The store in the current format: an older one is upgraded in a temporary copy."""
        if self._stored_database.read_format() == FORMAT:
            return self._stored_database
        copy = self._resources.enter_context(closing(self._stored_database.copy_to("")))
        copy.upgrade()
        return copy
