"""A scan's geometry and intensities, and heat maps. Intensities travel as little-endian 16-bit codes."""

import zlib
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import Depends, Query, Response
from fastapi.responses import StreamingResponse

from adaptlabel.server.dependencies import EngineDependency, create_user_router
from adaptlabel.server.routes.review.dependencies import API_PREFIX, ScanDependency
from adaptlabel.utils.errors import InputError

MAX_CODE = 65535
# A prime, so that the stride of the sample rarely shares a factor with the length of a row.
SAMPLE_SIZE = 100_003
WINDOW_PERCENTILES = (0.5, 99.5)
# Codes cover this many window widths on each side of the window. Intensities further out are clipped.
CODED_WINDOW_COUNT = 8
CHUNK_VOXEL_COUNT = 1 << 20
BINARY_TYPE = "application/octet-stream"

Axis = Annotated[int, Query(ge=0, le=2)]
Offset = Annotated[float, Query(allow_inf_nan=False)]
Scale = Annotated[float, Query(gt=0, allow_inf_nan=False)]

router = create_user_router(API_PREFIX)


def _get_channel(loaded_scan: ScanDependency, channel: Annotated[int, Query(ge=0)]) -> np.ndarray:
    channels = loaded_scan.scan.channels
    if channel >= len(channels):
        raise InputError(f"channel={channel} does not exist: the scan has {len(channels)}.")
    return channels[channel]


ChannelDependency = Annotated[np.ndarray, Depends(_get_channel)]


@router.get("/scan")
def get_scan_info(loaded_scan: ScanDependency) -> dict[str, Any]:
    """Return the geometry of `loaded_scan`, and the display window and coding of each channel."""
    scan = loaded_scan.scan
    return {
        "fingerprint": scan.fingerprint,
        "shape": scan.shape,
        "affine": scan.affine.tolist(),
        "slice_axis": loaded_scan.slice_axis,
        "channels": [compute_intensity_coding(channel) for channel in scan.channels],
    }


@router.get("/slice")
def get_slice(
    voxels: ChannelDependency, column_axis: Axis, row_axis: Axis, index: int, offset: Offset, scale: Scale
) -> Response:
    """Return slice `index` of `voxels` in the plane of `column_axis` and `row_axis`, row by row."""
    if column_axis == row_axis:
        raise InputError(f"column_axis and row_axis must differ, but both are {row_axis}.")
    slices = np.moveaxis(voxels, (row_axis, column_axis), (1, 2))
    if not 0 <= index < len(slices):
        raise InputError(f"index={index} is outside the scan's {len(slices)} slices.")
    return Response(_encode_intensities(slices[index], offset, scale), media_type=BINARY_TYPE)


@router.get("/voxels")
def stream_voxels(voxels: ChannelDependency, offset: Offset, scale: Scale) -> StreamingResponse:
    """Return all `voxels` in the order of their flat indices, without a second copy of the scan in memory."""
    slices_per_chunk = max(1, CHUNK_VOXEL_COUNT // voxels[:, :, 0].size)

    def generate_chunks() -> Iterator[bytes]:
        for start in range(0, voxels.shape[2], slices_per_chunk):
            yield _encode_intensities(voxels[:, :, start : start + slices_per_chunk].T, offset, scale)

    return StreamingResponse(generate_chunks(), media_type=BINARY_TYPE)


@router.get("/heatmap")
def get_heatmap(
    engine: EngineDependency, loaded_scan: ScanDependency, kind: Literal["uncertainty", "saliency"]
) -> Response:
    """Return the heat map `kind` of `loaded_scan`, with one byte a voxel."""
    levels = (engine.compute_heatmap(loaded_scan, kind) * 255).astype(np.uint8)
    content = zlib.compress(levels.tobytes("F"), level=1)
    return Response(content, media_type=BINARY_TYPE, headers={"Content-Encoding": "deflate"})


def compute_intensity_coding(voxels: np.ndarray) -> dict[str, Any]:
    """Return the display `window` of `voxels`, shape (I, J, K), and their coding: intensity = offset + scale * code.

    Integer intensities that span at most 16 bits, such as Hounsfield units, are coded exactly.
    """
    sample = voxels.ravel("K")[:: 1 + voxels.size // SAMPLE_SIZE]
    minimum = float(voxels.min())
    maximum = float(voxels.max())
    window_low, window_high = np.percentile(sample, WINDOW_PERCENTILES).tolist()
    if window_low == window_high:
        window_low, window_high = minimum, maximum
    window = [window_low, window_high]
    if maximum - minimum <= MAX_CODE and (sample % 1 == 0).all():
        return {"window": window, "offset": minimum, "scale": 1}
    margin = CODED_WINDOW_COUNT * (window_high - window_low)
    coded_low = max(minimum, window_low - margin)
    coded_high = min(maximum, window_high + margin)
    return {"window": window, "offset": coded_low, "scale": (coded_high - coded_low) / MAX_CODE or 1}


def _encode_intensities(intensities: np.ndarray, offset: float, scale: float) -> bytes:
    codes = (intensities.astype(np.float32) - offset) / scale
    return codes.round().clip(0, MAX_CODE).astype("<u2").tobytes()
