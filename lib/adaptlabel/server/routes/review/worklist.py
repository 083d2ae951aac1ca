"""The worklist, the next case, and the table of volumes."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any

from fastapi import Query, Response

from adaptlabel.engine.engine import AdaptationEngine
from adaptlabel.engine.worklist import CaseStatus, CaseSummary
from adaptlabel.server.dependencies import AnnotatorDependency, EngineDependency, create_user_router
from adaptlabel.server.routes.cases import describe_case
from adaptlabel.server.routes.review.dependencies import API_PREFIX
from adaptlabel.utils.errors import NotFoundError, ServiceUnavailableError
from adaptlabel.utils.tables import encode_csv

DETAIL_COLUMNS = {"PatientID": "patient ID", "StudyDate": "study date", "SeriesDescription": "series description"}

router = create_user_router()


@router.get(f"{API_PREFIX}/worklist")
def search_worklist(
    engine: EngineDependency,
    search: str = "",
    status: CaseStatus | None = None,
    offset: Annotated[int, Query(ge=0)] = 0,
    limit: Annotated[int, Query(ge=1)] = 50,
) -> dict[str, Any]:
    """Return `limit` cases from `offset` on, among those that have `status` and contain every word of `search`."""
    search_words = search.casefold().split()
    cases = [case for case in engine.worklist.list_cases() if _contains_words(engine, case, search_words)]
    matching_cases = [case for case in cases if status in (None, case.status)]
    return {
        "rows": [describe_case(engine, case) for case in matching_cases[offset : offset + limit]],
        "match_count": len(matching_cases),
        "status_counts": Counter(case.status.value for case in cases),
    }


@router.post(f"{API_PREFIX}/next")
def select_next_case(
    engine: EngineDependency, annotator_id: AnnotatorDependency, status: CaseStatus, image: str | None = None
) -> dict[str, Any]:
    """Lease the next case with `status` to the sender, other than the case `image` that the page has open."""

    def lease_open_case() -> None:
        if image is not None:
            with suppress(NotFoundError):
                engine.worklist.acquire_lease(image, annotator_id)

    # The lease tells the worklist which case to skip, and it may have expired.
    lease_open_case()
    next_case = engine.worklist.select_next_case(annotator_id, status=status, skip_current=image is not None)
    if next_case is None:
        lease_open_case()
    return {"image": next_case.case_id if next_case else None}


@router.get("/review/volumes.csv")
def export_volumes(engine: EngineDependency) -> Response:
    """Return the volume of each class in mL, for every case that has a label or annotations."""
    cases = engine.worklist.list_volumes()
    details_by_case = {case.case_id: _find_details(engine, case.case_id) for case in cases}
    detail_columns = DETAIL_COLUMNS if any(details_by_case.values()) else {}
    volume_columns = [f"{name} (mL)" for name in engine.model.labels]
    rows: list[list[object]] = [["case", "state", *volume_columns, "status", *detail_columns.values()]]
    for case in cases:
        mask_state = "final" if case.is_approved else "reviewed"
        volumes = [case.volumes_ml.get(name) for name in engine.model.labels]
        details = [details_by_case[case.case_id].get(keyword) for keyword in detail_columns]
        rows.append([case.case_id, mask_state, *volumes, case.status.value, *details])
    headers = {"Content-Disposition": "attachment; filename=volumes.csv"}
    return Response(encode_csv(rows), media_type="text/csv", headers=headers)


def _find_details(engine: AdaptationEngine, case_id: str) -> Mapping[str, str]:
    """Return the DICOM attributes of `case_id`, or none if the archive cannot supply them."""
    try:
        return engine.scan_source.get_details(case_id)
    except (NotFoundError, ServiceUnavailableError):
        return {}


def _contains_words(engine: AdaptationEngine, case: CaseSummary, search_words: list[str]) -> bool:
    if not search_words:
        return True
    details = _find_details(engine, case.case_id)
    holder = case.lease.annotator_id if case.lease else ""
    fields = [case.case_id, holder, *(details.get(keyword, "") for keyword in DETAIL_COLUMNS)]
    text = " ".join(fields).casefold()
    return all(word in text for word in search_words)
