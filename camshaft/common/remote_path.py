"""A place in an object store, which is read as a `Path` is."""

import io
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import Any, Literal, TypeVar

from camshaft.common.buckets import AT_ONCE, in_parallel, request

T = TypeVar("T")

#: What one request carries. It must arrive within obstore's timeout, which is 30 seconds by default.
PIECE = 8 * 2**20
_MOST_PARTS = 9_000  # S3 allows 10,000
#: A store copies up to 5 GB by itself, but not always within the timeout.
LARGEST_COPY = 2**29
#: obstore's description of an object, or of a write: `e_tag` and `version`, and for an object `size` and more.
Version = dict[str, Any]


@dataclass(frozen=True)
class RemotePath:
    """A folder is a prefix that some object has. There is no `__fspath__`, so it never passes for a local path."""

    scheme: str
    bucket: str
    key: str

    def __str__(self) -> str:
        return f"{self.scheme}://{self.bucket}/{self.key}".rstrip("/")

    def __truediv__(self, name: str) -> "RemotePath":
        return replace(self, key=f"{self.key}/{name}".strip("/"))

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> "RemotePath":
        return replace(self, key=self.key.rpartition("/")[0])

    def resolve(self) -> "RemotePath":
        return self

    expanduser = absolute = resolve

    def is_symlink(self) -> bool:
        return False

    def mkdir(self, *, exist_ok: bool) -> None:
        """A folder begins to exist with its first object."""

    def request(self, send: Callable[[Any], T], *, in_parts: bool = False) -> T:
        return request(f"{self.scheme}://{self.bucket}", send, in_parts=in_parts)

    def version(self) -> Version:
        return self.request(lambda store: dict(store.head(self.key)))

    def is_file(self) -> bool:
        with suppress(FileNotFoundError):
            return bool(self.key and self.version())
        return False

    def is_dir(self) -> bool:
        return bool(self.request(lambda store: next(iter(store.list(self.key or None, chunk_size=1)), None)))

    def exists(self) -> bool:
        return self.is_dir() or self.is_file()

    def iterdir(self) -> list["RemotePath"]:
        found = self.request(lambda store: store.list_with_delimiter(self.key or None))
        keys = {*found["common_prefixes"], *(each["path"] for each in found["objects"])}
        return [replace(self, key=key) for key in sorted(keys - {self.key})]

    def glob(self, pattern: str) -> list["RemotePath"]:
        return [path for path in self.iterdir() if fnmatchcase(path.name, pattern)]

    def files(self) -> dict[str, int]:
        """The sizes of the objects at any depth within it, by their relative names."""
        found = self.request(lambda store: store.list(self.key or None).collect())
        return {each["path"][len(self.key) :].lstrip("/"): each["size"] for each in found if each["path"] != self.key}

    def open(self, mode: Literal["rb"] = "rb") -> io.BufferedReader:
        file = RemoteFile(self)
        return io.BufferedReader(file, min(file.size + 1, AT_ONCE * PIECE))

    def read_bytes(self) -> bytes:
        return self.read_with_version()[0]

    def read_with_version(self) -> tuple[bytes, Version]:
        def get(store: Any) -> tuple[bytes, Version]:
            answer = store.get(self.key)
            version = dict(answer.meta)
            return bytes(answer.bytes()), version

        return self.request(get)

    def write_bytes(self, data: bytes) -> None:
        self.request(lambda store: store.put(self.key, data, use_multipart=False))

    def swap(self, earlier: Version | None, data: bytes) -> Version:
        """Write it only if it is still the `earlier` version, or for None if it is absent. Raises `Changed`."""
        mode = "create" if earlier is None else {key: earlier[key] for key in ("e_tag", "version") if earlier.get(key)}
        return self.request(lambda store: dict(store.put(self.key, data, mode=mode)))

    def upload(self, pieces: Callable[[], Iterator[Any]], size: int) -> None:
        """Write `size` bytes, with only a few pieces in memory. After an outage, `pieces` is called again."""
        if size <= PIECE:
            self.write_bytes(b"".join(pieces()))
            return
        options = {"chunk_size": max(PIECE, size // _MOST_PARTS), "max_concurrency": AT_ONCE}
        self.request(lambda store: store.put(self.key, pieces(), **options), in_parts=True)

    def copy_to(self, target: "RemotePath") -> None:
        """Within one bucket."""
        file = RemoteFile(self)
        if file.size <= LARGEST_COPY:
            self.request(lambda store: store.copy(self.key, target.key))
            return
        starts = range(0, file.size, PIECE)
        with ThreadPoolExecutor(1) as pool:  # obstore allows no request from within another
            target.upload(lambda: (pool.submit(file.piece, start, PIECE).result() for start in starts), file.size)

    def delete(self, names: Iterable[str]) -> None:
        """Delete these objects within it. One that is gone already is no error."""

        def delete_one(name: str) -> None:
            with suppress(FileNotFoundError):
                self.request(lambda store: store.delete((self / name).key))

        in_parallel(delete_one, names)


class RemoteFile(io.RawIOBase):
    """One version of an object, read by ranges. If the object is replaced meanwhile, reading raises `Changed`."""

    def __init__(self, path: RemotePath) -> None:
        version = path.version()
        self.path, self._tag, self._position = path, version["e_tag"], 0
        self.size: int = version["size"]

    def piece(self, start: int, length: int) -> Any:
        """The bytes, in a buffer of obstore's."""
        path, options = self.path, {"range": (start, min(start + length, self.size)), "if_match": self._tag}
        return path.request(lambda store: store.get(path.key, options=options).bytes())

    def fill(self, buffer: memoryview, start: int) -> None:
        def fill_piece(offset: int) -> None:
            buffer[offset : offset + PIECE] = self.piece(start + offset, min(PIECE, len(buffer) - offset))

        in_parallel(fill_piece, range(0, len(buffer), PIECE))

    def readinto(self, buffer: Any) -> int:
        wanted = memoryview(buffer)[: max(0, self.size - self._position)]
        self.fill(wanted, self._position)
        self._position += len(wanted)
        return len(wanted)

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True
