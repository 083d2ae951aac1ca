"""Segmenting cases on a Dask cluster with one frozen model version.

Workers need adaptlabel, and the same paths to the model and the scans. They send the encoded masks back.
"""

import queue
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from adaptlabel.engine.engine import AdaptationEngine
from adaptlabel.io.locations import ScanLocation
from adaptlabel.io.scan_sources import FileListSource
from adaptlabel.methods.base import MethodConfig
from adaptlabel.methods.registry import get_method_entry
from adaptlabel.models.source_model import SourceModel
from adaptlabel.ops.device import DeviceConfig
from adaptlabel.utils.errors import InputError, ServiceUnavailableError
from adaptlabel.workflows.case_inference import EncodedMask, MaskEncoder, predict_case

try:
    import distributed
except ImportError:
    raise InputError('A scheduler needs Dask. Run: pip install "dask[distributed]"') from None

CONNECTION_TIMEOUT_SECONDS = 10
POLL_INTERVAL_SECONDS = 1


@dataclass(frozen=True)
class ModelReference:
    """How a worker loads the client's model, and the configuration `fingerprint` that it must get."""

    directory: Path
    precision: str
    classes: tuple[str, ...] | None
    added_classes: tuple[str, ...]
    fingerprint: str


@dataclass(frozen=True)
class WorkerConfig:
    """All that a worker needs beside a scan. `shared_state` is the serialized model version."""

    model: ModelReference
    method_config: MethodConfig
    shared_state: bytes
    encoder: MaskEncoder


def segment_on_cluster(
    engine: AdaptationEngine,
    locations: Mapping[str, ScanLocation],
    encoder: MaskEncoder,
    *,
    scheduler: str,
    worker_timeout: float,
) -> Generator[tuple[str, Callable[[], EncodedMask]], None, None]:
    """Segment cases as `engine` would. A lost worker's cases go to the others.

    Args:
        engine: Gives the model, the method and the current version.
        locations: Absolute scan locations, by case id.
        encoder: Encodes the masks.
        scheduler: The Dask scheduler's address.
        worker_timeout: Seconds to wait while the cluster has no worker.

    Yields:
        As each case completes, its id and a function that returns its mask or raises its error.

    Raises:
        ServiceUnavailableError: If the scheduler is unreachable or lost, or has no worker for `worker_timeout`.
    """
    worker_config = _create_worker_config(engine, encoder)
    try:
        client = distributed.Client(scheduler, timeout=CONNECTION_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ServiceUnavailableError(f"No Dask scheduler answers at {scheduler}: {error}") from None
    with client:
        # Made by a task and not scattered, so that the scheduler can make it again when its worker is lost.
        config_future = client.submit(lambda: worker_config, pure=False)
        completed_futures: queue.SimpleQueue[distributed.Future] = queue.SimpleQueue()
        case_ids = {}
        for case_id, location in locations.items():
            future = client.submit(_segment_on_worker, config_future, case_id, location, pure=False)
            future.add_done_callback(completed_futures.put)
            case_ids[future] = case_id
        while case_ids:
            try:
                future = completed_futures.get(timeout=POLL_INTERVAL_SECONDS)
            except queue.Empty:
                _wait_for_worker(client, scheduler, worker_timeout)
                continue
            if future.cancelled():
                raise ServiceUnavailableError(f"The Dask scheduler at {scheduler} was lost, or cancelled the batch.")
            yield case_ids.pop(future), future.result
            future.release()


def _wait_for_worker(client: distributed.Client, scheduler: str, worker_timeout: float) -> None:
    try:
        client.wait_for_workers(1, timeout=worker_timeout)
    except TimeoutError:
        raise ServiceUnavailableError(
            f"The Dask scheduler at {scheduler} has had no worker for {worker_timeout:g} s. "
            f"Start one with `dask worker {scheduler} --nthreads 1`, and run the batch again."
        ) from None
    except (OSError, distributed.client.ClosedClientError) as error:
        raise ServiceUnavailableError(f"The Dask scheduler at {scheduler} was lost: {error}") from None


def _create_worker_config(engine: AdaptationEngine, encoder: MaskEncoder) -> WorkerConfig:
    model = engine.model
    precision = "auto" if model.device.bfloat16 else "float32"
    model_reference = ModelReference(
        model.directory, precision, model.selected_classes, model.added_classes, model.configuration_fingerprint
    )
    return WorkerConfig(model_reference, engine.method.config, engine.export_shared_state(), encoder)


def _segment_on_worker(config: WorkerConfig, case_id: str, location: ScanLocation) -> EncodedMask:
    method_class = get_method_entry(config.encoder.method_name).load_class()
    method = method_class(_load_model(config.model), config.method_config)
    scan_source = FileListSource({case_id: location})
    with AdaptationEngine(method, scan_source, frozen=True, initial_state=config.shared_state) as engine:
        prediction = predict_case(engine, engine.read_scan(case_id))
    # The worker's engine numbers its versions anew.
    diagnostics = prediction.diagnostics.model_copy(update={"version": config.encoder.version_id})
    return config.encoder.encode(replace(prediction, diagnostics=diagnostics))


@lru_cache(maxsize=1)
def _load_model(reference: ModelReference) -> SourceModel:
    device = DeviceConfig.from_name(precision=reference.precision)
    model = SourceModel(reference.directory, device, classes=reference.classes, added_classes=reference.added_classes)
    if model.configuration_fingerprint != reference.fingerprint:
        raise InputError(
            f"The worker has another model in {reference.directory}: expected fingerprint "
            f"{reference.fingerprint[:12]}, got {model.configuration_fingerprint[:12]}."
        )
    return model
