"""What the page's private routes share."""

from typing import Annotated

from fastapi import Depends, Query

from adaptlabel.data.scan import Mask
from adaptlabel.engine.scan_cache import LoadedScan
from adaptlabel.server.dependencies import EngineDependency, RawBody
from adaptlabel.server.routes.review.encoding import decode_mask
from adaptlabel.server.schemas import MAX_ROW_ID
from adaptlabel.utils.errors import InputError

API_PREFIX = "/review/api"
RowId = Annotated[int, Query(ge=0, lt=MAX_ROW_ID)]


def _load_scan(engine: EngineDependency, image: str, fingerprint: str | None = None) -> LoadedScan:
    loaded_scan = engine.load_scan(image)
    if fingerprint not in (None, loaded_scan.scan.fingerprint):
        raise InputError(f"The scan of case {image!r} was replaced after the page opened it. Open the case again.")
    return loaded_scan


# The scan of the case `image`. If the query has a `fingerprint`, it must be that scan's.
ScanDependency = Annotated[LoadedScan, Depends(_load_scan)]


def _decode_mask_body(engine: EngineDependency, loaded_scan: ScanDependency, body: RawBody) -> Mask:
    return decode_mask(body, loaded_scan.scan.shape, engine.model.values)


# The mask on the page's screen, from the request's body.
MaskBody = Annotated[Mask, Depends(_decode_mask_body)]
