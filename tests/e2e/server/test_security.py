"""Each entry that the stock server leaves open, tried on the tests' own server."""

import gzip
import http.client
import io
import json
import resource
import socket
import zipfile
from contextlib import ExitStack, closing

import nibabel
import numpy as np
import pytest
import requests
from hypothesis import given, settings
from hypothesis import strategies as st

from adaptlabel.server.middleware import MAX_ACTIVE_REQUESTS
from support.helpers import save_nifti, wait_until
from support.tiny_server import add_case, copy_tiny_studies, create_tiny_server, post_infer

MEMORY_LIMIT_BYTES = 4 << 30


def read_directory(directory):
    return {path: path.is_file() and path.suffix != ".log" and path.read_bytes() for path in directory.iterdir()}


@pytest.fixture
def outside_path(server):
    """A scan beside the studies directory. The test fails if anything there changes."""
    path = server.studies.parent / "outside.nii.gz"
    path.write_bytes((server.studies / "a.nii.gz").read_bytes())
    expected_content = read_directory(path.parent)
    yield path
    assert read_directory(path.parent) == expected_content


@pytest.mark.parametrize("name", ["{path}", "../outside", "../outside.nii.gz"])
@pytest.mark.parametrize(
    ("route", "parameter"),
    [
        ("POST /infer/odes", "image"),
        ("POST /infer/odes", "session_id"),
        ("GET /datastore/image", "image"),
        ("GET /case", "image"),
        ("GET /answers", "image"),
        ("POST /review/approve", "image"),
    ],
)
def test_path_is_not_a_case(first, outside_path, route, parameter, name):
    method, path = route.split()

    assert first.send(method, path, **{parameter: name.format(path=outside_path)}).status_code == 404


def test_tag_cannot_select_outside_file(first, outside_path):
    assert first.send("GET", "/datastore/label", label="outside", tag="../..").status_code == 400


@pytest.mark.parametrize(
    ("file_name", "header"),
    [
        ("x.nrrd", "NRRD0004\ntype: uchar\ndimension: 3\nsizes: 8 8 8\nencoding: raw\ndata file: {}\n\n"),
        ("x.mha", "NDims = 3\nDimSize = 8 8 8\nElementType = MET_UCHAR\nElementDataFile = {}\n"),
    ],
)
def test_upload_cannot_reference_other_file(first, outside_path, file_name, header):
    response = first.send("POST", "/infer/source", {"file": (file_name, header.format(outside_path))})

    assert (response.status_code, "same file" in response.text) == (400, True)


def test_image_id_cannot_leave_studies(first, outside_path):
    form = {"file": ("x.nii.gz", outside_path.read_bytes())}

    assert first.send("PUT", "/datastore/image", form, image="../x").status_code == 400


def test_upload_must_be_image(first):
    assert first.send("PUT", "/datastore/image", {"file": ("x.py", b"pass")}, image="x").status_code == 400


def test_tag_cannot_leave_studies(first, outside_path):
    image = nibabel.Nifti1Image(np.zeros((64, 64, 6), np.uint8), nibabel.load(outside_path).affine)
    form = {"label": ("x.nii", image.to_bytes())}

    assert first.send("PUT", "/datastore/label", form, image="a", tag="../..").status_code == 400


def test_session_stays_in_state_directory(server, first, outside_path):
    response = first.send("PUT", "/session/", {"files": ("../x.nii.gz", outside_path.read_bytes())})

    assert response.json()["session_info"]["image"].startswith(str(server.state_directory))


def test_upload_cannot_replace_scan(server, first):
    expected_content = (server.studies / "a.nii.gz").read_bytes()
    form = {"file": ("a.nii.gz", (server.studies / "b.nii.gz").read_bytes())}

    response = first.send("PUT", "/datastore/image", form, image="a")

    assert (response.status_code, (server.studies / "a.nii.gz").read_bytes()) == (400, expected_content)


@pytest.mark.parametrize(
    "params",
    [
        {"image": "b"},
        {"save_label": True},
        {"label_tag": ".."},
        {"model_filename": "x"},
        {"result_extension": "/../x"},
        {"logging": "DEBUG"},
    ],
)
def test_stock_action_is_rejected(server, params):
    assert post_infer(server, "odes", "a", params).status_code == 400


def test_label_option_is_not_read_as_path(first, outside_path):
    mask = first.open_case("a", "source", label=str(outside_path)).mask

    assert (mask == first.open_case("a", "source").mask).all()


@pytest.mark.parametrize(
    "route",
    [
        "PUT /model/odes",
        "GET /model/odes",
        "DELETE /model/odes",
        "POST /train/",
        "GET /logs/",
        "POST /batch/infer/odes",
        "POST /scoring/",
        "POST /infer/wsi/odes",
        "POST /proxy/dicom/studies",
        "GET /docs",
    ],
)
def test_unsafe_route_is_disabled(first, route):
    assert first.send(*route.split()).status_code == 403


def test_session_does_not_unpack_archive(first):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr("x.txt", "text")

    assert first.send("PUT", "/session/", {"files": ("x.zip", content.getvalue())}, uncompress=True).status_code == 400


@pytest.mark.parametrize("path", ["/info/", "/review", "/cases"])
class TestRequestSource:
    def test_same_origin_is_accepted(self, server, path):
        assert requests.get(server.url + path, headers={"Origin": server.url}).ok

    @pytest.mark.parametrize(
        "headers",
        [
            {"Origin": "http://other.example"},
            {"Origin": "http://127.0.0.1:1"},
            {"Origin": "null"},
            {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "image"},
            {"Host": "other.example"},
            # uvicorn takes this as the peer's address.
            {"X-Forwarded-For": "192.0.2.1"},
        ],
    )
    def test_foreign_source_is_rejected(self, server, path, headers):
        assert requests.get(server.url + path, headers=headers).status_code == 403


def limit_memory():
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))


@pytest.fixture(scope="module")
def limited_server(tmp_path_factory):
    """It would run out of memory if it allocated what the oversized scans declare."""
    directory = tmp_path_factory.mktemp("limited")
    studies = copy_tiny_studies(directory / "studies")
    header = nibabel.Nifti1Header()
    header.set_data_shape((4000, 4000, 4000))
    (studies / "large_nifti.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(100)))
    nrrd_header = "NRRD0004\ntype: uchar\ndimension: 3\nsizes: 4000 4000 4000\nencoding: raw\n\n0"
    (studies / "large_nrrd.nrrd").write_text(nrrd_header)
    with create_tiny_server(directory, studies, prepare=limit_memory) as running_server:
        yield running_server


@pytest.mark.parametrize("large_case_id", ["large_nifti", "large_nrrd"])
def test_oversized_scan_is_rejected(limited_server, large_case_id):
    response = post_infer(limited_server, "odes", large_case_id, {})

    assert (response.status_code, "limit" in response.text) == (400, True), response.text


def test_oversized_resampling_is_rejected(tmp_path):
    """The tiny model does not resample, so this needs a bundled one."""
    voxels = np.arange(512, dtype=np.int16).reshape(8, 8, 8)
    save_nifti(tmp_path / "studies/wide.nii", voxels, np.diag([1e4, 1e4, 1, 1]))

    with create_tiny_server(tmp_path, tmp_path / "studies", prepare=limit_memory, model="abdomen-t1") as server:
        response = post_infer(server, "odes", "wide", {})

    assert (response.status_code, "limit" in response.text) == (400, True), response.text


def test_too_many_points_are_rejected(limited_server):
    assert "at most" in post_infer(limited_server, "odes_clicks", "a", {"liver": [[1, 1, 1]] * 2_000_001}).text


def test_oversized_upload_is_rejected(limited_server):
    with closing(http.client.HTTPConnection("127.0.0.1", limited_server.port, timeout=10)) as connection:
        connection.request(
            "PUT", "/session/", headers={"Content-Length": 5 << 30, "Content-Type": "multipart/form-data"}
        )

        assert connection.getresponse().status == 413


def test_full_queue_rejects_until_it_drains(limited_server):
    with ExitStack() as stack:
        for _ in range(MAX_ACTIVE_REQUESTS):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", limited_server.port)))
            connection.sendall(b"POST /undo?image=a HTTP/1.1\r\nHost: localhost\r\nContent-Length: 2\r\n\r\n")
        wait_until(lambda: post_infer(limited_server, "source", "a", {}).status_code == 429)

    assert wait_until(lambda: post_infer(limited_server, "source", "a", {}).ok)


@pytest.fixture(scope="module")
def hostile_case_id(server):
    case_id = add_case(server, "=Doe,'Jane'; DROP TABLE scans")
    server.client.select_next_case()
    server.client.approve_case(case_id)
    return case_id


def test_case_id_stays_text_in_csv(first, hostile_case_id):
    lines = first.send("GET", "/review/volumes.csv").content.decode().splitlines()

    assert any(line.startswith(f'"\'{hostile_case_id}",') for line in lines)


def test_case_id_stays_out_of_log(server, hostile_case_id):
    assert "Doe" not in server.log_path.read_text()


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(st.sampled_from(["name", "idx"]), values),
)
JSON_KEYS = """questions client_id liver background absent of continuous label_info answer result_extension scope
    whole_volume_checked base_revision revision mask force version"""
QUERY_KEYS = "tag label status version mask output session_id revision base_revision client_id"
ROUTES = """POST /infer/source, POST /infer/odes_clicks, POST /infer/uncertainty, POST /activelearning/odes, POST /undo,
    PUT /datastore/label, PUT /datastore/image, PUT /session/, GET /session/x, GET /datastore/label, GET /datastore/,
    GET /datastore/image, GET /datastore/image/info, PUT /datastore/image/info, GET /datastore/label/info, GET /case,
    GET /cases, POST /lease, DELETE /lease, GET /answers, POST /review/approve, GET /revisions, GET /revisions/file,
    POST /revisions/withdraw, POST /revisions/restore, POST /versions/rollback, POST /archive/retry,
    GET /proxy/dicom/studies, GET /ohif/monai-label"""
UPLOADS = st.tuples(st.sampled_from(["x.nii", "x.nii.gz", "x.nrrd", "x.mha", "x"]), st.binary(max_size=400))


@settings(max_examples=500)
@given(
    route=st.sampled_from(ROUTES.split(",")),
    image=st.just("a") | st.text(max_size=300),
    query=st.dictionaries(st.sampled_from(QUERY_KEYS.split()), st.integers() | st.text(max_size=5), max_size=2),
    params=st.dictionaries(st.sampled_from(JSON_KEYS.split()) | st.text(max_size=3), JSON_VALUES, max_size=2)
    | JSON_VALUES,
    upload=st.none() | UPLOADS,
)
def test_generated_request_causes_no_server_error(limited_server, route, image, query, params, upload):
    method, path = route.split()
    if method == "PUT" or "infer" in path:
        field_name = {"/datastore/label": "label", "/session/": "files"}.get(path, "file")
        body = {"files": {"params": (None, json.dumps(params))} | ({field_name: upload} if upload else {})}
    else:
        body = {"data": json.dumps(params)}

    response = requests.request(method, limited_server.url + path, params={"image": image} | query, **body)

    assert response.status_code < 500, response.text
