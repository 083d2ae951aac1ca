"""NIfTI files, through nibabel. SimpleITK would refuse slightly sheared axes and hide NaN.

A scan's position is its sform, or its qform if the sform code is 0. ITK may choose the other form, so a volume that is
written for a scan gets both forms of that scan.
"""

from pathlib import Path

import nibabel
import numpy as np

from adaptlabel.data.scan import Scan, check_size
from adaptlabel.io.units import convert_to_millimeters

FORM_TOLERANCE_MM = 1e-3
_SPATIAL_UNIT_BITS = 0b111
_GEOMETRY_FIELDS = (
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z", "xyzt_units"),
)


def read_nifti(path: Path) -> Scan:
    """Read the NIfTI file at `path`, and convert its declared unit to millimeters."""
    image = nibabel.load(path, mmap=False)
    if not isinstance(image, nibabel.Nifti1Image):
        raise ValueError("it is not a NIfTI volume")
    check_size(image.shape, path.name)
    header = image.header
    unit = str(nibabel.nifti1.unit_codes.label.get(int(header["xyzt_units"]) & _SPATIAL_UNIT_BITS, ""))
    affine = convert_to_millimeters(image.affine, unit)
    return Scan(np.asarray(image.dataobj), affine, header, itk_affine=_find_itk_affine(path, header, unit))


def write_nifti(path: Path, voxels: np.ndarray, scan: Scan) -> None:
    """Write `voxels`, shape (I, J, K), to `path` with the geometry of `scan`."""
    if isinstance(scan.header, nibabel.Nifti1Header):
        header = nibabel.Nifti1Header()
        header.set_data_shape(voxels.shape)
        header["pixdim"][:4] = scan.header["pixdim"][:4]
        for field_name in _GEOMETRY_FIELDS:
            header[field_name] = scan.header[field_name]
        image = nibabel.Nifti1Image(voxels, None, header, dtype=voxels.dtype)
    else:
        image = nibabel.Nifti1Image(voxels, scan.affine, dtype=voxels.dtype)
        image.header.set_xyzt_units("mm")
        if _is_sheared(scan.affine):
            # ITK refuses a sheared sform unless there is a qform, which holds the slices' own axes.
            image.header.set_qform(_remove_shear(scan.affine), code="scanner")
    nibabel.save(image, path)


def _find_itk_affine(path: Path, header: nibabel.Nifti1Header, unit: str) -> np.ndarray | None:
    """Return the affine that ITK reads if `header` has no coded form or two that differ, and otherwise None."""
    if bool(header["qform_code"]) != bool(header["sform_code"]):
        return None
    if header["qform_code"]:
        try:
            qform = header.get_qform()
        except (ValueError, nibabel.spatialimages.HeaderDataError):
            return None
        if np.allclose(qform, header.get_sform(), atol=FORM_TOLERANCE_MM):
            return None
        # ITK cannot use a sheared sform, and would print a warning about it.
        if _is_sheared(header.get_sform()):
            return convert_to_millimeters(qform, unit)
    from adaptlabel.io.itk import read_nifti_affine

    return read_nifti_affine(path)


def _is_sheared(affine: np.ndarray) -> bool:
    return not np.allclose(affine, _remove_shear(affine), atol=FORM_TOLERANCE_MM)


def _remove_shear(affine: np.ndarray) -> np.ndarray:
    """Return `affine` with its third axis projected on the normal of the first two."""
    normal = np.cross(affine[:3, 0], affine[:3, 1])
    orthogonal_affine = affine.astype(float)
    orthogonal_affine[:3, 2] = normal * (affine[:3, 2] @ normal) / (normal @ normal)
    return orthogonal_affine
