"""The augmentation policies that test-time optimization has found."""

import zlib
from collections.abc import Mapping

import torch

from adaptlabel.methods.base import TensorDict
from adaptlabel.storage.database import Database
from adaptlabel.storage.serialization import pack_state, unpack_verified_state

# In place of a scan's fingerprint: the policies that later scans start from.
SHARED_POLICIES = ""


class PolicyStore:
    """The table `policies`, for the model configuration with the fingerprint `configuration`."""

    def __init__(self, database: Database, configuration: str) -> None:
        self._database = database
        self._configuration = configuration

    def load(self, method_key: str, fingerprint: str) -> TensorDict:
        """Return the policies of `method_key` for the scan with `fingerprint`. They are empty if there are none."""
        query = "SELECT tensors, checksum FROM policies WHERE (configuration, method, fingerprint) = (?, ?, ?)"
        rows = self._database.execute(query, self._configuration, method_key, fingerprint)
        if not rows:
            return {}
        blob, checksum = rows[0]
        return unpack_verified_state(blob, checksum, f"the policies of {method_key}", torch.device("cpu"))

    def save(self, method_key: str, states: Mapping[str, TensorDict]) -> None:
        """Store the policies of `method_key` in `states`, which are keyed by fingerprint, in one transaction."""
        with self._database.transaction():
            for fingerprint, state in states.items():
                blob = pack_state(state)
                fields = self._configuration, method_key, fingerprint, zlib.crc32(blob), blob
                self._database.execute("REPLACE INTO policies VALUES (?, ?, ?, ?, ?)", *fields)
