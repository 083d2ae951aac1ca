"""A server whose rounds stop halfway while a file exists, so that any wait for training would be a timeout."""

import time
from contextlib import contextmanager
from functools import partial

from adaptlabel.methods.interactive.method import InteractiveAdaptation
from support.tiny_server import create_tiny_server

POLL_INTERVAL_SECONDS = 0.02
# What a round reports before it stops: half of its steps.
HELD_FRACTION = 0.45


def create_slow_server(directory, studies=None):
    """Return a tiny server that treats its model as slow. It is not started yet."""
    return create_tiny_server(directory, studies, prepare=partial(install_gate, directory / "gate"), max_wait=0)


@contextmanager
def hold_rounds(server):
    """Stop the rounds of `server` halfway until the block ends, and then wait for them."""
    gate_path = server.state_directory.with_name("gate")
    gate_path.touch()
    try:
        yield
    finally:
        gate_path.unlink()
    server.client.wait_until_idle()


def install_gate(gate_path):
    adapt = InteractiveAdaptation.adapt

    def adapt_after_gate(method, case, prediction, base_state):
        while gate_path.exists():
            case.progress_callback(1, 2)
            time.sleep(POLL_INTERVAL_SECONDS)
        return adapt(method, case, prediction, base_state)

    InteractiveAdaptation.adapt = adapt_after_gate
