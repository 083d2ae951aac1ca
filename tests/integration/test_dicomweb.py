"""Faults of archives that Orthanc cannot produce, on a loopback mock."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from urllib3.util import retry

from adaptlabel.engine.factory import create_engine
from adaptlabel.io import dicomweb
from adaptlabel.io.dicom_output import ResultProvenance
from adaptlabel.io.dicomweb import DicomWebSource
from adaptlabel.io.dicomweb_client import ArchiveSettings, IncompleteSeriesError
from adaptlabel.io.images import read_scan
from adaptlabel.methods.registry import create_method
from adaptlabel.utils.errors import InputError, NotFoundError, ServiceUnavailableError
from support.archives import build_multipart_response, run_mock_archive
from support.method_references import load_tiny_model
from support.scan_files import LABELS, MASK, VOXELS, create_dataset, create_series


@pytest.fixture
def archive():
    with run_mock_archive() as archive:
        yield archive


@pytest.fixture
def case_id(archive):
    return archive.add_series(create_series())


@pytest.fixture
def source(archive, tmp_path):
    return DicomWebSource(archive.url, tmp_path / "cache", settings=ArchiveSettings(backoff_seconds=0))


def intercept_retrievals(archive, response, case_id=""):
    archive.intercept = lambda request: response if request.is_retrieval and case_id in request.resource else None


def intercept_first(archive, responses):
    archive.intercept = lambda request: responses.pop(0) if responses else None


def add_twelve_series(archive):
    all_attributes = [{"StudyInstanceUID": f"2.25.1{day}", "StudyDate": f"202001{day}"} for day in range(10, 22)]
    return {archive.add_series(create_series(VOXELS[:, :, :2], **attributes)) for attributes in all_attributes}


def store_label(source, case_id, scan):
    source.store_label(case_id, MASK, scan, LABELS, ResultProvenance("model"))


def build_store_response(status, content_type="application/dicom+json", **attributes):
    return status, {"Content-Type": content_type}, json.dumps(create_dataset(**attributes).to_json_dict()).encode()


@pytest.mark.parametrize("reports_counts", [True, False])
@pytest.mark.parametrize("page_size", [None, 5])
@pytest.mark.parametrize("honors_offset", [True, False])
def test_all_series_are_listed(archive, source, honors_offset, page_size, reports_counts):
    archive.honors_offset = honors_offset
    archive.page_size = page_size
    archive.reports_counts = reports_counts
    expected = add_twelve_series(archive)

    source.refresh()

    assert set(source.list_case_ids()) == expected


@pytest.mark.parametrize(("honors_offset", "max_request_count"), [(True, 4), (False, 9)])
def test_listing_needs_few_requests(archive, source, honors_offset, max_request_count):
    archive.honors_offset = honors_offset
    add_twelve_series(archive)

    source.refresh()

    assert len(archive.requests) <= max_request_count


@pytest.mark.filterwarnings("ignore:Invalid value for VR UI")
def test_series_with_invalid_uid_is_left_out(archive, case_id, source):
    archive.add_series(create_series(SeriesInstanceUID="../outside"))

    source.refresh()

    assert source.list_case_ids() == [case_id]


def test_invalid_case_id_is_not_sent(archive, source):
    with pytest.raises(NotFoundError):
        source.locate("1.2*")

    assert archive.requests == []


@pytest.fixture(params=["status 206", "status 200", "without counts"])
def partial_response(request, archive, case_id):
    archive.reports_counts = request.param != "without counts"
    return build_multipart_response(archive.series[case_id][:3], 206 if request.param == "status 206" else 200)


def test_partial_series_is_fetched_again(archive, case_id, source, partial_response):
    intercept_retrievals(archive, partial_response)
    with pytest.raises(IncompleteSeriesError):
        source.locate(case_id)

    intercept_retrievals(archive, None)

    assert np.array_equal(read_scan(source.locate(case_id)).voxels, VOXELS)


def test_series_that_grows_during_download_is_whole(archive, source):
    datasets = create_series()
    case_id = archive.add_series(datasets[:3])

    def grow_after_response(request):
        response = archive.build_response(request)
        if request.is_retrieval:
            archive.add_series(datasets)
        return response

    archive.intercept = grow_after_response

    assert np.array_equal(read_scan(source.locate(case_id)).voxels, VOXELS)


def test_broken_download_is_not_cached(archive, case_id, source, tmp_path):
    status, headers, body = build_multipart_response(archive.series[case_id])
    intercept_retrievals(archive, (status, headers | {"Content-Length": len(body)}, body[:-500]))

    with pytest.raises(ServiceUnavailableError):
        source.locate(case_id)

    assert list((tmp_path / "cache").iterdir()) == []


def test_cached_series_opens_during_outage(archive, case_id, source, monkeypatch):
    monkeypatch.setattr(dicomweb, "CHECK_INTERVAL_SECONDS", 0)
    directory = source.locate(case_id)

    archive.intercept = lambda request: (502, {}, b"")

    assert source.locate(case_id) == directory


def test_cache_keeps_recent_series(archive, source, monkeypatch):
    monkeypatch.setattr(dicomweb, "MAX_CACHED_SERIES_COUNT", 2)

    directories = [source.locate(archive.add_series(create_series())) for _ in range(3)]

    assert [directory.exists() for directory in directories] == [False, True, True]


@pytest.mark.parametrize("status", [403, 404, 406, 500])
def test_refused_series_is_input_error(archive, case_id, source, status):
    intercept_retrievals(archive, (status, {}, b""))

    with pytest.raises(InputError, match=f"HTTP {status}"):
        source.locate(case_id)


@pytest.mark.parametrize("is_partial", [False, True])
def test_bad_series_fails_alone(archive, tmp_path, is_partial):
    bad_case_id = archive.add_series(create_series(SeriesInstanceUID="2.25.100"))
    good_case_id = archive.add_series(create_series(SeriesInstanceUID="2.25.200"))
    bad_response = build_multipart_response(archive.series[bad_case_id][:3], 206) if is_partial else (406, {}, b"")
    intercept_retrievals(archive, bad_response, bad_case_id)

    with create_engine(create_method("odes", load_tiny_model(), {}), archive.url, tmp_path / "state") as engine:
        assert engine.worklist.select_next_case().case_id == good_case_id


@pytest.mark.parametrize("requires_wildcard", [True, False])
def test_transfer_syntax_is_negotiated(archive, case_id, source, requires_wildcard):
    def refuse_other_syntax(request):
        has_wildcard = "transfer-syntax=*" in request.headers["Accept"]
        return (406, {}, b"") if request.is_retrieval and has_wildcard != requires_wildcard else None

    archive.intercept = refuse_other_syntax

    assert np.array_equal(read_scan(source.locate(case_id)).voxels, VOXELS)


@pytest.mark.parametrize(
    ("response", "expected_delays"),
    [
        ((503, {}, b""), [1, 2]),
        ((429, {}, b""), [1, 2]),
        ((429, {"Retry-After": 7}, b""), [7, 7, 7]),
        ((503, {"Retry-After": 3600}, b""), [30, 30, 30]),
    ],
)
def test_busy_archive_gets_backoff(archive, case_id, tmp_path, monkeypatch, response, expected_delays):
    delays = []
    monkeypatch.setattr(retry, "time", SimpleNamespace(sleep=delays.append))
    intercept_first(archive, [response] * 3)

    DicomWebSource(archive.url, tmp_path, settings=ArchiveSettings()).locate(case_id)

    assert delays == expected_delays


def test_retries_end(archive, source):
    archive.intercept = lambda request: (503, {}, b"")

    with pytest.raises(ServiceUnavailableError, match=r"does not answer \(HTTP 503\)"):
        source.refresh()

    assert len(archive.requests) == 5


def test_login_page_is_reported(archive, source):
    archive.intercept = lambda request: (200, {"Content-Type": "text/html"}, b"<html>Log in</html>")

    with pytest.raises(ServiceUnavailableError, match="not valid DICOMweb"):
        source.refresh()


@pytest.mark.parametrize(
    ("response", "expected_message"),
    [
        (build_store_response(202, FailedSOPSequence=[create_dataset(FailureReason=0xA700)]), "A700H"),
        (
            build_store_response(
                200, "application/dicom+json; charset=utf-8", FailedSOPSequence=[create_dataset(FailureReason=0x122)]
            ),
            "0122H",
        ),
        (build_store_response(409, FailedSOPSequence=[create_dataset(FailureReason=0x110)]), "HTTP 409"),
        ((202, {}, b""), "did not confirm"),
    ],
)
def test_failed_store_is_error(archive, case_id, source, response, expected_message):
    scan = read_scan(source.locate(case_id))
    archive.intercept = lambda request: response if request.command == "POST" else None

    with pytest.raises(ServiceUnavailableError, match=expected_message):
        store_label(source, case_id, scan)


def test_store_is_repeated_when_busy(archive, case_id, source):
    scan = read_scan(source.locate(case_id))
    responses = [(503, {}, b""), build_store_response(202, ReferencedSOPSequence=[create_dataset(WarningReason=1)])]
    archive.intercept = lambda request: responses.pop(0) if request.command == "POST" else None

    store_label(source, case_id, scan)

    first_body, second_body = (request.body for request in archive.requests if request.command == "POST")
    assert first_body == second_body != b""


def test_label_of_evicted_series_is_stored(archive, case_id, source):
    directory = source.locate(case_id)
    scan = read_scan(directory)
    shutil.rmtree(directory)

    store_label(source, case_id, scan)

    assert archive.requests[-1].command == "POST"


@pytest.mark.parametrize(
    ("url", "expected_message"),
    [("http://user:secret@127.0.0.1/", "MONAI_LABEL_DICOMWEB_PASSWORD"), ("http://", "is not of the form")],
)
def test_invalid_url_is_refused(tmp_path, url, expected_message):
    with pytest.raises(InputError, match=expected_message):
        DicomWebSource(url, tmp_path)


def test_missing_ca_bundle_is_named(tmp_path):
    with pytest.raises(InputError, match="REQUESTS_CA_BUNDLE="):
        ArchiveSettings.from_environment({"REQUESTS_CA_BUNDLE": str(tmp_path / "missing.pem")})


def test_malformed_token_stays_out_of_error(archive, tmp_path):
    source = DicomWebSource(archive.url, tmp_path, settings=ArchiveSettings(token="secret\nsecond line"))

    with pytest.raises(ServiceUnavailableError) as raised:
        source.refresh()

    assert "secret" not in str(raised.value)
