import os
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

_inside = threading.local()


@dataclass(frozen=True)
class Kernel:
    func: object
    lnc: int = 1

    def __getitem__(self, lnc):
        return replace(self, lnc=lnc)

    def __call__(self, *args, **kwargs):
        if getattr(_inside, "kernel", False):
            return self.func(*args, **kwargs)
        if os.environ.get("NKI_SIMULATOR") == "1":
            import nki

            return nki.simulate(self)(*args, **kwargs)
        return self._run(args, kwargs)

    def _run(self, args, kwargs):
        """The body runs once for each core, in a thread of its own, and changes its arguments."""
        is_torch = any(hasattr(arg, "numpy") for arg in args)
        arrays = [arg.detach().numpy() if hasattr(arg, "numpy") else arg for arg in args]

        def body(_core):
            _inside.kernel = True
            return self.func(*arrays, **kwargs)

        with ThreadPoolExecutor(self.lnc) as cores:
            result, *_ = cores.map(body, range(self.lnc))
        if is_torch and isinstance(result, np.ndarray):
            import torch

            return torch.tensor(result)
        return result


@dataclass(frozen=True)
class Simulated(Kernel):
    def __call__(self, *args, **kwargs):
        return self._run(args, kwargs)
