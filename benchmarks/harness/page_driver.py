"""Driving the review page in a real browser. The page's tests use this too."""

import base64
import json
import zlib
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlencode

import numpy as np
from playwright.sync_api import Page

from adaptlabel.data.annotations import Annotations
from adaptlabel.data.candidate_outlines import CLASS_KEY_COUNT
from adaptlabel.data.query_patch import QueryPatch

Voxel = Sequence[int]

_WAIT_UNTIL_READY = """(timeoutMs) => new Promise((resolve, reject) => {
    const check = () => document.body.dataset.state === "ready" && resolve();
    new MutationObserver(check).observe(document.body, { attributeFilter: ["data-state"] });
    setTimeout(() => reject(new Error(`The page's state is ${document.body.dataset.state}.`)), timeoutMs);
    check();
})"""
_LOCATE_VOXELS = """
    const viewport = app.viewer.mainViewport;
    const { left, top } = viewport.element.getBoundingClientRect();
    const points = argument.map((voxel) => viewport.transform.transformPoint(viewport.plane.toPoint(voxel)));
    return points.map(({ x, y }) => [left + x, top + y]);
"""
_READ_MASK = """
    const stream = new Blob([app.session.mask.values]).stream().pipeThrough(new CompressionStream("deflate"));
    const reader = new FileReader();
    reader.readAsDataURL(await new Response(stream).blob());
    await new Promise((resolve) => (reader.onload = resolve));
    return [reader.result.split(",")[1], app.session.geometry.shape];
"""
_READ_ALTERNATIVES = """
    const { outlines } = app.questions;
    const length = outlines?.alternativeCount ?? 0;
    return JSON.stringify([outlines?.voxels, Array.from({ length }, (_, index) => [...outlines.getValues(index)])]);
"""
TIMEOUT_MS = 180_000


class ReviewPage:
    """The review page of the server at `url`, in the browser tab `page`."""

    def __init__(self, page: Page, url: str) -> None:
        self.page = page
        self.url = url

    def open(self, case_id: str | None = None) -> None:
        """Load the page with `case_id`, or with the next case."""
        query = f"?{urlencode({'case': case_id})}" if case_id else ""
        self.page.goto(f"{self.url}/review{query}")
        self.wait_until_ready()

    def wait_until_ready(self) -> None:
        """Wait until the page has drawn its state, and the server has acknowledged every change."""
        self.page.evaluate(_WAIT_UNTIL_READY, TIMEOUT_MS)

    def run_script(self, body: str, argument: object = None) -> Any:
        """Run the JavaScript statements `body`, which can use the page's `app` and `argument`."""
        script = f'async (argument) => {{ const {{ app }} = await import("/review/page/main.js"); {body} }}'
        return self.page.evaluate(script, argument)

    def wait_for(self, expression: str) -> None:
        """Wait until the JavaScript `expression`, which can use `app`, is true."""
        self.run_script(
            f"""
            const deadline = performance.now() + {TIMEOUT_MS};
            while (!({expression})) {{
                if (performance.now() > deadline) throw new Error(`Timed out: ${{argument}}`);
                await new Promise((resolve) => setTimeout(resolve, 20));
            }}""",
            expression,
        )

    def press(self, *keys: str) -> None:
        """Press each of `keys`, and wait for its effect."""
        for key in keys:
            self.page.keyboard.press(key)
            self.wait_until_ready()

    def click(self, selector: str) -> None:
        """Click the element `selector`, and wait for the effect."""
        self.page.click(selector)
        self.wait_until_ready()

    def read_mask(self) -> np.ndarray:
        """Return the mask on screen, shape (I, J, K)."""
        content, shape = self.run_script(_READ_MASK)
        voxels = bytearray(zlib.decompress(base64.b64decode(content)))
        return np.frombuffer(voxels, np.uint8).reshape(shape, order="F")

    def get_question(self) -> QueryPatch | None:
        """Return the question on screen."""
        fields = self.run_script("return app.questions.current && { ...app.questions.current, outlines: null }")
        return fields and QueryPatch.from_json(fields)

    def read_alternatives(self) -> dict[str, Annotations]:
        """Return the voxels and labels in the picture of each alternative outline, by its key."""
        voxels, pictures = json.loads(self.run_script(_READ_ALTERNATIVES))
        return {
            str(digit): Annotations(np.array(voxels), np.array(labels, np.uint8))
            for digit, labels in enumerate(pictures, start=CLASS_KEY_COUNT)
        }

    def get_crosshair(self) -> tuple[int, ...]:
        """Return the voxel at the crosshair."""
        return tuple(self.run_script("return app.viewer.crosshair"))

    def scroll_to(self, voxel: Voxel) -> None:
        """Show the slice of `voxel` in the main view with the slice slider."""
        normal_axis = self.run_script("return app.viewer.mainViewport.plane.normalAxis")
        self.page.locator("#slice-index").fill(str(voxel[normal_axis]))
        self.page.locator("#slice-index").blur()
        self.wait_until_ready()

    def locate_voxels(self, voxels: Sequence[Voxel]) -> list[tuple[float, float]]:
        """Return the screen position of each of `voxels` in the main view."""
        return self.run_script(_LOCATE_VOXELS, np.asarray(voxels).tolist())

    def start_drag(self, *voxels: Voxel) -> None:
        """Press the left button on the first of `voxels`, which share a slice, and move over the others."""
        self.scroll_to(voxels[0])
        first_position, *other_positions = self.locate_voxels(voxels)
        self.page.mouse.move(*first_position)
        self.page.mouse.down()
        for position in other_positions:
            self.page.mouse.move(*position)

    def drag(self, *voxels: Voxel) -> None:
        """Drag over `voxels`, or click if there is only one, and wait for the effect."""
        self.start_drag(*voxels)
        self.page.mouse.up()
        self.wait_until_ready()

    def approve(self) -> None:
        """Look at the mask for as long as the page demands, and approve it."""
        self.wait_for("app.session.hasBeenSeen")
        self.press("a")
