"""A real archive, a real browser, and the actions of a user of OHIF."""

import json
import subprocess
from contextlib import contextmanager

import numpy as np
import pydicom
import requests
from playwright.sync_api import sync_playwright

from adaptlabel.data.scan import LPS_RAS
from support.helpers import find_free_port, is_reachable, require_program, wait_until

SOFTWARE_GL_FLAGS = ["--use-angle=swiftshader", "--enable-unsafe-swiftshader", "--ignore-gpu-blocklist"]


def write_dicom_series(scan, directory, modality="MR", **attributes):
    """Write `scan` as one file per slice, with any further `attributes`. Return the paths, study UID and series UID."""
    directory.mkdir()
    affine = (LPS_RAS @ scan.affine).round(5)
    shared_attributes = {
        "SOPClassUID": pydicom.uid.MRImageStorage if modality == "MR" else pydicom.uid.CTImageStorage,
        "StudyInstanceUID": pydicom.uid.generate_uid(),
        "SeriesInstanceUID": pydicom.uid.generate_uid(),
        "FrameOfReferenceUID": pydicom.uid.generate_uid(),
        "PatientName": "Synthetic",
        "PatientID": "synthetic",
        "Modality": modality,
        "StudyDate": "20000101",
        "SeriesNumber": 1,
        "SeriesDescription": "Synthetic",
        "ImageOrientationPatient": (affine[:3, :2] / scan.spacing[:2]).T.ravel().round(6).tolist(),
        "PixelSpacing": scan.spacing[1::-1].round(5).tolist(),
        "SliceThickness": round(scan.spacing[2], 4),
        "Rows": scan.shape[1],
        "Columns": scan.shape[0],
        "SamplesPerPixel": 1,
        "PixelRepresentation": 1,
        "BitsAllocated": 16,
        "BitsStored": 16,
        "HighBit": 15,
        "PhotometricInterpretation": "MONOCHROME2",
        "WindowCenter": int(scan.voxels.max()) // 2,
        "WindowWidth": int(scan.voxels.max()),
    } | attributes
    for slice_index in range(scan.shape[2]):
        dataset = pydicom.Dataset()
        dataset.update(shared_attributes)
        dataset.SOPInstanceUID = pydicom.uid.generate_uid()
        dataset.InstanceNumber = slice_index + 1
        dataset.ImagePositionPatient = (affine @ [0, 0, slice_index, 1])[:3].round(4).tolist()
        dataset.PixelData = scan.voxels[:, :, slice_index].astype(np.int16).tobytes("F")
        dataset.file_meta = pydicom.dataset.FileMetaDataset()
        dataset.is_little_endian = True
        dataset.is_implicit_VR = True
        dataset.save_as(directory / f"{slice_index}.dcm", write_like_original=False)
    return sorted(directory.iterdir()), shared_attributes["StudyInstanceUID"], shared_attributes["SeriesInstanceUID"]


class OrthancArchive:
    """Orthanc with its files in `directory`. `root` is the address of its own API, and `url` that of DICOMweb."""

    def __init__(self, directory):
        directory.mkdir()
        port = find_free_port()
        self.root = f"http://127.0.0.1:{port}"
        self.url = f"{self.root}/dicom-web"
        settings = {
            "StorageDirectory": str(directory),
            "IndexDirectory": str(directory),
            "HttpPort": port,
            "DicomServerEnabled": False,
            "RemoteAccessAllowed": False,
            "AuthenticationEnabled": False,
            "Plugins": ["/usr/share/orthanc/plugins/libOrthancDicomWeb.so"],
            "DicomWeb": {"Enable": True, "Root": "/dicom-web/"},
        }
        self._settings_path = directory / "orthanc.json"
        self._settings_path.write_text(json.dumps(settings))

    def start(self):
        self._process = subprocess.Popen([require_program("Orthanc"), self._settings_path], stderr=subprocess.DEVNULL)
        wait_until(lambda: is_reachable(self.root))

    def kill(self):
        self._process.kill()
        self._process.wait()


@contextmanager
def run_orthanc(directory, paths):
    """Yield a running `OrthancArchive` that holds the DICOM files at `paths`."""
    archive = OrthancArchive(directory)
    archive.start()
    try:
        for path in paths:
            requests.post(f"{archive.root}/instances", data=path.read_bytes()).raise_for_status()
        yield archive
    finally:
        archive.kill()


@contextmanager
def open_browser(width=1500, height=950):
    """Yield a page that reaches only this machine, with its blocked `external_requests` and its uncaught `errors`."""
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=require_program("chromium"), args=SOFTWARE_GL_FLAGS)
        page = chromium.new_context(viewport={"width": width, "height": height}, service_workers="block").new_page()
        page.external_requests = []
        page.errors = []

        def block_request(route):
            page.external_requests.append(route.request.url)
            route.abort()

        page.route(lambda url: not url.startswith("http://127.0.0.1"), block_request)
        page.on("pageerror", lambda error: page.errors.append(str(error)))
        page.set_default_timeout(120_000)
        yield page


class OhifViewer:
    """Opens `study_uid` on `page`, and connects to the server at `url`.

    OHIF signals no readiness after most actions, so fixed delays follow them.
    """

    def __init__(self, page, url, study_uid):
        self.page = page
        page.goto(f"{url}/ohif/monai-label?StudyInstanceUIDs={study_uid}")
        page.click("[data-cy=confirm-and-hide-button]")
        self.wait_for_image()
        page.wait_for_timeout(3000)
        page.fill("#monailabelServerURL", url)
        page.click("table.settingsTable button.actionButton")
        page.wait_for_selector("text=Options / Configurations")
        page.wait_for_function("() => services.segmentationService.getLabelmapVolume('1')")
        page.wait_for_timeout(2500)

    def wait_for_image(self):
        self.page.wait_for_function(
            "() => window.services?.cornerstoneViewportService.getCornerstoneViewport('mpr-axial')?.getImageData()"
        )

    def run_model(self, model_name):
        self.open_tab("Auto-Segmentation", "Run Segmentation")
        self.page.locator(".modelSelector select", has_text="odes_review").first.select_option(model_name)
        self.press_run_button("Run Segmentation")

    def open_tab(self, tab_name, button_title):
        self.page.click(f"label:has-text('{tab_name}')")
        self.page.wait_for_selector(f"button[title='{button_title}']")

    def press_run_button(self, button_title):
        with self.page.expect_response(lambda response: "/infer/" in response.url) as response_info:
            self.page.click(f"button[title='{button_title}']")
        assert response_info.value.ok
        response_info.value.finished()
        self.page.wait_for_timeout(1500)

    def click_voxel(self, label_name, voxel):
        self.page.click(f"tr.clickable-row:has-text('{label_name}'):visible")
        self.page.mouse.click(*self.scroll_to_voxel(voxel))
        self.page.wait_for_timeout(600)

    def scroll_to_voxel(self, voxel):
        """Show the slice of `voxel`, and return the voxel's position on the screen."""
        script = """(ijk) => {
            const viewport = services.cornerstoneViewportService.getCornerstoneViewport('mpr-axial');
            const worldPosition = viewport.getImageData().imageData.indexToWorld(ijk);
            viewport.jumpToWorld(worldPosition);
            viewport.render();
            const [x, y] = viewport.worldToCanvas(worldPosition);
            const bounds = viewport.element.getBoundingClientRect();
            return [bounds.left + x, bounds.top + y];
        }"""
        position = self.page.evaluate(script, [int(index) for index in voxel])
        self.page.wait_for_timeout(600)
        return position

    def get_segment_indices(self):
        """Return the flat voxel indices of each non-empty segment, by name."""
        script = """() => {
            const service = services.segmentationService;
            const segments = service.getSegmentation('1').segments;
            const indicesByName = {};
            service.getLabelmapVolume('1').voxelManager.getCompleteScalarDataArray().forEach((value, index) => {
                if (value) (indicesByName[segments[value].label] ??= []).push(index);
            });
            return JSON.stringify(indicesByName);
        }"""
        return json.loads(self.page.evaluate(script))

    def list_loaded_series(self):
        """Return the UID of each series that the viewer offers."""
        script = "() => services.displaySetService.getActiveDisplaySets().map((entry) => entry.SeriesInstanceUID)"
        return self.page.evaluate(script)

    def open_next_sample(self):
        """Press Next Sample, confirm its dialogs, and return the server's response."""
        self.page.once("dialog", lambda dialog: dialog.accept())
        if not self.page.is_visible("button:has-text('Next Sample')"):
            self.page.click("label:has-text('Active Learning')")
        with self.page.expect_response("**/activelearning/random") as response_info:
            self.page.click("button:has-text('Next Sample')")
        sample = response_info.value.json()
        with self.page.expect_navigation():
            self.page.get_by_role("button", name="OK").click()
        self.wait_for_image()
        return sample
