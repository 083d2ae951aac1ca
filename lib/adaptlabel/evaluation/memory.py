"""Peak memory of a stretch of work. The operating system's own peak covers the whole process, earlier runs included."""

import gc
import threading
from typing import Self

import psutil

from adaptlabel.utils.runtime import release_free_memory

SAMPLING_INTERVAL_SECONDS = 0.02
BYTES_PER_MB = 1 << 20


class MemoryMonitor:
    """A context manager that samples the resident size. `peak_mb` is the highest value since it was entered."""

    def __init__(self) -> None:
        self.peak_mb = 0.0
        self._process = psutil.Process()
        self._stop_requested = threading.Event()
        self._thread = threading.Thread(target=self._sample_until_stopped, daemon=True)

    def __enter__(self) -> Self:
        gc.collect()
        release_free_memory()
        self._sample()
        self._thread.start()
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._stop_requested.set()
        self._thread.join()

    def _sample(self) -> None:
        self.peak_mb = max(self.peak_mb, self._process.memory_info().rss / BYTES_PER_MB)

    def _sample_until_stopped(self) -> None:
        while not self._stop_requested.wait(SAMPLING_INTERVAL_SECONDS):
            self._sample()
