"""Generate the synthetic scans: `python sample-data/generate.py [OUTPUT_DIRECTORY]`.

They are drawn from ellipsoids to resemble opposed-phase T1 MR of the upper abdomen. They show no real person.
"""

import sys
from pathlib import Path

import nibabel
import numpy as np
from scipy import ndimage

CASE_COUNT = 5
SHAPE = (192, 160, 24)
SPACING_MM = (2.0, 2.0, 9.0)
# The signal of water and of fat. Where a voxel holds both they cancel, as they do out of phase.
TISSUE_SIGNALS = {
    "air": (0.0, 0.0),
    "fat": (0.0, 1.0),
    "muscle": (0.36, 0.0),
    "bone": (0.2, 0.0),
    "fluid": (0.16, 0.0),
    "bowel": (0.42, 0.0),
    "blood": (0.27, 0.0),
    "liver": (0.56, 0.0),
    "right kidney": (0.43, 0.0),
    "left kidney": (0.43, 0.0),
    "spleen": (0.39, 0.0),
}
LABEL_NAMES = ("liver", "right kidney", "left kidney", "spleen")
BOWEL_LOOP_COUNT = 45
# An ellipsoid with this radius along z is a cylinder through all slices.
UNBOUNDED_MM = 1e4

Vector = tuple[float, float, float]


class Phantom:
    """A tissue map. Its coordinates are LPS millimeters from the center, deformed by a smooth random field."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng
        axes = [(np.arange(size) - size / 2) * spacing for size, spacing in zip(SHAPE, SPACING_MM, strict=True)]
        scale = rng.uniform(0.95, 1.08)
        self.coordinates = [scale * axis + 3.5 * self.sample_field(35) for axis in np.meshgrid(*axes, indexing="ij")]
        self.tissue_indices = np.zeros(SHAPE, np.uint8)

    def sample_field(self, sigma_mm: float) -> np.ndarray:
        """Return Gaussian noise of shape `SHAPE`, smoothed by `sigma_mm` and scaled to unit variance."""
        noise = ndimage.gaussian_filter(self.rng.normal(size=SHAPE), sigma_mm / np.array(SPACING_MM), mode="wrap")
        return noise / noise.std()

    def select_ellipsoid(self, center: Vector, radii: Vector, *, degrees: float = 0, exponent: float = 2) -> np.ndarray:
        """Return the mask of an ellipsoid, rotated by `degrees` about z. An `exponent` above 2 makes it boxier."""
        x, y, z = (axis - offset for axis, offset in zip(self.coordinates, center, strict=True))
        cosine = np.cos(np.radians(degrees))
        sine = np.sin(np.radians(degrees))
        offsets = cosine * x + sine * y, cosine * y - sine * x, z
        return sum(np.abs(offset / radius) ** exponent for offset, radius in zip(offsets, radii, strict=True)) < 1

    def set_tissue(self, name: str, region: np.ndarray) -> None:
        """Fill the mask `region` with the tissue `name`."""
        self.tissue_indices[region] = list(TISSUE_SIGNALS).index(name)

    def select_tissue(self, name: str) -> np.ndarray:
        """Return the mask of the tissue `name`."""
        return self.tissue_indices == list(TISSUE_SIGNALS).index(name)


def draw_body(phantom: Phantom) -> np.ndarray:
    """Draw the body wall and the bowel into `phantom`, and return the mask of the abdominal cavity."""
    rng = phantom.rng
    fat_thickness = rng.uniform(10, 22)
    skin_radii = (148 + fat_thickness, 108 + fat_thickness, UNBOUNDED_MM)
    phantom.set_tissue("fat", phantom.select_ellipsoid((0, 0, 0), skin_radii, exponent=2.4))
    phantom.set_tissue("muscle", phantom.select_ellipsoid((0, 0, 0), (148, 108, UNBOUNDED_MM), exponent=2.4))
    back_muscles = phantom.select_ellipsoid((0, 95, 0), (58, 42, UNBOUNDED_MM))
    cavity = phantom.select_ellipsoid((0, -3, 0), (137, 96, UNBOUNDED_MM), exponent=2.4) & ~back_muscles
    phantom.set_tissue("fat", cavity)
    for _ in range(BOWEL_LOOP_COUNT):
        center = tuple(rng.uniform((-70, -85, -115), (120, 5, 10)))
        radii = tuple(rng.uniform(9, 22, 3))
        loop = phantom.select_ellipsoid(center, radii, degrees=rng.uniform(0, 180))
        phantom.set_tissue("bowel" if rng.random() < 0.8 else "air", loop & cavity)
    return cavity


def draw_organs(phantom: Phantom, cavity: np.ndarray) -> None:
    """Draw the labeled organs and their surroundings into `phantom`, within the mask `cavity`."""
    liver_scale, spleen_scale, right_kidney_scale, left_kidney_scale = phantom.rng.uniform(0.88, 1.12, 4)
    spleen_offset, right_kidney_offset, left_kidney_offset = phantom.rng.uniform(-10, 10, 3)

    stomach_wall = phantom.select_ellipsoid((55, -20, 50), (36, 30, 42), degrees=-30)
    stomach_contents = phantom.select_ellipsoid((55, -20, 50), (27, 21, 32), degrees=-30)
    phantom.set_tissue("bowel", stomach_wall & cavity)
    phantom.set_tissue("fluid", stomach_contents & cavity)

    right_lobe = phantom.select_ellipsoid((-88, -5, 35), (62 * liver_scale, 95, 68))
    inferior_tip = phantom.select_ellipsoid((-115, 5, -5), (30, 62, 85 * liver_scale))
    left_lobe = phantom.select_ellipsoid((-15, -58, 50), (78 * liver_scale, 34, 42), degrees=-8)
    liver = (right_lobe | inferior_tip | left_lobe) & cavity
    phantom.set_tissue("liver", liver)

    spleen_radii = (56 * spleen_scale, 27 * spleen_scale, 52)
    spleen = phantom.select_ellipsoid((100, 52, 40 + spleen_offset), spleen_radii, degrees=-48) & cavity
    phantom.set_tissue("spleen", spleen)

    draw_kidney(phantom, "right kidney", side=-1, scale=right_kidney_scale, z=-45 + right_kidney_offset)
    draw_kidney(phantom, "left kidney", side=1, scale=left_kidney_scale, z=-32 + left_kidney_offset)

    lung_bases = cavity & (phantom.coordinates[2] > 78) & (phantom.coordinates[1] > 25)
    phantom.set_tissue("air", lung_bases & ~liver & ~spleen)
    phantom.set_tissue("bone", phantom.select_ellipsoid((0, 42, 0), (21, 18, UNBOUNDED_MM)))
    phantom.set_tissue("fluid", phantom.select_ellipsoid((0, 70, 0), (9, 8, UNBOUNDED_MM)))
    aorta = phantom.select_ellipsoid((10, 11, 0), (11, 11, UNBOUNDED_MM))
    vena_cava = phantom.select_ellipsoid((-22, 10, 0), (12, 8, UNBOUNDED_MM))
    phantom.set_tissue("blood", aorta | vena_cava)


def draw_kidney(phantom: Phantom, name: str, *, side: int, scale: float, z: float) -> None:
    """Draw the kidney `name` with its fat and the psoas muscle. `side` is -1 for right and 1 for left."""
    center = (66 * side, 45, z)
    radii = (31 * scale, 25 * scale, 54 * scale)
    fat_radii = (radii[0] + 6, radii[1] + 6, radii[2] + 6)
    phantom.set_tissue("fat", phantom.select_ellipsoid(center, fat_radii, degrees=40 * side))
    phantom.set_tissue(name, phantom.select_ellipsoid(center, radii, degrees=40 * side))
    hilum = phantom.select_ellipsoid((53 * side, 34, z), (17, 7, 20), degrees=40 * side)
    phantom.set_tissue("fat", hilum)
    phantom.set_tissue("muscle", phantom.select_ellipsoid((33 * side, 48, -130), (15, 19, 130)))


def simulate_image(phantom: Phantom) -> np.ndarray:
    """Return the magnitude image of `phantom`, with texture, partial volumes, a bias field and Rician noise."""
    signals = np.array([water - fat for water, fat in TISSUE_SIGNALS.values()])
    signals = signals * phantom.rng.uniform(0.9, 1.1, len(TISSUE_SIGNALS))
    image = signals[phantom.tissue_indices] * (1 + 0.04 * phantom.sample_field(2.5))
    image[phantom.select_tissue("liver") & (phantom.sample_field(3) > 1.9)] *= 0.65
    image[phantom.select_tissue("fat") & (phantom.sample_field(2) > 2.3)] *= 0.4
    bias_field = 1 + 0.07 * phantom.sample_field(80)
    image = ndimage.gaussian_filter(image, (0.6, 0.6, 0.3)) * bias_field
    real_noise, imaginary_noise = phantom.rng.normal(0, 0.012, (2, *SHAPE))
    return np.rint(400 * np.hypot(image + real_noise, imaginary_noise)).astype(np.int16)


def generate_case(seed: int) -> tuple[nibabel.Nifti1Image, nibabel.Nifti1Image]:
    """Return the image and the ground truth that `seed` determines."""
    phantom = Phantom(np.random.default_rng(seed))
    cavity = draw_body(phantom)
    draw_organs(phantom, cavity)
    ground_truth = sum(value * phantom.select_tissue(name) for value, name in enumerate(LABEL_NAMES, start=1))
    affine = np.diag([-SPACING_MM[0], -SPACING_MM[1], SPACING_MM[2], 1])
    image = nibabel.Nifti1Image(simulate_image(phantom), affine)
    label = nibabel.Nifti1Image(np.uint8(ground_truth), affine)
    for volume in (image, label):
        volume.header["descrip"] = "SYNTHETIC phantom, not a person"
        volume.header.set_xyzt_units("mm")
    return image, label


def main() -> None:
    """Write all cases as a studies directory."""
    output_directory = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).with_name("synthetic")
    label_directory = output_directory / "labels/final"
    label_directory.mkdir(parents=True, exist_ok=True)
    for case_number in range(1, CASE_COUNT + 1):
        image, label = generate_case(seed=case_number)
        file_name = f"synthetic_{case_number}.nii.gz"
        nibabel.save(image, output_directory / file_name)
        nibabel.save(label, label_directory / file_name)


if __name__ == "__main__":
    main()
