"""Pairs of implementations of one model, shared by the benchmarks and the tests."""
