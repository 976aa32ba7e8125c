"""Kernels that were written with no sight of `check_kernel`, and first run once it was built."""
