"""Alternative outlines around a query, of which an annotator chooses one with a single key."""

from dataclasses import dataclass

from adaptlabel.data.annotations import Annotations
from adaptlabel.data.query_patch import QueryPatch

# The review page has the digits 5 to 9 for alternatives, and 0 to 4 for classes.
MAX_ALTERNATIVE_COUNT = 5
CLASS_KEY_COUNT = 5


@dataclass(frozen=True)
class CandidateOutlines:
    """The outlines of one class in one slice. Each is given as the annotations that choosing it stands for.

    Attributes:
        label_value: The class.
        window: The part of the slice in which the outlines are compared. It contains the query's box.
        as_drawn: The answer that the mask fits best. It changes no voxel.
        alternatives: The other answers, by ascending area. Applied to the mask, each gives its outline.
    """

    label_value: int
    window: QueryPatch
    as_drawn: Annotations
    alternatives: tuple[Annotations, ...]
