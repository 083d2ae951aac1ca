"""Test cases with known masks, and what the page's tests read from the server."""

import base64
import csv
import io

import nibabel
import numpy as np
import requests
from PIL import Image

from adaptlabel.io.images import read_scan
from support.helpers import save_nifti

LIVER = 1
SPLEEN = 2
PHANTOM_SHAPE = (64, 64, 6)
PHANTOM_AFFINE = np.diag([-2.0, -2.0, 5.0, 1.0])
LIVER_BLOCK = np.s_[10:30, 10:30, 1:5]
SPLEEN_BLOCK = np.s_[30:40, 10:30, 1:5]
LIVER_ISLAND = np.s_[50:53, 50:53, 2:3]
UNLABELED_BLOCK = np.s_[14:26, 40:52, 2:4]


def create_phantom_label():
    label = np.zeros(PHANTOM_SHAPE, np.uint8)
    label[LIVER_BLOCK] = LIVER
    label[LIVER_ISLAND] = LIVER
    label[SPLEEN_BLOCK] = SPLEEN
    return label


def write_labeled_case(studies, case_id, voxels, label, affine):
    save_nifti(studies / f"labels/final/{case_id}.nii.gz", label, affine)
    save_nifti(studies / f"{case_id}.nii.gz", voxels, affine)


def write_phantom(studies, case_id):
    """Write a scan of bright blocks, with a label that misses `UNLABELED_BLOCK`."""
    label = create_phantom_label()
    voxels = np.random.default_rng(0).normal(20, 2, PHANTOM_SHAPE) + 80.0 * label
    voxels[UNLABELED_BLOCK] += 80
    write_labeled_case(studies, case_id, voxels.astype(np.int16), label, PHANTOM_AFFINE)


def read_label_file(server, case_id):
    return read_scan(server.studies / f"labels/final/{case_id}.nii.gz").voxels


def get_json(server, path, **query):
    response = requests.get(f"{server.url}{path}", params=query)
    response.raise_for_status()
    return response.json()


def list_annotations(server, case_id):
    return get_json(server, "/answers", image=case_id)


def get_case_status(server, case_id):
    return get_json(server, "/case", image=case_id)["status"]


def read_csv_rows(server):
    text = requests.get(f"{server.url}/review/volumes.csv").content.decode("utf-8-sig")
    return {row["case"]: row for row in csv.DictReader(io.StringIO(text))}


def download_mask(review_page, directory):
    with review_page.page.expect_download() as download:
        review_page.press("d")
    path = directory / download.value.suggested_filename
    download.value.save_as(path)
    return np.asarray(nibabel.load(path).dataobj)


def set_name(review_page, name):
    with review_page.page.expect_response(
        lambda response: "/lease" in response.url and response.request.method == "POST"
    ):
        review_page.page.fill("#annotator-name", name)
        review_page.page.keyboard.press("Enter")
    review_page.wait_for(f"app.monitor.state.annotator === {name!r}")


def accept_confirmation(review_page):
    review_page.page.click("#confirm-accept")
    review_page.page.wait_for_selector("#confirm-dialog", state="hidden")
    review_page.run_script("await new Promise(requestAnimationFrame)")
    review_page.wait_until_ready()


def read_canvas(review_page, selector="#main-view canvas.slice"):
    """Return the canvas's pixels, shape (height, width, 3)."""
    data_url = review_page.page.locator(selector).evaluate("(canvas) => canvas.toDataURL()")
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(data_url.split(",")[1]))).convert("RGB")).astype(int)


def prepare_update(review_page):
    """Answer against the mask until a learned mask waits to be shown."""
    review_page.press("2", "2", "2", "v")
    review_page.wait_for("app.updater.hasUpdate")
    review_page.wait_until_ready()
