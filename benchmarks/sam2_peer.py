"""Local corrections beside SAM 2.1, under the same simulated clicks: `python benchmarks/sam2_peer.py`.

It needs the packages in sam2-requirements.txt, and downloads the model from Hugging Face. Every tool starts from the
mask of `bn`, and gets the same clicks in the same order: the deepest point of each of that mask's largest in-plane
errors, with its true class. It expects axial slices along the last axis.
"""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage
from transformers import Sam2Model, Sam2Processor

import adaptlabel
from adaptlabel.data.scan import Mask
from adaptlabel.evaluation.annotators import AnnotatorInput, click_errors
from adaptlabel.methods.base import CaseInput
from adaptlabel.methods.interactive.local_correction import apply_correction
from adaptlabel.methods.registry import create_method
from adaptlabel.ops.metrics import compute_mean_dice
from harness.streams import load_model, load_stream
from harness.tables import print_table

PEER_NAME = "facebook/sam2.1-hiera-tiny"
CASE_COUNT = 3
CLICK_COUNT = 8
SLICE_AXIS = 2
WINDOW_PERCENTILES = (0.5, 99.5)
MASK_PROMPT_LOGIT = 10
PROMPTS = ("mask and point", "box", "mask and box")


@dataclass(frozen=True)
class ClickResult:
    """The case's Dice after one click, and the CPU seconds that the click took."""

    dice: float
    seconds: float


class SamCorrector:
    """Corrects one slice of `scan` for each click with `model`, whose inputs `processor` prepares."""

    def __init__(self, model: Sam2Model, processor: Sam2Processor, scan: adaptlabel.Scan) -> None:
        self._model = model
        self._processor = processor
        self._gray_values = np.interp(scan.voxels, np.percentile(scan.voxels, WINDOW_PERCENTILES), (0, 255))
        self._embeddings: dict[int, list[torch.Tensor]] = {}

    def encode_slice(self, slice_index: int) -> float | None:
        """Encode slice `slice_index`, and return the CPU seconds that this took, or None if it was encoded before."""
        if slice_index in self._embeddings:
            return None
        start = time.process_time()
        image = np.stack([self._gray_values[:, :, slice_index].T.astype(np.uint8)] * 3, axis=-1)
        pixel_values = self._processor(images=image, return_tensors="pt")["pixel_values"]
        self._embeddings[slice_index] = self._model.get_image_embeddings(pixel_values)
        return time.process_time() - start

    def apply_click(self, mask: Mask, click: adaptlabel.Annotations, *, prompt: str) -> Mask:
        """Return `mask`, shape (I, J, K), after `click`, whose slice is encoded.

        SAM redraws the whole class in the slice. Only the change that is connected to the click is kept.

        Args:
            mask: The mask so far.
            click: One point. It is positive for its class or, if that is background, negative for the mask's class.
            prompt: What else SAM gets of that class in the slice: its mask, its deepest point or its bounding box.
        """
        [(i, j, slice_index)] = click.points.tolist()
        [clicked_value] = click.labels.tolist()
        corrected_mask = mask.copy()
        labels = corrected_mask[:, :, slice_index]
        if labels[i, j] == clicked_value:
            return corrected_mask
        is_positive = clicked_value != 0
        label_value = clicked_value if is_positive else labels[i, j]
        region = labels == label_value
        is_changed = self._segment(slice_index, region, (i, j), is_positive, prompt) != region
        is_clicked = np.zeros_like(region)
        is_clicked[i, j] = True
        is_connected = ndimage.binary_propagation(is_clicked, mask=is_changed & (region != is_positive))
        labels[is_connected] = clicked_value
        return click.apply_to_mask(corrected_mask)

    @torch.no_grad()
    def _segment(
        self, slice_index: int, region: np.ndarray, pixel: tuple[int, int], is_positive: bool, prompt: str
    ) -> np.ndarray:
        """Return SAM's version of the boolean `region`, shape (I, J). SAM's x is the first axis."""
        points = [list(pixel)]
        point_labels = [int(is_positive)]
        if "point" in prompt and region.any():
            deepest_pixel = np.unravel_index(ndimage.distance_transform_edt(region).argmax(), region.shape)
            # Where a whole region is wrong, its deepest point is the click, and must not contradict that.
            if is_positive or not np.allclose(deepest_pixel, pixel, atol=2):
                points.append([int(index) for index in deepest_pixel])
                point_labels.append(1)
        boxes = None
        if "box" in prompt and region.any():
            pixels = np.vstack([np.argwhere(region), pixel])
            boxes = [[[*pixels.min(axis=0).tolist(), *(pixels.max(axis=0) + 1).tolist()]]]
        mask_logits = None
        if "mask" in prompt and region.any():
            mask_logits = MASK_PROMPT_LOGIT * (2 * torch.from_numpy(region.T.copy()).float()[None, None] - 1)
        sizes = [list(region.T.shape)]
        inputs = self._processor(
            input_points=[[points]],
            input_labels=[[point_labels]],
            input_boxes=boxes,
            original_sizes=sizes,
            return_tensors="pt",
        )
        # A click alone is ambiguous. SAM then proposes three masks, and the one that it rates highest is taken.
        outputs = self._model(
            image_embeddings=self._embeddings[slice_index],
            input_points=inputs["input_points"],
            input_labels=inputs["input_labels"],
            input_boxes=inputs.get("input_boxes"),
            input_masks=mask_logits,
            multimask_output=not region.any(),
        )
        [masks] = self._processor.post_process_masks(outputs.pred_masks, sizes)
        return masks[0, outputs.iou_scores.argmax()].numpy().T


def correct_clicked_slice(mask: Mask, click: adaptlabel.Annotations, scan: adaptlabel.Scan) -> Mask:
    """Return `mask` with the local correction of `click` on `scan`, limited like SAM's to the click's slice."""
    slice_index = click.points[0, SLICE_AXIS]
    corrected_mask = mask.copy()
    corrected_mask[:, :, slice_index] = apply_correction(mask, click, scan)[:, :, slice_index]
    return corrected_mask


def list_tools(scan: adaptlabel.Scan, corrector: SamCorrector) -> Iterator[tuple[str, Callable[..., Mask]]]:
    """Yield the name and the function of each way to apply a click on `scan`, of which most use `corrector`."""
    yield "Ours", partial(apply_correction, scan=scan)
    yield "Ours, in the clicked slice only", partial(correct_clicked_slice, scan=scan)
    for prompt in PROMPTS:
        yield f"SAM 2.1, with the {prompt}", partial(corrector.apply_click, prompt=prompt)


def run_clicks(
    apply_click: Callable[..., Mask],
    mask: Mask,
    clicks: list[adaptlabel.Annotations],
    score_mask: Callable[[Mask], float],
    *,
    undo_harmful: bool,
) -> list[ClickResult]:
    """Apply `clicks` to `mask` in turn, and return the results from click 0.

    Args:
        apply_click: The tool.
        mask: The initial mask, shape (I, J, K).
        clicks: One point each.
        score_mask: Returns a mask's Dice.
        undo_harmful: Whether a click that lowers the Dice is undone, as a person would do.
    """
    results = [ClickResult(score_mask(mask), 0)]
    for click in clicks:
        start = time.process_time()
        corrected_mask = apply_click(mask, click)
        seconds = time.process_time() - start
        if not undo_harmful or score_mask(corrected_mask) >= results[-1].dice:
            mask = corrected_mask
        results.append(ClickResult(score_mask(mask), seconds))
    return results


def measure_case(
    model: adaptlabel.SourceModel, case_paths: tuple[Path, Path], peer: Sam2Model, processor: Sam2Processor
) -> tuple[dict[str, list[ClickResult]], list[float]]:
    """Return each tool's results on `case_paths`, from click 0, and the seconds that `peer` took to encode a slice."""
    scan = adaptlabel.read_scan(case_paths[0])
    ground_truth = adaptlabel.read_scan(case_paths[1]).voxels.astype(np.uint8)
    volume = model.preprocess(scan)
    initial_mask = volume.compute_mask(create_method("bn", model, {}).predict(CaseInput("", volume), {}).logits)
    initial_result = adaptlabel.SegmentationResult(initial_mask, [], adaptlabel.PredictionDiagnostics())
    clicks = click_errors(AnnotatorInput(initial_result, ground_truth, SLICE_AXIS, CLICK_COUNT))
    corrector = SamCorrector(peer, processor, scan)
    encoding_seconds = [corrector.encode_slice(int(click.points[0, SLICE_AXIS])) for click in clicks]

    def score_mask(mask: Mask) -> float:
        return compute_mean_dice(mask, ground_truth, model.labels)

    results = {}
    for name, apply_click in list_tools(scan, corrector):
        results[name] = run_clicks(apply_click, initial_mask, clicks, score_mask, undo_harmful=False)
        if name.startswith("SAM"):
            results[f"{name}, and undo"] = run_clicks(apply_click, initial_mask, clicks, score_mask, undo_harmful=True)
    return results, [seconds for seconds in encoding_seconds if seconds is not None]


def summarize_tool(name: str, cases: list[list[ClickResult]]) -> list[object]:
    """Return the row `name`: the mean Dice of `cases` after each click, the harmful clicks, and the median seconds."""
    dice = np.array([[result.dice for result in case] for case in cases])
    seconds = statistics.median(result.seconds for case in cases for result in case[1:])
    return [
        name,
        *(f"{value:.2f}" for value in dice.mean(axis=0)),
        np.count_nonzero(np.diff(dice) < 0),
        f"{seconds:.2f}",
    ]


def report_peer() -> None:
    """Print each tool's Dice after each click on the first cases of `phase`, and the time of SAM's image encoder."""
    torch.set_num_threads(1)
    stream = load_stream("phase")
    model = load_model(stream.model)
    peer = Sam2Model.from_pretrained(PEER_NAME).eval()
    processor = Sam2Processor.from_pretrained(PEER_NAME)
    cases_by_tool = defaultdict(list)
    encoding_seconds = []
    for case_paths in stream.cases[:CASE_COUNT]:
        results, case_encoding_seconds = measure_case(model, case_paths, peer, processor)
        encoding_seconds += case_encoding_seconds
        for name, click_results in results.items():
            cases_by_tool[name].append(click_results)
    header = ["Tool", *map(str, range(CLICK_COUNT + 1)), "Clicks that lower Dice", "Seconds a click"]
    rows = [summarize_tool(name, cases) for name, cases in cases_by_tool.items()]
    print_table(f"Dice after each click, on {CASE_COUNT} cases", header, rows)
    median_seconds = statistics.median(encoding_seconds)
    print(f"\nSAM also encodes each of the {len(encoding_seconds)} clicked slices once, in {median_seconds:.1f} s.")


if __name__ == "__main__":
    report_peer()
