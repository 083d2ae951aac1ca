"""The history of the adapted model."""

from typing import Any

from adaptlabel.server.dependencies import EngineDependency, RequestOptions, create_user_router
from adaptlabel.server.schemas import RollbackParams
from adaptlabel.server.serialization import serialize_version

router = create_user_router("/versions")


@router.get("")
def list_versions(engine: EngineDependency) -> list[dict[str, Any]]:
    """Return the model versions, newest first."""
    return [serialize_version(version) for version in engine.list_versions()]


@router.post("/rollback")
def roll_back(engine: EngineDependency, options: RequestOptions) -> dict[str, Any]:
    """Serve the weights of the option `version` again, as a new version. Annotations and labels remain."""
    engine.roll_back(RollbackParams.parse(options).version_id)
    return {"version": engine.version_id}
