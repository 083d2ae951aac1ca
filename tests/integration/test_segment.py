"""`adaptlabel segment`, and `segment_files` below it."""

import json
import os
import shutil

import highdicom
import nibabel
import numpy as np
import pydicom
import pytest

import adaptlabel
from adaptlabel.ops.metrics import compute_mean_dice
from adaptlabel.transforms.volume import PreprocessedVolume
from support.batches import (
    SHORT_SCHEDULE,
    copy_tiny_studies,
    read_tiny_label,
    read_volume_table,
    read_voxels,
    write_tiny_series,
)
from support.helpers import TINY_LABELS, TINY_MODEL, TINY_STUDIES


@pytest.fixture
def scans(tmp_path):
    return copy_tiny_studies(tmp_path / "scans", "ab")


@pytest.fixture
def masks(tmp_path):
    return tmp_path / "masks"


@pytest.fixture
def run_segment(run_cli, masks):
    def run_command(*arguments, model=TINY_MODEL, method="bn"):
        return run_cli("segment", *arguments, "--model", model, "--method", method, "--out", masks)

    return run_command


@pytest.mark.parametrize("method", ["source", "bn", "odes", "sagtta"])
def test_method_segments_each_input(run_segment, scans, masks, method):
    run_segment(scans, *(["--conf", "steps=42"] if method == "sagtta" else []), method=method)

    voxels = {case_id: read_voxels(masks / f"{case_id}.nii.gz") for case_id in "ab"}
    scores = [compute_mean_dice(mask, read_tiny_label(case_id), TINY_LABELS) for case_id, mask in voxels.items()]

    assert min(scores) > 30


def test_classes_limit_mask(run_segment, scans, masks):
    run_segment(scans, "--classes", "spleen")

    assert np.unique(read_voxels(masks / "a.nii.gz")).tolist() == [0, TINY_LABELS["spleen"]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--format", "png"], "Unknown --format 'png'"),
        (["--conf", "speed=1"], "Unknown option 'speed'"),
        (["--series-description", "("], "must be a regular expression"),
        (["--classes", "heart"], "'heart'"),
        (["--state", "missing-state"], "missing-state"),
        (["missing.nii.gz"], "missing.nii.gz"),
    ],
)
def test_invalid_option_is_named(run_segment, scans, options, message):
    assert message in run_segment(scans, *options, method="odes").error_message


class TestFailures:
    def test_damaged_scan_is_listed(self, run_segment, scans):
        os.truncate(scans / "a.nii.gz", 1000)

        assert "1 of 2 scans failed.\na: Cannot read" in run_segment(scans).error_message

    def test_rerun_segments_only_repaired_scan(self, run_segment, scans):
        os.truncate(scans / "a.nii.gz", 1000)
        run_segment(scans)
        copy_tiny_studies(scans, "a")

        assert "Wrote 1 mask to" in run_segment(scans).stdout

    def test_unexpected_exception_fails_one_case(self, scans, masks, monkeypatch):
        compute_mask = PreprocessedVolume.compute_mask
        errors = [KeyError("unexpected")]

        def fail_once(*arguments, **keywords):
            if errors:
                raise errors.pop()
            return compute_mask(*arguments, **keywords)

        monkeypatch.setattr(PreprocessedVolume, "compute_mask", fail_once)

        result = adaptlabel.segment_files(scans, TINY_MODEL, masks, method="bn")

        assert [case.error_message for case in result.cases] == ["KeyError: 'unexpected'", None]

    def test_name_clash_fails_one_case(self, scans, masks):
        shutil.copy(scans / "a.nii.gz", scans / "a.nrrd")

        result = adaptlabel.segment_files(scans, TINY_MODEL, masks, method="bn")

        assert [case.status for case in result.cases] == ["failed", "written"]

    def test_skipped_file_is_reported(self, run_segment, scans):
        (scans / "notes.txt").write_text("no scan")

        assert "notes.txt" in run_segment(scans).stdout

    def test_blank_scan_warning_is_printed(self, run_segment, scans):
        nibabel.save(nibabel.Nifti1Image(np.zeros((8, 8, 4), np.int16), np.eye(4)), scans / "blank.nii")

        assert "blank: The scan is blank" in run_segment(scans).stdout


class TestResuming:
    def test_current_masks_are_kept(self, run_segment, scans):
        run_segment(scans)

        assert "version 0. 2 were already there." in run_segment(scans).stdout

    def test_copied_inputs_keep_masks(self, run_segment, scans, tmp_path):
        run_segment(scans)
        copied_model = shutil.copytree(TINY_MODEL, tmp_path / "copied-model")

        assert "Wrote 0 masks" in run_segment(copy_tiny_studies(tmp_path / "copy", "ab"), model=copied_model).stdout

    def test_returning_to_earlier_method_replaces_masks(self, run_segment, scans):
        run_segment(scans)
        run_segment(scans, method="source")

        assert "Wrote 2 masks" in run_segment(scans).stdout

    def test_changed_orientation_replaces_masks(self, run_segment, scans, tmp_path):
        model = shutil.copytree(TINY_MODEL, tmp_path / "model")
        run_segment(scans, model=model)
        config_path = model / "configs/inference.json"
        config = json.loads(config_path.read_bytes())
        transforms = config["preprocessing"]["transforms"]
        next(transform for transform in transforms if "axcodes" in transform)["axcodes"] = "RPS"
        config_path.write_text(json.dumps(config))

        assert "Wrote 2 masks" in run_segment(scans, model=model).stdout

    def test_series_overwritten_in_place_gets_new_mask(self, run_segment, masks, tmp_path):
        paths = write_tiny_series("a", tmp_path / "scans/series")
        run_segment(tmp_path / "scans")
        for path, other_path in zip(paths, write_tiny_series("b", tmp_path / "other"), strict=True):
            path.write_bytes(other_path.read_bytes())

        run_segment(tmp_path / "scans", tmp_path / "other")

        assert np.array_equal(read_voxels(masks / "series.nii.gz"), read_voxels(masks / "other.nii.gz"))

    def test_failed_scan_loses_stale_mask(self, run_segment, scans, masks):
        run_segment(scans)
        os.truncate(scans / "a.nii.gz", 1000)

        run_segment(scans)

        assert not (masks / "a.nii.gz").exists()

    def test_new_approval_replaces_mask(self, run_segment, scans, masks, tmp_path):
        state_directory = tmp_path / "state"
        adaptlabel.open_engine(TINY_MODEL, scans, state_directory).close()
        run_segment(scans, "--state", state_directory, method="odes")
        with adaptlabel.open_engine(TINY_MODEL, scans, state_directory, settings=SHORT_SCHEDULE) as engine:
            engine.approve_case("a", mask=read_tiny_label("a"))

        run_segment(scans, "--state", state_directory, method="odes")

        assert np.array_equal(read_voxels(masks / "a.nii.gz"), read_tiny_label("a"))


class TestExistingFiles:
    @pytest.fixture
    def manual_label(self, masks):
        masks.mkdir()
        return shutil.copy(TINY_STUDIES / "labels/final/a.nii.gz", masks)

    def test_manual_label_is_kept(self, run_segment, scans, manual_label):
        run_segment(scans)

        assert np.array_equal(read_voxels(manual_label), read_tiny_label("a"))

    def test_message_names_overwrite(self, run_segment, scans, manual_label):
        assert "--overwrite" in run_segment(scans).error_message

    def test_overwrite_replaces_manual_label(self, run_segment, scans, manual_label):
        run_segment(scans, "--overwrite")

        assert not np.array_equal(read_voxels(manual_label), read_tiny_label("a"))

    def test_edited_table_is_reported(self, run_segment, scans, masks):
        run_segment(scans)
        (masks / "volumes.csv").write_text("my notes")

        assert "volumes.csv was kept" in run_segment(scans).error_message

    def test_masks_never_replace_scans(self, run_cli, scans):
        result = run_cli("segment", scans, "--model", TINY_MODEL, "--out", scans, "--overwrite")

        assert "would replace" in result.error_message


class TestVolumeTable:
    def test_volume_matches_mask(self, run_segment, scans, masks):
        run_segment(scans)
        mask = adaptlabel.read_scan(masks / "a.nii.gz")
        expected_ml = np.count_nonzero(mask.voxels == TINY_LABELS["liver"]) * mask.spacing.prod() / 1000

        assert float(read_volume_table(masks)["a"]["liver (mL)"]) == pytest.approx(expected_ml, abs=0.01)

    def test_rerun_keeps_table(self, run_segment, scans, masks):
        run_segment(scans, method="odes")
        expected = read_volume_table(masks)

        run_segment(scans, method="odes")

        assert read_volume_table(masks) == expected

    def test_earlier_batch_keeps_its_rows(self, run_segment, scans, masks):
        run_segment(scans / "a.nii.gz")
        run_segment(scans / "b.nii.gz")

        assert read_volume_table(masks).keys() == {"a", "b"}

    def test_formula_in_case_id_is_escaped(self, run_segment, scans, masks):
        run_segment((scans / "a.nii.gz").rename(scans / "=1+1.nii.gz"))

        assert list(read_volume_table(masks)) == ["'=1+1"]


class TestDicom:
    @pytest.fixture(scope="class")
    def export(self, tmp_path_factory):
        directory = tmp_path_factory.mktemp("export")
        write_tiny_series("a", directory / "PA1/ST1/SE1", PatientID="first", SeriesDescription="t1 dixon")
        write_tiny_series("b", directory / "PA2/ST1/SE1", PatientID="second", SeriesDescription="t2 haste")
        return directory

    def test_nested_series_are_found(self, run_segment, export, masks):
        run_segment(export)

        assert sorted(row["patient_id"] for row in read_volume_table(masks).values()) == ["first", "second"]

    def test_directories_of_one_name_give_two_masks(self, run_segment, export):
        assert "Wrote 2 masks" in run_segment(*export.glob("*/*/SE1")).stdout

    def test_description_filter_selects_series(self, run_segment, export, masks):
        run_segment(export, "--series-description", "T2")

        assert [row["series_description"] for row in read_volume_table(masks).values()] == ["t2 haste"]

    def test_modality_filter_is_named_as_cause(self, run_segment, export):
        assert "modality='CT'" in run_segment(export, "--modality", "CT").error_message

    def test_seg_holds_nifti_mask(self, run_segment, export, masks):
        series_directory = export / "PA1/ST1/SE1"
        run_segment(series_directory)
        run_segment(series_directory, "--format", "dicom-seg")
        source_uids = [pydicom.dcmread(path).SOPInstanceUID for path in sorted(series_directory.iterdir())]

        frames = highdicom.seg.segread(masks / "SE1.seg.dcm").get_pixels_by_source_instance(
            source_uids, combine_segments=True, ignore_spatial_locations=True, assert_missing_frames_are_empty=True
        )

        assert np.array_equal(frames.T, read_voxels(masks / "SE1.nii.gz"))

    def test_rtstruct_names_classes(self, run_segment, export, masks):
        run_segment(export / "PA1/ST1/SE1", "--format", "rtstruct")

        regions = pydicom.dcmread(masks / "SE1.rtstruct.dcm").StructureSetROISequence

        assert [region.ROIName for region in regions] == list(TINY_LABELS)

    def test_dicom_output_fails_only_image_files(self, export, scans, masks):
        inputs = [scans / "a.nii.gz", export]

        result = adaptlabel.segment_files(inputs, TINY_MODEL, masks, method="bn", output_format="dicom-seg")

        assert [case.case_id for case in result.failures] == ["a"]

    def test_data_list_names_patients(self, run_cli, export):
        assert "second" in run_cli("data", "list", export).stdout

    def test_data_list_names_every_skipped_file(self, run_cli, export):
        output = run_cli("data", "list", export, "--series-description", "t2").stdout

        assert all(str(path) in output for path in export.glob("PA1/*/*/*"))


@pytest.mark.parametrize(("unit", "units_per_mm"), [("meter", 0.001), ("micron", 1000)])
def test_declared_unit_gives_same_volumes(scans, masks, unit, units_per_mm):
    image = nibabel.load(scans / "a.nii.gz")
    scaled_image = nibabel.Nifti1Image(np.asarray(image.dataobj), np.diag([units_per_mm] * 3 + [1]) @ image.affine)
    scaled_image.header.set_xyzt_units(unit)
    nibabel.save(scaled_image, scans / "b.nii.gz")

    original, scaled = adaptlabel.segment_files(scans, TINY_MODEL, masks, method="bn").cases

    assert scaled.summary.volumes_ml == pytest.approx(original.summary.volumes_ml, rel=0.01)
