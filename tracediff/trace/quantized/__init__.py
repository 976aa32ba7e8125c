"""Quantised tensors: their formats, and the one form in which a trace stores them."""
