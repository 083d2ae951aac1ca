"""The review page's files, and the routes under /review/api, which are private to the page."""

from fastapi import APIRouter

from adaptlabel.server.routes.review import annotations, files, images, masks, status, worklist

router = APIRouter()
for module in (annotations, files, images, masks, status, worklist):
    router.include_router(module.router)
