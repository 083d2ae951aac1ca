"""Every method, by the name that users give it. All interfaces take their choices from here."""

from collections.abc import Mapping
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from adaptlabel.utils.errors import get_choice

if TYPE_CHECKING:
    from adaptlabel.methods.base import Predictor
    from adaptlabel.models.source_model import SourceModel

DEFAULT_METHOD = "odes"


@dataclass(frozen=True)
class EvaluationProtocol:
    """How a simulation uses a method.

    Attributes:
        annotator: The simulated annotator's strategy, or None if the method takes no annotations.
        round_count: Annotation rounds per case.
        pass_count: Passes over all cases, each followed by training. It is 0 for an online method.
    """

    annotator: str | None = None
    round_count: int = 1
    pass_count: int = 0


@dataclass(frozen=True)
class MethodEntry:
    """The description of one method.

    Attributes:
        name: What users write after `--method`. It equals the class's `name`.
        class_path: `MODULE:CLASS` under `adaptlabel.methods`. It is imported on first use, so that help stays quick.
        description: One sentence, for help and reports.
        protocol: The defaults of a simulation.
        aliases: Other accepted names.
    """

    name: str
    class_path: str
    description: str
    protocol: EvaluationProtocol = EvaluationProtocol()
    aliases: tuple[str, ...] = ()

    def load_class(self) -> type["Predictor"]:
        """Import and return the method's class."""
        return resolve_name(f"adaptlabel.methods.{self.class_path}")


_RIPU_PROTOCOL = EvaluationProtocol("patches", pass_count=5)
_ENTRIES = (
    MethodEntry(
        "odes",
        "interactive.method:InteractiveAdaptation",
        "The default: fine-tuning on a few annotated patches, with pseudo-labels and replay.",
        EvaluationProtocol("patches", round_count=3),
    ),
    MethodEntry(
        "odes-paper",
        "odes.method:Odes",
        "ODES as published: one step per case on the normalization layers, from annotated patches.",
        EvaluationProtocol("patches"),
        aliases=("paper",),
    ),
    MethodEntry("source", "baselines.source:SourceOnly", "The unadapted model."),
    MethodEntry(
        "bn", "baselines.source:TestTimeBatchNorm", "The unadapted model with each scan's batch-norm statistics."
    ),
    MethodEntry("sagtta", "sagtta.method:Sagtta", "The frozen model, averaged over learned augmentations."),
    MethodEntry("sagtta-paper", "sagtta.method:SagttaPaper", "SaGTTA with the published loss and operations."),
    MethodEntry("opttta", "sagtta.method:Opttta", "OptTTA: learned augmentations under that paper's loss."),
    MethodEntry("random-tta", "sagtta.method:RandomTta", "The frozen model, averaged over random augmentations."),
    MethodEntry("tent", "baselines.tent:Tent", "TENT: entropy minimization on the normalization layers."),
    MethodEntry("cotta", "baselines.cotta:Cotta", "CoTTA: a mean teacher with stochastic restoration."),
    MethodEntry("ftta", "baselines.ftta:Ftta", "F-TTA: unsupervised adaptation of the normalization layers."),
    MethodEntry(
        "ttas",
        "baselines.ttas:Ttas",
        "TTAS: entropy minimization with class-ratio priors and slice tags.",
        EvaluationProtocol("tags"),
    ),
    MethodEntry(
        "sattca",
        "baselines.sattca:Sattca",
        "SaTTCA: adaptation from one click per class.",
        EvaluationProtocol("centres"),
    ),
    MethodEntry("ripu", "baselines.ripu:Ripu", "RIPU: offline active adaptation with source data.", _RIPU_PROTOCOL),
    MethodEntry("ripu-sf", "baselines.ripu:SourceFreeRipu", "RIPU without source data.", _RIPU_PROTOCOL),
    MethodEntry(
        "full",
        "baselines.supervised:FullSupervision",
        "Training on fully labeled target scans, as an upper bound.",
        EvaluationProtocol("volumes", pass_count=1),
    ),
)
METHODS = {entry.name: entry for entry in _ENTRIES}


def get_method_entry(name: str) -> MethodEntry:
    """Return the entry whose name or alias is `name`.

    Raises:
        NotFoundError: If there is none.
    """
    aliases = {alias: entry.name for entry in METHODS.values() for alias in entry.aliases}
    return get_choice("method", aliases.get(name, name), METHODS)


def create_method(
    name: str, model: "SourceModel", settings: Mapping[str, object], *, extra_option_names: tuple[str, ...] = ()
) -> "Predictor":
    """Build a method.

    Args:
        name: Its name or alias.
        model: The source model.
        settings: Hyperparameters by option name. The others keep their defaults.
        extra_option_names: Options that the caller handles itself, to list in an error message.

    Raises:
        InputError: If `name` or a setting is invalid.
    """
    method_class = get_method_entry(name).load_class()
    config = method_class.config_type.parse(settings, extra_option_names=extra_option_names)
    return method_class(model, config)
