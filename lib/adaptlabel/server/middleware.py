"""Access control: who may call the server, which stock routes stay open, and how large a request may be."""

import ipaddress
import re

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

USER_HEADER = "x-remote-user"
MAX_UPLOAD_BYTES = 4 << 30
MAX_TEXT_BYTES = 64 << 20
MAX_ACTIVE_REQUESTS = 32
# These stock routes run other code, replace weights, expose requests, or load scripts from other hosts.
DISABLED_PATH_PATTERN = re.compile(
    r"/(logs|model|batch|scoring|infer/wsi|infer/wsi_v2|docs|openapi.json|datastore/dataset)(/|$)"
)
# Viewers poll GET /train, which has no side effect.
READ_ONLY_PATH_PREFIXES = ("/train", "/proxy")
UNAUTHENTICATED_PATHS = ("/auth/", "/auth/token")
READ_METHODS = ("GET", "HEAD")
RATE_LIMITED_METHODS = ("POST", "PUT")


class AccessControlMiddleware:
    """Restricts the stock server, which has no login, listens on every address and accepts every origin.

    Args:
        app: The wrapped application.
        proxy_host: The Host header of requests from a reverse proxy on this machine, or "" if there is none.
    """

    def __init__(self, app: ASGIApp, proxy_host: str = "") -> None:
        self._app = app
        self._proxy_host = proxy_host
        self._active_request_count = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return

        headers = Headers(scope=scope)
        is_upload = headers.get("content-type", "").startswith("multipart/")
        max_bytes = MAX_UPLOAD_BYTES if is_upload else MAX_TEXT_BYTES
        rejection = self._build_rejection(scope, headers, max_bytes)
        if rejection is not None:
            await rejection(scope, receive, send)
            return

        increment = 1 if scope["method"] in RATE_LIMITED_METHODS else 0
        self._active_request_count += increment
        try:
            await self._app(scope, _limit_body_size(receive, max_bytes), send)
        finally:
            self._active_request_count -= increment

    def _build_rejection(self, scope: Scope, headers: Headers, max_bytes: int) -> Response | None:
        violation = self._find_host_violation(scope, headers) or _find_origin_violation(scope, headers)
        violation = violation or _find_route_violation(scope)
        if violation:
            return JSONResponse({"detail": violation}, 403)
        if int(headers.get("content-length", 0)) > max_bytes:
            return JSONResponse({"detail": _describe_size_limit(max_bytes)}, 413)
        if scope["method"] in RATE_LIMITED_METHODS and self._active_request_count >= MAX_ACTIVE_REQUESTS:
            detail = f"{MAX_ACTIVE_REQUESTS} requests are already in progress. Retry shortly."
            return JSONResponse({"detail": detail}, 429, {"Retry-After": "2"})
        return None

    def _find_host_violation(self, scope: Scope, headers: Headers) -> str | None:
        peer_address = scope["client"][0] if scope.get("client") else ""
        if not _is_loopback(peer_address):
            return "This server accepts only loopback connections. To serve a department, see docs/security.md."

        host = headers.get("host", "").lower()
        if self._proxy_host and host == self._proxy_host:
            if headers.get(USER_HEADER) or scope["path"] in UNAUTHENTICATED_PATHS:
                return None
            return "The proxy must authenticate each user, and send the name in the X-Remote-User header."

        host_name = re.sub(r":\d+$", "", host).strip("[]")
        if not _is_loopback(host_name):
            return "The Host header must be a loopback name: localhost or 127.0.0.1."
        return None


def _find_origin_violation(scope: Scope, headers: Headers) -> str | None:
    host = headers.get("host", "").lower()
    origin_host = headers.get("origin", f"//{host}").lower().partition("//")[2]
    # Browsers fetch images and scripts without an Origin header. A link to one of this server's pages is allowed.
    is_navigation = scope["method"] in READ_METHODS and headers.get("sec-fetch-dest") == "document"
    is_from_other_site = headers.get("sec-fetch-site") in ("cross-site", "same-site")
    if origin_host != host or (is_from_other_site and not is_navigation):
        return "Cross-origin requests are not allowed."
    return None


def _find_route_violation(scope: Scope) -> str | None:
    path = scope["path"]
    is_forbidden_write = path.startswith(READ_ONLY_PATH_PREFIXES) and scope["method"] not in READ_METHODS
    if DISABLED_PATH_PATTERN.match(path) or is_forbidden_write:
        return "This route is disabled. adaptlabel learns from answers, inside the serving process."
    return None


def _limit_body_size(receive: Receive, max_bytes: int) -> Receive:
    """Count bytes as they arrive, since a chunked body has no Content-Length."""
    received_bytes = 0

    async def receive_within_limit() -> Message:
        nonlocal received_bytes
        message = await receive()
        received_bytes += len(message.get("body", b""))
        if received_bytes > max_bytes:
            raise HTTPException(413, _describe_size_limit(max_bytes))
        return message

    return receive_within_limit


def _describe_size_limit(max_bytes: int) -> str:
    return f"The request body may have at most {max_bytes >> 20:,} MB."


def _is_loopback(host_name: str) -> bool:
    if host_name == "localhost":
        return True
    try:
        return ipaddress.ip_address(host_name.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return False
