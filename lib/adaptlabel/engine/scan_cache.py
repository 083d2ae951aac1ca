"""Reading and preprocessing each scan once. The most recent ones stay in memory."""

import shutil
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from cachetools import LRUCache

from adaptlabel.data.scan import Scan
from adaptlabel.engine.label_files import validate_file_name
from adaptlabel.io.file_names import parse_case_id
from adaptlabel.io.images import read_scan
from adaptlabel.io.scan_inputs import ImageInput, convert_to_scan
from adaptlabel.io.scan_sources import DirectorySource, ScanSource
from adaptlabel.models.source_model import SourceModel
from adaptlabel.storage.scan_store import ScanRecord, ScanStore
from adaptlabel.transforms.volume import PreprocessedVolume
from adaptlabel.utils.errors import InputError
from adaptlabel.utils.filesystem import replace_atomically
from adaptlabel.utils.runtime import release_openmp_threads

CACHE_BYTES = 512 << 20
MAX_CACHED_SCANS = 32
# Scans from outside the studies share an id that no file can have. Their fingerprints distinguish them.
UPLOAD_CASE_ID = "/upload"


@dataclass(frozen=True, eq=False)
class LoadedScan:
    """A scan, ready for the network.

    Attributes:
        case_id: Its id in the studies, or `UPLOAD_CASE_ID`.
        scan: The image on its file's grid.
        volume: The preprocessed image. It is None for a blank scan, which has nothing to segment.
        file_signature: The signature of its file before it was read, or None if it is not from the studies.
    """

    case_id: str
    scan: Scan
    volume: PreprocessedVolume | None
    file_signature: str | None = None

    @property
    def slice_axis(self) -> int:
        """The axis of the scan that is normal to the network's slices."""
        return self.volume.axes[0] if self.volume else 2


# A case id, a loaded scan, or an image that is not in the studies.
Case: TypeAlias = "str | LoadedScan | ImageInput"


class ScanCache:
    """Loads the scans of `scan_source` for `model`, and gives them row ids in `scan_store`."""

    def __init__(self, model: SourceModel, scan_source: ScanSource, scan_store: ScanStore) -> None:
        self.scan_source = scan_source
        self._model = model
        self._scan_store = scan_store
        self._cache = LRUCache[tuple[str, str], LoadedScan](CACHE_BYTES, _compute_cache_cost)
        self._lock = threading.Lock()

    def load(self, case: Case) -> LoadedScan:
        """Return `case`, from the cache if its content is unchanged."""
        if isinstance(case, LoadedScan):
            return case
        if isinstance(case, str):
            self.scan_source.refresh_case(case)
            scan = None
            case_id, content_key = case, self.scan_source.get_file_signature(case)
        else:
            scan = self._convert_to_scan(case)
            case_id, content_key = UPLOAD_CASE_ID, scan.fingerprint
        with self._lock:
            loaded_scan = self._cache.get((case_id, content_key))
        if loaded_scan is None:
            loaded_scan = self.read(case_id) if scan is None else self._preprocess(case_id, scan)
            with self._lock:
                self._cache[case_id, loaded_scan.file_signature or content_key] = loaded_scan
        return loaded_scan

    def read(self, case_id: str, path: Path | None = None) -> LoadedScan:
        """Return `case_id` without using the cache. `path` gives a file that is not in the studies."""
        if path is not None:
            return self._preprocess(case_id, read_scan(path, channels=self._model.channels))
        # An archive may learn a series' signature only by downloading it.
        location = self.scan_source.locate(case_id)
        file_signature = self.scan_source.get_file_signature(case_id)
        scan = read_scan(location, channels=self._model.channels)
        return self._preprocess(case_id, scan, file_signature)

    def load_if_unchanged(self, record: ScanRecord) -> LoadedScan | None:
        """Return the scan of `record`, or None if its file is missing, unreadable or replaced.

        Raises:
            ServiceUnavailableError: If the archive is unreachable.
        """
        try:
            loaded_scan = self.load(record.case_id)
        except (InputError, OSError):
            return None
        return loaded_scan if loaded_scan.scan.fingerprint == record.fingerprint else None

    def reload_if_changed(self, loaded_scan: LoadedScan) -> LoadedScan:
        """Return the scan that the case id of `loaded_scan` refers to now."""
        if loaded_scan.file_signature is None:
            return loaded_scan
        is_unchanged = self.scan_source.get_file_signature(loaded_scan.case_id) == loaded_scan.file_signature
        return loaded_scan if is_unchanged else self.load(loaded_scan.case_id)

    def get_scan_id(self, loaded_scan: LoadedScan) -> int:
        """Return the store's row id of `loaded_scan`."""
        return self._scan_store.register(loaded_scan.case_id, loaded_scan.scan)

    def add_case(self, case_id: str, image_path: Path) -> None:
        """Copy `image_path` into the studies as `case_id`. Annotations given on it as an upload become that case's."""
        if not isinstance(self.scan_source, DirectorySource):
            raise InputError("Cases can be added only to a studies directory. Send the scan to the archive, as DICOM.")
        validate_file_name(case_id)
        fingerprint = read_scan(image_path, channels=self._model.channels).fingerprint
        if case_id not in self.scan_source.list_case_ids():
            suffix = image_path.name.removeprefix(parse_case_id(image_path) or "")
            with replace_atomically(self.scan_source.directory / f"{case_id}{suffix}") as temporary_path:
                shutil.copyfile(image_path, temporary_path)
            self.scan_source.refresh()
        elif self.load(case_id).scan.fingerprint != fingerprint:
            raise InputError(f"Another scan is already named {case_id!r}. Rename the volume.")
        self._scan_store.rename(UPLOAD_CASE_ID, case_id, fingerprint)

    def _convert_to_scan(self, case: ImageInput) -> Scan:
        if not isinstance(case, Scan | Path) and not hasattr(case, "shape"):
            raise InputError(f"case must be a case id, a path, a Scan or a MetaTensor, got {case!r:.80}.")
        return convert_to_scan(case, channels=self._model.channels)

    def _preprocess(self, case_id: str, scan: Scan, file_signature: str | None = None) -> LoadedScan:
        volume = None if scan.is_blank else self._model.preprocess(scan)
        release_openmp_threads()
        return LoadedScan(case_id, scan, volume, file_signature)


def _compute_cache_cost(loaded_scan: LoadedScan) -> int:
    """A scan larger than the whole cache takes all of it, and a small one no less than its share."""
    byte_count = sum(channel.nbytes for channel in loaded_scan.scan.channels)
    if loaded_scan.volume is not None:
        byte_count += loaded_scan.volume.slices.nbytes
    return min(max(byte_count, CACHE_BYTES // MAX_CACHED_SCANS), CACHE_BYTES)
