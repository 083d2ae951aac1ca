"""The baseline: a bundle served and trained by MONAI Label's stock tasks, as its sample apps do."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Engine, Events
from monai import transforms
from monai.bundle import ConfigParser
from monai.inferers import SliceInferer
from monai.losses import DiceCELoss
from monailabel.interfaces.app import MONAILabelApp
from monailabel.tasks.infer.basic_infer import BasicInferTask
from monailabel.tasks.train.basic_train import BasicTrainTask

EVALUATION_INTERVAL_EPOCHS = 10


def read_bundle_config(bundle: str) -> ConfigParser:
    parser = ConfigParser()
    parser.read_config(f"{bundle}/configs/inference.json")
    return parser


class StockInferTask(BasicInferTask):
    def __init__(self, bundle: str) -> None:
        self.parser = read_bundle_config(bundle)
        self.preprocessing = self.parser.get_parsed_content("preprocessing")
        super().__init__(
            f"{bundle}/models/model.pt", self.parser.get_parsed_content("network_def"), "segmentation", [], 3, ""
        )

    def pre_transforms(self, data: Any = None) -> list:
        return list(self.preprocessing.transforms)

    def inferer(self, data: Any = None) -> Any:
        return self.parser.get_parsed_content("inferer")

    def post_transforms(self, data: Any = None) -> list:
        return [
            transforms.Activationsd("pred", softmax=True),
            transforms.Invertd("pred", self.preprocessing, "image", nearest_interp=False),
            transforms.AsDiscreted("pred", argmax=True),
            transforms.SqueezeDimd("pred", 0),
        ]


class StockTrainTask(BasicTrainTask):
    """Fine-tunes the bundle on random slices of each labeled case, until `should_stop` returns true."""

    def __init__(self, bundle: str, output_directory: Path, should_stop: Callable[[torch.nn.Module], bool]) -> None:
        self.parser = read_bundle_config(bundle)
        self.should_stop = should_stop
        self.module = self.parser.get_parsed_content("network_def")
        super().__init__(
            str(output_directory), load_path=f"{bundle}/models/model.pt", amp=False, tracking="", val_interval=10**6
        )

    def network(self, context: Any) -> Any:
        return self.module

    def optimizer(self, context: Any) -> Any:
        return torch.optim.Adam(context.network.parameters(), 1e-3)

    def loss_function(self, context: Any) -> Any:
        return DiceCELoss(to_onehot_y=True, softmax=True)

    def lr_scheduler_handler(self, context: Any) -> None:
        return None

    def train_handlers(self, context: Any) -> list:
        """The stock ones log, which would need TensorBoard."""
        return [self]

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.EPOCH_COMPLETED(every=EVALUATION_INTERVAL_EPOCHS), self._stop_if_done)

    def _stop_if_done(self, engine: Engine) -> None:
        if self.should_stop(self.module):
            engine.terminate()

    def val_handlers(self, context: Any) -> list:
        return []

    def train_pre_transforms(self, context: Any) -> list:
        keys = ["image", "label"]
        return [
            transforms.LoadImaged(keys, ensure_channel_first=True),
            transforms.Spacingd(keys, (2, 2, -1), mode=("bilinear", "nearest")),
            transforms.NormalizeIntensityd("image"),
            transforms.CropForegroundd(keys, "image", margin=(2, 2, 0), k_divisible=(32, 32, 1), mode="edge"),
            transforms.NormalizeIntensityd("image"),
            transforms.RandSpatialCropSamplesd(keys, (-1, -1, 1), num_samples=8),
            transforms.SqueezeDimd(keys, -1, update_meta=False),
        ]

    def train_post_transforms(self, context: Any) -> list:
        return [transforms.AsDiscreted(["pred", "label"], argmax=(True, False), to_onehot=5)]

    def val_inferer(self, context: Any) -> Any:
        return SliceInferer(roi_size=(-1, -1), spatial_dim=2)


class StockApp(MONAILabelApp):
    def init_infers(self) -> dict:
        return {"source": StockInferTask(self.conf["model"])}
