"""The real server on a copy of the synthetic scans, annotated over HTTP by a simulated annotator."""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from adaptlabel.client.client import AdaptLabelClient, find_free_port, run_server_process
from adaptlabel.data.annotations import Annotations
from adaptlabel.data.scan import Mask
from adaptlabel.engine.engine import DEFAULT_QUERY_COUNT
from adaptlabel.evaluation.annotators import AnnotatorInput, SimulatedAnnotator
from adaptlabel.evaluation.plots import Overlay, plot_overlays, select_display_slice
from adaptlabel.io.scan_sources import LabeledCase, find_labeled_cases
from adaptlabel.ops.metrics import compute_dice, compute_mean_score
from adaptlabel.utils.resources import SAMPLE_DATA_DIRECTORY

MODEL_NAME = "abdomen-t1"
ROUND_COUNT = 3
AXIAL_AXIS = 2


@dataclass(frozen=True)
class DemoCaseResult:
    """The mean Dice of one case in percent: of the source model, before its annotations, and after them."""

    case_id: str
    source_dice: float
    initial_dice: float
    corrected_dice: float


class Demo:
    """A running server `process`, with a `client` for it and the labeled `cases` whose scans it serves."""

    def __init__(self, client: AdaptLabelClient, process: subprocess.Popen, cases: Mapping[str, LabeledCase]) -> None:
        self.client = client
        self.process = process
        self._cases = cases
        self._annotator = SimulatedAnnotator("patches", (0, *client.labels.values()))
        self._figure_rows: list[list[Overlay]] = []

    def annotate_cases(self) -> Iterator[DemoCaseResult]:
        """Annotate all cases but one, which is left for the user, and yield each one's scores."""
        for _ in range(len(self._cases) - 1):
            case_id = self.client.select_next_case()
            assert case_id is not None
            yield self._annotate_case(self._cases[case_id])
            self.client.wait_until_idle()
        self.client.release_lease()

    def save_figure(self, path: Path) -> None:
        """Draw the three masks of each annotated case to the image file `path`."""
        plot_overlays(self._figure_rows, self.client.labels).savefig(path)

    def _annotate_case(self, case: LabeledCase) -> DemoCaseResult:
        scan, ground_truth = case.read(self.client.labels)
        source_result = self.client.segment_case(case.id, "source")
        initial_result = self.client.segment_case(case.id)

        result = initial_result
        queried_patches = []
        for _ in range(ROUND_COUNT):
            queried_patches.extend(result.query_patches)
            annotator_input = AnnotatorInput(result, ground_truth, AXIAL_AXIS, DEFAULT_QUERY_COUNT)
            annotations = Annotations.concatenate(self._annotator.annotate(annotator_input))
            result = self.client.annotate_case(case.id, annotations, wait=True)

        source_dice = self._score_mask(source_result.mask, ground_truth)
        initial_dice = self._score_mask(initial_result.mask, ground_truth)
        corrected_dice = self._score_mask(result.mask, ground_truth)
        location = AXIAL_AXIS, select_display_slice(ground_truth, queried_patches, AXIAL_AXIS)
        self._figure_rows.append(
            [
                Overlay(f"{case.id}: source, {source_dice:.1f}", scan, ground_truth, source_result.mask, location),
                Overlay(
                    f"first look, {initial_dice:.1f}",
                    scan,
                    ground_truth,
                    initial_result.mask,
                    location,
                    queried_patches,
                ),
                Overlay(f"reviewed, {corrected_dice:.1f}", scan, ground_truth, result.mask, location),
            ]
        )
        return DemoCaseResult(case.id, source_dice, initial_dice, corrected_dice)

    def _score_mask(self, mask: Mask, ground_truth: Mask) -> float:
        mean_dice = compute_mean_score(compute_dice(mask, ground_truth, self.client.labels).values())
        assert mean_dice is not None, "Every synthetic scan has foreground."
        return mean_dice


@contextmanager
def start_demo(log_path: Path) -> Iterator[Demo]:
    """Serve a temporary copy of the synthetic scans, without their labels, and log to `log_path`."""
    cases = {case.id: case for case in find_labeled_cases(SAMPLE_DATA_DIRECTORY / "synthetic")}
    with tempfile.TemporaryDirectory(prefix="adaptlabel-demo-") as temporary_directory:
        studies_directory = Path(temporary_directory, "studies")
        state_directory = Path(temporary_directory, "state")
        shutil.copytree(SAMPLE_DATA_DIRECTORY / "synthetic", studies_directory, ignore=shutil.ignore_patterns("labels"))
        port = find_free_port()
        options = ["--studies", studies_directory, "--model", MODEL_NAME, "--state", state_directory, "--port", port]
        command = [sys.executable, "-m", "adaptlabel", "serve", *options]
        with run_server_process(command, port, log_path) as (client, process):
            yield Demo(client, process, cases)
