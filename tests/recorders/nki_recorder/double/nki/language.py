import numpy as np

shared_hbm = "shared_hbm"
load, add = np.array, np.add


def ndarray(shape, dtype, buffer):
    return np.full(shape, np.nan, dtype)


def store(destination, value):
    destination[...] = value
