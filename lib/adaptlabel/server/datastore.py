"""MONAI Label's view of the engine's scans and labels.

The stock datastores keep an index file that a crash can corrupt, accept any path as a name, and store labels unchecked.
"""

from collections import Counter
from pathlib import Path
from typing import Any, NoReturn

from monailabel.interfaces.datastore import Datastore

from adaptlabel.engine.engine import AdaptationEngine
from adaptlabel.engine.label_files import FINAL_TAG
from adaptlabel.engine.worklist import CaseStatus
from adaptlabel.io.file_names import IMAGE_SUFFIXES
from adaptlabel.io.images import write_volume_atomically
from adaptlabel.server.serialization import serialize_case
from adaptlabel.server.viewer_labels import fill_label_gaps
from adaptlabel.utils.errors import InputError, NotFoundError
from adaptlabel.utils.filesystem import compute_file_digest, evict_oldest

# Slicer shows a label with this tag when it opens a case.
ORIGINAL_TAG = "original"
LISTED_TAGS = (FINAL_TAG, ORIGINAL_TAG)
MAX_CONVERTED_SCANS = 16


class SiteDatastore(Datastore):
    """A read-only datastore. The routes that write call the engine. A label's id is its case's id.

    Args:
        engine: The source of the cases and labels.
        cache_directory: Receives NIfTI copies of DICOM series.
    """

    def __init__(self, engine: AdaptationEngine, cache_directory: Path) -> None:
        self._engine = engine
        self._conversion_directory = cache_directory / "converted"

    def get_image_uri(self, image_id: str) -> str:
        """Return a file with the scan `image_id` that Slicer can open. DICOM is converted."""
        if image_file := self._find_image_file(image_id):
            return str(image_file)
        scan = self._engine.load_scan(image_id).scan
        path = self._conversion_directory / f"{scan.fingerprint}.nii.gz"
        if not path.exists():
            write_volume_atomically(path, scan.voxels, scan)
            evict_oldest(self._conversion_directory, MAX_CONVERTED_SCANS)
        return str(path)

    def get_image_info(self, image_id: str) -> dict[str, Any]:
        """Return the file name of `image_id`, and any DICOM attributes by keyword."""
        image_file = self._find_image_file(image_id)
        file_name = image_file.name if image_file else f"{image_id.replace('/', '_')}.nii.gz"
        return {"name": file_name} | self._engine.scan_source.get_details(image_id)

    def describe_download(self, image_id: str) -> dict[str, Any]:
        """Return what Slicer needs to open `image_id`. Without the checksum, it reuses any cached file of that name."""
        path = self.get_image_uri(image_id)
        return self.get_image_info(image_id) | {"path": path, "checksum": f"SHA256:{compute_file_digest(Path(path))}"}

    def get_label_uri(self, label_id: str, label_tag: str, annotator_id: str | None = None) -> str:
        """Return the file of `label_id` under `label_tag`, and record that `annotator_id` has received it."""
        path = self._engine.labels.get_file(label_id, label_tag, annotator_id=annotator_id)
        if path is None:
            raise NotFoundError(f"Case {label_id!r} has no label with the tag {label_tag!r}.")
        return str(path)

    def get_label_info(self, label_id: str, label_tag: str) -> dict[str, Any]:
        """Return the file name and the class names of `label_id` under `label_tag`."""
        return self._describe_label_file(Path(self.get_label_uri(label_id, label_tag)))

    def get_labels_by_image_id(self, image_id: str) -> dict[str, str]:
        """Return the id of each label of `image_id` by tag."""
        return {tag: image_id for tag in LISTED_TAGS if self._engine.labels.get_file(image_id, tag)}

    def get_label_by_image_id(self, image_id: str, tag: str) -> str:
        """Return the id of the label of `image_id` under `tag`, or ""."""
        return self.get_labels_by_image_id(image_id).get(tag, "")

    def list_images(self) -> list[str]:
        """Return the ids of all cases."""
        return self._engine.scan_source.list_case_ids()

    def get_labeled_images(self, *filters: Any) -> list[str]:
        """Return the ids of the approved cases. `filters` are ignored."""
        return sorted(case.case_id for case in self._engine.worklist.list_cases() if case.status == CaseStatus.APPROVED)

    def get_unlabeled_images(self, *filters: Any) -> list[str]:
        """Return the ids of the cases that are not approved. `filters` are ignored."""
        return sorted(set(self.list_images()) - set(self.get_labeled_images()))

    def datalist(self) -> list[dict[str, Any]]:
        """Return the image file and the label file of each approved case."""
        return [
            {"image": self.get_image_uri(case_id), "label": self.get_label_uri(case_id, FINAL_TAG)}
            for case_id in self.get_labeled_images()
        ]

    def status(self) -> dict[str, Any]:
        """Return the number of cases, in total and by status."""
        status_counts = Counter(case.status for case in self._engine.worklist.list_cases())
        approved_count = status_counts[CaseStatus.APPROVED]
        return {
            "total": status_counts.total(),
            "completed": approved_count,
            "label_tags": {FINAL_TAG: approved_count},
            "statuses": {status.value: status_counts[status] for status in CaseStatus},
        }

    def json(self) -> dict[str, Any]:
        """Return every case with its worklist entry and its labels."""
        objects: dict[str, Any] = {
            case.case_id: {"image": {"info": serialize_case(case)}, "labels": {}}
            for case in self._engine.worklist.list_cases()
        }
        for tag in LISTED_TAGS:
            for case_id, path in self._engine.labels.list_files(tag).items():
                if case_id in objects:
                    objects[case_id]["labels"][tag] = {"info": self._describe_label_file(path)}
        return {"objects": objects}

    def refresh(self) -> None:
        """Look for new cases."""
        self._engine.refresh()

    def name(self) -> str:
        """Return the datastore's name, which is also its description."""
        return "studies"

    def _find_image_file(self, image_id: str) -> Path | None:
        location = self._engine.scan_source.locate(image_id)
        if isinstance(location, Path) and location.is_file() and location.name.lower().endswith(IMAGE_SUFFIXES):
            return location
        return None

    def _describe_label_file(self, path: Path) -> dict[str, Any]:
        # Slicer names the values of an original label by `label_names`.
        return {"name": path.name, "params": {"label_names": fill_label_gaps(self._engine.model.labels)}}

    def _raise_unsupported(self, *arguments: Any) -> NoReturn:
        raise InputError("This operation is not supported. Change the studies directory or the archive directly.")

    description = name
    set_name = set_description = get_image = get_label = get_dataset_archive = _raise_unsupported
    add_image = remove_image = update_image_info = _raise_unsupported
    save_label = remove_label = update_label_info = _raise_unsupported
