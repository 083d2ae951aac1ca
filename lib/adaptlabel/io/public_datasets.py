"""Public labeled datasets, converted from their publishers' layout to studies directories."""

import json
import tempfile
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pooch
import SimpleITK

from adaptlabel.data.scan import Mask, Scan
from adaptlabel.io.images import read_scan, write_volume
from adaptlabel.io.itk import convert_itk_image
from adaptlabel.io.scan_sources import FINAL_LABEL_DIRECTORY
from adaptlabel.utils.errors import InputError, get_choice
from adaptlabel.utils.progress import is_progress_enabled
from adaptlabel.utils.resources import SAMPLE_DATA_DIRECTORY

# For each studies directory: the series, and the series whose file names the label PNGs have.
CHAOS_SERIES = {
    "t1_in": ("T1DUAL/DICOM_anon/InPhase", "T1DUAL/DICOM_anon/InPhase"),
    "t1_out": ("T1DUAL/DICOM_anon/OutPhase", "T1DUAL/DICOM_anon/InPhase"),
    "t2spir": ("T2SPIR/DICOM_anon", "T2SPIR/DICOM_anon"),
}
CHAOS_GRAY_LEVELS_PER_CLASS = 63
SPINAL_CORD_SITES = {
    "sub-10062Ses1": "ceitec_3T",
    "sub-10062Ses2": "ceitec_3T",
    "sub-9418": "ucl_3T",
    "sub-9669": "juntendo_3T",
    "sub-9709Ses1": "milan_1p5T",
    "sub-9709Ses2": "milan_1p5T",
}
GRAY_MATTER_VALUE = 2


@dataclass(frozen=True)
class DatasetInfo:
    """An entry of the dataset catalog."""

    description: str
    url: str
    credit: str
    license: str

    def __str__(self) -> str:
        return f"{self.description}\n  Credit: {self.credit}\n  Licence: {self.license}"


class ConvertedCase(NamedTuple):
    """A scan and its ground truth, with the name of the studies directory that gets them."""

    directory_name: str
    case_id: str
    scan: Scan
    ground_truth: Mask


def load_catalog() -> dict[str, DatasetInfo]:
    """Return the datasets that `fetch_dataset` knows, by name."""
    entries = json.loads((SAMPLE_DATA_DIRECTORY / "catalogue.json").read_bytes())
    return {
        name: DatasetInfo(entry["description"], entry["url"], entry["credit"], entry["licence"])
        for name, entry in entries.items()
    }


def fetch_dataset(name: str, output_directory: Path, *, source: str | None = None) -> Counter[Path]:
    """Download a dataset, and write it as studies directories under `output_directory / name`.

    Args:
        name: A key of the catalog.
        output_directory: The parent of the dataset's directory.
        source: A URL, a zip archive or an unpacked directory to use in place of the publisher's URL.

    Returns:
        The number of cases in each studies directory.

    Raises:
        InputError: If `name` is unknown, or `source` is unavailable or holds no case.
    """
    dataset_info = get_choice("dataset", name, load_catalog())
    source = source or dataset_info.url
    case_counts: Counter[Path] = Counter()
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = _unpack_source(source, Path(temporary_directory))
        for case in _CONVERTERS[name](root):
            studies_directory = output_directory / name / case.directory_name
            file_name = f"{case.case_id}.nii.gz"
            write_volume(studies_directory / file_name, case.scan.voxels, case.scan)
            write_volume(studies_directory / FINAL_LABEL_DIRECTORY / file_name, case.ground_truth, case.scan)
            case_counts[studies_directory] += 1
    if not case_counts:
        raise InputError(f"{source} holds no labeled {name} case in the publisher's layout.")
    (output_directory / name / "CREDIT.txt").write_text(f"{dataset_info}\n", encoding="utf-8")
    return case_counts


def _convert_chaos(root: Path) -> Iterator[ConvertedCase]:
    for t1_label_directory in sorted(root.rglob("T1DUAL/Ground")):
        patient_directory = t1_label_directory.parents[1]
        for directory_name, (image_series, naming_series) in CHAOS_SERIES.items():
            if not (patient_directory / image_series).is_dir():
                continue
            label_directory = patient_directory / image_series.partition("/")[0] / "Ground"
            naming_paths = _list_slices(patient_directory / naming_series)
            gray_levels = _stack_slices([label_directory / f"{path.stem}.png" for path in naming_paths]).voxels
            ground_truth = np.rint(gray_levels / CHAOS_GRAY_LEVELS_PER_CLASS).astype(np.uint8)
            scan = _stack_slices(_list_slices(patient_directory / image_series))
            yield ConvertedCase(directory_name, f"chaos_{patient_directory.name:0>2}", scan, ground_truth)


def _convert_spinal_cord(root: Path) -> Iterator[ConvertedCase]:
    for subject, site_name in SPINAL_CORD_SITES.items():
        file_names = [f"{subject}_run-1_T2starw{suffix}.nii.gz" for suffix in ("", "_seg-manual", "_gmseg-manual")]
        paths = [path for file_name in file_names for path in root.rglob(file_name)]
        if len(paths) != len(file_names):
            continue
        scan, cord, gray_matter = map(read_scan, paths)
        ground_truth = np.where(gray_matter.voxels > 0.5, GRAY_MATTER_VALUE, cord.voxels > 0.5).astype(np.uint8)
        yield ConvertedCase(site_name, subject, scan, ground_truth)


_CONVERTERS: dict[str, Callable[[Path], Iterator[ConvertedCase]]] = {
    "chaos": _convert_chaos,
    "spinal-cord": _convert_spinal_cord,
}


def _unpack_source(source: str, temporary_directory: Path) -> Path:
    """Return the directory that holds the contents of `source`."""
    if Path(source).is_dir():
        return Path(source)
    is_url = source.startswith(("http://", "https://"))
    unpacked_directory = temporary_directory / "dataset"
    try:
        archive_path = _download_archive(source, temporary_directory) if is_url else source
        with zipfile.ZipFile(archive_path) as archive:
            archive.extractall(unpacked_directory)
    except (OSError, zipfile.BadZipFile) as error:
        advice = " A copy on disk works as the source too." if is_url else ""
        raise InputError(f"Cannot get a zip archive from {source}: {error}.{advice}") from error
    return unpacked_directory


def _download_archive(url: str, directory: Path) -> Path:
    """Unlike `pooch.retrieve`, the downloader logs nothing."""
    archive_path = directory / "dataset.zip"
    pooch.HTTPDownloader(progressbar=is_progress_enabled())(url, str(archive_path), None)
    return archive_path


def _list_slices(series_directory: Path) -> list[Path]:
    """Return the DICOM files in `series_directory`, sorted by position."""
    return [Path(name) for name in SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(series_directory))]


def _stack_slices(paths: list[Path]) -> Scan:
    try:
        return convert_itk_image(SimpleITK.ReadImage(paths))
    except RuntimeError as error:
        raise InputError(f"Cannot read the slices in {paths[0].parent if paths else 'an empty directory'}.") from error
