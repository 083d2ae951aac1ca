"""A source model, loaded from its directory."""

import copy
import hashlib
import json
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor, nn

from adaptlabel.data.labels import check_labels
from adaptlabel.data.scan import Mask, Scan
from adaptlabel.models.added_classes import add_classes
from adaptlabel.models.folding import fold_batch_norms
from adaptlabel.models.formats.checkpoint import load_weights_strictly
from adaptlabel.models.formats.nnunet_reader import read_nnunet
from adaptlabel.models.formats.nnunet_results import is_nnunet
from adaptlabel.models.network import NetworkRunner, Weights, get_main_output, get_named_tensors
from adaptlabel.models.normalization import replace_norms
from adaptlabel.models.spec import ModelSpec
from adaptlabel.ops.device import DeviceConfig
from adaptlabel.transforms.volume import PreprocessedVolume
from adaptlabel.utils.errors import InputError, NotFoundError, get_choice
from adaptlabel.utils.filesystem import compute_file_digest
from adaptlabel.utils.formatting import format_list
from adaptlabel.utils.resources import BUNDLED_MODELS_DIRECTORY
from adaptlabel.utils.runtime import lower_mmap_threshold

# A 3D network of this size has activations of hundreds of megabytes each.
MANY_WEIGHTS_COUNT = 10_000_000
# From here on, the outputs of a window of 128³ take over 256 MB.
MANY_CLASSES_COUNT = 32
# What evaluating a faulty config raises.
CONFIG_ERRORS = (ValueError, LookupError, RuntimeError, ImportError, TypeError, AttributeError, OverflowError)


class SourceModel:
    """The unadapted model. It is never modified: all training is done on copies from `create_network`.

    Args:
        name_or_path: The name of a bundled model, or the directory of a MONAI bundle or of nnU-Net results.
        device: Where it runs. The default is the first GPU, if there is one.
        classes: The names of the classes to segment. The default is all. The others count as background.
        added_classes: The names of further classes, which the model lacks and a method is to learn. A class that
            `classes` leaves out may be among them, and is then learned from scratch.

    Attributes:
        labels: The mask value of each of these classes, in the order of the logits.
        values: The mask value of each class index, starting with the background's 0.
        ignored_labels: The mask value of each class that `classes` leaves out.
        selected_classes: `classes` in the model's order, or None if it leaves out no class.
        added_classes: As given, without repetitions.
        channels: The number of input channels.
        source_weights: The network's parameters and statistics. They must not be modified.
        fingerprint: The SHA-256 of the checkpoint file. State directories store it.
        configuration_fingerprint: A SHA-256 of the weights and of all configuration that affects a mask, including
            `classes` and `added_classes`. It depends neither on the directory's location nor on the formatting of its
            JSON or YAML.

    Raises:
        NotFoundError: If `name_or_path` or a name in `classes` is unknown.
        InputError: If the directory holds no usable model, or one of `added_classes` cannot be added.
    """

    def __init__(
        self,
        name_or_path: str | Path,
        device: DeviceConfig | None = None,
        *,
        classes: Sequence[str] | None = None,
        added_classes: Sequence[str] = (),
    ) -> None:
        self.directory = find_model(str(name_or_path))
        self.name = self.directory.name
        self.device = device or DeviceConfig.from_name()
        source_spec = self._read_source_spec()
        _check_class_names(source_spec.labels, classes, added_classes)
        self.added_classes = tuple(dict.fromkeys(added_classes))
        self.spec = self._add_classes(source_spec)
        if self.spec.head.final_activation:
            # In bfloat16, probabilities round to 0 and 1, and their logits could not be recovered.
            self.device = replace(self.device, bfloat16=False)
        weight_count = sum(parameter.numel() for parameter in self.spec.module.parameters())
        is_large_3d = self.spec.sliding_window.dimensions == 3 and weight_count >= MANY_WEIGHTS_COUNT
        if is_large_3d or len(self.spec.labels) >= MANY_CLASSES_COUNT:
            lower_mmap_threshold()
        self.channels = self.spec.channels
        self._select_classes(classes)
        self._prepare_module(self.spec.module)
        self.source_weights: Weights = {
            name: tensor.detach() for name, tensor in get_named_tensors(self.spec.module).items()
        }
        self.fingerprint = compute_file_digest(self.spec.fingerprint_checkpoint)
        self.configuration_fingerprint = self._compute_configuration_fingerprint()

    def read_spec(self) -> ModelSpec:
        """Read the directory again. The result has the original network, with its normalization layers in place."""
        return self._add_classes(self._read_source_spec())

    def preprocess(self, scan: Scan) -> PreprocessedVolume:
        """Convert `scan` to the network's input, or raise `InputError` if the model cannot take it."""
        if len(scan.channels) != self.channels:
            raise InputError(f"The model takes {self.channels} channels, and the scan has {len(scan.channels)}.")
        with self.spec.code_scope():
            volume = self.spec.preprocess(scan)
        return replace(volume, values=self.values, postprocessor=self._postprocessor)

    def create_network(self, weights: Weights | None = None) -> NetworkRunner:
        """Return a private copy of the network, in which `weights` replace the source's tensors of the same name."""
        network = self._create_runner(copy.deepcopy(self.spec.module), self.device)
        network.load_weights(weights or {})
        return network

    def predict(self, slices: Tensor, *, mirrored: bool = True) -> Tensor:
        """Return the logits of the unadapted model as its own tool runs it, with all folds.

        Args:
            slices: Shape (D, I, H, W).
            mirrored: Whether to average over flips, if that tool does.

        Returns:
            Shape (D, C, H, W).
        """
        return self._unadapted_network.predict(slices, mirrored=mirrored)

    def segment(self, volume: PreprocessedVolume, *, mirrored: bool = True) -> Mask:
        """Return the mask of `predict(volume.slices, mirrored=mirrored)` without holding the whole volume's logits."""
        return volume.compute_mask(self.iterate_logits(volume.slices, mirrored=mirrored))

    def iterate_logits(self, slices: Tensor, *, mirrored: bool = True) -> Iterator[Tensor]:
        """Yield the result of `predict(slices, mirrored=mirrored)` in consecutive slabs."""
        return self._unadapted_network.iterate_logits(slices, mirrored=mirrored)

    @cached_property
    def _unadapted_network(self) -> NetworkRunner:
        device = replace(self.device, bfloat16=False) if self.spec.requires_float32 else self.device
        if not self.spec.fold_checkpoints:
            return self._create_runner(fold_batch_norms(self.spec.module), device)
        source_spec = self._read_source_spec()
        folds = []
        for checkpoint in self.spec.fold_checkpoints:
            module = copy.deepcopy(source_spec.module)
            load_weights_strictly(module, checkpoint)
            module = self._add_classes(replace(source_spec, module=module)).module
            self._prepare_module(module)
            folds.append(module)
        return self._create_runner(_FoldEnsemble(folds), device)

    def _create_runner(self, module: nn.Module, device: DeviceConfig) -> NetworkRunner:
        return NetworkRunner(module, device, self.spec.sliding_window, self._head, self.spec.code_scope)

    def _read_source_spec(self) -> ModelSpec:
        with self._evaluate_configs():
            if is_nnunet(self.directory):
                spec = read_nnunet(self.directory, self.device.torch_device)
            else:
                # MONAI takes seconds to import.
                from adaptlabel.models.formats.bundle_reader import read_bundle

                spec = read_bundle(self.directory, self.device.torch_device)
        check_labels(spec.labels)
        return spec

    def _add_classes(self, source_spec: ModelSpec) -> ModelSpec:
        with self._evaluate_configs():
            return add_classes(source_spec, self.added_classes) if self.added_classes else source_spec

    @contextmanager
    def _evaluate_configs(self) -> Iterator[None]:
        try:
            # Building a network draws initial weights from the global generator, which belongs to the host process.
            with torch.random.fork_rng(devices=[]):
                yield
        except CONFIG_ERRORS as error:
            cause = f" ({error.__cause__})" if error.__cause__ else ""
            raise InputError(f"The configs in {self.directory} are not usable: {error!r:.300}{cause}") from error

    def _select_classes(self, classes: Sequence[str] | None) -> None:
        all_labels = self.spec.labels
        selected_names = [name for name in all_labels if classes is None or name in classes]
        served_names = {*selected_names, *self.added_classes}
        self.labels = {name: value for name, value in all_labels.items() if name in served_names}
        self.values = (0, *self.labels.values())
        self.ignored_labels = {name: value for name, value in all_labels.items() if name not in self.labels}
        appended_names = {output.name for output in self.spec.added_outputs}
        has_all_classes = all_labels.keys() <= {*selected_names, *appended_names}
        self.selected_classes = None if has_all_classes else tuple(selected_names)
        self._head = self.spec.head
        self._postprocessor = self.spec.postprocessor
        if self.ignored_labels:
            indices = tuple(index for index, name in enumerate(all_labels, start=1) if name in self.labels)
            self._head = replace(self._head, selected_indices=indices)
            # The separate sigmoid outputs cannot be recovered from a selection of the class logits.
            self._postprocessor = replace(self._postprocessor, sigmoid_priority=())

    def _prepare_module(self, module: nn.Module) -> None:
        replace_norms(module)
        module.eval().requires_grad_(False).to(self.device.torch_device)
        config = self.spec.sliding_window
        # `Module.to` would also convert tensors that are no convolution kernels, and fail on their rank.
        for parameter in module.parameters():
            if parameter.ndim == config.dimensions + 2:
                parameter.data = parameter.data.to(memory_format=config.memory_format)

    def _compute_configuration_fingerprint(self) -> str:
        spec = self.spec
        checkpoints = [spec.checkpoint, *spec.fold_checkpoints]
        digests = {spec.fingerprint_checkpoint: self.fingerprint}
        digests |= {path: compute_file_digest(path) for path in set(checkpoints) - set(digests)}
        identity: dict[str, object] = {
            "weights": [digests[path] for path in checkpoints],
            "labels": list(self.labels.items()),
            "channels": spec.channels,
            "head": asdict(self._head),
            "settings": spec.settings,
        }
        if self.added_classes:
            identity["added_classes"] = self.added_classes
        # A formatter may write 2.0 as 2, and YAML has keys that are not strings.
        normalized = json.loads(json.dumps(identity, default=str), parse_int=float)
        return hashlib.sha256(json.dumps(normalized, sort_keys=True).encode()).hexdigest()


class _FoldEnsemble(nn.ModuleList):
    """The mean output of several networks."""

    def forward(self, images: Tensor) -> Tensor:
        total = get_main_output(self[0](images))
        for module in list(self)[1:]:
            total += get_main_output(module(images))
        return total.div_(len(self))


def _check_class_names(
    source_names: Collection[str], classes: Sequence[str] | None, added_classes: Sequence[str]
) -> None:
    if classes is not None and (isinstance(classes, str) or not classes):
        raise InputError(f"classes must be a list of at least one class name, not {classes!r}.")
    if isinstance(added_classes, str):
        raise InputError(f"added_classes must be a list of class names, not {added_classes!r}.")
    for name in added_classes:
        if not isinstance(name, str) or name != name.strip() or "," in name:
            raise InputError(f"An added class needs a name without commas or outer spaces, got {name!r:.80}.")
        if name in source_names and (classes is None or name in classes):
            raise InputError(f"The model already has the class {name!r}, so it cannot be added.")
    for name in classes or ():
        get_choice("class", name, dict.fromkeys([*source_names, *added_classes]))


def find_model(name_or_path: str) -> Path:
    """Return the absolute directory of the bundled model or the path `name_or_path`.

    Raises:
        NotFoundError: If there is neither.
        InputError: If it is a file.
    """
    bundled_models = {path.name: path for path in sorted(BUNDLED_MODELS_DIRECTORY.iterdir()) if path.is_dir()}
    directory = bundled_models.get(name_or_path, Path(name_or_path).expanduser())
    if directory.is_file():
        raise InputError(f"{directory} is a file. Wrap a plain checkpoint with `adaptlabel model add`.")
    if not directory.is_dir():
        raise NotFoundError(
            f"Unknown model {name_or_path!r}. Give a model's directory, or one of: {format_list(bundled_models)}."
        )
    return directory.resolve()
