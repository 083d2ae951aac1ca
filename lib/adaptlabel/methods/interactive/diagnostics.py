"""What the method reports beside a mask. Nothing else in the method reads it."""

from collections.abc import Iterable

from torch import Tensor

from adaptlabel.data.diagnostics import PredictionDiagnostics
from adaptlabel.methods.interactive.class_status import ClassStatus
from adaptlabel.methods.interactive.config import InteractiveConfig
from adaptlabel.methods.interactive.ensemble import MEMBER_NAMES
from adaptlabel.methods.interactive.state import CaseState
from adaptlabel.ops.class_maps import compute_label_map_dice
from adaptlabel.ops.compact_maps import ClassMaps

OUT_OF_DISTRIBUTION_WARNING = (
    "This does not look like the model's anatomy. It will not shape later cases unless answers confirm organs."
)
HELD_BACK_WARNING = (
    "The answers give a clearly detected structure the label of another. Check them, for example for left and right. "
    "Meanwhile this case does not shape later cases."
)


def build_diagnostics(
    half_logits: ClassMaps,
    class_confidences: Tensor,
    case_state: CaseState,
    status: ClassStatus,
    label_names: Iterable[str],
    config: InteractiveConfig,
    *,
    annotated_cell_count: int,
    has_accurate_history: bool,
) -> PredictionDiagnostics:
    """Describe a prediction.

    Args:
        half_logits: Its half-resolution logits, shape (D, C, h, w).
        class_confidences: The confidence of each foreground class, shape (C - 1,).
        case_state: The state that goes with it.
        status: The status of each class.
        label_names: The names of the foreground classes, in order.
        config: Hyperparameters.
        annotated_cell_count: How many cells of the case contain annotations.
        has_accurate_history: Whether annotations agreed with the initial masks of recent cases.
    """
    mask_change = None
    if case_state.previous_label_map is not None:
        mask_change = _compute_mask_change(half_logits, case_state.previous_label_map)
    is_verified = annotated_cell_count >= config.class_status.min_converged_cell_count and bool(
        (status.is_confirmed | status.is_suppressed).all()
    )
    is_stable = mask_change is not None and mask_change <= config.class_status.converged_mask_change
    is_searching = bool((status.is_suppressed & status.is_queryable).any())
    suppression_flags = zip(label_names, status.is_suppressed.tolist(), strict=True)

    warning = None
    if status.is_out_of_distribution:
        warning = OUT_OF_DISTRIBUTION_WARNING
    elif case_state.is_held_back:
        warning = HELD_BACK_WARNING

    # Confidence follows Dice only where it is high, and a network can be confidently wrong, so it takes evidence too.
    is_confident = case_state.confidence >= config.dice_estimate.min_confidence and bool(
        (class_confidences[status.is_queryable] >= config.dice_estimate.min_class_confidence).all()
    )
    has_estimate = is_confident and (is_verified or has_accurate_history) and warning is None
    return PredictionDiagnostics(
        ensemble_member=MEMBER_NAMES[case_state.member_kind],
        estimated_dice=round(100 * case_state.confidence, 1) if has_estimate else None,
        mask_change=None if mask_change is None else round(100 * mask_change, 1),
        needs_queries=is_searching or not (is_stable and is_verified),
        absent_labels=[name for name, is_suppressed in suppression_flags if is_suppressed],
        out_of_distribution=status.is_out_of_distribution,
        held_back=case_state.is_held_back,
        warning=warning,
    )


def _compute_mask_change(half_logits: ClassMaps, previous_label_map: Tensor) -> float:
    """Return 1 minus the mean Dice over the classes that either mask contains."""
    class_dice = compute_label_map_dice(half_logits.argmax(), previous_label_map, half_logits.shape[1])
    return float((1 - class_dice).nanmean().nan_to_num())
