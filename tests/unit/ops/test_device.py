import pytest
import torch

from adaptlabel.ops.device import DeviceConfig
from adaptlabel.utils.errors import InputError


@pytest.fixture
def unusable_gpu(monkeypatch):
    """PyTorch lists a GPU, and its first kernel really fails."""
    if torch.cuda.is_available():
        pytest.skip("needs a machine without a usable GPU")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)


@pytest.mark.usefixtures("unusable_gpu")
def test_unusable_gpu_falls_back_to_cpu():
    assert DeviceConfig.from_name().torch_device.type == "cpu"


@pytest.mark.usefixtures("unusable_gpu")
def test_fallback_is_logged(caplog):
    DeviceConfig.from_name()

    assert "cannot run on cuda:0" in caplog.text


@pytest.mark.usefixtures("unusable_gpu")
def test_requested_unusable_gpu_is_refused():
    with pytest.raises(InputError, match="cannot run on device 'cuda'"):
        DeviceConfig.from_name("cuda")
