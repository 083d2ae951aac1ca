"""The adapted model as a directory that its own tool runs. It holds weights and configs, and nothing of any scan."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from adaptlabel.data.scan import Mask
from adaptlabel.engine.engine import AdaptationEngine
from adaptlabel.methods.base import OnlineMethod, ReplayBuffer
from adaptlabel.models.formats.nnunet_results import is_nnunet
from adaptlabel.models.formats.nnunet_writer import write_adapted_nnunet
from adaptlabel.models.network import Weights, get_named_tensors
from adaptlabel.models.source_model import SourceModel
from adaptlabel.ops.metrics import compute_dice, compute_mean_score
from adaptlabel.transforms.volume import PreprocessedVolume
from adaptlabel.utils.errors import InputError
from adaptlabel.utils.filesystem import check_empty_directory, replace_atomically

MAX_CASE_COUNT = 30


@dataclass(frozen=True)
class ExportResult:
    """What was exported.

    The Dice scores compare with the corrected masks of cases that the weights were trained on, so only their
    difference, the cost of freezing the statistics and of removing an input adapter, is a fair figure.

    Attributes:
        output_directory: The exported model.
        version_id: The model version that it holds.
        case_count: The number of recent cases from which its batch norm statistics and the scores come.
        volume_statistics_dice: The mean Dice in percent of the adapted network as it is served.
        frozen_statistics_dice: The mean Dice in percent of the exported model.
    """

    output_directory: Path
    version_id: int
    case_count: int
    volume_statistics_dice: float
    frozen_statistics_dice: float


def export_model(engine: AdaptationEngine, output_directory: Path) -> ExportResult:
    """Finish pending training, then write the adapted model in the format of its source model.

    Args:
        engine: An engine whose method has learned weights.
        output_directory: A new or empty directory. It is written whole or not at all.

    Raises:
        InputError: If the directory is not empty, nothing was learned, or none of the annotated scans can be read.
    """
    check_empty_directory(output_directory)
    if not isinstance(engine.method, OnlineMethod):
        raise InputError(f"The method {engine.method.name!r} learns no weights, so there is nothing to export.")
    model = engine.model
    if model.spec.added_outputs and not is_nnunet(model.directory):
        # MONAI takes seconds to import.
        from adaptlabel.models.formats.bundle_writer import check_keeps_added_outputs

        check_keeps_added_outputs(model.directory)
    engine.consolidate()
    if not engine.get_adapted_weights():
        raise InputError(f"The method {engine.method.name!r} has learned nothing in this state directory yet.")
    shared_state = engine.get_shared_state()
    replay_buffer = engine.get_replay_buffer()
    weights = engine.method.compute_export_weights(shared_state, replay_buffer)

    statistics = []
    served_scores = []
    for volume, corrected_mask in _iterate_recent_cases(replay_buffer):
        logits = engine.method.predict_adapted(shared_state, volume.slices)
        served_scores.append(_score_mask(model, volume.compute_mask(logits), corrected_mask))
        network = model.create_network(weights)
        if network.norms and engine.method.uses_volume_statistics(shared_state):
            network.store_volume_statistics(volume.slices)
        statistics.append({name: tensor for name, tensor in network.get_weights().items() if _is_statistic(name)})
    if not statistics:
        raise InputError("None of the annotated scans is in the studies, so their statistics are unknown.")

    frozen_weights = {**weights, **pool_statistics(statistics)}
    network = model.create_network(frozen_weights)
    frozen_scores = [
        _score_mask(model, volume.compute_mask(network.iterate_logits(volume.slices)), corrected_mask)
        for volume, corrected_mask in _iterate_recent_cases(replay_buffer)
    ]
    _write_model(model, _build_state_dict(model, frozen_weights), output_directory)
    return ExportResult(
        output_directory,
        engine.version_id,
        len(statistics),
        compute_mean_score(served_scores) or 0,
        compute_mean_score(frozen_scores) or 0,
    )


def pool_statistics(statistics: Sequence[Weights]) -> dict[str, Tensor]:
    """Return the running means and variances of all scans together, given the `statistics` of each."""
    stacked = {name: torch.stack([scan_statistics[name] for scan_statistics in statistics]) for name in statistics[0]}
    pooled = {name: values.mean(0) for name, values in stacked.items()}
    for name, values in stacked.items():
        if name.endswith("running_mean"):
            pooled[name.removesuffix("mean") + "var"] += values.var(0, correction=0)
    return pooled


def _iterate_recent_cases(replay_buffer: ReplayBuffer) -> Iterator[tuple[PreprocessedVolume, Mask]]:
    for index in range(len(replay_buffer))[-MAX_CASE_COUNT:]:
        if replayed_case := replay_buffer.load_case(index):
            case, corrected_mask = replayed_case
            yield case.volume, corrected_mask


def _is_statistic(tensor_name: str) -> bool:
    return tensor_name.rpartition(".")[2] in ("running_mean", "running_var")


def _score_mask(model: SourceModel, mask: Mask, corrected_mask: Mask) -> float | None:
    return compute_mean_score(compute_dice(mask, corrected_mask, model.labels).values())


@torch.no_grad()
def _build_state_dict(model: SourceModel, weights: Weights) -> dict[str, Tensor]:
    """Return the state dict of the original network with `weights`, on the CPU."""
    module = model.read_spec().module.cpu()
    tensors = get_named_tensors(module)
    for name, weight in weights.items():
        if name in tensors:
            tensors[name].copy_(weight)
        elif not weight.to(model.source_weights[name]).equal(model.source_weights[name]):
            raise InputError(
                f"The method has trained {name}, which the model's own layer lacks. Export the method 'odes' instead."
            )
    return dict(module.state_dict())


def _write_model(model: SourceModel, state_dict: Weights, output_directory: Path) -> None:
    with replace_atomically(output_directory.resolve()) as directory:
        if is_nnunet(model.directory):
            write_adapted_nnunet(
                model.directory, state_dict, model.spec.orientation, directory, model.spec.added_outputs
            )
        else:
            # MONAI takes seconds to import.
            from adaptlabel.models.formats.bundle_writer import write_adapted_bundle

            write_adapted_bundle(model.directory, state_dict, directory, model.spec.added_outputs)
