"""Masks, points and tensors as blobs. Reading a blob verifies its checksum."""

import hashlib
import zlib

import numpy as np
import safetensors.torch
import torch

from adaptlabel.data.scan import Mask
from adaptlabel.methods.base import TensorDict
from adaptlabel.storage.errors import DamagedStoreError

_COMPRESSION_LEVEL = 1


def pack_mask(mask: Mask, translation: bytes | None = None) -> bytes:
    """Compress `mask`, of any shape, after mapping its values through the 256-byte table `translation`."""
    voxel_bytes = mask.astype(np.uint8, copy=False).tobytes("F")
    return zlib.compress(voxel_bytes.translate(translation), _COMPRESSION_LEVEL)


def unpack_mask(blob: bytes, shape: tuple[int, ...], subject: str, translation: bytes | None = None) -> Mask:
    """Return the read-only mask of `shape` in `blob`, mapped through `translation`. An error names `subject`."""
    voxel_bytes = decompress(blob, subject).translate(translation)
    return np.frombuffer(voxel_bytes, np.uint8).reshape(shape, order="F")


def compute_mask_digest(mask: Mask) -> str:
    """Return a hash of the voxels of `mask` that does not depend on its memory order."""
    return hashlib.sha256(np.asfortranarray(mask).T.data).hexdigest()[:32]


def pack_points(points: np.ndarray) -> bytes:
    """Compress `points`, shape (N, 3). Differences between neighbors repeat, so a whole volume takes kilobytes."""
    differences = np.diff(points, axis=0, prepend=0).astype("<i4")
    return zlib.compress(differences.tobytes(), _COMPRESSION_LEVEL)


def unpack_points(blob: bytes, subject: str) -> np.ndarray:
    """Return the points in `blob`, shape (N, 3). An error names `subject`."""
    differences = np.frombuffer(decompress(blob, subject), "<i4").reshape(-1, 3)
    return differences.cumsum(axis=0, dtype=np.int64)


def pack_state(state: TensorDict) -> bytes:
    """Return `state` in safetensors format.

    Raises:
        FloatingPointError: If a tensor holds NaN or infinity.
    """
    tensors = {name: tensor.cpu().clone(memory_format=torch.contiguous_format) for name, tensor in state.items()}
    if not _is_finite(tensors):
        raise FloatingPointError("the update made weights that are not finite")
    return safetensors.torch.save(tensors)


def unpack_state(blob: bytes, device: torch.device) -> TensorDict:
    """Return the tensors in `blob`, on `device`."""
    return {name: tensor.to(device) for name, tensor in safetensors.torch.load(blob).items()}


def unpack_verified_state(blob: bytes, checksum: int, subject: str, device: torch.device) -> TensorDict:
    """Return the tensors in `blob`, on `device`, if its CRC-32 is `checksum`. An error names `subject`."""
    if zlib.crc32(blob) != checksum:
        raise _build_damage_error(subject, "checksum mismatch")
    # Damage that predates the migration from format 1 has a matching checksum.
    try:
        state = unpack_state(blob, device)
    except safetensors.SafetensorError as error:
        raise _build_damage_error(subject, str(error)) from error
    if not _is_finite(state):
        raise _build_damage_error(subject, "values that are not finite")
    return state


def decompress(blob: bytes, subject: str) -> bytes:
    """Return the content of the zlib stream `blob`. An error names `subject`."""
    try:
        return zlib.decompress(blob)
    except zlib.error as error:
        raise _build_damage_error(subject, str(error)) from error


def _is_finite(state: TensorDict) -> bool:
    return all(tensor.isfinite().all() for tensor in state.values() if tensor.is_floating_point())


def _build_damage_error(subject: str, cause: str) -> DamagedStoreError:
    return DamagedStoreError(f"The store is damaged in {subject} ({cause}).")
