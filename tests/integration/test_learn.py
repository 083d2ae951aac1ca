"""`adaptlabel learn`, and `learn_from_labels` below it."""

import re
import shutil

import nibabel
import nrrd
import numpy as np
import pytest

import adaptlabel
from support.batches import (
    SHORT_SCHEDULE,
    SHORT_SCHEDULE_OPTIONS,
    copy_tiny_studies,
    read_tiny_label,
    read_voxels,
    write_tiny_series,
)
from support.helpers import TINY_MODEL, save_nifti


@pytest.fixture
def studies(tmp_path):
    return copy_tiny_studies(tmp_path / "studies", "ab", with_labels=True)


@pytest.fixture
def state_directory(tmp_path):
    return tmp_path / "state"


@pytest.fixture
def run_learn(run_cli, studies, state_directory):
    def run_command(*options, model=TINY_MODEL):
        paths = ["--studies", studies, "--model", model, "--state", state_directory]
        return run_cli("learn", *paths, *SHORT_SCHEDULE_OPTIONS, *options)

    return run_command


def replace_label(studies, case_id, voxels):
    path = studies / f"labels/final/{case_id}.nii.gz"
    save_nifti(path, voxels, nibabel.load(path).affine)


def read_learned_label(state_directory):
    with adaptlabel.StateReader(state_directory) as reader:
        [revision] = reader.list_label_revisions()
    with adaptlabel.reopen_engine(state_directory) as engine:
        return engine.labels.read_revision(revision.id)


def test_partial_labels_adapt_model_of_other_sequence(run_cli, labeled_studies, tmp_path):
    studies = shutil.copytree(labeled_studies, tmp_path / "studies")
    for case_id in "ab":
        label = read_voxels(studies / f"labels/final/{case_id}.nii.gz")
        replace_label(studies, case_id, label * (np.arange(8) % 2).astype(np.uint8))
    options = ["--model", "abdomen-t2", "--state", tmp_path / "state", "--conf", "replay.step_count=40"]

    output = run_cli("learn", "--studies", studies, "--partial", *options).stdout

    source_dice, final_dice = re.search(r"source model ([\d.]+), before [\d.]+, after ([\d.]+)\.", output).groups()
    assert float(final_dice) > float(source_dice) + 10


def test_partial_label_annotates_only_drawn_slices(run_learn, studies, state_directory):
    label = read_tiny_label("a")
    replace_label(studies, "a", label * (np.arange(6) == 3).astype(np.uint8))

    run_learn("--partial")

    with adaptlabel.open_engine(TINY_MODEL, studies, state_directory, manage_label_files=False) as engine:
        [annotation] = engine.list_annotations("a")
    assert sum(annotation.point_counts.values()) == label[:, :, 3].size


def test_held_out_case_is_not_learned(run_learn, state_directory):
    run_learn()

    with adaptlabel.StateReader(state_directory) as reader:
        assert [contribution.case_count for contribution in reader.list_contributions()] == [1]


def test_learned_case_is_not_scored_later(studies, state_directory):
    adaptlabel.learn_from_labels(TINY_MODEL, studies, state_directory, held_out="b", settings=SHORT_SCHEDULE)

    result = adaptlabel.learn_from_labels(TINY_MODEL, studies, state_directory, held_out="a", settings=SHORT_SCHEDULE)

    assert result.final_dice is None


def test_rerun_learns_nothing_new(run_learn):
    first_output = run_learn("--held-out", "none").stdout

    assert run_learn("--held-out", "none").stdout == first_output


def test_unselected_class_is_background(run_learn, state_directory):
    run_learn("--classes", "liver")

    assert np.array_equal(read_learned_label(state_directory), read_tiny_label("a") == 1)


def test_later_commands_leave_label_files_alone(run_learn, run_cli, studies, state_directory, tmp_path):
    def read_label_files():
        return {path: path.read_bytes() for path in studies.glob("labels/**/*") if path.is_file()}

    expected = read_label_files()

    run_learn("--classes", "liver")
    run_cli("model", "export", "--state", state_directory, "--out", tmp_path / "export")
    with adaptlabel.reopen_engine(state_directory) as engine:
        engine.segment_case("a")

    assert read_label_files() == expected


def test_series_filter_reports_skipped_files(run_learn, studies):
    write_tiny_series("c", studies / "series")

    assert "Skipped 6 files, excluded by the filter modality='CT'" in run_learn("--modality", "CT").stdout


class TestInvalidLabels:
    @pytest.fixture
    def result(self, run_learn, studies):
        replace_label(studies, "b", read_tiny_label("b") * 7)
        return run_learn("--held-out", "none")

    def test_case_is_named(self, result):
        assert "b: The label b.nii.gz holds unknown values: 7, 14" in result.error_message

    def test_nothing_is_stored(self, result, state_directory):
        assert not state_directory.exists()

    def test_empty_labels_are_refused(self, run_learn, studies):
        replace_label(studies, "a", read_tiny_label("a") * 0)

        assert "No training label holds any of the classes liver, spleen" in run_learn().error_message

    def test_ambiguous_binary_mask_is_refused(self, run_learn, studies):
        replace_label(studies, "a", (read_tiny_label("a") > 0) * np.uint8(255))

        assert "holds only 0 and 255" in run_learn().error_message


class TestLabelFormats:
    def test_slicer_segments_are_matched_by_name(self, run_learn, studies, state_directory):
        (studies / "labels/final/a.nii.gz").unlink()
        swapped_label = np.array([0, 2, 1], np.uint8)[read_tiny_label("a")]
        path = adaptlabel.write_mask(studies / "labels/final/a.seg.nrrd", swapped_label, studies / "a.nii.gz")
        voxels, header = nrrd.read(str(path))
        for index, name in enumerate(["spleen", "liver"]):
            segment = {"Name": name, "Layer": "0", "LabelValue": str(index + 1)}
            header |= {f"Segment{index}_{key}": value for key, value in segment.items()}
        nrrd.write(str(path), voxels, header)

        run_learn()

        assert np.array_equal(read_learned_label(state_directory), read_tiny_label("a"))

    def test_flipped_axis_is_same_label(self, run_learn, studies, state_directory):
        path = studies / "labels/final/a.nii.gz"
        nibabel.save(nibabel.load(path).slicer[::-1], path)

        run_learn()

        assert np.array_equal(read_learned_label(state_directory), read_tiny_label("a"))
