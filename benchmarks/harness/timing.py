"""Wall-clock timing."""

import statistics
import time
from collections.abc import Callable


def measure_seconds(function: Callable[..., object], *arguments: object, **keywords: object) -> float:
    """Return the duration of one call of `function` with `arguments` and `keywords`."""
    start = time.perf_counter()
    function(*arguments, **keywords)
    return time.perf_counter() - start


def measure_median_seconds(function: Callable[..., object], *arguments: object, repeat_count: int = 5) -> float:
    """Return the median duration of `repeat_count` calls of `function` with `arguments`."""
    return statistics.median(measure_seconds(function, *arguments) for _ in range(repeat_count))


def format_speedup(seconds: float, baseline_seconds: float) -> str:
    """Return `seconds`, followed by how many times faster than `baseline_seconds` that is."""
    return f"{seconds:.2f} ({baseline_seconds / seconds:.1f}x)"
