"""The SQLite file of a state directory: opening, locking and transactions."""

import json
import sqlite3
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from adaptlabel.storage.errors import DamagedStoreError
from adaptlabel.storage.migration import FORMAT, create_schema, migrate_format_1, migrate_format_2
from adaptlabel.utils.errors import InputError
from adaptlabel.utils.filesystem import replace_atomically
from adaptlabel.utils.formatting import format_list

DATABASE_FILE = "site.sqlite"
LOCK_FILE = "site.lock"
BUSY_TIMEOUT_SECONDS = 60
_DEFAULT_OPTIONS = ("null", "{}", "[]")
_CORRUPTION_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


@dataclass(frozen=True)
class StoreMetadata:
    """The model that a store belongs to, and the locations and options with which it was last opened."""

    model_name: str
    weights_fingerprint: str
    model_directory: str
    studies: str = ""
    selected_classes: tuple[str, ...] | None = None
    series_filter: Mapping[str, Any] = field(default_factory=dict)
    added_classes: tuple[str, ...] = ()


class Database:
    """One connection, shared by all threads.

    Args:
        path: The database file, `:memory:`, or an empty string for a temporary file.

    Attributes:
        lock: Held during each statement and transaction. Hold it to read several values consistently.
        rollback_callbacks: Called after a transaction fails, so that caches of its rows can be dropped.
    """

    def __init__(self, path: Path | str) -> None:
        self.lock = threading.RLock()
        self.rollback_callbacks: list[Callable[[], None]] = []
        self._path = path
        self._resources = ExitStack()
        try:
            self._connection = sqlite3.connect(
                path, timeout=BUSY_TIMEOUT_SECONDS, check_same_thread=False, isolation_level=None
            )
        except sqlite3.OperationalError as error:
            raise InputError(f"Cannot open {path}: {error}.") from error
        self._resources.callback(self._connection.close)

    @classmethod
    def open_for_writing(cls, state_directory: Path | None, metadata: StoreMetadata) -> Self:
        """Lock, and create or upgrade, the store of the model that `metadata` describes.

        Args:
            state_directory: The store's directory, or None for a store in memory.
            metadata: Its locations and options replace the stored ones, unless `studies` is empty.

        Raises:
            InputError: If the directory is in use, is no store, or belongs to other weights or a newer format.
            DamagedStoreError: If the database file is not readable.
        """
        if state_directory is None:
            database = cls(":memory:")
            database._initialize(metadata)
            return database

        prepare_state_directory(state_directory)
        path = state_directory / DATABASE_FILE
        with ExitStack() as resources:
            resources.callback(_acquire_directory_lock(state_directory).release)
            if not path.exists():
                with replace_atomically(path) as temporary_path, closing(cls(temporary_path)) as new_database:
                    new_database._initialize(metadata)
            database = cls(path)
            resources.callback(database._connection.close)
            database._claim(metadata)
            database._resources = resources.pop_all()
        return database

    @classmethod
    def open_for_reading(cls, state_directory: Path) -> Self:
        """Open the store in `state_directory` without locking or upgrading it.

        Raises:
            InputError: If there is no store, or it has a newer format.
            DamagedStoreError: If the database file is not readable.
        """
        path = state_directory / DATABASE_FILE
        if not path.is_file():
            raise InputError(
                f"{state_directory} is not a state directory. Give the one that the server printed at its start."
            )
        with ExitStack() as resources:
            database = resources.enter_context(closing(cls(path)))
            database.read_format()
            resources.pop_all()
        return database

    def execute(self, query: str, *parameters: object) -> list[Any]:
        """Run `query` with `parameters` and return its rows."""
        with self.lock, self._report_corruption():
            return self._connection.execute(query, parameters).fetchall()

    def fetch_value(self, query: str, *parameters: object) -> Any:
        """Run `query` with `parameters` and return the first value of its first row, or None if it has no row."""
        rows = self.execute(query, *parameters)
        return rows[0][0] if rows else None

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Commit the block's statements together, or none of them. A nested block joins the outer transaction."""
        with self.lock:
            if self._connection.in_transaction:
                yield
                return
            try:
                with self._connection:
                    self.execute("BEGIN IMMEDIATE")
                    yield
            except BaseException:
                for callback in self.rollback_callbacks:
                    callback()
                raise

    def read_format(self) -> int:
        """Return the store's format number, after checking that this release can read it."""
        format_number = self.fetch_value("PRAGMA user_version")
        if format_number == 0:
            raise DamagedStoreError(f"{self._path} is damaged: it is empty or holds no store. Restore a backup.")
        if format_number > FORMAT:
            raise InputError(
                f"{self._path} has format {format_number}, and this adaptlabel reads up to {FORMAT}. "
                "Upgrade adaptlabel."
            )
        return format_number

    def read_metadata(self) -> StoreMetadata:
        """Return the model that the store belongs to."""
        model_name, weights_fingerprint, model_directory, studies, *raw_options = self.execute("SELECT * FROM model")[0]
        # Format 1 has no options, and format 2 lacks the last.
        classes, series_filter, added_classes = map(json.loads, [*raw_options, *_DEFAULT_OPTIONS[len(raw_options) :]])
        selected_classes = None if classes is None else tuple(classes)
        return StoreMetadata(
            model_name,
            weights_fingerprint,
            model_directory,
            studies,
            selected_classes,
            series_filter,
            tuple(added_classes),
        )

    def copy_to(self, path: Path | str) -> "Database":
        """Write a consistent copy to `path`, even while another process writes, and return it open."""
        with ExitStack() as resources, self.lock, self._report_corruption():
            copy = resources.enter_context(closing(Database(path)))
            self._connection.backup(copy._connection)
            resources.pop_all()
        return copy

    def upgrade(self) -> None:
        """Migrate a store of an earlier format."""
        migrations = {1: migrate_format_1, 2: migrate_format_2}
        if migrate := migrations.get(self.read_format()):
            with self.lock, self._report_corruption():
                migrate(self._connection)

    def close(self) -> None:
        """Close the connection and unlock the directory."""
        with self.lock:
            self.rollback_callbacks.clear()
            self._resources.close()

    def _initialize(self, metadata: StoreMetadata) -> None:
        create_schema(self._connection)
        self._write_metadata(metadata)

    def _write_metadata(self, metadata: StoreMetadata) -> None:
        with self.transaction():
            self.execute("DELETE FROM model")
            self.execute(
                "INSERT INTO model VALUES (?, ?, ?, ?, ?, ?, ?)",
                metadata.model_name,
                metadata.weights_fingerprint,
                metadata.model_directory,
                metadata.studies,
                json.dumps(metadata.selected_classes),
                json.dumps(dict(metadata.series_filter)),
                json.dumps(metadata.added_classes),
            )

    def _claim(self, metadata: StoreMetadata) -> None:
        self.read_format()
        stored_metadata = self.read_metadata()
        if stored_metadata.weights_fingerprint != metadata.weights_fingerprint:
            raise InputError(
                f"{self._path} belongs to other weights (model {stored_metadata.model_name!r}). "
                "Give each model its own state directory."
            )
        self.upgrade()
        if metadata.studies and metadata != stored_metadata:
            self._write_metadata(metadata)

    @contextmanager
    def _report_corruption(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            if getattr(error, "sqlite_errorcode", 0) & 0xFF not in _CORRUPTION_CODES:
                raise
            raise DamagedStoreError(f"{self._path} is damaged: {error}. Restore a backup.") from error


def prepare_state_directory(state_directory: Path) -> None:
    """Create `state_directory` if it is missing, and mark it as a store's.

    Raises:
        InputError: If it holds other files and no store. A server would overwrite or delete some of them.
    """
    if state_directory.exists() and not state_directory.is_dir():
        raise InputError(f"The state directory {state_directory} is a file. Give a new or empty directory.")
    state_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    names = sorted(path.name for path in state_directory.glob("[!.]*") if path.name != "lost+found")
    if DATABASE_FILE in names or LOCK_FILE in names:
        return
    if names:
        raise InputError(
            f"The state directory {state_directory} holds no store but other files "
            f"({format_list(names, max_items=5)}). Give a new or empty directory."
        )
    (state_directory / LOCK_FILE).touch()


def _acquire_directory_lock(state_directory: Path) -> FileLock:
    lock = FileLock(state_directory / LOCK_FILE, thread_local=False)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise InputError(
            f"The state directory {state_directory} is in use by another adaptlabel. Stop that one first."
        ) from None
    return lock
