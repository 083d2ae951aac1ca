"""Reading a MONAI bundle, laid out as in the model zoo."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from monai.data.utils import compute_importance_map
from monai.inferers import SimpleInferer, SliceInferer, SlidingWindowInferer
from monai.utils import ensure_tuple_rep

from adaptlabel.data.labels import BACKGROUND, check_labels
from adaptlabel.models.formats.bundle_config import (
    CHECKPOINT_FILE,
    TORCHSCRIPT_FILE,
    BundleConfig,
    get_class_name,
    get_data_format,
    iterate_components,
)
from adaptlabel.models.formats.bundle_outputs import build_extended_network
from adaptlabel.models.formats.bundle_postprocessing import (
    LabelPipeline,
    PostprocessingSteps,
    analyze_label_steps,
    create_label_filter,
)
from adaptlabel.models.formats.checkpoint import load_weights_strictly
from adaptlabel.models.output_head import OutputHead
from adaptlabel.models.probing import NetworkProperties, find_first_convolution, probe_network
from adaptlabel.models.sliding_window import SlidingWindowConfig, WindowBlending
from adaptlabel.models.spec import ModelSpec
from adaptlabel.transforms.monai_preprocessing import BundlePreprocessor
from adaptlabel.transforms.postprocessing import LabelFilter, Postprocessor
from adaptlabel.utils.errors import InputError
from adaptlabel.utils.filesystem import compute_file_digest
from adaptlabel.utils.formatting import format_list

# Classes that feed clicks or class prompts to the network.
PROMPT_CLASS = re.compile(r"Guidance|DeepEdit|Vista|ClickSignal")
PLAIN_EVALUATOR = "SupervisedEvaluator"
LAST_SPATIAL_AXIS = 2


def read_bundle(directory: Path, device: torch.device) -> ModelSpec:
    """Read the bundle in `directory` for `device`, or raise `InputError` if it cannot be served."""
    return ParsedBundle(directory, device).create_spec()


class ParsedBundle:
    """The evaluated parts of the bundle in `directory`, on `device`.

    Attributes:
        config: Its configs.
        module: Its network, with the weights loaded.
        inferer: Its inferer, or None.
        preprocessor: Its preprocessing.
        labels: The mask value of each label.
        head: Converts the network's outputs to class logits.
        label_pipeline: What its postprocessing does after the discretization.

    Raises:
        InputError: If it is unusable, or has settings that affect its mask and cannot be applied.
    """

    def __init__(self, directory: Path, device: torch.device) -> None:
        self.config = BundleConfig(directory, device)
        # Each entry names a setting and its remedy. They are reported together.
        self._unsupported_settings: list[str] = []
        self._check_is_automatic()
        self._check_evaluator()
        self._checkpoint = self._find_checkpoint()
        self.module = self.config.evaluate(self.config.network_id)
        convolution = find_first_convolution(self.module)
        load_weights_strictly(self.module, self._checkpoint)
        self.module.to(device).eval()
        image_format = get_data_format(self.config.metadata, "inputs", "image")
        self._channel_count = int(image_format.get("num_channels", convolution.in_channels))

        self.inferer = self.config.evaluate("inferer")
        self._sliding_window = self._create_sliding_window(len(convolution.kernel_size))
        self._slice_axis = self.inferer.spatial_dim if isinstance(self.inferer, SliceInferer) else LAST_SPATIAL_AXIS
        self._steps = self._parse_postprocessing()
        self.preprocessor = BundlePreprocessor(
            self.config.evaluate("preprocessing"),
            device,
            self._slice_axis,
            takes_2d_images=self._sliding_window.dimensions == 2 and not isinstance(self.inferer, SliceInferer),
            channel_count=self._channel_count,
            interpolation_order=0 if self._steps.inverts_nearest else 1,
        )
        if "preprocessing" not in self.config.entries:
            raise InputError(f"The inference config in {directory} has no entry `preprocessing`.")

        with self.config.code.activate():
            properties = probe_network(self.module, self._channel_count, self._sliding_window.window)
            if properties:
                self._sliding_window = replace(self._sliding_window, size_divisors=properties.size_divisors)
            self.labels, self.head, self.label_pipeline = self._analyze_outputs(properties)
        self._check_is_supported()

    def create_spec(self) -> ModelSpec:
        """Return the bundle in the form that is common to all formats."""
        config = self.config
        default_checkpoint = config.directory / CHECKPOINT_FILE
        files = [*config.code.list_imported_files(), *config.data_files]
        filter_names = [type(step).__name__ for step, _, _ in self.label_pipeline.filter_steps]
        return ModelSpec(
            module=self.module,
            output_count=self._output_count,
            build_network=partial(build_extended_network, config, self._output_count),
            checkpoint=self._checkpoint,
            fingerprint_checkpoint=default_checkpoint if default_checkpoint.is_file() else self._checkpoint,
            labels=self.labels,
            max_label_value=max(self.labels.values()),
            format_1_labels=dict(zip(self.labels, self.head.channel_ids, strict=True)),
            channels=self._channel_count,
            head=self.head,
            sliding_window=self._sliding_window,
            preprocess=self.preprocessor,
            postprocessor=self._create_postprocessor(),
            # Networks for whole 2D slices, such as the bundled ones, keep the speed of bfloat16.
            requires_float32=self._sliding_window.dimensions == 3 or bool(self._sliding_window.window),
            code_scope=config.code.activate,
            settings={
                "entries": config.collect_entries(config.network_id, "preprocessing", "inferer", "postprocessing"),
                "files": sorted(compute_file_digest(path) for path in files),
            },
            description={
                "Format": "MONAI bundle",
                "Checkpoint": self._checkpoint.name,
                "Preprocessing": str(self.preprocessor),
                "Label filters": format_list(filter_names),
            },
        )

    def _check_is_automatic(self) -> None:
        components = iterate_components(self.config.collect_entries("preprocessing", "inferer"))
        class_names = [get_class_name(component) for _, component in components]
        prompt_class_names = [name for name in class_names if PROMPT_CLASS.search(name)]
        if prompt_class_names:
            raise InputError(
                f"The network in {self.config.directory} takes clicks or class prompts beside the image "
                f"({prompt_class_names[0]}), and only networks that take the image alone can be adapted. Use an "
                "automatic model of the same anatomy, or label a few scans with this one and run `adaptlabel train`."
            )

    def _check_evaluator(self) -> None:
        evaluator = self.config.entries.get("evaluator")
        if isinstance(evaluator, dict) and "_target_" in evaluator and get_class_name(evaluator) != PLAIN_EVALUATOR:
            self._unsupported_settings.append(f"The evaluator {get_class_name(evaluator)}. Write {PLAIN_EVALUATOR}.")

    def _check_is_supported(self) -> None:
        steps = [*self._steps.unsupported_steps, *self.label_pipeline.unsupported_steps]
        step_settings = [f"{type(step).__name__} in postprocessing. Remove that step." for step in steps]
        if settings := [*self._unsupported_settings, *step_settings]:
            summary = (
                f"{self.config.directory / self.config.inference_file} has settings that affect the mask and cannot be "
                "applied. To serve the model without them, make these changes in a copy of the bundle:"
            )
            raise InputError("\n- ".join([summary, *settings]))

    def _find_checkpoint(self) -> Path:
        directory = self.config.directory
        named_path = self.config.find_named_checkpoint() or directory / CHECKPOINT_FILE
        # A config may name a path on its author's machine.
        for path in (named_path, directory / "models" / named_path.name):
            if path.is_file():
                return path
        if named_path.name == Path(CHECKPOINT_FILE).name and (directory / TORCHSCRIPT_FILE).is_file():
            return directory / TORCHSCRIPT_FILE
        if (directory / CHECKPOINT_FILE).is_file():
            raise InputError(
                f"The bundle's load_path names {named_path}, which is missing. Download it, or write "
                f"{CHECKPOINT_FILE} as load_path if those are the same network's weights."
            )
        raise InputError(f"The bundle's checkpoint {named_path} is missing. Download the bundle with its weights.")

    def _create_sliding_window(self, dimensions: int) -> SlidingWindowConfig:
        inferer = self.inferer
        config = SlidingWindowConfig(dimensions, LAST_SPATIAL_AXIS)
        is_custom_code = inferer is not None and not type(inferer).__module__.startswith("monai.")
        if is_custom_code or not isinstance(inferer, SimpleInferer | SlidingWindowInferer | None):
            self._unsupported_settings.append(
                f"The inferer {type(inferer).__name__}. Write SimpleInferer, SlidingWindowInferer or SliceInferer."
            )
        if not isinstance(inferer, SlidingWindowInferer):
            return config
        window = tuple(length or -1 for length in ensure_tuple_rep(inferer.roi_size, dimensions))
        if max(window) <= 0:
            return config

        def select_axes(setting: Any) -> tuple[float, ...]:
            values = list(setting) if isinstance(setting, list | tuple) else [setting] * dimensions
            # A SliceInferer takes a value for the slice axis too.
            if len(values) > dimensions:
                del values[inferer.spatial_dim]  # type: ignore[attr-defined]
            return tuple(values)

        blending = WindowBlending(
            overlaps=select_axes(inferer.overlap),
            is_evenly_spaced=False,
            compute_weights=partial(
                compute_importance_map, mode=inferer.mode, sigma_scale=select_axes(inferer.sigma_scale)
            ),
            padding_mode=str(inferer.padding_mode),
            padding_value=inferer.cval,
        )
        return replace(config, window=window, blending=blending)

    def _parse_postprocessing(self) -> PostprocessingSteps:
        try:
            return PostprocessingSteps.parse(self.config.evaluate("postprocessing"))
        except Exception as error:  # The bundle's own code may raise anything.
            cause = error.__cause__ or error
            raise InputError(
                f"The entry postprocessing in {self.config.directory / self.config.inference_file} cannot be evaluated "
                f"({cause!r:.200}). Install what it needs, or remove that step in a copy of the bundle."
            ) from error

    def _analyze_outputs(
        self, properties: NetworkProperties | None
    ) -> tuple[dict[str, int], OutputHead, LabelPipeline]:
        steps = self._steps
        prediction_format = get_data_format(self.config.metadata, "outputs", "pred")
        definitions = prediction_format.get("channel_def") or prediction_format.get("label_def")
        if not definitions:
            raise InputError("metadata.json does not name the outputs. Add `channel_def` to the entry of `pred`.")
        names = {int(channel): name for channel, name in definitions.items()}
        has_background = names.get(0, BACKGROUND).lower() == BACKGROUND

        final_activation = properties.final_activation if properties else None
        activation = final_activation or steps.activation
        is_sigmoid = activation == "sigmoid" or (activation is None and steps.threshold is not None)
        if steps.takes_argmax and has_background and properties and properties.output_count == len(names | {0: ""}):
            is_sigmoid = False
        thresholds_softmax = activation == "softmax" and steps.threshold is not None and not steps.takes_argmax
        # A threshold of one half on two softmax outputs is their argmax.
        if thresholds_softmax and (steps.threshold != 0.5 or len(names) > 2):
            self._unsupported_settings.append(f"threshold={steps.threshold} on softmax outputs. Write argmax=true.")

        # Entry 0 is the background, unless the outputs are sigmoids and it has another name.
        offset = int(not has_background and (is_sigmoid or len(names) == 1))
        labels = {names[channel]: channel + offset for channel in sorted(names) if channel + offset}
        if len(labels) < sum(1 for channel in names if channel + offset):
            raise InputError("Two outputs in metadata.json have the same name.")
        check_labels(labels)

        head = OutputHead(tuple(labels.values()), final_activation=final_activation)
        if is_sigmoid:
            logit_threshold = steps.compute_logit_threshold(has_final_activation=final_activation is not None)
            head = replace(head, sigmoid_priority=tuple(range(len(labels))), logit_threshold=logit_threshold)
        self._output_count = output_count = properties.output_count if properties else len(labels) + 1 - offset
        pipeline = analyze_label_steps(
            steps, head.find_label_channels(output_count), output_count, is_sigmoid=is_sigmoid
        )
        if self.preprocessor.is_slice_wise:
            # They would take each slice alone.
            pipeline.unsupported_steps += [step for step, _, _ in pipeline.filter_steps]
            pipeline.filter_steps = []
        if pipeline.assigns_values:
            labels = dict(zip(labels, pipeline.values, strict=True))
        return labels, replace(head, sigmoid_priority=pipeline.sigmoid_priority), pipeline

    def _create_postprocessor(self) -> Postprocessor:
        network_grid_filters: list[LabelFilter] = []
        scan_grid_filters: list[LabelFilter] = []
        for step, step_values, precedes_inversion in self.label_pipeline.filter_steps:
            slice_axis = self._slice_axis if precedes_inversion else 0
            label_filter = create_label_filter(
                step, self._steps.key, list(self.labels.values()), step_values, slice_axis, self.config.code.activate
            )
            (network_grid_filters if precedes_inversion else scan_grid_filters).append(label_filter)
        return Postprocessor(
            sigmoid_priority=self.head.sigmoid_priority,
            logit_threshold=self.head.logit_threshold,
            interpolates_probabilities=self._steps.inverts_probabilities or self.head.final_activation is not None,
            discretizes_first=self._steps.inverts_labels,
            network_grid_filters=tuple(network_grid_filters),
            scan_grid_filters=tuple(scan_grid_filters),
        )
