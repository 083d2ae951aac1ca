"""Learning, storing and exporting a class that the model lacks."""

import pytest

import adaptlabel
from adaptlabel.ops.metrics import compute_dice
from harness.added_class import click_class, write_without_last_class
from support.batches import SHORT_SCHEDULE_OPTIONS, copy_tiny_studies, read_voxels
from support.bundles import compute_agreement, run_stock_bundle
from support.helpers import TINY_LABELS, TINY_MODEL, run_annotation_rounds, save_nifti
from support.workspace import load_ground_truth

SPLEEN = TINY_LABELS["spleen"]
MIN_ADDED_DICE = 60
MAX_DICE_LOSS = 3


@pytest.fixture(scope="module")
def liver_model(tmp_path_factory):
    return write_without_last_class(TINY_MODEL, tmp_path_factory.mktemp("liver") / "model")


@pytest.fixture(scope="module")
def site(liver_model, tmp_path_factory):
    """Case a was answered before the spleen was added, and cases b and c afterwards."""
    directory = tmp_path_factory.mktemp("site")
    studies = copy_tiny_studies(directory / "studies", "abcd")
    with adaptlabel.open_engine(liver_model, studies, directory / "state") as engine:
        run_annotation_rounds(engine, "a", load_ground_truth("a") % SPLEEN)
    model = adaptlabel.load_model(liver_model, added_classes=["spleen"])
    with adaptlabel.open_engine(model, studies, directory / "state") as engine:
        for case_id in "bc":
            engine.segment_case(case_id)
            engine.annotate_case(case_id, click_class(load_ground_truth(case_id), SPLEEN, slice_axis=2))
            run_annotation_rounds(engine, case_id, load_ground_truth(case_id), rounds=2)
            engine.consolidate()
    return directory


@pytest.fixture(scope="module")
def dice_after_restart(site):
    with adaptlabel.reopen_engine(site / "state") as engine:
        return compute_dice(engine.segment_case("d").mask, load_ground_truth("d"), TINY_LABELS)


@pytest.fixture(scope="module")
def exported_mask(site, run_cli):
    run_cli("model", "export", "--state", site / "state", "--out", site / "export")
    return run_stock_bundle(site / "export", adaptlabel.read_scan(site / "studies/d.nii.gz"))


def test_added_class_is_found_in_new_case(dice_after_restart):
    assert dice_after_restart["spleen"] > MIN_ADDED_DICE


def test_other_class_is_not_harmed(site, liver_model, dice_after_restart):
    with adaptlabel.open_engine(liver_model, site / "studies") as engine:
        initial_dice = compute_dice(engine.segment_case("d").mask, load_ground_truth("d"), TINY_LABELS)

    assert dice_after_restart["liver"] > initial_dice["liver"] - MAX_DICE_LOSS


def test_stock_monai_finds_added_class(exported_mask):
    assert compute_dice(exported_mask, load_ground_truth("d"), TINY_LABELS)["spleen"] > MIN_ADDED_DICE


def test_export_names_added_class(site, exported_mask):
    assert adaptlabel.load_model(site / "export").labels == TINY_LABELS


def test_batch_uses_added_class(site, liver_model, run_cli, tmp_path):
    options = ["--model", liver_model, "--add-class", "spleen", "--state", site / "state", "--out", tmp_path]

    run_cli("segment", site / "studies/d.nii.gz", *options)

    is_spleen = read_voxels(tmp_path / "d.nii.gz") == SPLEEN
    assert compute_agreement(is_spleen, load_ground_truth("d") == SPLEEN) > 0.4


def test_older_label_leaves_room_for_added_class(liver_model, run_cli, tmp_path):
    studies = copy_tiny_studies(tmp_path / "studies", "a")
    affine = adaptlabel.read_scan(studies / "a.nii.gz").affine
    save_nifti(studies / "labels/final/a.nii.gz", load_ground_truth("a") % SPLEEN, affine)
    paths = ["--studies", studies, "--model", liver_model, "--state", tmp_path / "state"]

    run_cli("learn", *paths, "--add-class", "spleen", "--held-out", "none", *SHORT_SCHEDULE_OPTIONS)

    with adaptlabel.reopen_engine(tmp_path / "state") as engine:
        case, _ = engine.get_replay_buffer().load_case(0)
    is_annotated = case.annotations.build_annotated_mask(load_ground_truth("a").shape)
    assert is_annotated.mean() < 0.5
