"""FastAPI dependencies: the app, the engine, the request's body and its sender."""

import json
import shutil
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from fastapi import APIRouter, Depends, Request
from monailabel.config import settings as monai_label_settings
from monailabel.endpoints.user.auth import RBAC
from monailabel.interfaces.utils.app import app_instance
from starlette.datastructures import FormData, UploadFile

from adaptlabel.engine.engine import AdaptationEngine
from adaptlabel.io.file_names import IMAGE_SUFFIXES
from adaptlabel.server.client_cookie import get_anonymous_name
from adaptlabel.server.middleware import MAX_TEXT_BYTES, USER_HEADER
from adaptlabel.utils.errors import InputError

if TYPE_CHECKING:
    from adaptlabel.server.app import AdaptLabelApp
else:
    # The app imports the routes, and FastAPI evaluates their annotations at run time.
    AdaptLabelApp = Any

MAX_ANNOTATOR_ID_LENGTH = 200


def create_user_router(prefix: str = "") -> APIRouter:
    """Return a router under `prefix` that requires MONAI Label's user role when its authentication is enabled.

    Write its handlers as plain functions, which FastAPI runs in threads. The stock ones block the event loop.
    """
    role_check = Depends(RBAC(monai_label_settings.MONAI_LABEL_AUTH_ROLE_USER))
    return APIRouter(prefix=prefix, dependencies=[role_check], include_in_schema=False)


async def _get_app() -> AdaptLabelApp:
    return app_instance()


AppDependency = Annotated[AdaptLabelApp, Depends(_get_app)]


async def _get_engine(app: AppDependency) -> AdaptationEngine:
    return app.engine


async def _read_form(request: Request) -> AsyncIterator[FormData]:
    # Starlette's default limit for a field is too small for the points of one painted slice.
    async with request.form(max_files=2, max_fields=16, max_part_size=MAX_TEXT_BYTES) as form:
        yield form


async def _read_body(request: Request) -> bytes:
    return await request.body()


EngineDependency = Annotated[AdaptationEngine, Depends(_get_engine)]
FormBody = Annotated[FormData, Depends(_read_form)]
RawBody = Annotated[bytes, Depends(_read_body)]


def _parse_json_body(body: RawBody) -> dict[str, Any]:
    return _parse_json_object(body)


def _parse_form_params(form: FormBody) -> dict[str, Any]:
    field = form.get("params")
    return _parse_json_object(field.file.read(MAX_TEXT_BYTES) if isinstance(field, UploadFile) else field)


def _parse_json_object(text: str | bytes | None) -> dict[str, Any]:
    try:
        params = json.loads(text or "{}")
    except (ValueError, RecursionError) as error:
        raise InputError(f"params is not valid JSON: {error}") from None
    if not isinstance(params, dict):
        raise InputError(f"params must be a JSON object, not {type(params).__name__}.")
    return params


JsonBody = Annotated[dict[str, Any], Depends(_parse_json_body)]
FormParams = Annotated[dict[str, Any], Depends(_parse_form_params)]


async def _collect_options(request: Request, json_body: JsonBody) -> dict[str, Any]:
    options = dict(request.query_params) | json_body
    return {name: value for name, value in options.items() if name not in ("image", "client_id")}


# The options in the query and in the JSON body, without the case and the sender.
RequestOptions = Annotated[dict[str, Any], Depends(_collect_options)]


def _identify_annotator(request: Request, app: AdaptLabelApp, client_id: object) -> str:
    """Return the proxy's login, else `client_id`, else the query's `client_id`, else the cookie's name, else ""."""
    login = request.headers.get(USER_HEADER) if app.config.proxy_host else None
    annotator_id = login or client_id or request.query_params.get("client_id") or get_anonymous_name(request)
    if isinstance(annotator_id, str) and len(annotator_id) <= MAX_ANNOTATOR_ID_LENGTH and annotator_id.isprintable():
        return annotator_id
    raise InputError(f"client_id must be one line of at most {MAX_ANNOTATOR_ID_LENGTH} characters.")


async def _get_query_annotator(request: Request, app: AppDependency) -> str:
    return _identify_annotator(request, app, None)


async def _get_json_annotator(request: Request, app: AppDependency, params: JsonBody) -> str:
    return _identify_annotator(request, app, params.get("client_id"))


async def _get_form_annotator(request: Request, app: AppDependency, params: FormParams) -> str:
    return _identify_annotator(request, app, params.get("client_id"))


# The sender's name. The first does not read the body, and the others also take `client_id` from it.
AnnotatorDependency = Annotated[str, Depends(_get_query_annotator)]
JsonAnnotatorDependency = Annotated[str, Depends(_get_json_annotator)]
FormAnnotatorDependency = Annotated[str, Depends(_get_form_annotator)]


@contextmanager
def save_upload(form: FormData, field_name: str, cache_directory: Path) -> Iterator[Path]:
    """Yield a temporary copy of an uploaded image, under a name that the client does not choose.

    Args:
        form: The request's form.
        field_name: The field that holds the file.
        cache_directory: Where the copy is made.

    Raises:
        InputError: If the field does not hold exactly one file with an image suffix.
    """
    uploads = form.getlist(field_name)
    if len(uploads) != 1 or not isinstance(uploads[0], UploadFile):
        raise InputError(f"Send exactly one file, as the form field {field_name!r}.")
    upload = uploads[0]
    file_name = (upload.filename or "").lower()
    suffix = next((suffix for suffix in IMAGE_SUFFIXES if file_name.endswith(suffix)), None)
    if suffix is None:
        raise InputError(f"The name of the file in {field_name!r} must end in one of: {', '.join(IMAGE_SUFFIXES)}.")

    with tempfile.TemporaryDirectory(dir=cache_directory) as temporary_directory:
        path = Path(temporary_directory, f"upload{suffix}")
        with path.open("wb") as copy:
            shutil.copyfileobj(upload.file, copy)
        yield path
