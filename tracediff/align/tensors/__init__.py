"""Pairs the tensors of paired calls, and those that have only a name."""
