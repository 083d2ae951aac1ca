"""Background and labels from a time when fewer classes were served."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from adaptlabel.models.source_model import SourceModel
from support.helpers import TINY_MODEL
from support.workspace import CPU, ShiftingMethod, load_tiny_model

LIVER = 1
SPLEEN = 2
AIR_POINT = [0, 0, 0]


class RecordingMethod(ShiftingMethod):
    """Keeps the annotations that it was given. Its prediction never changes."""

    def predict(self, case, shared_state):
        return super().predict(type(case)(case.fingerprint, case.volume), {})

    def adapt(self, case, prediction, base_state):
        self.learned_points = case.annotations.points.tolist()
        return super().adapt(case, prediction, base_state)


@pytest.fixture(scope="module")
def liver_model():
    return SourceModel(TINY_MODEL, CPU, classes=["liver"])


def open_with_all_classes(workspace):
    return workspace.open_engine(method=RecordingMethod(load_tiny_model()))


def find_inner_point(mask, value):
    points = np.argwhere(mask == value)
    return points[np.linalg.norm(points - points.mean(0), axis=1).argmin()].tolist()


@pytest.fixture
def points(workspace, liver_model):
    """One point in each class of case a. While only the liver was served, they and the air were marked background."""
    mask = open_with_all_classes(workspace).segment_case("a").mask
    points = {value: find_inner_point(mask, value) for value in (LIVER, SPLEEN)}
    workspace.open_engine(liver_model).store_annotations(
        "a", {"background": [*points.values(), AIR_POINT]}, scope="global"
    )
    return points


@pytest.mark.parametrize("is_learned", [False, True])
def test_background_erases_only_class_that_was_served(workspace, points, is_learned):
    engine = open_with_all_classes(workspace)
    if is_learned:
        engine.adapt_to_case("a")

    mask = engine.segment_case("a").mask

    assert [mask[tuple(points[LIVER])], mask[tuple(points[SPLEEN])]] == [0, SPLEEN]


def test_round_learns_only_background_of_served_class(workspace, points):
    engine = open_with_all_classes(workspace)

    engine.adapt_to_case("a")

    assert engine.method.learned_points == [points[LIVER]]


def test_replay_gets_only_background_of_served_class(workspace, points):
    engine = open_with_all_classes(workspace)
    engine.adapt_to_case("a")

    case, _ = engine.get_replay_buffer().load_case(0)

    assert case.annotations.points.tolist() == [points[LIVER]]


def test_same_selection_learns_all_background(workspace, liver_model, points):
    engine = workspace.open_engine(method=RecordingMethod(liver_model))

    engine.adapt_to_case("a")

    assert len(engine.method.learned_points) == 3


def test_repeated_point_erases_further_class(workspace, points):
    engine = open_with_all_classes(workspace)

    engine.store_annotations("a", {"background": [points[SPLEEN]]}, scope="global")

    assert engine.segment_case("a").mask[tuple(points[SPLEEN])] == 0


def test_background_spares_earlier_point_of_other_class(workspace, liver_model):
    open_with_all_classes(workspace).store_annotations("a", {"spleen": [AIR_POINT]}, scope="global")
    workspace.open_engine(liver_model).store_annotations(
        "a", {"background": [AIR_POINT]}, annotator_id="second", scope="global"
    )

    assert open_with_all_classes(workspace).segment_case("a").mask[tuple(AIR_POINT)] == SPLEEN


def test_background_before_added_class_is_not_learned(workspace):
    open_with_all_classes(workspace).store_annotations("a", {"background": [AIR_POINT]}, scope="global")
    engine = workspace.open_engine(method=RecordingMethod(SourceModel(TINY_MODEL, CPU, added_classes=["air"])))

    engine.annotate_case("a", {"air": [[1, 0, 0]]}, scope="global")

    assert engine.method.learned_points == [[1, 0, 0]]


class TestPartialLabel:
    @pytest.fixture
    def revision(self, workspace, liver_model):
        return workspace.open_engine(liver_model).approve_case("a")

    def test_warning_names_missing_class(self, workspace, revision):
        assert "spleen" in open_with_all_classes(workspace).segment_case("a").diagnostics.warning

    def test_label_is_unchanged(self, workspace, revision):
        engine = open_with_all_classes(workspace)

        assert_array_equal(engine.segment_case("a").mask, engine.labels.read_revision(revision.id))

    def test_missing_class_has_no_volume(self, workspace, revision):
        [row] = open_with_all_classes(workspace).worklist.list_volumes()

        assert list(row.volumes_ml) == ["liver"]

    def test_approval_completes_label(self, workspace, revision):
        engine = open_with_all_classes(workspace)

        engine.approve_case("a")

        assert not engine.segment_case("a").diagnostics.warning

    def test_restored_label_stays_partial(self, workspace, revision):
        engine = open_with_all_classes(workspace)
        engine.approve_case("a")

        engine.labels.restore("a", revision.id)

        assert "spleen" in engine.segment_case("a").diagnostics.warning

    def test_complete_label_stays_complete(self, workspace, liver_model):
        open_with_all_classes(workspace).approve_case("a", mask=np.zeros((64, 64, 6), np.uint8))

        workspace.open_engine(liver_model).approve_case("a")

        assert not open_with_all_classes(workspace).segment_case("a").diagnostics.warning

    def test_label_file_lacks_added_class(self, workspace):
        workspace.write_label("a", np.zeros((64, 64, 6), np.uint8))

        engine = workspace.open_engine(SourceModel(TINY_MODEL, CPU, added_classes=["air"]))

        assert "without air." in engine.segment_case("a").diagnostics.warning
