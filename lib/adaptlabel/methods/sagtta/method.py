"""SaGTTA (You et al.), its predecessor OptTTA (Tomar et al., MIDL 2022), and random test-time augmentation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, cast

import torch
from torch import Tensor

from adaptlabel.data.diagnostics import PredictionDiagnostics
from adaptlabel.methods.base import CaseInput, Prediction, TensorDict, TestTimeOptimizer
from adaptlabel.methods.sagtta.calibration import calibrate_logits
from adaptlabel.methods.sagtta.config import OptttaConfig, SagttaConfig, SagttaPaperConfig
from adaptlabel.methods.sagtta.ensemble import EnsembleSettings, average_mapped_policies, average_sub_policies
from adaptlabel.methods.sagtta.mapping_search import MIN_VARIANT_GAIN, MappingSearch
from adaptlabel.methods.sagtta.objective import PolicyObjective
from adaptlabel.methods.sagtta.policy import NOISE_SIZE, Operation, SubPolicy
from adaptlabel.methods.sagtta.predictor import VOLUME_SAMPLE_COUNT, FrozenPredictor, MappedPredictors
from adaptlabel.methods.sagtta.probe import ScanProbe
from adaptlabel.methods.sagtta.search import SCHEDULES, PolicySearch, SearchSchedule
from adaptlabel.methods.sagtta.state import (
    DomainRecord,
    MappedPolicy,
    MappedPolicySet,
    PolicySet,
    SagttaState,
    deserialize_policies,
)
from adaptlabel.models.network import NetworkRunner
from adaptlabel.ops.sampling import subsample_strided

# The mean difference of two intensity signatures is below 0.07 between patients, and above 0.18 between T1 and T2.
MAX_SIGNATURE_DISTANCE = 0.12
MAX_DOMAIN_COUNT = 16
# The weight of the latest scan in a domain's signature and loss.
DOMAIN_UPDATE_WEIGHT = 0.3
# Behind mappings, the short schedule has only these steps and views. It then has no step on a later scan.
MAPPED_STEP_COUNT = 15
MAPPED_VIEW_COUNT = 1
# The score of a curve varies more between the scans of a domain than that of another policy does.
CURVE_DRIFT_FACTOR = 2
SINGLE_LABEL_NOTE = "The model has one label, so there is no pair of saliency maps and that term was dropped."
# μ and σ of each parameter of `RandomTta`.
RANDOM_POLICY_VALUES = ((0, 0.5, 0, 0, 0.1, 0.1, 0), (0.3, 0.4, 0.2, 0.1, 0, 0, 0.1))


@dataclass(frozen=True)
class _SearchResult:
    case_state: TensorDict
    shared_state: TensorDict
    stage: Literal["explored", "fine-tuned", "reused", "none"]


@dataclass(frozen=True)
class _TunedPolicies:
    policy_set: PolicySet | MappedPolicySet
    loss: float
    matched_domain: DomainRecord | None


def compute_intensity_signature(slices: Tensor) -> Tensor:
    """Return the deciles of the body's intensity in the scaled `slices`, shape (D, I, H, W), as shape (9,).

    They depend on the sequence more than on the patient.
    """
    samples = subsample_strided(slices[:, 0], VOLUME_SAMPLE_COUNT).cpu()
    body_threshold = min(samples.mean() / 2, samples.max())
    return samples[samples >= body_threshold].quantile(torch.linspace(0.1, 0.9, 9))


class Sagtta(TestTimeOptimizer[SagttaConfig]):
    """Learns augmentation policies for each domain. A scan keeps the policies as they were tuned on it."""

    name = "sagtta"
    config_type: ClassVar[Any] = SagttaConfig
    # Whether a sub-policy that changes the source's mask without grounds is left out for that scan.
    rejects_unsafe_policies: ClassVar[bool] = True

    def predict(self, case: CaseInput, shared_state: TensorDict) -> Prediction:
        """Segment `case` with its own policies. If it has none, search for them, starting from `shared_state`."""
        config = self.config
        predictors = MappedPredictors(self.model, case.volume)
        if case.case_state:
            result = _SearchResult(case.case_state, shared_state, "reused")
        else:
            result = self._search_policies(case, predictors, shared_state)
        policy_set = deserialize_policies(result.case_state)
        schedule = self._get_schedule(is_mapped=isinstance(policy_set, MappedPolicySet))
        settings = EnsembleSettings(
            config.view_count or schedule.view_count,
            self.create_generator(case.fingerprint, "views"),
            config.temperature,
            lambda: case.progress_callback(1, 1),
        )
        if isinstance(policy_set, MappedPolicySet):
            probabilities = average_mapped_policies(predictors, policy_set, settings)
            dihedral_transform_count = 0
        else:
            probabilities = average_sub_policies(predictors.source, policy_set, settings)
            dihedral_transform_count = len(policy_set.dihedral_transforms) - 1
        diagnostics = PredictionDiagnostics(
            policies=[policy.format_description() for policy in policy_set.policies],
            search_stage=result.stage,
            pass_count=predictors.source.pass_counter.count,
            dihedral_transform_count=dihedral_transform_count,
            note=SINGLE_LABEL_NOTE if config.saliency_weight and len(self.model.labels) == 1 else None,
        )
        logits = probabilities.map_values(lambda values: values.clamp_min(1e-12).log_())
        # The calibration differs between neighboring voxels, so it would move an interpolated border.
        mask = case.volume.compute_mask(logits.iterate_slabs())
        calibrated_logits = calibrate_logits(logits, config.temperature)
        return Prediction(calibrated_logits, result.case_state, diagnostics, result.shared_state, mask)

    def get_saliency_inputs(
        self, case: CaseInput, prediction: Prediction, shared_state: TensorDict
    ) -> tuple[NetworkRunner, Tensor]:
        """Return the network, and `case` under the mean intensity operations of the best policy of `prediction`.

        `shared_state` is not used.
        """
        best_policy = _get_best_policy(deserialize_policies(prediction.case_state))
        predictor = MappedPredictors(self.model, case.volume).create_predictor(best_policy.mapping)
        scaled_slices = best_policy.sub_policy.apply_intensity_operations(predictor.slices, torch.zeros(1, NOISE_SIZE))
        slices = predictor.restore_scale(scaled_slices)
        if best_policy.mapping.uses_scan_statistics:
            predictor.network.store_volume_statistics(slices)
        return predictor.network, slices

    def _get_schedule(self, *, is_mapped: bool = False) -> SearchSchedule:
        schedule = SCHEDULES[self.config.schedule]
        step_count = schedule.step_count
        if is_mapped:
            schedule = schedule.merge_stages()
        if is_mapped and self.config.schedule == "short":
            schedule = replace(schedule, view_count=MAPPED_VIEW_COUNT)
            step_count = MAPPED_STEP_COUNT
        return schedule.scale_to(self.config.step_count or step_count)

    def _search_policies(
        self, case: CaseInput, predictors: MappedPredictors, shared_state: TensorDict
    ) -> _SearchResult:
        """Fine-tune the policies of the matching domain, or explore anew if there is none."""
        domains = SagttaState.from_tensors(shared_state).domains
        signature = compute_intensity_signature(predictors.source.slices)
        # The signatures are compared first, because that needs no network pass.
        similar_domains = [
            domain
            for domain in domains
            if (domain.intensity_signature - signature).abs().mean() < MAX_SIGNATURE_DISTANCE
        ]
        probe = ScanProbe(predictors, lambda: case.progress_callback(0, 1))
        matched_domain = self._match_sub_policy_domain(case, predictors.source, similar_domains)
        stored_policy = _get_best_policy(matched_domain.policy_set) if matched_domain else None
        if self.config.curve_mode == "off" or (stored_policy and probe.is_safe(stored_policy)):
            tuned = self._search_sub_policies(case, predictors.source, matched_domain)
        else:
            tuned = self._search_mapped_policies(case, predictors, probe, similar_domains)

        loss = torch.tensor(tuned.loss).nan_to_num()
        if tuned.matched_domain:
            signature = tuned.matched_domain.intensity_signature.lerp(signature, DOMAIN_UPDATE_WEIGHT)
            loss = tuned.matched_domain.loss.lerp(loss, DOMAIN_UPDATE_WEIGHT)
        updated_domain = DomainRecord(tuned.policy_set, signature, loss)
        other_domains = [domain for domain in domains if domain is not tuned.matched_domain]
        updated_state = SagttaState([updated_domain, *other_domains][:MAX_DOMAIN_COUNT])
        case_record = updated_domain
        if self.rejects_unsafe_policies and isinstance(tuned.policy_set, PolicySet):
            case_record = replace(updated_domain, policy_set=_remove_unsafe_policies(tuned.policy_set, probe))
        stage: Literal["fine-tuned", "explored"] = "fine-tuned" if tuned.matched_domain else "explored"
        return _SearchResult(case_record.to_tensors(), updated_state.to_tensors(), stage)

    def _search_mapped_policies(
        self, case: CaseInput, predictors: MappedPredictors, probe: ScanProbe, domains: Sequence[DomainRecord]
    ) -> _TunedPolicies:
        """Use the latest of `domains` whose mapped policies fit `case`, or explore if there is none."""
        schedule = self._get_schedule(is_mapped=True)
        search = MappingSearch(predictors, probe, self.config, schedule, case.progress_callback)
        generator = self.create_generator(case.fingerprint, "search")

        def fine_tune_domain(domain: DomainRecord, score: float) -> _TunedPolicies:
            stored_set = cast(MappedPolicySet, domain.policy_set)
            policies = search.train_policies(stored_set.policies, generator, is_first_scan=False)
            return _TunedPolicies(MappedPolicySet(policies), -score, domain)

        stored_policies = [
            (domain, domain.policy_set.policies[0])
            for domain in domains
            if isinstance(domain.policy_set, MappedPolicySet)
        ]
        for domain, policy in stored_policies:
            if self._check_fit(domain, policy, probe):
                return fine_tune_domain(domain, probe.compute_score(policy))

        policies = search.select_policies()
        for domain, policy in stored_policies:
            # If exploring gains nothing, the scan is merely harder than the earlier ones of that domain.
            gain = probe.compute_score(policies[0]) - probe.compute_score(policy)
            if gain < MIN_VARIANT_GAIN and probe.is_safe(policy):
                return fine_tune_domain(domain, probe.compute_score(policy))
        policies = search.train_policies(policies, generator, is_first_scan=True)
        return _TunedPolicies(MappedPolicySet(policies), -probe.compute_score(policies[0]), None)

    def _check_fit(self, domain: DomainRecord, policy: MappedPolicy, probe: ScanProbe) -> bool:
        """Return whether the best `policy` of `domain` keeps its score on `probe`, and matches the source's."""
        drift_factor = 1 if policy.mapping.control_points is None else CURVE_DRIFT_FACTOR
        max_loss = _add_margin(float(domain.loss), drift_factor * self.config.max_loss_drift)
        if -probe.compute_score(policy) > max_loss:
            return False
        # The earlier scans are evidence too, so a stored policy needs neither a margin nor a second view.
        return probe.is_harmless(policy) or probe.raises_score(policy, min_gain=0)

    def _search_sub_policies(
        self, case: CaseInput, predictor: FrozenPredictor, matched_domain: DomainRecord | None
    ) -> _TunedPolicies:
        """Fine-tune the sub-policies of `matched_domain`, or explore all candidates if it is None."""
        generator = self.create_generator(case.fingerprint, "search")
        stored_set = cast(PolicySet, matched_domain.policy_set) if matched_domain else None
        if stored_set:
            dihedral_transforms = stored_set.dihedral_transforms
        else:
            dihedral_transforms = predictor.find_tolerated_transforms(generator)

        objective = PolicyObjective(predictor, self.config, dihedral_transforms)
        search = PolicySearch(objective, self._get_schedule(), generator, case.progress_callback)
        if stored_set:
            policies = search.fine_tune_policies(stored_set.policies)
        else:
            policies = search.explore_candidates(self.config.policy_count)
        loss = self._compute_probe_loss(case, objective, policies[0])
        return _TunedPolicies(PolicySet(policies, dihedral_transforms), loss, matched_domain)

    def _match_sub_policy_domain(
        self, case: CaseInput, predictor: FrozenPredictor, domains: Sequence[DomainRecord]
    ) -> DomainRecord | None:
        """Return the one of `domains` whose best sub-policy has the lowest loss on `case`, if it still fits."""
        candidates = [
            (domain, domain.policy_set.policies[0]) for domain in domains if isinstance(domain.policy_set, PolicySet)
        ]
        if not candidates:
            return None
        objective = PolicyObjective(predictor, self.config)
        max_drift = self.config.max_loss_drift
        # Another scanner's policies can keep their loss, and still be worse here than no augmentation.
        identity_loss = self._compute_probe_loss(case, objective, SubPolicy.create_identity())
        best_loss = _add_margin(identity_loss, max_drift / 2)
        best_domain = None
        for domain, policy in candidates:
            loss = self._compute_probe_loss(case, objective, policy)
            if loss < min(best_loss, _add_margin(float(domain.loss), max_drift)):
                best_loss = loss
                best_domain = domain
        return best_domain

    def _compute_probe_loss(self, case: CaseInput, objective: PolicyObjective, policy: SubPolicy) -> float:
        return float(objective.compute_loss(policy, self.create_generator(case.fingerprint, "probe")))


class SagttaPaper(Sagtta):
    """The search of the paper's operations under the published loss."""

    name = "sagtta-paper"
    config_type = SagttaPaperConfig
    rejects_unsafe_policies = False


class Opttta(Sagtta):
    """The search of the paper's operations under OptTTA's loss."""

    name = "opttta"
    config_type = OptttaConfig
    rejects_unsafe_policies = False


class RandomTta(Sagtta):
    """The control: all operations at once, with fixed spreads and no search."""

    name = "random-tta"

    def _search_policies(
        self, case: CaseInput, predictors: MappedPredictors, shared_state: TensorDict
    ) -> _SearchResult:
        generator = self.create_generator(case.fingerprint, "search")
        dihedral_transforms = predictors.source.find_tolerated_transforms(generator)
        policies = [
            SubPolicy(tuple(Operation), torch.tensor(RANDOM_POLICY_VALUES)) for _ in range(self.config.policy_count)
        ]
        return _SearchResult(PolicySet(policies, dihedral_transforms).to_tensors(), shared_state, "none")


def _get_best_policy(policy_set: PolicySet | MappedPolicySet) -> MappedPolicy:
    best_policy = policy_set.policies[0]
    return MappedPolicy(sub_policy=best_policy) if isinstance(best_policy, SubPolicy) else best_policy


def _remove_unsafe_policies(policy_set: PolicySet, probe: ScanProbe) -> PolicySet:
    """Replace the sub-policies that `probe` finds unsafe by the identity, after the safe ones."""
    safe_policies = [policy for policy in policy_set.policies if probe.is_safe(MappedPolicy(sub_policy=policy))]
    identities = [SubPolicy.create_identity()] * (len(policy_set.policies) - len(safe_policies))
    return replace(policy_set, policies=safe_policies + identities)


def _add_margin(loss: float, fraction: float) -> float:
    return loss + fraction * abs(loss)
