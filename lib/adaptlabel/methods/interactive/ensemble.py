"""The prediction before any annotation: an ensemble whose members are weighted class by class."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum

import torch
from torch import Tensor

from adaptlabel.methods.base import CaseInput
from adaptlabel.methods.interactive.adapted_network import AdaptedNetwork, NetworkState
from adaptlabel.methods.interactive.config import EnsembleConfig
from adaptlabel.methods.interactive.heatmaps import iterate_with_neighbor_mean
from adaptlabel.methods.interactive.points import AnnotatedPoints
from adaptlabel.models.source_model import SourceModel
from adaptlabel.ops.class_maps import compute_soft_dice_of_slabs, prepend_background
from adaptlabel.ops.compact_maps import ClassMaps
from adaptlabel.transforms.bias_field import compute_gain_ratio, correct_bias_field
from adaptlabel.transforms.intensity_curves import INTENSITY_CURVES

# Fills the label map of a kind of member that was not evaluated.
NOT_EVALUATED = 255
# Subtracted from scores before `exp`, to keep it within float32. It cancels in the weighted average.
SCORE_OFFSET = 0.5


class MemberKind(IntEnum):
    """How an ensemble member is computed. The values are stored."""

    SOURCE = 0
    VOLUME_STATISTICS = 1
    ADAPTED = 2
    INTENSITY_CURVE = 3


# The released names of the kinds, in their order.
MEMBER_NAMES = ("source", "bn", "site", "toned")
# Two members use the volume's statistics, with and without bias field correction.
MAX_MEMBER_COUNT = len(MemberKind) + len(INTENSITY_CURVES)


@dataclass(frozen=True)
class MemberEvidence:
    """What earlier cases' annotations say of each `MemberKind`.

    Attributes:
        score_biases: Added to its scores.
        recall_margins: How far its recall exceeded the source's.
        is_adapted_proven: Whether the adapted network was so clearly the best that it may run alone.
    """

    score_biases: Tensor = field(default_factory=lambda: torch.zeros(len(MemberKind)))
    recall_margins: Tensor = field(default_factory=lambda: torch.zeros(len(MemberKind)))
    is_adapted_proven: bool = False


class WeightedAverage:
    """A running average of probabilities, with weights softmax(score / `temperature`) for each class."""

    def __init__(self, temperature: float) -> None:
        self._temperature = temperature
        self._mean: ClassMaps | None = None
        self._total_weight = torch.zeros(())

    def add(self, probabilities: ClassMaps, class_scores: Tensor) -> None:
        """Add `probabilities`, shape (D, C, H, W), with the `class_scores` of the foreground, shape (C - 1,)."""
        weights = torch.exp((class_scores - SCORE_OFFSET) / self._temperature)[:, None, None]
        self._total_weight = self._total_weight + weights
        fractions = weights / self._total_weight

        def update_mean(mean: Tensor, added: Tensor) -> Tensor:
            return prepend_background(mean[:, 1:].lerp(added[:, 1:], fractions))

        self._mean = probabilities if self._mean is None else self._mean.map(update_mean, probabilities)

    def get_mean(self) -> ClassMaps:
        """Return the averaged probabilities, shape (D, C, H, W)."""
        assert self._mean is not None
        return self._mean


@dataclass(frozen=True)
class MemberOutput:
    """A member's `probabilities`, shape (D, C, H, W), and their `interslice_dice`, shape (C - 1,)."""

    probabilities: ClassMaps
    interslice_dice: Tensor


@dataclass(frozen=True)
class EnsembleMember:
    """One prediction of the ensemble.

    Attributes:
        kind: How it was computed.
        network_state: Its network.
        interslice_dice: Soft Dice between its slices and their neighbors, shape (C - 1,). A 2D network processes each
            slice alone, so they agree only where it is confident and, mostly, right.
        class_scores: What its weights in the ensemble derive from, shape (C - 1,).
        is_eligible: Whether there are grounds to serve it in place of the source.
        label_map: Class indices, shape (D, H, W).
    """

    kind: MemberKind
    network_state: NetworkState
    interslice_dice: Tensor
    class_scores: Tensor
    is_eligible: bool
    label_map: Tensor

    @property
    def score(self) -> float:
        """The mean of the class scores."""
        return float(self.class_scores.mean())


class InitialEnsemble:
    """The members' predictions for one case.

    Args:
        model: The source model.
        case: The scan.
        adapted_state: The network learned from earlier cases. Its weights may be empty.
        evidence: The members' record on earlier cases.
        config: Hyperparameters.
        use_curves: Whether intensity curves are tried when the other members score low.
        use_bias_field: Whether bias field correction is tried on a scan with uneven gain.
        points: Annotations of this case, if they are to score the members too.

    Attributes:
        prediction: Follows the best eligible members closely, and is served.
        search_heatmap: Where to search for a class that is not where the members agreed, at half resolution. Each
            member's map has the same mass in it, however low its probabilities are.
    """

    def __init__(
        self,
        model: SourceModel,
        case: CaseInput,
        adapted_state: NetworkState,
        evidence: MemberEvidence,
        config: EnsembleConfig,
        *,
        use_curves: bool,
        use_bias_field: bool,
        points: AnnotatedPoints | None = None,
    ) -> None:
        self._case = case
        self._evidence = evidence
        self._config = config
        self._points = points
        self._pass_numbers = itertools.count(1)
        slices = case.volume.slices
        self.prediction = WeightedAverage(config.prediction_temperature)
        self.search_heatmap: ClassMaps
        self.members: list[EnsembleMember] = []

        adapted_output = None
        if adapted_state.weights:
            adapted_output = self._evaluate(AdaptedNetwork(model, adapted_state).iterate_logits(slices))
            if evidence.is_adapted_proven and not self._is_poor(adapted_output.interslice_dice[None]):
                self._add_member(MemberKind.ADAPTED, adapted_state, adapted_output)
                return

        source_network = model.create_network()

        def add_source_weights(kind: MemberKind, network_state: NetworkState, inputs: Tensor) -> None:
            logit_slabs = AdaptedNetwork(model, network_state, source_network).iterate_logits(inputs)
            self._add_member(kind, network_state, self._evaluate(logit_slabs))

        # It comes first, since the other members overwrite the stored statistics of `source_network`.
        self._add_member(MemberKind.SOURCE, NetworkState(), self._evaluate(source_network.iterate_logits(slices)))
        if adapted_output is not None:
            self._add_member(MemberKind.ADAPTED, adapted_state, adapted_output)
            del adapted_output
        if source_network.norms:
            add_source_weights(MemberKind.VOLUME_STATISTICS, NetworkState(), slices)
        if use_bias_field and compute_gain_ratio(slices) >= config.min_gain_ratio:
            # Fine-tuning learns this member's prediction from the uncorrected scan, so no weights depend on it.
            add_source_weights(MemberKind.VOLUME_STATISTICS, NetworkState(), correct_bias_field(slices))
        if use_curves and self._is_poor(self.stack_interslice_dice()):
            for curve_index in range(len(INTENSITY_CURVES)):
                add_source_weights(MemberKind.INTENSITY_CURVE, NetworkState(curve_index=curve_index), slices)

    def get_best_member(self) -> EnsembleMember:
        """Return the eligible member with the highest score."""
        return max((member for member in self.members if member.is_eligible), key=lambda member: member.score)

    def get_start_state(self) -> NetworkState:
        """Return the network that fine-tuning starts from.

        It keeps the source's statistics if the scan's own gave no eligible prediction.
        """
        best_member = self.get_best_member()
        kinds = {member.kind for member in self.members if member.is_eligible}
        if best_member.kind == MemberKind.SOURCE and MemberKind.VOLUME_STATISTICS not in kinds:
            return NetworkState(uses_source_statistics=True)
        return best_member.network_state

    def stack_label_maps(self) -> Tensor:
        """Return the label map of the best member of each `MemberKind`, or `NOT_EVALUATED`, shape (4, D, H, W)."""
        label_map = self.members[0].label_map
        label_maps = label_map.new_full((len(MemberKind), *label_map.shape), NOT_EVALUATED)
        for kind in MemberKind:
            if members := [member for member in self.members if member.kind == kind]:
                label_maps[kind] = max(members, key=lambda member: member.score).label_map
        return label_maps

    def stack_interslice_dice(self) -> Tensor:
        """Return each member's inter-slice Dice in the classes that judge the scan, shape (members, classes)."""
        return self._select_judged_classes(torch.stack([member.interslice_dice for member in self.members]))

    def _select_judged_classes(self, interslice_dice: Tensor) -> Tensor:
        best_classes = interslice_dice.amax(0).argsort(descending=True)[: self._config.max_judged_class_count]
        return interslice_dice[:, best_classes]

    def _is_poor(self, interslice_dice: Tensor) -> bool:
        """Return whether members with `interslice_dice`, shape (members, classes), are too inconsistent to suffice."""
        interslice_dice = self._select_judged_classes(interslice_dice)
        all_members_are_poor = interslice_dice.mean(1).max() < self._config.min_mean_interslice_dice
        one_class_is_poor = interslice_dice.amax(0).min() < self._config.min_class_interslice_dice
        return bool(all_members_are_poor or one_class_is_poor)

    def _evaluate(self, logit_slabs: Iterator[Tensor]) -> MemberOutput:
        config = self._config
        volume = self._case.volume
        probability_slabs = (logits.contiguous().softmax(1) for logits in logit_slabs)
        probabilities = ClassMaps.from_slabs(probability_slabs, len(volume.slices))
        neighbor_pairs = iterate_with_neighbor_mean(probabilities.half_resolution, volume, config.neighbor_distance)
        interslice_dice = compute_soft_dice_of_slabs(neighbor_pairs, smoothing=config.dice_smoothing)
        self._case.progress_callback(next(self._pass_numbers), MAX_MEMBER_COUNT)
        return MemberOutput(probabilities, interslice_dice)

    def _add_member(self, kind: MemberKind, network_state: NetworkState, output: MemberOutput) -> None:
        """The first member is always eligible: it is the source, or the adapted network on its own."""
        config = self._config
        interslice_dice = output.interslice_dice
        label_map = output.probabilities.argmax()
        penalty = config.curve_penalty if kind == MemberKind.INTENSITY_CURVE else 0
        class_scores = (interslice_dice + interslice_dice.mean()) / 2 + self._evidence.score_biases[kind] - penalty
        if self._points is not None:
            point_dice = self._points.compute_dice(label_map, background_weight=0)
            class_scores += config.annotation_score_weight * (point_dice - 0.5)

        is_eligible = not self.members or self._may_replace_source(kind, interslice_dice, label_map)
        if is_eligible:
            self.prediction.add(output.probabilities, class_scores)

        search_weight = config.adapted_search_weight if kind == MemberKind.ADAPTED else 1
        self._add_to_search_heatmap(output.probabilities.half_resolution, search_weight)
        self.members.append(EnsembleMember(kind, network_state, interslice_dice, class_scores, is_eligible, label_map))

    def _add_to_search_heatmap(self, half_probabilities: ClassMaps, weight: float) -> None:
        scales = weight / half_probabilities.compute_class_sums()[1:, None, None].clamp_min(1e-12)
        if self.members:
            self.search_heatmap = half_probabilities.map(
                lambda slab, heatmap: heatmap + slab[:, 1:] * scales, self.search_heatmap
            )
        else:
            self.search_heatmap = half_probabilities.map(lambda slab: slab[:, 1:] * scales)

    def _may_replace_source(self, kind: MemberKind, interslice_dice: Tensor, label_map: Tensor) -> bool:
        """A small structure is never consistent across slices, so a higher inter-slice Dice alone is not enough."""
        config = self._config
        # A scan may contain only some of the classes, so the best k count, for any k.
        class_counts = torch.arange(1, len(interslice_dice) + 1, device=interslice_dice.device)
        top_means = interslice_dice.sort(descending=True).values.cumsum(0) / class_counts
        lower_bound = (top_means - config.interslice_dice_margin / class_counts.sqrt()).max()
        is_consistent = lower_bound + self._evidence.score_biases[kind] >= config.min_interslice_dice
        gained_class_count = int((interslice_dice - self.members[0].interslice_dice >= config.min_class_gain).sum())
        restores_classes = kind == MemberKind.VOLUME_STATISTICS and gained_class_count >= config.min_gained_class_count
        return bool(is_consistent) or restores_classes or self._is_supported_by_annotations(kind, label_map)

    def _is_supported_by_annotations(self, kind: MemberKind, label_map: Tensor) -> bool:
        """Recall alone rewards oversegmentation, and Dice on the queries alone rewards an empty mask."""
        min_margin = self._config.min_annotation_margin
        if self._points is None:
            has_better_recall = self._evidence.recall_margins[kind] >= min_margin
            return kind == MemberKind.ADAPTED and bool(has_better_recall and self._evidence.score_biases[kind] > 0)
        source_map = self.members[0].label_map
        recall_margin = self._points.compute_recall(label_map) - self._points.compute_recall(source_map)
        dice_margin = self._points.compute_dice(label_map, 0) - self._points.compute_dice(source_map, 0)
        return bool(torch.minimum(recall_margin, dice_margin) >= min_margin)
