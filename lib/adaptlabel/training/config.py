"""The hyperparameters of source training, and the bundle config that they describe."""

from typing import Literal

from pydantic import Field

from adaptlabel.models.formats.bundle_writer import SIZE_DIVISOR, SLICE_INFERER, Config, build_inference_config
from adaptlabel.utils.config import BaseConfig


class TrainingConfig(BaseConfig):
    """Hyperparameters of training on fully labeled slices."""

    network: Literal["unet", "deeplabv3"] = Field(default="unet", description="The architecture.")
    spacing: float | None = Field(
        default=None, gt=0, description="Pixel size in millimeters. By default it is chosen from the cases."
    )
    field_of_view: int | None = Field(
        default=None,
        alias="field",
        ge=SIZE_DIVISOR,
        multiple_of=SIZE_DIVISOR,
        description="Side in pixels of the central square that the network sees. By default it sees the body.",
    )
    crop_size: int | None = Field(
        default=None,
        alias="crop",
        ge=2 * SIZE_DIVISOR,
        multiple_of=SIZE_DIVISOR,
        description="Side in pixels of the training crops. By default whole slices are used.",
    )
    noise_std: float = Field(
        default=0, alias="noise", ge=0, description="Standard deviation of Gaussian noise on the z-scored slices."
    )
    randomizes_contrast: bool = Field(
        default=False, alias="robust", description="Whether random intensity curves imitate other sequences."
    )
    step_count: int = Field(default=5000, alias="steps", ge=1, description="Optimizer steps.")
    batch_size: int = Field(default=8, alias="batch", ge=2, description="Slices in each step.")
    learning_rate: float = Field(default=0.004, alias="rate", gt=0, description="Peak learning rate of AdamW.")
    seed: int = Field(default=0, ge=0, description="Seed of the initial weights and of all random draws.")


def build_bundle_config(config: TrainingConfig, *, class_count: int, orientation_step: Config) -> Config:
    """Return the inference config of a model that is trained with `config`.

    Args:
        config: Hyperparameters, with `spacing` set.
        class_count: The number of outputs, including the background.
        orientation_step: The transform that puts a scan's slice axis last.
    """
    preprocessing = [orientation_step, *_build_preprocessing(config)]
    return build_inference_config(_build_network_entries(config, class_count), preprocessing, SLICE_INFERER)


def _build_network_entries(config: TrainingConfig, class_count: int) -> Config:
    if config.network == "deeplabv3":
        return {"network_def": {"_target_": "adaptlabel.models.deeplab.DeepLabV3", "classes": class_count}}
    # No layer works at full resolution, where a CPU spends most of its time for the least gain.
    return {
        "trunk": {
            "_target_": "DynUNet",
            "spatial_dims": 2,
            "in_channels": 1,
            "out_channels": class_count,
            "kernel_size": [3] * 5,
            "strides": [2] * 5,
            "upsample_kernel_size": [2] * 4,
            "filters": [16, 32, 64, 96, 128],
            "norm_name": "batch",
        },
        "network_def": "$torch.nn.Sequential(@trunk, torch.nn.Upsample(scale_factor=2, mode='bilinear'))",
    }


def _build_preprocessing(config: TrainingConfig) -> list[Config]:
    resample = {"_target_": "Spacingd", "pixdim": [config.spacing, config.spacing, -1], "dtype": "float32"}
    normalize = {"_target_": "NormalizeIntensityd"}
    if config.field_of_view:
        size = [config.field_of_view, config.field_of_view, -1]
        return [resample, {"_target_": "ResizeWithPadOrCropd", "spatial_size": size}, normalize]
    # After a first z-score, the foreground is what is brighter than the mean: the body.
    crop_to_body = {
        "_target_": "CropForegroundd",
        "allow_smaller": True,
        "source_key": "image",
        "margin": [2, 2, 0],
        "k_divisible": [SIZE_DIVISOR, SIZE_DIVISOR, 1],
        "mode": "edge",
    }
    return [resample, normalize, crop_to_body, normalize]
