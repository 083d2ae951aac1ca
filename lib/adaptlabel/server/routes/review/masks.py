"""The mask that goes to the page's screen, and back to approval or to a file."""

import json
import uuid
from typing import Annotated, Any

import numpy as np
from fastapi import Depends, Query, Response
from fastapi.responses import FileResponse
from starlette.background import BackgroundTask

from adaptlabel.data.diagnostics import PredictionDiagnostics
from adaptlabel.data.query_patch import QueryPatch
from adaptlabel.data.scan import Mask
from adaptlabel.engine.results import SegmentationResult
from adaptlabel.engine.segmenter import DEFAULT_QUERY_COUNT
from adaptlabel.io.images import write_volume
from adaptlabel.server.dependencies import AnnotatorDependency, AppDependency, EngineDependency, create_user_router
from adaptlabel.server.routes.review.dependencies import API_PREFIX, MaskBody, RowId, ScanDependency
from adaptlabel.server.routes.review.encoding import encode_mask, encode_window_edit
from adaptlabel.server.serialization import serialize_result, serialize_revision

# The method is not told of a skip, and proposes those questions again. Up to this many more replace them.
MAX_EXTRA_QUERY_COUNT = 240

router = create_user_router(API_PREFIX)


@router.post("/snapshot")
def get_snapshot(
    engine: EngineDependency,
    loaded_scan: ScanDependency,
    is_opening: bool = False,
    skipped_count: Annotated[int, Query(ge=0)] = 0,
) -> Response:
    """Return a line of JSON followed by the encoded mask, in one response so that the two belong together.

    Args:
        engine: The engine.
        loaded_scan: The case.
        is_opening: Whether the page is opening the case. It then gets the mask's bounding box.
        skipped_count: The number of questions that the user has skipped.
    """
    query_count = DEFAULT_QUERY_COUNT + min(skipped_count, MAX_EXTRA_QUERY_COUNT)
    result = engine.segment_case(loaded_scan, query_count=query_count)
    info = serialize_result(result) | {
        "questions": [
            patch.to_json() | {"outlines": _serialize_outlines(result, patch)} for patch in result.query_patches
        ],
        "label": serialize_revision(result.label) if result.label else None,
        "last_annotation_id": result.last_annotation_id,
        "learned_annotation_id": result.learned_annotation_id,
        "target_box": _find_bounding_box(result.mask) if is_opening else None,
    }
    content = json.dumps(info).encode() + b"\n" + encode_mask(result.mask)
    return Response(content, media_type="application/octet-stream")


def _serialize_outlines(result: SegmentationResult, patch: QueryPatch) -> dict[str, Any] | None:
    """Return the candidate outlines of `patch`, or None if there is no choice."""
    outlines = result.build_candidate_outlines(patch)
    if outlines is None or not outlines.alternatives:
        return None
    return {
        "label_value": outlines.label_value,
        "window": outlines.window.box,
        "as_drawn": encode_window_edit(outlines.as_drawn, outlines.window),
        "alternatives": [encode_window_edit(answer, outlines.window) for answer in outlines.alternatives],
    }


def _record_displayed_mask(
    engine: EngineDependency,
    loaded_scan: ScanDependency,
    annotator_id: AnnotatorDependency,
    mask: MaskBody,
    version: RowId,
    base_revision: RowId,
    last_annotation_id: RowId,
) -> str:
    """Record the mask on screen with what it was made from, so that a file of it can be traced. Return its digest."""
    diagnostics = PredictionDiagnostics(version=version)
    result = SegmentationResult(mask, [], diagnostics, revision_id=base_revision, last_annotation_id=last_annotation_id)
    return engine.record_served_mask(loaded_scan, result, method_name="review page", annotator_id=annotator_id)


@router.post("/approve")
def approve_mask(
    engine: EngineDependency,
    loaded_scan: ScanDependency,
    annotator_id: AnnotatorDependency,
    mask_digest: Annotated[str, Depends(_record_displayed_mask)],
    base_revision: RowId,
) -> dict[str, Any]:
    """Store the mask on screen, which builds on `base_revision`, as the label of `loaded_scan`."""
    revision = engine.approve_case(
        loaded_scan, annotator_id=annotator_id, mask_digest=mask_digest, base_revision_id=base_revision
    )
    return serialize_revision(revision)


@router.post("/download", dependencies=[Depends(_record_displayed_mask)])
def download_mask(app: AppDependency, loaded_scan: ScanDependency, mask: MaskBody) -> FileResponse:
    """Return `mask` as a NIfTI file on the grid of `loaded_scan`."""
    path = app.cache_directory / f"{uuid.uuid4().hex}.nii.gz"
    write_volume(path, mask, loaded_scan.scan)
    return FileResponse(path, background=BackgroundTask(path.unlink))


def _find_bounding_box(mask: Mask) -> list[list[int]] | None:
    """Return the lowest and the highest voxel index of the foreground of `mask`, or None if it has none."""
    in_plane_projection = mask.max(axis=2)
    projections = in_plane_projection.max(axis=1), in_plane_projection.max(axis=0), mask.max(axis=(0, 1))
    occupied_indices = [np.flatnonzero(projection).tolist() for projection in projections]
    if not occupied_indices[0]:
        return None
    return [[indices[0] for indices in occupied_indices], [indices[-1] for indices in occupied_indices]]
