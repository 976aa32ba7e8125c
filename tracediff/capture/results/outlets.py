"""Hooks the ways in which values leave a program: standard output, logging and files."""

import builtins
import io
import logging
import os
import pickle
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tracediff.capture.calls.describe import frames, is_called_by_user
from tracediff.capture.hooks.imports import ImportWatcher
from tracediff.capture.hooks.patches import Patches
from tracediff.capture.objects import is_a
from tracediff.capture.results.collecting import Results

_SAFETENSORS = ("safetensors.torch", "safetensors.numpy", "safetensors.flax", "safetensors.mlx")


def hook_outlets(patches: Patches, watcher: ImportWatcher, results: Results) -> None:
    def write(original: Callable[[str], int], text: str) -> int:
        written = original(text)
        # A library's own prints are progress bars and banners, and logging has its own hook.
        if is_a(text, str) and is_called_by_user() and not _is_logging():
            results.printed(text)
        return written

    def handle(original: Callable[..., None], logger: Any, record: logging.LogRecord) -> None:
        original(logger, record)
        # Only a handler may run the code that formats a message.
        if "message" in vars(record) and is_called_by_user():
            results.printed(f"{record.message}\n")

    def open_file(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        file = original(*args, **kwargs)
        is_text = type(file) is io.TextIOWrapper
        is_plain = is_text or type(file) in (io.BufferedWriter, io.BufferedRandom)
        if is_plain and file.writable() and is_a(file.name, str | Path):
            results.opened(Path(file.name).absolute(), is_text=is_text)
        return file

    def remove_tree(original: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> Any:
        results.read_files(within=Path(os.fsdecode(path)).absolute())
        return original(path, *args, **kwargs)

    def dump(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if is_called_by_user():
            return _save(results, ("obj", "file"), original, *args, **kwargs)
        return original(*args, **kwargs)

    if hasattr(sys.stdout, "__dict__"):
        patches.set(sys.stdout, "write", patches.wrapper(sys.stdout.write, write))
    patches.wrap(logging.Logger, "handle", handle)
    # As a class's attribute, it must not become a method, since the real one does not.
    opener = staticmethod(patches.wrapper(io.open, open_file))
    for module in (builtins, io):
        patches.set(module, "open", opener)
    patches.wrap(shutil, "rmtree", remove_tree)
    patches.wrap(pickle, "dump", dump)
    hook_saver(patches, results, np, "save", "file", "arr")
    for name in ("savez", "savez_compressed"):
        hook_saver(patches, results, np, name, "file")
    for name in _SAFETENSORS:
        hook = partial(_hook_safetensors, patches, results, name)
        hook() if name in sys.modules else watcher.when_imported(name, hook)


def hook_saver(patches: Patches, results: Results, owner: Any, name: str, *order: str) -> None:
    """Hooks a function that saves values. `order` names its first parameters, one of them `file`.

    If that is the only one, all its other arguments are saved.
    """
    patches.wrap(owner, name, partial(_save, results, order))


def _hook_safetensors(patches: Patches, results: Results, module: str) -> None:
    hook_saver(patches, results, sys.modules[module], "save_file", "tensors", "file")


def _save(
    results: Results,
    order: Sequence[str],
    original: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    given = [*args, *kwargs.values()]
    if len(given) < 2:
        return original(*args, **kwargs)
    file, value = given[:2] if order[0] == "file" else given[1::-1]
    if len(order) == 1:
        value = {f"arr_{n}": item for n, item in enumerate(args[1:])} | _without_options(kwargs)
    place, result = _place_of(file), original(*args, **kwargs)
    if place:
        results.saved(*place, value)
    return result


def _without_options(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {key: item for key, item in arguments.items() if key not in ("file", "allow_pickle")}


def _place_of(file: Any) -> tuple[Path, int] | None:
    """Its path, and the offset at which it is being written. None for a buffer."""
    if is_a(file, str | os.PathLike):
        return Path(file).absolute(), 0
    if type(file) is io.BufferedWriter and is_a(file.name, str | Path) and file.seekable():
        return Path(file.name).absolute(), file.tell()
    return None


def _is_logging() -> bool:
    return any(frame.f_globals.get("__name__") == "logging" for frame in frames())
