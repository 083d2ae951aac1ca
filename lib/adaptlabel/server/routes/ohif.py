"""Opening OHIF on exactly one series.

OHIF segments the series that was shown when it connected, and draws the mask on whichever series is shown now. Its
Next Sample also opens a whole study, in which it may show another series than the one that the server chose.
"""

from collections.abc import Mapping
from typing import Annotated
from urllib.parse import urlencode, urlsplit

from fastapi import Header, Query, Response
from fastapi.responses import RedirectResponse
from monailabel.endpoints.ohif import get_ohif

from adaptlabel.engine.engine import AdaptationEngine
from adaptlabel.server.dependencies import AnnotatorDependency, EngineDependency, create_user_router

VIEWER_PATH = "/ohif/monai-label"

router = create_user_router()


def build_ohif_url(details: Mapping[str, str]) -> str:
    """Return the path and query that open only the series with the DICOM attributes `details`."""
    # Next Sample replaces the last value of the URL with the new study's UID, so the study comes last.
    query = {"SeriesInstanceUIDs": details["SeriesInstanceUID"], "StudyInstanceUIDs": details["StudyInstanceUID"]}
    return f"{VIEWER_PATH}?{urlencode(query)}"


@router.get(VIEWER_PATH)
def open_viewer(
    engine: EngineDependency,
    annotator_id: AnnotatorDependency,
    study_uid: Annotated[str, Query(alias="StudyInstanceUIDs")] = "",
    series_uid: Annotated[str, Query(alias="SeriesInstanceUIDs")] = "",
    referer: Annotated[str, Header()] = "",
) -> Response:
    """Serve OHIF, after a redirect to the intended series of `study_uid` if `series_uid` is missing or stale.

    The intended series is the one that is leased to the sender, or else the study's only case. After Next Sample,
    which `referer` reveals, the URL still has the previous case's `series_uid`.
    """
    study_cases = _find_study_cases(engine, study_uid)
    is_series_in_study = any(details["SeriesInstanceUID"] == series_uid for details in study_cases.values())
    is_next_sample = urlsplit(referer).path == VIEWER_PATH
    if not study_cases or (is_series_in_study and not is_next_sample):
        return get_ohif("")

    leased_cases = [case_id for case_id in study_cases if _is_leased_to(engine, case_id, annotator_id)]
    candidates = leased_cases or list(study_cases)
    if len(candidates) == 1 and study_cases[candidates[0]]["SeriesInstanceUID"] != series_uid:
        return RedirectResponse(build_ohif_url(study_cases[candidates[0]]))
    return get_ohif("")


def _find_study_cases(engine: AdaptationEngine, study_uid: str) -> dict[str, Mapping[str, str]]:
    source = engine.scan_source
    all_details = {case_id: source.get_details(case_id) for case_id in source.list_case_ids()}
    return {
        case_id: details for case_id, details in all_details.items() if details.get("StudyInstanceUID") == study_uid
    }


def _is_leased_to(engine: AdaptationEngine, case_id: str, annotator_id: str) -> bool:
    lease = engine.worklist.get_case(case_id).lease
    return lease is not None and lease.annotator_id == annotator_id
