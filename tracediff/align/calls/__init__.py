"""Pairs the calls of modules and kernels."""
