"""Segmenting many scans."""

from collections.abc import Callable, Iterable

from adaptlabel.api.arguments import (
    PathInput,
    Settings,
    convert_to_list,
    convert_to_optional_path,
    convert_to_path,
    create_series_filter,
)
from adaptlabel.api.models import ModelInput, resolve_method
from adaptlabel.io.scan_index import index_inputs
from adaptlabel.methods.registry import DEFAULT_METHOD
from adaptlabel.utils.errors import InputError
from adaptlabel.workflows.batch_inference import BatchConfig, run_batch
from adaptlabel.workflows.batch_options import DEFAULT_WORKER_TIMEOUT_SECONDS, NIFTI
from adaptlabel.workflows.batch_results import BatchResult, CaseOutput


def segment_files(
    inputs: PathInput | Iterable[PathInput],
    model: ModelInput,
    output_directory: PathInput,
    *,
    method: str = DEFAULT_METHOD,
    settings: Settings | None = None,
    state_directory: PathInput | None = None,
    output_format: str = NIFTI,
    overwrite: bool = False,
    modality: str | None = None,
    series_description: str | None = None,
    scheduler: str | None = None,
    worker_timeout: float = DEFAULT_WORKER_TIMEOUT_SECONDS,
    on_case: Callable[[CaseOutput], None] | None = None,
) -> BatchResult:
    """Write a mask for each scan, and a table of their volumes. A mask that is already current is kept.

    A scan that fails raises nothing: check the result's `failures`.

    Args:
        inputs: Image files and directories. DICOM series are found at any depth.
        model: A name, a directory, or the result of `load_model`.
        output_directory: Receives the masks and `volumes.csv`.
        method: The method's name.
        settings: The method's options, by name.
        state_directory: A store whose current version is used. No weights are learned.
        output_format: `nifti`, or for DICOM scans `dicom-seg` or `rtstruct`.
        overwrite: Whether to replace files that no batch wrote, or that were edited since.
        modality: Only DICOM series of these comma-separated modalities.
        series_description: Only DICOM series whose description matches this case-insensitive regular expression.
        scheduler: The address of a Dask scheduler whose workers run the network.
        worker_timeout: Seconds to wait while that cluster has no worker.
        on_case: Called with each case's output, as soon as that is known.

    Raises:
        InputError: If an argument is invalid, or `inputs` hold no scan.
        ServiceUnavailableError: If the cluster is unreachable or has no worker.
    """
    input_paths = [convert_to_path("inputs", path) for path in convert_to_list(inputs)]
    if not input_paths:
        raise InputError("inputs is empty. Give at least one file or directory.")
    config = BatchConfig.parse(
        {
            "output_directory": convert_to_path("output_directory", output_directory),
            "output_format": output_format,
            "overwrite": overwrite,
            "state_directory": convert_to_optional_path("state_directory", state_directory),
            "scheduler": scheduler,
            "worker_timeout": worker_timeout,
        }
    )
    series_filter = create_series_filter(modality, series_description)
    predictor = resolve_method(method, model, settings)
    index = index_inputs(input_paths, channels=predictor.model.channels, series_filter=series_filter)
    return run_batch(index, predictor, config, on_case)
