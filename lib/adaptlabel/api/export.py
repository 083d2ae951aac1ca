"""Exporting an adapted model."""

from adaptlabel.api.arguments import PathInput, convert_to_path
from adaptlabel.api.engines import reopen_engine
from adaptlabel.engine.engine import AdaptationEngine
from adaptlabel.utils.filesystem import check_empty_directory
from adaptlabel.workflows import export
from adaptlabel.workflows.export import ExportResult


def export_model(engine: AdaptationEngine | PathInput, output_directory: PathInput) -> ExportResult:
    """Write the adapted model in its source's format, for stock MONAI or nnU-Net to run.

    Args:
        engine: An open engine, or a state directory.
        output_directory: A new or empty directory.

    Raises:
        InputError: If `output_directory` is not empty, or nothing has been learned.
    """
    output_path = convert_to_path("output_directory", output_directory)
    check_empty_directory(output_path)
    if isinstance(engine, AdaptationEngine):
        return export.export_model(engine, output_path)
    with reopen_engine(convert_to_path("engine", engine)) as stored_engine:
        return export.export_model(stored_engine, output_path)
