"""The strategy behind Next Sample."""

from dataclasses import dataclass
from typing import Any

from monailabel.interfaces.tasks.strategy import Strategy

from adaptlabel.engine.engine import AdaptationEngine
from adaptlabel.server.datastore import SiteDatastore
from adaptlabel.server.serialization import serialize_result


@dataclass(frozen=True)
class NextSampleRequest:
    """A request from `annotator_id` for a case with `query_count` query patches."""

    annotator_id: str
    query_count: int


class DomainShiftStrategy(Strategy):
    """Serves the cases of `engine` in order of decreasing domain shift."""

    def __init__(self, engine: AdaptationEngine) -> None:
        super().__init__("The new case that differs most from the model's training data (BN-KL)")
        self._engine = engine

    def __call__(self, request: NextSampleRequest, datastore: SiteDatastore) -> dict[str, Any]:
        """Lease the next case to the sender of `request`, and describe it and its file in `datastore`.

        Returns:
            The response's JSON, which is empty if no case is left.
        """
        next_case = self._engine.worklist.select_next_case(request.annotator_id)
        if next_case is None:
            return {}
        result = self._engine.segment_case(next_case.case_id, query_count=request.query_count)
        return {
            "id": next_case.case_id,
            "score": next_case.score,
            "slices": next_case.slice_indices,
            **serialize_result(result),
            **datastore.describe_download(next_case.case_id),
        }
