"""Simulated annotators. Only they read the ground truth, and they pass it on only as annotations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from adaptlabel.data.annotations import Annotations
from adaptlabel.data.scan import Mask
from adaptlabel.engine.results import SegmentationResult
from adaptlabel.evaluation.keystrokes import list_key_answers, select_best_answer
from adaptlabel.utils.errors import get_choice

# Correcting a whole slice counts as this many interactions.
INTERACTIONS_PER_SLICE = 16


@dataclass(frozen=True)
class AnnotatorInput:
    """What an annotator has for one round.

    Attributes:
        result: The served mask and its queries.
        ground_truth: The true mask, shape (I, J, K).
        slice_axis: The axis normal to the displayed slices.
        interaction_count: The budget of a strategy that ignores the queries.
    """

    result: SegmentationResult
    ground_truth: Mask
    slice_axis: int
    interaction_count: int

    def label_points(self, points: np.ndarray) -> Annotations:
        """Return `points`, shape (N, 3), with their true labels."""
        return Annotations.from_mask(self.ground_truth, points)

    def get_slice_box(self, slice_index: int) -> tuple[slice, ...]:
        """Return the array index of slice `slice_index`, which keeps all three axes."""
        box = [slice(0, size) for size in self.ground_truth.shape]
        box[self.slice_axis] = slice(slice_index, slice_index + 1)
        return tuple(box)

    def label_slice(self, slice_index: int) -> Annotations:
        """Return all voxels of slice `slice_index` with their true labels."""
        return self.label_points(np.mgrid[self.get_slice_box(slice_index)].reshape(3, -1).T)


def label_patches(annotator_input: AnnotatorInput) -> list[Annotations]:
    """Label every voxel of each query in `annotator_input` exactly."""
    return [annotator_input.label_points(patch.points) for patch in annotator_input.result.query_patches]


def click_query_centers(annotator_input: AnnotatorInput) -> list[Annotations]:
    """Click the center of each query in `annotator_input`."""
    return [annotator_input.label_points(np.array([patch.center])) for patch in annotator_input.result.query_patches]


def click_errors(annotator_input: AnnotatorInput) -> list[Annotations]:
    """Ignore the queries in `annotator_input`, and click the deepest point of each of the largest in-plane errors."""
    in_plane_structure = ndimage.generate_binary_structure(3, 1)
    np.moveaxis(in_plane_structure, annotator_input.slice_axis, 0)[[0, 2]] = False
    error_map, _ = ndimage.label(annotator_input.result.mask != annotator_input.ground_truth, in_plane_structure)
    boxes = ndimage.find_objects(error_map)
    error_sizes = np.bincount(error_map.ravel())[1:]
    interactions = []
    for error_index in np.argsort(-error_sizes, kind="stable")[: annotator_input.interaction_count]:
        box = boxes[error_index]
        point = _find_deepest_point(error_map[box] == error_index + 1, box, annotator_input.slice_axis)
        interactions.append(annotator_input.label_points(point))
    return interactions


def correct_slices(annotator_input: AnnotatorInput) -> list[Annotations]:
    """Ignore the queries in `annotator_input`, and label the slices with the most errors."""
    is_error = annotator_input.result.mask != annotator_input.ground_truth
    error_counts = np.moveaxis(is_error, annotator_input.slice_axis, 0).sum(axis=(1, 2))
    slice_count = max(1, annotator_input.interaction_count // INTERACTIONS_PER_SLICE)
    slice_indices = np.argsort(-error_counts, kind="stable")[:slice_count]
    return [annotator_input.label_slice(slice_index) for slice_index in slice_indices if error_counts[slice_index]]


def click_class_centers(annotator_input: AnnotatorInput) -> list[Annotations]:
    """Click the deepest point of each class in `annotator_input`."""
    ground_truth = annotator_input.ground_truth
    return [
        annotator_input.label_points(_find_deepest_point(ground_truth[box] == label_value, box, None))
        for label_value, box in enumerate(ndimage.find_objects(ground_truth), start=1)
        if box is not None
    ]


def tag_slices(annotator_input: AnnotatorInput) -> list[Annotations]:
    """State which classes each slice of `annotator_input` contains, by one click in each."""
    interactions = []
    for slice_index in range(annotator_input.ground_truth.shape[annotator_input.slice_axis]):
        box = annotator_input.get_slice_box(slice_index)
        slice_labels = annotator_input.ground_truth[box]
        for label_value in np.unique(slice_labels[slice_labels > 0]):
            class_points = np.argwhere(slice_labels == label_value) + [axis_slice.start for axis_slice in box]
            interactions.append(annotator_input.label_points(class_points[[len(class_points) // 2]]))
    return interactions


def label_volume(annotator_input: AnnotatorInput) -> list[Annotations]:
    """Label every slice of `annotator_input`."""
    slice_count = annotator_input.ground_truth.shape[annotator_input.slice_axis]
    return [annotator_input.label_slice(slice_index) for slice_index in range(slice_count)]


# Each strategy returns one `Annotations` per interaction: a click, a painted patch or a slice. `keys` has no such
# function, because each keystroke depends on the earlier ones, their mistakes included.
ANNOTATION_STRATEGIES: dict[str, Callable[[AnnotatorInput], list[Annotations]] | None] = {
    "patches": label_patches,
    "keys": None,
    "clicks": click_query_centers,
    "errors": click_errors,
    "slices": correct_slices,
    "centres": click_class_centers,
    "tags": tag_slices,
    "volumes": label_volume,
}
# What one interaction of each strategy is.
EFFORT_UNITS = {
    "patches": "patches",
    "keys": "keystrokes",
    "clicks": "clicks",
    "errors": "clicks",
    "slices": "slices",
    "centres": "clicks",
    "tags": "clicks",
    "volumes": "slices",
}


class SimulatedAnnotator:
    """An annotator that follows one strategy, with random omissions and mistakes.

    Args:
        strategy_name: A key of `ANNOTATION_STRATEGIES`.
        label_values: All label values, including 0.
        skip_fraction: The probability that an interaction is left out.
        error_fraction: The probability that one of the others has wrong labels, or is a wrong key.
        seed: The seed of both.

    Raises:
        NotFoundError: If `strategy_name` is unknown.
    """

    def __init__(
        self,
        strategy_name: str,
        label_values: Sequence[int],
        *,
        skip_fraction: float = 0,
        error_fraction: float = 0,
        seed: int = 0,
    ) -> None:
        self._strategy = get_choice("expert", strategy_name, ANNOTATION_STRATEGIES)
        self._label_values = np.sort(np.array(label_values, np.uint8))
        self._skip_fraction = skip_fraction
        self._error_fraction = error_fraction
        self._generator = np.random.default_rng(seed)

    def annotate(self, annotator_input: AnnotatorInput) -> list[Annotations]:
        """Return one round's annotations of `annotator_input`, with one entry per interaction."""
        if self._strategy is None:
            return self._press_keys(annotator_input)
        interactions = self._strategy(annotator_input)
        retained = [annotations for annotations in interactions if self._generator.random() >= self._skip_fraction]
        return [self._corrupt_randomly(annotations) for annotations in retained]

    def _press_keys(self, annotator_input: AnnotatorInput) -> list[Annotations]:
        """Answer each query with the one key of the review page that leaves the fewest wrong voxels."""
        result = annotator_input.result
        mask = result.mask.copy(order="K")
        label_values = self._label_values.tolist()
        interactions: list[Annotations] = []
        for patch in result.query_patches:
            if self._generator.random() < self._skip_fraction:
                continue
            outlines = result.build_candidate_outlines(patch)
            answers = list_key_answers(patch, outlines, mask, Annotations.concatenate(interactions), label_values)
            key_index = select_best_answer(answers, mask, annotator_input.ground_truth)
            if self._generator.random() < self._error_fraction:
                key_index = (key_index + int(self._generator.integers(1, len(answers)))) % len(answers)
            answer = answers[key_index]
            mask[*answer.points.T] = answer.labels
            interactions.append(answer)
        return interactions

    def _corrupt_randomly(self, annotations: Annotations) -> Annotations:
        if self._generator.random() >= self._error_fraction:
            return annotations
        class_count = len(self._label_values)
        class_indices = np.searchsorted(self._label_values, annotations.labels)
        wrong_indices = (class_indices + self._generator.integers(1, class_count)) % class_count
        return Annotations(annotations.points, self._label_values[wrong_indices])


def _find_deepest_point(region: np.ndarray, box: tuple[slice, ...], ignored_axis: int | None) -> np.ndarray:
    """Return the point of `region`, a crop at `box`, farthest from its border on the other axes, shape (1, 3)."""
    margins = [0 if axis == ignored_axis else 1 for axis in range(3)]
    depths = ndimage.distance_transform_edt(np.pad(region, [(margin, margin) for margin in margins]))
    padded_index = np.unravel_index(depths.argmax(), depths.shape)
    return np.array([padded_index]) - margins + [axis_slice.start for axis_slice in box]
