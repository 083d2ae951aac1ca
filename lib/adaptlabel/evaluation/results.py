"""What a simulated run measured: the content of `result.json`, whose keys are the aliases. Dice is in percent."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, PlainSerializer, computed_field

from adaptlabel.data.diagnostics import PredictionDiagnostics
from adaptlabel.data.query_patch import QueryPatch
from adaptlabel.evaluation.config import SimulationConfig
from adaptlabel.io.locations import ScanLocation
from adaptlabel.ops.detection import DetectionCounts
from adaptlabel.ops.metrics import ReliabilityBin, compute_calibration_error, compute_mean_score
from adaptlabel.utils.filesystem import replace_atomically

RESULT_FILE = "result.json"
INITIAL_MASK_DIRECTORY = "first-look"
CORRECTED_MASK_DIRECTORY = "reviewed"
SALIENCY_FIGURE_FILE = "saliency.png"
LATE_CASE_COUNT = 5

_Diagnostics = Annotated[PredictionDiagnostics, PlainSerializer(PredictionDiagnostics.to_json)]


class _Record(BaseModel):
    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)


class SegmentationMetrics(_Record):
    """Scores of one mask. A class without a score has None."""

    dice_by_class: dict[str, float | None]
    hd95_by_class: dict[str, float | None] = {}
    detections: DetectionCounts | None = None

    @computed_field
    @property
    def dice(self) -> float | None:
        """The mean over classes."""
        return compute_mean_score(self.dice_by_class.values())

    @computed_field
    @property
    def hd95(self) -> float | None:
        """The mean over classes, in millimeters."""
        return compute_mean_score(self.hd95_by_class.values())


class RoundResult(_Record):
    """One round of annotations, and the mask after it."""

    query_count: int = Field(alias="questions")
    interaction_count: int = Field(alias="acts", description="Keystrokes, patches, clicks or slices.")
    pixel_count: int = Field(alias="pixels")
    seconds: float = Field(description="From sending the annotations to receiving the new mask.")
    dice: float | None
    diagnostics: _Diagnostics = Field(alias="notes")


class CaseResult(_Record):
    """One case of the stream."""

    case_id: str = Field(alias="case")
    image_path: ScanLocation = Field(alias="image")
    label_path: Path = Field(alias="truth")
    initial: SegmentationMetrics = Field(alias="first_look", description="Before any annotation of this case.")
    corrected: SegmentationMetrics = Field(alias="reviewed", description="After its annotations.")
    corrected_unannotated: SegmentationMetrics = Field(
        alias="reviewed_unanswered", description="The same, without the annotated voxels."
    )
    diagnostics: _Diagnostics = Field(alias="notes", description="Of the initial prediction.")
    rounds: list[RoundResult]
    query_count: int = Field(alias="questions")
    pixel_count: int = Field(alias="pixels")
    pixels_by_class: dict[str, int]
    seconds: float = Field(description="How long the annotator waited.")
    background_seconds: float
    peak_memory_mb: float = Field(description="The highest resident size since the run began.")
    display_slice: tuple[int, int] = Field(alias="drawn_slice", description="The axis and index that the report shows.")
    display_queries: list[QueryPatch] = Field(alias="drawn_questions", description="The queries on that slice.")
    reliability: list[ReliabilityBin] = Field(default=[], description="Of the initial prediction.")

    @computed_field(alias="acts")
    @property
    def interaction_count(self) -> int:
        """The annotator's effort over all rounds. For `keys`, it is the number of keystrokes."""
        return sum(entry.interaction_count for entry in self.rounds)

    @computed_field
    @property
    def ece(self) -> float | None:
        """The expected calibration error of the initial prediction."""
        return compute_calibration_error(self.reliability)


class SimulationResult(_Record):
    """One run. Its scores are means over cases."""

    config: SimulationConfig = Field(alias="trial")
    hyperparameters: dict[str, Any] = Field(default={}, description="All of the method's, defaults included.")
    input_fingerprint: str = Field(alias="inputs", description="A hash of the model and the files.")
    device: str
    cases: list[CaseResult]
    test_cases: list[CaseResult] = Field(alias="tests")

    @classmethod
    def read(cls, directory: Path) -> Self:
        """Read the `result.json` in `directory`."""
        return cls.model_validate_json((directory / RESULT_FILE).read_bytes())

    def write(self, directory: Path) -> None:
        """Write `result.json` into `directory` atomically. Its presence marks the run as complete."""
        with replace_atomically(directory / RESULT_FILE) as temporary_path:
            temporary_path.write_text(self.model_dump_json(indent=1), encoding="utf-8")

    @computed_field(alias="first_look")
    @property
    def initial_dice(self) -> float | None:
        """Before each case's annotations."""
        return average_dice(case.initial for case in self.cases)

    @computed_field(alias="late_first_look")
    @property
    def late_initial_dice(self) -> float | None:
        """Before each case's annotations, over the last five cases."""
        return average_dice(case.initial for case in self.cases[-LATE_CASE_COUNT:])

    @computed_field(alias="reviewed")
    @property
    def corrected_dice(self) -> float | None:
        """After each case's annotations."""
        return average_dice(case.corrected for case in self.cases)

    @computed_field(alias="reviewed_unanswered")
    @property
    def corrected_unannotated_dice(self) -> float | None:
        """After each case's annotations, without the annotated voxels."""
        return average_dice(case.corrected_unannotated for case in self.cases)

    @computed_field
    @property
    def ece(self) -> float | None:
        """The expected calibration error of the initial predictions."""
        return compute_mean_score(case.ece for case in self.cases)

    @computed_field(alias="acts")
    @property
    def interaction_count(self) -> float | None:
        """The annotator's effort on a case. For `keys`, it is the number of keystrokes."""
        return compute_mean_score(case.interaction_count for case in self.cases)

    @computed_field(alias="test")
    @property
    def test_dice(self) -> float | None:
        """On the test cases."""
        return average_dice(case.initial for case in self.test_cases)


def average_dice(metrics: Iterable[SegmentationMetrics]) -> float | None:
    """Return the mean Dice over `metrics`."""
    return compute_mean_score(entry.dice for entry in metrics)
