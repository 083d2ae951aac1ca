"""Running the `adaptlabel` command in a process of its own."""

import os
import subprocess
import sys
import time
from dataclasses import dataclass

ADAPTLABEL_COMMAND = (sys.executable, "-m", "adaptlabel")


@dataclass(frozen=True)
class CommandCost:
    """The duration of a command, start-up included, and its peak resident size."""

    seconds: float
    peak_memory_mb: int

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.peak_memory_mb:,} MB"


def run_adaptlabel(*arguments: object, expected_exit_code: int = 0, **environment: str) -> CommandCost:
    """Run the command with `arguments` and the extra `environment`, and check for `expected_exit_code`."""
    command = [*ADAPTLABEL_COMMAND, *map(str, arguments)]
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | environment)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    exit_code = os.waitstatus_to_exitcode(status)
    if exit_code != expected_exit_code:
        raise subprocess.CalledProcessError(exit_code, command)
    return CommandCost(seconds, usage.ru_maxrss // 1024)
