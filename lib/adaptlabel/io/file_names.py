"""What the name of an image file says: its format, its case and its channel."""

from pathlib import Path

NIFTI_SUFFIXES = (".nii.gz", ".nii")
IMAGE_SUFFIXES = (*NIFTI_SUFFIXES, ".nrrd", ".mha")
DICOM_SUFFIX = ".dcm"
# Slicer saves CASE.seg.nrrd.
SEGMENTATION_SUFFIX = ".seg"
# As in nnU-Net, CASE_0000 stands for CASE_0001 and further channels too.
FIRST_CHANNEL_SUFFIX = "_0000"


def parse_case_id(path: Path) -> str | None:
    """Return the name of `path` without its suffix, or None if it is hidden or not an image file's name."""
    if path.name.startswith("."):
        return None
    for suffix in IMAGE_SUFFIXES:
        if path.name.lower().endswith(suffix):
            return path.name[: -len(suffix)]
    return None


def get_channel_path(path: Path, channel_index: int) -> Path | None:
    """Return the file of channel `channel_index` if `path` is named like a first channel, or else None."""
    case_id = parse_case_id(path) or ""
    if not case_id.endswith(FIRST_CHANNEL_SUFFIX):
        return None
    stem = case_id.removesuffix(FIRST_CHANNEL_SUFFIX)
    suffix = path.name.removeprefix(case_id)
    return path.with_name(f"{stem}_{channel_index:04}{suffix}")


def find_channel_files(path: Path, channel_count: int) -> list[Path]:
    """Return the `channel_count` numbered files that `path` stands for, or `[path]` if it is not numbered."""
    further_paths = (get_channel_path(path, channel_index) for channel_index in range(1, channel_count))
    return [path, *filter(None, further_paths)]
