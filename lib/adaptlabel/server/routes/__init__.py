"""The HTTP routes."""

from fastapi import APIRouter

from adaptlabel.server.routes import (
    auth,
    cases,
    datastore,
    dicomweb_proxy,
    inference,
    labels,
    ohif,
    review,
    sessions,
    training,
    versions,
)


def list_routers(*, behind_proxy: bool) -> list[APIRouter]:
    """Return the routers to install. The login routes exist only `behind_proxy`."""
    modules = [inference, datastore, sessions, cases, labels, versions, training, review, ohif, dicomweb_proxy]
    if behind_proxy:
        modules.append(auth)
    return [module.router for module in modules]
