"""The storage of a run's files: a directory, or a prefix in an object store."""

import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from bathyal.errors import InputError
from bathyal.storage.bucket import BucketStore
from bathyal.storage.directory_store import DirectoryStore
from bathyal.storage.lease import Lease

Location = str | os.PathLike[str]


class LeasedBucketStore(BucketStore):
    """Emulates locks with a lease and appends with local copies, since buckets have neither."""

    _lease: Lease | None = None
    _log_directory: Path

    def write(self, name: str, data: bytes) -> None:
        self._verify_lease()
        super().write(name, data)

    def remove(self, name: str) -> None:
        self._verify_lease()
        super().remove(name)

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        with Lease(BucketStore(self.location)) as self._lease:
            yield

    @contextmanager
    def stage_logs(self, names: Iterable[str]) -> Iterator[None]:
        with tempfile.TemporaryDirectory(prefix="bathyal-") as directory:
            self._log_directory = Path(directory)
            for name in names:
                with suppress(FileNotFoundError):
                    self.get_log_path(name).write_bytes(self.read(name))
            yield

    def get_log_path(self, name: str) -> Path:
        return self._log_directory / name

    def persist_log(self, name: str) -> None:
        self.write(name, self.get_log_path(name).read_bytes())

    def _verify_lease(self) -> None:
        if self._lease:
            self._lease.verify_ownership()


Store = DirectoryStore | LeasedBucketStore


def open_store(location: Location) -> Store:
    text = os.fspath(location).removeprefix("file://")
    if not text:
        raise InputError("a run directory needs a name, got ''")
    if "://" in text:
        return LeasedBucketStore(text.rstrip("/"))
    if re.match(r"\w+:/", text):  # pathlib collapses a URL's "//" to this form
        raise InputError(f"{text} is neither a path nor a URL such as s3://bucket/run")
    return DirectoryStore(Path(text).expanduser())


def open_parent(location: Location) -> tuple[Store, str]:
    """Return the store of `location`'s parent, and `location`'s file name in that store."""
    parent, slash, name = str(open_store(location).location).rpartition("/")
    if parent.endswith(":/"):  # `location` is a bucket's root
        return open_store(location), ""
    return open_store(parent + slash or "."), name


def write_output(location: Location, data: bytes) -> None:
    parent_store, name = open_parent(location)
    try:
        parent_store.write(name, data)
    except OSError as error:
        raise InputError(f"cannot write {os.fspath(location)}: {error}") from error


def validate_output_suffix(location: Location, *suffixes: str) -> str:
    """Return the suffix. Requiring one keeps a typo from overwriting another type of file."""
    if (suffix := os.fspath(location).rpartition(".")[2].lower()) not in suffixes:
        expected_suffixes = " or ".join(f".{allowed}" for allowed in suffixes)
        raise InputError(
            f"the output file must end in {expected_suffixes}, got {os.fspath(location)!r}"
        )
    return suffix


@contextmanager
def convert_store_errors(store: Store) -> Iterator[None]:
    """Convert OSError to InputError. For use before a run has started."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot use {store.location} as a run directory: {error}") from error
