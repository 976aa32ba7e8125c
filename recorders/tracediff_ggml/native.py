"""`--exec`: runs a program with `preload.c` loaded into it, and records what that sends."""

import ctypes
import os
import selectors
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

from tracediff.recorder import Session, TracediffError
from tracediff_ggml.files import ModelFile
from tracediff_ggml.runs import Runs
from tracediff_ggml.snapshots import UNKNOWN_LAYOUT, Snapshot, Tensor

_OTHER_WAY = "Or record llama-cpp-python: in a script, or with --model FILE --backend llama.cpp."
_POLL_SECONDS = 0.05
_SIGNALLED = 128


class _Header(ctypes.Structure):
    _fields_ = (
        ("address", ctypes.c_void_p),
        ("size", ctypes.c_uint64),
        ("is_on_host", ctypes.c_uint64),
        ("operation", ctypes.c_char * 32),
        ("tensor", Tensor),
    )


def run(session: Session, command: Sequence[str]) -> int:
    receiver = _Receiver(session)
    with TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        # The loader splits its list at spaces and colons, which an install's path may have.
        (library := Path(folder, "preload.so")).symlink_to(_library())
        listener.bind(address := str(Path(folder, "socket")))
        listener.listen()
        preloads = " ".join([str(library), *os.environ.get("LD_PRELOAD", "").split()])
        environment = os.environ | {"LD_PRELOAD": preloads, "TRACEDIFF_GGML_SOCKET": address}
        with subprocess.Popen(command, env=environment) as program, _passing_signals_to(program):
            for connection in _connections(listener, program):
                with connection, connection.makefile("rb") as stream, session.guard:
                    receiver.receive(stream)
    receiver.runs.finish()
    if receiver.is_refused:
        raise TracediffError(f"cannot record {command[0]}: {UNKNOWN_LAYOUT}")
    if not (receiver.has_graphs or program.returncode):
        raise TracediffError(
            f"{command[0]} computed no graph that could be seen. If it ran a model, it has ggml "
            f"linked statically: build it with -DBUILD_SHARED_LIBS=ON. {_OTHER_WAY}"
        )
    return program.returncode if program.returncode >= 0 else _SIGNALLED - program.returncode


class _Receiver:
    def __init__(self, session: Session) -> None:
        self.runs = Runs(session)
        self.has_graphs = self.is_refused = False
        self._session = session
        self._files: dict[str, ModelFile] = {}

    def receive(self, stream: BinaryIO) -> None:
        match stream.read(1):
            case b"F":
                file = ModelFile(os.fsdecode(stream.read()))
                self._files[file.paths[0]] = self._files.pop(file.paths[0], file)
            case b"R":
                self.is_refused = True
            case b"G" if self._session.is_open:
                self.has_graphs = True
                if snapshots := _graph_in(stream):
                    self.runs.add(snapshots, list(self._files.values()))


def _graph_in(stream: BinaryIO) -> list[Snapshot]:
    """Nothing, unless it was computed to its end."""
    found: list[Snapshot] = []
    while len(raw := stream.read(ctypes.sizeof(_Header))) == ctypes.sizeof(_Header):
        header = _Header.from_buffer_copy(raw)
        if not header.address:
            return found
        about = header.address, header.tensor, header.operation.decode(), bool(header.is_on_host)
        found.append(Snapshot(*about, stream.read(header.size)))
    return []


def _library() -> str:
    if sys.platform != "linux":
        raise TracediffError(f"--exec needs Linux. {_OTHER_WAY}")
    if not (found := find_spec("tracediff_ggml._preload")) or not found.origin:
        raise TracediffError(
            "--exec needs a small library that is built when tracediff is installed. Install a C "
            f"compiler, and then tracediff again. {_OTHER_WAY}"
        )
    return found.origin


def _connections(
    listener: socket.socket, program: subprocess.Popen[bytes]
) -> Iterator[socket.socket]:
    with selectors.DefaultSelector() as selector:
        selector.register(listener, selectors.EVENT_READ)
        while True:
            has_ended = program.poll() is not None
            if selector.select(0 if has_ended else _POLL_SECONDS):
                yield listener.accept()[0]
            elif has_ended:
                return


@contextmanager
def _passing_signals_to(program: subprocess.Popen[bytes]) -> Iterator[None]:
    """Ctrl-C is how a server is meant to end, and the terminal sends it to the program too."""
    before = {
        signal.SIGINT: signal.signal(signal.SIGINT, lambda *_: None),
        signal.SIGTERM: signal.signal(signal.SIGTERM, lambda *_: program.terminate()),
    }
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
