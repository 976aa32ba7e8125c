"""Where a test's goldens lie: `goldens/MODULE/TEST.zip`, beside the test's file."""

import re
from pathlib import Path
from zlib import crc32

import pytest

FOLDER = "goldens"
SUFFIX = ".zip"
_BEFORE_NAME = "@"
_LONGEST = 80


def folder_of(module: Path) -> Path:
    return module.parent / FOLDER / module.stem


def stem_of(test: pytest.Item) -> str:
    classes = [node.name for node in test.listchain() if isinstance(node, pytest.Class)]
    function, bracket, parameters = test.name.partition("[")
    return _safe(".".join([*classes, function]), bracket and parameters.removesuffix("]"))


def path_of(test: pytest.Item, name: str) -> Path:
    block = name and _BEFORE_NAME + _safe("", name).removeprefix("-")
    return folder_of(test.path) / f"{stem_of(test)}{block}{SUFFIX}"


def owner_of(golden: Path) -> Path:
    """The folder and the stem of the test that a file belongs to."""
    return golden.with_name(golden.stem.partition(_BEFORE_NAME)[0])


def _safe(identifier: str, text: str) -> str:
    """Texts that differ only in case or punctuation get different names on every file system."""
    whole = f"{identifier}-{text}" if text else identifier
    kept = re.sub(r"[^A-Za-z0-9_.-]+", "_", whole)[:_LONGEST]
    is_faithful = kept == whole and text == text.lower()
    return kept if is_faithful else f"{kept}-{crc32(ascii(whole).encode()):08x}"
