"""Every tensor file of a folder, at any depth, as one dump. `docs/dumps.md` gives the names."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from hashlib import file_digest
from pathlib import Path

from xxhash import xxh3_128

from tracediff.errors import TracediffError
from tracediff.trace.foreign import plain_files, safetensors_files, zarr_stores
from tracediff.trace.foreign.files import READERS, tensors_in
from tracediff.trace.foreign.pickle_files import NoTensorsError
from tracediff.trace.foreign.tensor import ONLY_ARRAY, ForeignTensor
from tracediff.trace.journal import journals
from tracediff.trace.model import UnreadFile

_SHARD = re.compile(r"(.*)-\d+-of-(\d+)(\.\w+)")
# macOS leaves a `._` twin of each file on disks that are not its own.
_NOT_DATA = re.compile(r"\._.*|__MACOSX|\.git")
_CHECKPOINT_STARTS = (b"version https://git-lfs", b"PK\x03\x04", b"\x80\x02\x8a")


def read_folder(root: Path) -> tuple[list[ForeignTensor], list[UnreadFile]] | None:
    """The tensors, and the tensor files that could not be read. None if it has neither."""
    if zarr_stores.is_array(root):
        return [zarr_stores.read(root, root, ONLY_ARRAY)], []
    dump = _Dump(root)
    dump.add_folder(root, ())
    if not dump.tensors and (plain := list(_plain_arrays(root, dump.unread))):
        return plain, [x for x in dump.unread if root / x.name not in {t.file for t in plain}]
    is_dump = dump.tensors or dump.unread or zarr_stores.is_node(root)
    return (list(dump.tensors.values()), dump.unread) if is_dump else None


def _plain_arrays(root: Path, unread: Iterable[UnreadFile]) -> Iterator[ForeignTensor]:
    """A `.bin` file is one only if it is no pickle or zip, as a damaged checkpoint would be."""
    raw = (root / file.name for file in unread if file.name.lower().endswith(plain_files.UNTYPED))
    texts = (x for x in sorted(root.iterdir()) if x.suffix.lower() in plain_files.TEXT)
    for file in (*filter(_is_raw, raw), *texts):
        name = file.relative_to(root).with_suffix("").as_posix()
        yield from (replace(tensor, name=name) for tensor in plain_files.read(file))


def _is_raw(file: Path) -> bool:
    with file.open("rb") as stream:
        start = stream.read(len(_CHECKPOINT_STARTS[0]))
    return bool(start) and not (start.startswith(_CHECKPOINT_STARTS) or file.stat().st_size % 4)


class _Dump:
    def __init__(self, root: Path) -> None:
        self.tensors: dict[str, ForeignTensor] = {}
        self.unread: list[UnreadFile] = []
        self._root = root

    def add_folder(self, folder: Path, around: tuple[Path, ...]) -> None:
        inside = sorted(path for path in folder.iterdir() if not _NOT_DATA.fullmatch(path.name))
        self._add_files([path for path in inside if not path.is_dir()])
        around = (*around, folder.resolve())
        for inner in filter(Path.is_dir, inside):
            name = self._relative(inner)
            if any(outer.is_relative_to(inner.resolve()) for outer in around):
                continue  # A link that leads back.
            if journals(inner):
                self.unread.append(UnreadFile(name, f"{inner} is a trace. Compare it by itself."))
            elif zarr_stores.is_array(inner):
                name += "/" * (name in self.tensors)  # `x.npy` may lie beside the array `x`.
                self.tensors[name] = zarr_stores.read(self._root, inner, name)
            else:
                self.add_folder(inner, around)

    def _add_files(self, files: list[Path]) -> None:
        indexes = [file for file in files if file.name.endswith(safetensors_files.INDEX_SUFFIX)]
        first_with_key: dict[str, ForeignTensor] = {}
        unread = len(self.unread)
        for file in sorted(set(files) - set(indexes), key=_precedence):
            try:
                self._add_file(file, tensors_in(file) or [], first_with_key)
            except NoTensorsError:
                continue
            except TracediffError as error:
                self.unread.append(UnreadFile(self._relative(file), str(error), _checksum(file)))
        _check_no_shard_is_lost(files)
        for index in indexes if len(self.unread) == unread else ():
            safetensors_files.check_index(index, first_with_key.keys())

    def _add_file(
        self, file: Path, tensors: list[ForeignTensor], first_with_key: dict[str, ForeignTensor]
    ) -> None:
        names = dict(zip((t.name for t in tensors), self._names(file, tensors), strict=True))
        for tensor in tensors:
            key = file.stem if tensor.name == ONLY_ARRAY else tensor.name
            first = first_with_key.get(key)
            copy_of = None if tensor.copy_of is None else names[tensor.copy_of]
            if first and first.format != tensor.format:
                copy_of = first.name
            named = replace(tensor, name=names[tensor.name], copy_of=copy_of)
            self.tensors[named.name] = named
            first_with_key.setdefault(key, named)

    def _names(self, file: Path, tensors: Iterable[ForeignTensor]) -> Iterator[str]:
        """A checkpoint's keys go without their file's name, so that any sharding of it pairs."""
        stem = self._relative(file.with_suffix(""))
        folder = stem.removesuffix(file.stem)
        for tensor in tensors:
            if tensor.name == ONLY_ARRAY:
                name, unique = stem, self._relative(file)
            else:
                name = folder + tensor.name if tensor.in_checkpoint else f"{stem}/{tensor.name}"
                unique = f"{self._relative(file)}/{tensor.name}"
            yield unique if name in self.tensors else name

    def _relative(self, path: Path) -> str:
        return path.relative_to(self._root).as_posix()


def _precedence(file: Path) -> tuple[int, bool, int, str]:
    """A checkpoint's shards come before a stray file, and `model` before `model.fp16`."""
    suffix = file.suffix.lower()
    kind = list(READERS).index(suffix) if suffix in READERS else len(READERS)
    return kind, not _SHARD.fullmatch(file.name), len(file.suffixes), file.name


def _check_no_shard_is_lost(files: list[Path]) -> None:
    """Names such as `model-00002-of-00003` say how many there are."""
    shards = [match for file in files if (match := _SHARD.fullmatch(file.name))]
    for shard in (shard for shard in shards if shard[3].lower() in READERS):
        present = sum(other.groups() == shard.groups() for other in shards)
        if present < int(shard[2]):
            raise ValueError(f"it holds {present} of the {int(shard[2])} shards of {shard[1]}")


def _checksum(file: Path) -> str:
    """An empty file has none, since two dumps that were both cut short must not agree."""
    try:
        with file.open("rb") as stream:
            return file_digest(stream, xxh3_128).hexdigest() if stream.peek(1) else ""
    except OSError:
        return ""
