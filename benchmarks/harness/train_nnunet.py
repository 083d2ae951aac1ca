"""Plans and trains a small model with nnU-Net itself, and prints its results directory last.

usage: train_nnunet.py PROJECT_DIRECTORY CONFIGURATION STEP_COUNT TRAINER IMAGE...
"""

import json
import os
import random
import shutil
import sys
from pathlib import Path
from typing import Any

DATASET_NAME = "Dataset001_Organs"
LABELS = {"background": 0, "liver": 1, "right kidney": 2, "left kidney": 3, "spleen": 4}
EPOCH_COUNT = 10


def shrink_configuration(configuration: dict[str, Any]) -> None:
    """Reduce the planned `configuration` in place to what trains on one core."""
    dimensions = len(configuration["patch_size"])
    strides = [[1, 1, 1], [1, 2, 2], [1, 2, 2], [2, 2, 2], [2, 2, 2]]
    kernel_sizes = [[1, 3, 3]] * 2 + [[3, 3, 3]] * 3
    configuration.update(
        spacing=[9.0, 2.6, 2.6][-dimensions:],
        patch_size=[16, 96, 128][-dimensions:],
        batch_size=2 if dimensions == 3 else 8,
    )
    configuration["architecture"]["arch_kwargs"].update(
        n_stages=5,
        features_per_stage=[8, 16, 32, 48, 64],
        kernel_sizes=[kernel_size[-dimensions:] for kernel_size in kernel_sizes],
        strides=[stride[-dimensions:] for stride in strides],
        n_conv_per_stage=[1, 2, 2, 2, 2],
        n_conv_per_stage_decoder=[1] * 4,
    )


def write_raw_dataset(directory: Path, image_paths: list[Path]) -> None:
    """Copy `image_paths` and their labels in `labels/final` to `directory`, in nnU-Net's layout."""
    for name in ("imagesTr", "labelsTr"):
        (directory / name).mkdir(parents=True, exist_ok=True)
    for index, image_path in enumerate(image_paths):
        shutil.copy(image_path, directory / f"imagesTr/case{index}_0000.nii.gz")
        shutil.copy(image_path.parent / "labels/final" / image_path.name, directory / f"labelsTr/case{index}.nii.gz")
    dataset = {
        "channel_names": {"0": "MR"},
        "labels": LABELS,
        "numTraining": len(image_paths),
        "file_ending": ".nii.gz",
    }
    (directory / "dataset.json").write_text(json.dumps(dataset))


def main() -> None:
    """Train as the command line says."""
    project, configuration_name, step_count, trainer_name, *images = sys.argv[1:]
    project_directory = Path(project)
    # nnU-Net reads these when it is imported.
    os.environ.update({f"nnUNet_{name}": str(project_directory / name) for name in ("raw", "preprocessed", "results")})
    os.environ.update(nnUNet_n_proc_DA="1", nnUNet_compile="f", nnUNet_def_n_proc="1")
    import numpy as np
    import torch
    from nnunetv2.experiment_planning import plan_and_preprocess_api as planning
    from nnunetv2.run.run_training import get_trainer_from_args

    write_raw_dataset(project_directory / "raw" / DATASET_NAME, [Path(image) for image in images])
    planning.extract_fingerprints([1], num_processes=1)
    planning.plan_experiments([1])
    plans_path = project_directory / "preprocessed" / DATASET_NAME / "nnUNetPlans.json"
    plans = json.loads(plans_path.read_text())
    shrink_configuration(plans["configurations"][configuration_name])
    plans_path.write_text(json.dumps(plans))
    planning.preprocess([1], configurations=[configuration_name], num_processes=[1])

    # Training needs no worker process, though planning does.
    os.environ.update(nnUNet_n_proc_DA="0")
    # Its patch sampling and augmentation draw from all three global generators.
    torch.manual_seed(0)
    np.random.seed(0)
    random.seed(0)
    trainer = get_trainer_from_args(DATASET_NAME, configuration_name, "all", trainer_name, device=torch.device("cpu"))
    trainer.num_epochs = EPOCH_COUNT
    trainer.num_iterations_per_epoch = int(step_count) // EPOCH_COUNT
    trainer.num_val_iterations_per_epoch = 1
    trainer.initialize()
    # Its SGD is tuned for 250,000 steps.
    trainer.optimizer = trainer.lr_scheduler.optimizer = torch.optim.Adam(trainer.network.parameters())
    trainer.plot_network_architecture = trainer.logger.plot_progress_png = lambda *arguments: None
    trainer.run_training()
    print(trainer.output_folder_base)


if __name__ == "__main__":
    main()
