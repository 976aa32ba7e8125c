"""Every way to run an NKI kernel. `nki_op` needs no hook: its body launches kernels as usual."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pkgutil import resolve_name
from typing import Any

from tracediff.recorder import Kernel, Session
from tracediff_nki.launches import Launcher

_KERNEL_CLASSES = ("nki.framework.kernel:Kernel", "nki.framework:Kernel")
_DISTRIBUTIONS = ("nki", "neuronx-cc", "torch-neuronx", "torch-xla", "libneuronxla")


def install(session: Session) -> None:
    def call(original: Callable[..., Any], kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        return Launcher(session, kernel, partial(original, kernel))(*args, **kwargs)

    def simulate(original: Callable[..., Any], kernel: Any) -> Launcher:
        return Launcher(session, kernel, original(_real(kernel)), is_simulated=True)

    def several_ranks(name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        session.note(f"the kernels that nki.{name} ran were not captured")
        return original(*args, **kwargs)

    nki = sys.modules["nki"]
    session.add_environment({"nki": str(getattr(nki, "__version__", ""))} | _versions())
    if kernel_class := _kernel_class():
        session.patches.wrap(kernel_class, "__call__", call)
    else:
        session.note("this NKI's kernels were not captured: wrap each in tracediff.kernel")
    hooks: dict[str, Callable[..., Any]] = {"simulate": simulate, "execute": call}
    hooks |= {n: partial(several_ranks, n) for n in ("multi_rank_simulate", "multi_rank_execute")}
    for name in filter(partial(hasattr, nki), hooks):
        session.patches.wrap(nki, name, hooks[name])


def install_for_simulator(session: Session) -> None:
    def simulate_kernel(
        original: Callable[..., Any],
        kernel: Any,
        args: Any,
        kwargs: Any,
        *rest: Any,
        **options: Any,
    ) -> Any:
        def target(*args: Any, **kwargs: Any) -> Any:
            return original(_real(kernel), args, kwargs, *rest, **options)

        cores = next(iter(rest), options.get("lnc", options.get("_lnc")))
        return Launcher(session, kernel, target, cores, is_simulated=True)(*args, **kwargs)

    if hasattr(simulator := sys.modules["nki.simulator"], "simulate_kernel"):
        session.patches.wrap(simulator, "simulate_kernel", simulate_kernel)


def install_for_torch(session: Session) -> None:
    def wrap_nki(original: Callable[..., Any], nki_kernel: Any, **options: Any) -> Launcher:
        # What it returns runs on one core until it is told otherwise, whatever the kernel says.
        return Launcher(session, nki_kernel, original(_real(nki_kernel), **options), cores=1)

    # The stack for the xla device has the same name, and no such function.
    if hasattr(torch_neuronx := sys.modules["torch_neuronx"], "wrap_nki"):
        session.patches.wrap(torch_neuronx, "wrap_nki", wrap_nki)
    session.add_environment(_versions())


def _real(kernel: Any) -> Any:
    """NKI reads a kernel's fields, and so cannot be given a stand-in."""
    return kernel.__wrapped__ if isinstance(kernel, Kernel) else kernel


def _kernel_class() -> type | None:
    for name in _KERNEL_CLASSES:
        with suppress(ImportError, AttributeError):
            found: type = resolve_name(name)
            return found
    return None


def _versions() -> dict[str, str]:
    found = {}
    for name in _DISTRIBUTIONS:
        with suppress(PackageNotFoundError):
            found[name.replace("-", "_")] = version(name)
    return found
