"""Approval, label revisions, and the queue of labels for the archive."""

import uuid
from typing import Annotated, Any

from fastapi import Query
from fastapi.responses import FileResponse
from starlette.background import BackgroundTask

from adaptlabel.server.dependencies import (
    AppDependency,
    EngineDependency,
    JsonAnnotatorDependency,
    RequestOptions,
    create_user_router,
)
from adaptlabel.server.schemas import MAX_ROW_ID, ApproveParams, RestoreParams, RevisionParams
from adaptlabel.server.serialization import serialize_revision, serialize_upload

router = create_user_router()


@router.post("/review/approve")
def approve_case(
    engine: EngineDependency, options: RequestOptions, annotator_id: JsonAnnotatorDependency, image: str
) -> dict[str, Any]:
    """Store the served mask that the option `mask` names, or else the current mask, as the label of `image`."""
    params = ApproveParams.parse(options)
    revision = engine.approve_case(
        image,
        annotator_id=annotator_id,
        mask_digest=params.mask_digest or None,
        base_revision_id=params.base_revision_id,
    )
    return {"image": image, "revision": revision.id}


@router.get("/revisions")
def list_revisions(engine: EngineDependency, image: str) -> list[dict[str, Any]]:
    """Return the label revisions of the case `image`, oldest first, including those of scans that it replaced."""
    return [serialize_revision(revision) for revision in engine.labels.list_revisions(image)]


@router.get("/revisions/file")
def download_revision(app: AppDependency, revision: Annotated[int, Query(ge=1, lt=MAX_ROW_ID)]) -> FileResponse:
    """Return the mask of `revision` as NIfTI, on the grid of the scan for which it was made."""
    path = app.cache_directory / f"{uuid.uuid4().hex}.nii.gz"
    app.engine.labels.write_revision(revision, path)
    return FileResponse(path, filename=f"revision-{revision}.nii.gz", background=BackgroundTask(path.unlink))


@router.post("/revisions/withdraw")
def withdraw_label(
    engine: EngineDependency, options: RequestOptions, annotator_id: JsonAnnotatorDependency, image: str
) -> dict[str, Any]:
    """Withdraw the label of the case `image`. Its revisions remain."""
    params = RevisionParams.parse(options)
    revision = engine.labels.withdraw(image, annotator_id=annotator_id, base_revision_id=params.base_revision_id)
    return {"image": image, "revision": revision.id}


@router.post("/revisions/restore")
def restore_revision(
    engine: EngineDependency, options: RequestOptions, annotator_id: JsonAnnotatorDependency, image: str
) -> dict[str, Any]:
    """Make the mask of the option `revision` the label of the case `image`, as a new revision."""
    params = RestoreParams.parse(options)
    revision = engine.labels.restore(
        image, params.revision_id, annotator_id=annotator_id, base_revision_id=params.base_revision_id
    )
    return {"image": image, "revision": revision.id}


@router.get("/archive/queue")
def list_uploads(engine: EngineDependency) -> list[dict[str, Any]]:
    """Return the labels that have not reached the archive yet."""
    return [serialize_upload(upload) for upload in engine.labels.list_uploads()]


@router.post("/archive/retry")
def retry_uploads(engine: EngineDependency) -> list[dict[str, Any]]:
    """Send the queued labels again without waiting for their next retry, and return the queue."""
    engine.labels.retry_uploads()
    return list_uploads(engine)
