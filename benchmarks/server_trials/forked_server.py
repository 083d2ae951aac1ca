"""What `adaptlabel serve` runs, in a child process that starts quickly and can be killed."""

import multiprocessing
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Self

from adaptlabel.client.client import STARTUP_TIMEOUT_SECONDS, AdaptLabelClient, find_free_port

# Forking from a process that has done these imports saves each start about seven seconds.
PRELOADED_MODULES = [
    "adaptlabel.methods.interactive.method",
    "adaptlabel.methods.sagtta.method",
    "adaptlabel.models.formats.bundle_reader",
    "adaptlabel.server.app",
    "adaptlabel.server.launch",
    "torch._dynamo",
]
POLL_INTERVAL_SECONDS = 0.02


class ForkedServer:
    """A context manager that runs a server on a free loopback port.

    Args:
        studies: A directory of scans, or a DICOMweb URL.
        state_directory: The state directory. The log is written beside it.
        conf: The server's options.
        prepare: A picklable function that the child process calls first.
    """

    def __init__(
        self,
        studies: Path | str,
        state_directory: Path,
        conf: Mapping[str, object] | None = None,
        prepare: Callable[[], object] = dict,
    ) -> None:
        self.studies = studies
        self.state_directory = state_directory
        self.log_path = state_directory.with_suffix(".log")
        self.port = find_free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.conf = {"state": str(state_directory)} | {name: str(value) for name, value in (conf or {}).items()}
        self._prepare = prepare

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.kill()

    def start(self) -> None:
        """Start the process and wait until it responds."""
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED_MODULES)
        arguments = (str(self.studies), self.conf, self.port, self.log_path, self._prepare)
        self.process = context.Process(target=_serve, args=arguments, daemon=True)
        self.process.start()
        deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
        while self.process.is_alive() and time.monotonic() < deadline:
            try:
                self.client = AdaptLabelClient(self.url)
                return
            except ConnectionError:
                time.sleep(POLL_INTERVAL_SECONDS)
        self.kill()
        raise RuntimeError(f"The server did not start:\n{self.log_path.read_text()}")

    def kill(self) -> None:
        """Send SIGKILL and wait for the process to end."""
        self.process.kill()
        self.process.join()

    def restart(self) -> None:
        """Kill the process, and start another on the same port and state."""
        self.kill()
        self.start()


def _serve(studies: str, conf: dict[str, str], port: int, log_path: Path, prepare: Callable[[], object]) -> None:
    from adaptlabel.server.launch import serve

    log_descriptor = os.open(log_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log_descriptor, 1)
    os.dup2(log_descriptor, 2)
    prepare()
    serve(studies, conf, port=port)
