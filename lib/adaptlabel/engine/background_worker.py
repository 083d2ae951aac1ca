"""The threads for work that no request waits for."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from adaptlabel.utils.runtime import release_openmp_threads

logger = logging.getLogger(__name__)

# A job does one unit of work, and returns whether it found any.
Job = Callable[[], bool]


class JobCancelledError(Exception):
    """The running job's result is no longer needed."""


class BackgroundWorker:
    """Runs jobs after each `wake` until none finds work.

    Args:
        poll_interval: Seconds after which it also wakes by itself, or None.
    """

    def __init__(self, poll_interval: float | None = None) -> None:
        self._poll_interval = poll_interval
        self._condition = threading.Condition()
        self._suspension_count = 0
        self._is_wake_requested = False
        self._is_working = False
        self._is_stopped = False
        self._jobs: tuple[Job, ...] = ()
        self._thread: threading.Thread | None = None

    @property
    def is_started(self) -> bool:
        """Whether `start` was called."""
        return self._thread is not None

    @property
    def is_current_thread(self) -> bool:
        """Whether the caller is one of the worker's jobs."""
        return threading.current_thread() is self._thread

    @property
    def is_idle(self) -> bool:
        """Whether no job runs or is about to."""
        with self._condition:
            return not (self._is_wake_requested or self._is_working)

    def start(self, *jobs: Job) -> None:
        """Start the thread, or replace its jobs if it runs. Earlier `jobs` have priority."""
        with self._condition:
            self._jobs = jobs
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="adaptlabel", daemon=True)
                self._thread.start()
            self.wake()

    def wake(self) -> None:
        """Make the jobs look for work. It does nothing before `start`."""
        with self._condition:
            self._is_wake_requested = self.is_started
            self._condition.notify_all()

    def wait_until_idle(self, timeout: float) -> None:
        """Block until the worker is idle, for at most `timeout` seconds."""
        with self._condition:
            self._condition.wait_for(lambda: self.is_idle, timeout)

    def stop(self) -> None:
        """Cancel the running job at its next `yield_to_requests`, and wait for the thread to end."""
        with self._condition:
            self._is_stopped = True
            self._condition.notify_all()
        if self._thread is not None:
            self._thread.join()

    @contextmanager
    def suspend(self) -> Iterator[None]:
        """Keep the CPU for the block: the running job waits at its next `yield_to_requests`."""
        with self._condition:
            self._suspension_count += 1
        try:
            yield
        finally:
            release_openmp_threads()
            with self._condition:
                self._suspension_count -= 1
                self._condition.notify_all()

    def yield_to_requests(self, *, block: bool = True) -> None:
        """Wait while the worker is suspended, if `block` is set. It does nothing on other threads.

        Raises:
            JobCancelledError: If the worker was stopped.
        """
        if not self.is_current_thread:
            return
        if block:
            self.wait_until_resumed()
        if self._is_stopped:
            raise JobCancelledError

    def wait_until_resumed(self) -> None:
        """Block the calling thread while the worker is suspended and not stopped."""
        with self._condition:
            if self._suspension_count:
                release_openmp_threads()
                self._condition.wait_for(lambda: self._is_stopped or not self._suspension_count)

    def _run(self) -> None:
        while not self._is_stopped:
            with self._condition:
                self._condition.wait_for(lambda: self._is_wake_requested or self._is_stopped, self._poll_interval)
                self._is_working = True
                self._is_wake_requested = False
            while not self._is_stopped and any(self._run_job(job) for job in self._jobs):
                pass
            release_openmp_threads()
            with self._condition:
                self._is_working = False
                self._condition.notify_all()

    def _run_job(self, job: Job) -> bool:
        try:
            self.yield_to_requests()
            return job()
        except JobCancelledError:
            return True
        except Exception:
            logger.exception("Background work failed. The last good version keeps serving.")
            return False


class BackgroundThreads:
    """An engine's two workers. Requests have priority over rounds, and rounds over the rest.

    Args:
        pauses_rounds: Returns whether a request suspends a running round. A short round is not suspended, since
            another request may be waiting for it.

    Attributes:
        adaptation: Learns stored annotations.
        idle: Does the work that can wait: consolidating, scoring cases and preparing the next one.
    """

    def __init__(self, pauses_rounds: Callable[[], bool]) -> None:
        self.adaptation = BackgroundWorker()
        self.idle = BackgroundWorker()
        self._pauses_rounds = pauses_rounds

    @property
    def is_idle(self) -> bool:
        """Whether neither worker has work."""
        # In this order, since a round ends by waking the idle worker.
        return self.adaptation.is_idle and self.idle.is_idle

    @contextmanager
    def prioritize_request(self) -> Iterator[None]:
        """Keep the CPU for the block. It must not wait for training, which may be suspended."""
        with self.idle.suspend(), self.adaptation.suspend() if self._pauses_rounds() else nullcontext():
            yield

    def wake(self) -> None:
        """Make both workers look for work."""
        self.adaptation.wake()
        self.idle.wake()

    def stop(self) -> None:
        """Cancel the running jobs, and wait for both threads to end."""
        # Consolidation may be waiting for the lock that a round holds.
        self.adaptation.stop()
        self.idle.stop()
