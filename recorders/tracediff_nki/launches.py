"""Records a launch once, however many of NKI's entry points it passes through."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from tracediff.recorder import Launch, Session, name_of

_SETTINGS = {
    "precise_fp": "NKI_PRECISE_FP",
    "target": "NEURON_PLATFORM_TARGET_OVERRIDE",
    "logical_cores": "NEURON_LOGICAL_NC_CONFIG",
    "int64_mode": "TORCH_NEURONX_INT64_MODE",
}


@dataclass
class _State:
    """Not for each thread: the simulator runs a kernel, and those that it calls, in its own."""

    is_launching: bool = False


_state = _State()


@dataclass(frozen=True)
class Launcher:
    """Stands in for what runs a kernel: NKI's own objects cannot be changed."""

    session: Session
    kernel: Any
    target: Callable[..., Any]
    cores: Any = None
    is_simulated: bool = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _state.is_launching or not self.session.patches.active:
            return self.target(*args, **kwargs)
        if self._is_of_backend:
            return _as_outermost(self.target, *args, **kwargs)
        return self.session.guard.call(
            self._record, partial(_as_outermost, self.target), *args, **kwargs
        )

    def __getitem__(self, cores: Any) -> "Launcher":
        target: Any = self.target
        return Launcher(self.session, self.kernel, target[cores], cores, self.is_simulated)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "target"), name)

    @property
    def _is_of_backend(self) -> bool:
        """torch-neuronx runs some of PyTorch's own operations as kernels."""
        function = getattr(self.kernel, "func", self.kernel)
        return str(getattr(function, "__module__", "")).partition(".")[0] == "torch_neuronx"

    def _record(self, target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self.session.kernels.run(self._launch(), target, args, kwargs)

    def _launch(self) -> Launch:
        is_simulated = self.is_simulated or os.environ.get("NKI_SIMULATOR") == "1"
        facts: dict[str, Any] = {key: os.environ.get(name) for key, name in _SETTINGS.items()}
        facts["cores"] = self.cores or getattr(self.kernel, "lnc", 1)
        facts["on"] = "the NKI simulator" if is_simulated else "a Neuron device"
        return Launch(name_of(self.kernel), self.kernel, facts)


def _as_outermost(target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    _state.is_launching = True
    try:
        return target(*args, **kwargs)
    finally:
        _state.is_launching = False
