"""Mutants of twenty kernels, against `check_kernel` and against `assert_close`."""
