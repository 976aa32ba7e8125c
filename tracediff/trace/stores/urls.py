"""Reaches files at URLs through fsspec, and keeps a URL's credentials out of messages."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any
from urllib.parse import unquote

from tracediff.errors import TracediffError, install_command
from tracediff.trace.stores.store import UnreachableError

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+]+::)*[A-Za-z][A-Za-z0-9+]+://")
_CREDENTIALS = re.compile(r"(?<=://)[^/@:\s]*(?::[^\s]*|)@|\?[^\s'\"]+")
_PAGE = 4 << 20
_PAGES_KEPT = 16
_SHORTEST_SECRET = 4


def is_url(location: str) -> bool:
    return _SCHEME.match(location) is not None


def shown(location: str) -> str:
    """A path as it is, and a URL without its user, password and query."""
    return _CREDENTIALS.sub("", location) if is_url(location) else location


class Remote:
    """A file system, and a path in it."""

    def __init__(self, url: str) -> None:
        self.url = url
        try:
            from fsspec import url_to_fs

            self.files, self.path = url_to_fs(url, use_listings_cache=False)
        except Exception as error:
            way_out = "Check the URL"
            if isinstance(error, ImportError):
                way_out = f"S3 needs `{install_command('remote')}`; others, their fsspec package"
            raise TracediffError(
                f"cannot reach {shown(url)}: {self._reason(error)}. {way_out}."
            ) from None

    @contextmanager
    def reaching(self) -> Iterator[Any]:
        """Yields the file system. Each one fails with errors of its own."""
        try:
            yield self.files
        except FileNotFoundError:
            raise FileNotFoundError("there is no such bucket or file") from None
        except Exception as error:
            raise UnreachableError(self._reason(error)) from None

    def file_size(self) -> int | None:
        """None for a folder."""
        with self.reaching() as files:
            about = files.info(self.path)
            return int(about["size"]) if about["type"] == "file" else None

    def open(self, path: str, size: int) -> io.BufferedReader:
        return io.BufferedReader(_PagedFile(partial(self._page, path, size), size))

    def _page(self, path: str, size: int, number: int) -> bytes:
        start, end = number * _PAGE, min((number + 1) * _PAGE, size)
        with self.reaching() as files:
            page: bytes = files.cat_file(path, start=start, end=end)
        if len(page) != end - start:
            raise UnreachableError(f"{len(page):,} bytes came where {end - start:,} were asked for")
        return page

    def _reason(self, error: Exception) -> str:
        reason = _CREDENTIALS.sub("", str(error) or type(error).__name__)
        for hidden in _CREDENTIALS.findall(self.url):
            for word in re.split("[:@?&=/]", f"{hidden}:{unquote(hidden)}"):
                reason = reason.replace(word, "...") if len(word) >= _SHORTEST_SECRET else reason
        return " ".join(reason.split()).rstrip(".")


class _PagedFile(io.RawIOBase):
    """Fetches whole pages and keeps a few, so that many small reads make few requests."""

    def __init__(self, fetch: partial[bytes], size: int) -> None:
        self._page = lru_cache(_PAGES_KEPT)(fetch)
        self._size, self._position = size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._size)[whence]) < 0:
            raise OSError("a position before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        number, start = divmod(self._position, _PAGE)
        part = memoryview(self._page(number))[start : start + len(buffer)]
        buffer[: len(part)] = part
        self._position += len(part)
        return len(part)
