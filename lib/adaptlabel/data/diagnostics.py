"""What a prediction reports beside its mask."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field


class PredictionDiagnostics(BaseModel):
    """Values that describe a prediction. One that the method does not report is None.

    The aliases are the keys in HTTP replies and in `result.json`.
    """

    model_config = ConfigDict(frozen=True, validate_by_name=True, serialize_by_alias=True)

    version: int | None = Field(default=None, description="The model version that made the mask.")
    warning: str | None = Field(default=None, description="A problem that the user should know of.")
    note: str | None = Field(default=None, description="A remark on how the method ran.")

    ensemble_member: Literal["source", "bn", "site", "toned"] | None = Field(
        default=None, alias="reading", description="The best member of the initial ensemble."
    )
    estimated_dice: float | None = Field(
        default=None, alias="trust", description="An estimate of the mask's Dice, in percent."
    )
    mask_change: float | None = Field(
        default=None, alias="change", description="100 minus the Dice between this mask and the previous round's."
    )
    needs_queries: bool | None = Field(
        default=None, alias="worth_asking", description="Whether another round is likely to improve the mask."
    )
    absent_labels: list[str] | None = Field(
        default=None, alias="absent", description="Names of the classes that are left out of the mask."
    )
    out_of_distribution: bool | None = Field(
        default=None, alias="unfamiliar", description="Whether the scan does not look like the model's anatomy."
    )
    held_back: bool | None = Field(
        default=None, description="Whether the annotations contradict the model so much that they shape no other case."
    )

    policies: list[str] | None = Field(default=None, description="The augmentation policies of the ensemble.")
    search_stage: Literal["explored", "fine-tuned", "reused", "none"] | None = Field(
        default=None, alias="search", description="How the policies were obtained."
    )
    pass_count: int | float | None = Field(
        default=None, alias="passes", description="Slices that went through the network."
    )
    dihedral_transform_count: int | None = Field(
        default=None, alias="flips_and_turns", description="Flips and rotations in use, without the identity."
    )

    def to_json(self) -> dict[str, Any]:
        """Return the reported values under their JSON keys."""
        return self.model_dump(exclude_none=True)
