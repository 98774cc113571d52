"""An expiring lock for stores without flock. It never compares clocks across machines.

Each holder creates the next numbered file, and rewrites it every `RENEW_SECONDS`. The file with the
highest number holds the lease. Another process may take over if that file is empty or stays
unchanged for `EXPIRY_SECONDS`.
"""

import re
import threading
import time
import uuid
from contextlib import suppress
from typing import Protocol, Self

from bathyal.errors import InputError, TrainingError, log_notice

RENEW_SECONDS, EXPIRY_SECONDS = 3.0, 20.0
LEASE_DIRECTORY = ".lease"
_RELEASED = b""


class _FileStore(Protocol):
    @property
    def location(self) -> object: ...
    def list_files(self, directory: str) -> list[str]: ...
    def read(self, name: str) -> bytes: ...
    def write(self, name: str, data: bytes) -> None: ...
    def create(self, name: str, data: bytes) -> None: ...
    def remove(self, name: str) -> None: ...


class Lease:
    def __init__(self, store: _FileStore) -> None:
        self._store = store
        self._released = threading.Event()
        self._renewal_thread = threading.Thread(
            target=self._renew_periodically, name="lease", daemon=True
        )

    def __enter__(self) -> Self:
        previous_holders = self._list_holders()
        number = int(previous_holders[-1].rpartition("/")[2]) + 1 if previous_holders else 0
        self._name = f"{LEASE_DIRECTORY}/{number:09}"
        try:
            if previous_holders and self._is_holder_alive(previous_holders[-1]):
                raise FileExistsError
            self._store.create(self._name, uuid.uuid4().hex.encode())
        except FileExistsError:
            raise InputError(f"another run is writing to {self._store.location}") from None
        self._renewal_thread.start()
        for name in previous_holders:
            self._store.remove(name)
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._renewal_thread.join()
        self._try_write_token(_RELEASED)  # if this write fails, the lease expires

    def verify_ownership(self) -> None:
        """Raises TrainingError if the lease was lost, as after a suspension or network outage."""
        holders, location = self._list_holders(), self._store.location
        if any(name > self._name for name in holders):
            raise TrainingError(f"another run has taken over {location}")
        if self._name not in holders:
            raise TrainingError(f"{location} was deleted while the run was writing to it")

    def _list_holders(self) -> list[str]:
        names = self._store.list_files(LEASE_DIRECTORY)
        return sorted(name for name in names if re.fullmatch(r"[^/]+/\d{9}", name))

    def _try_write_token(self, data: bytes) -> None:
        with suppress(OSError, TrainingError):
            self.verify_ownership()
            self._store.write(self._name, data)

    def _is_holder_alive(self, name: str) -> bool:
        initial_token = self._store.read(name)
        if initial_token == _RELEASED:
            return False
        log_notice(f"Waiting up to {EXPIRY_SECONDS:g} s for another run's lease to expire")
        deadline = time.monotonic() + EXPIRY_SECONDS
        while time.monotonic() < deadline:
            time.sleep(RENEW_SECONDS / 3)
            try:
                if (token := self._store.read(name)) != initial_token:
                    return token != _RELEASED
            except FileNotFoundError:  # a third run has taken over
                return True
        return False

    def _renew_periodically(self) -> None:
        while not self._released.wait(RENEW_SECONDS):
            # Errors are ignored here: the next write's `verify_ownership` reports a lost lease.
            self._try_write_token(uuid.uuid4().hex.encode())
