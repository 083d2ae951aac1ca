"""The only code that modifies MONAI Label's web application, which has no extension interface.

It relies on internals of MONAI Label, Starlette and uvicorn, whose versions are pinned for that reason.
`tests/e2e/test_monai_label_contract.py` checks each assumption.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from fastapi import APIRouter
from monailabel.app import app as application
from monailabel.config import settings as monai_label_settings

from adaptlabel.server.client_cookie import ClientCookieMiddleware
from adaptlabel.server.error_responses import STATUS_CODES, build_error_response
from adaptlabel.server.middleware import AccessControlMiddleware
from adaptlabel.utils.errors import AdaptLabelError, InputError

# These log whole requests and responses, which contain patient ids and file names.
REQUEST_LOGGER_NAMES = ("uvicorn.access", "monailabel.endpoints", "monailabel.utils.sessions", "dicomweb_client")


def check_stock_settings() -> None:
    """Raise `InputError` for a setting that would move the stock routes away from their replacements and filters."""
    if prefix := monai_label_settings.MONAI_LABEL_API_STR:
        raise InputError(f"MONAI_LABEL_API_STR={prefix!r} is not supported. Unset it.")


def patch_application(routers: Sequence[APIRouter], proxy_host: str) -> None:
    """Add routes, error responses and access control to the application, which has already started.

    Args:
        routers: Their routes take precedence over stock routes with the same path and method.
        proxy_host: The Host header of requests from a reverse proxy, or "".
    """
    stock_routes = list(application.router.routes)
    application.router.routes.clear()
    for router in routers:
        application.include_router(router)
    # Starlette uses the first route that matches.
    application.router.routes.extend(stock_routes)

    for exception_type in STATUS_CODES:
        application.add_exception_handler(exception_type, build_error_response)
    # `add_middleware` raises after startup, and exception handlers take effect only when the stack is built.
    stock_stack = application.build_middleware_stack()
    application.middleware_stack = AccessControlMiddleware(ClientCookieMiddleware(stock_stack), proxy_host)

    for logger_name in REQUEST_LOGGER_NAMES:
        logging.getLogger(logger_name).setLevel(logging.ERROR)


@contextmanager
def shorten_startup_errors() -> Iterator[None]:
    """Make uvicorn log only the message of an expected exception that leaves the block, and not its traceback.

    `monailabel start_server` creates the app inside the ASGI lifespan, whose failure uvicorn logs as one record.
    """
    try:
        yield
    except (AdaptLabelError, OSError) as error:
        message = f"Error: {error}"

        def replace_traceback(record: logging.LogRecord) -> bool:
            if "Traceback (most recent call last)" in record.getMessage():
                record.msg = message
                record.args = ()
            return True

        logging.getLogger("uvicorn.error").addFilter(replace_traceback)
        raise
