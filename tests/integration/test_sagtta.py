from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from adaptlabel.engine.engine import AdaptationEngine
from adaptlabel.io.images import read_scan
from adaptlabel.io.scan_sources import FileListSource
from adaptlabel.methods.base import CaseInput
from adaptlabel.methods.registry import create_method
from adaptlabel.methods.sagtta.intensity_mapping import IntensityMapping
from adaptlabel.methods.sagtta.objective import PolicyObjective
from adaptlabel.methods.sagtta.policy import Operation, SubPolicy
from adaptlabel.methods.sagtta.predictor import FrozenPredictor
from adaptlabel.methods.sagtta.search import PolicySearch
from adaptlabel.methods.sagtta.state import MappedPolicy, MappedPolicySet, PolicySet, SagttaState, deserialize_policies
from adaptlabel.methods.sagtta.transforms import IDENTITY_TRANSFORM
from adaptlabel.models.source_model import SourceModel
from adaptlabel.ops.metrics import compute_mean_dice
from adaptlabel.utils.errors import ServiceUnavailableError
from support.helpers import TINY_MODEL, TINY_STUDIES, save_nifti
from support.method_references import create_generator, load_tiny_case, load_tiny_model

SHORT_SEARCH = {"steps": 42, "curves": "off"}
ERASING_POLICY = SubPolicy((Operation.BRIGHTNESS,), torch.tensor([[0, 1, 0, -1, 0, 0, 0], [0.0] * 7]))
REORDERED_STUDIES = TINY_STUDIES.with_name("reordered-studies")


def predict_case(settings, shared_state=None, case=None):
    method = create_method("sagtta", load_tiny_model(), settings)
    return method.predict(case or load_tiny_case("a"), shared_state or {})


def load_reordered_case(case_id):
    scan = read_scan(REORDERED_STUDIES / f"{case_id}.nii.gz")
    return CaseInput(case_id, load_tiny_model().preprocess(scan))


def has_curves(prediction):
    return any("intensity curve" in description for description in prediction.diagnostics.policies)


def compute_source_agreement(prediction):
    model = load_tiny_model()
    return compute_mean_dice(prediction.mask, model.segment(load_tiny_case("a").volume), model.labels)


def replace_stored_policies(prediction, policy_set):
    """A high stored loss leaves the comparison with the source as the only condition for reuse."""
    [domain] = SagttaState.from_tensors(prediction.shared_state).domains
    return SagttaState([replace(domain, policy_set=policy_set, loss=torch.tensor(1e3))]).to_tensors()


@contextmanager
def record_networks(model):
    """Collect the networks that `model` creates, and count the slices that go through them."""
    recording = SimpleNamespace(networks=[], pass_count=0)
    create_network = model.create_network

    def count_passes(module, inputs):
        recording.pass_count += len(inputs[0]) * (2 if inputs[0].requires_grad else 1)

    def create_recorded_network():
        network = create_network()
        network.module.register_forward_pre_hook(count_passes)
        recording.networks.append(network)
        return network

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model, "create_network", create_recorded_network)
        yield recording


@pytest.fixture(scope="module")
def first_prediction():
    return predict_case(SHORT_SEARCH)


@pytest.fixture(scope="module")
def default_search():
    """The predictions of a first and a later scan of 30 slices, and the passes that a hook counted for the first."""
    volume = load_tiny_case("a").volume
    case = CaseInput("a", replace(volume, slices=volume.slices[torch.arange(30) % 6]))
    with record_networks(load_tiny_model()) as recording:
        first = predict_case({}, case=case)
    return first, predict_case({}, first.shared_state, case), recording.pass_count


@pytest.fixture(scope="module")
def curve_search():
    """The predictions of a first and a later scan in which the tissues' intensities are in reverse order."""
    case = load_reordered_case("a")
    with record_networks(load_tiny_model()) as recording:
        first = predict_case({}, case=case)
    later = predict_case({}, first.shared_state, case)
    return SimpleNamespace(case=case, first=first, later=later, recording=recording)


@pytest.fixture
def engine(tmp_path):
    """An engine that has searched case a, with a much darker scan and a blank one."""
    scan = read_scan(TINY_STUDIES / "a.nii.gz")
    paths = {
        "a": TINY_STUDIES / "a.nii.gz",
        "dark": save_nifti(tmp_path / "dark.nii.gz", (scan.voxels / scan.voxels.max()) ** 4, scan.affine),
        "blank": save_nifti(tmp_path / "blank.nii.gz", np.full(scan.shape, 7, np.int16), scan.affine),
    }
    with AdaptationEngine(create_method("sagtta", load_tiny_model(), {}), FileListSource(paths)) as engine:
        engine.segment_case("a")
        yield engine


def test_flip_that_swaps_kidneys_is_not_used(model, scan):
    predictor = FrozenPredictor(model.create_network(), model.preprocess(scan).slices)

    assert predictor.find_tolerated_transforms(create_generator()) == [IDENTITY_TRANSFORM]


def test_search_leaves_network_unchanged():
    model = load_tiny_model()

    with record_networks(model) as recording:
        predict_case(SHORT_SEARCH | {"beta": 0.01, "bn": 0.01})

    weights = recording.networks[0].get_weights()
    assert all(tensor.equal(model.source_weights[name]) for name, tensor in weights.items())


def test_curve_search_leaves_parameters_unchanged(curve_search):
    source_weights = load_tiny_model().source_weights
    parameters = [item for network in curve_search.recording.networks for item in network.module.named_parameters()]

    assert all(parameter.equal(source_weights[name]) for name, parameter in parameters)


def test_curves_recover_reordered_contrast(curve_search):
    ground_truth = read_scan(REORDERED_STUDIES / "labels/final/a.nii.gz").voxels
    model = load_tiny_model()

    source_dice = compute_mean_dice(model.segment(curve_search.case.volume), ground_truth, model.labels)
    curve_dice = compute_mean_dice(curve_search.first.mask, ground_truth, model.labels)

    assert curve_dice > source_dice + 30


def test_curve_pass_count_is_exact(curve_search):
    assert curve_search.first.diagnostics.pass_count == curve_search.recording.pass_count


def test_later_scan_fine_tunes_curves(curve_search):
    assert curve_search.later.diagnostics.search_stage == "fine-tuned"


def test_repeated_scan_keeps_its_curves(curve_search):
    case = replace(curve_search.case, case_state=curve_search.first.case_state)

    assert predict_case({}, case=case).logits[:].equal(curve_search.first.logits[:])


def test_saliency_uses_best_curve(curve_search):
    method = create_method("sagtta", load_tiny_model(), {})
    single_member = {key: value for key, value in curve_search.first.case_state.items() if key.startswith("curve0/")}
    expected = predict_case({"temperature": 1}, case=replace(curve_search.case, case_state=single_member))

    network, slices = method.get_saliency_inputs(curve_search.case, curve_search.first, {})

    assert torch.allclose(network.predict(slices).softmax(1), expected.logits[:].exp(), atol=1e-3)


@pytest.mark.parametrize(("mode", "expects_curves"), [("on", True), ("off", False)])
def test_option_selects_curves(curve_search, mode, expects_curves):
    prediction = predict_case({"steps": 21, "views": 1, "curves": mode}, case=curve_search.case)

    assert has_curves(prediction) == expects_curves


def test_single_label_model_gets_no_curves():
    model = SourceModel(str(TINY_MODEL), classes=["liver"])
    method = create_method("sagtta", model, {"steps": 21, "views": 1})

    prediction = method.predict(load_reordered_case("a"), {})

    assert not has_curves(prediction)


def test_pass_count_is_exact(default_search):
    first, _, counted_passes = default_search

    assert first.diagnostics.pass_count == counted_passes


def test_first_scan_keeps_pass_budget(default_search):
    assert default_search[0].diagnostics.pass_count <= 25 * 30


def test_later_scan_is_fine_tuned(default_search):
    assert default_search[1].diagnostics.search_stage == "fine-tuned"


def test_later_scan_keeps_pass_budget(default_search):
    assert default_search[1].diagnostics.pass_count <= 3 * 30


@pytest.mark.parametrize("policy_count", [1, 5])
def test_option_sets_policy_count(policy_count):
    assert len(predict_case({"keep": policy_count}).diagnostics.policies) == policy_count


@pytest.mark.parametrize("settings", [{"steps": 30}, {"views": 3}, {"beta": 0.01}])
def test_option_adds_passes(settings):
    assert predict_case(settings).diagnostics.pass_count > predict_case({}).diagnostics.pass_count


def test_stored_sub_policies_serve_default_mode(first_prediction):
    blurring_set = PolicySet([SubPolicy.create_untrained((Operation.BLUR,), blur_sigma=0.1)], [IDENTITY_TRANSFORM])

    prediction = predict_case({"steps": 21}, replace_stored_policies(first_prediction, blurring_set))

    assert isinstance(deserialize_policies(prediction.case_state), PolicySet)


@pytest.mark.parametrize(
    "policy",
    [MappedPolicy(sub_policy=ERASING_POLICY), MappedPolicy(IntensityMapping(control_points=torch.tensor([1.0, 0])))],
    ids=["erasing", "inverting"],
)
def test_harmful_stored_mapping_is_not_served(first_prediction, policy):
    prediction = predict_case({}, replace_stored_policies(first_prediction, MappedPolicySet([policy])))

    assert compute_source_agreement(prediction) > 90


def test_harmful_search_result_is_not_served(monkeypatch):
    monkeypatch.setattr(PolicySearch, "explore_candidates", lambda search, count: [ERASING_POLICY] * count)

    assert compute_source_agreement(predict_case(SHORT_SEARCH)) > 99


def test_absent_classes_are_not_invented(model, data_directory):
    scan = read_scan(data_directory / "chaos/t1_in/chaos_02.nii.gz")
    ground_truth = read_scan(data_directory / "chaos/t1_in/labels/final/chaos_02.nii.gz").voxels[:, :, 17:]
    volume = model.preprocess(replace(scan, voxels=scan.voxels[:, :, 17:].copy()))

    prediction = create_method("sagtta", model, {}).predict(CaseInput("partial", volume), {})

    source_dice = compute_mean_dice(model.segment(volume), ground_truth, model.labels)
    assert compute_mean_dice(prediction.mask, ground_truth, model.labels) > source_dice - 2


def test_repeated_scan_gets_same_prediction(first_prediction):
    case = replace(load_tiny_case("a"), case_state=first_prediction.case_state)

    assert predict_case(SHORT_SEARCH, case=case).logits[:].equal(first_prediction.logits[:])


def test_state_keeps_stored_keys(first_prediction):
    policy_keys = ["rows", "values", "moments/step", "moments/exp_avg", "moments/exp_avg_sq"]
    expected = {f"0/policy{index}/{key}" for index in range(3) for key in policy_keys}

    assert set(first_prediction.shared_state) == expected | {"0/turns", "0/signature", "0/loss"}


@pytest.mark.parametrize("mode", ["auto", "off"])
@pytest.mark.parametrize(
    "settings", [{"alpha": -10, "beta": -10, "temperature": 0.1}, {"alpha": 10, "bn": 10, "marginal": 10, "views": 1}]
)
def test_extreme_settings_stay_finite(settings, mode):
    prediction = predict_case(SHORT_SEARCH | settings | {"curves": mode})

    assert all(tensor.isfinite().all() for tensor in [prediction.logits[:], *prediction.shared_state.values()])


@pytest.mark.parametrize(("is_harmful", "expected_stage"), [(False, "fine-tuned"), (True, "explored")])
def test_policy_worse_than_identity_is_not_reused(first_prediction, is_harmful, expected_stage):
    [domain] = SagttaState.from_tensors(first_prediction.shared_state).domains
    policies = list(domain.policy_set.policies)
    if is_harmful:
        policies[0] = replace(policies[0], values=torch.tensor([[3, 3, -0.75, 1, 0, 0, 0], [0.0] * 7]))
    shared_state = replace_stored_policies(first_prediction, replace(domain.policy_set, policies=policies))

    prediction = predict_case(SHORT_SEARCH, shared_state)

    assert prediction.diagnostics.search_stage == expected_stage


def test_blank_scan_gets_warning(engine):
    assert "blank" in engine.segment_case("blank").diagnostics.warning


def test_cancelled_search_of_new_domain_stores_nothing(engine, monkeypatch):
    def cancel_search(*arguments):
        engine.cancel_search()
        return torch.ones(2, 7)

    with monkeypatch.context() as patch, pytest.raises(ServiceUnavailableError):
        patch.setattr(PolicyObjective, "compute_gradient", cancel_search)
        engine.segment_case("dark")

    # Stored policies of this scan would be reused, and stored policies of its domain fine-tuned.
    assert engine.segment_case("dark").diagnostics.search_stage == "explored"
