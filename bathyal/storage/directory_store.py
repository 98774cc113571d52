"""Files under a directory in a file system."""

import errno
import fcntl
import os
import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import psutil

from bathyal.errors import InputError, TrainingError, log_notice
from bathyal.storage.lease import LEASE_DIRECTORY, Lease
from bathyal.storage.paths import make_absolute

TEMPORARY_NAME = re.compile(r"\.bathyal-[0-9a-f]{16}\.partial")
_LOCK_FILE = ".lock"
_FLOCK_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class DirectoryStore:
    """Names are relative POSIX paths. A locked directory is followed if it is renamed."""

    def __init__(self, path: Path) -> None:
        self.location = path  # as the user gave it, for messages
        self._root = make_absolute(path)
        self._lock_descriptors: tuple[int, int] | None = None  # directory and lock file
        self._lease: Lease | None = None

    def read(self, name: str) -> bytes:
        return (self._find_root() / name).read_bytes()

    def read_tail(self, name: str, max_bytes: int) -> bytes:
        with (self._find_root() / name).open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - max_bytes))
            return file.read()

    def has_file(self, name: str) -> bool:
        return (self._find_root() / name).is_file()

    def is_name_taken(self, name: str) -> bool:
        """Whether `name` exists as a file, a directory or a dangling symbolic link."""
        return os.path.lexists(self._find_root() / name)

    def list_files(self, directory: str) -> list[str]:
        """List the names of all files under `directory`, recursively."""
        root = self._find_root()
        return [
            Path(parent, file).relative_to(root).as_posix()
            for parent, _, files in os.walk(root / directory, onerror=_raise_unless_missing)
            for file in files
        ]

    def write(self, name: str, data: bytes) -> None:
        with replace_atomically(self._prepare_path(name)) as file:
            file.write(data)

    def create(self, name: str, data: bytes) -> None:
        """Create the file exclusively. Raises FileExistsError if it exists."""
        with self._prepare_path(name).open("xb") as file:
            file.write(data)

    def remove(self, name: str) -> None:
        path = self._find_writable_path(name)
        path.unlink(missing_ok=True)
        with suppress(OSError):  # the directory is not empty
            path.parent.rmdir()

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """The operating system releases a flock when the process exits, even if it is killed."""
        self._root.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            directory = os.open(self._root, os.O_RDONLY)
            stack.callback(os.close, directory)
            lock = os.open(self._root / _LOCK_FILE, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            stack.callback(os.close, lock)
            self._lock_descriptors = directory, lock
            stack.callback(self._clear_lock_state)
            # If a host without flock has taken a lease, hosts with flock must use the lease too.
            if not self._try_flock(lock, stack) or self.is_name_taken(LEASE_DIRECTORY):
                self._lease = stack.enter_context(Lease(self))
            yield

    @contextmanager
    def stage_logs(self, names: Iterable[str]) -> Iterator[None]:
        """In this context, append to `get_log_path(name)`; `persist_log` makes it durable."""
        yield

    def get_log_path(self, name: str) -> Path:
        return self._find_writable_path(name)

    def persist_log(self, name: str) -> None:
        _fsync_path(self.get_log_path(name))

    def _try_flock(self, lock: int, stack: ExitStack) -> bool:
        """Return False if the file system has no flock, as on some Lustre and NFS mounts."""
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another run is writing to {self.location}") from None
        except OSError as error:
            if error.errno in _FLOCK_UNSUPPORTED:
                return False
            raise
        stack.callback(fcntl.flock, lock, fcntl.LOCK_UN)  # an env's forked child may share it
        return True

    def _clear_lock_state(self) -> None:
        self._lock_descriptors = self._lease = None

    def _find_root(self) -> Path:
        if not self._lock_descriptors or _is_same_file(self._root, self._lock_descriptors[0]):
            return self._root
        directory, lock = self._lock_descriptors
        for file in psutil.Process().open_files():
            if file.fd == lock and _is_same_file(root := Path(file.path).parent, directory):
                log_notice(f"{self.location} was moved; the run continues in {root}")
                self.location = self._root = root
                return root
        raise TrainingError(f"{self.location} was deleted while the run was writing to it")

    def _find_writable_path(self, name: str) -> Path:
        if self._lease and not name.startswith(LEASE_DIRECTORY):
            self._lease.verify_ownership()
        return self._find_root() / name

    def _prepare_path(self, name: str) -> Path:
        path = self._find_writable_path(name)
        if not self._lock_descriptors:  # do not recreate a locked directory that was deleted
            self._root.mkdir(parents=True, exist_ok=True)
        for parent in reversed(path.parents[: name.count("/")]):
            parent.mkdir(exist_ok=True)
        return path


@contextmanager
def replace_atomically(path: Path) -> Iterator[BinaryIO]:
    """Replace `path` atomically and durably. A link at `path` is replaced, not followed."""
    temporary_path = path.with_name(f".bathyal-{secrets.token_hex(8)}.partial")
    try:
        with temporary_path.open("xb") as file:
            yield file
        _fsync_path(temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
    _fsync_path(path.parent)


def _is_same_file(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except (FileNotFoundError, NotADirectoryError):
        return False


def _fsync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _raise_unless_missing(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error
