"""What `monai_label_patch` assumes of MONAI Label and Starlette. Review the patch if an upgrade fails one of these."""

import pytest
import requests
from fastapi.routing import APIRoute
from monailabel.app import app as stock_application
from monailabel.config import settings as monai_label_settings

from adaptlabel.server.middleware import DISABLED_PATH_PATTERN, READ_ONLY_PATH_PREFIXES
from adaptlabel.server.monai_label_patch import check_stock_settings
from adaptlabel.server.routes import list_routers
from adaptlabel.utils.errors import InputError

# Each was reviewed: it only reads, through the app or its datastore.
PASSED_THROUGH_ROUTES = {
    "HEAD /datastore/image",
    "HEAD /datastore/label",
}
# These reach a method of the datastore that raises.
UNSUPPORTED_ROUTES = {
    "DELETE /datastore/image",
    "DELETE /datastore/label",
    "PUT /datastore/image/info",
    "PUT /datastore/label/info",
}


def test_every_stock_route_is_reviewed():
    replaced_routes = {
        f"{method} {route.path}"
        for router in list_routers(behind_proxy=False)
        for route in router.routes
        if isinstance(route, APIRoute)
        for method in route.methods
    }
    reachable_routes = {
        f"{method.upper()} {path}"
        for path, operations in stock_application.openapi()["paths"].items()
        for method in operations
        if not DISABLED_PATH_PATTERN.match(path) and (method == "get" or not path.startswith(READ_ONLY_PATH_PREFIXES))
    }

    assert reachable_routes - replaced_routes == PASSED_THROUGH_ROUTES | UNSUPPORTED_ROUTES


@pytest.mark.parametrize("route", sorted(UNSUPPORTED_ROUTES))
def test_unsupported_route_is_rejected(server, route):
    method, path = route.split()
    query = {"id": "a", "image": "a", "label": "a", "tag": "final"}

    assert requests.request(method, server.url + path, params=query).status_code == 400


def test_replacement_precedes_stock_route(server):
    assert requests.get(server.url, allow_redirects=False).headers["location"] == "/review"


def test_error_handler_covers_stock_route(server):
    response = requests.head(f"{server.url}/datastore/image", params={"image": "unknown"})

    assert response.status_code == 404


def test_middleware_precedes_stock_cors(server):
    headers = {"Origin": "http://other.example", "Access-Control-Request-Method": "GET"}

    assert requests.options(f"{server.url}/info/", headers=headers).status_code == 403


def test_stock_static_files_remain(server):
    assert "javascript" in requests.get(f"{server.url}/ohif/app-config.js").headers["content-type"]


def test_reload_keeps_running_app(server):
    requests.post(f"{server.url}/reload").raise_for_status()

    assert requests.get(f"{server.url}/info/").ok


def test_route_prefix_is_rejected(monkeypatch):
    monkeypatch.setattr(monai_label_settings, "MONAI_LABEL_API_STR", "/api")

    with pytest.raises(InputError, match="MONAI_LABEL_API_STR='/api'"):
        check_stock_settings()
