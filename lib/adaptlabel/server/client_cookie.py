"""A cookie that distinguishes browsers that send no `client_id`, as OHIF does. It grants no access."""

import re
import secrets

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

COOKIE_NAME = "adaptlabel_client"
COOKIE_LIFETIME_SECONDS = 365 * 24 * 3600
TOKEN_BYTES = 4
# A viewer requests one of these first. Issuing the cookie elsewhere would rename a client in the middle of its work.
ENTRY_PATH_PATTERN = re.compile(r"/(info|review|ohif(/[\w-]*)?)/?")
_TOKEN_PATTERN = re.compile(rf"[0-9a-f]{{{2 * TOKEN_BYTES}}}")


def get_anonymous_name(connection: HTTPConnection) -> str:
    """Return the annotator name that the cookie of `connection` stands for, or "" if it has no valid cookie."""
    token = connection.cookies.get(COOKIE_NAME, "")
    return f"anonymous-{token}" if _TOKEN_PATTERN.fullmatch(token) else ""


class ClientCookieMiddleware:
    """Sets the cookie in the responses of `app` to a client that has none."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_entry_request = scope["type"] == "http" and ENTRY_PATH_PATTERN.fullmatch(scope["path"])
        if not is_entry_request or get_anonymous_name(HTTPConnection(scope)):
            await self._app(scope, receive, send)
            return

        async def send_with_cookie(message: Message) -> None:
            if message["type"] == "http.response.start":
                # With SameSite=Strict, a link from another site would omit the cookie, which would then be replaced.
                attributes = f"Max-Age={COOKIE_LIFETIME_SECONDS}; Path=/; HttpOnly; SameSite=Lax"
                cookie = f"{COOKIE_NAME}={secrets.token_hex(TOKEN_BYTES)}; {attributes}"
                MutableHeaders(scope=message).append("set-cookie", cookie)
            await send(message)

        await self._app(scope, receive, send_with_cookie)
