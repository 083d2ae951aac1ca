"""A study that holds our DICOM SEG, in the bundled OHIF viewer."""

from adaptlabel.io.dicom_output import ResultProvenance
from adaptlabel.io.dicomweb import DicomWebSource
from adaptlabel.io.images import read_scan
from support.helpers import TINY_LABELS, TINY_STUDIES
from support.tiny_server import create_tiny_server, read_ground_truth
from support.viewers import open_browser, run_orthanc, write_dicom_series

# Once the viewer has chosen a series: its modality, and those of the whole study.
READ_MODALITIES_SCRIPT = """() => {
    if (!window.services?.viewportGridService.serviceImplementation._getState) return null;
    const viewport = services.viewportGridService.getState().viewports.get('mpr-axial');
    const displaySetUid = viewport?.displaySetInstanceUIDs?.[0];
    return displaySetUid && {
        shown: services.displaySetService.getDisplaySetByUID(displaySetUid).Modality,
        loaded: services.displaySetService.getActiveDisplaySets().map((entry) => entry.Modality).sort(),
    };
}"""


def test_study_with_seg_opens_on_images(tmp_path):
    scan = read_scan(TINY_STUDIES / "a.nii.gz")
    # Philips numbers its series in hundreds. With a second case, the server cannot redirect to a single series.
    paths, study_uid, case_id = write_dicom_series(scan, tmp_path / "first", SeriesNumber=801)
    other_paths, _, _ = write_dicom_series(scan, tmp_path / "second", SeriesNumber=901, StudyInstanceUID=study_uid)
    with run_orthanc(tmp_path / "archive", paths + other_paths) as archive:
        source = DicomWebSource(archive.url, tmp_path / "cache")
        provenance = ResultProvenance("model", revision=1, approved=True)
        source.store_label(case_id, read_ground_truth(), read_scan(source.locate(case_id)), TINY_LABELS, provenance)
        with create_tiny_server(tmp_path, archive.url) as server, open_browser() as page:
            page.goto(f"{server.url}/ohif/monai-label?StudyInstanceUIDs={study_uid}")

            modalities = page.wait_for_function(READ_MODALITIES_SCRIPT).json_value()

    assert modalities == {"shown": "MR", "loaded": ["MR", "MR", "SEG"]}
