"""The page's HTML, scripts, styles and icons."""

from pathlib import Path

from fastapi.responses import FileResponse, RedirectResponse

from adaptlabel.server.dependencies import create_user_router
from adaptlabel.utils.errors import get_choice

STATIC_DIRECTORY = Path(__file__).parents[2] / "static"
STATIC_FILES = {
    path.relative_to(STATIC_DIRECTORY).as_posix(): path for path in STATIC_DIRECTORY.rglob("*") if path.is_file()
}
RESPONSE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'",
    "Cache-Control": "no-cache",
}

router = create_user_router()


@router.get("/")
def redirect_to_page() -> RedirectResponse:
    """Redirect to the review page."""
    return RedirectResponse("/review")


@router.get("/review")
@router.get("/review/")
def get_page() -> FileResponse:
    """Return the review page."""
    return get_static_file("index.html")


@router.get("/review/page/{name:path}")
def get_static_file(name: str) -> FileResponse:
    """Return the file `name` of the static directory."""
    return FileResponse(get_choice("file", name, STATIC_FILES), headers=RESPONSE_HEADERS)
