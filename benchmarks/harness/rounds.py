"""Timed annotation rounds."""

import numpy as np

from adaptlabel import AdaptationEngine, Annotations, SegmentationResult
from harness.timing import measure_seconds

ROUND_COUNT = 3


def annotate_queries(result: SegmentationResult, ground_truth: np.ndarray) -> Annotations:
    """Label every voxel of the query patches of `result` from `ground_truth`."""
    points = np.concatenate([patch.points for patch in result.query_patches])
    return Annotations.from_mask(ground_truth, points)


def measure_rounds(engine: AdaptationEngine, case_id: str, ground_truth: np.ndarray) -> list[float]:
    """Return the seconds of three rounds on `case_id`, annotated from `ground_truth`. `engine` may be a client."""
    durations = []
    for _ in range(ROUND_COUNT):
        annotations = annotate_queries(engine.segment_case(case_id), ground_truth)
        durations.append(measure_seconds(engine.annotate_case, case_id, annotations, wait=True))
    return durations
