"""How well `source` agrees with the MONAI model zoo's own pipelines.

usage: supported_models.py MODEL_ZOO_CHECKOUT [BUNDLE...]

The zoo's repository has no weights, so each network gets random ones, and a smooth random scan. That is a harder test
than a trained network, since nearly every voxel is close to a class border. Windows are reduced where the network
allows it, so that several of them fit a small scan. Nothing else in a bundle is changed.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import yaml
from monai.networks.nets import TopologySearch
from scipy import ndimage

from adaptlabel.data.scan import Scan
from adaptlabel.models.formats.bundle_config import CHECKPOINT_FILE, INFERENCE_FILES, BundleConfig
from adaptlabel.models.source_model import SourceModel
from adaptlabel.ops.device import DeviceConfig
from adaptlabel.utils.errors import InputError
from adaptlabel.workflows.inspect_model import compare_with_own_pipeline
from harness.tables import print_table

# For each bundle: the window's side, or None to keep it, and the scan's in-plane spacing in millimeters.
BUNDLES = {
    "brats_mri_segmentation": (32, 1.0),
    "multi_organ_segmentation": (32, 0.83),
    "pancreas_ct_dints_segmentation": (32, 0.83),
    "pediatric_abdominal_ct_segmentation": (64, 1.17),
    "prostate_mri_anatomy": (32, 0.47),
    "renalStructures_CECT_segmentation": (32, 0.71),
    "renalStructures_UNEST_segmentation": (None, 0.83),
    "segmentation_template": (None, 1.0),
    "spleen_ct_segmentation": (32, 1.37),
    "spleen_deepedit_annotation": (None, 1.0),
    "swin_unetr_btcv_segmentation": (64, 1.37),
    "ventricular_short_axis_3label": (32, 1.37),
    "vista3d": (None, 1.0),
    "wholeBody_ct_segmentation": (32, 1.37),
    "wholeBrainSeg_Large_UNEST_segmentation": (None, 1.0),
}
PROMPTED_BUNDLES = ("spleen_deepedit_annotation", "vista3d")
SCAN_SHAPE = (48, 40, 16)
SLICE_THICKNESS_RATIO = 1.9


def prepare_bundle(source_directory: Path, directory: Path, window_size: int | None) -> None:
    """Copy the bundle in `source_directory` to `directory`, with random weights and windows of `window_size`."""
    shutil.copytree(source_directory, directory)
    (directory / "models").mkdir(exist_ok=True)
    config_path = next(directory / name for name in INFERENCE_FILES if (directory / name).is_file())
    is_json = config_path.suffix == ".json"
    entries = (json.loads if is_json else yaml.safe_load)(config_path.read_text())
    if window_size:
        entries["inferer"]["roi_size"] = [window_size] * len(entries["inferer"]["roi_size"])
        config_path.write_text(json.dumps(entries) if is_json else yaml.safe_dump(entries))
    torch.manual_seed(0)
    if "arch_ckpt" in entries:
        search = TopologySearch(channel_mul=0.125, num_blocks=12, num_depths=4, use_downsample=True, device="cpu")
        names = ("node_a", "arch_code_a", "arch_code_c", "arch_code_a_max")
        torch.save(dict(zip(names, search.decode(), strict=True)), directory / "models/search_code_18590.pt")
    if directory.name in PROMPTED_BUNDLES:
        return
    config = BundleConfig(directory, torch.device("cpu"))
    weights = config.evaluate(config.network_id).state_dict()
    # A random bias would let one class win everywhere.
    weights |= {name: torch.zeros_like(tensor) for name, tensor in weights.items() if name.endswith(".bias")}
    torch.save(weights, config.find_named_checkpoint() or directory / CHECKPOINT_FILE)


def create_scan(channel_count: int, spacing: float) -> Scan:
    """Return smooth noise in the range of CT, in LPS order, with `channel_count` channels and in-plane `spacing`."""
    noise = np.random.default_rng(0).normal(size=(channel_count, *SCAN_SHAPE))
    smooth = ndimage.gaussian_filter(noise, (0, 3, 3, 1.5))
    voxels, *extra_channels = (50 + 150 * smooth / smooth.std()).astype(np.float32)
    affine = np.diag([-spacing, -spacing, SLICE_THICKNESS_RATIO * spacing, 1])
    return Scan(voxels, affine, extra_channels=tuple(extra_channels))


def measure_agreement(zoo_directory: Path, name: str) -> list[object]:
    """Return the table row of the bundle `name` in the checkout `zoo_directory`."""
    window_size, spacing = BUNDLES[name]
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory, name)
        prepare_bundle(zoo_directory / "models" / name, directory, window_size)
        try:
            model = SourceModel(directory, DeviceConfig.from_name(precision="float32"))
        except InputError as error:
            return [name, f"refused: {error}", ""]
        scan = create_scan(model.channels, spacing)
        mask = model.segment(model.preprocess(scan))
        comparison = compare_with_own_pipeline(model, scan, mask)
    agreement = comparison.failure or f"{comparison.agreement or 0:.2f}% of {comparison.foreground_count:,}"
    return [name, agreement, len(np.unique(mask))]


def main() -> None:
    """Print the table for the bundles that the command line names, or for all."""
    zoo_directory, *names = sys.argv[1:]
    rows = (measure_agreement(Path(zoo_directory), name) for name in names or BUNDLES)
    header = ["Bundle", "Foreground voxels that agree", "Values in the mask"]
    print_table("Does `source` give each bundle's own mask?", header, rows)


if __name__ == "__main__":
    main()
