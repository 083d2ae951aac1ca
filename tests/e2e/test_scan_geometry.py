"""A viewer that reads through ITK shows each mask on its image, and can submit it."""

import json

import nibabel
import numpy as np
import pytest
import requests
import SimpleITK

from adaptlabel.io.images import read_scan
from adaptlabel.io.itk import convert_itk_image
from support import scan_files
from support.helpers import TINY_MODEL, TINY_STUDIES, run_server

CASE_IDS = ["forms", "microns", "centimeters", "tilted"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    studies = tmp_path_factory.mktemp("studies")
    scan = read_scan(TINY_STUDIES / "a.nii.gz")
    image = nibabel.Nifti1Image(scan.voxels, nibabel.affines.from_matvec(np.eye(3), [36, 0, 0]) @ scan.affine)
    image.header.set_qform(scan.affine, code=1)
    nibabel.save(image, studies / "forms.nii")
    scan_files.save_image(studies / "microns.nii", scan.voxels, scan.affine, unit="um")
    scan_files.save_image(studies / "centimeters.nrrd", scan.voxels, scan.affine, unit="cm")
    tilted_affine = scan.affine @ (np.eye(4) + np.diag([0, 0.4, 0], k=1))
    scan_files.save_series(studies / "tilted", scan_files.create_series(scan.voxels, tilted_affine))
    with run_server(studies, tmp_path_factory.mktemp("server") / "state", model=TINY_MODEL) as client:
        yield client


def download_mask(server, case_id, path):
    form = {"params": (None, json.dumps({"questions": 0, "result_extension": ".nrrd"}))}
    response = requests.post(f"{server.url}/infer/odes", params={"image": case_id, "output": "image"}, files=form)
    path.write_bytes(response.content)
    return SimpleITK.ReadImage(path)


@pytest.mark.parametrize("case_id", CASE_IDS)
def test_mask_overlays_served_image(server, tmp_path, case_id):
    query = {"image": case_id}
    image_path = tmp_path / requests.get(f"{server.url}/datastore/image/info", params=query).json()["name"]
    image_path.write_bytes(requests.get(f"{server.url}/datastore/image", params=query).content)
    image = convert_itk_image(SimpleITK.ReadImage(image_path))
    mask = convert_itk_image(download_mask(server, case_id, tmp_path / "mask.nrrd"))
    assert mask.shape == image.shape
    np.testing.assert_allclose(mask.affine, image.affine, atol=1e-3)


@pytest.mark.parametrize("case_id", CASE_IDS)
def test_untouched_submission_answers_nothing(server, tmp_path, case_id):
    mask = download_mask(server, case_id, tmp_path / "mask.nrrd")
    assert SimpleITK.GetArrayFromImage(mask).any()
    SimpleITK.WriteImage(mask, tmp_path / "label.nii.gz")
    form = {"label": ("label.nii.gz", (tmp_path / "label.nii.gz").read_bytes()), "params": (None, "{}")}
    response = requests.put(f"{server.url}/datastore/label", params={"image": case_id}, files=form)
    assert response.json().get("answered_voxels") == 0, response.text
