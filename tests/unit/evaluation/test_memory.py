import numpy as np

from adaptlabel.evaluation.memory import MemoryMonitor


def test_peak_excludes_earlier_work():
    array = np.ones(200 << 20, np.uint8)
    with MemoryMonitor() as first_monitor:
        del array
    with MemoryMonitor() as second_monitor:
        pass

    assert second_monitor.peak_mb < first_monitor.peak_mb - 100
