"""The way that a scan or a label is saved changes no result of a model."""

import shutil

import nibabel
import numpy as np
import pytest
import SimpleITK
from nibabel.processing import resample_to_output
from scipy import ndimage

import adaptlabel
from adaptlabel.data.annotations import Annotations
from adaptlabel.io.images import read_scan
from adaptlabel.ops.metrics import compute_mean_dice
from adaptlabel.utils.errors import InputError
from support import scan_files
from support.helpers import ABDOMEN_LABELS, TINY_LABELS, TINY_MODEL, TINY_STUDIES

TILT_PIXELS_PER_SLICE = 1.4
SHORT_SCHEDULE = {"fine_tuning.step_count": 4, "replay.step_count": 4}


@pytest.fixture(scope="module")
def tiny_model():
    return adaptlabel.load_model(TINY_MODEL, device="cpu", precision="float32")


def shift_slices(voxels, order):
    """Return what a tilted gantry sees: each slice starts `TILT_PIXELS_PER_SLICE` rows after the previous one."""
    shifted_slices = [
        ndimage.shift(voxels[:, :, index], (0, -TILT_PIXELS_PER_SLICE * index), order=order, mode="nearest")
        for index in range(voxels.shape[2])
    ]
    return np.stack(shifted_slices, axis=2)


@pytest.fixture(scope="module")
def masks(float32_model, scan, tmp_path_factory):
    """The masks of one scan that is saved in several ways, by case id."""
    studies = tmp_path_factory.mktemp("studies")
    rotation = nibabel.affines.from_matvec(nibabel.eulerangles.euler2mat(0.2, 0.1, 0.1))
    plain_path = scan_files.save_image(studies / "plain.nii", scan.voxels, scan.affine)
    scan_files.save_image(studies / "oblique.nii", scan.voxels, rotation @ scan.affine)
    shear = np.eye(4) + np.diag([0.001, 0, 0], k=1)
    scan_files.save_image(studies / "sheared.nii", scan.voxels, scan.affine @ shear)
    big_endian_header = nibabel.Nifti1Header(endianness=">")
    nibabel.save(
        nibabel.Nifti1Image(scan.voxels * 0.5, scan.affine, big_endian_header, dtype=">i2"), studies / "Zoë.NII"
    )
    for suffix in ("nrrd", "mha"):
        SimpleITK.WriteImage(SimpleITK.ReadImage(plain_path), studies / f"{suffix}.{suffix}", useCompression=True)
        (studies / f"{suffix}.{suffix}").rename(studies / f"{suffix}.{suffix.upper()}")
    datasets = scan_files.create_series(scan.voxels, scan.affine)
    for index, dataset in enumerate(datasets):
        dataset.update({"RescaleSlope": 1 / 2 ** (index % 4), "RescaleIntercept": 0})
        dataset.PixelData = (np.frombuffer(dataset.PixelData, "<i2") * 2 ** (index % 4)).tobytes()
    scan_files.save_series(studies / "enhanced", [scan_files.create_enhanced(datasets)])
    tilted_affine = scan.affine @ (np.eye(4) + np.diag([0, TILT_PIXELS_PER_SLICE, 0], k=1))
    scan_files.save_series(studies / "tilted", scan_files.create_series(shift_slices(scan.voxels, 3), tilted_affine))
    result = adaptlabel.segment_files(studies, float32_model, tmp_path_factory.mktemp("masks"), method="bn")
    return {case.case_id: read_scan(case.path).voxels for case in result.cases}


@pytest.mark.parametrize("case_id", ["oblique", "sheared", "Zoë", "nrrd", "mha", "enhanced"])
def test_saved_form_gives_same_mask(masks, case_id):
    assert np.mean(masks[case_id] == masks["plain"]) > 0.9995


def test_tilted_series_gets_mask_on_original_slices(masks):
    assert compute_mean_dice(masks["tilted"], shift_slices(masks["plain"], 0), ABDOMEN_LABELS) > 90


def test_finer_grid_keeps_organ_position(float32_model, labeled_studies, studies):
    image = nibabel.load(labeled_studies / "a.nii.gz")
    nibabel.save(resample_to_output(image, (0.7, 0.7, 3), order=1, mode="nearest").slicer[1:, 2:], studies / "fine.nii")
    centroids = []
    with adaptlabel.open_engine(float32_model, studies, method="source") as engine:
        for case_id in ("a", "fine"):
            liver_center = np.argwhere(engine.segment_case(case_id).mask == 1).mean(axis=0)
            centroids.append(nibabel.affines.apply_affine(engine.load_scan(case_id).scan.affine, liver_center))
    np.testing.assert_allclose(centroids[0][:2], centroids[1][:2], atol=2)


def test_public_files_get_masks(data_directory, tiny_model, tmp_path):
    names = [
        "nifti/standard.nii.gz",
        "mha/image10x10x10.mha",
        "dicom/CR1_6154.dcm",
        "dicom/MR_small.dcm",
        "dicom/ct_tilt",
    ]
    names += ["nifti/image10x11x12.nii.gz", "nifti/anatomical.nii", "nifti/BallBinary30x30x30.nii.gz"]
    names += ["nrrd/Segmentation.seg.nrrd", "nrrd/BallBinary30x30x30_gz.nrrd"]
    result = adaptlabel.segment_files([data_directory / "formats" / name for name in names], tiny_model, tmp_path)
    assert [case.status for case in result.cases] == ["written"] * len(names)


@pytest.mark.parametrize("method", ["odes", "odes-paper"])
@pytest.mark.parametrize("slice_count", [1, 3])
def test_few_slices_are_learned(tiny_model, tmp_path, method, slice_count):
    scan = read_scan(TINY_STUDIES / "a.nii.gz")
    ground_truth = read_scan(TINY_STUDIES / "labels/final/a.nii.gz").voxels[:, :, 2 : 2 + slice_count]
    scan_files.save_image(tmp_path / "thin.nii", scan.voxels[:, :, 2 : 2 + slice_count], scan.affine)
    with adaptlabel.open_engine(tiny_model, tmp_path, method=method) as engine:
        points = np.concatenate([patch.points for patch in engine.segment_case("thin").query_patches])
        assert 1 in engine.annotate_case("thin", Annotations.from_mask(ground_truth, points)).mask


class TestLabeledExport:
    """The cases a and b as a nested export, with a DICOM SEG and a Slicer label in reverse class order."""

    @pytest.fixture
    def export(self, tmp_path):
        export = tmp_path / "export"
        for series_number, name in enumerate("ab"):
            scan = read_scan(TINY_STUDIES / f"{name}.nii.gz")
            mask = read_scan(TINY_STUDIES / f"labels/final/{name}.nii.gz").voxels
            regions = {class_name: mask == value for class_name, value in reversed(TINY_LABELS.items())}
            datasets = scan_files.create_series(scan.voxels, scan.affine, SeriesNumber=series_number)
            scan_files.save_series(export / f"PA{series_number}/ST1/SE1", datasets)
            if name == "a":
                scan_files.save_dataset(export / "labels/final/SEG1", scan_files.create_seg(datasets, regions))
            else:
                case_id = list(adaptlabel.list_scans(export).cases)[-1]
                scan_files.save_slicer_segmentation(export / f"labels/final/{case_id}.seg.nrrd", regions, scan.affine)
        return export

    def test_learn_scores_as_with_nifti(self, tiny_model, export, tmp_path):
        studies = shutil.copytree(TINY_STUDIES, tmp_path / "nifti", ignore=shutil.ignore_patterns("[cde].*"))
        results = [
            adaptlabel.learn_from_labels(tiny_model, path, tmp_path / f"{path.name}-state", settings=SHORT_SCHEDULE)
            for path in (export, studies)
        ]
        assert results[0].source_dice == pytest.approx(results[1].source_dice, abs=0.1)

    def test_simulate_scores_as_with_nifti(self, tiny_model, export, tmp_path):
        result = adaptlabel.simulate(tiny_model, export, tmp_path / "export-run", methods="source")
        expected = adaptlabel.simulate(tiny_model, TINY_STUDIES, tmp_path / "run", methods="source", cases=["a", "b"])
        assert result.unadapted_result.initial_dice == pytest.approx(expected.unadapted_result.initial_dice, abs=0.1)

    def test_simulate_reports_skipped_file(self, run_cli, export, tmp_path):
        (export / "README.TXT").touch()
        arguments = ["--model", TINY_MODEL, "--studies", export, "--method", "source", "--out", tmp_path / "run"]
        assert "README.TXT" in run_cli("simulate", *arguments).stdout

    def test_unknown_segment_stops_learning(self, tiny_model, export, tmp_path):
        [path] = export.glob("labels/final/*.nrrd")
        path.write_bytes(path.read_bytes().replace(b":=spleen", b":=tumor"))
        with pytest.raises(InputError, match=r"(?s)nothing was learned.*no label 'tumor'"):
            adaptlabel.learn_from_labels(tiny_model, export, tmp_path / "state")
