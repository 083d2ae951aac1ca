"""A simulated annotator who knows the ground truth, and changes the mask only with the review page's own tools.

It expects axial slices along the last axis, square pixels, and label values that are the digit keys 0 to 4.
"""

import time
from collections import Counter
from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from skimage.graph import MCP

from adaptlabel.data.annotations import Annotations
from adaptlabel.evaluation.keystrokes import select_best_answer
from adaptlabel.ops.metrics import compute_dice, compute_mean_score
from harness.page_driver import ReviewPage

BRUSH_DIAMETERS = (3, 5, 9, 15)
# The annotator turns to the brush after this many clicks in a row that it had to undo or that gained little.
MAX_FAILED_CLICK_COUNT = 3
MIN_CLICK_GAIN = 0.1
MIN_WRONG_COMPONENT_FRACTION = 0.9


@dataclass(frozen=True)
class Stroke:
    """A drag over `pixels`, shape (N, 2), with `label_value` and a brush of `diameter`. `gain` orders strokes."""

    gain: float
    label_value: int
    diameter: int
    pixels: np.ndarray


class PageAnnotator:
    """Works on the case that is open in `review_page`, towards `ground_truth`, shape (I, J, K).

    Attributes:
        action_counts: Keys that answer or undo, clicks, and strokes. Choosing a tool, class or slice is not counted.
        stroke_length_voxels: The total length of the strokes.
    """

    def __init__(self, review_page: ReviewPage, ground_truth: np.ndarray) -> None:
        self.review_page = review_page
        self.action_counts: Counter[str] = Counter()
        self.stroke_length_voxels = 0
        self._ground_truth = ground_truth
        voxel_counts = np.bincount(ground_truth.ravel())
        self._labels = {str(value): value for value in range(1, len(voxel_counts))}
        # A wrong voxel costs a class Dice in inverse proportion to the class's size.
        self._class_weights = np.append(0, 1 / voxel_counts[1:])

    def compute_dice(self) -> float:
        """Return the mean Dice of the mask on screen, in percent."""
        return self._score_mask(self.review_page.read_mask())

    def answer_question(self, duration_seconds: float) -> None:
        """Answer after `duration_seconds` with the one key that leaves the fewest wrong voxels."""
        self.review_page.wait_for("app.questions.current")
        deadline = time.monotonic() + duration_seconds
        mask = self.review_page.read_mask()
        points = self.review_page.get_question().points
        answers = {"Space": Annotations()}
        for label_value in (0, *self._labels.values()):
            answers[str(label_value)] = Annotations(points, np.full(len(points), label_value, np.uint8))
        answers |= self.review_page.read_alternatives()
        key_index = select_best_answer(list(answers.values()), mask, self._ground_truth)
        time.sleep(max(0, deadline - time.monotonic()))
        self._press(list(answers)[key_index])

    def show_learned_mask(self) -> None:
        """Ask for the mask that has learned from all answers."""
        self._press("l")

    def click_errors(self, target_dice: float) -> None:
        """Click the deepest voxel of the costliest error with Fix or Relabel, until `target_dice` or no more gain."""
        self.review_page.press("g")
        dice = self.compute_dice()
        is_tried = np.zeros(self._ground_truth.shape, bool)
        failure_count = 0
        while dice < target_dice and failure_count < MAX_FAILED_CLICK_COUNT:
            mask = self.review_page.read_mask()
            error_region, voxel = self._find_costliest_error(mask, is_tried)
            tool_key = "r" if self._is_component_wrong(mask, voxel) else "f"
            self.review_page.press(tool_key, str(self._ground_truth[voxel]))
            self.review_page.drag(voxel)
            self.action_counts["click"] += 1
            gain = self.compute_dice() - dice
            if gain < 0:
                self._press("u")
            if gain < MIN_CLICK_GAIN:
                is_tried |= error_region
            failure_count = failure_count + 1 if gain < MIN_CLICK_GAIN else 0
            dice += max(gain, 0)

    def paint_errors(self, target_dice: float) -> None:
        """Paint the most useful stroke, again and again, until `target_dice`."""
        self.review_page.press("b", "g")
        mask = self.review_page.read_mask()
        strokes = [self._plan_stroke(mask, slice_index) for slice_index in range(mask.shape[2])]
        while self._score_mask(mask) < target_dice:
            slice_index = max(range(len(strokes)), key=lambda index: strokes[index].gain)
            stroke = strokes[slice_index]
            if stroke.gain == 0:
                return
            self.review_page.press(str(stroke.label_value))
            self.review_page.page.locator("#brush-size").fill(str(stroke.diameter))
            self.review_page.drag(*[(*pixel, slice_index) for pixel in _keep_corners(stroke.pixels)])
            self.action_counts["stroke"] += 1
            self.stroke_length_voxels += len(stroke.pixels)
            mask = self.review_page.read_mask()
            strokes[slice_index] = self._plan_stroke(mask, slice_index)

    def _score_mask(self, mask: np.ndarray) -> float:
        return compute_mean_score(compute_dice(mask, self._ground_truth, self._labels).values())

    def _press(self, key: str) -> None:
        self.review_page.press(key)
        self.action_counts["key"] += 1

    def _compute_error_costs(self, mask: np.ndarray, expected: np.ndarray) -> np.ndarray:
        return np.where(mask != expected, self._class_weights[mask] + self._class_weights[expected], 0)

    def _is_component_wrong(self, mask: np.ndarray, voxel: tuple[int, ...]) -> bool:
        """Return whether nearly all of the foreground component at `voxel` should have that voxel's true class."""
        if mask[voxel] == 0:
            return False
        components, _ = ndimage.label(mask == mask[voxel])
        true_values = self._ground_truth[components == components[voxel]]
        return bool(np.mean(true_values == self._ground_truth[voxel]) > MIN_WRONG_COMPONENT_FRACTION)

    def _find_costliest_error(self, mask: np.ndarray, is_tried: np.ndarray) -> tuple[np.ndarray, tuple[int, ...]]:
        """Return the costliest connected error that is over two voxels thick in plane, and its deepest voxel."""
        costs = self._compute_error_costs(mask, self._ground_truth)
        is_thick_error = ndimage.binary_opening((costs > 0) & ~is_tried, np.ones((3, 3, 1), bool))
        components, _ = ndimage.label(is_thick_error)
        component_costs = np.bincount(components.ravel(), (costs * is_thick_error).ravel())
        region = components == component_costs.argmax()
        # The large step between slices makes this an in-plane depth.
        depths = ndimage.distance_transform_edt(region, sampling=(1, 1, 1000))
        return region, np.unravel_index(depths.argmax(), depths.shape)

    def _plan_stroke(self, mask: np.ndarray, slice_index: int) -> Stroke:
        """Return the best stroke in slice `slice_index` that paints no voxel wrongly."""
        expected = self._ground_truth[:, :, slice_index]
        costs = self._compute_error_costs(mask[:, :, slice_index], expected)
        strokes = [Stroke(0, 0, 0, np.empty((0, 2), int))]
        for label_value in np.unique(expected[costs > 0]).tolist():
            is_class = expected == label_value
            depths = ndimage.distance_transform_edt(is_class)
            strokes += [_trace_stroke(costs * is_class, depths, label_value, diameter) for diameter in BRUSH_DIAMETERS]
        return max(strokes, key=lambda stroke: stroke.gain)


def _trace_stroke(costs: np.ndarray, depths: np.ndarray, label_value: int, diameter: int) -> Stroke:
    """Return a stroke from end to end of an error.

    Args:
        costs: The cost of each pixel that should be `label_value` and is not, shape (I, J).
        depths: Each pixel's distance to the nearest pixel of another true class, shape (I, J).
        label_value: The class to paint.
        diameter: The brush's diameter, in pixels.
    """
    radius = diameter / 2
    reaches_error = ndimage.distance_transform_edt(costs == 0) <= radius
    is_candidate = reaches_error & (depths > radius)
    if not is_candidate.any():
        return Stroke(0, label_value, diameter, np.empty((0, 2), int))
    coverage = np.where(is_candidate, ndimage.uniform_filter(costs, diameter), 0)
    components, _ = ndimage.label(is_candidate, np.ones((3, 3)))
    is_component = components == 1 + np.bincount(components.ravel(), coverage.ravel())[1:].argmax()
    start = tuple(np.argwhere(is_component)[0])
    for _ in range(2):
        end = start
        step_counts, _ = MCP(np.where(is_component, 1.0, -1.0)).find_costs([end])
        start = np.unravel_index(np.where(is_component, step_counts, -1).argmax(), costs.shape)
    router = MCP(np.where(is_component, 1 / np.maximum(coverage, 1e-12), -1.0))
    router.find_costs([start], [end])
    pixels = np.array(router.traceback(end))
    is_off_path = np.ones(costs.shape, bool)
    is_off_path[tuple(pixels.T)] = False
    is_painted = ndimage.distance_transform_edt(is_off_path) <= radius
    return Stroke(float(costs[is_painted].sum()), label_value, diameter, pixels)


def _keep_corners(pixels: np.ndarray) -> np.ndarray:
    """Return the ends of the path `pixels`, shape (N, 2), and the pixels at which its direction changes."""
    is_corner = np.ones(len(pixels), bool)
    is_corner[1:-1] = np.diff(pixels, n=2, axis=0).any(axis=1)
    return pixels[is_corner]
