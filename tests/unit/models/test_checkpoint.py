import argparse
from collections import defaultdict

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from adaptlabel.models.formats.checkpoint import load_weights_strictly
from adaptlabel.utils.errors import InputError

LIGHTNING_ENTRIES = {"pytorch-lightning_version": "2.4.0", "epoch": 3}


class Hyperparameters(dict):
    """Like Lightning's AttributeDict."""


class FileCreator:
    """Creates a file when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def create_module():
    return nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2))


def add_prefix(weights, prefix):
    return {prefix + name: tensor for name, tensor in weights.items()}


def save_as(wrap):
    return lambda module, path: torch.save(wrap(module.state_dict()), path)


WRITERS = {
    "plain.pt": save_as(dict),
    "legacy.pt": lambda module, path: torch.save(module.state_dict(), path, _use_new_zipfile_serialization=False),
    "numpy_log.pt": save_as(lambda weights: {"best": np.float64(0.9), "losses": np.ones(3), "state_dict": weights}),
    "parallel.pt": save_as(lambda weights: add_prefix(weights, "module._orig_mod.")),
    "namespace.pt": save_as(lambda weights: {"args": argparse.Namespace(rate=1), "model": weights}),
    "history.pt": save_as(lambda weights: {"history": defaultdict(list, loss=[1.0]), "model": weights}),
    "lightning.ckpt": save_as(
        lambda weights: {
            "state_dict": add_prefix(weights, "backbone.") | {"loss.class_weight": torch.ones(2)},
            "hyper_parameters": Hyperparameters(rate=1),
            **LIGHTNING_ENTRIES,
        }
    ),
    "scripted.ts": lambda module, path: torch.jit.script(module).save(path),
    "traced.pt": lambda module, path: torch.jit.trace(module.eval(), torch.ones(1, 1, 4, 4)).save(path),
    "plain.safetensors": lambda module, path: safetensors.torch.save_file(module.state_dict(), path),
}


@pytest.mark.parametrize("file_name", WRITERS)
def test_weights_are_loaded(tmp_path, file_name):
    source = create_module()
    source[1].running_mean += 3
    WRITERS[file_name](source, tmp_path / file_name)
    module = create_module()

    load_weights_strictly(module, tmp_path / file_name)

    torch.testing.assert_close(module.state_dict(), source.state_dict())


@pytest.mark.parametrize(
    ("wrap", "message"),
    [
        (lambda weights: dict(list(weights.items())[1:]), "Missing: 0.weight"),
        (lambda weights: add_prefix(weights, "teacher."), "Unexpected: teacher.0.weight"),
        (lambda weights: weights | {"0.bias": torch.ones(9)}, "another shape: 0.bias"),
        (lambda weights: create_module(), "save the network's state_dict"),
        (
            lambda weights: {"state_dict": add_prefix(weights, "a.") | add_prefix(weights, "b."), **LIGHTNING_ENTRIES},
            "several times, under: a., b.",
        ),
    ],
)
def test_mismatch_is_named(tmp_path, wrap, message):
    torch.save(wrap(create_module().state_dict()), tmp_path / "weights.pt")

    with pytest.raises(InputError, match=message):
        load_weights_strictly(create_module(), tmp_path / "weights.pt")


def test_pickled_code_beside_weights_is_not_run(tmp_path):
    checkpoint = {"callback": FileCreator(tmp_path / "created"), "state_dict": create_module().state_dict()}
    torch.save(checkpoint, tmp_path / "weights.pt")

    load_weights_strictly(create_module(), tmp_path / "weights.pt")

    assert not (tmp_path / "created").exists()


def test_pickled_code_in_place_of_weights_is_rejected(tmp_path):
    torch.save({"0.weight": FileCreator(tmp_path / "created")}, tmp_path / "weights.pt")

    with pytest.raises(InputError, match="never run"):
        load_weights_strictly(create_module(), tmp_path / "weights.pt")
