"""Make the pictures in docs/images from the synthetic sample data.

Run `PYTHONPATH=tests:benchmarks python docs/screenshots.py [review-page] [ohif]`.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

from adaptlabel.io.images import read_scan
from adaptlabel.utils.resources import SAMPLE_DATA_DIRECTORY
from harness.page_annotator import PageAnnotator
from harness.page_driver import ReviewPage
from support.helpers import run_server
from support.viewers import OhifViewer, open_browser, run_orthanc, write_dicom_series

IMAGE_DIRECTORY = Path(__file__).with_name("images")
SCAN_DIRECTORY = SAMPLE_DATA_DIRECTORY / "synthetic"
CASE_ID = "synthetic_2"
ROUND_SIZE = 16


def answer_round(review_page: ReviewPage, case_id: str) -> None:
    """Open `case_id`, answer one round from its ground truth, and show the learned mask."""
    review_page.open(case_id)
    ground_truth = read_scan(SCAN_DIRECTORY / f"labels/final/{case_id}.nii.gz").voxels
    annotator = PageAnnotator(review_page, ground_truth.astype(np.uint8))
    for _ in range(ROUND_SIZE):
        annotator.answer_question(duration_seconds=0)
    annotator.show_learned_mask()


def save_screenshot(review_page: ReviewPage, name: str) -> None:
    """Save the page as the picture `name`, once it has all of its data."""
    review_page.wait_for("app.session.image.isComplete")
    review_page.page.wait_for_timeout(2000)
    review_page.page.screenshot(path=IMAGE_DIRECTORY / f"{name}.png")


def capture_review_page(directory: Path) -> None:
    """Picture the last update's changes, and a question. Working files go to `directory`."""
    shutil.copytree(SCAN_DIRECTORY, directory / "studies", ignore=shutil.ignore_patterns("labels"))
    with run_server(directory / "studies", directory / "state") as server, open_browser(1440, 860) as page:
        page.add_init_script('localStorage.expert = "simulated"')
        review_page = ReviewPage(page, server.url)
        answer_round(review_page, "synthetic_1")
        review_page.approve()
        answer_round(review_page, "synthetic_3")
        review_page.press("v", "t", "h")
        review_page.click("[data-tab=edits]")
        save_screenshot(review_page, "review-changes")

        review_page.open(CASE_ID)
        mask = review_page.read_mask()
        while len(np.unique(mask[:, :, review_page.get_question().center[2]])) < len(np.unique(mask)):
            review_page.press("s")
        save_screenshot(review_page, "review")


def capture_ohif(directory: Path) -> None:
    """Picture OHIF with a mask and its questions. Working files go to `directory`."""
    scan = read_scan(SCAN_DIRECTORY / f"{CASE_ID}.nii.gz")
    paths, study_uid, series_uid = write_dicom_series(scan, directory / "series")
    with (
        run_orthanc(directory / "archive", paths) as archive,
        run_server(archive.url, directory / "state") as server,
        open_browser() as page,
    ):
        viewer = OhifViewer(page, server.url, study_uid)
        viewer.run_model("odes_review")
        result = server.segment_case(series_uid)
        class_counts = [len(np.unique(result.mask[:, :, patch.center[2]])) for patch in result.query_patches]
        viewer.scroll_to_voxel(result.query_patches[int(np.argmax(class_counts))].center)
        page.screenshot(path=IMAGE_DIRECTORY / "ohif.png")


if __name__ == "__main__":
    capture_functions = {"review-page": capture_review_page, "ohif": capture_ohif}
    for name in sys.argv[1:] or capture_functions:
        with tempfile.TemporaryDirectory() as temporary_directory:
            capture_functions[name](Path(temporary_directory))
