"""A cache of domain-shift scores."""

import json
from dataclasses import dataclass

from adaptlabel.storage.database import Database


@dataclass(frozen=True)
class DomainShiftScore:
    """How far a scan lies from the source domain.

    Attributes:
        file_signature: The signature of the file that was scored.
        score: The mean BN-KL of its slices under the source model.
        slice_indices: Its slices, the most shifted first.
    """

    file_signature: str
    score: float
    slice_indices: tuple[int, ...]


class ShiftStore:
    """The table `shifts`, for the model configuration with the fingerprint `configuration`."""

    def __init__(self, database: Database, configuration: str) -> None:
        self._database = database
        self._configuration = configuration

    def load_all(self) -> dict[str, DomainShiftScore]:
        """Return the scores by case id."""
        query = "SELECT name, stamp, score, slices FROM shifts WHERE configuration = ?"
        return {
            case_id: DomainShiftScore(file_signature, score, tuple(json.loads(slices)))
            for case_id, file_signature, score, slices in self._database.execute(query, self._configuration)
        }

    def save(self, case_id: str, shift: DomainShiftScore) -> None:
        """Store `shift` as the score of `case_id`."""
        fields = self._configuration, shift.file_signature, shift.score, json.dumps(shift.slice_indices)
        self._database.execute("REPLACE INTO shifts VALUES (?, ?, ?, ?, ?)", case_id, *fields)
