"""The device and precision in which networks run."""

import logging
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from adaptlabel.utils.errors import InputError, get_choice

logger = logging.getLogger(__name__)

# What fits a CPU's caches.
CPU_BATCH_PIXELS = 1 << 18
MAX_GPU_BATCH_PIXELS = 1 << 23
# A generous estimate of the activations' memory.
GPU_BYTES_PER_PIXEL = 4096


@dataclass(frozen=True)
class DeviceConfig:
    """A PyTorch device, and whether networks run on it in bfloat16."""

    torch_device: torch.device
    bfloat16: bool

    @classmethod
    def from_name(cls, name: str = "auto", precision: str = "auto") -> Self:
        """Choose a device.

        Args:
            name: `cpu`, `cuda`, `cuda:N`, or `auto` for the first GPU if there is one that PyTorch can drive.
            precision: `float32`, or `auto` for bfloat16 where the hardware has it. Emulating it is slower.
                On a GPU, `float32` turns cuDNN's TF32 off for the whole process, since that is a global setting.

        Raises:
            InputError: If the device or the precision is not available.
        """
        gpu_names = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
        if name == "cuda" and not gpu_names:
            raise InputError("Device 'cuda' was requested, but PyTorch finds no GPU. Choose from: auto, cpu.")
        device_names = {"auto": gpu_names[0] if gpu_names else "cpu", "cpu": "cpu"}
        device_names |= {gpu_name: gpu_name for gpu_name in gpu_names}
        torch_device = torch.device(get_choice("device", "cuda:0" if name == "cuda" else name, device_names))
        if torch_device.type == "cuda" and (failure := _probe_gpu(torch_device)):
            if name != "auto":
                raise InputError(f"This PyTorch cannot run on device {name!r} ({failure}). Use the device cpu.")
            logger.warning("This PyTorch cannot run on %s (%s), so the CPU is used.", torch_device, failure)
            torch_device = torch.device("cpu")
        if torch_device.type == "cuda" and precision == "float32":
            torch.backends.cudnn.allow_tf32 = False
        bfloat16 = get_choice("precision", precision, {"auto": _supports_bfloat16(torch_device), "float32": False})
        return cls(torch_device, bfloat16)

    def autocast(self) -> torch.autocast:
        """Return a context in which networks run at this precision."""
        return torch.autocast(self.torch_device.type, torch.bfloat16, enabled=self.bfloat16)

    def compute_batch_pixels(self) -> int:
        """Return the number of input pixels that one forward pass should take."""
        if self.torch_device.type == "cpu":
            return CPU_BATCH_PIXELS
        free_bytes, _ = torch.cuda.mem_get_info(self.torch_device)
        return min(MAX_GPU_BATCH_PIXELS, free_bytes // GPU_BYTES_PER_PIXEL)

    def __str__(self) -> str:
        precision = "bfloat16" if self.bfloat16 else "float32"
        return f"{self.torch_device}, {precision}"


def to_device_of(tensor: Tensor, like: Tensor) -> Tensor:
    """Move a CPU `tensor` to the device of `like`, through pinned memory so as not to wait for queued GPU work."""
    if like.is_cuda and tensor.is_cpu:
        return tensor.pin_memory().to(like.device, non_blocking=True)
    return tensor


def _probe_gpu(torch_device: torch.device) -> str:
    """Run one kernel, and return the cause of its failure, such as an old driver or GPU, or an empty string."""
    try:
        torch.ones(1, device=torch_device).add_(1).item()
    except (RuntimeError, AssertionError) as error:  # A build without CUDA raises the second.
        return str(error).partition("\n")[0]
    return ""


def _supports_bfloat16(torch_device: torch.device) -> bool:
    if torch_device.type == "cuda":
        return torch.cuda.get_device_capability(torch_device) >= (8, 0)
    return torch.cpu._is_avx512_bf16_supported()
