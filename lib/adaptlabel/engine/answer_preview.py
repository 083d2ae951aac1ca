"""Showing answers before they are learned: each changes the region that it touches, as a correction would."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass

from cachetools import LRUCache

from adaptlabel.data.annotations import Annotations
from adaptlabel.data.scan import Mask, Scan
from adaptlabel.methods.interactive.local_correction import ANSWER_CONFIG, apply_correction
from adaptlabel.storage.annotation_store import AnnotationRecord

MAX_CACHED_SCANS = 8


@dataclass(frozen=True)
class _Preview:
    """The `mask` that the annotations `annotation_ids` make of the prediction of `version_id`."""

    version_id: int | None
    annotation_ids: list[int]
    mask: Mask

    def is_start_of(self, version_id: int | None, annotation_ids: list[int]) -> bool:
        return version_id == self.version_id and annotation_ids[: len(self.annotation_ids)] == self.annotation_ids


class AnswerPreview:
    """Applies answers locally. Their regions are never stored, so the learned mask replaces them."""

    def __init__(self) -> None:
        self._previews = LRUCache[int, _Preview](MAX_CACHED_SCANS)
        self._lock = threading.Lock()

    def apply_answers(
        self, scan_id: int, scan: Scan, mask: Mask, version_id: int | None, answers: Sequence[AnnotationRecord]
    ) -> Mask:
        """Return `mask` with a region grown from each of `answers`. Only those that are new since the last call cost.

        Args:
            scan_id: The row id of `scan`.
            scan: The image.
            mask: The predicted mask, shape (I, J, K).
            version_id: The model version that made `mask`.
            answers: The answers that `mask` does not reflect, oldest first.
        """
        annotation_ids = [record.id for record in answers]
        with self._lock:
            preview = self._previews.get(scan_id)
        if preview is None or not preview.is_start_of(version_id, annotation_ids):
            preview = _Preview(version_id, [], mask)
        mask = preview.mask
        for record in answers[len(preview.annotation_ids) :]:
            if len(record.annotations) > ANSWER_CONFIG.max_point_count:
                continue
            # The corrections in the same request have their regions already. An absence may be revoked later.
            points = Annotations(record.annotations.points, record.annotations.labels)
            mask = apply_correction(record.region.apply_to_mask(mask), points, scan, config=ANSWER_CONFIG)
        with self._lock:
            self._previews[scan_id] = _Preview(version_id, annotation_ids, mask)
        return mask
