"""All stores of one state directory, opened together."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack, closing
from pathlib import Path
from typing import Any

from adaptlabel.models.source_model import SourceModel
from adaptlabel.storage import erasure
from adaptlabel.storage.annotation_store import AnnotationStore
from adaptlabel.storage.archive_queue import ArchiveQueue
from adaptlabel.storage.class_map import has_unnamed_values, register_classes
from adaptlabel.storage.database import Database, StoreMetadata
from adaptlabel.storage.integrity import delete_damaged_derived_rows
from adaptlabel.storage.label_store import LabelStore
from adaptlabel.storage.migration import UNKNOWN_CONFIGURATION
from adaptlabel.storage.policy_store import PolicyStore
from adaptlabel.storage.scan_store import ScanStore
from adaptlabel.storage.served_mask_store import ServedMaskStore
from adaptlabel.storage.shift_store import ShiftStore
from adaptlabel.storage.version_store import VersionStore


class Stores:
    """The stores of a state directory, which stays locked until `close`.

    Args:
        state_directory: The directory, or None to keep everything in memory.
        model: The source model.
        method_name: The method whose versions are opened.
        studies: The location of the scans, to record for later commands. An empty string records nothing.
        series_filter: The options that select the series in `studies`, to record with it.

    Attributes:
        lock: Hold it to read from several stores consistently.
        source_values: The model values of the classes that are not added ones. A label file covers them all.
    """

    def __init__(
        self,
        state_directory: Path | None,
        model: SourceModel,
        method_name: str,
        studies: str = "",
        series_filter: Mapping[str, Any] | None = None,
    ) -> None:
        metadata = StoreMetadata(
            model.name,
            model.fingerprint,
            str(model.directory),
            studies,
            model.selected_classes,
            series_filter or {},
            model.added_classes,
        )
        configuration = model.configuration_fingerprint
        with ExitStack() as resources:
            database = resources.enter_context(closing(Database.open_for_writing(state_directory, metadata)))
            with database.transaction():
                # Format 1 always served all classes.
                if model.selected_classes is None and not model.added_classes:
                    _claim_migrated_rows(database, configuration)
                if model.spec.format_1_labels and has_unnamed_values(database):
                    register_classes(database, model.spec.format_1_labels, ())
                self.class_map = register_classes(database, {**model.spec.labels, **model.labels}, model.labels)
                appended_names = [output.name for output in model.spec.added_outputs]
                self.source_values = [value for name, value in model.spec.labels.items() if name not in appended_names]
                _complete_migrated_rows(database, self.class_map.encode_classes(self.source_values))
                self.versions = VersionStore(database, method_name, configuration, model.device.torch_device)
            resources.pop_all()
        self._database = database
        self.lock = database.lock
        self.scans = ScanStore(database)
        self.annotations = AnnotationStore(database, self.class_map)
        self.labels = LabelStore(database, self.class_map)
        self.served_masks = ServedMaskStore(database, self.class_map)
        self.archive_queue = ArchiveQueue(database)
        self.policies = PolicyStore(database, configuration)
        self.shifts = ShiftStore(database, configuration)

    def transaction(self) -> AbstractContextManager[None]:
        """Return a context in which changes to all stores are committed together, or not at all."""
        return self._database.transaction()

    def erase_case(self, case_id: str) -> int:
        """Delete `case_id`. Return the number of annotations deleted."""
        return erasure.erase_case(self._database, case_id)

    def erase_annotator(self, annotator_id: str) -> int:
        """Delete the work of `annotator_id`. Return the number of annotations deleted."""
        return erasure.erase_annotator(self._database, annotator_id)

    def erase_weights(self) -> None:
        """Delete the weights of all methods and configurations."""
        erasure.erase_weights(self._database, self.versions.lineage_id)

    def delete_damaged_derived_rows(self) -> None:
        """Delete damaged weights, policies and predicted masks."""
        delete_damaged_derived_rows(self._database)

    def compact(self) -> None:
        """Return the space of deleted rows to the file system."""
        erasure.compact(self._database)

    def close(self) -> None:
        """Close the database and unlock the directory."""
        self._database.close()


def _complete_migrated_rows(database: Database, source_classes: str) -> None:
    """Format 1 served all classes of the source model, and format 2 read label files with all of them."""
    for table in ("answers", "label_revisions"):
        database.execute(f"UPDATE {table} SET reviewed_classes = ? WHERE reviewed_classes ISNULL", source_classes)


def _claim_migrated_rows(database: Database, configuration: str) -> None:
    for table in ("lineages", "policies", "shifts"):
        query = f"UPDATE {table} SET configuration = ? WHERE configuration = ?"
        database.execute(query, configuration, UNKNOWN_CONFIGURATION)
