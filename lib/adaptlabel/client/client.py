"""Starting a server, and calling it through methods that mirror those of `AdaptationEngine`."""

import json
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from monailabel.client.client import MONAILabelClient, MONAILabelClientException, MONAILabelError, MONAILabelUtils

from adaptlabel.data.annotations import Annotations
from adaptlabel.data.diagnostics import PredictionDiagnostics
from adaptlabel.data.labels import ABSENT, BACKGROUND
from adaptlabel.data.query_patch import QueryPatch
from adaptlabel.engine.engine import DEFAULT_QUERY_COUNT
from adaptlabel.engine.learning_progress import LearningProgress
from adaptlabel.engine.results import SegmentationResult
from adaptlabel.io.images import read_scan
from adaptlabel.utils.errors import ServiceUnavailableError

POLL_INTERVAL_SECONDS = 0.1
STARTUP_TIMEOUT_SECONDS = 300
LOG_EXCERPT_LENGTH = 2000


class AdaptLabelClient:
    """Sends its requests through MONAI Label's own client, which raises `MONAILabelClientException` for an error.

    Args:
        url: The server's address, such as `http://127.0.0.1:8000`.
        annotator_id: The name under which annotations are stored.

    Attributes:
        client: MONAI Label's client, for the stock routes.
        labels: The model's label values by name.

    Raises:
        ConnectionError: If no server listens at `url`.
    """

    def __init__(self, url: str, annotator_id: str | None = None) -> None:
        self.url = url
        self.annotator_id = annotator_id
        self.client = MONAILabelClient(url, tmpdir=tempfile.gettempdir(), client_id=annotator_id)
        self.labels: dict[str, int] = self.client.info()["models"]["odes"]["labels"]

    def select_next_case(self) -> str | None:
        """Lease the next case and return its id, or None if no case is left."""
        return self.client.next_sample("odes", {}).get("id")

    def segment_case(
        self, case_id: str, model_name: str = "odes", *, query_count: int = DEFAULT_QUERY_COUNT, **params: Any
    ) -> SegmentationResult:
        """Run a model.

        Args:
            case_id: The case to segment.
            model_name: A model that `/info` lists.
            query_count: The number of query patches to return.
            **params: Further options of the request, by their JSON keys.
        """
        file_name, fields = self.client.infer(model_name, case_id, {"questions": query_count} | params)
        mask_path = Path(file_name)
        try:
            mask = read_scan(mask_path).voxels
        finally:
            mask_path.unlink()
        query_patches = [QueryPatch.from_json(entry) for entry in fields["questions"]]
        learning = LearningProgress.model_validate(fields["learning"]) if fields.get("learning") else None
        return SegmentationResult(mask, query_patches, PredictionDiagnostics.model_validate(fields), learning=learning)

    def annotate_case(
        self,
        case_id: str,
        annotations: Annotations,
        *,
        scope: str = "auto",
        query_count: int = DEFAULT_QUERY_COUNT,
        wait: bool | None = None,
    ) -> SegmentationResult:
        """Store annotations, and return the new result. Its `learning` says whether the server is still learning them.

        Args:
            case_id: The annotated case.
            annotations: The labeled voxels and absent classes.
            scope: `global` if all points are answers, `local` if all are corrections, or `auto` to decide by position.
            query_count: The number of query patches to return.
            wait: Whether to wait for the learned mask. With None, the server waits for answers unless it is slow.
        """
        label_values = self.labels | {BACKGROUND: 0}
        params = {
            name: annotations.points[annotations.labels == value].tolist() for name, value in label_values.items()
        }
        params[ABSENT] = [name for name, value in self.labels.items() if value in annotations.absent]
        return self.segment_case(case_id, "odes_clicks", query_count=query_count, scope=scope, wait=wait, **params)

    def adapt_to_case(self, case_id: str, *, apply_corrections: bool = False, wait: bool | None = None) -> None:
        """Learn the stored annotations of `case_id`. `annotate_case` describes `wait`.

        With `apply_corrections`, the case's corrections become answers, and so may change its whole mask.
        """
        self.segment_case(case_id, "odes_clicks", query_count=0, apply_corrections=apply_corrections, wait=wait)

    def get_learning_progress(self, case_id: str) -> LearningProgress | None:
        """Return the progress on the annotations of `case_id` that are not learned yet, or None if there are none."""
        fields = self._send("GET", "/case", image=case_id)["learning"]
        return LearningProgress.model_validate(fields) if fields else None

    def approve_case(self, case_id: str, *, base_revision_id: int | None = None) -> int:
        """Store the current mask of `case_id` as its label, and return the id of the new revision.

        The server rejects the request if the label has changed since `base_revision_id`, which by default is the
        revision that this annotator last received.
        """
        return self._send("POST", "/review/approve", image=case_id, base_revision=base_revision_id)["revision"]

    def undo_annotation(self, case_id: str, *, annotation_id: int | None = None) -> bool:
        """Undo `annotation_id` on `case_id`, or else this annotator's last, and return whether one was undone."""
        return self._send("POST", "/undo", image=case_id, answer=annotation_id)["undone"]

    def release_lease(self) -> None:
        """Let other annotators have this annotator's case."""
        self._send("DELETE", "/lease")

    def get_status(self) -> dict[str, Any]:
        """Return the engine's status."""
        return self.client.info()["site"]

    def wait_until_idle(self) -> None:
        """Block until the server has no background work left."""
        while not self.get_status()["idle"]:
            time.sleep(POLL_INTERVAL_SECONDS)

    def _send(self, method: str, path: str, **options: object) -> dict[str, Any]:
        """Call a route that MONAI Label's client lacks, with that client's transport and exception."""
        query = {name: value for name, value in options.items() if value is not None}
        body = {"client_id": self.annotator_id}
        status, content, _, _ = MONAILabelUtils.http_method(method, self.url, f"{path}?{urlencode(query)}", body)
        if status != HTTPStatus.OK:
            message = f"Status: {status}; Response: {content.decode()}"
            raise MONAILabelClientException(MONAILabelError.SERVER_ERROR, message, status, content)
        return json.loads(content)


def find_free_port() -> int:
    """Return a TCP port on which nothing listens at the moment."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def run_server_process(
    command: Sequence[object], port: int, log_path: Path
) -> Iterator[tuple[AdaptLabelClient, subprocess.Popen]]:
    """Run a server until the block ends, and yield a client for it and its process.

    Args:
        command: The program and its arguments.
        port: The loopback port on which the command listens.
        log_path: The file to which its output is appended.

    Raises:
        ServiceUnavailableError: If the server exits or does not start listening in time.
    """
    arguments = [str(argument) for argument in command]
    with log_path.open("ab") as log_file, subprocess.Popen(arguments, stdout=log_file, stderr=log_file) as process:
        try:
            yield _connect(f"http://127.0.0.1:{port}", process, log_path), process
        finally:
            process.terminate()


def _connect(url: str, process: subprocess.Popen, log_path: Path) -> AdaptLabelClient:
    deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        try:
            return AdaptLabelClient(url)
        except ConnectionError:
            time.sleep(POLL_INTERVAL_SECONDS)
    raise ServiceUnavailableError(f"The server did not start:\n{log_path.read_text()[-LOG_EXCERPT_LENGTH:]}")
