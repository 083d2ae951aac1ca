"""The layout of nnU-Net v2 results, and the conventions of the tools that are built on nnU-Net."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import nibabel

from adaptlabel.io.file_names import parse_case_id
from adaptlabel.io.images import read_scan
from adaptlabel.utils.errors import InputError, get_choice
from adaptlabel.utils.formatting import format_list

PLANS_FILE = "plans.json"
DATASET_FILE = "dataset.json"
MRSEGMENTATOR_VERSION_FILE = "version.json"
CHECKPOINT_FILES = ("checkpoint_final.pth", "checkpoint_best.pth", "checkpoint_latest.pth")
# The entry of `labels` in dataset.json that marks unlabeled voxels. Its value must be the highest.
IGNORE_LABEL = "ignore"
# Keys that a user may add to dataset.json.
TOOL_KEY = "inference_tool"
ORIENTATION_KEY = "orientation"
MAX_VALIDATION_MASKS = 5

# TotalSegmentator's datasets are named after it, or after the size of its CT training set.
TOTALSEGMENTATOR_DATASET = re.compile(r"Dataset\d+_(TotalSeg(mentator|MRI)_.*|.*_1559subj.*)")
# It runs the models of its tasks `total` and `total_mr` with less overlap.
TOTAL_TASK_DATASET = re.compile(r"Dataset\d+_TotalSeg(mentator|MRI)_(total|part\d)_.*")
TOTAL_TASK_OVERLAP = 0.2
DEFAULT_OVERLAP = 0.5


@dataclass(frozen=True)
class InferenceTool:
    """What a program does around nnU-Net's predictor, none of which the plans record.

    Attributes:
        name: The program's name.
        orientation: The axis codes to which it reorients a scan, if any.
        uses_mirroring: Whether it averages over flips.
        zooms_first: Whether it resamples the scan itself, and the mask back by nearest neighbor.
    """

    name: str
    orientation: str | None = None
    uses_mirroring: bool = True
    zooms_first: bool = False


NNUNET = InferenceTool("nnU-Net")
TOTALSEGMENTATOR = InferenceTool("TotalSegmentator", "RAS", uses_mirroring=False, zooms_first=True)
MRSEGMENTATOR = InferenceTool("MRSegmentator", "LPS")
TOOLS = {tool.name: tool for tool in (NNUNET, TOTALSEGMENTATOR, MRSEGMENTATOR)}


@dataclass(frozen=True)
class NnUNetResults:
    """One trained configuration.

    Attributes:
        directory: The directory with plans.json.
        plans: The content of plans.json.
        dataset: The content of dataset.json.
        checkpoint: The fold from which adaptation starts: `all`, or else the first.
        predictor_checkpoints: The folds that nnU-Net's predictor averages: the numbered ones, or else `all`.
    """

    directory: Path
    plans: dict[str, Any]
    dataset: dict[str, Any]
    checkpoint: Path
    predictor_checkpoints: tuple[Path, ...]

    @classmethod
    def read(cls, directory: Path) -> Self:
        """Read the results in `directory`: one fold's, one configuration's, or a parent of only one configuration.

        Raises:
            InputError: If there are several configurations, or no checkpoint.
        """
        candidates = _find_configuration_directories(directory)
        if len(candidates) > 1:
            names = format_list(candidate.relative_to(directory) for candidate in candidates)
            raise InputError(f"{directory} holds several models. Give one of its directories: {names}.")
        [root] = candidates
        fold_directories = [directory] if root == directory.parent else sorted(root.glob("fold_*"))
        checkpoints = {fold.name: path for fold in fold_directories if (path := _find_checkpoint(fold))}
        if not checkpoints:
            raise InputError(f"{directory} holds no fold with {CHECKPOINT_FILES[0]}.")
        checkpoint = checkpoints.get("fold_all") or next(iter(checkpoints.values()))
        # The predictor takes the folds that have a checkpoint of one name, so an unfinished fold is left out.
        numbered = [path for name, path in checkpoints.items() if re.fullmatch(r"fold_\d+", name)]
        finished = [path for path in numbered if path.name == CHECKPOINT_FILES[0]]
        predictor_checkpoints = finished or ([] if "fold_all" in checkpoints else numbered) or [checkpoint]
        plans = _read_json(root / PLANS_FILE)
        dataset = _read_json(root / DATASET_FILE)
        return cls(root, plans, dataset, checkpoint, tuple(predictor_checkpoints))

    @property
    def dataset_name(self) -> str:
        """The name under which the model's tool looks for the dataset's directory."""
        parent_name = self.directory.parent.name
        return parent_name if re.fullmatch(r"Dataset\d+_.*", parent_name) else self.plans.get("dataset_name", "")

    @property
    def tool(self) -> InferenceTool:
        """The program that normally runs this model."""
        if TOOL_KEY in self.dataset:
            return get_choice(f"{TOOL_KEY} in {DATASET_FILE}", self.dataset[TOOL_KEY], TOOLS)
        if self._has_dataset_name(TOTALSEGMENTATOR_DATASET) or ".totalsegmentator" in self.directory.parts:
            return TOTALSEGMENTATOR
        version_path = self.directory / MRSEGMENTATOR_VERSION_FILE
        if version_path.is_file() and "weights_version" in _read_json(version_path):
            return MRSEGMENTATOR
        return NNUNET

    @property
    def window_overlap(self) -> float:
        """The smallest overlap of sliding windows that the tool uses, as a fraction of the window."""
        is_total_task = self.tool is TOTALSEGMENTATOR and self._has_dataset_name(TOTAL_TASK_DATASET)
        return TOTAL_TASK_OVERLAP if is_total_task else DEFAULT_OVERLAP

    def get_configuration(self, name: str) -> dict[str, Any]:
        """Return the plans' configuration `name`, with the entries that it inherits."""
        configuration = self.plans["configurations"][name]
        if "inherits_from" not in configuration:
            return configuration
        return self.get_configuration(configuration["inherits_from"]) | configuration

    def find_orientation(self) -> str | None:
        """Return the axis codes of the training scans, if they are known."""
        if orientation := self.dataset.get(ORIENTATION_KEY) or self.tool.orientation:
            if not re.fullmatch(r"(?=.*[LR])(?=.*[AP])(?=.*[SI])...", "".join(orientation)):
                raise InputError(f"{ORIENTATION_KEY}={orientation!r} in {DATASET_FILE} must be axis codes such as LPS.")
            return "".join(orientation)
        if self.plans["image_reader_writer"].endswith("WithReorient"):
            return "RAS"
        # The plans do not record it, but a fold's validation masks lie on the grids of training scans.
        paths = [path for path in sorted(self.checkpoint.parent.glob("validation/*")) if parse_case_id(path)]
        codes = {"".join(nibabel.aff2axcodes(read_scan(path).affine)) for path in paths[:MAX_VALIDATION_MASKS]}
        return codes.pop() if len(codes) == 1 else None

    def _has_dataset_name(self, pattern: re.Pattern[str]) -> bool:
        return any(pattern.fullmatch(name) for name in (self.dataset_name, self.plans.get("dataset_name", "")))


def is_nnunet(directory: Path) -> bool:
    """Return whether `directory` holds nnU-Net results."""
    return bool(_find_configuration_directories(directory))


def _find_configuration_directories(directory: Path) -> list[Path]:
    if (directory / PLANS_FILE).is_file():
        return [directory]
    if (directory.parent / PLANS_FILE).is_file():
        return [directory.parent]
    plans_paths = [*directory.glob(f"*/{PLANS_FILE}"), *directory.glob(f"Dataset*/*/{PLANS_FILE}")]
    return sorted(path.parent for path in plans_paths)


def _find_checkpoint(fold_directory: Path) -> Path | None:
    return next((fold_directory / name for name in CHECKPOINT_FILES if (fold_directory / name).is_file()), None)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError as error:
        raise InputError(f"{path} is missing.") from error
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
