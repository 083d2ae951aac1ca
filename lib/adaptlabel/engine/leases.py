"""Who is working on which case. Leases inform and steer Next Sample. Conflicts, not leases, protect labels."""

import threading
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

DEFAULT_LEASE_DURATION = timedelta(minutes=30)


@dataclass(frozen=True)
class Lease:
    """A client's claim on a case.

    Attributes:
        case_id: The case.
        annotator_id: The person, for display.
        client_key: Distinguishes two clients of one person, or without a name.
        expires_at: The UTC time in ISO 8601.
    """

    case_id: str
    annotator_id: str
    client_key: str
    expires_at: str


class LeaseTable:
    """At most one lease for each case and for each client. They are kept in memory, so a restart ends them.

    Attributes:
        duration: How long a lease lasts after it was last renewed.
    """

    def __init__(self) -> None:
        self.duration = DEFAULT_LEASE_DURATION
        self._leases: dict[str, Lease] = {}
        self._lock = threading.RLock()

    def list_active(self) -> dict[str, Lease]:
        """Return the unexpired leases by case id."""
        now = _format_time(datetime.now(UTC))
        with self._lock:
            self._leases = {case_id: lease for case_id, lease in self._leases.items() if lease.expires_at > now}
            return dict(self._leases)

    def acquire(self, case_id: str, annotator_id: str, client_key: str, *, force: bool = False) -> Lease:
        """End the lease of `client_key` and lease `case_id` to it for `annotator_id`. Return the case's lease.

        That is another client's if it came first, unless `force` is set.
        """
        with self._lock:
            self.release(client_key)
            if force or case_id not in self._leases:
                expires_at = _format_time(datetime.now(UTC) + self.duration)
                self._leases[case_id] = Lease(case_id, annotator_id, client_key, expires_at)
            return self._leases[case_id]

    def release(self, client_key: str) -> Lease | None:
        """End and return the lease of `client_key`, if it has one."""
        with self._lock:
            for lease in self.list_active().values():
                if lease.client_key == client_key:
                    return self._leases.pop(lease.case_id)
        return None

    def release_case(self, case_id: str) -> None:
        """End the lease on `case_id`, if there is one."""
        with self._lock:
            self._leases.pop(case_id, None)


def _format_time(time: datetime) -> str:
    """The store's format, which sorts as text."""
    return time.isoformat(timespec="milliseconds").replace("+00:00", "Z")
