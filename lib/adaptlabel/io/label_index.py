"""Finding the label of a case in a label directory."""

from functools import cached_property
from pathlib import Path

from adaptlabel.io.dicom_labels import read_referenced_series
from adaptlabel.io.file_names import DICOM_SUFFIX, FIRST_CHANNEL_SUFFIX, SEGMENTATION_SUFFIX, parse_case_id
from adaptlabel.utils.errors import InputError


class LabelIndex:
    """A snapshot of the labels in `directory`, which need not exist.

    A label is an image file, a DICOM SEG or a directory, named after its case. A DICOM SEG with any other name belongs
    to the series that it references.
    """

    def __init__(self, directory: Path) -> None:
        self._paths = sorted(directory.glob("[!.]*"))
        self._paths_by_name: dict[str, list[Path]] = {}
        for path in self._paths:
            name = parse_case_id(path) or _parse_other_name(path)
            for alias in {name, name.removesuffix(SEGMENTATION_SUFFIX)} if name else ():
                self._paths_by_name.setdefault(alias, []).append(path)

    def find(self, case_id: str, series_uid: str = "") -> Path | None:
        """Return the label of `case_id`, or None. `series_uid` is the SeriesInstanceUID of a DICOM case.

        Raises:
            InputError: If the case has several labels.
        """
        # nnU-Net names a label without the channel number.
        paths = self._paths_by_name.get(case_id) or self._paths_by_name.get(case_id.removesuffix(FIRST_CHANNEL_SUFFIX))
        if not paths and series_uid:
            paths = self._paths_by_series.get(series_uid)
        if not paths:
            return None
        if len(paths) > 1:
            raise InputError(f"{paths[0].name} and {paths[1].name} are both labels of case {case_id!r}. Keep one.")
        return paths[0]

    @cached_property
    def _paths_by_series(self) -> dict[str, list[Path]]:
        paths_by_series: dict[str, list[Path]] = {}
        for path in self._paths:
            if not parse_case_id(path):
                for series_uid in read_referenced_series(path):
                    paths_by_series.setdefault(series_uid, []).append(path)
        return paths_by_series


def _parse_other_name(path: Path) -> str | None:
    if path.is_dir():
        return path.name
    return path.stem if path.suffix.lower() == DICOM_SUFFIX else None
