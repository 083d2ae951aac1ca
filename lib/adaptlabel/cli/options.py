"""Options that several commands share, and their parsers."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import adaptlabel
from adaptlabel.cli.startup import import_model_libraries
from adaptlabel.utils.errors import InputError
from adaptlabel.utils.formatting import split_list

if TYPE_CHECKING:
    from adaptlabel.models.source_model import SourceModel

NO_CASES = "none"

ModelOption = Annotated[
    str,
    typer.Option(
        "--model", help="abdomen-t1, abdomen-t2, spinal-cord, a MONAI bundle or an nnU-Net results directory."
    ),
]
ClassesOption = Annotated[
    str, typer.Option("--classes", metavar="A,B,...", help="Only these classes of the model.", show_default="all")
]
AddedClassesOption = Annotated[
    list[str] | None,
    typer.Option("--add-class", metavar="NAME", help="A class that the model lacks, to be learned. Repeatable."),
]
DeviceOption = Annotated[str, typer.Option("--device", help="auto, cpu, cuda or cuda:N.")]
PrecisionOption = Annotated[
    str, typer.Option("--precision", help="auto, which is bfloat16 where the hardware has it, or float32.")
]
ConfigOption = Annotated[
    list[str] | None, typer.Option("--conf", metavar="NAME=VALUE", help="An option of the method. Repeatable.")
]

CasesOption = Annotated[
    str, typer.Option("--cases", metavar="A,B,...", help="Only these cases, in this order.", show_default="all")
]
HeldOutOption = Annotated[
    str,
    typer.Option(
        "--held-out", metavar="A,B,...|none", help="Cases that are scored, never learned.", show_default="every fifth"
    ),
]
ModalityOption = Annotated[
    str | None, typer.Option("--modality", metavar="MR,CT,...", help="Only DICOM series of these modalities.")
]
DescriptionOption = Annotated[
    str | None,
    typer.Option("--series-description", metavar="REGEX", help="Only DICOM series whose description matches."),
]

StateDirectoryOption = Annotated[
    Path, typer.Option("--state", help="The state directory, which the server prints at its start.")
]
MovedModelOption = Annotated[str | None, typer.Option("--model", help="The model, if it has moved.")]
MovedStudiesOption = Annotated[str | None, typer.Option("--studies", help="The studies, if they have moved.")]
StoredMethodOption = Annotated[
    str | None,
    typer.Option("--learner", help="The method whose weights are meant.", show_default="the one last used"),
]


def parse_held_out(text: str) -> list[str] | None:
    """Return the case ids in `text`, the value of `--held-out`, or None for the default selection."""
    case_ids = split_list(text)
    if case_ids == [NO_CASES]:
        return []
    return case_ids or None


def parse_settings(pairs: list[str] | None) -> dict[str, str]:
    """Return the values of `pairs`, each `NAME=VALUE`, by name.

    Raises:
        InputError: If a pair has no equals sign.
    """
    parsed_settings = {}
    for pair in pairs or []:
        name, separator, value = pair.partition("=")
        if not separator:
            raise InputError(f"Write --conf {pair!r} as NAME=VALUE.")
        parsed_settings[name] = value
    return parsed_settings


def load_selected_model(
    model: str, device: str, classes: str, added_classes: list[str] | None, precision: str = "auto"
) -> "SourceModel":
    """Load a model, given the values of `--model`, `--device`, `--classes`, `--add-class` and `--precision`."""
    import_model_libraries(model)
    return adaptlabel.load_model(
        model,
        device=device,
        precision=precision,
        classes=split_list(classes) or None,
        added_classes=split_list(",".join(added_classes or [])),
    )
