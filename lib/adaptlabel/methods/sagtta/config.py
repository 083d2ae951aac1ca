"""Hyperparameters of SaGTTA and OptTTA.

Policies are stored under the JSON of the options that differ from their defaults. Changing an option's name, position
or default therefore orphans stored policies. A new option goes last.
"""

from typing import Annotated, Literal

from pydantic import Field

from adaptlabel.methods.base import MethodConfig

NuclearNormWeight = Annotated[
    float, Field(alias="alpha", ge=-10, le=10, description="α: weight of the nuclear norm. Below 0 it is maximized.")
]
SaliencyWeight = Annotated[
    float, Field(alias="beta", ge=-10, le=10, description="β: weight of the similarity of the saliency maps.")
]
ConfidenceWeight = Annotated[
    float, Field(alias="sureness", ge=0, le=10, description="Weight of the foreground confidence, which is maximized.")
]
StatisticsWeight = Annotated[
    float, Field(alias="bn", ge=0, le=10, description="Weight of the squared error of the batch-norm statistics.")
]
ClassMarginalWeight = Annotated[
    float, Field(alias="marginal", ge=0, le=10, description="Weight of the negative entropy of the class marginal.")
]
DivergenceWeight = Annotated[
    float, Field(alias="divergence", ge=0, le=10, description="Weight of the log KL of the batch-norm statistics.")
]
MaxLossDrift = Annotated[
    float, Field(alias="drift", ge=0, description="Fraction by which the loss may rise before a new search starts.")
]
Temperature = Annotated[float, Field(ge=0.1, le=100, description="Divisor of the logits before averaging.")]

CurveMode = Annotated[
    Literal["auto", "on", "off"],
    Field(
        alias="curves",
        description="When intensity curves are used: after a change of sequence, wherever they help, or never. "
        "`off` searches only the paper's operations.",
    ),
]


class SagttaConfig(MethodConfig):
    """Hyperparameters of SaGTTA."""

    schedule: Literal["short", "published"] = Field(
        default="short", description="Successive halving, or the paper's 1,000 steps for every candidate."
    )
    step_count: int | None = Field(
        default=None, alias="steps", ge=21, le=1_000_000, description="Steps of a first search, if not the schedule's."
    )
    policy_count: int = Field(default=3, alias="keep", ge=1, le=21, description="Sub-policies in the ensemble.")
    view_count: int | None = Field(
        default=None, alias="views", ge=1, le=1024, description="Views of each sub-policy, if not the schedule's."
    )
    nuclear_norm_weight: NuclearNormWeight = -0.001
    saliency_weight: SaliencyWeight = 0
    confidence_weight: ConfidenceWeight = 0.15
    statistics_weight: StatisticsWeight = 0
    class_marginal_weight: ClassMarginalWeight = 0
    divergence_weight: DivergenceWeight = 0.002
    max_loss_drift: MaxLossDrift = 0.08
    temperature: Temperature = 3.2
    curve_mode: CurveMode = "auto"


class SagttaPaperConfig(SagttaConfig):
    """The published loss, L_ent − 0.005·L_nn − 0.01·L_sal, and the published average of unscaled probabilities."""

    nuclear_norm_weight: NuclearNormWeight = -0.005
    saliency_weight: SaliencyWeight = -0.01
    confidence_weight: ConfidenceWeight = 0
    divergence_weight: DivergenceWeight = 0
    max_loss_drift: MaxLossDrift = 100
    temperature: Temperature = 1
    curve_mode: CurveMode = "off"


class OptttaConfig(SagttaConfig):
    """The loss of OptTTA's code: L_ent + 0.1·L_bn + 0.1·L_cm."""

    nuclear_norm_weight: NuclearNormWeight = 0
    confidence_weight: ConfidenceWeight = 0
    statistics_weight: StatisticsWeight = 0.1
    class_marginal_weight: ClassMarginalWeight = 0.1
    divergence_weight: DivergenceWeight = 0
    max_loss_drift: MaxLossDrift = 100
    curve_mode: CurveMode = "off"
