"""The description of one simulated run."""

from dataclasses import replace
from pathlib import Path
from typing import Self

from pydantic import Field

from adaptlabel.engine.engine import DEFAULT_QUERY_COUNT
from adaptlabel.io.locations import ScanLocation
from adaptlabel.methods.registry import EvaluationProtocol, get_method_entry
from adaptlabel.utils.config import BaseConfig

# The locations of an image and of its ground truth.
CasePaths = tuple[ScanLocation, Path]


class SimulationConfig(BaseConfig):
    """One method and one seed on one stream of cases. It is the entry `trial` of `result.json`."""

    model: str = Field(description="The name or directory of the source model.")
    cases: tuple[CasePaths, ...] = Field(min_length=1, description="The cases that are annotated, in order.")
    test_cases: tuple[CasePaths, ...] = Field(
        default=(), alias="tests", description="Cases that are scored at the end, without annotations or learning."
    )
    method: str = Field(description="The method's name.")
    settings: dict[str, str] = Field(default_factory=dict, description="The method's non-default options.")
    seed: int = Field(default=0, ge=0, description="The seed of the method and of the annotator.")
    annotator: str | None = Field(default=None, alias="expert", description="Overrides the method's annotator.")
    round_count: int | None = Field(default=None, alias="rounds", ge=1, description="Overrides the rounds per case.")
    query_count: int = Field(
        default=DEFAULT_QUERY_COUNT, alias="questions", ge=1, le=1000, description="Queries per round."
    )
    skip_fraction: float = Field(default=0, alias="skip", ge=0, le=1, description="Fraction of queries skipped.")
    error_fraction: float = Field(default=0, alias="wrong", ge=0, le=1, description="Fraction of wrong annotations.")

    @property
    def protocol(self) -> EvaluationProtocol:
        """The method's protocol with this run's overrides. A method that takes no annotations gets no annotator."""
        protocol = get_method_entry(self.method).protocol
        if protocol.annotator is None:
            return protocol
        return replace(
            protocol,
            annotator=self.annotator or protocol.annotator,
            round_count=self.round_count or protocol.round_count,
        )

    @property
    def label(self) -> str:
        """The method and its settings, as reports name the run."""
        settings = [f"{name}={value}" for name, value in self.settings.items()]
        return " ".join([self.method, *settings])

    def replace(self, **changes: object) -> Self:
        """Return a validated copy with `changes`, which are keyed by field name."""
        return self.parse(dict(self) | changes)
