import nki


def simulate_kernel(kernel, args, kwargs, lnc=1):
    return nki.simulate(kernel)[lnc](*args, **kwargs)
