"""What SaGTTA stores: one policy set for each scan, and a list of them that later scans start from."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from adaptlabel.methods.base import TensorDict, add_prefixes, extract_prefix
from adaptlabel.methods.sagtta.intensity_mapping import IDENTITY_MAPPING, IntensityMapping
from adaptlabel.methods.sagtta.policy import SubPolicy
from adaptlabel.methods.sagtta.transforms import DIHEDRAL_TRANSFORMS, DihedralTransform


@dataclass(frozen=True)
class PolicySet:
    """The augmentations of one ensemble.

    Attributes:
        policies: The sub-policies, best first.
        dihedral_transforms: The flips and rotations that the model tolerates.
    """

    policies: Sequence[SubPolicy]
    dihedral_transforms: Sequence[DihedralTransform]

    @classmethod
    def from_tensors(cls, tensors: TensorDict) -> Self:
        """Deserialize `tensors`."""
        policies = [SubPolicy.from_tensors(group) for group in _extract_numbered_groups(tensors, "policy")]
        return cls(policies, [DIHEDRAL_TRANSFORMS[index] for index in tensors["turns"].tolist()])

    def to_tensors(self) -> dict[str, Tensor]:
        """Serialize under the stored keys."""
        groups = {f"policy{index}": policy.to_tensors() for index, policy in enumerate(self.policies)}
        transform_indices = [DIHEDRAL_TRANSFORMS.index(transform) for transform in self.dihedral_transforms]
        return {**add_prefixes(groups), "turns": torch.tensor(transform_indices)}


@dataclass(frozen=True, eq=False)
class MappedPolicy:
    """An intensity `mapping` followed by a `sub_policy`. The defaults change nothing."""

    mapping: IntensityMapping = IDENTITY_MAPPING
    sub_policy: SubPolicy = field(default_factory=SubPolicy.create_identity)

    @classmethod
    def from_tensors(cls, tensors: TensorDict) -> Self:
        """Deserialize `tensors`, which need not hold a sub-policy."""
        mapping = IntensityMapping.from_tensors(tensors)
        sub_policy_tensors = extract_prefix(tensors, "sub_policy")
        return cls(mapping, SubPolicy.from_tensors(sub_policy_tensors)) if sub_policy_tensors else cls(mapping)

    def to_tensors(self) -> dict[str, Tensor]:
        """Serialize under the stored keys."""
        return self.mapping.to_tensors() | add_prefixes({"sub_policy": self.sub_policy.to_tensors()})

    @property
    def is_identity(self) -> bool:
        """Whether it gives the source's prediction."""
        return self.sub_policy.is_identity and not self.mapping.list_descriptions()

    def format_description(self) -> str:
        """Return the operations that change something, for display."""
        descriptions = self.mapping.list_descriptions()
        if not (descriptions and self.sub_policy.is_identity):
            descriptions.append(self.sub_policy.format_description())
        return ", ".join(descriptions)


@dataclass(frozen=True)
class MappedPolicySet:
    """The augmentations of one ensemble of the default search.

    Attributes:
        policies: The policies, best first.
        stops_early: Whether the remaining policies are skipped once the prediction is confident or stable.
    """

    policies: Sequence[MappedPolicy]
    stops_early: bool = True

    @classmethod
    def from_tensors(cls, tensors: TensorDict) -> Self:
        """Deserialize `tensors`. Without a stored `stops_early`, all policies are averaged."""
        policies = [MappedPolicy.from_tensors(group) for group in _extract_numbered_groups(tensors, "curve")]
        return cls(policies, bool(tensors.get("stops_early", False)))

    def to_tensors(self) -> dict[str, Tensor]:
        """Serialize under the stored keys."""
        groups = {f"curve{index}": policy.to_tensors() for index, policy in enumerate(self.policies)}
        return {**add_prefixes(groups), "stops_early": torch.tensor(int(self.stops_early))}


def deserialize_policies(tensors: TensorDict) -> PolicySet | MappedPolicySet:
    """Return whichever kind of set `tensors` holds."""
    return PolicySet.from_tensors(tensors) if "turns" in tensors else MappedPolicySet.from_tensors(tensors)


@dataclass(frozen=True)
class DomainRecord:
    """A policy set with a description of the domain, such as one scanner's sequence, that it was tuned on.

    Attributes:
        policy_set: The policies after the domain's latest scan.
        intensity_signature: A moving average of the scans' intensity deciles, shape (9,).
        loss: A moving average of the best policy's loss, a scalar. For mapped policies it is the negative score.
    """

    policy_set: PolicySet | MappedPolicySet
    intensity_signature: Tensor
    loss: Tensor

    @classmethod
    def from_tensors(cls, tensors: TensorDict) -> Self:
        """Deserialize `tensors`."""
        return cls(deserialize_policies(tensors), tensors["signature"], tensors["loss"])

    def to_tensors(self) -> dict[str, Tensor]:
        """Serialize under the stored keys. `deserialize_policies` also reads the result."""
        return {**self.policy_set.to_tensors(), "signature": self.intensity_signature, "loss": self.loss}


@dataclass(frozen=True)
class SagttaState:
    """The shared state: the known `domains`, most recently used first."""

    domains: Sequence[DomainRecord]

    @classmethod
    def from_tensors(cls, tensors: TensorDict) -> Self:
        """Deserialize `tensors`, which may be empty."""
        return cls([DomainRecord.from_tensors(group) for group in _extract_numbered_groups(tensors, "")])

    def to_tensors(self) -> dict[str, Tensor]:
        """Serialize under the stored keys."""
        return add_prefixes({str(index): domain.to_tensors() for index, domain in enumerate(self.domains)})


def _extract_numbered_groups(tensors: TensorDict, prefix: str) -> list[TensorDict]:
    groups = (extract_prefix(tensors, f"{prefix}{index}") for index in itertools.count())
    return list(itertools.takewhile(bool, groups))
