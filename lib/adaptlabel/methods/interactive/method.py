"""The default method: an initial ensemble, fine-tuning on annotations with pseudo-labels, and replay."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from adaptlabel.data.query_patch import QueryPatch
from adaptlabel.methods.base import AdaptationResult, CaseInput, Prediction, ReplayBuffer, ReplayMethod, TensorDict
from adaptlabel.methods.interactive.acquisition import (
    iterate_smoothed_probabilities,
    select_foreground,
    select_query_classes,
    select_query_coordinates,
)
from adaptlabel.methods.interactive.adapted_network import AdaptedNetwork, NetworkState
from adaptlabel.methods.interactive.class_status import ClassStatus
from adaptlabel.methods.interactive.config import InteractiveConfig
from adaptlabel.methods.interactive.conflicts import has_label_conflict
from adaptlabel.methods.interactive.connected_components import (
    count_small_component_verdicts,
    filter_small_components,
    find_components,
    suppress_voxels,
)
from adaptlabel.methods.interactive.diagnostics import build_diagnostics
from adaptlabel.methods.interactive.ensemble import NOT_EVALUATED, InitialEnsemble, MemberEvidence, MemberKind
from adaptlabel.methods.interactive.fine_tuning import blend_with_pseudo_labels, build_pseudo_labels, fine_tune
from adaptlabel.methods.interactive.heatmaps import normalize_per_class
from adaptlabel.methods.interactive.input_adapter import NO_CURVE
from adaptlabel.methods.interactive.points import AnnotatedPoints
from adaptlabel.methods.interactive.prequential import SERVED_INDEX
from adaptlabel.methods.interactive.region_growing import add_regions, grow_regions
from adaptlabel.methods.interactive.replay import (
    ReplayCase,
    compute_case_dice,
    load_replay_cases,
    select_replay_indices,
    train_on_cases,
    train_without_adapter,
)
from adaptlabel.methods.interactive.residual_field import add_residual_field
from adaptlabel.methods.interactive.ripu_queries import select_ripu_queries
from adaptlabel.methods.interactive.state import CaseState, QuantizedMap, SharedState
from adaptlabel.models.network import NetworkRunner, Weights
from adaptlabel.ops.compact_maps import ClassMaps
from adaptlabel.ops.filters import downsample_2x
from adaptlabel.ops.slabs import concatenate_slabs
from adaptlabel.utils.errors import InputError


class InteractiveAdaptation(ReplayMethod[InteractiveConfig]):
    """The method that `docs/learner.md` describes. Its state is a `CaseState` and a `SharedState`."""

    name = "odes"
    config_type = InteractiveConfig

    def predict(self, case: CaseInput, shared_state: TensorDict) -> Prediction:
        """Segment `case` with its fine-tuned weights or, before any, with the ensemble under `shared_state`."""
        state = SharedState.from_tensors(shared_state, self.model)
        points = self._get_points(case)
        if case.case_state:
            case_state = CaseState.from_tensors(case.case_state)
            logits = self._predict_fine_tuned(case, case_state, points)
        else:
            logits, case_state = self._predict_initial(case, state)

        status = ClassStatus(case, case_state, self.config)
        logits = self._suppress_classes(logits, status.is_declared_absent, status.is_suppressed)
        if self.config.is_enabled("component_filter"):
            logits = filter_small_components(logits, points, case_state.small_component_counts, self.config.components)

        half_logits = logits.half_resolution
        confidences = status.compute_confidences(half_logits)
        mean_confidence = float(confidences[status.is_queryable].mean().nan_to_num())
        case_state = replace(case_state, class_confidences=confidences, confidence=mean_confidence)
        if not case.case_state:
            label_maps = torch.cat([case_state.member_label_maps, logits.argmax()[None]])
            case_state = replace(case_state, member_label_maps=label_maps, initial_confidences=confidences)
        diagnostics = build_diagnostics(
            half_logits,
            confidences,
            case_state,
            status,
            self.model.labels,
            self.config,
            annotated_cell_count=len(points.cell_keys.unique()),
            has_accurate_history=state.scores.has_accurate_history(self.config.dice_estimate),
        )
        return Prediction(logits, case_state.to_tensors(), diagnostics)

    def get_saliency_inputs(
        self, case: CaseInput, prediction: Prediction, shared_state: TensorDict
    ) -> tuple[NetworkRunner, Tensor]:
        """Return the network and input of `prediction` for `case`: the best member's, before fine-tuning."""
        case_state = CaseState.from_tensors(prediction.case_state)
        network = AdaptedNetwork(self.model, case_state.network)
        slices = network.build_input_transform(case.volume.slices)(case.volume.slices)
        if network.runner.norms and (case.case_state or case_state.member_kind != MemberKind.SOURCE):
            network.runner.store_volume_statistics(slices)
        return network.runner, slices

    def select_queries(
        self, case: CaseInput, prediction: Prediction, shared_state: TensorDict, query_count: int
    ) -> list[QueryPatch]:
        """Return up to `query_count` patches of `case`, given `prediction`. `shared_state` is not needed."""
        config = self.config.acquisition
        if config.strategy == "ripu":
            generator = self.create_generator(case.fingerprint, "ranking")
            network = self.model.create_network()
            return select_ripu_queries(network, case, prediction.logits, generator, config, query_count)
        case_state = CaseState.from_tensors(prediction.case_state)
        status = ClassStatus(case, case_state, self.config)
        points = self._get_points(case)
        classes = select_query_classes(
            case_state.class_confidences,
            prediction.logits.half_resolution,
            config,
            is_queryable=status.is_queryable,
            is_confirmed=status.is_confirmed,
        )

        # From here on, maps are dense and have only the background and `classes`.
        confidences = case_state.class_confidences[classes]
        is_confirmed = status.is_confirmed[classes]
        half_logits = select_foreground(prediction.logits.half_resolution, classes)
        smoothed = iterate_smoothed_probabilities(half_logits, case.volume, config)
        probabilities = concatenate_slabs(smoothed, len(half_logits))

        # A suppressed class is searched for wherever any ensemble member gave it some probability. So is every
        # unconfirmed one on an unfamiliar scan, except a lone class: a small one is inconsistent even when right.
        is_unreliable = status.is_out_of_distribution and len(classes) > 1
        is_searched = status.is_suppressed[classes] | (~is_confirmed & is_unreliable)
        if is_searched.any():
            search_heatmap = case_state.search_heatmap.to_values()
            heatmaps = search_heatmap.reduce_classes(lambda slab: slab[:, classes[is_searched]])
            probabilities[:, 1:][:, is_searched] = config.search_probability * heatmaps**2

        # An unconfirmed class is doubtful once it was asked about, which is certain only if every round asks about all.
        was_queried = len(points) > 0 and len(classes) == len(self.model.labels)
        is_doubtful = (confidences < self.config.class_status.medium_confidence) | was_queried
        coordinates = select_query_coordinates(
            half_logits[:],
            probabilities,
            case.volume,
            points,
            config,
            is_queryable=status.is_queryable[classes],
            is_undetected=is_doubtful & ~is_confirmed,
            query_count=query_count,
        )
        voxels = case.volume.find_nearest_voxels(coordinates)
        return case.volume.build_query_patches(voxels, patch_size=config.patch_size)

    def adapt(self, case: CaseInput, prediction: Prediction, base_state: TensorDict) -> AdaptationResult:
        """Fine-tune on `case` with `prediction` as pseudo-labels, and add the result to `base_state`."""
        config = self.config
        points = self._get_points(case)
        state = SharedState.from_tensors(base_state, self.model)
        case_state = CaseState.from_tensors(prediction.case_state)
        status = ClassStatus(case, case_state, config)
        if status.is_out_of_distribution:
            state = replace(state, excluded_scans=state.excluded_scans | {case.fingerprint})
        if not len(points):
            # An absent class alone teaches nothing, and the ensemble is better than any one member.
            return AdaptationResult(state.to_tensors())

        has_conflict = self._has_conflict(case_state, points)
        is_held_back = has_conflict and state.conflict_count < config.validation.max_held_back_count
        logits = prediction.logits
        if self._needs_curve_selection(state, case_state):
            logits, case_state = self._select_curve(case, state, case_state, points)
            status = ClassStatus(case, case_state, config)
        logits, is_rejected = self._suppress_rejected_components(logits, points, case_state.confidence)
        logits = self._suppress_classes(logits, status.is_declared_absent, status.is_declared_absent)
        half_probabilities = logits.map(lambda slab: downsample_2x(slab.softmax(1)))

        pseudo_labels = build_pseudo_labels(logits, half_probabilities, case.volume, points, config.fine_tuning)
        if not config.is_enabled("pseudo_labels"):
            pseudo_labels = pseudo_labels.map_values(torch.zeros_like)
        weighted_pseudo_labels = pseudo_labels
        is_undetected = status.compute_confidences(logits.half_resolution) < config.class_status.low_confidence
        is_seed = (points.class_indices > 0) & is_undetected[points.class_indices - 1]
        if config.is_enabled("region_growing") and is_seed.any():
            regions = grow_regions(case.volume, points, is_seed, config.region_growing)
            weighted_pseudo_labels = add_regions(pseudo_labels, regions, 1 + config.region_growing.loss_weight)
            pseudo_labels = add_regions(pseudo_labels, regions, 1)
        del logits

        network = AdaptedNetwork(self.model, case_state.network)
        fine_tune(
            network,
            case.volume.slices,
            weighted_pseudo_labels,
            points,
            self.create_generator(case.fingerprint, len(points)),
            config.fine_tuning,
            confidence=case_state.confidence,
            train_adapter=config.is_enabled("trainable_adapter"),
            progress_callback=case.progress_callback,
        )

        case_state = replace(
            case_state,
            network=network.get_state(),
            is_held_back=is_held_back,
            pseudo_labels=QuantizedMap.from_values(pseudo_labels),
            rejection_counts=case_state.rejection_counts + is_rejected,
            previous_label_map=prediction.logits.half_resolution.argmax(),
        )
        if is_held_back:
            state = replace(state, excluded_scans=state.excluded_scans | {case.fingerprint})
        elif not status.is_out_of_distribution:
            state = self._add_case(state, case, case_state, points)
        state = replace(state, conflict_count=state.conflict_count + 1 if has_conflict else 0)
        return AdaptationResult(state.to_tensors(), case_state.to_tensors())

    def consolidate(
        self, shared_state: TensorDict, replay_buffer: ReplayBuffer, yield_to_requests: Callable[[], None]
    ) -> TensorDict:
        """Return `shared_state` trained on `replay_buffer`, calling `yield_to_requests` between steps.

        It is returned unchanged if the trained network does clearly worse on the oldest and the newest case.
        """
        config = self.config
        if not config.is_enabled("replay"):
            return shared_state
        state = SharedState.from_tensors(shared_state, self.model)
        generator = self.create_generator("consolidation", len(replay_buffer))
        cases = self._load_replay_cases(state, replay_buffer, generator)
        if not cases:
            return shared_state
        network = AdaptedNetwork(self.model, state.network)

        def validate_network() -> list[float]:
            scores = []
            for case in cases[:-1][:1] + cases[-1:]:
                yield_to_requests()
                scores.append(compute_case_dice(network, case))
            return scores

        earlier_scores = validate_network()
        error = 1 - earlier_scores[-1]
        train_adapter = config.is_enabled("trainable_adapter")
        train_on_cases(
            network, cases, generator, config.replay, yield_to_requests, error=error, train_adapter=train_adapter
        )
        if fmean(validate_network()) < fmean(earlier_scores) - config.validation.max_dice_loss:
            return shared_state
        return replace(state, network=network.get_state()).to_tensors()

    def get_adapted_weights(self, shared_state: TensorDict) -> Weights:
        """Return the shared network's weights in `shared_state`, without its input adapter."""
        return SharedState.from_tensors(shared_state, self.model).network.weights

    def predict_adapted(self, shared_state: TensorDict, slices: Tensor) -> Iterator[Tensor]:
        """Yield slabs of the logits of the shared network in `shared_state`, with its input adapter, for `slices`."""
        network_state = SharedState.from_tensors(shared_state, self.model).network
        return AdaptedNetwork(self.model, network_state).iterate_logits(slices)

    def uses_volume_statistics(self, shared_state: TensorDict) -> bool:
        """Return whether the shared network in `shared_state` normalizes each scan with its own statistics."""
        return not SharedState.from_tensors(shared_state, self.model).network.uses_source_statistics

    def compute_export_weights(self, shared_state: TensorDict, replay_buffer: ReplayBuffer) -> Weights:
        """Return the weights of `shared_state`, retrained on `replay_buffer` if they depend on an input adapter."""
        state = SharedState.from_tensors(shared_state, self.model)
        if state.network.curve_index == NO_CURVE:
            return state.network.weights
        generator = self.create_generator("export", len(replay_buffer))
        cases = self._load_replay_cases(state, replay_buffer, generator)
        if not cases:
            raise InputError("The input adapter cannot be removed: none of the annotated scans is in the studies.")
        network = AdaptedNetwork(self.model, state.network)
        train_without_adapter(network, cases, generator, self.config.replay)
        return network.runner.get_weights()

    def get_status(self, shared_state: TensorDict) -> dict[str, Any]:
        """Return the prequential scores in `shared_state`."""
        return {"running_score": SharedState.from_tensors(shared_state, self.model).scores.compute_mean_scores()}

    def _get_points(self, case: CaseInput) -> AnnotatedPoints:
        coordinates, class_indices = case.get_annotated_points()
        return AnnotatedPoints(coordinates, class_indices, self.config.point_weighting)

    def _predict_fine_tuned(self, case: CaseInput, case_state: CaseState, points: AnnotatedPoints) -> ClassMaps:
        config = self.config
        assert case_state.pseudo_labels is not None
        logit_slabs = AdaptedNetwork(self.model, case_state.network).iterate_logits(case.volume.slices)
        pseudo_labels = case_state.pseudo_labels.to_values()
        logits = blend_with_pseudo_labels(logit_slabs, pseudo_labels, case.volume, config.fine_tuning)
        if not config.is_enabled("residual_field"):
            return logits
        return add_residual_field(logits, case.volume, points, config.residual_field)

    def _predict_initial(
        self, case: CaseInput, state: SharedState, points: AnnotatedPoints | None = None
    ) -> tuple[ClassMaps, CaseState]:
        config = self.config
        evidence = MemberEvidence()
        if config.is_enabled("prequential_scores"):
            evidence = state.scores.compute_evidence(config.prequential)
        ensemble = InitialEnsemble(
            self.model,
            case,
            state.network,
            evidence,
            config.ensemble,
            use_curves=config.is_enabled("intensity_curves"),
            use_bias_field=config.is_enabled("bias_field"),
            points=points,
        )
        class_count = len(self.model.labels)
        case_state = CaseState(
            member_kind=ensemble.get_best_member().kind,
            network=ensemble.get_start_state(),
            interslice_dice=float(ensemble.stack_interslice_dice().mean(1).max()),
            initial_confidences=torch.zeros(class_count),
            class_confidences=torch.zeros(class_count),
            small_component_counts=state.small_component_counts,
            rejection_counts=case.volume.slices.new_zeros(class_count, dtype=torch.long),
            member_label_maps=ensemble.stack_label_maps(),
            search_heatmap=QuantizedMap.from_values(normalize_per_class(ensemble.search_heatmap)),
        )
        return ensemble.prediction.get_mean().map_values(lambda mean: mean.clamp_min(1e-6).log_()), case_state

    def _needs_curve_selection(self, state: SharedState, case_state: CaseState) -> bool:
        """The first learned case fixes the shared curve, which the inter-slice Dice alone may choose badly.

        Queries fall where the served mask is weakest, so their annotations do not overrule a confident one.
        """
        is_first_round = case_state.pseudo_labels is None and not state.network.weights
        has_curve_members = case_state.member_label_maps[MemberKind.INTENSITY_CURVE, 0, 0, 0] != NOT_EVALUATED
        is_uncertain = case_state.confidence < self.config.ensemble.curve_selection_confidence
        return is_first_round and bool(has_curve_members) and is_uncertain

    def _select_curve(
        self, case: CaseInput, state: SharedState, case_state: CaseState, points: AnnotatedPoints
    ) -> tuple[ClassMaps, CaseState]:
        """Weight the ensemble again, with `points`. The label maps stay those from before any annotation."""
        report_progress = case.progress_callback
        step_count = self.config.fine_tuning.step_count
        case = replace(case, progress_callback=lambda member_count, max_member_count: report_progress(0, step_count))
        logits, selected = self._predict_initial(case, state, points)
        return logits, replace(case_state, member_kind=selected.member_kind, network=selected.network)

    def _has_conflict(self, case_state: CaseState, points: AnnotatedPoints) -> bool:
        if case_state.interslice_dice < self.config.validation.min_interslice_dice:
            return False
        label_map = case_state.member_label_maps[SERVED_INDEX]
        return has_label_conflict(label_map, case_state.initial_confidences, points, self.config)

    def _suppress_classes(self, logits: ClassMaps, is_absent: Tensor, is_suppressed: Tensor) -> ClassMaps:
        """Remove each class that `is_suppressed`. If it also `is_absent`, only the background gains its voxels."""
        if not is_suppressed.any():
            return logits

        def suppress_slab(slab: Tensor) -> Tensor:
            slab = slab.clone()
            if is_absent.any():
                slab[:, 0] = slab[:, 0].maximum(slab[:, 1:][:, is_absent].amax(1))
            slab[:, 1:][:, is_suppressed] = slab[:, :1] - self.config.components.suppression_logit_margin
            return slab

        return logits.map(suppress_slab)

    def _suppress_rejected_components(
        self, logits: ClassMaps, points: AnnotatedPoints, confidence: float
    ) -> tuple[ClassMaps, Tensor]:
        """Return the remaining `logits`, and which classes have few or no voxels left, shape (C - 1,)."""
        config = self.config
        label_map = logits.argmax()
        removed_classes = np.zeros(label_map.shape, np.uint8)
        is_class_rejected = torch.ones(len(self.model.labels), dtype=torch.bool, device=label_map.device)
        for components in find_components(label_map, points, config.components):
            is_rejected = components.find_rejected(is_confident=confidence >= config.class_status.high_confidence)
            components.mark(removed_classes, is_rejected)
            min_rejected_size = config.class_status.rejected_size_fraction * components.sizes.sum()
            rejected_size = components.sizes[is_rejected].sum()
            is_class_rejected[components.class_index - 1] = bool(rejected_size >= min_rejected_size)
        return suppress_voxels(logits, removed_classes, config.components.suppression_logit_margin), is_class_rejected

    def _add_case(
        self, state: SharedState, case: CaseInput, case_state: CaseState, points: AnnotatedPoints
    ) -> SharedState:
        """Return the state that later cases get at once, and that replay starts from."""
        config = self.config
        start_label_map = case_state.member_label_maps[case_state.member_kind]
        class_count = len(self.model.labels)
        verdict_counts = count_small_component_verdicts(start_label_map, points, class_count, config.components)
        return replace(
            state,
            network=self._update_shared_network(state.network, case_state),
            scores=state.scores.add_case(case_state.member_label_maps, points, config.prequential),
            small_component_counts=state.small_component_counts + verdict_counts,
            excluded_scans=state.excluded_scans - {case.fingerprint},
        )

    def _update_shared_network(self, shared_network: NetworkState, case_state: CaseState) -> NetworkState:
        if not shared_network.weights:
            untrained = replace(case_state.network, weights={}, adapter_weights={})
            shared_network = AdaptedNetwork(self.model, untrained).get_state()
        elif case_state.member_kind != MemberKind.ADAPTED:
            # Weights that were trained from another start cannot be averaged with the shared ones.
            return shared_network
        return shared_network.interpolate(case_state.network, self.config.replay.weight_update_fraction)

    def _load_replay_cases(
        self, state: SharedState, replay_buffer: ReplayBuffer, generator: torch.Generator
    ) -> list[ReplayCase]:
        config = self.config.replay

        def load_case(case_index: int) -> ReplayCase | None:
            loaded = replay_buffer.load_case(case_index)
            if loaded is None or loaded[0].fingerprint in state.excluded_scans:
                return None
            case, mask = loaded
            return ReplayCase.from_mask(case, case.annotations.apply_to_mask(mask), config)

        return load_replay_cases(select_replay_indices(len(replay_buffer), generator, config), load_case, config)
