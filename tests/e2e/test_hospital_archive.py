"""Real Orthanc with a result cap and a login, behind nginx with TLS."""

from datetime import UTC, datetime

import numpy as np
import pydicom
import pytest

from adaptlabel.engine.factory import create_engine
from adaptlabel.io import dicomweb
from adaptlabel.io.dicom_output import ResultProvenance
from adaptlabel.io.dicomweb import DicomWebSource
from adaptlabel.io.images import read_scan
from adaptlabel.io.series_filter import SeriesFilter
from adaptlabel.methods.registry import create_method
from adaptlabel.utils.errors import NotFoundError, ServiceUnavailableError
from support.archives import LOGIN, TOKEN, encode_dataset, run_hospital_archive
from support.method_references import load_tiny_model
from support.scan_files import LABELS, MASK, VOXELS, create_enhanced, create_series

pytestmark = pytest.mark.filterwarnings("ignore::urllib3.exceptions.InsecureRequestWarning")

# The attributes of series `index` among twelve, more than twice the cap.
LAYOUTS = {
    "different dates": lambda index: {"StudyInstanceUID": f"2.25.1{index}", "StudyDate": f"2020{index + 1:02}01"},
    "one date": lambda index: {"StudyInstanceUID": f"2.25.1{index // 3}"},
    "one date, one study each": lambda index: {"StudyInstanceUID": f"2.25.1{index}"},
    "one study": lambda index: {},
    "no dates": lambda index: {"StudyInstanceUID": f"2.25.1{index // 3}", "StudyDate": ""},
    "last without date": lambda index: {
        "StudyInstanceUID": f"2.25.1{index}",
        "StudyDate": f"2020{index + 1:02}01" if index < 11 else "",
    },
}


@pytest.fixture(scope="module")
def running_archive(tmp_path_factory):
    with run_hospital_archive(tmp_path_factory.mktemp("archive")) as archive:
        yield archive


@pytest.fixture(scope="module")
def running_strict_archive(tmp_path_factory):
    """It also caps searches for instances."""
    with run_hospital_archive(tmp_path_factory.mktemp("strict-archive"), instance_cap=5) as archive:
        yield archive


def prepare_archive(archive, monkeypatch):
    archive.delete_all()
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(archive.ca_path))
    monkeypatch.setenv("MONAI_LABEL_DICOMWEB_USERNAME", LOGIN[0])
    monkeypatch.setenv("MONAI_LABEL_DICOMWEB_PASSWORD", LOGIN[1])
    return archive


@pytest.fixture
def archive(running_archive, monkeypatch):
    return prepare_archive(running_archive, monkeypatch)


@pytest.fixture
def strict_archive(running_strict_archive, monkeypatch):
    return prepare_archive(running_strict_archive, monkeypatch)


@pytest.fixture
def case_id(archive):
    return add_series(archive, create_series())


@pytest.fixture
def engine(archive, tmp_path):
    method = create_method("source", load_tiny_model(), {})
    with create_engine(method, f"{archive.root}/dicom-web", tmp_path / "state") as engine:
        yield engine


def add_series(archive, datasets):
    archive.add_instances(datasets)
    return datasets[0].SeriesInstanceUID


def add_twelve_series(archive, layout, slice_count=2):
    voxels = VOXELS[:, :, :slice_count]
    return {add_series(archive, create_series(voxels, **LAYOUTS[layout](index))) for index in range(12)}


def open_source(archive, cache_directory, path="dicom-web", **options):
    source = DicomWebSource(f"{archive.root}/{path}", cache_directory, **options)
    source.refresh()
    return source


def store_revision(source, case_id, revision):
    provenance = ResultProvenance("model", 4, revision, True, datetime(2020, 1, revision, tzinfo=UTC))
    source.store_label(case_id, MASK, read_scan(source.locate(case_id)), LABELS, provenance)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_capped_archive_lists_all_series(archive, tmp_path, layout):
    expected = add_twelve_series(archive, layout)

    assert set(open_source(archive, tmp_path).list_case_ids()) == expected


@pytest.mark.parametrize(("layout", "slice_count"), [("different dates", 1), ("one date", 2), ("no dates", 2)])
def test_archive_with_capped_instances_lists_all_series(strict_archive, tmp_path, layout, slice_count):
    expected = add_twelve_series(strict_archive, layout, slice_count)

    assert set(open_source(strict_archive, tmp_path).list_case_ids()) == expected


def test_unreachable_series_cause_warning(strict_archive, tmp_path, caplog):
    add_twelve_series(strict_archive, "one study")

    open_source(strict_archive, tmp_path)

    assert "series may be missing" in caplog.text


def test_unreachable_series_opens_by_uid(strict_archive, tmp_path):
    all_case_ids = add_twelve_series(strict_archive, "one study")
    source = open_source(strict_archive, tmp_path)
    case_id = min(all_case_ids - set(source.list_case_ids()))

    source.locate(case_id)
    source.refresh()

    assert case_id in source.list_case_ids()


def test_complete_listing_causes_no_warning(archive, tmp_path, caplog):
    add_twelve_series(archive, "one study")

    open_source(archive, tmp_path)

    assert not caplog.text


def test_series_longer_than_cap_is_read_whole(strict_archive, tmp_path):
    voxels = np.tile(VOXELS, (1, 1, 3))
    case_id = add_series(strict_archive, create_series(voxels))

    assert np.array_equal(read_scan(open_source(strict_archive, tmp_path).locate(case_id)).voxels, voxels)


def test_details_describe_series(archive, case_id, tmp_path):
    details = open_source(archive, tmp_path).get_details(case_id)

    expected = {"PatientID": "synthetic-1", "StudyDate": "20000101", "SeriesDescription": "t2 tse"}
    assert details.items() >= expected.items()


def test_filter_selects_series(archive, case_id, tmp_path):
    add_series(archive, create_series(SeriesDescription="t1 dixon"))
    add_series(archive, create_series(Modality="CT"))

    source = open_source(archive, tmp_path, series_filter=SeriesFilter(modality="mr", series_description="t2"))

    assert source.list_case_ids() == [case_id]


def test_unknown_series_is_not_found(archive, tmp_path):
    with pytest.raises(NotFoundError, match="Unknown case"):
        open_source(archive, tmp_path).locate("1.2.3")


def test_growing_series_is_fetched_again(archive, tmp_path, monkeypatch):
    monkeypatch.setattr(dicomweb, "CHECK_INTERVAL_SECONDS", 0)
    datasets = create_series()
    case_id = add_series(archive, datasets[:3])
    source = open_source(archive, tmp_path)
    source.locate(case_id)

    archive.add_instances(datasets[3:])

    assert np.array_equal(read_scan(source.locate(case_id)).voxels, VOXELS)


@pytest.mark.parametrize(
    "transfer_syntax",
    [
        pydicom.uid.ImplicitVRLittleEndian,
        pydicom.uid.DeflatedExplicitVRLittleEndian,
        pydicom.uid.JPEGLosslessSV1,
        pydicom.uid.JPEGLSLossless,
    ],
)
def test_transfer_syntax_is_read(archive, tmp_path, transfer_syntax):
    datasets = create_series(PixelRepresentation=0)
    for dataset in datasets:
        instance_id = archive.send_request("POST", "/instances", data=encode_dataset(dataset)).json()["ID"]
        options = {"Transcode": transfer_syntax, "Keep": ["SOPInstanceUID"], "Force": True}
        transcoded = archive.send_request("POST", f"/instances/{instance_id}/modify", json=options).content
        archive.send_request("DELETE", f"/instances/{instance_id}")
        archive.send_request("POST", "/instances", data=transcoded)

    directory = open_source(archive, tmp_path).locate(datasets[0].SeriesInstanceUID)

    assert {pydicom.dcmread(path).file_meta.TransferSyntaxUID for path in directory.iterdir()} == {transfer_syntax}
    assert np.array_equal(read_scan(directory).voxels, VOXELS)


@pytest.mark.parametrize(
    ("variable_name", "expected_message"),
    [
        ("REQUESTS_CA_BUNDLE", "set REQUESTS_CA_BUNDLE"),
        ("MONAI_LABEL_DICOMWEB_USERNAME", r"credentials \(HTTP 401\)"),
        ("MONAI_LABEL_DICOMWEB_PASSWORD", r"credentials \(HTTP 401\)"),
    ],
)
def test_missing_setting_is_named(archive, tmp_path, monkeypatch, variable_name, expected_message):
    monkeypatch.delenv(variable_name)

    with pytest.raises(ServiceUnavailableError, match=expected_message):
        open_source(archive, tmp_path)


def test_redirect_is_not_followed(archive, tmp_path):
    with pytest.raises(ServiceUnavailableError, match="redirect"):
        open_source(archive, tmp_path, "moved")


def test_bearer_token_is_sent(archive, case_id, tmp_path, monkeypatch):
    monkeypatch.setenv("ADAPTLABEL_DICOMWEB_TOKEN", TOKEN)

    assert open_source(archive, tmp_path, "bearer").list_case_ids() == [case_id]


def test_renewed_token_file_is_used(archive, case_id, tmp_path, monkeypatch):
    token_path = tmp_path / "token"
    token_path.write_text("expired")
    monkeypatch.setenv("ADAPTLABEL_DICOMWEB_TOKEN_FILE", str(token_path))
    source = DicomWebSource(f"{archive.root}/bearer", tmp_path / "cache")
    with pytest.raises(ServiceUnavailableError, match="HTTP 401"):
        source.refresh()

    token_path.write_text(f"{TOKEN}\n")
    source.refresh()

    assert source.list_case_ids() == [case_id]


@pytest.fixture
def prefixed_source(archive, case_id, tmp_path, monkeypatch):
    for service, prefix in {"QIDO": "query", "WADO": "/retrieve/", "STOW": "store"}.items():
        monkeypatch.setenv(f"MONAI_LABEL_{service}_PREFIX", prefix)
    return open_source(archive, tmp_path, "prefixed")


def test_prefixes_serve_round_trip(archive, case_id, prefixed_source):
    store_revision(prefixed_source, case_id, 1)

    assert len(archive.read_instances(Modality="SEG")) == 1


@pytest.mark.parametrize("path", ["studies", "studies/2.25.1/series", "studies/2.25.1/series/{}/metadata"])
def test_viewer_requests_get_their_prefix(case_id, prefixed_source, path):
    response = prefixed_source.client.forward_get(path.format(case_id), "", "application/dicom+json")

    assert response.json()[0]["0020000D"]["Value"] == ["2.25.1"]


def test_latest_approval_has_highest_series_number(archive, case_id, engine):
    for voxel_count in (30, 10, 20):
        mask = np.zeros_like(MASK)
        mask.flat[:voxel_count] = 1
        engine.approve_case(case_id, mask=mask)

    stored = sorted(archive.read_instances(Modality="SEG"), key=lambda dataset: dataset.SeriesNumber)
    summaries = [(dataset.SeriesDescription.split(" approved")[0], dataset.pixel_array.sum()) for dataset in stored]
    assert summaries == [("adaptlabel rev 1", 30), ("adaptlabel rev 2", 10), ("adaptlabel rev 3", 20)]


def test_repeated_store_adds_nothing(archive, case_id, tmp_path):
    for attempt in ("first", "second"):
        store_revision(open_source(archive, tmp_path / attempt), case_id, 1)

    assert len(archive.read_instances(Modality="SEG")) == 1


def test_stored_label_is_no_case(archive, case_id, tmp_path):
    store_revision(open_source(archive, tmp_path), case_id, 1)

    assert open_source(archive, tmp_path).list_case_ids() == [case_id]


def create_image_without_geometry():
    [dataset] = create_series(VOXELS[:, :, 2:3])
    for keyword in ("ImagePositionPatient", "ImageOrientationPatient", "FrameOfReferenceUID", "PixelSpacing"):
        del dataset[keyword]
    return dataset


@pytest.mark.parametrize(
    ("create_image", "mask"),
    [(lambda: create_enhanced(create_series()), MASK), (create_image_without_geometry, MASK[:, :, 2:3])],
    ids=["enhanced", "without geometry"],
)
def test_approval_of_single_file_reaches_archive(archive, engine, create_image, mask):
    case_id = add_series(archive, [create_image()])

    engine.approve_case(case_id, mask=mask)

    [segmentation] = archive.read_instances(Modality="SEG")
    assert segmentation.pixel_array.sum() == np.count_nonzero(mask)
