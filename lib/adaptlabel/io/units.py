"""Units of length that image headers declare."""

import numpy as np

MILLIMETERS_PER_UNIT = {"m": 1000.0, "cm": 10.0, "mm": 1.0, "um": 1e-3, "nm": 1e-6}
# No scan has voxels this large along every axis. Such a header declares meters for values in millimeters.
MAX_PLAUSIBLE_SPACING_MM = 100.0

_SYMBOLS = {
    "meter": "m",
    "centimeter": "cm",
    "millimeter": "mm",
    "micrometer": "um",
    "micron": "um",
    "μm": "um",
    "nanometer": "nm",
}


def convert_to_millimeters(affine: np.ndarray, unit: str) -> np.ndarray:
    """Return `affine`, shape (4, 4), in millimeters. A `unit` that is no unit of length counts as millimeters."""
    name = unit.strip().casefold().replace("metre", "meter").removesuffix("s")
    scale = MILLIMETERS_PER_UNIT.get(_SYMBOLS.get(name, name), 1.0)
    smallest_spacing = np.linalg.norm(affine[:3, :3], axis=0).min()
    if scale == 1 or scale * smallest_spacing > MAX_PLAUSIBLE_SPACING_MM:
        return affine
    return np.diag([scale, scale, scale, 1]) @ affine


def find_unit(affine: np.ndarray, millimeter_affine: np.ndarray) -> str:
    """Return the symbol of the unit in which `affine` equals `millimeter_affine`, or "mm" if there is none."""
    for unit, scale in MILLIMETERS_PER_UNIT.items():
        if np.allclose(scale * affine[:3], millimeter_affine[:3]):
            return unit
    return "mm"
