"""A Hypothesis state machine in which two simulated experts share one real server.

The machine keeps its own record of what the server has acknowledged, and checks after every step that
1. every label that a person made can be recovered, unless it was forgotten on request;
2. each case's status agrees with its label file and its answers;
3. every acknowledged action is in effect.
"""

import itertools
import shutil
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path
from typing import TypeVar

import nibabel
import numpy as np
import requests
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from adaptlabel.engine.factory import create_engine
from adaptlabel.server.config import resolve_config
from adaptlabel.storage.reader import StateReader
from adaptlabel.utils.errors import NotFoundError
from adaptlabel.utils.filesystem import replace_atomically
from server_trials.forked_server import ForkedServer
from server_trials.http_annotator import CaseView, HttpAnnotator
from server_trials.soak import add_noise

CASE_IDS = ("a", "b")
ANNOTATOR_NAMES = ("first", "second")
STEPS_PER_EXAMPLE = 100
# A restart costs as much as many other steps.
MIN_STEPS_BETWEEN_RESTARTS = 12

T = TypeVar("T")
Voxel = tuple[int, ...]
case_ids = st.sampled_from(CASE_IDS)
annotator_names = st.sampled_from(ANNOTATOR_NAMES)
# So few voxels that repeated and contradictory clicks are common.
voxels = st.sampled_from([(2, 2, 0), (20, 30, 2), (21, 30, 2), (44, 36, 3)])
indices = st.integers(0, 1000)


@dataclass(frozen=True)
class Label:
    """A mask that `author` made. `author` is "" for a file that was written outside the server."""

    mask: np.ndarray
    author: str


@dataclass(frozen=True)
class Click:
    """An acknowledged annotation of one voxel."""

    annotation_id: int
    voxel: Voxel
    label_value: int


@dataclass(frozen=True)
class OpenCase:
    """An annotator's last `view` of a case, with the case's counters and newest click at that time."""

    view: CaseView
    change_count: int
    scan_count: int
    last_click_id: int


@dataclass
class CaseRecord:
    """What the server has acknowledged for one case id.

    Attributes:
        label: The label in force on the present scan.
        change_count: How often the label has changed.
        scan_count: How often the scan was replaced.
        made_labels: All labels that must be recoverable, including those of replaced scans.
        authors: The annotator of each annotation in effect, by annotation id.
        clicks: The clicks that the next mask must show, oldest first.
        open_cases: Each annotator's last view.
        known_change_counts: The last `change_count` that each annotator has seen or caused.
    """

    label: Label | None = None
    change_count: int = 0
    scan_count: int = 0
    made_labels: list[Label] = field(default_factory=list)
    authors: dict[int, str] = field(default_factory=dict)
    clicks: list[Click] = field(default_factory=list)
    open_cases: dict[str, OpenCase] = field(default_factory=dict)
    known_change_counts: dict[str, int] = field(default_factory=dict)

    def change_label(self, label: Label | None, annotator_name: str) -> None:
        """Record that `annotator_name` has put `label` in force, which overrides the clicks so far."""
        self.label = label
        self.change_count += 1
        self.known_change_counts[annotator_name] = self.change_count
        self.clicks = []
        if label is not None:
            self.made_labels.append(label)


class TwoExpertMachine(RuleBasedStateMachine):
    """One example, on a new server with copies of `image` as its scans and with the options `conf`.

    Each step that runs is counted by name in `step_counts`.
    """

    def __init__(self, image: nibabel.Nifti1Image, conf: Mapping[str, object], step_counts: Counter) -> None:
        super().__init__()
        self._image = image
        self._step_counts = step_counts
        self._steps_since_restart = 0
        self._noise_seeds = itertools.count()
        self._directory = Path(tempfile.mkdtemp(prefix="adaptlabel-trial-"))
        self._studies_directory = self._directory / "studies"
        (self._studies_directory / "labels/final").mkdir(parents=True)
        for case_id in CASE_IDS:
            self._write_new_scan(case_id)
        self._server = ForkedServer(self._studies_directory, self._directory / "state", conf)
        self._server.start()
        self._annotators = {name: HttpAnnotator(self._server.url, name) for name in ANNOTATOR_NAMES}
        self._observer = HttpAnnotator(self._server.url, "observer")
        self._records = {case_id: CaseRecord() for case_id in CASE_IDS}
        self._revision_masks: dict[int, np.ndarray] = {}

    def teardown(self) -> None:
        self._server.kill()
        shutil.rmtree(self._directory)

    @initialize()
    def open_all_cases(self) -> None:
        for case_id in CASE_IDS:
            self._reopen_case(case_id)

    @rule(name=annotator_names, case_id=case_ids)
    def open_case(self, name: str, case_id: str) -> None:
        self._count_step("open")
        self._record_view(name, self._annotators[name].open_case(case_id, questions=0))

    @rule(
        name=annotator_names, case_id=case_ids, voxel=voxels, index=indices, scope=st.sampled_from(["auto", "global"])
    )
    def answer(self, name: str, case_id: str, voxel: Voxel, index: int, scope: str) -> None:
        self._count_step("answer")
        label_name, label_value = _select([*self._server.client.labels.items(), ("background", 0)], index)
        view = self._annotators[name].click(case_id, questions=0, scope=scope, **{label_name: [voxel]})
        assert view.mask[voxel] == label_value, "An acknowledged click is not in the mask."
        assert "failed" not in view.fields.get("warning", "")
        if annotation_id := view.fields["answer"]:
            self._records[case_id].authors[annotation_id] = name
            self._records[case_id].clicks.append(Click(annotation_id, voxel, label_value))
        self._record_view(name, view)

    @rule(name=annotator_names, case_id=case_ids, index=st.none() | indices)
    def undo(self, name: str, case_id: str, index: int | None) -> None:
        self._count_step("undo")
        record = self._records[case_id]
        requested_id = _select(sorted(record.authors), index) if index is not None and record.authors else None
        own_ids = [annotation_id for annotation_id, author in record.authors.items() if author == name]
        expected_id = requested_id or max(own_ids, default=None)
        response = self._annotators[name].call("POST", "/undo", image=case_id, answer=requested_id)
        assert response["undone"] == (expected_id is not None)
        record.authors.pop(expected_id, None)
        record.clicks = [click for click in record.clicks if click.annotation_id != expected_id]

    @rule(name=annotator_names, case_id=case_ids)
    def approve(self, name: str, case_id: str) -> None:
        self._count_step("approve")
        open_case = self._records[case_id].open_cases[name]
        self._record_approval(name, open_case, self._annotators[name].approve(open_case.view))

    @rule(name=annotator_names, case_id=case_ids, index=indices)
    def submit(self, name: str, case_id: str, index: int) -> None:
        self._count_step("submit")
        record = self._records[case_id]
        open_case = record.open_cases[name]
        label = Label(self._edit_mask(open_case.view.mask, index), name)
        response = self._annotators[name].submit(open_case.view, label.mask)
        is_current = record.known_change_counts[name] == record.change_count
        if open_case.scan_count != record.scan_count:
            assert response.status_code == HTTPStatus.CONFLICT, "A label of a replaced scan was accepted."
        elif response.ok:
            is_harmless = record.label is None or np.array_equal(record.label.mask, label.mask)
            assert is_current or is_harmless, "A submission replaced a label that its sender had not seen."
            record.change_label(label, name)
            self._adopt_annotations(case_id)
        else:
            assert response.status_code == HTTPStatus.CONFLICT, response.text
            assert not is_current, f"A conflict without a change: {response.text}"
            record.made_labels.append(label)

    @rule(name=annotator_names, case_id=case_ids)
    def withdraw(self, name: str, case_id: str) -> None:
        self._count_step("withdraw")
        record = self._records[case_id]
        base_revision = self._observer.call("GET", "/case", image=case_id)["revision"]
        response = self._annotators[name].send(
            "POST", "/revisions/withdraw", image=case_id, base_revision=base_revision
        )
        assert response.ok == (record.label is not None), response.text
        if response.ok:
            record.change_label(None, name)

    @rule(name=annotator_names, case_id=case_ids, index=indices)
    def restore(self, name: str, case_id: str, index: int) -> None:
        self._count_step("restore")
        masks = self._fetch_revision_masks(case_id)
        if not masks:
            return
        revision_id = _select(sorted(masks), index)
        options = {
            "revision": revision_id,
            "base_revision": self._observer.call("GET", "/case", image=case_id)["revision"],
        }
        response = self._annotators[name].send("POST", "/revisions/restore", image=case_id, **options)
        if response.ok:
            self._records[case_id].change_label(Label(masks[revision_id], name), name)
        else:
            assert response.status_code == HTTPStatus.BAD_REQUEST, response.text
            assert self._records[case_id].scan_count > 0, "Only a replaced scan's revision may be refused."

    @rule(index=indices)
    def roll_back(self, index: int) -> None:
        self._count_step("roll back")
        version_ids = [version["id"] for version in self._observer.call("GET", "/versions") if version["restorable"]]
        version_id = _select(version_ids or [0], index)
        self._observer.call("POST", "/versions/rollback", version=version_id)
        causes = [version["cause"] for version in self._observer.call("GET", "/versions")]
        assert f"rollback to {version_id}" in causes

    @rule(case_id=case_ids)
    def replace_scan(self, case_id: str) -> None:
        self._count_step("replace a scan")
        self._write_new_scan(case_id)
        record = self._records[case_id]
        record.scan_count += 1
        record.authors = {}
        record.change_label(None, "")
        # After every other replacement, the annotators keep their view of the old scan.
        if record.scan_count % 2 == 0:
            self._reopen_case(case_id)

    @rule(case_id=case_ids, index=indices)
    def edit_label_file(self, case_id: str, index: int) -> None:
        self._count_step("edit a label file")
        record = self._records[case_id]
        base_mask = record.label.mask if record.label else np.zeros(self._image.shape, np.uint8)
        mask = self._edit_mask(base_mask, index)
        _save_atomically(nibabel.Nifti1Image(mask, self._image.affine), self._get_label_path(case_id))
        record.change_label(Label(mask, ""), "")

    @rule(case_id=case_ids)
    def delete_label_file(self, case_id: str) -> None:
        # Hypothesis's simplest example repeats this rule on a case without a label, which must not count as steps.
        if self._records[case_id].label is not None:
            self._count_step("delete a label file")
            self._get_label_path(case_id).unlink()
            self._records[case_id].change_label(None, "")

    @precondition(lambda self: self._steps_since_restart >= MIN_STEPS_BETWEEN_RESTARTS)
    @rule()
    def restart(self) -> None:
        self._count_step("SIGKILL between requests")
        self._restart_server()

    @precondition(lambda self: self._steps_since_restart >= MIN_STEPS_BETWEEN_RESTARTS)
    @rule(name=annotator_names, case_id=case_ids, delay_ms=st.integers(0, 40))
    def kill_during_approval(self, name: str, case_id: str, delay_ms: int) -> None:
        self._count_step("SIGKILL during an approval")
        self._record_view(name, self._annotators[name].open_case(case_id, questions=0))
        record = self._records[case_id]
        open_case = record.open_cases[name]
        timer = threading.Timer(delay_ms / 1000, self._server.process.kill)
        timer.start()
        response = None
        with suppress(requests.RequestException):
            response = self._annotators[name].approve(open_case.view)
        timer.join()
        self._restart_server()
        if response is not None:
            self._record_approval(name, open_case, response)
            return
        # An unacknowledged approval may have happened, and must then be complete. If the kill fell between writing the
        # file and the commit, the file is imported as a label without an author.
        case = self._observer.call("GET", "/case", image=case_id)
        if case["revision"] != open_case.view.fields["revision"]:
            author = case["label"]["client_id"]
            record.change_label(Label(open_case.view.mask, author), author)

    @precondition(lambda self: self._steps_since_restart >= MIN_STEPS_BETWEEN_RESTARTS)
    @rule(target_name=case_ids | annotator_names)
    def forget(self, target_name: str) -> None:
        """Forget a case or an annotator. The engine runs in this process, since that needs the server to be stopped."""
        self._count_step("SIGKILL, then forget")
        self._server.kill()
        studies = str(self._studies_directory)
        config = resolve_config(self._server.conf, studies)
        selector = {"case_id" if target_name in CASE_IDS else "annotator_id": target_name}
        with create_engine(config.method, studies, config.state_directory) as engine, suppress(NotFoundError):
            engine.forget(**selector, skip_missing=True)
        self._restart_server()
        for case_id in CASE_IDS:
            self._record_forgetting(case_id, target_name)

    @invariant()
    def check_labels_are_recoverable(self) -> None:
        for case_id, record in self._records.items():
            stored_masks = {mask.tobytes() for mask in self._fetch_revision_masks(case_id).values()}
            lost_authors = [label.author for label in record.made_labels if label.mask.tobytes() not in stored_masks]
            assert not lost_authors, f"Labels of case {case_id} by {lost_authors} cannot be recovered."

    @invariant()
    def check_status_agrees_with_files(self) -> None:
        for case in self._observer.call("GET", "/cases"):
            record = self._records[case["image"]]
            label_path = self._get_label_path(case["image"])
            assert (case["status"] == "approved") == label_path.exists() == (record.label is not None), case
            if record.label is not None:
                assert np.array_equal(nibabel.load(label_path).dataobj, record.label.mask), "The label file differs."
            elif record.authors:
                assert case["status"] in ("in_progress", "needs_approval"), case

    @invariant()
    def check_annotations_are_stored(self) -> None:
        for case_id, record in self._records.items():
            assert self._fetch_authors(case_id) == record.authors

    def _count_step(self, step_name: str) -> None:
        self._step_counts[step_name] += 1
        self._steps_since_restart += 1

    def _record_view(self, name: str, view: CaseView) -> None:
        """Check that `view` shows the label and the clicks, and remember it as what `name` has on screen."""
        record = self._records[view.case_id]
        expected_values = {click.voxel: click.label_value for click in record.clicks}
        assert {voxel: view.mask[voxel] for voxel in expected_values} == expected_values, "A click is not in the mask."
        if record.label is not None and not record.clicks:
            assert np.array_equal(view.mask, record.label.mask), "The case does not open as its label."
        last_click_id = max((click.annotation_id for click in record.clicks), default=0)
        record.open_cases[name] = OpenCase(view, record.change_count, record.scan_count, last_click_id)
        record.known_change_counts[name] = record.change_count

    def _record_approval(self, name: str, open_case: OpenCase, response: requests.Response) -> None:
        record = self._records[open_case.view.case_id]
        is_current = open_case.change_count == record.change_count
        if not response.ok:
            assert response.status_code in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND), response.text
            assert not is_current, f"A refusal without a change: {response.text}"
            if response.status_code == HTTPStatus.CONFLICT:
                record.made_labels.append(Label(open_case.view.mask, name))
            return
        assert open_case.scan_count == record.scan_count, "A mask of a replaced scan was approved."
        assert is_current, "An approval replaced a label that its sender had not seen."
        unseen_clicks = [click for click in record.clicks if click.annotation_id > open_case.last_click_id]
        record.change_label(Label(open_case.view.mask, name), name)
        record.clicks = unseen_clicks

    def _record_forgetting(self, case_id: str, target_name: str) -> None:
        """Update the record of `case_id` for the forgetting of `target_name`, which leaves label files alone."""
        record = self._records[case_id]
        if target_name == case_id:
            record.authors = {}
            record.made_labels = []
        elif target_name in ANNOTATOR_NAMES:
            record.authors = {key: author for key, author in record.authors.items() if author != target_name}
            record.made_labels = [label for label in record.made_labels if label.author != target_name]
        else:
            return
        record.clicks = [click for click in record.clicks if click.annotation_id in record.authors]
        if record.label is not None and target_name in (case_id, record.label.author):
            record.change_label(Label(record.label.mask, ""), "")
        # Served masks are erased too, so both annotators reopen the case.
        self._reopen_case(case_id)

    def _reopen_case(self, case_id: str) -> None:
        for name, annotator in self._annotators.items():
            self._record_view(name, annotator.open_case(case_id, questions=0))

    def _adopt_annotations(self, case_id: str) -> None:
        """Add the annotation that a submission made, whose id its response does not give."""
        self._records[case_id].authors = self._fetch_authors(case_id) | self._records[case_id].authors

    def _fetch_authors(self, case_id: str) -> dict[int, str]:
        answers = self._observer.call("GET", "/answers", image=case_id)
        return {answer["id"]: answer["client_id"] for answer in answers}

    def _fetch_revision_masks(self, case_id: str) -> dict[int, np.ndarray]:
        revisions = self._observer.call("GET", "/revisions", image=case_id)
        revision_ids = [revision["id"] for revision in revisions if revision["kind"] != "withdrawn"]
        for revision_id in set(revision_ids) - self._revision_masks.keys():
            self._revision_masks[revision_id] = self._observer.download_revision(revision_id)
        return {revision_id: self._revision_masks[revision_id] for revision_id in revision_ids}

    def _restart_server(self) -> None:
        self._server.restart()
        self._steps_since_restart = 0
        # Every revision is downloaded and compared again.
        self._revision_masks.clear()
        with StateReader(self._server.state_directory) as reader:
            assert reader.check() == []

    def _edit_mask(self, mask: np.ndarray, index: int) -> np.ndarray:
        """Return a copy of `mask` that differs in one voxel of the last slice, which `index` selects."""
        voxel = (*np.unravel_index(index, mask.shape[:2]), -1)
        edited_mask = mask.copy()
        edited_mask[voxel] = 0 if mask[voxel] else min(self._server.client.labels.values())
        return edited_mask

    def _write_new_scan(self, case_id: str) -> None:
        image = add_noise(self._image, next(self._noise_seeds))
        _save_atomically(image, self._studies_directory / f"{case_id}.nii.gz")

    def _get_label_path(self, case_id: str) -> Path:
        return self._studies_directory / f"labels/final/{case_id}.nii.gz"


def run_state_machine(
    image: nibabel.Nifti1Image,
    conf: Mapping[str, object],
    step_count: int,
    on_progress: Callable[[Counter], object] = lambda step_counts: None,
) -> Counter:
    """Run seeded examples until at least `step_count` steps are done, with a SIGKILL among them.

    Args:
        image: A scan of at least 45 x 37 x 5 voxels.
        conf: The server's options.
        step_count: The least number of steps.
        on_progress: Called with the counts so far, after every few examples.

    Returns:
        The number of steps by name.

    Raises:
        AssertionError: If an invariant fails. Its notes list the steps.
    """
    step_counts: Counter = Counter()
    # Shrinking is off, since background learning and kills make an example's timing unrepeatable.
    machine_settings = settings(
        max_examples=3,
        stateful_step_count=STEPS_PER_EXAMPLE,
        phases=[Phase.generate],
        deadline=None,
        database=None,
        derandomize=False,
        suppress_health_check=list(HealthCheck),
    )
    for example_seed in itertools.count():
        # Hypothesis disables a random subset of the rules in each example, so a short run may lack a kill.
        has_kill = any(step_name.startswith("SIGKILL") for step_name in step_counts)
        if step_counts.total() >= step_count and has_kill:
            break
        create_machine = seed(example_seed)(lambda: TwoExpertMachine(image, conf, step_counts))
        run_state_machine_as_test(create_machine, settings=machine_settings)
        on_progress(step_counts)
    return step_counts


def _select(choices: Sequence[T], index: int) -> T:
    return choices[index % len(choices)]


def _save_atomically(image: nibabel.Nifti1Image, path: Path) -> None:
    with replace_atomically(path) as temporary_path:
        nibabel.save(image, temporary_path)
