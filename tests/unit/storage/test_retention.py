"""The size limit, at a hundredth of the size of a network with 31 million weights."""

from contextlib import closing

import numpy as np
import pytest
import torch

from adaptlabel.methods.base import AdaptationResult
from adaptlabel.storage.database import DATABASE_FILE
from adaptlabel.storage.retention import RetentionPolicy
from adaptlabel.storage.stores import Stores
from adaptlabel.utils.errors import NotFoundError
from support.workspace import load_tiny_model

SCALE = 100
WEIGHT_COUNT = 31_000_000 // SCALE
POLICY = RetentionPolicy(max_bytes=RetentionPolicy.max_bytes // SCALE)
CASE_COUNT = 6
ROUND_COUNT = 3
MASK = np.zeros((2, 2, 2), np.uint8)


def open_stores(directory, method_name="odes", policy=POLICY):
    stores = Stores(directory, load_tiny_model(), method_name)
    stores.versions.retention = policy
    return closing(stores)


def learn_cases(versions, case_count=CASE_COUNT):
    """Each version's weights equal its id."""
    for scan_id in range(1, case_count + 1):
        for annotation_id in range(1, ROUND_COUNT + 1):
            state = {"weights": torch.full((WEIGHT_COUNT,), versions.get_current_id() + 1.0)}
            base = versions.get_base(scan_id)
            options = {"base": base, "needs_consolidation": False, "method_status": {}}
            versions.add_round(scan_id, annotation_id, AdaptationResult(state, state), MASK, **options)


def get_served_weight(versions):
    return versions.get_current().shared_state["weights"][0]


def list_restorable_ids(versions):
    return [summary.id for summary in versions.list_summaries(None) if summary.is_restorable]


@pytest.fixture
def versions(tmp_path):
    with open_stores(tmp_path) as stores:
        learn_cases(stores.versions)
        yield stores.versions


def test_file_stays_small(versions, tmp_path):
    # The empty tables take a fixed number of pages, which does not scale.
    with open_stores(tmp_path / "empty"):
        overhead = (tmp_path / "empty" / DATABASE_FILE).stat().st_size

    assert (tmp_path / DATABASE_FILE).stat().st_size - overhead < 1e9 / SCALE


def test_newest_versions_are_kept_with_case_bases(versions):
    assert list_restorable_ids(versions) == [18, 17, 15, 12]


def test_rollback_restores_kept_version(versions):
    versions.roll_back(12)

    assert get_served_weight(versions) == 12


def test_rollback_can_be_reverted(versions):
    versions.roll_back(12)

    versions.roll_back(18)

    assert get_served_weight(versions) == 18


def test_rollback_to_pruned_version_names_choices(versions):
    with pytest.raises(NotFoundError, match=r"pruned\. Choose from: 0, 12, 15, 17, 18"):
        versions.roll_back(16)


def test_undo_finds_its_base_under_any_limit(tmp_path):
    with open_stores(tmp_path, policy=RetentionPolicy(max_bytes=0)) as stores:
        stores._database.execute("INSERT INTO scans (id, name, fingerprint) VALUES (2, 'b', '')")
        learn_cases(stores.versions, case_count=2)

        stores.versions.unlearn(2, 1, revert_shared_state=True)

        assert get_served_weight(stores.versions) == ROUND_COUNT


def test_other_method_keeps_only_what_it_needs(tmp_path):
    for method_name in ("odes", "tent"):
        with open_stores(tmp_path, method_name) as stores:
            learn_cases(stores.versions, case_count=2)

    with open_stores(tmp_path) as stores:
        assert list_restorable_ids(stores.versions) == [6, 3]
