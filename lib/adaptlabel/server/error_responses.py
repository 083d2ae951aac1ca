"""The HTTP status and JSON body for each kind of exception."""

import json
import sqlite3
from typing import Any

from fastapi import Request, Response
from monailabel.interfaces.exception import MONAILabelException

from adaptlabel.server.serialization import serialize_revision
from adaptlabel.storage.errors import ConflictError
from adaptlabel.utils.errors import AdaptLabelError, InputError, NotFoundError, ServiceUnavailableError

# The first entry that matches applies, so subclasses come first.
STATUS_CODES: dict[type[Exception], int] = {
    ConflictError: 409,
    NotFoundError: 404,
    FileNotFoundError: 404,
    ServiceUnavailableError: 424,
    InputError: 400,
    json.JSONDecodeError: 400,
    MONAILabelException: 400,
    sqlite3.OperationalError: 507,
    OSError: 507,
    AdaptLabelError: 500,
    Exception: 500,
}


def build_error_response(request: Request, error: Exception) -> Response:
    """Return the response to a `request` whose handler raised `error`. Its `detail` names the cause."""
    status_code = next(code for exception_type, code in STATUS_CODES.items() if isinstance(error, exception_type))
    detail = getattr(error, "msg", str(error))
    if status_code >= 500 and not isinstance(error, AdaptLabelError):
        detail = f"The request failed, and the last good version keeps serving. {type(error).__name__}: {detail}"
    body: dict[str, Any] = {"detail": detail}
    if isinstance(error, ConflictError) and error.revision is not None:
        body["revision"] = serialize_revision(error.revision)
    # `json.dumps` escapes to ASCII. `JSONResponse` would fail on a message that quotes invalid Unicode.
    return Response(json.dumps(body), status_code, media_type="application/json")
