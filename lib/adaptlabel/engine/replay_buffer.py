"""A model version's training set, as methods receive it."""

from adaptlabel.data.annotations import Annotations
from adaptlabel.data.scan import Mask
from adaptlabel.engine.partial_background import resolve_background
from adaptlabel.engine.scan_cache import ScanCache
from adaptlabel.methods.base import CaseInput
from adaptlabel.storage.annotation_store import merge_points, merge_voxels
from adaptlabel.storage.stores import Stores
from adaptlabel.utils.errors import ServiceUnavailableError


class StoredReplayBuffer:
    """The training set of `version_id` in `stores`. Images come from `scans`, since the store keeps no copies."""

    def __init__(self, scans: ScanCache, stores: Stores, version_id: int) -> None:
        self._scans = scans
        self._stores = stores
        self._rounds = stores.versions.list_training_set(version_id)

    def __len__(self) -> int:
        return len(self._rounds)

    def load_case(self, index: int) -> tuple[CaseInput, Mask] | None:
        """Return case `index` with its corrected mask, or None if its scan is unavailable or was replaced."""
        training_round = self._rounds[index]
        try:
            loaded_scan = self._scans.load_if_unchanged(training_round.scan)
        except ServiceUnavailableError:
            return None
        if loaded_scan is None or loaded_scan.volume is None:
            return None

        scan_id = training_round.scan.scan_id
        shape = loaded_scan.scan.shape
        last_id = training_round.last_annotation_id
        records = [record for record in self._stores.annotations.list_records(scan_id) if record.id <= last_id]
        label = self._stores.labels.find_label(scan_id)
        # A label with later annotations than this version learned is not part of its training set.
        if label is not None and label.last_annotation_id <= last_id:
            mask = self._stores.labels.load_mask(label.id, shape)
            records = resolve_background(records, mask, loaded_scan.scan)
            corrections = merge_voxels(records, label.last_annotation_id)
        else:
            predicted_mask = self._stores.versions.load_round_mask(training_round, shape)
            if predicted_mask is None:
                return None
            mask = predicted_mask
            records = resolve_background(records, mask, loaded_scan.scan)
            corrections = Annotations.concatenate(record.region for record in records).keep_latest()
        case = CaseInput(loaded_scan.scan.fingerprint, loaded_scan.volume, merge_points(records))
        return case, corrections.apply_to_mask(mask)
