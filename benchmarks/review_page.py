"""The review page in a real browser: python benchmarks/review_page.py [waiting] [large-scan] [worklist] [actions].

It needs Playwright, and `chromium` on the PATH.
"""

import shutil
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import nibabel
import numpy as np
from playwright.sync_api import sync_playwright

import adaptlabel
from harness import workloads
from harness.page_annotator import PageAnnotator
from harness.page_driver import TIMEOUT_MS, ReviewPage
from harness.paths import DATA_DIRECTORY
from harness.tables import print_table, run_tables

PHASE_DIRECTORY = DATA_DIRECTORY / "chaos/t1_out"
PHASE_CASE = "chaos_02"
QUESTION_COUNT = 48
SECONDS_PER_QUESTION = 1.5
TARGET_DICE = 95
FRAME_COUNT = 150
WORKLIST_CASE_COUNT = 5000

# For each key press, records the time until a frame shows a question with its slice.
_RECORD_WAITS = """
    window.waitsMs = [];
    let keyTime = null;
    addEventListener("keydown", (event) => (keyTime ??= event.timeStamp), true);
    app.addRenderers(() => {
        const { questionPlane } = app.session.geometry;
        const question = app.questions.current;
        if (keyTime === null || !question) return;
        if (!app.session.image.hasSlice(questionPlane, question.center[questionPlane.normalAxis])) return;
        window.waitsMs.push(performance.now() - keyTime);
        keyTime = null;
    });
"""
# Sends one wheel or pointer event in each frame, and returns the frames per second.
_MEASURE_FRAME_RATE = """
    const { element } = app.viewer.mainViewport;
    const { left, top, width, height } = element.getBoundingClientRect();
    const startTime = performance.now();
    for (let frame = 0; frame < argument.frameCount; frame++) {
        const clientX = left + width * (0.5 + 0.3 * Math.cos(frame / 25));
        const clientY = top + height * (0.5 + 0.3 * Math.sin(frame / 25));
        const isWheel = argument.type === "wheel";
        element.dispatchEvent(
            isWheel ? new WheelEvent("wheel", { deltaY: 100 }) : new PointerEvent("pointermove", { clientX, clientY }),
        );
        await new Promise(requestAnimationFrame);
    }
    return (1000 * argument.frameCount) / (performance.now() - startTime);
"""


@contextmanager
def open_review_page(studies: Path) -> Iterator[ReviewPage]:
    """Serve `studies` with the bundled model, and yield a browser tab for its page."""
    with workloads.run_server(studies) as client, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1440, "height": 860})
        page.set_default_timeout(TIMEOUT_MS)
        yield ReviewPage(page, client.url)


@contextmanager
def open_phase_case() -> Iterator[PageAnnotator]:
    """Yield a simulated annotator in front of the first case of the `phase` stream, on a new state."""
    studies = workloads.create_temporary_directory()
    shutil.copy(PHASE_DIRECTORY / f"{PHASE_CASE}.nii.gz", studies)
    ground_truth = adaptlabel.read_scan(PHASE_DIRECTORY / f"labels/final/{PHASE_CASE}.nii.gz").voxels
    with open_review_page(studies) as review_page:
        review_page.open(PHASE_CASE)
        yield PageAnnotator(review_page, ground_truth.astype(np.uint8))


def report_waiting() -> None:
    """Time how long an annotator who answers at a steady pace waits for the next question."""
    with open_phase_case() as annotator:
        review_page = annotator.review_page
        review_page.run_script(_RECORD_WAITS)
        initial_dice = annotator.compute_dice()
        for _ in range(QUESTION_COUNT):
            annotator.answer_question(SECONDS_PER_QUESTION)
        waits_ms = review_page.run_script("return window.waitsMs")
        row = [len(waits_ms), f"{sum(waits_ms) / 1000:.2f}", statistics.median(waits_ms), float(max(waits_ms))]
        row += [initial_dice, annotator.compute_dice()]
    header = ["Keys", "Total wait (s)", "Median (ms)", "Worst (ms)", "First-look Dice", "Dice on screen at the end"]
    print_table(f"{QUESTION_COUNT} questions at {SECONDS_PER_QUESTION} s each", header, [row])


def measure_frames(review_page: ReviewPage, event_type: str) -> str:
    """Return the frame rate under `event_type` events, and the browser's CPU time, which other load affects less."""
    session = review_page.page.context.browser.new_browser_cdp_session()

    def get_cpu_seconds() -> float:
        return sum(process["cpuTime"] for process in session.send("SystemInfo.getProcessInfo")["processInfo"])

    initial_cpu_seconds = get_cpu_seconds()
    frame_rate = review_page.run_script(_MEASURE_FRAME_RATE, {"type": event_type, "frameCount": FRAME_COUNT})
    cpu_ms = 1000 * (get_cpu_seconds() - initial_cpu_seconds) / FRAME_COUNT
    return f"{frame_rate:.0f} frames/s, {cpu_ms:.0f} ms of CPU a frame"


def report_large_scan() -> None:
    """Time the first slice, scrolling and painting on a scan of 512 x 512 x 400 voxels."""
    with open_review_page(workloads.create_studies("CT-sized")) as review_page:
        # The first visit makes sure that the server has the mask.
        review_page.open("CT-sized")
        review_page.wait_for("app.session.image.isComplete")
        start_time = time.perf_counter()
        review_page.open("CT-sized")
        rows = [["Page load to the first slice with its mask (s)", f"{time.perf_counter() - start_time:.2f}"]]
        review_page.wait_for("app.session.image.isComplete")
        rows.append(["Page load to the whole volume (s)", f"{time.perf_counter() - start_time:.2f}"])
        review_page.press("b", "g")
        for plane_name in ("axial", "coronal", "sagittal"):
            review_page.scroll_to((330, 330, 280))
            rows.append([f"Scrolling, {plane_name}", measure_frames(review_page, "wheel")])
            review_page.press("p")
        review_page.start_drag((256, 256, 200))
        rows.append(["Painting", measure_frames(review_page, "pointer")])
    print_table("A 512 x 512 x 400 scan", ["Measure", "Value"], rows)


def report_worklist() -> None:
    """Time opening and searching a worklist of 5,000 cases, while the server is still scoring them."""
    studies = workloads.create_studies("small")
    with open_review_page(studies) as review_page:
        review_page.open("small")
        page = review_page.page
        template = workloads.create_temporary_directory() / "template.nii.gz"
        nibabel.save(nibabel.load(studies / "small.nii.gz").slicer[::4, ::4, ::4], template)
        for number in range(WORKLIST_CASE_COUNT - 1):
            shutil.copy(template, studies / f"case_{number:04}.nii.gz")
        review_page.press("n")
        start_time = time.perf_counter()
        page.keyboard.press("w")
        review_page.wait_for('document.getElementById("worklist-range").textContent.endsWith("of 5,000")')
        rows = [["Open", f"{1000 * (time.perf_counter() - start_time):.0f}"]]
        start_time = time.perf_counter()
        page.fill("#worklist-search", "case_4321")
        review_page.wait_for('document.getElementById("worklist-range").textContent.endsWith("of 1")')
        rows.append(["Search", f"{1000 * (time.perf_counter() - start_time):.0f}"])
    print_table(f"A worklist of {WORKLIST_CASE_COUNT:,} cases", ["Action", "Time (ms)"], rows)


def run_to_target_dice(name: str, use_all_tools: bool) -> list[object]:
    """Return the row `name`: paint to the target Dice, after answers and clicks if `use_all_tools`."""
    with open_phase_case() as annotator:
        initial_dice = annotator.compute_dice()
        if use_all_tools:
            for _ in range(QUESTION_COUNT):
                annotator.answer_question(SECONDS_PER_QUESTION)
            annotator.show_learned_mask()
            annotator.click_errors(TARGET_DICE)
        unpainted_dice = annotator.compute_dice()
        annotator.paint_errors(TARGET_DICE)
        counts = annotator.action_counts
        row = [name, initial_dice, counts["key"], counts["click"], unpainted_dice, counts["stroke"], counts.total()]
        return [*row, f"{annotator.stroke_length_voxels:,}", annotator.compute_dice()]


def report_actions() -> None:
    """Count the actions that take a real case from its first look to the target Dice."""
    strategies = [("Brush only", False), ("Answers, clicks, brush", True)]
    header = [
        "Tools",
        "First look",
        "Keys",
        "Clicks",
        "Dice then",
        "Strokes",
        "Actions",
        "Voxels dragged",
        "Final Dice",
    ]
    rows = (run_to_target_dice(*strategy) for strategy in strategies)
    print_table(f"{PHASE_CASE} to a Dice of {TARGET_DICE}", header, rows)


if __name__ == "__main__":
    run_tables(report_waiting, report_large_scan, report_worklist, report_actions)
