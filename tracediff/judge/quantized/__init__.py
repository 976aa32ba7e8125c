"""Judges quantised tensors: part by part against each other, and against floats by format."""
