"""Replacements for MONAI Label's session routes. A session holds a scan that a Slicer user opened locally."""

import re
from typing import Any

from fastapi.responses import FileResponse
from monailabel.utils.sessions import SessionInfo

from adaptlabel.engine.scan_cache import UPLOAD_CASE_ID
from adaptlabel.server.dependencies import AppDependency, FormBody, create_user_router, save_upload
from adaptlabel.utils.errors import InputError, NotFoundError

# The stock code uses a session id as a path.
SESSION_ID_PATTERN = re.compile(r"[0-9A-Za-z-]{1,64}")

router = create_user_router("/session")


def find_session(app: AppDependency, session_id: str) -> SessionInfo:
    """Return the session of `app` with `session_id`, or raise `NotFoundError`."""
    session = app.sessions().get_session(session_id) if SESSION_ID_PATTERN.fullmatch(session_id) else None
    if session is None:
        raise NotFoundError(f"Session {session_id!r:.80} is unknown or has expired. Open the volume again.")
    return session


@router.put("/")
def create_session(app: AppDependency, form: FormBody, uncompress: bool = False) -> dict[str, Any]:
    """Store the image in the form field `files`, if it is a readable scan. `uncompress` is rejected."""
    if uncompress:
        raise InputError("uncompress=true is not supported: a session holds one image, not an archive.")
    with save_upload(form, "files", app.cache_directory) as path:
        app.engine.read_scan(UPLOAD_CASE_ID, path)
        session_id, session = app.sessions().add_session(str(path))
    return {"session_id": session_id, "session_info": session.to_json()}


@router.get("/{session_id}")
def get_session(app: AppDependency, session_id: str, image: bool = False) -> Any:
    """Return the description of `session_id`, or with `image` its file."""
    session = find_session(app, session_id)
    return FileResponse(session.image) if image else session.to_json()


@router.delete("/{session_id}")
def remove_session(app: AppDependency, session_id: str) -> Any:
    """Delete `session_id` and its file. Annotations of the scan remain stored."""
    session = find_session(app, session_id)
    app.sessions().remove_session(session_id)
    return session.to_json()
