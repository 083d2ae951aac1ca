"""The exceptions that concern stored data."""

from typing import TYPE_CHECKING

from adaptlabel.utils.errors import AdaptLabelError, InputError

if TYPE_CHECKING:
    from adaptlabel.storage.label_store import LabelRevision


class ConflictError(InputError):
    """A change would replace a label that its author has not seen.

    Attributes:
        revision: The label revision that came first, if there is one.
    """

    def __init__(self, message: str, revision: "LabelRevision | None" = None) -> None:
        super().__init__(message)
        self.revision = revision


class DamagedStoreError(AdaptLabelError):
    """Stored data fails its checksum, or the database file is not readable."""
