"""What each key of the review page stores for a question. static/editing/questions.js is the page's side."""

from collections.abc import Sequence

import numpy as np

from adaptlabel.data.annotations import Annotations
from adaptlabel.data.candidate_outlines import CLASS_KEY_COUNT, CandidateOutlines
from adaptlabel.data.query_patch import QueryPatch
from adaptlabel.data.scan import Mask


def list_key_answers(
    patch: QueryPatch,
    outlines: CandidateOutlines | None,
    mask: Mask,
    earlier_answers: Annotations,
    label_values: Sequence[int],
) -> list[Annotations]:
    """Return the answer of Space, then of each class's key, and then of each alternative outline's key.

    Args:
        patch: The question's box.
        outlines: Its candidate outlines, if it has any.
        mask: The mask on screen, shape (I, J, K).
        earlier_answers: Those given since `outlines` were built. No outline changes their voxels.
        label_values: All label values, including 0. If they outnumber the class keys, only the two that always have a
            key are used: background and the class of `outlines`.
    """
    confirmed_points = patch.points
    alternatives = []
    if outlines is not None and outlines.alternatives:
        as_drawn, *alternatives = [
            answer[~earlier_answers.find_annotated(answer.points)]
            for answer in (outlines.as_drawn, *outlines.alternatives)
        ]
        confirmed_points = np.concatenate([confirmed_points, as_drawn.points])
        if len(label_values) > CLASS_KEY_COUNT:
            label_values = [0, outlines.label_value]
    confirmation = Annotations.from_mask(mask, confirmed_points).keep_latest()
    fills = [Annotations(patch.points, np.full(len(patch.points), value, np.uint8)) for value in label_values]
    return [confirmation, *fills, *alternatives]


def select_best_answer(answers: Sequence[Annotations], mask: Mask, ground_truth: Mask) -> int:
    """Return the index of the first of `answers` that leaves the fewest voxels of `mask` unlike `ground_truth`.

    Only the voxels that an answer labels count, and the page shows all of those.
    """
    gains = []
    for answer in answers:
        true_labels = ground_truth[*answer.points.T]
        gains.append(np.sum(answer.labels == true_labels) - np.sum(mask[*answer.points.T] == true_labels))
    return int(np.argmax(gains))
