"""A slow model's background learning, in the form in which the stock viewers show a training run.

After each request, Slicer asks whether training runs. If so, it polls `/info` every five seconds, and draws the epoch
of the first entry of `train_stats` as a bar. It hides that bar unless `/info` lists a trainer. OHIF draws the same bar
from the `/info` that it received on connecting.
"""

from typing import Any

from adaptlabel.engine.engine import AdaptationEngine
from adaptlabel.engine.learning_progress import LearningProgress
from adaptlabel.server.dependencies import EngineDependency, create_user_router
from adaptlabel.utils.errors import NotFoundError

TRAINER_NAME = "odes"
EPOCH_COUNT = 100

router = create_user_router()


def describe_training(engine: AdaptationEngine) -> dict[str, Any]:
    """Return the entries of `/info` that report the rounds of `engine`. A fast model has none."""
    if not engine.is_slow:
        return {}
    progress = _find_active_progress(engine)
    statistics = {"epoch": round(EPOCH_COUNT * progress.fraction), "total_epochs": EPOCH_COUNT} if progress else None
    return {
        "trainers": {TRAINER_NAME: {"description": "Learns from each answer by itself", "config": {}}},
        "train_stats": {TRAINER_NAME: statistics} if statistics else {},
    }


@router.get("/train/")
def get_training_status(engine: EngineDependency, check_if_running: bool = False) -> dict[str, str]:
    """Say whether a slow model is learning. With `check_if_running`, Slicer expects an error if it is not."""
    if engine.is_slow and _find_active_progress(engine):
        return {"status": "RUNNING"}
    if check_if_running:
        raise NotFoundError("No training round is running in the background.")
    return {"status": "DONE"}


def _find_active_progress(engine: AdaptationEngine) -> LearningProgress | None:
    progress = engine.get_learning_progress()
    return progress if progress and progress.state != "stored" else None
