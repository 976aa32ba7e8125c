"""Follows, names and logs the calls of modules and kernels."""
