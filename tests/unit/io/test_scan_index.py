import os
import shutil

import numpy as np
import pytest
from pydicom import uid

from adaptlabel.io import dicom_index, index_cache
from adaptlabel.io.images import read_scan
from adaptlabel.io.locations import list_files
from adaptlabel.io.scan_index import index_directory, index_inputs, summarize_skipped_files
from adaptlabel.io.series_filter import SeriesFilter
from adaptlabel.utils.errors import InputError
from adaptlabel.utils.progress import show_progress
from support.scan_files import (
    VOXELS,
    create_dataset,
    create_enhanced,
    create_seg,
    create_series,
    save_dataset,
    save_image,
    save_series,
    split_classes,
)

SAGITTAL = [0, 1, 0, 0, 0, -1]
CORONAL = [1, 0, 0, 0, 0, -1]
T2_ID = "MR_3_t2-tse_e98060aeb7"
CT_ID = "CT_4_Abdomen-5-0-venous_1f9c95d31e"


def get_reasons(index):
    return {file.path.name: file.reason for file in index.skipped_files}


def read_all_voxels(index):
    return {case_id: read_scan(index.locate(case_id)).voxels for case_id in index.cases}


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    """A PACS export with an MR and a CT series in one directory, among files that are no volume."""
    root = tmp_path_factory.mktemp("export")
    study = root / "DICOM/PA1/ST1"
    t2_series = create_series(SeriesInstanceUID="2.25.10")
    save_series(study, t2_series, "A")
    ct_attributes = {"Modality": "CT", "SeriesNumber": 4, "SeriesDescription": "Abdomen 5.0 (venous)"}
    save_series(study, create_series(VOXELS + 1, SeriesInstanceUID="2.25.11", **ct_attributes), "B")
    save_dataset(study / "COPY", t2_series[0])
    save_dataset(study / "EMBEDDED", create_series(SeriesInstanceUID="2.25.10", ImageOrientationPatient=SAGITTAL)[0])
    save_dataset(study / "TOPOGRAM", create_series(ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])[0])
    save_dataset(study / "SEG", create_seg(t2_series, split_classes()))
    save_dataset(study / "SR", create_dataset(SOPClassUID=uid.BasicTextSRStorage, SOPInstanceUID="2.25.12"))
    dose_report = create_series(SOPClassUID=uid.SecondaryCaptureImageStorage, ImagePositionPatient=None)[0]
    save_dataset(study / "DOSE", dose_report)
    save_dataset(
        root / "DICOMDIR", create_dataset(SOPClassUID=uid.MediaStorageDirectoryStorage, SOPInstanceUID="2.25.3")
    )
    (study / "CUT").write_bytes((study / "A000").read_bytes()[:450])
    (root / "README.TXT").write_text("Burned by the archive.")
    (root / ".DS_Store").touch()
    (root / "DICOM/loop").symlink_to(root)
    (root / "DICOM/gone").symlink_to(root / "missing")
    save_image(root / "DICOM/mask.nii.gz")
    return root


@pytest.fixture(scope="module")
def export_index(export):
    return index_directory(export)


def test_series_are_named_after_attributes(export_index):
    assert list(export_index.cases) == [CT_ID, T2_ID]


def test_series_in_one_directory_are_separated(export_index):
    np.testing.assert_equal(read_all_voxels(export_index), {T2_ID: VOXELS, CT_ID: VOXELS + 1})


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("COPY", "copy"),
        ("EMBEDDED", "localizer"),
        ("TOPOGRAM", "localizer"),
        ("SEG", "label"),
        ("SR", "Basic Text SR"),
        ("DOSE", "screen capture"),
        ("DICOMDIR", "DICOMDIR"),
        ("CUT", "damaged"),
        ("README.TXT", "not a DICOM"),
        (".DS_Store", "hidden"),
        ("loop", "link"),
        ("gone", "broken link"),
        ("mask.nii.gz", "subdirectory"),
    ],
)
def test_skipped_file_has_reason(export_index, name, reason):
    assert reason in get_reasons(export_index)[name]


def test_every_file_is_used_or_skipped(export, export_index):
    used_paths = [path for case in export_index.cases.values() for path in list_files(case.location)]
    skipped_paths = [file.path for file in export_index.skipped_files]
    expected = [path for path in export.rglob("*") if path.is_symlink() or path.is_file()]
    assert sorted(used_paths + skipped_paths) == sorted(expected)


def test_summary_names_file_with_reason(export, export_index):
    assert f"Skipped 1 file, hidden: {export / '.DS_Store'}" in summarize_skipped_files(export_index.skipped_files)


def test_details_identify_patient(export_index):
    expected = {"PatientID": "synthetic-1", "StudyDate": "20000101", "SeriesDescription": "t2 tse", "Modality": "MR"}
    assert export_index.cases[T2_ID].details.items() >= expected.items()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"modality": "ct"}, [CT_ID]),
        ({"modality": "MR, CT"}, [CT_ID, T2_ID]),
        ({"series_description": "^T2|flair"}, [T2_ID]),
        ({"series_description": "5.0 (venous)"}, [CT_ID]),
        ({"modality": "CT", "series_description": "t2"}, []),
    ],
)
def test_filter_selects_series(export, options, expected):
    assert list(index_directory(export, series_filter=SeriesFilter.parse(options)).cases) == expected


def test_filtered_files_are_reported(export):
    assert "modality='CT'" in get_reasons(index_directory(export, series_filter=SeriesFilter(modality="CT")))["A001"]


def test_invalid_pattern_is_refused():
    with pytest.raises(InputError, match="regular expression"):
        SeriesFilter.parse({"series_description": "*t2*"})


def test_id_survives_moving_files(tmp_path):
    for index, dataset in enumerate(create_series(SeriesInstanceUID="2.25.10")):
        save_dataset(tmp_path / f"part{index // 2}" / f"{9 - index}.ima", dataset)
    np.testing.assert_equal(read_all_voxels(index_directory(tmp_path)), {T2_ID: VOXELS})


def test_top_level_series_is_named_after_directory(tmp_path):
    directory = save_series(tmp_path / "Série 2.1", create_series())
    save_dataset(directory / "scout", create_series(SeriesDescription="Localizer")[0])
    assert list(index_directory(tmp_path).cases) == list(index_directory(directory).cases) == ["Série 2.1"]


@pytest.mark.parametrize("slice_count", [5, 3])
def test_top_level_copy_stays_a_case(tmp_path, slice_count):
    datasets = create_series()
    save_series(tmp_path / "a", datasets)
    save_series(tmp_path / "b", datasets[:slice_count])
    assert list(index_directory(tmp_path).cases) == ["a", "b"]


@pytest.mark.parametrize(
    ("keyword", "values", "suffixes"),
    [
        ("EchoNumbers", [1, 2], ["echo1", "echo2"]),
        ("EchoTime", [2.3, 4.6], ["te2.3", "te4.6"]),
        ("ImageType", [["DERIVED", "WATER"], ["DERIVED", "FAT"]], ["type-water", "type-fat"]),
        ("DiffusionBValue", [0, 800], ["b0", "b800"]),
        ("TemporalPositionIdentifier", [1, 2], ["phase1", "phase2"]),
        ("AcquisitionNumber", [1, 2], ["acquisition1", "acquisition2"]),
        ("TriggerTime", [0, 400], ["volume1", "volume2"]),
    ],
)
def test_repeated_positions_become_cases(tmp_path, keyword, values, suffixes):
    for offset, value in enumerate(values):
        datasets = create_series(VOXELS + offset, SeriesInstanceUID="2.25.10", **{keyword: value})
        save_series(tmp_path / "a", datasets, prefix=f"{9 - offset}")
    expected = {f"a_{suffix}": VOXELS + offset for offset, suffix in enumerate(suffixes)}
    np.testing.assert_equal(read_all_voxels(index_directory(tmp_path)), expected)


def test_echoes_in_one_file_become_cases(tmp_path):
    datasets = [*create_series(EffectiveEchoTime=2), *create_series(VOXELS + 1, EffectiveEchoTime=5)]
    path = save_dataset(tmp_path / "a.dcm", create_enhanced(datasets))
    np.testing.assert_equal(read_all_voxels(index_inputs([path])), {"a_te2": VOXELS, "a_te5": VOXELS + 1})


def test_three_plane_localizer_is_skipped(tmp_path):
    for plane, orientation in enumerate([SAGITTAL, CORONAL, [1, 0, 0, 0, 1, 0]]):
        save_series(tmp_path, create_series(SeriesInstanceUID="2.25.10", ImageOrientationPatient=orientation), plane)
    with pytest.raises(InputError, match="Skipped 15 files, a localizer"):
        index_inputs([tmp_path])


def test_missing_slice_fails_only_its_case(tmp_path):
    save_series(tmp_path / "a", create_series())
    (save_series(tmp_path / "b", create_series()) / "IM002").unlink()
    assert [bool(case.error) for case in index_directory(tmp_path).cases.values()] == [False, True]


def test_clashing_series_inputs_are_renamed(tmp_path):
    directories = [save_series(tmp_path / f"PA{number}/ST1/SE1", create_series()) for number in (1, 2)]
    assert sorted(index_inputs(directories).cases) == list(index_directory(tmp_path).cases)


def test_repeated_input_is_one_case(tmp_path):
    path = save_image(tmp_path / "a.nii")
    assert index_inputs([path, tmp_path]).locate("a") == path


def test_image_id_is_name_without_suffix(tmp_path):
    for name in ("é 1.2.NII.GZ", "b.nrrd", "notes.txt", "._b.nrrd"):
        (tmp_path / name).touch()
    assert list(index_directory(tmp_path).cases) == ["b", "é 1.2"]


class TestHeaderCache:
    @pytest.fixture(params=["Müller", os.fsdecode(b"M\xfcller")], ids=["utf-8", "latin-1"])
    def studies(self, request, tmp_path, monkeypatch):
        monkeypatch.setattr(index_cache, "get_cache_directory", lambda: tmp_path / "cache")
        monkeypatch.setattr(dicom_index, "MIN_CACHED_FILE_COUNT", 2)
        directory = save_series(tmp_path / "studies" / request.param, create_series()).parent
        (directory / "notes.txt").touch()
        return directory

    def test_second_start_opens_no_file(self, studies, monkeypatch):
        expected = index_directory(studies)
        monkeypatch.setattr(dicom_index, "read_header", lambda path: pytest.fail(f"{path} was read again"))
        assert index_directory(studies) == expected

    def test_only_new_file_is_opened(self, studies, monkeypatch):
        index_directory(studies)
        (studies / "new.txt").touch()
        opened_paths = []
        monkeypatch.setattr(dicom_index, "read_header", lambda path: opened_paths.append(path) or "no scan")
        index_directory(studies)
        assert opened_paths == [studies / "new.txt"]

    def test_overwritten_file_is_read_again(self, studies):
        [case] = index_directory(studies).cases.values()
        save_series(list_files(case.location)[0].parent, create_series(PatientID="another patient"))
        assert index_directory(studies).cases[case.location.name].details["PatientID"] == "another patient"

    def test_damaged_cache_is_rebuilt(self, studies, tmp_path):
        expected = index_directory(studies)
        for path in (tmp_path / "cache").iterdir():
            path.write_text('{"a": [')
        assert index_directory(studies) == expected

    def test_unwritable_cache_is_no_error(self, studies, tmp_path):
        shutil.copy(studies / "notes.txt", tmp_path / "cache")
        assert len(index_directory(studies).cases) == 1

    def test_cache_is_private(self, studies, tmp_path):
        index_directory(studies)
        assert (tmp_path / "cache").stat().st_mode & 0o077 == 0

    def test_progress_is_shown(self, studies, capsys):
        with show_progress():
            index_directory(studies)
        assert "Reading DICOM headers: 6/6" in capsys.readouterr().err


def test_channel_files_are_one_input(tmp_path):
    paths = [save_image(tmp_path / f"a_000{channel_index}.nii") for channel_index in range(2)]
    assert list(index_inputs(paths, channels=2).cases) == ["a_0000"]
