"""The worklist, leases and stored annotations."""

from typing import Any

from adaptlabel.engine.worklist import CaseStatus, CaseSummary
from adaptlabel.io.dicomweb import DicomWebSource
from adaptlabel.server.dependencies import (
    EngineDependency,
    JsonAnnotatorDependency,
    RequestOptions,
    create_user_router,
)
from adaptlabel.server.routes.ohif import build_ohif_url
from adaptlabel.server.schemas import LeaseParams, UndoParams
from adaptlabel.server.serialization import serialize_annotation, serialize_case, serialize_lease
from adaptlabel.storage.errors import ConflictError

router = create_user_router()


@router.get("/cases")
def list_cases(engine: EngineDependency, status: CaseStatus | None = None) -> list[dict[str, Any]]:
    """Return all cases, or only those with `status`."""
    cases = engine.worklist.list_cases()
    return [describe_case(engine, case) for case in cases if status in (None, case.status)]


@router.get("/case")
def get_case(engine: EngineDependency, image: str) -> dict[str, Any]:
    """Return the case `image`."""
    return describe_case(engine, engine.worklist.get_case(image))


@router.post("/lease")
def acquire_lease(
    engine: EngineDependency, options: RequestOptions, annotator_id: JsonAnnotatorDependency, image: str
) -> dict[str, Any]:
    """Lease the case `image` to the sender, or renew the lease."""
    params = LeaseParams.parse(options)
    lease = engine.worklist.acquire_lease(image, annotator_id, force=params.force)
    if lease.annotator_id != annotator_id:
        holder = lease.annotator_id or "an unnamed client"
        raise ConflictError(f"Case {image!r} is leased to {holder}. Send force=true to take it over.")
    return serialize_lease(lease)


@router.delete("/lease")
def release_lease(engine: EngineDependency, annotator_id: JsonAnnotatorDependency) -> dict[str, Any]:
    """End the sender's lease, if there is one."""
    engine.worklist.release_lease(annotator_id)
    return {}


@router.get("/answers")
def list_annotations(engine: EngineDependency, image: str) -> list[dict[str, Any]]:
    """Return the annotations that are in effect on the case `image`, oldest first."""
    annotations = engine.list_annotations(image)
    return [serialize_annotation(annotation) for annotation in annotations if not annotation.is_undone]


@router.post("/undo")
def undo_annotation(
    engine: EngineDependency, options: RequestOptions, annotator_id: JsonAnnotatorDependency, image: str
) -> dict[str, Any]:
    """Undo the annotation that the option `answer` names on the case `image`, or else the sender's last."""
    params = UndoParams.parse(options)
    was_undone = engine.undo_annotation(image, annotator_id=annotator_id, annotation_id=params.annotation_id)
    return {"undone": was_undone, "version": engine.version_id}


def describe_case(engine: EngineDependency, case: CaseSummary) -> dict[str, Any]:
    """Return the worklist entry of `case` in `engine`, with its DICOM attributes and its link to OHIF."""
    details = engine.scan_source.get_details(case.case_id)
    ohif_url = build_ohif_url(details) if isinstance(engine.scan_source, DicomWebSource) else None
    return serialize_case(case) | {"details": details, "ohif_url": ohif_url}
