"""What a GPU does, on a CPU: the arithmetic of TF32, and CUDA graphs."""

from contextlib import contextmanager

import numpy as np
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def to_tf32(array):
    """Ten bits of fraction, to nearest."""
    bits = np.asarray(array, np.float32).view(np.uint32)
    return ((bits + 0x1000) & 0xFFFFE000).astype(np.uint32).view(np.float32)


def rounded(tensor):
    return tensor + (torch.from_numpy(to_tf32(tensor.detach().numpy())) - tensor).detach()


@contextmanager
def torch_in_tf32(patch):
    """Products follow the CPU's flag for TF32, as they do on a chip that has it."""
    flags = torch.backends.mkldnn.matmul

    def following(multiply):
        def product(a, b, *rest):
            is_on = flags.fp32_precision == "tf32"
            return multiply(*(map(rounded, (a, b)) if is_on else (a, b)), *rest)

        return product

    patch.setattr(functional, "linear", following(functional.linear))
    patch.setattr(torch.Tensor, "__matmul__", following(torch.Tensor.__matmul__))
    with cpu_flag("tf32"):
        yield


def cpu_flag(precision):
    return flag(torch.backends.mkldnn.matmul, precision)


@contextmanager
def flag(flags, precision):
    before, flags.fp32_precision = flags.fp32_precision, precision
    try:
        yield
    finally:
        flags.fp32_precision = before


class GraphOnCpu:
    """As a CUDA graph does, it runs the captured operators again, into the same memory."""

    def capture_begin(self):
        self.taping = _Taping()
        self.taping.__enter__()

    def capture_end(self):
        self.taping.__exit__(None, None, None)

    def replay(self):
        with torch.no_grad(), torch._C.DisableTorchFunction():
            for operator, args, kwargs, kept in self.taping.tape:
                made = operator(*args, **kwargs)
                for old, new in zip(tree_leaves(kept), tree_leaves(made), strict=True):
                    if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                        old.data.copy_(new)


class _Taping(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.tape = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.tape.append((operator, args, kwargs or {}, result))
        return result
