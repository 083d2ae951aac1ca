"""Process-wide tuning. Only the command and the server apply it: the library leaves its host process alone."""

import ctypes
import os
import platform
import threading

# Parameters of glibc's mallopt.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
M_ARENA_MAX = -8
OMP_PAUSE_SOFT = 1
MMAP_THRESHOLD_BYTES = 1 << 30
LOW_MMAP_THRESHOLD_BYTES = 64 << 20

_runtime_configured = threading.Event()


def configure_runtime() -> None:
    """Tune this process's allocator and OpenMP runtime for inference and training on a CPU.

    The change is permanent. Call it before PyTorch is imported, which is when OpenMP reads its environment.
    """
    # By default, GNU OpenMP's threads spin for milliseconds while one of them waits for a core that a viewer is using.
    os.environ.setdefault("GOMP_SPINCOUNT", "2000")
    if platform.libc_ver()[0] == "glibc":
        # By default, glibc returns each large tensor to the kernel. Faulting it in again costs a third of a CPU pass.
        libc = ctypes.CDLL(None)
        libc.mallopt(M_TRIM_THRESHOLD, (1 << 31) - 1)
        libc.mallopt(M_MMAP_THRESHOLD, MMAP_THRESHOLD_BYTES)
        libc.mallopt(M_ARENA_MAX, 1)
    _runtime_configured.set()


def release_openmp_threads() -> None:
    """End the calling thread's OpenMP workers, which restart on demand. It does nothing before `configure_runtime`.

    Every thread that computes has its own workers. While they outnumber the cores, idle or not, GNU OpenMP sleeps
    between operations instead of spinning, and a training step takes 50% longer.
    """
    if not _runtime_configured.is_set() or platform.system() != "Linux":
        return
    pause_resources = getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)
    if pause_resources is not None:
        pause_resources(OMP_PAUSE_SOFT)


def release_free_memory() -> None:
    """Return to the kernel the freed memory that `configure_runtime` makes the allocator keep."""
    if _runtime_configured.is_set() and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def lower_mmap_threshold() -> None:
    """Make the allocator return large tensors to the kernel again, if `configure_runtime` made it keep them.

    That is slower, but a large 3D network, or a hundred classes, fragment the heap until it has twice the size in use.
    """
    if _runtime_configured.is_set() and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, LOW_MMAP_THRESHOLD_BYTES)
