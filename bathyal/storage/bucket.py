"""Files under a URL, through fsspec."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import fsspec

from bathyal.errors import InputError


class BucketStore:
    """The file interface of `DirectoryStore`. Writes to an object store are atomic."""

    def __init__(self, url: str) -> None:
        self.location = url
        try:
            self._filesystem, root = fsspec.url_to_fs(url, use_listings_cache=False)
        except (ImportError, OSError, TypeError, ValueError) as error:
            raise InputError(f"cannot open {url}: {error}") from error
        self._root = root + "/"

    def read(self, name: str) -> bytes:
        with _convert_to_os_error():
            return self._filesystem.cat_file(self._root + name)

    def read_tail(self, name: str, max_bytes: int) -> bytes:
        with _convert_to_os_error():
            path = self._root + name
            return self._filesystem.cat_file(
                path, max(0, self._filesystem.size(path) - max_bytes) or None
            )

    def is_name_taken(self, name: str) -> bool:
        with _convert_to_os_error():
            return self._filesystem.exists(self._root + name)

    def has_file(self, name: str) -> bool:
        with _convert_to_os_error():
            return self._filesystem.isfile(self._root + name)

    def list_files(self, directory: str) -> list[str]:
        with _convert_to_os_error():
            return [
                path.removeprefix(self._root)
                for path in self._filesystem.find(self._root + directory)
            ]

    def write(self, name: str, data: bytes) -> None:
        with _convert_to_os_error():
            self._filesystem.pipe_file(self._root + name, data)

    def create(self, name: str, data: bytes) -> None:
        """Create the file exclusively. Raises FileExistsError if it exists."""
        with _convert_to_os_error():
            self._filesystem.pipe_file(self._root + name, data, mode="create")

    def remove(self, name: str) -> None:
        with _convert_to_os_error(), suppress(FileNotFoundError):
            self._filesystem.rm_file(self._root + name)


@contextmanager
def _convert_to_os_error() -> Iterator[None]:
    """Convert client-specific exceptions, such as network or credential errors, to OSError."""
    try:
        yield
    except OSError:
        raise
    except Exception as error:
        raise OSError(f"{type(error).__name__}: {error}") from error
