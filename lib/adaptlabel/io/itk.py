"""NRRD, MHA and DICOM pixels, through SimpleITK. It is large, so this module is imported only when needed."""

import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import nrrd
import numpy as np
import SimpleITK

from adaptlabel.data.scan import LPS_RAS, Scan, check_size
from adaptlabel.io.units import convert_to_millimeters

MAX_HEADER_BYTES = 1 << 20
_NRRD_HEADER = re.compile(rb"(NRRD.*?)\n\r?\n", re.DOTALL)
_MHA_HEADER = re.compile(rb"(.*?)^ElementDataFile\s*=\s*LOCAL\r?\n", re.DOTALL | re.MULTILINE)
_DETACHED_DATA_FIELD = re.compile(rb"data ?file\s*[:=]", re.IGNORECASE)


def convert_itk_image(image: SimpleITK.Image) -> Scan:
    """Return `image` as a scan, with a fourth axis or vector components last."""
    voxels = SimpleITK.GetArrayFromImage(image).T
    if image.GetNumberOfComponentsPerPixel() > 1:
        missing_axes = [1] * (3 - image.GetDimension())
        voxels = np.moveaxis(voxels, 0, -1).reshape(*image.GetSize(), *missing_axes, -1)
    return Scan(voxels, _get_affine(image))


def read_nrrd_or_mha(path: Path) -> Scan:
    """Read the NRRD or MHA file at `path`, and convert its declared unit to millimeters."""
    with _open_nrrd_or_mha(path) as reader:
        check_size([*reader.GetSize(), reader.GetNumberOfComponents()], path.name)
        scan = convert_itk_image(reader.Execute())
        unit = _read_nrrd_unit(path) if _is_nrrd(path) else _get_metadata(reader).get("ITK_VoxelUnits", "")
    affine = convert_to_millimeters(scan.affine, unit)
    if np.array_equal(affine, scan.affine):
        return scan
    # ITK ignores the unit of these formats.
    return replace(scan, affine=affine, itk_affine=scan.affine)


def read_metadata(path: Path) -> dict[str, str]:
    """Return the key-value pairs of the NRRD or MHA file at `path`. pynrrd would drop all but ASCII from them."""
    with _open_nrrd_or_mha(path) as reader:
        return _get_metadata(reader)


def read_nifti_affine(path: Path) -> np.ndarray | None:
    """Return the RAS affine that ITK reads from the NIfTI file at `path`, or None if ITK refuses that file."""
    try:
        with _open_reader(path, "NiftiImageIO") as reader:
            return _get_affine(reader)
    except RuntimeError:
        return None


def read_dicom_pixels(path: Path) -> np.ndarray:
    """Return the rescaled pixels of the DICOM file at `path`, shape (frames, rows, columns)."""
    with _provide_utf8_path(path) as file_name:
        return SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(file_name, imageIO="GDCMImageIO"))


def _get_affine(image: SimpleITK.Image | SimpleITK.ImageFileReader) -> np.ndarray:
    dimension = image.GetDimension()
    spatial_dimension = min(dimension, 3)
    axes = np.reshape(image.GetDirection(), (dimension, dimension)) * image.GetSpacing()
    lps_affine = np.eye(4)
    lps_affine[:spatial_dimension, :spatial_dimension] = axes[:3, :3]
    lps_affine[:spatial_dimension, 3] = image.GetOrigin()[:3]
    return LPS_RAS @ lps_affine


def _get_metadata(reader: SimpleITK.ImageFileReader) -> dict[str, str]:
    return {key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys() if key.isascii()}


def _is_nrrd(path: Path) -> bool:
    return path.name.lower().endswith(".nrrd")


def _read_nrrd_unit(path: Path) -> str:
    with path.open("rb") as file:
        # ITK does not report "space units". pynrrd keeps only ASCII, which would turn micrometers into meters.
        header = nrrd.read_header(re.sub(rb"\xc2?\xb5|\xce\xbc", b"u", line) for line in file)
    units = header.get("space units") or header.get("units") or []
    distinct_units = {unit for unit in units[:3] if unit}
    if len(distinct_units) > 1:
        raise ValueError(f"its axes have different units: {units}")
    return next(iter(distinct_units), "")


@contextmanager
def _open_nrrd_or_mha(path: Path) -> Iterator[SimpleITK.ImageFileReader]:
    is_nrrd = _is_nrrd(path)
    header_pattern = _NRRD_HEADER if is_nrrd else _MHA_HEADER
    with path.open("rb") as file:
        header = header_pattern.match(file.read(MAX_HEADER_BYTES))
    # A detached header would have any other file on the machine read as its voxels.
    if not header or _DETACHED_DATA_FIELD.search(header[1]):
        format_name = "NRRD" if is_nrrd else "MHA"
        raise ValueError(f"it must be {format_name}, with its voxels after its header in the same file")
    with _open_reader(path, "NrrdImageIO" if is_nrrd else "MetaImageIO") as reader:
        yield reader


@contextmanager
def _open_reader(path: Path, image_io: str) -> Iterator[SimpleITK.ImageFileReader]:
    with _provide_utf8_path(path) as file_name:
        reader = SimpleITK.ImageFileReader()
        reader.SetImageIO(image_io)
        reader.SetFileName(file_name)
        reader.ReadImageInformation()
        yield reader


@contextmanager
def _provide_utf8_path(path: Path) -> Iterator[str]:
    """Yield `path`, or that of a copy if `path` is not valid UTF-8, on which SimpleITK aborts the process."""
    file_name = str(path)
    if file_name == file_name.encode(errors="replace").decode():
        yield file_name
        return
    suffixes = "".join(suffix for suffix in path.suffixes[-2:] if suffix.isascii())
    with tempfile.TemporaryDirectory() as temporary_directory:
        yield str(shutil.copyfile(path, Path(temporary_directory, f"image{suffixes}")))
