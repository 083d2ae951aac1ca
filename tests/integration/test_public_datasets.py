import functools
import http.server
import shutil
import threading

import numpy as np
import pytest

from adaptlabel.io.images import read_scan
from adaptlabel.io.scan_sources import find_labeled_cases
from support.scan_files import save_image

CORD_IMAGE = np.arange(8, dtype=np.int16).reshape(2, 2, 2)


@pytest.fixture(scope="module")
def server_url(tmp_path_factory):
    """A loopback server with `cord.zip`, which holds one subject in the publisher's layout."""
    directory = tmp_path_factory.mktemp("served")
    root = directory / "unpacked/gm-challenge-data"
    stem = "sub-9669/anat/sub-9669_run-1_T2starw"
    save_image(root / f"{stem}.nii.gz", CORD_IMAGE)
    save_image(root / f"derivatives/labels/{stem}_seg-manual.nii.gz", np.uint8(CORD_IMAGE > 3))
    save_image(root / f"derivatives/labels/{stem}_gmseg-manual.nii.gz", np.uint8(CORD_IMAGE > 5))
    shutil.make_archive(directory / "cord", "zip", root.parent)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=directory)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


class TestSpinalCord:
    @pytest.fixture(scope="class")
    def output_directory(self, tmp_path_factory):
        return tmp_path_factory.mktemp("output")

    @pytest.fixture(scope="class")
    def result(self, run_cli, server_url, output_directory):
        return run_cli("data", "spinal-cord", "--from", f"{server_url}/cord.zip", "--out", output_directory)

    @pytest.fixture(scope="class")
    def case(self, result, output_directory):
        [case] = find_labeled_cases(output_directory / "spinal-cord/juntendo_3T", ["sub-9669"])
        return case

    def test_succeeds(self, result):
        assert result.exit_code == 0

    def test_prints_license(self, result):
        assert "CC0" in result.stdout

    def test_keeps_image(self, case):
        np.testing.assert_array_equal(read_scan(case.image_path).voxels, CORD_IMAGE)

    def test_merges_masks(self, case):
        _, ground_truth = case.read({"white matter": 1, "gray matter": 2})
        assert ground_truth.ravel().tolist() == [0, 0, 0, 0, 1, 1, 2, 2]


def test_failed_download_is_explained(run_cli, server_url, tmp_path):
    assert "404" in run_cli("data", "chaos", "--from", f"{server_url}/gone.zip", "--out", tmp_path).error_message


def test_wrong_copy_is_explained(run_cli, tmp_path):
    assert "no labeled chaos case" in run_cli("data", "chaos", "--from", tmp_path, "--out", tmp_path).error_message


def test_unknown_dataset_lists_choices(run_cli):
    assert "Choose from: chaos, spinal-cord" in run_cli("data", "duke").error_message


def test_chaos_converts_to_benchmark_volumes(run_cli, data_directory, tmp_path):
    run_cli("data", "chaos", "--from", data_directory / "chaos/dicom", "--out", tmp_path)
    paths = sorted(path.relative_to(tmp_path) for path in tmp_path.rglob("*.nii.gz"))
    assert len(paths) == 2 * 5
    for path in paths:
        scan = read_scan(tmp_path / path)
        expected = read_scan(data_directory / path)
        np.testing.assert_array_equal(scan.voxels, expected.voxels)
        np.testing.assert_allclose(scan.affine, expected.affine, atol=1e-3)
