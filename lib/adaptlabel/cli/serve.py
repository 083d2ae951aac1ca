"""`adaptlabel serve`."""

from pathlib import Path
from typing import Annotated

import typer

from adaptlabel.cli.options import (
    AddedClassesOption,
    ClassesOption,
    ConfigOption,
    DescriptionOption,
    DeviceOption,
    ModalityOption,
    ModelOption,
    parse_settings,
)


def run_serve(
    studies: Annotated[str, typer.Option(help="A directory of scans, or a DICOMweb address.")],
    model: ModelOption,
    state_directory: Annotated[
        Path | None,
        typer.Option("--state", help="Keeps answers, labels and weights.", show_default="one in your user data"),
    ] = None,
    port: Annotated[int, typer.Option(min=1, max=65535, help="The TCP port.")] = 8000,
    frozen: Annotated[bool, typer.Option("--freeze", help="Store answers, but learn nothing from them yet.")] = False,
    classes: ClassesOption = "",
    added_classes: AddedClassesOption = None,
    modality: ModalityOption = None,
    series_description: DescriptionOption = None,
    device: DeviceOption = "auto",
    setting_pairs: ConfigOption = None,
) -> None:
    """Start the MONAI Label server on this machine's loopback address."""
    options = {
        "model": model,
        "state": state_directory,
        "freeze": frozen,
        "classes": classes or None,
        "add_class": ",".join(added_classes or []) or None,
        "modality": modality,
        "series_description": series_description,
        "device": device,
    }
    server_settings = {name: str(value) for name, value in options.items() if value is not None}
    server_settings |= parse_settings(setting_pairs)

    from adaptlabel.server import launch

    launch.serve(studies, server_settings, port=port)
