"""The method's typed state. The serializers here are the only code that knows the stored keys."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from adaptlabel.methods.base import TensorDict, add_prefixes, extract_prefix
from adaptlabel.methods.interactive.adapted_network import NetworkState
from adaptlabel.methods.interactive.ensemble import MemberKind
from adaptlabel.methods.interactive.input_adapter import NO_CURVE
from adaptlabel.methods.interactive.prequential import PrequentialScores
from adaptlabel.models.source_model import SourceModel
from adaptlabel.ops.compact_maps import ClassMaps


@dataclass(frozen=True)
class QuantizedMap:
    """Values from 0 to 1, held as `levels` of type uint8."""

    levels: ClassMaps

    @classmethod
    def from_values(cls, values: ClassMaps) -> Self:
        """Quantize `values`, clipping them to [0, 1]."""
        return cls(values.map_values(lambda stored: (stored.float().clamp(0, 1) * 255).round().to(torch.uint8)))

    def to_values(self) -> ClassMaps:
        """Return the values as float32."""
        return self.levels.map_values(lambda levels: levels / 255)

    @classmethod
    def from_tensors(cls, tensors: TensorDict, key: str) -> Self:
        """Deserialize the map that `tensors` hold under `key`."""
        class_count = int(tensors.get(f"{key}/class_count", 0))
        return cls(ClassMaps(tensors[key], tensors.get(f"{key}/top_classes"), class_count))

    def to_tensors(self, key: str) -> dict[str, Tensor]:
        """Serialize the map under `key`, and under keys that start with it if the map is compact."""
        tensors = {key: self.levels.values}
        if self.levels.top_classes is not None:
            tensors[f"{key}/top_classes"] = self.levels.top_classes
            tensors[f"{key}/class_count"] = torch.tensor(self.levels.compact_class_count)
        return tensors


@dataclass(frozen=True)
class CaseState:
    """What the method keeps about one scan. It contains no image.

    Attributes:
        member_kind: The ensemble member that fine-tuning starts from.
        network: The case's network.
        interslice_dice: The best mean inter-slice Dice of any member.
        initial_confidences: Each class's confidence in the initial prediction, shape (C - 1,).
        class_confidences: The same in the latest prediction.
        small_component_counts: Those of the `SharedState` when the case began.
        rejection_counts: Rounds in which each foreground class was rejected or searched for in vain, shape (C - 1,).
        member_label_maps: The initial prediction of each `MemberKind`, and then the served one, shape (5, D, H, W).
        search_heatmap: Where to search for a rejected class, shape (D, C - 1, h, w).
        confidence: The mean class confidence of the latest prediction, from 0 to 1.
        is_held_back: Whether the annotations conflict with the initial prediction, and change no other case.
        pseudo_labels: Those of the latest round, shape (D, C, h, w), or None before the first.
        previous_label_map: Class indices before the latest round, shape (D, h, w), or None before the first.
    """

    member_kind: MemberKind
    network: NetworkState
    interslice_dice: float
    initial_confidences: Tensor
    class_confidences: Tensor
    small_component_counts: Tensor
    rejection_counts: Tensor
    member_label_maps: Tensor
    search_heatmap: QuantizedMap
    confidence: float = 0
    is_held_back: bool = False
    pseudo_labels: QuantizedMap | None = None
    previous_label_map: Tensor | None = None

    @classmethod
    def from_tensors(cls, tensors: TensorDict) -> Self:
        """Deserialize `tensors`, as written by `to_tensors` or in state format 1."""
        class_count = len(tensors["denials"])
        return cls(
            member_kind=MemberKind(int(tensors["kind"])),
            network=_deserialize_network(tensors, "weights"),
            interslice_dice=float(tensors["coherence"]),
            initial_confidences=tensors.get("initial_confidences", torch.zeros(class_count)),
            class_confidences=tensors.get("class_confidences", torch.zeros(class_count)),
            small_component_counts=tensors.get("small_component_counts", torch.zeros(class_count, 2)),
            rejection_counts=tensors["denials"],
            member_label_maps=tensors["looks"],
            search_heatmap=QuantizedMap.from_tensors(tensors, "leads"),
            confidence=float(tensors.get("confidence", 0)),
            is_held_back=bool(tensors.get("held_back", False)),
            pseudo_labels=QuantizedMap.from_tensors(tensors, "anchor") if "anchor" in tensors else None,
            previous_label_map=tensors.get("last"),
        )

    def to_tensors(self) -> TensorDict:
        """Serialize the state."""
        tensors = {
            "kind": torch.tensor(int(self.member_kind)),
            "coherence": torch.tensor(self.interslice_dice),
            "initial_confidences": self.initial_confidences,
            "small_component_counts": self.small_component_counts,
            "denials": self.rejection_counts,
            "looks": self.member_label_maps,
            **self.search_heatmap.to_tensors("leads"),
            "class_confidences": self.class_confidences,
            "confidence": torch.tensor(self.confidence),
            "held_back": torch.tensor(self.is_held_back),
        }
        if self.pseudo_labels is not None:
            tensors |= self.pseudo_labels.to_tensors("anchor")
        if self.previous_label_map is not None:
            tensors["last"] = self.previous_label_map
        return tensors | _serialize_network(self.network, "weights")


@dataclass(frozen=True)
class SharedState:
    """What earlier cases contribute to later ones.

    Attributes:
        network: The shared network. Its weights are empty until a case has been learned.
        scores: The ensemble members' prequential scores.
        small_component_counts: How many small components annotations confirmed and contradicted, shape (C - 1, 2).
        excluded_scans: Fingerprints of the scans that must not change the shared state.
        conflict_count: How many of the latest cases in a row had a label conflict.
    """

    network: NetworkState
    scores: PrequentialScores
    small_component_counts: Tensor
    excluded_scans: frozenset[str]
    conflict_count: int

    @classmethod
    def from_tensors(cls, tensors: TensorDict, model: SourceModel) -> Self:
        """Deserialize `tensors` of `model`, which are empty, written by `to_tensors`, or in state format 1."""
        scores = PrequentialScores()
        if "evidence/scores" in tensors:
            scores = PrequentialScores(
                score_sums=tensors["evidence/scores"].cpu(),
                margin_sums=tensors["evidence/leads"].cpu(),
                recall_margin_sums=tensors.get("evidence/recall_margins", scores.recall_margin_sums).cpu(),
                weight_sums=tensors["evidence/weights"].cpu(),
                win_count=float(tensors.get("evidence/win_count", 0)),
            )
        return cls(
            network=_deserialize_network(tensors, "site"),
            scores=scores,
            # Format 1 pooled these counts over all classes, under another key. They start again from zero.
            small_component_counts=tensors.get("small_component_counts", torch.zeros(len(model.labels), 2)).cpu(),
            excluded_scans=frozenset(extract_prefix(tensors, "apart")),
            conflict_count=int(tensors.get("conflict_count", 0)),
        )

    def to_tensors(self) -> TensorDict:
        """Serialize the state."""
        tensors = {
            "evidence/scores": self.scores.score_sums,
            "evidence/leads": self.scores.margin_sums,
            "evidence/weights": self.scores.weight_sums,
            "evidence/recall_margins": self.scores.recall_margin_sums,
            "evidence/win_count": torch.tensor(float(self.scores.win_count)),
            "small_component_counts": self.small_component_counts,
            "conflict_count": torch.tensor(self.conflict_count),
        }
        exclusion_flags = {fingerprint: torch.ones(()) for fingerprint in sorted(self.excluded_scans)}
        return tensors | add_prefixes({"apart": exclusion_flags}) | _serialize_network(self.network, "site")


def _deserialize_network(tensors: TensorDict, weights_prefix: str) -> NetworkState:
    return NetworkState(
        weights=extract_prefix(tensors, weights_prefix),
        curve_index=int(tensors.get("tone", NO_CURVE)),
        adapter_weights=extract_prefix(tensors, "adapter"),
        uses_source_statistics=bool(tensors.get("source_statistics", False)),
    )


def _serialize_network(network: NetworkState, weights_prefix: str) -> dict[str, Tensor]:
    tensors = {
        "tone": torch.tensor(network.curve_index),
        "source_statistics": torch.tensor(network.uses_source_statistics),
    }
    return tensors | add_prefixes({weights_prefix: network.weights, "adapter": network.adapter_weights})
