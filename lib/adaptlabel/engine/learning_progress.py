"""How far the background has come with a case's annotations."""

import time
from dataclasses import dataclass, field
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

# The fraction of a round that is its training steps. The prediction that follows them reports no progress.
TRAINING_FRACTION = 0.9


class LearningProgress(BaseModel):
    """The state of a case's annotations that are stored, but not learned yet. Its JSON is `learning` over HTTP."""

    model_config = ConfigDict(frozen=True)

    state: Literal["stored", "queued", "running"] = Field(
        description="Whether their round has not been requested, waits for another round, or is running."
    )
    changes_mask: bool = Field(description="Whether a better mask will follow. Corrections teach only later cases.")
    fraction: float = Field(default=0, description="The completed fraction of the running round, from 0 to 1.")
    remaining_seconds: float | None = Field(default=None, description="An estimate, once a step has been timed.")


@dataclass
class RunningRound:
    """A training round on the annotations of `scan_id` up to `last_annotation_id`.

    Attributes:
        answer_count: How many of the annotations that are new to it are answers.
        fraction: Its completed fraction, from 0 to 1.
        remaining_seconds: The estimate at its last step.
    """

    scan_id: int
    last_annotation_id: int
    answer_count: int
    fraction: float = 0
    remaining_seconds: float | None = None
    _first_step_time: float = field(default_factory=time.monotonic)

    def record_steps(self, completed_count: int, total_count: int) -> None:
        """Record that `completed_count` of `total_count` training steps are done. 0 means that none has begun."""
        if completed_count == 0:
            self._first_step_time = time.monotonic()
            return
        self.fraction = TRAINING_FRACTION * completed_count / total_count
        elapsed_seconds = time.monotonic() - self._first_step_time
        self.remaining_seconds = elapsed_seconds * (1 - self.fraction) / self.fraction
