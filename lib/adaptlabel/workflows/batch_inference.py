"""Segmenting many scans without an annotator. A batch resumes, and no single scan can end it."""

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import zip_longest
from pathlib import Path

from pydantic import Field

from adaptlabel.engine.engine import AdaptationEngine
from adaptlabel.io.locations import list_files
from adaptlabel.io.scan_index import ScanIndex
from adaptlabel.io.scan_sources import IndexedSource
from adaptlabel.methods.base import OnlineMethod, Predictor, TestTimeOptimizer
from adaptlabel.storage.reader import StateReader
from adaptlabel.utils.config import BaseConfig
from adaptlabel.utils.errors import InputError, get_choice
from adaptlabel.utils.progress import track_progress
from adaptlabel.workflows.batch_options import OUTPUT_SUFFIXES
from adaptlabel.workflows.batch_results import BatchResult, CaseOutput
from adaptlabel.workflows.batch_writer import BatchWriter
from adaptlabel.workflows.case_inference import predict_case
from adaptlabel.workflows.output_directory import OutputDirectory


class BatchConfig(BaseConfig):
    """Where and how a batch runs."""

    output_directory: Path = Field(description="Receives one file per case, and the table of volumes.")
    output_format: str = Field(description="A key of OUTPUT_SUFFIXES.")
    overwrite: bool = Field(description="Whether to replace files that no batch wrote, or that were edited since.")
    state_directory: Path | None = Field(description="The store whose current version is used.")
    scheduler: str | None = Field(description="The address of a Dask scheduler, or None to run in this process.")
    worker_timeout: float = Field(gt=0, description="Seconds to wait while the cluster has no worker.")


def run_batch(
    index: ScanIndex, method: Predictor, config: BatchConfig, on_case: Callable[[CaseOutput], None] | None = None
) -> BatchResult:
    """Write a mask for each case that has no current one.

    Args:
        index: The cases.
        method: The method, with its model.
        config: Where and how to run.
        on_case: Called with each case's output, as soon as that is known.

    Raises:
        InputError: If `config` does not suit `index` or `method`. A case that fails is only reported in the result.
        ServiceUnavailableError: If the cluster cannot run the batch.
    """
    _check_config(index, method, config)
    with AdaptationEngine(method, IndexedSource(index), config.state_directory) as engine:
        directory = OutputDirectory(config.output_directory, overwrite=config.overwrite)
        writer = BatchWriter(engine, directory, config.output_format)
        outputs: dict[str, CaseOutput] = {}

        def report_output(output: CaseOutput) -> None:
            outputs[output.case_id] = output
            if on_case is not None:
                on_case(output)

        for case_id in track_progress(list(index.cases), "Checking"):
            if (output := writer.check_case(case_id)) is not None:
                report_output(output)

        pending_ids = [case_id for case_id in index.cases if case_id not in outputs]
        segment_cases = _segment_locally if config.scheduler is None else partial(_segment_remotely, config=config)
        with closing(segment_cases(engine, pending_ids, writer)) as new_outputs:
            for _ in track_progress(pending_ids, "Segmenting"):
                report_output(next(new_outputs))

        cases = [outputs[case_id] for case_id in index.cases]
        return BatchResult(
            cases=cases,
            skipped_files=index.skipped_files,
            method_name=method.name,
            version_id=engine.version_id,
            volume_table_path=writer.write_volume_table(cases),
            notice=engine.get_status()["notice"],
        )


def _check_config(index: ScanIndex, method: Predictor, config: BatchConfig) -> None:
    get_choice("output format", config.output_format, OUTPUT_SUFFIXES)
    scan_paths = [path for case in index.cases.values() for path in list_files(case.location)]
    if config.output_directory.resolve() in _list_parent_directories(scan_paths):
        raise InputError(
            f"The output directory {config.output_directory} holds the scans themselves, which their masks would "
            "replace. Choose another."
        )
    if config.output_directory.exists() and not config.output_directory.is_dir():
        raise InputError(f"The output directory {config.output_directory} is a file.")
    if config.scheduler is not None and isinstance(method, TestTimeOptimizer):
        raise InputError(f"Method {method.name!r} learns from each scan in turn, so it cannot run on a cluster.")
    if config.state_directory is not None and isinstance(method, OnlineMethod):
        # A mistyped path would otherwise become a new store, and give the source model's masks.
        StateReader(config.state_directory).close()


def _list_parent_directories(paths: Sequence[Path]) -> set[Path]:
    parents = {path.parent for path in paths} | {path.resolve().parent for path in paths if path.is_symlink()}
    return {parent.resolve() for parent in parents}


def _segment_locally(
    engine: AdaptationEngine, case_ids: Sequence[str], writer: BatchWriter
) -> Generator[CaseOutput, None, None]:
    """The next scan is read, and the previous mask written, while the network runs."""
    if not case_ids:
        return
    with ThreadPoolExecutor(max_workers=2) as executor:
        next_read = executor.submit(engine.read_scan, case_ids[0])
        previous_write: Future[CaseOutput] | None = None
        for case_id, next_case_id in zip_longest(case_ids, case_ids[1:]):
            current_read = next_read
            if next_case_id is not None:
                next_read = executor.submit(engine.read_scan, next_case_id)
            try:
                prediction = predict_case(engine, current_read.result())
            except Exception as error:
                write = executor.submit(writer.record_failure, case_id, error)
            else:
                write = executor.submit(writer.write_case, case_id, partial(writer.encoder.encode, prediction))
            if previous_write is not None:
                yield previous_write.result()
            previous_write = write
        yield write.result()


def _segment_remotely(
    engine: AdaptationEngine, case_ids: Sequence[str], writer: BatchWriter, *, config: BatchConfig
) -> Generator[CaseOutput, None, None]:
    # Dask is an optional dependency.
    from adaptlabel.workflows.distributed_inference import segment_on_cluster

    assert config.scheduler is not None
    # An annotated case has weights or a label of its own in the store, which the workers lack.
    annotated_ids = engine.get_case_signatures().keys()
    locations = {case_id: engine.scan_source.locate(case_id) for case_id in case_ids if case_id not in annotated_ids}
    remote_masks = segment_on_cluster(
        engine, locations, writer.encoder, scheduler=config.scheduler, worker_timeout=config.worker_timeout
    )
    with closing(remote_masks):
        for case_id, get_mask in remote_masks:
            yield writer.write_case(case_id, get_mask)
    yield from _segment_locally(engine, [case_id for case_id in case_ids if case_id in annotated_ids], writer)
