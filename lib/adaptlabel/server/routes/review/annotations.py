"""Storing and undoing answers and corrections, and learning from them."""

from typing import Annotated, Any

from fastapi import Query
from pydantic import Field

from adaptlabel.data.annotations import Annotations
from adaptlabel.data.scan import MAX_VOXEL_COUNT
from adaptlabel.methods.interactive.local_correction import apply_correction
from adaptlabel.server.dependencies import AnnotatorDependency, EngineDependency, JsonBody, create_user_router
from adaptlabel.server.routes.review.dependencies import API_PREFIX, MaskBody, RowId, ScanDependency
from adaptlabel.server.routes.review.encoding import decode_edit, encode_region
from adaptlabel.server.serialization import serialize_learning
from adaptlabel.utils.config import BaseConfig
from adaptlabel.utils.errors import get_choice

RunField = Annotated[int, Field(ge=0, le=MAX_VOXEL_COUNT)]
Runs = list[tuple[RunField, RunField, RunField]]

router = create_user_router(API_PREFIX)


class AnnotationParams(BaseConfig):
    """One action on the page."""

    is_correction: bool = Field(description="Whether it is local. An answer may change the whole mask.")
    runs: Runs = Field(default=[], description="The voxels that it labels.")
    point_runs: Runs = Field(default=[], description="The click that `runs` grew from. The model learns only that.")
    absent: list[str] = Field(default=[], description="Names of the classes that it declares absent.")


@router.post("/annotations")
def store_annotations(
    engine: EngineDependency, loaded_scan: ScanDependency, annotator_id: AnnotatorDependency, body: JsonBody
) -> dict[str, Any]:
    """Store the action in `body` without waiting for learning. The id is None if it only repeats what is stored."""
    params = AnnotationParams.parse(body)
    shape = loaded_scan.scan.shape
    voxels = decode_edit(params.runs, shape, engine.model.values)
    points = decode_edit(params.point_runs, shape, engine.model.values) or voxels
    absent_values = frozenset(get_choice("label", name, engine.model.labels) for name in params.absent)
    annotations = Annotations(points.points, points.labels, absent_values)
    if params.is_correction:
        # With an empty region, exactly the points change.
        region = voxels if params.point_runs else Annotations()
        annotation_id = engine.store_annotations(
            loaded_scan, annotations, annotator_id=annotator_id, scope="local", region=region
        )
    else:
        annotation_id = engine.store_annotations(loaded_scan, annotations, annotator_id=annotator_id, scope="global")
    engine.worklist.acquire_lease(loaded_scan.case_id, annotator_id)
    return {"annotation_id": annotation_id}


@router.post("/undo")
def undo_annotation(
    engine: EngineDependency, loaded_scan: ScanDependency, annotator_id: AnnotatorDependency, annotation_id: RowId = 0
) -> dict[str, Any]:
    """Undo `annotation_id` without waiting for relearning. The page omits it for an action that was not stored."""
    if not annotation_id:
        return {"undone": False}
    was_undone = engine.undo_annotation(
        loaded_scan, annotator_id=annotator_id, annotation_id=annotation_id, adapt=False
    )
    return {"undone": was_undone}


@router.post("/region")
def grow_region(
    engine: EngineDependency,
    loaded_scan: ScanDependency,
    mask: MaskBody,
    index: Annotated[int, Query(ge=0, le=MAX_VOXEL_COUNT)],
    value: Annotated[int, Query(ge=0, le=255)],
) -> dict[str, Any]:
    """Return the voxels of `mask` that a click with the label `value` at the flat `index` changes. Stores nothing."""
    click = decode_edit([(index, 1, value)], mask.shape, engine.model.values)
    corrected_mask = apply_correction(mask, click, loaded_scan.scan)
    return {"runs": encode_region(corrected_mask != mask, value)}


@router.post("/schedule")
def schedule_adaptation(engine: EngineDependency) -> dict[str, Any]:
    """Start to learn the stored annotations in the background."""
    engine.schedule_adaptation()
    return {}


@router.post("/learn")
def adapt_to_case(engine: EngineDependency, loaded_scan: ScanDependency, apply_corrections: bool) -> dict[str, Any]:
    """Learn the annotations of `loaded_scan`. With `apply_corrections`, those improve the rest of its mask too."""
    engine.adapt_to_case(loaded_scan, apply_corrections=apply_corrections)
    return {"learning": serialize_learning(engine.get_learning_progress(loaded_scan))}
