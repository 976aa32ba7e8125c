import nki
import nki.language as nl


@nki.jit
def add(a, b):
    out = nl.ndarray(a.shape, dtype=a.dtype, buffer=nl.shared_hbm)
    nl.store(out, nl.add(nl.load(a), nl.load(b)))
    return out


@nki.jit
def add_into(a, b, out):
    nl.store(out, nl.add(nl.load(a), nl.load(b)))
    return out


@nki.jit
def twice(a):
    return add(a, a)
