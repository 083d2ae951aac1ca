"""A server whose studies are in a real DICOMweb archive."""

import hashlib
import io
from types import SimpleNamespace

import numpy as np
import pydicom
import pydicom_seg
import pytest
import requests
import SimpleITK

from adaptlabel.io.images import read_scan
from server_trials.http_annotator import HttpAnnotator, decode_nifti
from support.helpers import TINY_LABELS, TINY_STUDIES, wait_until
from support.tiny_server import create_tiny_server
from support.viewers import run_orthanc, write_dicom_series

POINT = (3, 3, 3)


def write_series(directory, case_id, **attributes):
    paths, study_uid, series_uid = write_dicom_series(
        read_scan(TINY_STUDIES / f"{case_id}.nii.gz"), directory / case_id, **attributes
    )
    return SimpleNamespace(paths=paths, study_uid=study_uid, uid=series_uid)


def fetch_segmentations(archive):
    query = {"Level": "Instance", "Query": {"Modality": "SEG"}}
    instance_ids = requests.post(f"{archive.root}/tools/find", json=query).json()
    contents = [requests.get(f"{archive.root}/instances/{instance_id}/file").content for instance_id in instance_ids]
    return [pydicom.dcmread(io.BytesIO(content)) for content in contents]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """One study with two T1 series, and one with a T1 series and a T2 series that the filter excludes."""
    directory = tmp_path_factory.mktemp("archive")
    first = write_series(directory, "a", SeriesDescription="T1 in phase")
    second = write_series(directory, "b", SeriesDescription="T1 out of phase", StudyInstanceUID=first.study_uid)
    single = write_series(directory, "c", SeriesDescription="T1", PatientID="other")
    excluded = write_series(
        directory, "d", SeriesDescription="T2", PatientID="other", StudyInstanceUID=single.study_uid
    )
    paths = first.paths + second.paths + single.paths + excluded.paths
    with (
        run_orthanc(directory / "archive", paths) as archive,
        create_tiny_server(directory, archive.url, series_description="t1") as server,
    ):
        annotator = HttpAnnotator(server.url, "first")
        yield SimpleNamespace(server=server, annotator=annotator, first=first, second=second, single=single)


def follow_ohif_link(site, query, referer=""):
    url = f"{site.server.url}/ohif/monai-label?client_id=first&{query}"
    return requests.get(url, headers={"Referer": referer}, allow_redirects=False).headers.get("location")


def build_link(series):
    return f"/ohif/monai-label?SeriesInstanceUIDs={series.uid}&StudyInstanceUIDs={series.study_uid}"


def test_series_filter_selects_cases(site):
    cases = site.annotator.call("GET", "/cases")

    assert {case["image"] for case in cases} == {site.first.uid, site.second.uid, site.single.uid}


def test_case_has_patient_details(site):
    details = site.annotator.call("GET", "/case", image=site.single.uid)["details"]

    assert (details["PatientID"], details["StudyDate"], details["SeriesDescription"]) == ("other", "20000101", "T1")


def test_case_links_to_its_series(site):
    assert site.annotator.call("GET", "/case", image=site.second.uid)["ohif_url"] == build_link(site.second)


def test_study_with_one_case_opens_that_series(site):
    assert follow_ohif_link(site, f"StudyInstanceUIDs={site.single.study_uid}") == build_link(site.single)


def test_link_to_series_overrides_lease(site):
    site.annotator.call("POST", "/lease", image=site.first.uid)

    assert follow_ohif_link(site, build_link(site.second).partition("?")[2]) is None


def test_next_sample_in_same_study_opens_leased_series(site):
    site.annotator.call("POST", "/lease", image=site.first.uid)
    previous_link = build_link(site.second)

    location = follow_ohif_link(site, previous_link.partition("?")[2], referer=site.server.url + previous_link)

    assert location == build_link(site.first)


def test_converted_series_has_checksum(site):
    sample = site.annotator.call("POST", "/activelearning/odes")

    content = site.annotator.send("GET", "/datastore/image", image=sample["id"]).content

    assert sample["checksum"] == f"SHA256:{hashlib.sha256(content).hexdigest()}"


def test_proxy_forwards_query(site):
    studies = requests.get(f"{site.server.url}/proxy/dicom/qido/studies?PatientID=other").json()

    assert [pydicom.Dataset.from_json(study).StudyInstanceUID for study in studies] == [site.single.study_uid]


def test_proxy_serves_only_dicomweb_paths(site):
    assert requests.get(f"{site.server.url}/proxy/dicom/qido/studies/%2e%2e/%2e%2e/system").status_code == 404


@pytest.fixture(scope="module")
def outage(tmp_path_factory):
    """A case is answered and approved while the archive is down. The server restarts, and then the archive."""
    directory = tmp_path_factory.mktemp("outage")
    series = write_series(directory, "a")
    with (
        run_orthanc(directory / "archive", series.paths) as archive,
        create_tiny_server(directory, archive.url) as server,
    ):
        annotator = HttpAnnotator(server.url, "first")
        annotator.open_case(series.uid)
        archive.kill()
        view = annotator.click(series.uid, spleen=[POINT])
        approval = annotator.approve(view)
        wait_until(lambda: annotator.call("GET", "/archive/queue")[0]["attempts"])
        record = SimpleNamespace(series=series, mask=view.mask, approval=approval)
        record.next_sample = annotator.send("POST", "/activelearning/odes")
        record.label = annotator.send("GET", "/datastore/label", label=series.uid, tag="final")

        server.restart()
        record.log = server.log_path.read_text()
        record.queue = annotator.call("GET", "/archive/queue")
        record.csv = annotator.send("GET", "/review/volumes.csv").content.decode("utf-8-sig")

        archive.start()
        annotator.call("POST", "/archive/retry")
        wait_until(lambda: not annotator.call("GET", "/archive/queue"))
        annotator.call("POST", "/reload")
        record.datastore = annotator.call("GET", "/datastore/")
        [record.segmentation] = fetch_segmentations(archive)
    return record


def test_answer_is_stored_during_outage(outage):
    assert outage.mask[POINT] == 2


def test_approval_succeeds_during_outage(outage):
    assert outage.approval.ok, outage.approval.text


def test_label_is_local_during_outage(outage):
    assert (np.asarray(decode_nifti(outage.label.content).dataobj) == outage.mask).all()


def test_next_sample_names_outage(outage):
    assert (outage.next_sample.status_code, "archive" in outage.next_sample.text) == (424, True)


def test_startup_names_outage(outage):
    assert "Warning: The DICOMweb archive does not answer" in outage.log


def test_log_names_no_series(outage):
    assert outage.series.uid not in outage.log


def test_queue_survives_restart(outage):
    assert [entry["image"] for entry in outage.queue] == [outage.series.uid]


def test_queue_names_cause(outage):
    assert "archive" in outage.queue[0]["error"]


def test_csv_has_rows_during_outage(outage):
    assert outage.series.uid in outage.csv


def test_datastore_counts_approved_series(outage):
    assert (outage.datastore["total"], outage.datastore["completed"]) == (1, 1)


def test_segmentation_references_its_series(outage):
    assert outage.segmentation.ReferencedSeriesSequence[0].SeriesInstanceUID == outage.series.uid


def test_segmentation_names_its_segments(outage):
    assert [segment.SegmentLabel for segment in outage.segmentation.SegmentSequence] == list(TINY_LABELS)


def test_segmentation_equals_approved_mask(outage):
    stored_mask = SimpleITK.GetArrayFromImage(pydicom_seg.MultiClassReader().read(outage.segmentation).image).T
    slice_indices = np.flatnonzero(outage.mask.any(axis=(0, 1)))

    assert (stored_mask == outage.mask[:, :, slice_indices[0] : slice_indices[-1] + 1]).all()
