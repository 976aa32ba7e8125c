"""The sharded example, run in real processes that talk through gloo on the loopback device."""

import multiprocessing
import os
import socket
import sys
import warnings
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import tracediff
from benchmarks.ports.port import Port, executed, replaced

EXAMPLE = Path(__file__).parents[2] / "examples" / "sharded.py"
LOOPBACK = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
# Imported once, by the process that all ranks are forked from.
_SLOW_IMPORTS = [
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.tensor.parallel",
    "tracediff.capture.lifecycle",
]


@dataclass
class Launch(Port):
    """Its `model` is a script's source."""

    way: str = "single"
    ranks: int = 1

    def record(self, path: Path, **options: Any) -> Path:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_SLOW_IMPORTS)
        with TemporaryDirectory() as scratch:
            given = self.model, self.way, self.ranks, Path(scratch, "store"), path, options
            running = [context.Process(target=_work, args=(n, *given)) for n in range(self.ranks)]
            for worker in running:
                worker.start()
            while running := [worker for worker in running if worker.exitcode != 0]:
                if any(worker.exitcode for worker in running):
                    for worker in running:
                        worker.kill()
                    raise RuntimeError(f"a rank of the {self.way} run failed")
                wait([worker.sentinel for worker in running])
        return path


def source(dtype: str = "float32") -> str:
    return replaced(EXAMPLE.read_text(), "DTYPE = torch.float32", f"DTYPE = torch.{dtype}")


def launch(text: str, way: str = "single", ranks: int = 1) -> Launch:
    return Launch(text, lambda: None, way, ranks)


def _work(
    rank: int, text: str, way: str, ranks: int, store: Path, path: Path, options: dict[str, Any]
) -> None:
    import torch

    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    if ranks > 1:
        torch.distributed.init_process_group(
            "gloo", store.as_uri(), timedelta(minutes=2), world_size=ranks, rank=rank
        )
    sys.argv = [str(EXAMPLE), way]
    with tracediff.record(path, force=True, **options):
        executed(text, {"__name__": "__main__"})
