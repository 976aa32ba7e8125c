"""Measurements of tracediff on real ports. `docs/benchmarks.md` has the current figures."""
