"""Tiny nnU-Net results with random weights, and nnU-Net's predictor as their reference."""

import json

import torch
from dynamic_network_architectures.architectures.unet import PlainConvUNet, ResidualEncoderUNet
from torch import nn

DEFAULT_RESAMPLING = {"is_seg": False, "order": 3, "order_z": 0, "force_separate_z": None}
TOTALSEGMENTATOR_PATH = (
    "Dataset297_TotalSegmentator_total_3mm_1559subj/nnUNetTrainer_4000epochs_NoMirroring__nnUNetPlans__3d_fullres"
)
FEATURE_COUNTS = [4, 8]


def create_nnunet(
    directory,
    *,
    dimensions=3,
    folds=("0",),
    trainer="nnUNetTrainer",
    older_class=None,
    dataset=None,
    output_count=3,
    plans=None,
    **configuration_entries,
):
    """Write results to `directory`. With `older_class`, the plans have the format from before nnU-Net 2.3."""
    name = "3d_fullres" if dimensions == 3 else "2d"
    kernel_sizes = [[3] * dimensions] * 2
    strides = [[1] * dimensions, [2] * dimensions]
    configuration = {
        "data_identifier": f"nnUNetPlans_{name}",
        "preprocessor_name": "DefaultPreprocessor",
        "patch_size": [8, 16, 16][-dimensions:],
        "spacing": [3.1, 1.2, 1.2][-dimensions:],
        "normalization_schemes": ["ZScoreNormalization"],
        "use_mask_for_norm": [False],
        "resampling_fn_data": "resample_data_or_seg_to_shape",
        "resampling_fn_data_kwargs": DEFAULT_RESAMPLING,
        "resampling_fn_seg": "resample_data_or_seg_to_shape",
        "resampling_fn_seg_kwargs": DEFAULT_RESAMPLING | {"is_seg": True, "order": 1},
        "resampling_fn_probabilities": "resample_data_or_seg_to_shape",
        "resampling_fn_probabilities_kwargs": DEFAULT_RESAMPLING | {"order": 1},
    }
    if older_class:
        configuration |= _describe_older_architecture(older_class, kernel_sizes, strides)
    else:
        configuration["architecture"] = _describe_architecture(dimensions, kernel_sizes, strides)
    intensities = {"mean": 20.0, "std": 90.0, "percentile_00_5": -200.0, "percentile_99_5": 250.0}
    all_plans = {
        "dataset_name": "Dataset001_Noise",
        "plans_name": "nnUNetPlans",
        "image_reader_writer": "SimpleITKIO",
        "label_manager": "LabelManager",
        "transpose_forward": [0, 1, 2],
        "transpose_backward": [0, 1, 2],
        "foreground_intensity_properties_per_channel": {"0": intensities},
        "configurations": {name: configuration | configuration_entries},
    }
    labels = {"background": 0, "first": 1, "second": 2}
    default_dataset = {"channel_names": {"0": "MR"}, "labels": labels, "file_ending": ".nii.gz"}
    directory.mkdir(parents=True)
    (directory / "plans.json").write_text(json.dumps(all_plans | (plans or {})))
    (directory / "dataset.json").write_text(json.dumps(default_dataset | (dataset or {})))

    network_class = ResidualEncoderUNet if older_class == "ResidualEncoderUNet" else PlainConvUNet
    norm_class = getattr(nn, f"{'BatchNorm' if trainer == 'nnUNetTrainerBN' else 'InstanceNorm'}{dimensions}d")
    layers = {"conv_bias": True, "norm_op": norm_class, "norm_op_kwargs": {"affine": True}, "nonlin": nn.LeakyReLU}
    convolution_class = getattr(nn, f"Conv{dimensions}d")
    for seed, fold in enumerate(folds):
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            network = network_class(
                1, 2, FEATURE_COUNTS, convolution_class, kernel_sizes, strides, 1, output_count, 1, **layers
            )
        weights = network.state_dict()
        # A random bias would let one class win everywhere.
        weights |= {name: torch.zeros_like(tensor) for name, tensor in weights.items() if name.endswith(".bias")}
        checkpoint = {
            "network_weights": weights,
            "trainer_name": trainer,
            "init_args": {"configuration": name},
            "inference_allowed_mirroring_axes": (0, 1),
        }
        (directory / f"fold_{fold}").mkdir()
        torch.save(checkpoint, directory / f"fold_{fold}/checkpoint_final.pth")
    return directory


def run_nnunet_predictor(directory, scan_path, folds=None):
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    predictor = nnUNetPredictor(device=torch.device("cpu"), allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(str(directory), folds)
    voxels, properties = predictor.plans_manager.image_reader_writer_class().read_images([str(scan_path)])
    return predictor.predict_single_npy_array(voxels, properties).T


def _describe_architecture(dimensions, kernel_sizes, strides):
    arguments = {
        "n_stages": 2,
        "features_per_stage": FEATURE_COUNTS,
        "conv_op": f"torch.nn.modules.conv.Conv{dimensions}d",
        "kernel_sizes": kernel_sizes,
        "strides": strides,
        "n_conv_per_stage": [1, 1],
        "n_conv_per_stage_decoder": [1],
        "conv_bias": True,
        "norm_op": f"torch.nn.modules.instancenorm.InstanceNorm{dimensions}d",
        "norm_op_kwargs": {"eps": 1e-5, "affine": True},
        "dropout_op": None,
        "nonlin": "torch.nn.LeakyReLU",
        "nonlin_kwargs": {"inplace": True},
    }
    return {
        "network_class_name": "dynamic_network_architectures.architectures.unet.PlainConvUNet",
        "arch_kwargs": arguments,
        "_kw_requires_import": ["conv_op", "norm_op", "dropout_op", "nonlin"],
    }


def _describe_older_architecture(class_name, kernel_sizes, strides):
    return {
        "UNet_class_name": class_name,
        "UNet_base_num_features": FEATURE_COUNTS[0],
        "unet_max_num_features": 320,
        "n_conv_per_stage_encoder": [1, 1],
        "n_conv_per_stage_decoder": [1],
        "num_pool_per_axis": [1] * len(strides[0]),
        "pool_op_kernel_sizes": strides,
        "conv_kernel_sizes": kernel_sizes,
    }
