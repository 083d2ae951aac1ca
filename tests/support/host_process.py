"""Uses the whole public API in the current directory, and writes the process-wide state that it changed as JSON."""

import ctypes
import gc
import json
import logging
import os
import random
import signal
import sys
import threading
import warnings
from pathlib import Path

import matplotlib
import monai.bundle  # noqa: F401  What MONAI's own import changes is not adaptlabel's doing.
import numpy as np
import torch
import torch._dynamo

import adaptlabel

SHORT_SCHEDULE = {"fine_tuning.step_count": 2, "replay.step_count": 2}
# Above the highest value that glibc's dynamic mmap threshold reaches.
LARGE_ALLOCATION_BYTES = 64 << 20


def is_large_allocation_mapped():
    """glibc maps a large block on its own, outside the heap, unless `mallopt` has raised its threshold."""
    block = np.empty(LARGE_ALLOCATION_BYTES, np.uint8)
    sbrk = ctypes.CDLL(None).sbrk
    sbrk.restype = ctypes.c_size_t
    return block.ctypes.data > sbrk(ctypes.c_ssize_t(0))


def capture_process_state():
    root_logger = logging.getLogger()
    return {
        "sys.path": list(sys.path),
        "environment": dict(os.environ),
        "working directory": Path.cwd(),
        "Python generator": random.getstate(),
        "NumPy generator": np.random.get_state()[1].tolist(),
        "PyTorch generator": torch.get_rng_state().tolist(),
        "PyTorch modes": (torch.get_num_threads(), torch.is_grad_enabled(), torch.get_default_dtype()),
        "logging": (root_logger.level, list(root_logger.handlers)),
        "warnings handler": warnings.showwarning,
        "Matplotlib": dict(dict.items(matplotlib.rcParams)),
        "signal handlers": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "threads": threading.enumerate(),
        "garbage collector": (gc.isenabled(), gc.get_freeze_count()),
        "allocator": is_large_allocation_mapped(),
    }


def use_public_api(model_directory):
    model = adaptlabel.load_model(model_directory)
    with adaptlabel.open_engine(model, "studies", settings=SHORT_SCHEDULE, manage_label_files=False) as engine:
        result = engine.segment_case("a")
        result = engine.annotate_case("a", {"liver": result.query_patches[0].points})
        engine.approve_case("a")
        adaptlabel.export_model(engine, "export")
    adaptlabel.write_mask("mask.nii.gz", result.mask, adaptlabel.read_scan("studies/a.nii.gz"))
    adaptlabel.segment_files("studies", model, "masks")
    adaptlabel.learn_from_labels(model, "studies", "state", settings=SHORT_SCHEDULE)
    adaptlabel.simulate(model, "studies", "trial", methods="tent")


if __name__ == "__main__":
    initial_state = capture_process_state()
    use_public_api(sys.argv[1])
    changed_names = [name for name, value in capture_process_state().items() if value != initial_state[name]]
    Path("changes.json").write_text(json.dumps(changed_names))
