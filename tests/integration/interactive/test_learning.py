"""What the default method learns, with the bundled models."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from adaptlabel.data.annotations import Annotations
from adaptlabel.evaluation.annotators import AnnotatorInput, SimulatedAnnotator
from adaptlabel.methods.base import CaseInput
from adaptlabel.methods.interactive.adapted_network import AdaptedNetwork, NetworkState
from adaptlabel.methods.interactive.config import ReplayConfig
from adaptlabel.methods.interactive.replay import ReplayCase, train_on_cases
from adaptlabel.models.source_model import SourceModel
from adaptlabel.ops.metrics import compute_dice
from harness.rounds import annotate_queries
from support.helpers import ABDOMEN_LABELS, run_annotation_rounds, score_mask

SPLEEN = ABDOMEN_LABELS["spleen"]
LEFT_KIDNEY = ABDOMEN_LABELS["left kidney"]


@pytest.fixture(scope="module")
def t2_model():
    """To this model the synthetic T1 scans are a severe shift."""
    return SourceModel("abdomen-t2")


@pytest.fixture(scope="module")
def shifted_run(create_engine, t2_model, labeled_studies, ground_truths):
    engine = create_engine(t2_model, labeled_studies, **{"replay.step_count": 40})
    initial_dice = {case_id: score_mask(engine.segment_case(case_id).mask, ground_truths[case_id]) for case_id in "ab"}
    result = engine.segment_case("a")
    rounds = []
    for _ in range(3):
        rounds.append(annotate_queries(result, ground_truths["a"]))
        result = engine.annotate_case("a", rounds[-1])
    engine.consolidate()
    annotations = Annotations.concatenate(rounds)
    return SimpleNamespace(engine=engine, initial_dice=initial_dice, result=result, annotations=annotations)


def test_rounds_improve_annotated_case(shifted_run, ground_truths):
    assert score_mask(shifted_run.result.mask, ground_truths["a"]) > shifted_run.initial_dice["a"] + 10


def test_mask_contains_annotations(shifted_run):
    annotations = shifted_run.annotations

    assert (shifted_run.result.mask[tuple(annotations.points.T)] == annotations.labels).all()


def test_queries_avoid_annotated_voxels(shifted_run):
    is_annotated = shifted_run.annotations.build_annotated_mask(shifted_run.result.mask.shape)

    assert not any(is_annotated[patch.center] for patch in shifted_run.result.query_patches)


def test_next_case_improves(shifted_run, ground_truths):
    assert score_mask(shifted_run.engine.segment_case("b").mask, ground_truths["b"]) > shifted_run.initial_dice["b"] + 3


@pytest.mark.parametrize("strategy_name", ["keys", "clicks", "errors", "slices", "volumes"])
def test_annotations_improve_prediction(create_engine, t2_model, labeled_studies, ground_truths, strategy_name):
    engine = create_engine(t2_model, labeled_studies, without="intensity_curves")
    initial_result = engine.segment_case("a")
    annotator = SimulatedAnnotator(strategy_name, t2_model.values)
    result = initial_result

    # The first 16 single clicks may all miss the organs.
    for _ in range(2 if strategy_name == "clicks" else 1):
        interactions = annotator.annotate(AnnotatorInput(result, ground_truths["a"], 2, 32))
        result = engine.annotate_case("a", Annotations.concatenate(interactions), scope="global")

    predicted_dice = score_mask(result.cached_prediction.mask, ground_truths["a"])
    assert predicted_dice > score_mask(initial_result.mask, ground_truths["a"]) + 5


def test_undetected_class_is_recovered(create_engine, labeled_studies, scan, ground_truths):
    model = SourceModel("abdomen-t1")
    [bias] = (parameter for parameter in model.spec.module.parameters() if parameter.shape == (5,))
    logits = model.create_network().forward_with_volume_statistics(model.preprocess(scan).slices)
    bias[SPLEEN] -= 2 + (logits[:, SPLEEN] - logits[:, :SPLEEN].amax(1)).max()
    engine = create_engine(model, labeled_studies, without="intensity_curves")
    assert np.sum(engine.segment_case("a").mask == SPLEEN) < 20

    result = run_annotation_rounds(engine, "a", ground_truths["a"], rounds=3)

    assert compute_dice(result.mask, ground_truths["a"], ABDOMEN_LABELS)["spleen"] > 60


@pytest.fixture(scope="module")
def nephrectomy_results(create_engine, model, labeled_studies, ground_truths):
    """Case a declares the left kidney absent, b never confirms it, and c has no annotations."""
    engine = create_engine(model, labeled_studies, **{"replay.step_count": 40})
    labels = {case_id: label * (label != LEFT_KIDNEY) for case_id, label in ground_truths.items()}
    engine.annotate_case("a", {"absent": ["left kidney"]})
    return {
        "a": run_annotation_rounds(engine, "a", labels["a"]),
        "b": run_annotation_rounds(engine, "b", labels["b"], rounds=3),
        "c": engine.segment_case("c"),
    }


@pytest.mark.parametrize(("case_id", "expected"), [("a", False), ("b", False), ("c", True)])
def test_absent_class_is_omitted_from_its_case_only(nephrectomy_results, case_id, expected):
    assert (LEFT_KIDNEY in nephrectomy_results[case_id].mask) == expected


def test_absent_class_is_reported(nephrectomy_results):
    assert nephrectomy_results["a"].diagnostics.absent_labels == ["left kidney"]


@pytest.mark.parametrize("is_declared_absent", [False, True])
def test_replay_unlearns_only_declared_absent_class(model, scan, ground_truths, is_declared_absent):
    volume = model.preprocess(scan)
    case = CaseInput("a", volume, Annotations(absent=frozenset({SPLEEN} if is_declared_absent else ())))
    config = ReplayConfig(step_count=40)
    replay_case = ReplayCase.from_mask(case, ground_truths["a"] * (ground_truths["a"] != SPLEEN), config)
    network = AdaptedNetwork(model, NetworkState())
    generator = torch.Generator().manual_seed(0)

    train_on_cases(network, [replay_case], generator, config, lambda: None, error=0.1, train_adapter=False)

    mask = volume.compute_mask(network.iterate_logits(volume.slices))
    assert (compute_dice(mask, ground_truths["a"], ABDOMEN_LABELS)["spleen"] < 40) == is_declared_absent


@pytest.mark.parametrize("method", ["odes", "odes-paper"])
def test_saturated_probabilities_leave_queries(create_engine, labeled_studies, method):
    model = SourceModel("abdomen-t1")
    for parameter in model.spec.module.parameters():
        parameter *= 100 if len(parameter) == 5 else 1

    result = create_engine(model, labeled_studies, method=method).segment_case("a")

    assert len({patch.center for patch in result.query_patches}) >= 10
