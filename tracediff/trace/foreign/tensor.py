"""A tensor in a file that tracediff did not write."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from zipfile import BadZipFile

from tracediff.errors import TracediffError
from tracediff.trace.dtypes import Array


@dataclass(frozen=True)
class ForeignTensor:
    file: Path
    name: str
    dtype: str
    shape: tuple[int, ...]
    load: Callable[[], Array]

    def bits(self) -> Array:
        try:
            return self.load()
        except (
            OSError,
            ValueError,
            TypeError,
            EOFError,
            RuntimeError,
            BadZipFile,
            zlib.error,
        ) as e:
            raise TracediffError(
                f"cannot read {self.name!r} from {self.file}: {e}. Copy or save it again."
            ) from None

    def verify(self) -> None:
        """These formats have no checksums, or check their own while they are read."""


def pickle_error(file: Path, name: str = "") -> TracediffError:
    what = f"{name!r} in {file}" if name else str(file)
    return TracediffError(
        f"{what} is pickled, and loading a pickle can run any code. Where you trust it, load it "
        "yourself and save plain arrays: `safetensors.torch.save_file(torch.load(FILE), OUT)`, or "
        "`np.savez(OUT, **arrays)` with one array for each key."
    )
