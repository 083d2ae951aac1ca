"""OHIF's read access to the archive.

The stock proxy blocks the event loop, drops query strings, and forwards any path and any method.
"""

import re

from fastapi import Request, Response

from adaptlabel.io.dicomweb import DicomWebSource
from adaptlabel.server.dependencies import EngineDependency, create_user_router
from adaptlabel.utils.errors import NotFoundError

DICOMWEB_PATH_PATTERN = re.compile(r"(?:qido/|wado/)?((?:studies|series|instances)(?:/\w[\w.,]*)*)", re.ASCII)

router = create_user_router()


@router.get("/proxy/dicom/{path:path}")
def forward_to_archive(engine: EngineDependency, request: Request, path: str) -> Response:
    """Forward the GET `request` to the DICOMweb resource at `path`."""
    if not isinstance(engine.scan_source, DicomWebSource):
        raise NotFoundError("This server reads a directory. OHIF requires the studies to be a DICOMweb URL.")
    match = DICOMWEB_PATH_PATTERN.fullmatch(path)
    if match is None:
        raise NotFoundError(f"{path!r:.80} is not a DICOMweb path.")
    response = engine.scan_source.client.forward_get(match[1], request.url.query, request.headers.get("accept"))
    return Response(response.content, response.status_code, media_type=response.headers.get("content-type"))
