"""A test double of NKI: the calling contract that AWS documents, and none of its numerics."""

from nki.framework.kernel import Kernel, Simulated

__version__ = "0.0+double"


def jit(function=None, **options):
    return Kernel(function) if function else Kernel


def simulate(kernel):
    kernel = kernel if isinstance(kernel, Kernel) else Kernel(kernel)
    return Simulated(kernel.func, kernel.lnc)
