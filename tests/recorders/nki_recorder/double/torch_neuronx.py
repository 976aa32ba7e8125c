"""A test double of the two functions of torch_neuronx that run NKI kernels."""

from dataclasses import fields

import torch
from nki.framework.kernel import Kernel


class _Caller:
    def __init__(self, kernel):
        self._kernel = kernel

    def __getitem__(self, lnc):
        return _Caller(self._kernel[lnc])

    def __call__(self, *args):
        if any(isinstance(arg, torch._subclasses.FakeTensor) for arg in args):
            return torch.empty_like(args[0])
        return self._kernel._run(args, {})


def wrap_nki(nki_kernel):
    return _Caller(Kernel(**{f.name: getattr(nki_kernel, f.name) for f in fields(nki_kernel)}))


def nki_op(name, fn=None, mutates_args=()):
    def register(fn):
        operator = torch.library.custom_op(name, fn, mutates_args=mutates_args)
        operator.register_fake(fn)
        return operator

    return register if fn is None else register(fn)
