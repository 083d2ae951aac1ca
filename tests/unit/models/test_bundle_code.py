import importlib
from concurrent.futures import ThreadPoolExecutor

from adaptlabel.models.formats.bundle_code import BundleCode

TIMEOUT_SECONDS = 60


def test_two_threads_use_bundle_at_once(tmp_path):
    (tmp_path / "bundle_module.py").write_text("VALUE = 7")
    code = BundleCode(tmp_path)

    def read_value():
        with code.activate():
            return importlib.import_module("bundle_module").VALUE

    with ThreadPoolExecutor() as executor, code.activate():
        assert executor.submit(read_value).result(TIMEOUT_SECONDS) == 7
