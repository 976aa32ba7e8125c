"""Puts the bytes of one rank's tensors into its trace's folder, each distinct tensor once."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from tracediff.trace import arrays
from tracediff.trace.dtypes import HostTensor
from tracediff.trace.own_files import remove_array
from tracediff.trace.packs import PACK_NAME, Location, PackWriter, belongs_in_pack


class TensorFiles:
    def __init__(self, folder: Path, rank: int) -> None:
        self.bytes_written = 0
        self._folder, self._rank = folder, rank
        self._folder_numbers = count()
        self._known: dict[tuple[str, bool], Location] = {}
        self._users: Counter[str] = Counter()
        self._pack: PackWriter | None = None

    def keep(self, tensor: HostTensor, digest: str, about: Mapping[str, Any]) -> Location:
        """Where the tensor is, until it has been released as often as it was kept."""
        is_packed = belongs_in_pack(tensor.dtype, tensor.bits.nbytes)
        location = self._known.get((digest, is_packed))
        if location is None or location.chunk not in self._users:
            location = self._packed(tensor) if is_packed else self._alone(tensor, about)
            self._known[digest, is_packed] = location
            self.bytes_written += tensor.bits.nbytes
        self._users[location.chunk] += 1
        return location

    def holds(self, digest: str) -> bool:
        found = (self._known.get((digest, is_packed)) for is_packed in (False, True))
        return any(location and location.chunk in self._users for location in found)

    def release(self, chunk: str) -> None:
        """A pack's room comes free with the last of its tensors."""
        self._users[chunk] -= 1
        if not self._users[chunk]:
            del self._users[chunk]
            if self._pack and self._pack.key == chunk:
                self.close()
            remove_array((self._folder / chunk).parent)

    def trim(self) -> None:
        if self._pack:
            self._pack.trim()

    def close(self) -> None:
        if self._pack:
            self._pack.close()
        self._pack = None

    def _packed(self, tensor: HostTensor) -> Location:
        if not (self._pack and self._pack.has_room(tensor.bits.nbytes)):
            self.close()
            folder = self._new_folder(PACK_NAME)
            try:
                self._pack = PackWriter(folder)
            except BaseException:
                remove_array(folder)
                raise
        return self._pack.append(arrays.raw_bytes(tensor.bits).data)

    def _alone(self, tensor: HostTensor, about: Mapping[str, Any]) -> Location:
        attributes = {key: about[key] for key in ("name", "stage", "step")}
        folder = self._new_folder(about["name"])
        try:
            return Location(
                arrays.write_array(folder, tensor.bits, attributes | {"dtype": tensor.dtype})
            )
        except BaseException:
            remove_array(folder)
            raise

    def _new_folder(self, name: str) -> Path:
        while True:
            folder = self._folder / arrays.folder_name(self._rank, next(self._folder_numbers), name)
            with suppress(FileExistsError):  # An earlier trace's, kept for a file of the user's.
                folder.mkdir()
                return folder
