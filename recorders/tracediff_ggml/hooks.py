"""Everything that is hooked once llama-cpp-python is imported."""

import ctypes
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llama_cpp
from llama_cpp import llama_cpp as library

from tracediff.recorder import Session, TracediffError
from tracediff_ggml.files import ModelFile
from tracediff_ggml.runs import Runs
from tracediff_ggml.snapshots import OVERHEAD, UNKNOWN_LAYOUT, Snapshot, Tensor

_LAST_NODES = ("result_output", "result_embd")
_CALLBACKS: list[Any] = []
"""A context may outlive the recording, and goes on calling its callback."""


def install(session: Session) -> None:
    hooks = _Hooks(session)
    session.patches.wrap(library, "llama_model_load_from_file", hooks.load)
    session.patches.wrap(library, "llama_init_from_model", hooks.start)
    for name in ("llama_decode", "llama_encode"):
        session.patches.wrap(library, name, hooks.decode)
    session.add_environment({"llama_cpp": llama_cpp.__version__})
    session.before_finish.append(hooks.runs.finish)


class _Hooks:
    def __init__(self, session: Session) -> None:
        self.runs = Runs(session)
        self._session = session
        self._files: dict[int, ModelFile] = {}
        self._watchers: dict[int, _Watcher] = {}

    def load(self, load: Callable[..., Any], path: bytes, *args: Any) -> Any:
        model = load(path, *args)
        self._files[_address(model)] = file = ModelFile(str(Path(os.fsdecode(path)).absolute()))
        self._session.patches.on_undo(file.close)
        return model

    def start(self, start: Callable[..., Any], model: Any, parameters: Any) -> Any:
        if (file := self._files.get(_address(model))) is None:
            return start(model, parameters)
        watcher = _Watcher(self._session, self.runs, file, parameters)
        own = type(parameters).from_buffer_copy(parameters)
        own.cb_eval = library.ggml_backend_sched_eval_callback(watcher.watch)
        _CALLBACKS.append(own)
        context = start(model, own)
        self._watchers[_address(context)] = watcher
        return context

    def decode(self, decode: Callable[..., int], context: Any, *args: Any) -> int:
        status = decode(context, *args)
        if watcher := self._watchers.get(_address(context)):
            watcher.end_graph(is_whole=status == 0)
        else:
            self._session.note(
                "a model of llama.cpp's was not captured, because it was loaded before recording "
                "began. Load it inside `with tracediff.record(...)`"
            )
        return status


class _Watcher:
    """Does in Python what `preload.c` does."""

    def __init__(self, session: Session, runs: Runs, file: ModelFile, parameters: Any) -> None:
        self._session, self._runs, self._file = session, runs, file
        self._own = type(parameters).from_buffer_copy(parameters).cb_eval
        self._own_wants_it = False
        self._snapshots: list[Snapshot] = []
        address, size = ctypes.c_void_p, ctypes.c_size_t
        if _function("ggml_tensor_overhead", size)() != OVERHEAD:
            raise TracediffError(UNKNOWN_LAYOUT)
        self._size_of = _function("ggml_nbytes", size, address)
        self._operation_of = _function("ggml_op_desc", ctypes.c_char_p, address)
        self._read = _function("ggml_backend_tensor_get", None, address, address, size, size)
        self._is_on_host = _function("ggml_backend_buffer_is_host", ctypes.c_bool, address)

    def watch(self, node: int, is_asked: bool, argument: int | None) -> bool:
        if self._session.is_open:
            with self._session.guard:
                self._see(node, is_asked)
        if is_asked:
            self._own_wants_it = bool(self._own and self._own(node, True, argument))
            return self._own_wants_it or self._session.is_open
        return not self._own_wants_it or bool(self._own(node, False, argument))

    def end_graph(self, *, is_whole: bool = True) -> None:
        snapshots, self._snapshots = self._snapshots, []
        if snapshots and is_whole:
            self._runs.add(snapshots, [self._file])

    def _see(self, node: int, is_asked: bool) -> None:
        if is_asked:
            sources = filter(None, Tensor.from_address(node).sources)
            leaves = (source for source in sources if Tensor.from_address(source).is_leaf)
            self._snapshots += map(self._snapshot, leaves)
            return
        self._snapshots.append(self._snapshot(node))
        if self._snapshots[-1].name in _LAST_NODES:  # A long prompt takes several graphs.
            self.end_graph()

    def _snapshot(self, address: int) -> Snapshot:
        tensor = Tensor.from_buffer_copy(Tensor.from_address(address))
        whole = Tensor.from_address(tensor.view_of) if tensor.view_of else tensor
        is_kept = whole.is_leaf and not whole.is_input
        size = 0 if is_kept or not (whole.buffer and tensor.data) else self._size_of(address)
        data = ctypes.create_string_buffer(size)
        if size:
            self._read(address, data, 0, size)
        is_on_host = not whole.buffer or self._is_on_host(whole.buffer)
        return Snapshot(address, tensor, self._operation_of(address).decode(), is_on_host, data.raw)


def _function(name: str, result: Any, *arguments: Any) -> Callable[..., Any]:
    function: Callable[..., Any] = ctypes.CFUNCTYPE(result, *arguments)((name, library._lib))
    return function


def _address(pointer: Any) -> int:
    return ctypes.cast(pointer, ctypes.c_void_p).value or 0
