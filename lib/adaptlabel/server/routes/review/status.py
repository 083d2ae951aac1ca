"""The state of the server, the model and the open case, and rolling the model back."""

from collections.abc import Sequence
from typing import Any

from adaptlabel.data.colors import get_label_color
from adaptlabel.server.dependencies import AnnotatorDependency, EngineDependency, create_user_router
from adaptlabel.server.routes.review.dependencies import API_PREFIX, RowId
from adaptlabel.server.serialization import serialize_case, serialize_upload, serialize_version
from adaptlabel.storage.version_store import VersionSummary
from adaptlabel.utils.errors import NotFoundError

MAX_LISTED_VERSION_COUNT = 200

router = create_user_router(API_PREFIX)


@router.get("/labels")
def list_labels(engine: EngineDependency) -> dict[str, Any]:
    """Return each foreground class's name, value and color. A JSON object would reorder names that are numbers."""
    labels = engine.model.labels.items()
    return {"labels": [(name, value, get_label_color(index)) for index, (name, value) in enumerate(labels)]}


@router.get("/state")
def get_state(engine: EngineDependency, annotator_id: AnnotatorDependency, image: str | None = None) -> dict[str, Any]:
    """Return what the page polls: the engine's status, the sender's name, and the case `image` if it exists."""
    state = engine.get_status() | {"annotator": annotator_id, "case": None}
    if image is None:
        return state
    try:
        case = engine.worklist.get_case(image)
    except NotFoundError:
        return state
    return state | {"case": serialize_case(case) | {"learned_annotation_id": case.learned_annotation_id}}


@router.get("/model")
def get_model_history(engine: EngineDependency) -> dict[str, Any]:
    """Return the model's status, newest versions and running scores, and the labels that wait for the archive."""
    versions = engine.list_versions(MAX_LISTED_VERSION_COUNT)
    return {
        "status": engine.get_status(),
        "versions": [serialize_version(version) for version in versions],
        "scores": _list_running_scores(versions),
        "uploads": [serialize_upload(upload) for upload in engine.labels.list_uploads()],
    }


@router.post("/rollback")
def roll_back(engine: EngineDependency, version: RowId) -> dict[str, Any]:
    """Serve the weights of `version` from now on."""
    engine.roll_back(version)
    return {}


def _list_running_scores(versions: Sequence[VersionSummary]) -> list[dict[str, float]]:
    """Return the running score after the last round on each case, oldest first. `versions` are newest first."""
    scores_by_case: dict[str, dict[str, float]] = {}
    for version in versions:
        running_score = version.method_status.get("running_score", {})
        if {"served", "source"} <= running_score.keys():
            scores_by_case.setdefault(version.case_id, running_score)
    return list(reversed(scores_by_case.values()))
