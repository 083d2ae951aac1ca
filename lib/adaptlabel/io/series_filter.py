"""Choosing DICOM series by their attributes."""

import re

from pydantic import Field, field_validator

from adaptlabel.io.dicom_headers import SeriesHeader
from adaptlabel.utils.config import BaseConfig


class SeriesFilter(BaseConfig):
    """Selects the DICOM series that become cases. Image files have no such attributes, and always pass."""

    modality: str = Field(default="", description="Comma-separated DICOM modalities, such as MR,CT. Empty means all.")
    series_description: str = Field(
        default="", description="A regular expression to search for in SeriesDescription, ignoring case."
    )

    @field_validator("series_description")
    @classmethod
    def _check_pattern(cls, pattern: str) -> str:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"it must be a regular expression, such as 't2' or 't1.*dixon' ({error})") from None
        return pattern

    def find_skip_reason(self, series: SeriesHeader) -> str | None:
        """Return why `series` is excluded, or None if it is selected."""
        modalities = self.modality.upper().replace(",", " ").split()
        if modalities and series.modality.upper() not in modalities:
            return f"excluded by the filter modality={self.modality!r}"
        # A description that is pasted whole may hold characters such as + or (.
        is_literal_match = self.series_description.casefold() in series.description.casefold()
        if not is_literal_match and not re.search(self.series_description, series.description, re.IGNORECASE):
            return f"excluded by the filter series_description={self.series_description!r}"
        return None
