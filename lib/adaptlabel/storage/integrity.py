"""Verifying every page and blob of a store."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from adaptlabel.storage.database import Database
from adaptlabel.storage.errors import DamagedStoreError
from adaptlabel.storage.serialization import decompress, unpack_verified_state


@dataclass(frozen=True)
class _BlobTable:
    """A table with blobs.

    Attributes:
        name: The table's name.
        subject: An SQL expression that names a row in a message.
        compressed_columns: Its zlib streams. If there are none, it has `tensors` and `checksum`.
        is_derived: Whether a row can be deleted without losing anybody's work.
    """

    name: str
    subject: str
    compressed_columns: tuple[str, ...] = ()
    is_derived: bool = True


_BLOB_TABLES = (
    _BlobTable("answers", "'annotation ' || id", ("points", "labels", "region_points", "region_labels"), False),
    _BlobTable("label_revisions", "'label revision ' || id", ("mask",), False),
    _BlobTable("lessons", "'the mask of version ' || version", ("mask",)),
    _BlobTable("pinned_masks", "'the pinned mask of scan ' || scan", ("mask",)),
    _BlobTable("served", "'served mask ' || id", ("mask",)),
    _BlobTable("states", "'the weights of version ' || version"),
    _BlobTable("policies", "'the policies of ' || method"),
)


def find_problems(database: Database) -> list[str]:
    """Return one message for each damaged part of `database`."""
    try:
        messages = [row[0] for row in database.execute("PRAGMA integrity_check") if row[0] != "ok"]
        problems = [f"The database file is damaged: {message}" for message in messages]
        for table in _BLOB_TABLES:
            problems += [message for _, message in _find_damaged_rows(database, table)]
    except DamagedStoreError as error:
        return [str(error)]
    return problems


def delete_damaged_derived_rows(database: Database) -> None:
    """Delete the damaged weights, policies and predicted masks in `database`. Annotations and labels are kept."""
    for table in _BLOB_TABLES:
        if table.is_derived:
            for row_id, _ in _find_damaged_rows(database, table):
                database.execute(f"DELETE FROM {table.name} WHERE rowid = ?", row_id)


def _find_damaged_rows(database: Database, table: _BlobTable) -> Iterator[tuple[int, str]]:
    columns = ", ".join(table.compressed_columns or ("tensors", "checksum"))
    # One row at a time, so that memory stays small and a running server can write in between.
    for (row_id,) in database.execute(f"SELECT rowid FROM {table.name}"):
        query = f"SELECT {table.subject}, {columns} FROM {table.name} WHERE rowid = ?"
        for subject, *values in database.execute(query, row_id):
            try:
                _verify_row(table, subject, values)
            except DamagedStoreError as error:
                yield row_id, str(error)


def _verify_row(table: _BlobTable, subject: str, values: list) -> None:
    if not table.compressed_columns:
        blob, checksum = values
        unpack_verified_state(blob, checksum, subject, torch.device("cpu"))
        return
    for blob in values:
        if blob is not None:
            decompress(blob, subject)
